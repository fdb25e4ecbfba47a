"""`dropout`: argument checks and canonical shapes."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_seqops._core import checks, numerics
from jax_seqops._dropout import reference
from jax_seqops._dropout.primitives import dropout_op


def check_rate(name: str, rate: Any) -> float | jax.Array:
    """A known rate as a float in `[0, 1]`, or a traced one as a scalar without a gradient."""
    array: Any = rate if checks.is_traced(rate) else np.asarray(rate)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} is {rate!r}; expected a number from 0 to 1")
    checks.shape(name, array, (), "a scalar")
    if checks.is_traced(rate):
        return lax.stop_gradient(array)
    if not 0 <= float(array) <= 1:
        raise ValueError(f"{name} is {rate}; expected a number from 0 to 1")
    return float(array)


def check_key(key: Any) -> jax.Array:
    """One typed or raw `jax.random` key, as a typed key."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == jnp.uint32 and key.ndim >= 1:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"key is {key!r}; expected a key from jax.random.key or PRNGKey")
    checks.shape("key", key, (), "a single key")
    return key


def _threshold_and_scale(rate: float | jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Both come from the rate in float32, so that a traced rate gives a known one's mask."""
    xp: Any = np if isinstance(rate, float) else jnp
    single = xp.asarray(rate).astype(np.float32)
    wide = xp.asarray(rate).astype(numerics.sum_dtype(dtype))
    valid = (single >= 0) & (single <= 1)
    threshold = xp.where(valid, xp.round(single * reference.DRAW_RANGE), 0).astype(np.uint32)
    return jnp.asarray(threshold), jnp.asarray(1 / xp.where(valid & (wide < 1), 1 - wide, 1))


def _mask_shape(shape: tuple[int, ...], broadcast_dims: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(broadcast_dims, Sequence):
        raise TypeError(f"broadcast_dims is {broadcast_dims!r}; expected a sequence of axes")
    sizes = list(shape)
    for axis in broadcast_dims:
        if not -len(shape) <= checks.integer("broadcast_dims", axis) < len(shape):
            raise ValueError(f"broadcast_dims holds {axis}; expected an axis of shape {shape}")
        sizes[axis] = 1
    return tuple(sizes)


def _drop(x: jax.Array, implementation: checks.Implementation, **operands: Any) -> jax.Array:
    rows, columns = (x.shape[0] if x.ndim else 1), math.prod(x.shape[1:])
    checks.size_limit("the first axis of x", rows, 2**32)
    checks.size_limit("the product of the other axes of x", columns, 2**32)
    if any(jax.typeof(x).sharding.spec[1:]):
        if implementation == "cuda":
            raise ValueError(
                'implementation="cuda" has no kernel for x sharded beyond its first axis; '
                'expected None or "xla"'
            )
        return reference.dropout_in_place(x, **operands)
    row = jnp.arange(rows, dtype=jnp.uint32)
    y = dropout_op(None, implementation, x=x.reshape(rows, columns), row=row, **operands)["y"]
    return y.reshape(x.shape)


@overload
def dropout(
    x: ArrayLike,
    rate: float | jax.Array,
    key: jax.Array | None = None,
    *,
    deterministic: bool = False,
    broadcast_dims: Sequence[int] = (),
    return_mask: Literal[False] = False,
    implementation: checks.Implementation = None,
) -> jax.Array: ...


@overload
def dropout(
    x: ArrayLike,
    rate: float | jax.Array,
    key: jax.Array | None = None,
    *,
    deterministic: bool = False,
    broadcast_dims: Sequence[int] = (),
    return_mask: Literal[True],
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, jax.Array]: ...


def dropout(
    x: ArrayLike,
    rate: float | jax.Array,
    key: jax.Array | None = None,
    *,
    deterministic: bool = False,
    broadcast_dims: Sequence[int] = (),
    return_mask: bool = False,
    implementation: checks.Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Zeroes each element with probability `rate`, and scales the rest by `1 / (1 - rate)`.

    Args:
      x: floats of any shape.
      rate: from 0 to 1, with a resolution of 2^-16. A traced rate outside that range gives NaN.
      key: a `jax.random` key. Not needed if `deterministic`, or for a known rate of 0 or 1.
      deterministic: return `x`, of any dtype, unchanged.
      broadcast_dims: axes along which one mask is shared.
      return_mask: also return the boolean mask of kept elements, in the shape of `x`.
      implementation: `"cuda"`, `"xla"`, or `None` to choose by device. All give the same mask.

    Example:
      >>> y = so.dropout(jnp.ones((8, 100, 64)), 0.1, jax.random.key(0))
    """
    checks.one_of("implementation", implementation, (None, "cuda", "xla"))
    checks.flag("return_mask", return_mask)
    rate = check_rate("rate", rate)
    x = jnp.asarray(x) if checks.flag("deterministic", deterministic) else checks.floats("x", x)
    mask_shape = _mask_shape(x.shape, broadcast_dims)
    if deterministic or (isinstance(rate, float) and rate in (0, 1)):
        kept = bool(deterministic or rate == 0)
        y = x if kept else jnp.zeros_like(x)
        return (y, jnp.full_like(x, kept, bool)) if return_mask else y
    if key is None:
        raise ValueError("key is None; expected a jax.random key, unless deterministic=True")

    threshold, scale = _threshold_and_scale(rate, x.dtype)
    philox_key = reference.philox_key(jax.random.key_data(check_key(key)))

    def draw_mask(ones: jax.Array) -> jax.Array:
        one = jnp.float32(1)
        return _drop(ones, implementation, key=philox_key, threshold=threshold, scale=one) != 0

    if mask_shape == x.shape:
        y = _drop(x, implementation, key=philox_key, threshold=threshold, scale=scale)
        mask = draw_mask(jnp.ones_like(x, jnp.bfloat16)) if return_mask else None
    else:
        mask = draw_mask(jnp.ones(mask_shape, jnp.bfloat16))
        y = reference.scale_kept(x, mask, scale)
    if not isinstance(rate, float):
        y = jnp.where((rate >= 0) & (rate <= 1), y, jnp.nan)
    return (y, mask & jnp.ones_like(x, bool)) if return_mask and mask is not None else y
