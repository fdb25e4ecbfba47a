"""Runs a function that is written for one call over the mapped axes of `layout.py`.

A mapped axis whose slices share their weights is folded into the batch. Along any other, each slice
is an instance, which has weights of its own. This waits until the program is lowered, as only then
is it known whether XLA may shard these axes.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import layout, numerics, pieces
from jax_seqops._core.layout import Arrays, Signature

type Function = Callable[[Arrays], Arrays]

PART_AXIS = "seqops_part"
"""Names a `vmap` over parts of one batch, which a handler joins again."""
_INSTANCE_AXIS = "seqops_instance"


def part_count(size: Any, devices: int) -> int:
    """Cut into this many parts, an axis can be sharded in any way that divides it evenly."""
    return math.gcd(size, devices) if isinstance(size, int) else 1


def in_shardable_vmap() -> bool:
    """Whether the caller runs under a `vmap` over parts or instances, which XLA may shard.

    JAX's convolution merges a mapped axis with the batch or the channels, and XLA then gathers it.
    """
    for name in (PART_AXIS, _INSTANCE_AXIS):
        with contextlib.suppress(NameError):
            lax.axis_size(name)
            return True
    return False


def vmap_over(function: Function, axis: int, name: str | None = None) -> Function:
    """Maps `function` over `axis` of its arrays. One of size 1 there serves every slice."""

    def mapped(arrays: Arrays) -> Arrays:
        (size,) = jnp.broadcast_shapes(*((x.shape[axis],) for x in arrays.values()))
        axes = {key: axis if x.shape[axis] == size else None for key, x in arrays.items()}
        given = {k: x.squeeze(axis) if axes[k] is None else x for k, x in arrays.items()}
        return jax.vmap(function, (axes,), axis, axis_name=name)(given)

    return mapped


def _split(x: jax.Array, axis: int, parts: int) -> jax.Array:
    """Makes two axes of one: `parts`, and the rest. An axis of size 1 becomes two such."""
    pair = (1, 1) if x.shape[axis] == 1 else (parts, x.shape[axis] // parts)
    return x.reshape(*x.shape[:axis], *pair, *x.shape[axis + 1 :])


@dataclasses.dataclass(frozen=True)
class Mapper:
    """Calls `function(arrays, instances)`, which sees one instance and no mapped axes."""

    function: Callable[[Arrays, int], Arrays]
    signature: Signature
    devices: int
    """How many XLA's partitioner may spread the call over."""
    instances_copy_x: bool
    """Whether each instance needs its own copy of an `x` that is not mapped, as each row does."""

    def __call__(self, arrays: Arrays) -> Arrays:
        signature, sizes = self.signature, self.signature.sizes(arrays)
        shapes = {name: signature.result_shape(name, arrays) for name in signature.results}
        weights = [x.shape for name, x in arrays.items() if name in signature.shared]
        weights += [shapes[name] for name, result in signature.results.items() if result.shared]
        instance_axes = [a for a in range(len(sizes)) if any(shape[a] != 1 for shape in weights)]

        x = arrays["x"]
        copied = [
            axis
            for axis, size in enumerate(sizes)
            if x.shape[axis] != size and (self.instances_copy_x or axis not in instance_axes)
        ]
        copies = x.dtype.itemsize * x.size * math.prod(sizes[axis] for axis in copied)
        if copied and isinstance(copies, int) and copies > pieces.SCRATCH_BYTES * self.devices:
            axis = max(copied, key=lambda a: sizes[a] // part_count(sizes[a], self.devices))
            if sizes[axis] > part_count(sizes[axis], self.devices):
                return self._in_pieces(arrays, shapes, axis, copies)

        instances = math.prod(sizes[axis] for axis in instance_axes)
        rows = [size for axis, size in enumerate(sizes) if axis not in instance_axes]
        function = self._over_rows(
            lambda arrays: self.function(arrays, instances), [*rows, x.shape[len(sizes)]]
        )
        for earlier, axis in reversed(list(enumerate(instance_axes))):
            function = vmap_over(
                function, axis - earlier, _INSTANCE_AXIS if self.devices > 1 else None
            )

        def total(y: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            axes = [axis for axis in range(len(sizes)) if y.shape[axis] != shape[axis]]
            return y.sum(axes, keepdims=True) if axes else y

        return {name: total(y, shapes[name]) for name, y in function(arrays).items()}

    def _over_rows(self, function: Function, sizes: list[int]) -> Function:
        """Folds axes of `sizes`, the last of which is the batch axis, into one.

        Merged axes can be sharded only along the major one. So that must be the last one that XLA
        may shard, and any other such axis is first cut into parts, which stay apart.
        """
        shardable = [axis for axis, size in enumerate(sizes) if part_count(size, self.devices) > 1]
        major, signature, batch_axis = max(shardable, default=0), self.signature, len(sizes) - 1

        def merged(arrays: Arrays) -> Arrays:
            rows = {name: x for name, x in arrays.items() if name not in signature.shared}
            own = jnp.broadcast_shapes(*(x.shape[: len(sizes)] for x in rows.values()))
            order = own[major], *own[:major], *own[major + 1 :]

            def merge(name: str, x: jax.Array) -> jax.Array:
                if name in signature.shared:
                    return x.reshape(x.shape[batch_axis:])
                x = jnp.broadcast_to(x, own + x.shape[len(own) :])
                return lax.collapse(jnp.moveaxis(x, major, 0), 0, len(own))

            def unmerge(name: str, y: jax.Array) -> jax.Array:
                if signature.results[name].shared:
                    return jnp.expand_dims(y, range(batch_axis))
                return jnp.moveaxis(y.reshape(*order, *y.shape[1:]), 0, major)

            outputs = function({name: merge(name, x) for name, x in arrays.items()})
            return {name: unmerge(name, y) for name, y in outputs.items()}

        def in_parts(inner: Function, axis: int) -> Function:
            def outer(arrays: Arrays) -> Arrays:
                parts = part_count(sizes[axis], self.devices)
                arrays = {name: _split(x, axis, parts) for name, x in arrays.items()}
                outputs = vmap_over(inner, axis, PART_AXIS)(arrays)
                return {name: lax.collapse(y, axis, axis + 2) for name, y in outputs.items()}

            return outer

        whole = merged if batch_axis else function
        for axis in shardable[:-1]:
            whole = in_parts(whole, axis)
        return whole

    def _in_pieces(self, arrays: Arrays, shapes: dict[str, Any], axis: int, copies: int) -> Arrays:
        """Takes a few slices of `axis` at a time, from each device's share alike."""
        size = self.signature.sizes(arrays)[axis]
        parts = part_count(size, self.devices)

        def cut(x: jax.Array, start: jax.Array, count: int) -> jax.Array:
            if x.shape[axis] == 1:
                return x
            some = lax.dynamic_slice_in_dim(_split(x, axis, parts), start, count, axis + 1)
            return lax.collapse(some, axis, axis + 2)

        def step(outputs: Arrays, start: jax.Array, count: int) -> Arrays:
            found = self({name: cut(x, start, count) for name, x in arrays.items()})
            return {
                name: y + _split(found[name], axis, parts).astype(y.dtype)
                if shapes[name][axis] == 1
                else lax.dynamic_update_slice_in_dim(
                    y, _split(found[name], axis, parts), start, axis + 1
                )
                for name, y in outputs.items()
            }

        def zeros(name: str) -> jax.Array:
            dtype = self.signature.results[name].dtype
            dtype = numerics.sum_dtype(dtype) if shapes[name][axis] == 1 else dtype
            return _split(layout.zeros_beside(arrays["x"], shapes[name], dtype), axis, parts)

        at_once = max(size * pieces.SCRATCH_BYTES * self.devices // (copies * parts), 1)
        outputs = pieces.fold(step, {name: zeros(name) for name in shapes}, size // parts, at_once)
        return {
            name: lax.collapse(y, axis, axis + 2).astype(self.signature.results[name].dtype)
            for name, y in outputs.items()
        }
