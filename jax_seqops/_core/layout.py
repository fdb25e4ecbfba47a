"""The layout that all ops share, and how it meets meshes.

Every array of an op has a leading group axis. Per-row arrays (data, state, lengths) are
`[G, B, ...]`; shared arrays (weights, keys) are `[G, ...]`. Groups are independent of each other,
and so are rows, except that a shared result is a sum over the rows.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

type Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Result:
    """One result of an op or handler. `shape` leaves out the group and batch axes."""

    shape: tuple[int, ...]
    dtype: Any
    shared: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))


def vary_like(x: jax.Array, *others: jax.Array) -> jax.Array:
    """Marks `x` as varying over every `shard_map` axis that one of `others` varies over."""
    wanted = frozenset().union(*(jax.typeof(other).mat.varying for other in others))
    missing = tuple(sorted(wanted - jax.typeof(x).mat.varying, key=str))
    return lax.pcast(x, missing, to="varying") if missing else x


def zeros_beside(x: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Zeros that can start a loop whose body mixes them with `x`."""
    return vary_like(jnp.zeros(shape, dtype), x)


def _as_tuple(axes: Any) -> tuple[Any, ...]:
    return () if axes is None else axes if isinstance(axes, tuple) else (axes,)


@dataclasses.dataclass(frozen=True)
class Placement:
    """The explicit mesh axes that the group and batch axes are sharded over."""

    mesh: Any
    group: Any
    batch: Any

    @classmethod
    def of(cls, avals: Mapping[str, Any], shared: Collection[str]) -> "Placement":
        shardings = {name: aval.sharding for name, aval in avals.items()}
        meshes = [s.mesh for s in shardings.values() if not s.mesh.empty]
        group = next((s.spec[0] for s in shardings.values() if s.spec[0]), None)
        rows = [s.spec[1] for name, s in shardings.items() if name not in shared]
        batch = next(filter(None, rows), None)
        if set(_as_tuple(group)) & set(_as_tuple(batch)):
            batch = None
        return cls(meshes[0] if meshes else next(iter(shardings.values())).mesh, group, batch)

    def spec(self, shared: bool) -> jax.P:
        return jax.P(self.group) if shared else jax.P(self.group, self.batch)

    def sharding(self, shared: bool) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, self.spec(shared))


def align(arrays: Arrays, shared: Collection[str]) -> Arrays:
    """Gives all operands one placement: the same varying axes, and the same explicit sharding.

    Without the first, the gradient of a weight that `shard_map` replicates would miss its sum.
    """
    arrays = {name: vary_like(x, *arrays.values()) for name, x in arrays.items()}
    avals = {name: jax.typeof(x) for name, x in arrays.items()}
    if not any(any(aval.sharding.spec) for aval in avals.values()):
        return arrays
    placement = Placement.of(avals, shared)
    return {name: jax.reshard(x, placement.sharding(name in shared)) for name, x in arrays.items()}


def per_device(
    function: Callable[[Arrays], Arrays],
    arrays: Arrays,
    shared: Collection[str],
    results: Mapping[str, Result],
) -> Arrays:
    """Runs `function`, written for one group, on each device's share of aligned `arrays`."""
    placement = Placement.of({name: jax.typeof(x) for name, x in arrays.items()}, shared)

    def over_groups(arrays: Arrays) -> Arrays:
        if next(iter(arrays.values())).shape[0] != 1:
            return jax.vmap(function)(arrays)
        outputs = function({name: x.reshape(x.shape[1:]) for name, x in arrays.items()})
        return {name: y[None] for name, y in outputs.items()}

    def over_shard(arrays: Arrays) -> Arrays:
        outputs = over_groups({name: vary_like(x, *arrays.values()) for name, x in arrays.items()})
        outputs = {name: vary_like(y, *arrays.values()) for name, y in outputs.items()}
        return {
            name: lax.psum(y, placement.batch) if results[name].shared and placement.batch else y
            for name, y in outputs.items()
        }

    if placement.group is None and placement.batch is None:
        return over_shard(arrays)
    return jax.shard_map(
        over_shard,
        mesh=placement.mesh,
        axis_names=set(placement.mesh.explicit_axes),
        in_specs=({name: placement.spec(name in shared) for name in arrays},),
        out_specs={name: placement.spec(result.shared) for name, result in results.items()},
    )(arrays)


class Fold:
    """Merges axes `at` and `at + 1` of arrays, and splits them again in results.

    An explicitly sharded axis must be the major one of the pair, or the merge would move data.
    """

    def __init__(self, arrays: Arrays, at: int) -> None:
        specs = [jax.typeof(x).sharding.spec for x in arrays.values()]
        outer, inner = (next((s[i] for s in specs if s[i]), None) for i in (at, at + 1))
        self._at, self._swap = at, inner is not None and outer is None
        self._axes = (inner, outer) if self._swap else (outer, inner)
        self._sizes = next(iter(arrays.values())).shape[at : at + 2][:: -1 if self._swap else 1]

    def _reshape(self, x: jax.Array, count: int, sizes: tuple[int, ...], axes: Any) -> jax.Array:
        """Replaces `count` axes from `at` on by axes of `sizes`, sharded over `axes`."""
        at, sharding = self._at, jax.typeof(x).sharding
        shape = (*x.shape[:at], *sizes, *x.shape[at + count :])
        spec = tuple(sharding.spec)
        if not any(spec[at : at + count]):
            return x.reshape(shape)
        changed = jax.P(*spec[:at], *axes, *spec[at + count :])
        return lax.reshape(x, shape, out_sharding=sharding.update(spec=changed))

    def merge(self, x: jax.Array) -> jax.Array:
        x = jnp.swapaxes(x, self._at, self._at + 1) if self._swap else x
        return self._reshape(x, 2, (self._sizes[0] * self._sizes[1],), self._axes[:1])

    def split(self, y: jax.Array) -> jax.Array:
        y = self._reshape(y, 1, self._sizes, (self._axes[0], None))
        if self._axes[1] is not None:
            sharding = jax.typeof(y).sharding
            spec = [*sharding.spec]
            spec[self._at + 1] = self._axes[1]
            y = jax.reshard(y, sharding.update(spec=jax.P(*spec)))
        return jnp.swapaxes(y, self._at, self._at + 1) if self._swap else y
