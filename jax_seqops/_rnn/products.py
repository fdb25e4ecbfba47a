"""The large products around the recurrence, in the forms that XLA runs best."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import numerics


@dataclasses.dataclass(frozen=True)
class Products:
    """They sum in float32, and round the result only if it is wanted in the compute `dtype`."""

    dtype: Any
    exact: bool
    partitioned: bool
    """Whether XLA may spread the batch over devices."""
    steps: int
    largest: int
    """The multiplications in the layer's largest product."""

    def einsum(self, equation: str, a: jax.Array, b: jax.Array, wanted: Any) -> jax.Array:
        precision: Any = numerics.lax_precision(self.exact)
        slight = isinstance(self.largest, int) and self.largest <= 2**28 and self.steps >= 256
        if slight and self._is_tf32():
            # cuBLAS would reserve 32 MiB, more than the whole layer needs. XLA has its own code for
            # this more precise form, whose few extra microseconds are lost among so many steps.
            precision = lax.DotAlgorithmPreset.BF16_BF16_F32_X3
        dtype = self.dtype if wanted == self.dtype else jnp.float32
        if isinstance(self.largest, int) and self.largest <= 8**3 and self.dtype.itemsize == 2:
            # XLA pads every axis of a 16-bit product to 8, for each of a `vmap`'s many layers.
            a, b = a.astype(jnp.float32), b.astype(jnp.float32)
            return jnp.einsum(equation, a, b, precision=lax.Precision.HIGHEST).astype(dtype)
        return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=dtype)

    def weight_gradient(self, x: jax.Array, d_gates: jax.Array, wanted: Any) -> jax.Array:
        """`[D, I, K]`, from `x [B, T, D, I]` and `d_gates [B, T, D, K]`."""
        batch, steps, directions, inputs = x.shape
        positions, width = batch * steps, d_gates.shape[-1]
        large = isinstance(positions, int) and positions >= 4096 and inputs >= 256 and width >= 1024
        if not (large and self._is_tf32()) or self.partitioned:
            return self.einsum("btdi,btdk->dik", x, d_gates, wanted)
        # Hopper's TF32 product is slow unless the summed axis is last in one factor, which repays a
        # transposed copy of the smaller. Flat, the copy cannot be turned into a change of layout.
        # A very long sum is cut into slices, or too few blocks would share it.
        slices = math.gcd(positions, 16) if positions >= 64 * width else 1
        x = x.reshape(slices, -1, directions, inputs).transpose(0, 2, 3, 1)
        x = lax.optimization_barrier(x.ravel()).reshape(x.shape)
        d_gates = d_gates.reshape(slices, -1, directions, width)
        return lax.optimization_barrier(self.einsum("sdin,sndk->sdik", x, d_gates, wanted)).sum(0)

    def _is_tf32(self) -> bool:
        return self.dtype == jnp.float32 and not self.exact
