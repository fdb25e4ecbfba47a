"""The kernels that take `[B, C, T]` as it lies."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import with_nan_padding
from support import (
    FORMATS,
    assert_equal,
    check_against_float64,
    lowered_for_cuda,
    normal,
    on_gpu,
)

import jax_seqops as so

# name: (steps, channels in, channels out, taps, options). Most rows start within a vector.
DEPTHWISE = {
    "many taps": (203, 9, 9, 31, {"padding": (15, 15)}),
    "long, with three chunks": (5003, 8, 8, 15, {"dilation": 4, "padding": (29, 27)}),
    "unlike rows": (203, 8, 8, 31, {"padding": (15, 14)}),
    "round": (256, 8, 8, 9, {"padding": (8, 0), "activation": "gelu"}),
    "causal": (131, 12, 12, 4, {"padding": (3, 0), "activation": "silu"}),
    "short": (5, 8, 8, 3, {"padding": (1, 1)}),
    "shorter than the taps": (11, 8, 8, 31, {"padding": (15, 15)}),
    "valid": (150, 8, 8, 7, {}),
    "one tap": (129, 8, 8, 1, {"padding": (0, 5)}),
    "dilated": (190, 8, 8, 33, {"dilation": 2, "padding": (40, 3)}),
    "taps far apart": (300, 8, 8, 3, {"dilation": 37, "padding": (9, 99), "activation": "gelu"}),
}
DENSE = {
    "dilated": (300, 64, 64, 3, {"dilation": 16, "padding": (32, 0)}),
    "odd": (531, 12, 22, 15, {"padding": (7, 7), "activation": "silu"}),
    "grouped and strided": (610, 16, 64, 41, {"groups": 4, "stride": 4, "padding": (21, 20)}),
    "short": (7, 16, 24, 3, {"padding": (1, 1)}),
    "short and strided": (21, 8, 16, 5, {"stride": 2}),
    "one input": (700, 1, 72, 10, {"stride": 5}),
    "many inputs": (141, 192, 7, 5, {"padding": (2, 2)}),
    "whole vectors": (1048, 12, 22, 15, {"padding": (13, 1)}),
    "whole vectors, strided": (608, 16, 64, 41, {"groups": 4, "stride": 4, "padding": (21, 19)}),
    "one vector": (8, 64, 64, 3, {"padding": (1, 1)}),
}


def layer(steps, inputs, outputs, taps, options, format, function=so.conv1d):
    """A function of channels-first arguments with ragged rows, and those arguments."""
    (dtype, precision, *_), groups = FORMATS[format], options.get("groups", 1)
    lengths = np.array([steps, 0, steps * 2 // 3, 1, steps - 1])
    x = with_nan_padding(normal(1, 5, steps, inputs, dtype=dtype), lengths).swapaxes(1, 2)
    sides = (outputs, inputs) if function is so.conv1d else (inputs, outputs)
    kernel = normal(2, sides[0], sides[1] // groups, taps, scale=(taps * inputs / groups) ** -0.5)

    def run(*args, implementation="cuda"):
        how = {"precision": precision, "implementation": implementation}
        return function(*args, lengths=lengths, channels_first=True, **how, **options)

    return run, (x, kernel, normal(3, outputs))


def depthwise(name, format):
    *sizes, options = DEPTHWISE[name]
    return layer(*sizes, options | {"groups": sizes[1]}, format)


def calls_of(function, args):
    """The lines that call a handler in training."""
    text = lowered_for_cuda(jax.value_and_grad(lambda a: function(*a).sum()), args)
    return re.findall(r"custom_call @jax_seqops_.*", text)


@pytest.mark.parametrize("format", ["highest", *on_gpu("bfloat16", "float16")])
@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise(primitives, name, format):
    check_against_float64(*depthwise(name, format), primitives, format)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", DENSE)
def test_dense(name, format):
    check_against_float64(*layer(*DENSE[name], format), "cuda", format)


@pytest.mark.gpu
@pytest.mark.parametrize("stride", [1, 2])
def test_transposed(stride):
    options = {"stride": stride, "padding": 1}
    problem = layer(133, 32, 16, 4, options, "bfloat16", so.conv_transpose1d)
    check_against_float64(*problem, "cuda", "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 10])
def test_each_mapped_layer_has_its_own_weights(groups):
    function, (x, *weights) = layer(135, 10, 10, 3, {"groups": groups}, "bfloat16")

    def mapped(x, *weights, implementation):
        return jax.vmap(lambda *w: function(x, *w, implementation=implementation))(*weights)

    weights = (np.stack([w, -2 * w, w[::-1]]) for w in weights)
    check_against_float64(mapped, (x, *weights), "cuda", "bfloat16")


def test_the_layers_of_these_tests_take_those_kernels():
    problems = [depthwise(name, "bfloat16") for name in DEPTHWISE]
    for problem in problems + [layer(*sizes, "bfloat16") for sizes in DENSE.values()]:
        calls = calls_of(*problem)
        assert calls and all("output_channels_first = 1" in call for call in calls)
        # An extension that knows no channels first needs this attribute, and so refuses the call.
        assert not any("bands =" in call for call in calls)


@pytest.mark.parametrize(
    "sizes, options, format",
    [
        ((200, 16, 16, 3), {}, "float32"),
        ((200, 128, 128, 7), {}, "bfloat16"),
        ((400, 8, 8, 3), {"groups": 8, "stride": 2}, "bfloat16"),
        ((200, 8, 8, 34), {"groups": 8}, "bfloat16"),
        ((200, 8, 8, 3), {"groups": 8, "padding": 3}, "bfloat16"),
    ],
)
def test_other_layers_are_transposed(sizes, options, format):
    calls = calls_of(*layer(*sizes, options, format))
    assert calls and not any("channels_first =" in call for call in calls)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 16])
def test_xla_makes_no_transposed_copy(groups):
    x, kernel = jnp.ones((4, 16, 8200), jnp.bfloat16), jnp.ones((16, 16 // groups, 3))

    def step(x, dy):
        options = {"padding": 1, "groups": groups, "channels_first": True}
        y, pull_back = jax.vjp(lambda *a: so.conv1d(*a, **options), x, kernel)
        return y, pull_back(dy)

    compiled = jax.jit(step).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes
    assert_equal(compiled(x, x)[0][:, :, 1:-1], np.full((4, 16, 8198), 48 // groups))
