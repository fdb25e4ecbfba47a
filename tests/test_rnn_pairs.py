"""Two small stacked layers, which the kernels run as one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import check_layer, random_state, run, weights
from support import (
    FORMATS,
    assert_close,
    check_against_float64,
    handlers_in,
    lowered_for_cuda,
    normal,
    on_gpu,
)

from jax_seqops._core import extension
from jax_seqops._core.overrides import override

CELLS = ("lstm", "gru", "rnn")


def check_pair(implementation, format, cell, batch, steps, hidden, reverse=False, **init):
    call = {"resets": None, "reverse": reverse} | init.pop("call", {})
    init = {"num_layers": 2} | init
    outputs, infer = check_layer(
        implementation, format, cell, batch, steps, hidden, call=call, **init
    )
    assert_close(infer(), outputs, FORMATS[format][2])


@pytest.mark.parametrize("format", ["highest", *on_gpu("bfloat16", "float16", "float32")])
@pytest.mark.parametrize("cell", CELLS)
def test_a_pair_and_a_single_layer(primitives, cell, format):
    check_pair(primitives, format, cell, 11, 9, 14, reverse=cell == "gru", num_layers=3)


@pytest.mark.gpu
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("scope", ["compact", "block", "cluster", "grid", "streamed", "wide"])
def test_every_scope(request, scope, cell):
    if scope == "wide":
        request.getfixturevalue("hopper")
    with override(rnn_scope=scope):
        check_pair("cuda", "float16", cell, 13, 7, 56, reverse=cell == "lstm")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "cell, batch, steps, hidden, options",
    [
        ("lstm", 2001, 2, 32, {}),
        ("gru", 7, 6, 250, {}),
        ("gru", 1, 40, 5, {"masks": False, "use_bias": False}),
        ("lstm", 3, 21, 32, {"masks": False, "reverse": True, "num_layers": 4}),
    ],
)
def test_sizes_and_options(cell, batch, steps, hidden, options):
    check_pair("cuda", "float16", cell, batch, steps, hidden, **options)


@pytest.mark.gpu
def test_both_layers_clip_their_cells():
    check_pair("cuda", "highest", "lstm", 5, 6, 16, call={"cell_clip": 0.3})


@pytest.mark.gpu
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_each_mapped_pair_has_its_own_weights(cell):
    members = [weights(cell, 6, 16, seed, num_layers=2) for seed in range(3)]
    # Only one of the layers has biases.
    members = [(dataclasses.replace(a, b_ih=None, b_hh=None), b) for a, b in members]

    def mapped(params, x, implementation):
        options = {"precision": "highest", "implementation": implementation}
        return jax.vmap(lambda params, x: run(params, x, **options))(params, x)

    params = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    check_against_float64(mapped, (params, normal(1, 3, 5, 8, 6)), "cuda", "highest")


@pytest.mark.gpu
@pytest.mark.parametrize("cell", CELLS)
def test_nan_spreads_only_with_time(cell):
    params = weights(cell, 6, 24, num_layers=2)
    x, dy = normal(1, 3, 8, 6), normal(2, 3, 8, 24)
    x[0, 4, 0], x[1, 4, 0], dy[2, 4, 0] = np.nan, np.inf, np.nan

    def where_nan(implementation):
        def outputs(x):
            return run(params, x, random_state(params, 3), implementation=implementation)[0]

        y, pull_back = jax.vjp(outputs, x)
        return np.isnan(y), np.isnan(pull_back(dy)[0])

    for found, expected in zip(where_nan("cuda"), where_nan("xla"), strict=True):
        np.testing.assert_array_equal(found, expected)


def handlers_for(rows, hidden, layers=2, bidirectional=False, **call):
    params = weights("lstm", 4, hidden, num_layers=layers, bidirectional=bidirectional)
    x = jnp.zeros((*rows, 3, 4), jnp.bfloat16)
    return set(handlers_in(lowered_for_cuda(lambda params, x: run(params, x, **call), params, x)))


@pytest.mark.parametrize(
    "card, rows, most",
    [("9.0", (32,), 256), ("9.0", (128,), 128), ("9.0", (), 64), ("8.0", (2,), 64)],
)
def test_the_largest_pair(monkeypatch, card, rows, most):
    monkeypatch.setattr(extension, "local_capabilities", lambda: {card})
    assert handlers_for(rows, most) == {"rnn_pair_forward"}
    assert handlers_for(rows, most + 1) == {"rnn_forward"}


def test_which_layers_stay_single():
    assert handlers_for((2,), 5, layers=3) == {"rnn_forward", "rnn_pair_forward"}
    for options in (
        {"hidden": 4},
        {"bidirectional": True},
        {"resets": np.zeros((2, 3), bool)},
        {"dropout_rate": 0.1, "key": jax.random.key(0)},
    ):
        assert handlers_for((2,), **{"hidden": 8} | options) - {"dropout"} == {"rnn_forward"}
