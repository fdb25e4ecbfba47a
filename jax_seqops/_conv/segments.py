"""Runs a long convolution in segments of time, where fitting it to the kernels copies too much.

A narrow layer's padded channels or windows can be hundreds of times the size of its data.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._conv.kernels import Kernels
from jax_seqops._core import layout, pieces


def _cut(x: jax.Array, start: jax.Array, count: int) -> jax.Array:
    """`count` steps of `x` from `start` on, with zeros beyond either end."""
    steps = start + jnp.arange(count, dtype=jnp.int32)
    return x.at[:, steps].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Segmented(Kernels):
    """Calls the kernels of `kind` on `size` far positions at a time."""

    kind: type[Kernels]
    size: int

    def _reach(self) -> int:
        return (self.kernel.shape[0] - 1) * self.config.dilation

    def _segment(self, near: jax.Array, far: jax.Array, far_steps: int, padding: int) -> Kernels:
        """The convolution between the two sides from these positions on."""

        def rest(lengths: jax.Array | None, start: jax.Array) -> jax.Array | None:
            return None if lengths is None else lengths - start

        return self.kind(
            dataclasses.replace(self.config, padding=padding),
            self.launch,
            self.kernel,
            rest(self.near_lengths, near),
            rest(self.far_lengths, far),
            None if self.starts is None else _cut(self.starts, far, far_steps) - near,
        )

    def _for_far(self, x: jax.Array, start: jax.Array, count: int) -> tuple[Kernels, jax.Array]:
        """A segment of the far side, and the part of the near side `x` that it meets."""
        near = start * self.config.stride - self.config.padding
        steps = (count - 1) * self.config.stride + self._reach() + 1
        return self._segment(near, start, count, 0), _cut(x, near, steps)

    def _for_near(self, x: jax.Array, start: jax.Array, count: int) -> tuple[Kernels, jax.Array]:
        """The other way round, for a `start` that is a multiple of the stride."""
        stride = self.config.stride
        earlier = -((self.config.padding - self._reach()) // stride)
        far, padding = start // stride - earlier, self.config.padding + earlier * stride
        steps = (count - 1 + padding) // stride + 1
        return self._segment(start, far, steps, padding), _cut(x, far, steps)

    def cross(self, x: jax.Array, steps: int, **options: Any) -> list[jax.Array]:
        transposed, (_, near, far) = options["transposed"], self.kernel.shape

        def step(outputs: list[jax.Array], start: jax.Array, count: int) -> list[jax.Array]:
            segment, read = (self._for_near if transposed else self._for_far)(x, start, count)
            return [
                lax.dynamic_update_slice_in_dim(y, found, start, 1)
                for y, found in zip(outputs, segment.cross(read, count, **options), strict=True)
            ]

        shape = x.shape[0], steps, near * self.config.groups if transposed else far
        zeros = [layout.zeros_beside(x, shape, x.dtype)] * (1 + options.get("save", False))
        size = self.size * (self.config.stride if transposed else 1)
        return pieces.fold(step, zeros, steps, min(size, steps))

    def weight_gradients(self, near: jax.Array, far: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(sums: Any, start: jax.Array, count: int) -> Any:
            segment, read = self._for_far(near, start, count)
            found = segment.weight_gradients(read, lax.dynamic_slice_in_dim(far, start, count, 1))
            return jax.tree.map(jnp.add, sums, found)

        zeros = layout.zeros_beside(far, self.kernel.shape, jnp.float32)
        return pieces.fold(step, (zeros, zeros[0, 0]), far.shape[1], self.size)


def within_memory(ours: Kernels, x: jax.Array) -> Kernels:
    """`ours`, in segments if their copies would be large, and not small beside the data."""
    config, launch, (_, near, far) = ours.config, ours.launch, ours.kernel.shape
    steps = x.shape[1] if config.transposed else config.steps
    copied, data = ours.copied_per_position(), near * config.groups * config.stride + far
    per_step = copied * x.dtype.itemsize * x.shape[0] * launch.groups // launch.devices
    if not isinstance(per_step * steps, int) or 4 * copied <= data:
        return ours
    size = max(pieces.SCRATCH_BYTES // max(per_step, 1), 1)
    return Segmented(**vars(ours), kind=type(ours), size=size) if size < steps else ours
