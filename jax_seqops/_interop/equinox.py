"""Equinox's recurrent cells, whose gates are in our order."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._interop import common
from jax_seqops._rnn.weights import Cell, Params

_CELLS: dict[str, Cell] = {"LSTMCell": "lstm", "GRUCell": "gru"}


def _kind(cell: Any) -> Cell:
    """A subclass with a step of its own may compute anything."""
    owner = next((base for base in type(cell).__mro__ if "__call__" in vars(base)), type(cell))
    if not owner.__module__.startswith("equinox.") or owner.__name__ not in _CELLS:
        raise TypeError(
            f"the cell is a {type(cell).__name__}; expected Equinox's LSTMCell or GRUCell"
        )
    return _CELLS[owner.__name__]


def _direction(cell: Any) -> dict[str, jax.Array]:
    def array(name: str) -> jax.Array:
        return common.as_array(name, getattr(cell, name))

    arrays = {"w_ih": array("weight_ih").T, "w_hh": array("weight_hh").T}
    if not cell.use_bias:
        return arrays
    b_hh = jnp.zeros_like(array("bias"))
    if _kind(cell) == "gru":
        b_hh = b_hh.at[2 * cell.hidden_size :].set(array("bias_n"))
    return arrays | {"b_ih": array("bias"), "b_hh": b_hh}


def from_equinox(cell: Any, backward: Any = None) -> Params:
    """One layer from an `equinox.nn.LSTMCell` or `GRUCell`. Layers stack with `+`.

    Args:
      cell: the forward direction.
      backward: a second cell of the same kind, for a bidirectional layer.

    Example:
      >>> import equinox as eqx
      >>> so.interop.from_equinox(eqx.nn.GRUCell(5, 8, key=jax.random.key(0)))[0].w_hh.shape
      (1, 8, 24)
    """
    cells = [cell] if backward is None else [cell, backward]
    if (kind := _kind(cell)) != _kind(cells[-1]):
        raise ValueError(f"backward is a {type(backward).__name__}; expected {type(cell).__name__}")
    return (common.join_directions(list(map(_direction, cells)), cell=kind),)
