import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_equal, normal

import jax_seqops as so
from jax_seqops._dropout import reference


def philox(counter, key):
    (a, b, c, d), (k0, k1) = map(int, counter), map(int, key)
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ k0, q % 2**32, p >> 32 ^ d ^ k1, p % 2**32
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def documented_mask(key, rate, shape):
    words = [*np.asarray(jax.random.key_data(key)), 0, 0, 0]
    seed = 0, 0
    for start in range(0, len(words) - 3, 4):
        seed = philox(words[start : start + 4], seed)[:2]
    mask = np.zeros(shape, bool).reshape(shape[0] if shape else 1, -1)
    for row, column in np.ndindex(mask.shape):
        word = philox((column // 8, 0, row, 0), seed)[column % 8 // 2]
        mask[row, column] = (word >> 16 * (column % 2)) % 65536 >= round(rate * 65536)
    return mask.reshape(shape)


def mask_of(shape, rate, key, **options):
    return np.asarray(so.dropout(jnp.ones(shape), rate, key, return_mask=True, **options)[1])


def test_philox_gives_its_published_block():
    expected = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    zero = jnp.uint32(0)
    assert list(map(int, reference.philox((zero,) * 4, (zero,) * 2))) == expected
    assert list(philox((0,) * 4, (0,) * 2)) == expected


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("shape", [(), (37,), (3, 5, 7), (2, 9, 32)])
def test_the_mask_is_the_documented_one(implementation, shape, dtype):
    x, key = np.asarray(normal(0, *shape, dtype=dtype)), jax.random.key(11)
    y, mask = jax.jit(
        lambda x, key: so.dropout(x, 0.3, key, return_mask=True, implementation=implementation)
    )(x, key)
    expected = documented_mask(key, 0.3, shape)
    assert mask.dtype == bool and y.dtype == dtype
    scale = 1 / (1 - np.float32(0.3))
    assert_equal(
        (y, mask), (np.where(expected, x.astype(np.float32) * scale, 0).astype(dtype), expected)
    )


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_any_key(implementation, impl):
    key = jax.random.key(4, impl=impl)
    expected = documented_mask(key, 0.5, (3, 20))
    assert_equal(mask_of((3, 20), 0.5, key, implementation=implementation), expected)
    with jax.default_prng_impl(impl):
        assert_equal(
            mask_of((3, 20), 0.5, jax.random.PRNGKey(4), implementation=implementation), expected
        )


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5])
def test_the_mask_is_fair_and_independent(primitives, rate):
    mask, other = (
        mask_of((64, 128, 128), rate, jax.random.key(s), implementation=primitives) for s in (0, 1)
    )
    limit = 5 / mask.size**0.5
    a, b = ((m - (1 - rate)) / (rate * (1 - rate)) ** 0.5 for m in (mask, other))
    assert abs(a.mean()) < limit and abs((a * b).mean()) < limit
    for axis in range(3):
        for lag in (1, 2, 8, 16):
            assert abs((a * np.roll(a, lag, axis)).mean()) < limit


def test_backward_uses_the_forward_mask_and_keeps_no_array(implementation):
    x, key = normal(0, 24, 40), jax.random.key(0)

    def function(x):
        return so.dropout(x.T, 0.25, key, implementation=implementation)

    expected = mask_of((40, 24), 0.25, key).T / 0.75
    for wrapped in (function, jax.checkpoint(function)):
        assert_close(jax.jit(jax.grad(lambda x, f=wrapped: f(x).sum()))(x), expected, 1e-6)
    if implementation != "xla":
        assert max(r.size for r in jax.tree.leaves(jax.vjp(function, x)[1])) <= 40


def test_broadcast_dims(implementation):
    x, key = normal(0, 4, 6, 10), jax.random.key(0)
    y, mask = so.dropout(
        x, 0.5, key, broadcast_dims=(-2,), return_mask=True, implementation=implementation
    )
    expected = np.broadcast_to(documented_mask(key, 0.5, (4, 1, 10)), x.shape)
    assert_equal((y, mask), (np.where(expected, 2 * x, 0), expected))


def test_the_ends_of_the_range(implementation):
    x, key = np.float32([1, np.inf, np.nan]), jax.random.key(0)

    def function(x, rate):
        return so.dropout(x, rate, key, implementation=implementation)

    for call in (function, jax.jit(function)):
        assert_equal(call(x, 0.0), x)
        assert_equal(call(x, 1.0), np.zeros(3))
        assert_equal(jax.grad(lambda x, call=call: call(x, 1.0).sum())(x), np.zeros(3))
    assert function(jnp.zeros((0, 3)), 0.5).shape == (0, 3)


def test_a_traced_rate(implementation):
    x, key = normal(0, 8, 100), jax.random.key(0)
    function = jax.jit(lambda rate: so.dropout(x, rate, key, implementation=implementation))
    assert_close(function(0.3), so.dropout(x, 0.3, key), 1e-6)
    assert jax.grad(lambda rate: function(rate).sum())(0.3) == 0
    for rate in (-0.1, 1.5, np.nan):
        assert np.isnan(function(rate)).all()


def test_deterministic():
    y, mask = so.dropout(np.arange(4), 1.0, deterministic=True, return_mask=True)
    assert y.tolist() == [0, 1, 2, 3] and mask.dtype == bool and mask.all()
