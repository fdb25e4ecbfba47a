"""The layout that all ops share, and how it meets meshes.

Every array of an op starts with one mapped axis for each `vmap` around the call, which has size 1
if that `vmap` does not map the array. Per-row arrays (data, state, lengths) go on `[B, ...]`, and
shared arrays (weights, keys) have no batch axis. Slices along the mapped axes are independent of
each other, and so are rows, except that a shared result is a sum over the rows.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

type Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Result:
    """One result of an op or handler. `shape` leaves out the mapped and batch axes."""

    shape: tuple[int, ...]
    dtype: Any
    shared: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))


@dataclasses.dataclass(frozen=True)
class Signature:
    """How the operands and results of one call are laid out. Methods take arrays or their types."""

    shared: Collection[str]
    results: Mapping[str, Result]
    mapped_axes: int
    summed_axes: int
    """Along this many of the last mapped axes, a result has the size of the operand of its name.
    So the gradient of an operand that is not mapped is a sum over the slices."""

    def sizes(self, operands: Mapping[str, Any]) -> tuple[int, ...]:
        """Of the mapped axes."""
        return jnp.broadcast_shapes(*(x.shape[: self.mapped_axes] for x in operands.values()))

    def result_shape(self, name: str, operands: Mapping[str, Any]) -> tuple[int, ...]:
        result, sizes = self.results[name], self.sizes(operands)
        if self.summed_axes:
            first = self.mapped_axes - self.summed_axes
            sizes = sizes[:first] + operands[name].shape[first : self.mapped_axes]
        batch = () if result.shared else (operands["x"].shape[self.mapped_axes],)
        return *sizes, *batch, *result.shape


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


def is_explicitly_sharded(arrays: Iterable[Any]) -> bool:
    return any(any(jax.typeof(x).sharding.spec) for x in arrays)


@dataclasses.dataclass(frozen=True)
class Placement:
    """The explicit mesh axes that the mapped axes and the batch axis are sharded over."""

    mesh: Any
    mapped: tuple[Any, ...]
    batch: Any

    @classmethod
    def of(cls, avals: Mapping[str, Any], signature: Signature) -> "Placement":
        meshes = [aval.sharding.mesh for aval in avals.values()]
        chosen: list[Any] = []
        for axis in range(signature.mapped_axes + 1):
            specs = [
                aval.sharding.spec[axis]
                for name, aval in avals.items()
                if axis < signature.mapped_axes or name not in signature.shared
            ]
            spec = next(filter(None, specs), None)
            taken = any(set(_as_tuple(spec)) & set(_as_tuple(other)) for other in chosen)
            chosen.append(None if taken else spec)
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        return cls(mesh, tuple(chosen[:-1]), chosen[-1])

    def spec(self, shape: tuple[int, ...], shared: bool) -> jax.P:
        mapped = (None if size == 1 else s for size, s in zip(shape, self.mapped, strict=False))
        return jax.P(*mapped) if shared else jax.P(*mapped, self.batch)

    def sharding(self, shape: tuple[int, ...], shared: bool) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, self.spec(shape, shared))

    def axes_outside(self, spec: jax.P) -> tuple[Any, ...]:
        """The mesh axes that divide the work, but not an array with `spec`."""
        others = (axes for axes in (*self.mapped, self.batch) if axes not in tuple(spec))
        return tuple(axis for axes in others for axis in _as_tuple(axes))


def align(arrays: Arrays, signature: Signature) -> Arrays:
    """Gives all operands one placement: the same varying axes, and the same explicit sharding.

    Without the first, the gradient of a weight that `shard_map` replicates would miss its sum.
    """
    arrays = {name: vary_like(x, *arrays.values()) for name, x in arrays.items()}
    if not is_explicitly_sharded(arrays.values()):
        return arrays
    placement = Placement.of({name: jax.typeof(x) for name, x in arrays.items()}, signature)
    return {
        name: jax.reshard(x, placement.sharding(x.shape, name in signature.shared))
        for name, x in arrays.items()
    }


def per_device(
    function: Callable[[Arrays], Arrays], arrays: Arrays, signature: Signature
) -> Arrays:
    """Runs `function` on each device's share of aligned `arrays`."""
    placement = Placement.of({name: jax.typeof(x) for name, x in arrays.items()}, signature)
    out_specs = {
        name: placement.spec(signature.result_shape(name, arrays), result.shared)
        for name, result in signature.results.items()
    }

    def over_shard(arrays: Arrays) -> Arrays:
        outputs = function({name: vary_like(x, *arrays.values()) for name, x in arrays.items()})
        return {
            name: lax.psum(vary_like(y, *arrays.values()), placement.axes_outside(out_specs[name]))
            for name, y in outputs.items()
        }

    if not any((*placement.mapped, placement.batch)):
        return over_shard(arrays)
    in_specs = {
        name: placement.spec(x.shape, name in signature.shared) for name, x in arrays.items()
    }
    return jax.shard_map(
        over_shard,
        mesh=placement.mesh,
        axis_names=set(placement.mesh.explicit_axes),
        in_specs=(in_specs,),
        out_specs=out_specs,
    )(arrays)
