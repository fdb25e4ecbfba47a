"""Dropout in plain JAX. This file defines the mask, which no release may change.

The input is seen as `[rows, columns]`: its first axis, and all the others flattened. Each run of
eight columns takes one Philox4x32-10 block, with the counter `(column // 8, 0, row, 0)`. Its four
words give eight 16-bit draws, low half first. An element is kept if its draw is at least
`round(rate * 65536)`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_seqops._core import numerics
from jax_seqops._core.layout import Arrays

type Words = tuple[jax.Array, ...]

DRAWS_PER_BLOCK = 8
DRAW_RANGE = 1 << 16
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_HALF, _LOW_HALF = np.uint32(16), np.uint32(0xFFFF)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


def _high_word(a: jax.Array, b: np.uint32) -> jax.Array:
    """Of the 64-bit product. `lax.mulhi` does not survive XLA's partitioner."""
    a0, a1, b0, b1 = a & _LOW_HALF, a >> _HALF, b & _LOW_HALF, b >> _HALF
    middle = a1 * b0 + (a0 * b0 >> _HALF)
    return a1 * b1 + (middle >> _HALF) + (a0 * b1 + (middle & _LOW_HALF) >> _HALF)


def philox(counter: Words, key: Words) -> Words:
    """Philox4x32-10 (Salmon et al., 2011): four uint32 words from four, under a key of two."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        high_a, high_c = _high_word(a, _MULTIPLIERS[0]), _high_word(c, _MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ k0, c * _MULTIPLIERS[1], high_a ^ d ^ k1, a * _MULTIPLIERS[0]
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return a, b, c, d


def philox_key(key_data: jax.Array) -> jax.Array:
    """The Philox key `[2]` for the data of a `jax.random` key of any implementation.

    Starting from zeros, each four words of data (padded with zeros) are a counter, and the first
    two words of its block are the next key.
    """
    words = numerics.pad_axis(key_data, 0, numerics.round_up(key_data.shape[0], 4))
    key: Words = (jnp.uint32(0), jnp.uint32(0))
    for start in range(0, words.shape[0], 4):
        key = philox(tuple(words[start + i] for i in range(4)), key)[:2]
    return jnp.stack(key)


def keep_mask(key: jax.Array, threshold: jax.Array, row: jax.Array, block: jax.Array) -> jax.Array:
    """`[..., 8]`: which elements are kept, for uint32 `row` and `block` of one shape."""
    zeros = jnp.zeros_like(block)
    words = jnp.stack(philox((block, zeros, row, zeros), (key[0], key[1])), axis=-1)
    draws = jnp.stack([words & _LOW_HALF, words >> _HALF], axis=-1)
    return draws.reshape(*block.shape, DRAWS_PER_BLOCK) >= threshold


def scale_kept(x: jax.Array, keep: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.where(keep, x.astype(scale.dtype) * scale, 0).astype(x.dtype)


def dropout(
    config: None,
    *,
    x: jax.Array,
    row: jax.Array,
    key: jax.Array,
    threshold: jax.Array,
    scale: jax.Array,
) -> Arrays:
    """`x [B, N]`, whose rows have the numbers `row [B]` in the whole array."""
    rows, columns = x.shape
    blocks = numerics.round_up(columns, DRAWS_PER_BLOCK) // DRAWS_PER_BLOCK
    position = jnp.broadcast_arrays(row[:, None], jnp.arange(blocks, dtype=jnp.uint32)[None])
    keep = keep_mask(key, threshold, *position).reshape(rows, blocks * DRAWS_PER_BLOCK)
    return {"y": scale_kept(x, keep[:, :columns], scale)}


def dropout_in_place(
    x: jax.Array, key: jax.Array, threshold: jax.Array, scale: jax.Array
) -> jax.Array:
    """The same for `x` of two or more axes, under any sharding, at one block per element."""
    sharding = jax.typeof(x).sharding
    row, *others = (
        lax.broadcasted_iota(jnp.uint32, x.shape, axis, out_sharding=sharding)
        for axis in range(x.ndim)
    )
    column = zeros = jnp.zeros_like(row)
    for index, size in zip(others, x.shape[1:], strict=True):
        column = column * np.uint32(size) + index
    words = philox((column // DRAWS_PER_BLOCK, zeros, row, zeros), (key[0], key[1]))
    word = lax.select_n((column % DRAWS_PER_BLOCK // 2).astype(jnp.int32), *words)
    return scale_kept(x, (word >> column % 2 * _HALF) & _LOW_HALF >= threshold, scale)
