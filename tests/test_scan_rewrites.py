"""Steps that fuse only once they are rewritten: branches, loops, counters, keys and low rank."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scan_cases import H, W, X, check
from support import (
    assert_close,
    assert_equal,
    exported_for_cpu_and_cuda,
    handlers_in,
    lowered_for_cuda,
    normal,
)

import jax_seqops as so

VALID = np.array([True, False, True, True, False])
U, V = normal(3, 8, 3, scale=0.4), normal(4, 3, 8, scale=0.4)


def cell(w, h, x):
    return jnp.tanh(jnp.concatenate([h, x], -1) @ jnp.concatenate([w, w.T]) + w[0, 0])


def skips_padding(w, h, at):
    return (lax.cond(at[1], cell, lambda w, h, x: h, w, h, at[0]),) * 2


def resets(w, h, at):
    return (cell(w, lax.cond(at[1], lambda: h, lambda: jnp.zeros_like(h)), at[0]),) * 2


def three_cases(w, h, at):
    def nested():
        return lax.cond(at[1], lambda: cell(w, h, at[0]), lambda: h * w[:3])

    return (lax.switch(at[2], [jnp.sin, lambda h: nested(), lambda h: h @ w], h),) * 2


def euler_steps(w, h, x):
    return (
        lax.fori_loop(0, 3, lambda i, h: h + (cell(w, h, x) - h) / (2.0 + i.astype("f")), h),
    ) * 2


def layers_from_last_to_first(w, h, x):
    h, each = lax.scan(lambda h, w: (cell(w, h, x), h), h, jnp.stack([w, -w.T]), reverse=True)
    return h, each


@pytest.mark.parametrize(
    "step, options",
    [
        (skips_padding, {"xs": (X, VALID)}),
        (resets, {"xs": (X, VALID), "reverse": True}),
        (skips_padding, {"xs": (X, np.stack([VALID, ~VALID, VALID], 1)), "mapped": True}),
        (three_cases, {"xs": (X, VALID, np.int32([1, 1, -4, 7, 1]))}),
        (euler_steps, {}),
        (layers_from_last_to_first, {}),
        (lambda w, h, x: (jnp.tanh(h @ w[0] @ w[1] + x),) * 2, {"weights": (U, V)}),
        (
            lambda w, h, x: (jnp.tanh((w[1].T @ (w[0].T @ h.T)).T + x), h @ w[0]),
            {"weights": (U, V)},
        ),
        (lambda w, h, x: (jnp.tanh(w[0] @ (h @ w[0]) + x),) * 2, {"weights": (U,), "mapped": True}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.usefixtures("other_frameworks_settings")
def test_rewritten_steps(generated, step, options):
    check(generated, step, **options)


def test_a_branch_may_depend_on_the_state(generated):
    def step(w, h, x):
        return (lax.cond(h.sum() > 0, lambda: jnp.tanh(h @ w) - 0.5, lambda: h / 2 + x),) * 2

    check(generated, step, mapped=True)


def test_a_branch_that_is_not_taken_spoils_no_gradient(generated):
    """Its input is NaN there, and even at 1 its logarithm and its root's slope are infinite."""

    def step(w, h, at):
        def taken():
            hidden = jnp.log(jnp.abs(h - 1) / 2) @ w
            return jnp.tanh(hidden + at[0] @ w + jnp.sqrt(jnp.abs(h - 1)) * w[:3]) / 2

        return (lax.cond(at[1], taken, lambda: h),) * 2

    check(generated, step, H / 4, (np.where(VALID[:, None, None], X, np.nan), VALID))


def counts(w, carry, x):
    t, h = carry
    h = jnp.tanh(h @ w[0] + w[1][t] + x)
    return (t + 1, h), (h, t)


def counts_each_row(w, carry, x):
    t, h = carry
    h = jnp.tanh(h @ w[0] + w[1][t % 5, 0] + x)
    return (jnp.int8([100, 1, -3]) + t, h), h


def starts_again(w, carry, at):
    t, age, h = carry
    h = jnp.tanh(h @ w[0] + w[1][age] + at[0])
    return (t + 1, jnp.where(at[1], age + t % 2, 0), h), h


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "step, init, xs",
    [
        (counts, (np.int32(0), H), X),
        (counts_each_row, (np.int8([0, 1, 2]), H), X),
        (starts_again, (np.int32(1), np.int32(2), H), (X, VALID)),
    ],
    ids=["counts", "counts each row", "starts again"],
)
def test_counters_in_the_carry(generated, step, init, xs, reverse):
    check(generated, step, init, xs, (W, X), reverse=reverse)


def zoneout(w, carry, x):
    key, own = jax.random.split(carry[0])
    h = jnp.where(jax.random.bernoulli(own, 0.3, x.shape), carry[1], cell(w, carry[1], x))
    return (key, h), h


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_key_in_the_carry_draws_what_lax_scan_draws(generated, make_key, reverse):
    def loss(w, key, how):
        step = functools.partial(zoneout, w)
        (key, _), ys = so.scan(step, (key, H), X, reverse=reverse, implementation=how)
        return jnp.square(ys).sum(), jax.random.key_data(key)

    keys = jax.random.split(make_key(0), 2)
    with jax.default_matmul_precision("highest"):
        found, expected = (
            jax.vmap(jax.grad(functools.partial(loss, how=how), has_aux=True), (None, 0))(W, keys)
            for how in (generated, "xla")
        )
    assert_close(found[0], expected[0], 3e-5)
    assert_equal(found[1], expected[1])


def test_a_counter_needs_no_loop_and_a_key_is_said_to_need_one():
    def run(w, h, x):
        return so.scan(functools.partial(counts, (w, x)), (0, h), x)

    text = lowered_for_cuda(run, W, H, X)
    assert handlers_in(text) == ["scan"] and "stablehlo.while" not in text
    said = so.explain_scan(functools.partial(zoneout, jnp.asarray(W)), (jax.random.key(0), H), X)
    assert said.splitlines()[1] == "In a loop of their own, by XLA: the carry's key<fry>[]."


def test_a_counter_and_a_key_export_with_any_length():
    def run(scan, xs):
        def step(carry, _):
            return (carry[0] + 1, zoneout(W, carry[1], xs[carry[0]])[0]), carry[1][1]

        return scan(step, (0, (jax.random.key(0), H)), xs)[1]

    exported = exported_for_cpu_and_cuda(functools.partial(run, so.scan), "steps, 3, 8")
    assert handlers_in(exported.mlir_module()) == ["scan"]
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(exported.call(X), run(lax.scan, jnp.asarray(X)), 1e-5)


def samples(carry, x):
    key, h = carry
    return (jax.random.fold_in(key, (h[0, 0] > 0).astype("i")), h + x), None


def ends_only_where_taken(h, x):
    def down_to_zero():
        return lax.while_loop(lambda n: n != 0, lambda n: n - 1, x.astype("i").min()).astype("f")

    return lax.cond(x.min() > 0, lambda: h + down_to_zero(), lambda: h), None


@pytest.mark.parametrize(
    "step, init, reason",
    [
        (samples, (jax.random.PRNGKey(0), H), "at .*rewrites.py"),
        (ends_only_where_taken, H, "`cond` at .*rewrites.py"),
        (
            lambda h, x: (lax.fori_loop(0, 17, lambda _, h: h / 2, h), x),
            H,
            "`scan` at .*rewrites.py",
        ),
        (lambda h, x: (lax.fori_loop(0, 9, lambda _, h: h @ W, h), x), H, "more than 8 gates"),
    ],
)
def test_what_still_cannot_fuse(step, init, reason):
    assert re.match(f"Not fused: .*{reason}", so.explain_scan(step, init, X))
