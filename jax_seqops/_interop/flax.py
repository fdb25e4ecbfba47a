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
# A Linen module's fields that say nothing about its step.
_HARMLESS = {"kernel_init", "recurrent_kernel_init", "bias_init", "dtype", "param_dtype"}
_HARMLESS |= {"name", "parent", "scope"}
_FUNCTION_FIELDS = ("activation_fn", "gate_fn", "residual")


def _part(owner: Any, name: str) -> Any:
    return owner.get(name) if isinstance(owner, Mapping) else getattr(owner, name, None)


def _array(name: str, parameter: Any) -> jax.Array:
    """A parameter may be boxed, as by `with_partitioning`."""
    while hasattr(parameter, "unbox"):
        (parameter,) = jax.tree.leaves(parameter)
    return common.as_array(name, parameter[...])


def _side(cell: Any, names: tuple[str, ...]) -> tuple[jax.Array, jax.Array]:
    """The kernels of the layers `names` side by side, and their biases, zero where absent."""
    kernels, biases = [], []
    for name in names:
        kernel, bias = (_part(_part(cell, name), field) for field in ("kernel", "bias"))
        if kernel is None:
            raise ValueError(f"the cell has no {name}/kernel; expected one in each of {names}")
        kernels.append(_array(f"{name}/kernel", kernel))
        shape = common.matrix_shape(f"{name}/kernel", kernels[-1], ("features", "units"))
        zeros = jnp.zeros_like(kernels[-1][0])
        biases.append(zeros if bias is None else _array(f"{name}/bias", bias))
        if (shape, biases[-1].shape) != (kernels[0].shape, zeros.shape):
            raise ValueError(
                f"{name} has a kernel of shape {shape} and a bias of {biases[-1].shape}; "
                f"expected {kernels[0].shape} and {kernels[0].shape[1:]}"
            )
    return jnp.concatenate(kernels, axis=1), jnp.concatenate(biases)


def _nonlinearity(fields: dict[str, Any], kind: Cell, given: Nonlinearity | None) -> Nonlinearity:
    """A cell must not use any function that the kernels lack."""
    if fields.get("residual"):
        raise ValueError("residual is True; expected a cell that has nothing but its activation_fn")
    if fields.get("gate_fn", jax.nn.sigmoid) is not jax.nn.sigmoid:
        raise ValueError(f"gate_fn is {fields['gate_fn']}; expected sigmoid")
    if "activation_fn" not in fields:
        return common.required_nonlinearity(kind, given)
    found: Any = _FUNCTIONS.get(fields["activation_fn"])
    if found is None or (kind != "rnn" and found != "tanh"):
        expected = "tanh or relu" if kind == "rnn" else "tanh"
        raise ValueError(f"activation_fn is {fields['activation_fn']}; expected {expected}")
    return common.agreed("activation_fn", found, "nonlinearity", given)


def _refuse_other_layers(cell: Any, read: tuple[str, ...]) -> None:
    """They belong to a cell of someone's own, such as one with a norm."""
    for name in cell if isinstance(cell, Mapping) else vars(cell):
        part = _part(cell, name)
        is_layer = isinstance(cell, Mapping) or hasattr(part, "kernel") or hasattr(part, "scale")
        if is_layer and name not in read:
            raise ValueError(f"the cell has {name!r}, which its layer would lack; expected {read}")


def _direction(
    cell: Any, given: Nonlinearity | None, fields: dict[str, Any]
) -> tuple[dict[str, jax.Array], dict[str, Any]]:
    known = {"features", "carry_init", *_FUNCTION_FIELDS, *_HARMLESS}
    unknown = (name for name in fields if name not in known and not name.startswith("_"))
    common.refuse_unknown(unknown, "a field of a Linen LSTM, GRU or simple cell")
    zeros = jax.nn.initializers.zeros
    advice = "weights hold no initial state: leave it out, and pass the state to the layer"
    common.require("carry_init", fields.get("carry_init", zeros), [zeros], advice)
    counts = [sum(_part(cell, name) is not None for name in (*i, *h)) for i, h in _LAYOUTS]
    if not any(counts):
        raise TypeError(
            f"the cell is a {type(cell).__name__} without the layers of one; expected an NNX "
            "LSTM, GRU or simple cell, or the parameters of a Linen one"
        )
    input_side, hidden_side = _LAYOUTS[counts.index(max(counts))]
    (w_ih, b_ih), (w_hh, b_hh) = _side(cell, input_side), _side(cell, hidden_side)
    _refuse_other_layers(cell, input_side + hidden_side)
    kind = _CELLS.get(w_hh.shape[1] / w_hh.shape[0])
    if kind is None:
        counts = sorted(map(len, GATES.values()))
        raise ValueError(
            f"the hidden kernel has shape {w_hh.shape}; expected [H, n*H], n in {counts}"
        )
    hidden = w_hh.shape[0]
    common.require("features", fields.get("features", hidden), [hidden], "as the kernels have")
    nonlinearity = None
    if not isinstance(cell, Mapping):
        own = {name: getattr(cell, name) for name in _FUNCTION_FIELDS if hasattr(cell, name)}
        nonlinearity = _nonlinearity(own, kind, given)
    static = {"cell": kind, "nonlinearity": _nonlinearity(fields, kind, nonlinearity or given)}
    return {"w_ih": w_ih, "w_hh": w_hh, "b_ih": b_ih, "b_hh": b_hh}, static


def _concatenates(merge_fn: Any) -> bool:
    with jax.ensure_compile_time_eval():
        left, right = jnp.arange(8.0).reshape(2, 2, 1, 2)
        return bool(jnp.array_equal(merge_fn(left, right), jnp.concatenate([left, right], -1)))


def _cells_in(
    part: Any, fields: dict[str, Any], may_reverse: bool = False
) -> list[tuple[Any, Any]]:
    """Each cell of a cell, an `RNN` or a `Bidirectional`, with its fields."""
    settings = fields if isinstance(part, Mapping) else getattr(part, "__dict__", {})
    if isinstance(part, Mapping):
        part = part.get("params", part)

    def inside(name: str, may_reverse: bool = False) -> list[tuple[Any, Any]]:
        own = vars(fields[name]) if name in fields else fields
        return _cells_in(_part(part, name), own, may_reverse)

    if _part(part, "forward_rnn") is not None:
        if "merge_fn" in settings and not _concatenates(settings["merge_fn"]):
            raise ValueError(f"merge_fn is {settings['merge_fn']}; expected a concatenation")
        # A `Bidirectional` sets the directions itself.
        return inside("forward_rnn", True) + inside("backward_rnn", True)
    if _part(part, "cell") is not None:
        advice = "weights hold no direction: convert its cell, and call the layer with reverse=True"
        common.require(
            "reverse", settings.get("reverse", False) and not may_reverse, [False], advice
        )
        return inside("cell")
    is_bound = not isinstance(part, Mapping) and getattr(part, "scope", None) is not None
    return [(part.variables["params"], settings | fields) if is_bound else (part, fields)]


def from_flax(*cells: Any, nonlinearity: Nonlinearity | None = None, **fields: Any) -> Params:
    """One layer from a cell, an `RNN`, a `Bidirectional`, or a forward and a backward cell.

    Flax's LSTM carry is `(c, h)`, and ours is `(h, c)`. Layers stack with `+`. `time_major`
    is for the call to say.

    Args:
      cells: NNX `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell` modules, alone or in
        those wrappers. Linen ones come bound, or as their variables.
      nonlinearity: `"tanh"` or `"relu"`, required for a Linen `SimpleCell` without `fields`.
      fields: those of a Linen module, as in `vars(module)`, since its variables do not show them.
        Each is honoured or refused. One that is left out is taken to have Flax's default.

    Example:
      >>> from flax import nnx
      >>> so.interop.from_flax(nnx.GRUCell(5, 8, rngs=nnx.Rngs(0)))[0].w_hh.shape
      (1, 8, 24)
    """
    found = [pair for part in cells for pair in _cells_in(part, fields)]
    if len(found) not in (1, 2):
        raise ValueError(f"got {len(found)} cells; expected one, or a forward and a backward one")
    arrays, static = zip(*(_direction(cell, nonlinearity, own) for cell, own in found), strict=True)
    if static[0] != static[-1]:
        raise ValueError(f"the second cell is {static[-1]}; expected {static[0]}")
    return (common.join_directions(arrays, **static[0]),)
