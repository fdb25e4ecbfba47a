"""Flax's recurrent cells, which are made of dense layers."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._interop import common
from jax_seqops._rnn.weights import GATES, Cell, Nonlinearity, Params

# The dense layers of each kind of cell: those of the input side, and those of the hidden side.
_LAYOUTS = (
    (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")),
    (("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),
    (("ir", "iz", "in"), ("hr", "hz", "hn")),
    (("dense_i",), ("dense_h",)),
    (("i",), ("h",)),
)
_CELLS: dict[Any, Cell] = {4: "lstm", 3: "gru", 1: "rnn"}
_FUNCTIONS = {jnp.tanh: "tanh", jax.nn.tanh: "tanh", jax.nn.relu: "relu"}


def _part(owner: Any, name: str) -> Any:
    return owner.get(name) if isinstance(owner, Mapping) else getattr(owner, name, None)


def _side(cell: Any, names: tuple[str, ...]) -> tuple[jax.Array, jax.Array]:
    """The kernels of the layers `names` side by side, and their biases, zero where absent."""
    kernels, biases = [], []
    for name in names:
        kernel, bias = (_part(_part(cell, name), field) for field in ("kernel", "bias"))
        if kernel is None:
            raise ValueError(f"the cell has no {name}/kernel; expected one in each of {names}")
        kernels.append(common.as_array(f"{name}/kernel", kernel[...]))
        shape = common.matrix_shape(f"{name}/kernel", kernels[-1], ("features", "units"))
        zeros = jnp.zeros_like(kernels[-1][0])
        biases.append(zeros if bias is None else common.as_array(f"{name}/bias", bias[...]))
        if (shape, biases[-1].shape) != (kernels[0].shape, zeros.shape):
            raise ValueError(
                f"{name} has a kernel of shape {shape} and a bias of {biases[-1].shape}; "
                f"expected {kernels[0].shape} and {kernels[0].shape[1:]}"
            )
    return jnp.concatenate(kernels, axis=1), jnp.concatenate(biases)


def _nonlinearity(cell: Any, kind: Cell, given: Nonlinearity | None) -> Nonlinearity:
    """An NNX cell knows its functions, and must not use any that the kernels lack."""
    if isinstance(cell, Mapping):
        return common.required_nonlinearity(kind, given)
    if (
        getattr(cell, "residual", False)
        or getattr(cell, "gate_fn", jax.nn.sigmoid) is not jax.nn.sigmoid
    ):
        raise ValueError("the cell has a residual or its own gate_fn; expected Flax's defaults")
    found: Any = _FUNCTIONS.get(cell.activation_fn)
    if found is None or found != (given or found) or (kind != "rnn" and found != "tanh"):
        expected = given or ("tanh or relu" if kind == "rnn" else "tanh")
        raise ValueError(f"the cell's activation_fn is {cell.activation_fn}; expected {expected}")
    return found


def _direction(
    cell: Any, given: Nonlinearity | None
) -> tuple[dict[str, jax.Array], dict[str, Any]]:
    if isinstance(cell, Mapping):
        cell = cell.get("params", cell)
        cell = cell.get("cell", cell)
    counts = [sum(_part(cell, name) is not None for name in (*i, *h)) for i, h in _LAYOUTS]
    if not any(counts):
        raise TypeError(
            f"the cell is a {type(cell).__name__} without the layers of one; expected an NNX "
            "LSTM, GRU or simple cell, or the parameters of a Linen one"
        )
    (w_ih, b_ih), (w_hh, b_hh) = (
        _side(cell, names) for names in _LAYOUTS[counts.index(max(counts))]
    )
    kind = _CELLS.get(w_hh.shape[1] / w_hh.shape[0])
    if kind is None:
        counts = sorted(map(len, GATES.values()))
        raise ValueError(
            f"the hidden kernel has shape {w_hh.shape}; expected [H, n*H], n in {counts}"
        )
    static = {"cell": kind, "nonlinearity": _nonlinearity(cell, kind, given)}
    return {"w_ih": w_ih, "w_hh": w_hh, "b_ih": b_ih, "b_hh": b_hh}, static


def from_flax(*cells: Any, nonlinearity: Nonlinearity | None = None) -> Params:
    """One layer from a cell, or from a forward and a backward cell. Layers stack with `+`.

    Flax's LSTM carry is `(c, h)`, and ours is `(h, c)`.

    Args:
      cells: NNX `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell` modules, or the
        parameter dicts of the Linen ones, which must have been made with the default functions.
      nonlinearity: `"tanh"` or `"relu"`, required for the parameters of a Linen `SimpleCell`.

    Example:
      >>> from flax import nnx
      >>> so.interop.from_flax(nnx.GRUCell(5, 8, rngs=nnx.Rngs(0)))[0].w_hh.shape
      (1, 8, 24)
    """
    if len(cells) not in (1, 2):
        raise ValueError(f"got {len(cells)} cells; expected one, or a forward and a backward one")
    arrays, static = zip(*(_direction(cell, nonlinearity) for cell in cells), strict=True)
    if static[0] != static[-1]:
        raise ValueError(f"the second cell is {static[-1]}; expected {static[0]}")
    return (common.join_directions(arrays, **static[0]),)
