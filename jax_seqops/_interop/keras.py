"""The `get_weights()` and `get_config()` of Keras's recurrent layers."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import checks
from jax_seqops._interop import common
from jax_seqops._rnn.weights import Cell, Nonlinearity, Params

# Where our gates stand among Keras's i, f, c, o and z, r, h.
_ORDER = {"lstm": (0, 1, 2, 3), "gru": (1, 0, 2), "rnn": (0,)}
# These say how a layer is trained, run or stored and what it returns, not what a step computes.
_HARMLESS = re.compile(
    r"\w+_(initializer|regularizer|constraint)|name|trainable|dtype|autocast|unit_forget_bias|seed"
    r"|(recurrent_)?dropout|return_(sequences|state)|stateful|unroll|zero_output_for_mask"
    r"|implementation|time_major|use_cudnn|(batch_)?input_shape|input_(dim|length)"
)
_READ = {"activation", "recurrent_activation", "go_backwards", "reset_after", "units", "use_bias"}


def _directions(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings of each direction that `config` describes, checked as far as they go alone."""
    settings = dict(config)
    halves = [settings]
    if "layer" in settings:
        common.require("merge_mode", settings.pop("merge_mode", "concat"), ["concat"])
        forward, backward = settings.pop("layer")["config"], settings.pop("backward_layer", None)
        halves = [forward, backward["config"] if backward else forward | {"go_backwards": True}]
    unknown = (
        name
        for name in itertools.chain(settings, *halves)
        if name not in _READ and not _HARMLESS.fullmatch(name)
    )
    common.refuse_unknown(unknown, "a setting of an LSTM, GRU, SimpleRNN or Bidirectional")
    for backwards, half in zip((False, True), halves, strict=False):
        advice = "weights hold no direction: leave it out, run with reverse=True and flip y in time"
        common.require("go_backwards", half.get("go_backwards", backwards), [backwards], advice)
        gate_function = half.get("recurrent_activation", "sigmoid")
        common.require("recurrent_activation", gate_function, ["sigmoid"])
    return halves


def _check_sizes(halves: list[dict[str, Any]], directions: int, hidden: int, biased: bool) -> None:
    if len(halves) != directions and (len(halves) == 2 or "go_backwards" in halves[0]):
        raise ValueError(
            f"the config describes {len(halves)} directions; expected {directions}, as weights has"
        )
    for half in halves:
        common.require("units", half.get("units", hidden), [hidden], "as weights has")
        common.require("use_bias", half.get("use_bias", biased), [biased], "as weights has")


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
    **config: Any,
) -> Params:
    """One layer from an `LSTM`, `GRU` or `SimpleRNN`, alone or in a `Bidirectional`.

    Args:
      cell: `"lstm"`, `"gru"` or `"rnn"`.
      weights: for each direction, the kernel `[I, n*H]`, the recurrent kernel `[H, n*H]` and any
        bias. Layers stack with `+`.
      nonlinearity: `"tanh"` or `"relu"`, required for a plain RNN without a `config`.
      reset_after: the layer's setting, required for a GRU without a bias or a `config`.
      config: the layer's `get_config()`. Each setting is honoured or refused. One that is left out
        is taken to have today's default.

    Example:
      >>> weights, config = [np.ones((5, 8)), np.ones((8, 8))], {"units": 8, "activation": "relu"}
      >>> params = so.interop.from_keras("rnn", weights, **config)
    """
    halves = _directions(config)
    for half in halves:
        if "activation" in half:
            common.require(
                "activation", half["activation"], ["tanh", "relu"][: 1 + (cell == "rnn")]
            )
            nonlinearity = common.agreed(
                "activation", half["activation"], "nonlinearity", nonlinearity
            )
        if "reset_after" in half:
            reset_after = common.agreed(
                "the config", half["reset_after"], "reset_after", reset_after
            )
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
    _check_sizes(halves, len(arrays) // count, hidden, count == 3)
    if count == 3 and cell != "rnn" and arrays[2].shape == (2 * width,):
        raise ValueError(
            f"weights[2] has shape {arrays[2].shape}, the bias of a CuDNN{cell.upper()}, whose "
            f"kernels are laid out otherwise too; expected those of a Keras {cell.upper()}, into "
            "which Keras 2's load_weights converts them"
        )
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
