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
    """Calls the kernels of `kind` on `size` output positions at a time."""

    kind: type[Kernels]
    size: int

    def _reach(self) -> int:
        return (self.kernel.shape[0] - 1) * self.config.dilation

    def _segment(
        self, first_in: jax.Array, first_out: jax.Array, output_steps: int, padding: int
    ) -> Kernels:
        """The convolution between the two sides from these positions on."""

        def rest(lengths: jax.Array | None, start: jax.Array) -> jax.Array | None:
            return None if lengths is None else lengths - start

        return self.kind(
            dataclasses.replace(self.config, padding=padding),
            self.launch,
            self.kernel,
            rest(self.input_lengths, first_in),
            rest(self.output_lengths, first_out),
            None if self.starts is None else _cut(self.starts, first_out, output_steps) - first_in,
        )

    def _for_output(self, x: jax.Array, start: jax.Array, count: int) -> tuple[Kernels, jax.Array]:
        """A segment of the output side, and the part of the input side `x` that it meets."""
        first = start * self.config.stride - self.config.padding
        steps = (count - 1) * self.config.stride + self._reach() + 1
        return self._segment(first, start, count, 0), _cut(x, first, steps)

    def _for_input(self, x: jax.Array, start: jax.Array, count: int) -> tuple[Kernels, jax.Array]:
        """The other way round, for a `start` that is a multiple of the stride."""
        stride = self.config.stride
        earlier = -((self.config.padding - self._reach()) // stride)
        first, padding = start // stride - earlier, self.config.padding + earlier * stride
        steps = (count - 1 + padding) // stride + 1
        return self._segment(start, first, steps, padding), _cut(x, first, steps)

    def cross(self, x: jax.Array, steps: int, **options: Any) -> list[jax.Array]:
        transposed, (_, inputs, outputs) = options["transposed"], self.kernel.shape

        def step(written: list[jax.Array], start: jax.Array, count: int) -> list[jax.Array]:
            segment, read = (self._for_input if transposed else self._for_output)(x, start, count)
            return [
                lax.dynamic_update_slice_in_dim(y, found, start, 1)
                for y, found in zip(written, segment.cross(read, count, **options), strict=True)
            ]

        shape = x.shape[0], steps, inputs * self.config.groups if transposed else outputs
        zeros = [layout.zeros_beside(x, shape, x.dtype)] * (1 + options.get("save", False))
        size = self.size * (self.config.stride if transposed else 1)
        return pieces.fold(step, zeros, steps, min(size, steps))

    def weight_gradients(
        self, inputs: jax.Array, outputs: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        def step(sums: Any, start: jax.Array, count: int) -> Any:
            segment, read = self._for_output(inputs, start, count)
            found = segment.weight_gradients(
                read, lax.dynamic_slice_in_dim(outputs, start, count, 1)
            )
            return jax.tree.map(jnp.add, sums, found)

        zeros = layout.zeros_beside(outputs, self.kernel.shape, jnp.float32)
        return pieces.fold(step, (zeros, zeros[0, 0]), outputs.shape[1], self.size)


def within_memory(ours: Kernels, x: jax.Array) -> Kernels:
    """`ours`, in segments if their copies would be large, and not small beside the data."""
    config, launch, (_, inputs, outputs) = ours.config, ours.launch, ours.kernel.shape
    steps = x.shape[1] if config.transposed else config.steps
    copied, data = ours.copied_per_position(), inputs * config.groups * config.stride + outputs
    per_step = copied * x.dtype.itemsize * x.shape[0] * launch.instances // launch.devices
    if not isinstance(per_step * steps, int) or 4 * copied <= data:
        return ours
    size = max(pieces.SCRATCH_BYTES // max(per_step, 1), 1)
    return Segmented(**vars(ours), kind=type(ours), size=size) if size < steps else ours
