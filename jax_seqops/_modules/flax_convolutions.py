"""The arguments of Flax's convolutions that the NNX and Linen modules treat alike."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import checks


def masked(kernel: jax.Array, mask: Any) -> jax.Array:
    if mask is None:
        return kernel
    checks.shape("mask", mask := jnp.asarray(mask), kernel.shape, "that of the kernel")
    return kernel * mask.astype(kernel.dtype)


def refuse_own_convolution(**given: Any) -> None:
    for name, value in given.items():
        if value not in (None, lax.conv_general_dilated):
            raise ValueError(f"{name} is {value}; expected None, as it would replace our kernels")
