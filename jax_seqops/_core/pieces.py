"""Works through a long axis in pieces, so that scratch memory does not grow with it."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

SCRATCH_BYTES = 32 * 2**20
"""The copies that one piece may need. This much work keeps a large card busy."""


def fold[Carry](
    step: Callable[[Carry, Any, int], Carry], carry: Carry, total: int, size: int
) -> Carry:
    """Calls `step(carry, start, count)` for pieces of `size`, and for a shorter last one."""
    whole, rest = divmod(total, size)
    starts = jnp.arange(whole, dtype=jnp.int32) * size
    carry, _ = lax.scan(lambda carry, start: (step(carry, start, size), None), carry, starts)
    return step(carry, jnp.int32(whole * size), rest) if rest else carry
