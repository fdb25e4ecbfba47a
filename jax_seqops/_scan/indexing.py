"""Rewrites indexing of whole gates, such as `gates.at[:, :H].add(1)`, into slices and joins."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_seqops._scan import graph
from jax_seqops._scan.graph import Atom, Eqn

_MOST_BLOCKS = 8
_UPDATES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "dynamic_update_slice": lambda old, new: new,
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-mul": jnp.multiply,
    "scatter-sub": jnp.subtract,
}
# What JAX does to a constant index before it uses it.
_ON_INDICES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "broadcast_in_dim": lambda x: x,
    "concatenate": lambda *parts: np.concatenate(parts),
    "lt": np.less,
    "pvary": lambda x: x,
    "select_n": lambda which, *cases: np.choose(which, cases),
}

type _Window = list[tuple[int, Any]]
"""The start and the size on each axis."""


def _indices(flat: graph.Graph, atoms: Sequence[Atom]) -> list[np.ndarray] | None:
    """The elements of these scalars or vectors, if literals alone decide them."""
    eqns, values = graph.needed_for(atoms, flat.eqns), dict[Atom, np.ndarray]()
    if graph.inputs_of(eqns, atoms) or any(eqn.primitive.name not in _ON_INDICES for eqn in eqns):
        return None

    def read(atoms: Sequence[Atom]) -> list[np.ndarray]:
        return [np.ravel(atom.val) if graph.is_literal(atom) else values[atom] for atom in atoms]

    for eqn in eqns:
        result = eqn.outvars[0]
        values[result] = _ON_INDICES[eqn.primitive.name](*read(eqn.invars))
        if result.aval.shape not in ((), values[result].shape):
            return None
    return read(atoms)


def _window(flat: graph.Graph, eqn: Eqn) -> _Window | None:
    """The part of its first operand that `eqn` reads or writes, if that is one fixed box."""
    name, numbers = eqn.primitive.name, eqn.params.get("dimension_numbers")
    rank = eqn.invars[0].aval.ndim
    axes: Sequence[int]
    if name == "dynamic_slice":
        indices, axes, sizes = eqn.invars[1:], range(rank), eqn.params["slice_sizes"]
    elif name == "dynamic_update_slice":
        indices, axes, sizes = eqn.invars[2:], range(rank), eqn.invars[1].aval.shape
    elif numbers.operand_batching_dims or eqn.invars[1].aval.ndim != 1:
        return None
    elif name == "gather":
        indices, axes, sizes = eqn.invars[1:], numbers.start_index_map, eqn.params["slice_sizes"]
    else:
        indices, axes = eqn.invars[1:2], numbers.scatter_dims_to_operand_dims
        given = iter(eqn.invars[2].aval.shape)
        sizes = [1 if i in numbers.inserted_window_dims else next(given) for i in range(rank)]
    if (known := _indices(flat, indices)) is None:
        return None
    starts = dict(zip(axes, (int(i) for index in known for i in index), strict=True))
    return [(starts.get(axis, 0), size) for axis, size in enumerate(sizes)]


def _cuts_gates(aval: Any, window: _Window) -> bool:
    """Whether it lies within the array, and cuts each axis into a few equal blocks at most."""
    return all(
        isinstance(whole, int)
        and isinstance(size, int)
        and not spec
        and 0 <= start < start + size <= whole <= _MOST_BLOCKS * math.gcd(whole, start, size)
        for whole, (start, size), spec in zip(aval.shape, window, aval.sharding.spec, strict=True)
        if (start, size) != (0, whole)
    )


def _read(window: _Window, shape: Sequence[int], x: jax.Array, *indices: Any) -> jax.Array:
    # With a symbolic size, `x[...]` would be a gather again.
    starts, ends = zip(*((start, start + size) for start, size in window), strict=True)
    return lax.slice(x, starts, ends).reshape(shape)


def _written(
    x: jax.Array, window: _Window, update: Callable[[jax.Array], jax.Array], axis: int = 0
) -> jax.Array:
    if axis == x.ndim:
        return update(x)
    start, size = window[axis]
    if size == x.shape[axis]:
        return _written(x, window, update, axis + 1)
    before, old, after = (
        lax.slice_in_dim(x, first, end, axis=axis)
        for first, end in ((0, start), (start, start + size), (start + size, None))
    )
    parts = before, _written(old, window, update, axis + 1), after
    return lax.concatenate([part for part in parts if part.shape[axis]], axis)


def _write(name: str, window: _Window, x: jax.Array, *others: jax.Array) -> jax.Array:
    new = others[name.startswith("scatter")]

    def update(old: jax.Array) -> jax.Array:
        return graph.typed_as(_UPDATES[name](old, new.reshape(old.shape)), jax.typeof(old))

    return _written(x, window, update)


def _reversed(axes: Sequence[int], x: jax.Array) -> jax.Array:
    for axis in axes:
        x = jnp.stack(jnp.unstack(x, axis=axis)[::-1], axis)
    return x


def as_slices(flat: graph.Graph, eqn: Eqn) -> Callable[..., jax.Array] | None:
    """A function of the same operands, or `None` if `eqn` is no such indexing."""
    name = eqn.primitive.name
    if name == "rev":
        aval, axes = eqn.invars[0].aval, eqn.params["dimensions"]
        one = [(0, 1 if axis in axes else size) for axis, size in enumerate(aval.shape)]
        return functools.partial(_reversed, axes) if _cuts_gates(aval, one) else None
    applies = name == "scatter" and eqn.params["update_jaxpr"]  # as in `x.at[0].apply(f)`
    if applies or name not in ("dynamic_slice", "gather", *_UPDATES):
        return None
    window = _window(flat, eqn)
    if window is None or not _cuts_gates(eqn.invars[0].aval, window):
        return None
    if name in _UPDATES:
        return functools.partial(_write, name, window)
    return functools.partial(_read, window, eqn.outvars[0].aval.shape)
