"""Generated cells on the GPU: every scope and kind of exchange, against `lax.scan` in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import CELLS, arrays, check_cell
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
    with override(rnn_units_per_thread=count):
        check_cell("cuda", "bfloat16", name, 5, 3, 36)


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


@pytest.mark.parametrize("scope", ["block", "cluster", "grid"])
def test_every_run_gives_the_same_bits_and_a_nan_stays_in_its_row(scope):
    weights, init, xs, step = CELLS["norm_lstm"](arrays(jnp.bfloat16), 60, 9, 100)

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
