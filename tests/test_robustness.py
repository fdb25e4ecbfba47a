"""Random problems, long runs, and a card that is shared or full."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stress
from op_cases import CASES
from rnn_cases import weights
from support import assert_equal, normal

import jax_seqops as so
from jax_seqops._core import extension
from jax_seqops._core.overrides import override

BUSY = """
import jax
x = jax.numpy.ones((4096, 4096), "bfloat16")
print((x @ x).shape, flush=True)
while True:
    jax.block_until_ready([x @ x for _ in range(20)])
"""


@pytest.mark.parametrize("seed", range(16))
def test_a_random_problem(primitives, seed):
    line = stress.run_case(seed, primitives, large=False)
    assert " passed " in line, line


@pytest.mark.parametrize("name", ["lstm", "gru", "conv", "depthwise", "ctc"])
def test_wild_traced_lengths_spoil_only_their_rows(primitives, name):
    params, x, lengths = CASES[name].arguments(batch=6)
    step = jax.jit(lambda n: jax.vjp(lambda x: CASES[name].call(params, x, n, primitives), x))
    good, pull_back = step(lengths)
    expected = pull_back(jnp.ones_like(good))[0]
    lengths[1:5] = -1, 7, -(2**31), 2**31 - 1
    y, pull_back = step(lengths)
    gradient = pull_back(jnp.ones_like(y))[0]
    assert np.isnan(y[1:5]).all() and not gradient[1:5].any()
    assert_equal((y[::5], gradient[::5]), (good[::5], expected[::5]))


@pytest.fixture(scope="module")
def model():
    """A step of gradient descent through every kind of kernel, and its first weights."""
    scopes = ["compact", "block", "cluster", "grid", "streamed"]
    scopes += ["wide"] * (extension.local_capabilities() == {"9.0"})
    params = {scope: weights("lstm", 64, 64, seed) for seed, scope in enumerate(scopes)}
    shapes = {"few": (5, 1, 64), "dense": (3, 64, 64), "short": (3, 1, 64), "long": (15, 1, 64)}
    params |= {name: normal(0, *shape, scale=0.2) for name, shape in shapes.items()}
    signal, labels = normal(1, 12, 64, 1, dtype=jnp.bfloat16), np.arange(1, 61).reshape(12, 5)

    def loss(params):
        x = signal
        for name in shapes:
            groups = x.shape[2] // shapes[name][1]
            x = so.conv1d(x, params[name], groups=groups, padding="SAME", implementation="cuda")
        x = so.dropout(x[:, ::8], 0.1, jax.random.key(0), implementation="cuda")
        for scope in scopes:
            with override(rnn_scope=scope):
                x += so.lstm(params[scope], x, implementation="cuda")[0]
        return so.ctc_loss(x, labels, reduction="mean", implementation="cuda")

    def step(params):
        value, gradients = jax.value_and_grad(loss)(params)
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, gradients), value

    return jax.jit(step), jax.device_put(params)


@pytest.mark.gpu
def test_repeats_from_two_threads_on_a_busy_card_give_the_same_bits(model):
    step, params = model
    expected = jax.device_get(step(params))
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            with ThreadPoolExecutor(2) as pool:
                for found in pool.map(lambda _: jax.device_get(step(params)), range(100)):
                    assert_equal(found, expected)
        finally:
            other.kill()


@pytest.mark.gpu
def test_long_training_keeps_its_memory_flat(model):
    step, params = model
    used, losses = [], []
    for _ in range(10):
        for _ in range(1000):
            params, loss = step(params)
        losses.append(float(loss))
        used.append(jax.devices()[0].memory_stats()["bytes_in_use"])
    assert max(used) < used[0] + 2**20 and losses[-1] < losses[0]


@pytest.mark.gpu
def test_a_problem_too_large_for_memory_fails_cleanly():
    params = weights("lstm", 8, 512)
    gradient = jax.jit(jax.grad(lambda p, x: so.lstm(p, x, implementation="cuda")[0].sum()))
    small = normal(0, 2, 5, 8)
    expected = gradient(params, small)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.block_until_ready(gradient(params, jnp.zeros((512, 100_000, 8))))
    assert_equal(gradient(params, small), expected)
