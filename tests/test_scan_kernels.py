"""Generated cells on the GPU: every scope and kind of exchange, against `lax.scan` in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stress
from scan_cases import CELLS, arrays, check_cell, check_scan, with_gates
from support import assert_equal

import jax_seqops as so
from jax_seqops._core.overrides import override

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tiles", [1, 3])
@pytest.mark.parametrize("scope", ["block", "cluster", "grid"])
@pytest.mark.parametrize(
    "name, format, units",
    [("norm_lstm", "highest", 30), ("norm_gru", "bfloat16", 56), ("two_products", "float16", 43)],
)
def test_exchanges_in_every_scope(name, format, units, scope, tiles):
    with override(rnn_scope=scope, rnn_tiles=tiles):
        check_cell("cuda", format, name, 5, 11, units)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("name", ["leaky", "min_gru"])
def test_units_per_thread(name, count):
    with override(rnn_scope="block", rnn_units_per_thread=count):
        check_cell("cuda", "bfloat16", name, 5, 3, 36)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name, batch", [("two_products", 3), ("policy_gru", 3001)])
def test_the_compact_kernel(name, batch, count):
    with override(rnn_scope="compact", rnn_units_per_thread=count):
        check_cell("cuda", "bfloat16", name, 7, batch, 36)


@pytest.mark.parametrize(
    "name, format, batch, units, turns, reverse",
    [
        ("policy_gru", "bfloat16", 5, 200, 1, False),
        ("policy_gru", "float16", 150, 520, 2, True),
        ("leaky", "float32", 1301, 136, 2, False),
    ],
)
def test_the_wide_kernel(hopper, name, format, batch, units, turns, reverse):
    with override(rnn_scope="wide", rnn_tiles=turns, delays=reverse):
        check_cell("cuda", format, name, 5, batch, units, reverse=reverse)


@pytest.mark.parametrize("scope, gates", [("compact", 5), ("wide", 5), ("wide", 8)])
def test_more_gates_than_an_lstms(hopper, scope, gates):
    with override(rnn_scope=scope):
        check_scan("cuda", "float16", with_gates(gates, jnp.float16, 21, 40))


@pytest.mark.parametrize("scope, units", [("compact", 40), ("wide", 192)])
def test_each_head_meets_its_own_weights(request, scope, units):
    def step(w, h, x):
        h = jnp.tanh(x + jnp.einsum("bnd,ndk->bnk", h, w))
        return h, h

    if scope == "wide":
        request.getfixturevalue("hopper")
    array, state = arrays(jnp.float16), (70, 4, units)
    problem = array(4, units, units, scale=units**-0.5), array(*state), array(5, *state), step
    with override(rnn_scope=scope, delays=True):
        check_scan("cuda", "float16", problem, reverse=True)


@pytest.mark.parametrize(
    "name, format, batch, units",
    [
        ("policy_gru", "float32", 1, 1),
        ("policy_gru", "bfloat16", 3001, 24),
        ("norm_lstm", "float16", 33, 512),
        ("norm_lstm", "float32", 3, 1024),
        ("norm_gru", "float16", 150, 1000),
        ("slstm", "highest", 17, 768),
        ("two_products", "highest", 9, 650),
        ("min_gru", "float16", 300, 1000),
    ],
)
def test_small_and_large_sizes(name, format, batch, units):
    check_cell("cuda", format, name, 4, batch, units)


@pytest.mark.parametrize("card", ["a100", "l4", "rtx5090"])
def test_the_code_and_limits_of_other_cards(card):
    """The L4's plan leaves lanes over in a warp, which the delays let fall behind the others."""
    with override(as_card=card, delays=True):
        check_cell("cuda", "bfloat16", "norm_lstm", 4, 9, 264)


def test_a_warp_counts_once_at_the_barrier_after_polling():
    """For this step, ptxas does not bring together lanes that leave a polling loop one by one."""
    line = stress.run_case(1_000_223)
    assert " passed " in line, line


@pytest.mark.parametrize("scope", ["compact", "block", "cluster", "grid"])
def test_every_run_gives_the_same_bits_and_a_nan_stays_in_its_row(scope):
    name = "two_products" if scope == "compact" else "norm_lstm"
    weights, init, xs, step = CELLS[name](arrays(jnp.bfloat16), 60, 9, 100)

    weights = jax.device_put(weights)

    @jax.jit
    def run(xs):
        scan = functools.partial(so.scan, functools.partial(step, weights), implementation="cuda")
        y, pull_back = jax.vjp(lambda xs: scan(init, xs)[1], xs)
        return y, *pull_back(y)

    with override(rnn_scope=scope, delays=True):
        clean = run(xs)
        assert_equal(run(xs), clean)
        xs[7, 4, 0] = np.nan
        for found, expected in zip(run(xs), clean, strict=True):
            assert_equal(np.delete(found, 4, 1), np.delete(expected, 4, 1))
            assert np.isnan(found[-1, 4].astype(np.float32)).all()
