"""A generated cell's matrix gets its gradient from our kernel, beside the backward pass."""

import functools

import jax
import jax.numpy as jnp
import kernel_lists
import pytest
from scan_cases import CELLS, arrays, as_reals, check_cell, check_scan, with_gates
from support import assert_close, assert_equal

import jax_seqops as so
from jax_seqops._core.overrides import override


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, format, batch, units, reverse",
    [
        ("policy_gru", "bfloat16", 70, 40, True),
        ("norm_lstm", "float16", 3, 72, False),
        ("two_products", "float16", 11, 136, False),
        ("slstm", "float16", 5, 96, True),
    ],
)
def test_against_float64(hopper, name, format, batch, units, reverse):
    with override(rnn_least_positions=0):
        check_cell("cuda", format, name, 9, batch, units, reverse=reverse)


@pytest.mark.gpu
def test_more_gates_than_an_lstms(hopper):
    with override(rnn_least_positions=0):
        check_scan("cuda", "float16", with_gates(7, jnp.float16, 21, 40))


def gradients(weights, init, xs, step, least_positions, **options):
    def loss(weights):
        cell = functools.partial(step, weights)
        y = as_reals(so.scan(cell, init, xs, implementation="cuda", **options)[1])[0]
        return jnp.sum(y.astype(jnp.float32) * jax.random.normal(jax.random.key(0), y.shape))

    with override(rnn_least_positions=least_positions):
        return jax.jit(jax.grad(loss))(weights)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, steps, batch, units, scope, reverse",
    [
        ("policy_gru", 4001, 50, 128, "block", False),
        ("two_products", 3001, 21, 256, "cluster", True),
        ("norm_lstm", 701, 9, 704, "cluster", True),
        ("slstm", 901, 13, 768, "cluster", False),
    ],
)
def test_beside_the_pass_it_sums_what_xla_does(hopper, name, steps, batch, units, scope, reverse):
    problem = CELLS[name](arrays(jnp.float16), steps, batch, units)
    with override(rnn_scope=scope, rnn_pass="backward", delays=reverse):
        found, again, expected = (gradients(*problem, n, reverse=reverse) for n in (0, 0, 2**30))
    assert_equal(found, again)
    assert_close(found, expected, 2e-3)  # as in test_rnn_weight_gradients.py


@pytest.mark.gpu
def test_each_instance_has_its_own_gradient(hopper):
    w, *others = with_gates(2, jnp.float16, 30, 40)
    members = jnp.stack([w, -w, w[::-1]])
    found, expected = (
        jax.vmap(lambda w, n=n: gradients(w, *others, n))(members) for n in (0, 2**30)
    )
    assert_close(found, expected, 1e-3)


@pytest.mark.parametrize(
    "card, dtype, units, expected",
    [
        ("h100", jnp.bfloat16, 128, True),
        ("h100", jnp.bfloat16, 126, False),
        ("h100", jnp.float32, 128, False),
        ("a100", jnp.bfloat16, 128, False),
    ],
)
def test_where_the_kernel_is_used(card, dtype, units, expected):
    kernels = kernel_lists.kernels_of(
        *kernel_lists.generated("policy_gru", 256, units, dtype), card=card
    )
    assert any("multiply_gradients" in str(kernel) for kernel in kernels) == expected
