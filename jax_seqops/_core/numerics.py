"""Precision and dtype rules that the ops share."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_BEYOND_TF32 = ("F32_F32_F32", "F64_F64_F64", "_X3", "_X6", "_X9")


def wants_exact(precision: lax.PrecisionLike) -> bool:
    """Whether `precision`, or else the ambient default, asks for more than TF32."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return any(map(wants_exact, precision))
    if isinstance(precision, lax.DotAlgorithmPreset):
        precision = precision.name
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return precision.endswith(_BEYOND_TF32)
    try:
        return precision is not None and lax.Precision(precision) == lax.Precision.HIGHEST
    except ValueError:
        raise ValueError(
            f"precision is {precision!r}; expected None, a jax.lax.Precision, a "
            'DotAlgorithmPreset, or a name such as "default" or "highest"'
        ) from None


def lax_precision(exact: bool) -> lax.Precision:
    return lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT


def sum_dtype(dtype: Any) -> np.dtype:
    """The dtype that sums and state are held in."""
    return np.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round_to(x: jax.Array, dtype: Any) -> jax.Array:
    return x.astype(dtype).astype(x.dtype)


_round_to.defjvp(lambda dtype, primals, tangents: (_round_to(primals[0], dtype), tangents[0]))


def as_operand(x: jax.Array, dtype: Any) -> jax.Array:
    """`x` rounded to the compute `dtype` but held in the sum dtype, as is its gradient.

    Plain casts would round a float32 weight's gradient to float16, where it can overflow.
    """
    wide = x.astype(sum_dtype(dtype))
    return wide if dtype in (x.dtype, wide.dtype) else _round_to(wide, dtype)


def within(lengths: jax.Array, size: int) -> jax.Array:
    """`[B, size]`, true before each row's length."""
    return jnp.arange(size, dtype=jnp.int32)[None] < lengths[:, None]


def zero_padding(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """`x [B, T, ...]` with zeros selected, not multiplied, into its padding."""
    if lengths is None:
        return x
    return jnp.where(jnp.expand_dims(within(lengths, x.shape[1]), range(2, x.ndim)), x, 0)


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def pad_axis(x: jax.Array, axis: int, size: int, mode: str = "constant") -> jax.Array:
    """`x` with zeros appended along `axis` up to `size`, or as `jnp.pad` would in that `mode`."""
    if x.shape[axis] == size:
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, mode)
