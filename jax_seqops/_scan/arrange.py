"""Moves arrays between the shapes that a step gives them, and those that the kernels take.

Nothing is copied where the step's order is rows, heads, lanes, units.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._scan import axes, elementwise, graph
from jax_seqops._scan.axes import Axes, Factor, Grid
from jax_seqops._scan.lanes import Block

# For each axis of the kernel's array: its factors, and for each its place in the step's, if any.
type _Groups = list[list[tuple[Factor, int | None]]]


def _places(wanted: Sequence[Factor], given: list[Factor], among: range | list[int]) -> Any:
    return [(f, next((i for i in among if given[i] is f), None)) for f in wanted]


def _lane_places(given: list[Factor], among: range | list[int]) -> Any:
    return [(given[i], i) for i in among if given[i].is_lane]


def _on_its_mesh(x: jax.Array, spec: Sequence[Any]) -> jax.NamedSharding:
    return jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P(*spec))


def _unsharded(x: jax.Array) -> jax.Array:
    return jax.reshard(x, _on_its_mesh(x, ())) if graph.mesh_axes(x) else x


def _reshape(x: jax.Array, new_axes: Sequence[Axes], grid: Grid) -> jax.Array:
    """Keeps the rows sharded, as an explicit mesh cannot follow most reshapes by itself."""
    shape, names = list(map(axes.size_of, new_axes)), graph.mesh_axes(x)
    if not names:
        return x.reshape(shape)
    spec = [names if grid.is_led_by_rows(axis) else None for axis in new_axes]
    return lax.reshape(x, shape, out_sharding=_on_its_mesh(x, spec))


def _gather(x: jax.Array, given: list[Factor], groups: _Groups, grid: Grid) -> jax.Array:
    """Broadcasts along the factors that `x` lacks."""
    pairs = [pair for group in groups for pair in group]
    x = _reshape(x, [[f] for f in given], grid).transpose([i for _, i in pairs if i is not None])
    present = [at for at, (_, i) in enumerate(pairs) if i is not None]
    if len(present) < len(pairs):
        x = jnp.expand_dims(x, [at for at in range(len(pairs)) if at not in present])
        # The gradient of a broadcast is a sum, which XLA takes in the dtype that it finds.
        x = jnp.broadcast_to(x.astype(jnp.float32), [f.size for f, _ in pairs]).astype(x.dtype)
    return _reshape(x, [[f for f, _ in group] for group in groups], grid)


def _groups(grid: Grid, given: list[Factor], time: Factor, per_unit: bool) -> _Groups:
    every = range(len(given))
    time_, rows, heads, units = (
        _places(some, given, every)
        for some in (axes.leaves([time]), grid.rows, grid.heads, grid.units * per_unit)
    )
    return [time_, rows, heads, _lane_places(given, every), units]


def to_kernel(x: Any, of: Axes, grid: Grid, steps: Any = 1, per_unit: bool = True) -> jax.Array:
    """`[B, steps, heads, lanes, H]`, of floats."""
    time = Factor(steps)
    given = axes.leaves([time, *of])
    groups = _groups(grid, given, time, per_unit)
    parts = [_gather(part, given, groups, grid) for part in elementwise.to_floats(jnp.asarray(x))]
    joined = parts[0] if len(parts) == 1 else lax.collapse(jnp.stack(parts, 4), 3, 5)
    return joined.astype(elementwise.storage_dtype(x.dtype)).swapaxes(0, 1)


def from_kernel(x: jax.Array, of: Axes, grid: Grid, aval: Any) -> jax.Array:
    """Undoes `to_kernel`, and gives `[steps, ...]`, with each step of that type."""
    dtype, specs = aval.dtype, zip(of, aval.sharding.spec, strict=True)
    if not any(spec and grid.is_led_by_rows([axis]) for axis, spec in specs):
        x = _unsharded(x)
    time, count = Factor(x.shape[1]), elementwise.float_count(dtype)
    given = axes.leaves([time, *of])
    pairs = [pair for group in _groups(grid, given, time, True) for pair in group]
    order = [i for _, i in pairs if i is not None]

    def scatter(part: jax.Array) -> jax.Array:
        part = _reshape(part.swapaxes(0, 1), [[f] for f, _ in pairs], grid)
        part = part[tuple(0 if i is None else slice(None) for _, i in pairs)]
        part = part.transpose([order.index(i) for i in range(len(given))])
        return _reshape(part, [[axis] for axis in (time, *of)], grid)

    value = elementwise.from_floats([scatter(x[:, :, :, i::count]) for i in range(count)], dtype)
    value = lax.complex(*value) if isinstance(value, elementwise.Complex) else value.astype(dtype)
    return graph.typed_as(value, aval, leading=1)


def block_of(matrix: jax.Array, block: Block, grid: Grid) -> jax.Array:
    """`[heads, H, gates * H]`."""
    product, given, axis_of = block.product, [], []
    for index, axis in enumerate(product.matrix_axes):
        given += axes.leaves([axis])
        axis_of += [index] * len(axes.leaves([axis]))
    batch, contracted, free = (
        [i for axis in role[1] for i, own in enumerate(axis_of) if own == axis]
        for role in (product.batch, product.contracted, product.free)
    )
    groups = [
        _lane_places(given, batch),
        _lane_places(given, contracted),
        _places(grid.heads, given, batch),
        _places(grid.units, given, contracted),
        _lane_places(given, free) + _places(grid.units, given, free),
    ]
    blocks = _gather(_unsharded(matrix), given, groups, grid)
    return blocks[block.batch_lane, block.contracted_lane]
