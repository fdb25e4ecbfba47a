"""The `get_weights()` of Keras's recurrent layers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import checks
from jax_seqops._interop import common
from jax_seqops._rnn.weights import Cell, Nonlinearity, Params

# Where our gates stand among Keras's i, f, c, o and z, r, h.
_ORDER = {"lstm": (0, 1, 2, 3), "gru": (1, 0, 2), "rnn": (0,)}


def _reset_after(cell: Cell, bias: jax.Array | None, given: bool | None) -> bool:
    if cell == "gru" and bias is None and given is None:
        raise ValueError(
            "reset_after is None; expected the layer's setting, which only a bias's shape can tell"
        )
    if given is not None:
        return checks.flag("reset_after", given)
    return cell != "gru" or (bias is not None and bias.ndim == 2)


def from_keras(
    cell: Cell,
    weights: Sequence[Any],
    *,
    nonlinearity: Nonlinearity | None = None,
    reset_after: bool | None = None,
) -> Params:
    """One layer from an `LSTM`, `GRU` or `SimpleRNN`, alone or in a `Bidirectional`.

    Args:
      cell: `"lstm"`, `"gru"` or `"rnn"`. The layer must have Keras's default gate activations.
      weights: for each direction, the kernel `[I, n*H]`, the recurrent kernel `[H, n*H]` and any
        bias. Layers stack with `+`.
      nonlinearity: `"tanh"` or `"relu"`, required for a plain RNN.
      reset_after: the layer's setting, required for a GRU without a bias.

    Example:
      >>> params = so.interop.from_keras("lstm", [np.ones((5, 32)), np.ones((8, 32)), np.ones(32)])
    """
    nonlinearity, order = common.required_nonlinearity(cell, nonlinearity), _ORDER[cell]
    if not isinstance(weights, Sequence):
        raise TypeError(f"weights is a {type(weights).__name__}; expected layer.get_weights()")
    if len(weights) not in (2, 3, 4, 6):
        raise ValueError(f"weights has {len(weights)} arrays; expected 2 or 3 for each direction")
    arrays = [common.as_array(f"weights[{i}]", array) for i, array in enumerate(weights)]
    count = len(arrays) if len(arrays) < 4 else len(arrays) // 2
    after = _reset_after(cell, arrays[2] if count == 3 else None, reset_after)
    inputs = common.matrix_shape("weights[0]", arrays[0], ("I", "n*H"))[0]
    hidden = common.matrix_shape("weights[1]", arrays[1], ("H", "n*H"))[0]
    width, two_biases = len(order) * hidden, cell == "gru" and after
    shapes = (inputs, width), (hidden, width), (2, width) if two_biases else (width,)
    for index, array in enumerate(arrays):
        role = ("kernel", "recurrent kernel", "bias")[index % count]
        checks.shape(f"weights[{index}]", array, shapes[index % count], f"the {role} of {cell}")

    def direction(start: int) -> dict[str, jax.Array]:
        w_ih, w_hh, *bias = (common.reorder(w, order) for w in arrays[start : start + count])
        fields = {"w_ih": w_ih, "w_hh": w_hh}
        for b in bias:
            fields["b_ih"], fields["b_hh"] = b if two_biases else (b, jnp.zeros_like(b))
        return fields

    directions = [direction(start) for start in range(0, len(arrays), count)]
    static = {"cell": cell, "nonlinearity": nonlinearity, "reset_after": after}
    return (common.join_directions(directions, **static),)
