"""The code and the limits of other cards, run on Hopper, which has all that they use."""

import numpy as np
import pytest
import stress
from rnn_cases import check_layer
from support import FORMATS, check_against_float64, normal

import jax_seqops as so
from jax_seqops._core import extension
from jax_seqops._core.overrides import override

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, params=["a100", "l4", "b200", "rtx5090"])
def card(request):
    if extension.local_capabilities() != {"9.0"}:
        pytest.skip("needs a Hopper card")
    with override(as_card=request.param):
        yield request.param


@pytest.mark.parametrize(
    "scope, format, cell, batch, hidden",
    [
        ("compact", "bfloat16", "lstm", 701, 72),
        ("block", "float16", "gru", 701, 24),
        ("", "bfloat16", "lstm", 20, 256),
        ("grid", "bfloat16", "lstm", 301, 248),
        ("grid", "highest", "gru", 9, 520),
        ("", "float16", "lstm", 40, 1024),
        ("streamed", "bfloat16", "lstm", 150, 264),
        ("streamed", "float32", "relu", 9, 136),
    ],
)
def test_recurrent_layers(scope, format, cell, batch, hidden):
    with override(rnn_scope=scope):
        check_layer("cuda", format, cell, batch, 6, hidden)


@pytest.mark.parametrize(
    "format, taps, inputs, outputs, groups",
    [
        ("bfloat16", 3, 32, 40, 1),
        ("float16", 3, 72, 136, 1),
        ("float32", 5, 16, 136, 2),
        ("bfloat16", 31, 72, 72, 72),
        ("float16", 4, 72, 72, 72),
        ("bfloat16", 10, 1, 64, 1),
    ],
)
def test_convolutions(format, taps, inputs, outputs, groups):
    def layer(*args, implementation):
        options = {"padding": "SAME", "groups": groups, "lengths": np.array([300, 77])}
        return so.conv1d(*args, activation="silu", implementation=implementation, **options)

    x, kernel = (
        normal(0, 2, 300, inputs, dtype=FORMATS[format][0]),
        normal(1, taps, inputs // groups, outputs, scale=0.2),
    )
    check_against_float64(layer, (x, kernel, normal(2, outputs)), "cuda", format)


@pytest.mark.parametrize("op", [stress.ctc, stress.dropout])
def test_ops_whose_code_is_the_same_on_every_card(op):
    op(stress.Draw(0), "cuda", large=False)
