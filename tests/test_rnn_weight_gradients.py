"""The kernel for both weights' gradients, alone and beside the backward pass."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import check_layer, run, weights
from support import assert_close, assert_equal, cast, normal

from jax_seqops._core import extension
from jax_seqops._core.overrides import override

# Long enough to overlap: scope, cell, B, T, I, H, and the layer's options.
OVERLAPPED = [
    ("block", "lstm", 33, 1201, 64, 128, {"bidirectional": True}),
    ("cluster", "gru", 11, 3001, 200, 250, {}),
    ("cluster", "rnn", 40, 1100, 256, 384, {"reverse": True}),
    ("fused", "lstm", 300, 101, 80, 256, {}),
    ("fused", "gru", 301, 177, 128, 96, {"bidirectional": True}),
    ("block", "lstm", 50, 4001, 8, 64, {"num_layers": 2, "reverse": True}),
    # These have a queue.
    ("cluster", "lstm", 9, 1201, 520, 500, {"bidirectional": True}),
    ("cluster", "gru", 21, 701, 904, 600, {"reverse": True}),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "format, cell, batch, steps, inputs, hidden, options",
    [
        ("bfloat16", "lstm", 3, 5, 8, 32, {}),
        ("float16", "lstm", 150, 31, 200, 250, {"bidirectional": True}),
        ("float16", "gru", 70, 60, 72, 100, {"bidirectional": True}),
        ("bfloat16", "gru", 901, 9, 64, 128, {"masks": False}),
        ("float16", "rnn", 20, 13, 520, 700, {}),
        ("float16", "gru", 40, 9, 12, 36, {"num_layers": 2, "call": {"resets": None}}),
        ("float16", "gru", 70, 80, 520, 650, {"bidirectional": True}),
    ],
)
def test_against_float64(hopper, format, cell, batch, steps, inputs, hidden, options):
    with override(rnn_least_positions=0):
        check_layer("cuda", format, cell, batch, steps, hidden, inputs=inputs, **options)


def gradients(params, x, least_positions, **options):
    def loss(params, x):
        y = run(params, x, implementation="cuda", **options)[0].astype(jnp.float32)
        return jnp.sum(y * jax.random.normal(jax.random.key(0), y.shape))

    with override(rnn_least_positions=least_positions):
        return jax.jit(jax.grad(loss))(params, x)


@pytest.mark.gpu
@pytest.mark.parametrize("delays", [False, True])
@pytest.mark.parametrize("case", OVERLAPPED, ids=str)
def test_beside_the_backward_pass_it_sums_what_xla_does(hopper, case, delays):
    scope, cell, batch, steps, inputs, hidden, options = case
    init = dict(options)
    reverse = init.pop("reverse", False)
    params = weights(cell, inputs, hidden, **init)
    x = jnp.asarray(normal(0, batch, steps, inputs, dtype=jnp.bfloat16))
    with override(rnn_scope=scope, rnn_pass="backward", delays=delays):
        found, again, expected = (gradients(params, x, n, reverse=reverse) for n in (0, 0, 2**30))
    assert_equal(found, again)
    # One missing round would leave an error of 1.8e-2 or more. Tensor cores truncate their sums,
    # which costs XLA up to 1e-3 where it does not split them.
    assert_close(found, expected, 2e-3)


@pytest.mark.gpu
def test_instances_with_16_bit_weights(hopper):
    members = (cast(weights("gru", 16, 40, seed), jnp.float16) for seed in range(3))
    params = jax.tree.map(lambda *w: np.stack(w), *members)
    x = normal(0, 3, 20, 30, 16, dtype=jnp.float16)
    found, expected = (
        jax.vmap(lambda p, x, n=n: gradients(p, x, n))(params, x) for n in (0, 2**30)
    )
    assert found[0].w_ih.dtype == jnp.float16
    assert_close(found, expected, 1e-3)


def schedule(scope, cell, batch, steps, inputs, hidden, options):
    if options.get("num_layers"):
        inputs, hidden, steps = 0, 2 * hidden, steps + 1
    directions, gates = 1 + options.get("bidirectional", 0), {"lstm": 4, "gru": 3, "rnn": 1}[cell]
    sizes = 1, batch, directions, inputs, -(-hidden // 8) * 8, gates, cell == "gru"
    return extension.kernels().rnn_gradients(*sizes, scope=scope).schedule(steps)


@pytest.mark.parametrize("case", OVERLAPPED, ids=str)
def test_those_cases_overlap(case):
    found = schedule(*case)
    assert found["overlaps"] and found["queued"] == (case in OVERLAPPED[-2:])
    assert found["queued"] or found["early_rounds"] > 0
    assert found["splits"] > 2


def test_early_splits_wait_only_for_what_is_announced():
    """Anything else would hang."""
    sizes = itertools.product((1, 13, 64, 700), (2, 3, 17, 64, 101, 1000, 20011), (32, 128, 384))
    for (batch, steps, hidden), weights_of_a_gate in itertools.product(sizes, (2**15, 2**19)):
        found = schedule("", "lstm", batch, steps, weights_of_a_gate // hidden // 8 * 8, hidden, {})
        chunk, panel = found["chunk_steps"], found["panel_steps"]
        if found["overlaps"]:
            assert chunk % panel == 0 and steps <= 32 * chunk  # there are that many counters
        if found["early_rounds"]:
            needed = -(-found["early_rounds"] // -(-batch * panel // 64)) * panel
            assert -(-needed // chunk) * chunk < steps
