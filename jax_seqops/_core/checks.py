"""Argument checks. Each error names the argument, what came and what was expected."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

type Implementation = Literal["cuda", "xla"] | None
type Integers = jax.Array | np.ndarray | Sequence[Any] | int

_FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


def one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; expected a Python integer")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} is {value}; expected at least {minimum}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def float_dtype(name: str, dtype: Any) -> None:
    if np.dtype(dtype) not in _FLOATS:
        raise TypeError(
            f"{name} has dtype {np.dtype(dtype)}; expected float32, bfloat16, float16 or float64"
        )


def floats(name: str, value: Any) -> jax.Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is a {type(value).__name__}; expected a float array") from error
    float_dtype(name, array.dtype)
    return array


def shape(name: str, value: Any, expected: tuple[int, ...], meaning: str) -> None:
    if tuple(value.shape) != expected:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {expected}, {meaning}")


def size_limit(name: str, size: int, limit: int = 2**30) -> None:
    """Kernels count along one axis in 32 bits, though their offsets are 64-bit."""
    if isinstance(size, int) and size > limit:
        raise ValueError(f"{name} is {size}; expected at most {limit}")


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def is_readable(value: Any) -> bool:
    """Whether this process can look at all of `value` now."""
    leaves = jax.tree.leaves(value)
    return not is_traced(value) and all(getattr(x, "is_fully_addressable", True) for x in leaves)


def integers(name: str, value: Integers) -> jax.Array | np.ndarray:
    """An integer array: NumPy if the values are known now, so that they can be checked."""
    try:
        array = np.asarray(value) if is_readable(value) else jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged; expected a padded array") from error
    if array.size == 0 and isinstance(value, list | tuple):
        return array.astype(np.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {array.dtype}; expected integers")
    return array


def to_int32(array: jax.Array | np.ndarray) -> Any:
    """Narrows without wrapping: a value that does not fit becomes -1, which is never valid."""
    if np.iinfo(array.dtype).max <= np.iinfo(np.int32).max:
        return array.astype(np.int32)
    where: Any = np.where if isinstance(array, np.ndarray) else jnp.where
    fits = (array >= 0) & (array <= np.iinfo(np.int32).max)
    return where(fits, array.astype(np.int32), np.int32(-1))


def lengths(
    name: str, value: Integers | None, batch: tuple[int, ...], maximum: int
) -> tuple[jax.Array | None, jax.Array | None]:
    """Returns int32 lengths `[B]`, and which rows are valid if that is only known at run time.

    `batch` is `(B,)`, or `()` for one example. An invalid traced length is replaced by 0.
    """
    if value is None:
        return None, None
    array = integers(name, value)
    shape(name, array, batch, "one per example")
    rows = to_int32(array if batch else array[None])
    if isinstance(array, np.ndarray) and isinstance(maximum, int):
        wrong = (rows < 0) | (rows > maximum)
        if wrong.any():
            found = array.reshape(-1)[wrong][0]
            raise ValueError(f"{name} holds {found}; expected values from 0 to {maximum}")
        return jnp.asarray(rows), None
    valid = (rows >= 0) & (rows <= maximum)
    return jnp.where(valid, rows, 0), valid


def booleans(name: str, value: Any, expected: tuple[int, ...], meaning: str) -> jax.Array:
    array = jnp.asarray(value)
    if array.dtype != jnp.bool_:
        raise TypeError(f"{name} has dtype {array.dtype}; expected bool")
    shape(name, array, expected, meaning)
    return array


def poison_with_nan(valid: jax.Array | None, result: jax.Array) -> jax.Array:
    """Turns the invalid rows of `result` into NaN or -1, through which no gradient passes."""
    if valid is None:
        return result
    marker = jnp.nan if jnp.issubdtype(result.dtype, jnp.floating) else -1
    return jnp.where(jnp.expand_dims(valid, range(1, result.ndim)), result, marker)
