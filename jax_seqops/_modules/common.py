"""What the recurrent and the convolution modules share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

type Initializer = Callable[[jax.Array, tuple[int, ...], Any], Any]


def promote(x: Any, weights: Any, dtype: DTypeLike | None) -> jax.Array:
    """`x` in the dtype that Flax would compute in. The ops cast the weights themselves."""
    x = jnp.asarray(x)
    with jax.numpy_dtype_promotion("standard"):
        return x.astype(dtype or jnp.result_type(x, *jax.tree.leaves(weights)))


def step_shape(input_shape: Sequence[int], most_axes: int | None = None) -> tuple[int, ...]:
    """The argument of `initialize_carry`, which as in Flax has no axis for time."""
    shape = tuple(input_shape)
    if not shape or len(shape) > (most_axes or len(shape)):
        raise ValueError(f"input_shape is {shape}; expected that of one step, (B, features)")
    return shape
