"""The GEMM for the input side of the gates, beside the forward pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_lists import kernels_of, recurrent
from rnn_cases import check_layer, run, weights
from support import assert_close, assert_equal, normal

from jax_seqops._core.overrides import override

# Each has several chunks: scope, cell, B, T, I, H, and the layer's options.
LONG = [
    ("block", "lstm", 33, 1201, 64, 100, {"bidirectional": True}),
    ("cluster", "gru", 11, 3001, 200, 250, {}),
    ("cluster", "rnn", 140, 150, 1000, 384, {"reverse": True}),
    ("cluster", "lstm", 1, 2101, 520, 500, {"bidirectional": True}),
    ("cluster", "gru", 13, 701, 904, 600, {"reverse": True}),
    ("cluster", "lstm", 5, 333, 72, 300, {"lengths": np.array([40, 0, 17, 101, 3])}),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scope, format, cell, batch, steps, inputs, hidden, options",
    [
        ("block", "bfloat16", "lstm", 3, 2, 8, 64, {}),
        ("cluster", "float16", "lstm", 15, 37, 200, 250, {"bidirectional": True, "masks": False}),
        ("cluster", "float16", "gru", 70, 60, 72, 100, {}),
        ("cluster", "float16", "relu", 9, 35, 520, 700, {}),
        # Beside these it cannot run, and so comes first.
        ("grid", "float16", "lstm", 9, 35, 24, 200, {}),
        ("streamed", "float16", "gru", 150, 9, 64, 136, {"bidirectional": True, "masks": False}),
        ("wide", "bfloat16", "rnn", 20, 13, 136, 260, {}),
    ],
)
def test_against_float64(hopper, scope, format, cell, batch, steps, inputs, hidden, options):
    with override(rnn_overlaps_inputs=True, rnn_scope=scope):
        outputs, infer = check_layer(
            "cuda", format, cell, batch, steps, hidden, inputs=inputs, **options
        )
        assert_equal(infer(), outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("delays", [False, True])
@pytest.mark.parametrize("case", LONG, ids=lambda case: str(case[:6]))
def test_the_pass_waits_for_each_chunk(hopper, case, delays):
    scope, cell, batch, steps, inputs, hidden, options = case
    call = dict(options)
    params = weights(cell, inputs, hidden, bidirectional=call.pop("bidirectional", False))
    x = jnp.asarray(normal(0, batch, steps, inputs, dtype=jnp.float16))

    def results(overlaps):
        def layer(x):
            y, pull_back = jax.vjp(lambda x: run(params, x, implementation="cuda", **call)[0], x)
            return y, pull_back(y)

        # With poison, gates that are read too early are NaN.
        switches = {"rnn_scope": scope, "rnn_pass": "forward", "delays": delays, "poison": True}
        with override(rnn_overlaps_inputs=overlaps, **switches):
            return jax.jit(layer)(x)

    found = results(True)
    assert_equal(found, results(True))
    assert_close(found, results(False), 1e-3)


def overlaps(*problem, card="h100"):
    names = [name for _, name, _ in kernels_of(*problem, card=card, train=False)]
    return any("multiply_inputs" in name for name in names)


def test_it_needs_idle_multiprocessors_and_rows_at_one_time():
    layer = functools.partial(recurrent, "lstm", inputs=512)
    lengths = np.ones(16, int)
    assert overlaps(*layer(16, 512)) and overlaps(*layer(16, 512, lengths=lengths))
    assert not overlaps(*layer(16, 512, lengths=lengths, reverse=True))
    assert not overlaps(*layer(16, 512, dtype=jnp.float32))
    assert not overlaps(*layer(16, 512), card="a100")
    assert not overlaps(*layer(1024, 1024))
