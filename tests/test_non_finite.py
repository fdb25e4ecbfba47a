"""An infinity or NaN reaches only what reads it, whatever a kernel pads or leaves unwritten."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from op_cases import CASES
from rnn_cases import random_state, run, weights
from support import (
    FORMATS,
    assert_close,
    assert_equal,
    in_float64,
    normal,
    random_cotangents,
    widen,
    with_gradients,
)

import jax_seqops as so
from jax_seqops._core.overrides import override


def assert_same_non_finite(found, expected, tolerance):
    """Infinities and NaN stand in the same places, and the rest is close."""
    found, expected = widen((found, expected))
    assert_equal(*jax.tree.map(lambda x: np.where(np.isfinite(x), 0, x), (found, expected)))
    assert_close(
        *jax.tree.map(lambda x: np.where(np.isfinite(x), x, 0), (found, expected)), tolerance
    )


@pytest.mark.parametrize("classes", [8, 256])
@pytest.mark.parametrize("level", [np.finfo(np.float32).min, np.finfo(np.float32).max])
def test_frames_at_the_ends_of_float32_are_uniform(implementation, level, classes):
    logits, labels = normal(0, 40, classes), [1, 2, 2]
    logits[30:] = 0
    expected = oracle.ctc(logits, labels)
    best = so.ctc_align(logits, labels, implementation=implementation)
    logits[30:] = level
    found = jax.value_and_grad(so.ctc_loss)(logits, labels, implementation=implementation)
    assert_close(found, expected, 3e-5)
    assert_equal(so.ctc_align(logits, labels, implementation=implementation), best)


def check_recurrence(implementation, params, x, state=None):
    def function(x, state, implementation=implementation):
        return run(params, x, state, implementation=implementation)[0]

    cotangent = random_cotangents(function, (x, state))
    y, (dx, _) = with_gradients(function, (x, state), cotangent)
    expected_y, (expected_dx, _) = in_float64(function, (x, state), cotangent)
    assert np.isfinite(expected_y[:, -1]).all()
    assert_same_non_finite((y, dx), (expected_y, expected_dx), FORMATS["float32"][3])


@pytest.mark.parametrize("hidden", [1, 3, 100])
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_padded_units_do_not_meet_an_infinite_input(primitives, cell, hidden):
    check_recurrence(primitives, weights(cell, 1, hidden), np.float32([[[-np.inf], [1], [2]]]))


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [17, 22, 31])
@pytest.mark.parametrize(
    "fixed",
    [
        {"rnn_scope": "streamed"},
        {"rnn_scope": "wide"},
        {"rnn_scope": "compact", "rnn_units_per_thread": 2},
        {"rnn_scope": "block", "rnn_units_per_thread": 4},
        {"rnn_scope": "cluster", "rnn_units_per_thread": 2},
        {"rnn_scope": "grid", "rnn_units_per_thread": 1},
    ],
    ids=lambda fixed: fixed["rnn_scope"],
)
def test_padded_units_in_every_kernel(fixed, hidden):
    x = normal(0, 5, 4, 1)
    x[1, 0], x[3, 2] = -np.inf, np.inf
    with override(**fixed):
        check_recurrence("cuda", weights("lstm", 1, hidden), x)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_an_infinite_input_in_the_fused_kernel(hopper, cell, blocks):
    x = normal(0, 5, 4, 1)
    x[1, 0], x[3, 2] = -np.inf, np.inf
    with override(rnn_scope="fused", rnn_splits=blocks):
        check_recurrence("cuda", weights(cell, 1, 64 * blocks - 27), x)


def test_padded_units_do_not_meet_an_infinite_state(primitives):
    params = weights("rnn", 1, 5)
    state = random_state(params, 2)
    state[0, 1, 2] = np.inf
    check_recurrence(primitives, params, normal(0, 2, 3, 1), state)


def convolve_with_numpy(x, kernel, bias, dy, **options):
    """The output and both gradients, from only the products that a tap makes."""
    x, kernel, dy = widen((x, kernel, dy))
    stride, dilation, (left, _) = options.get("stride", 1), options["dilation"], options["padding"]
    taps, _, groups, _ = (kernel := kernel.reshape(*kernel.shape[:2], options["groups"], -1)).shape
    x, dy = (array.reshape(*array.shape[:2], groups, -1) for array in (x, dy))
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(kernel)
    for k in range(taps):
        read = np.arange(y.shape[1]) * stride + k * dilation - left
        (written,) = np.nonzero((read >= 0) & (read < x.shape[1]))
        y[:, written] += np.einsum("btgi,igo->btgo", x[:, read[written]], kernel[k])
        dx[:, read[written]] += np.einsum("btgo,igo->btgi", dy[:, written], kernel[k])
        dw[k] = np.einsum("btgi,btgo->igo", x[:, read[written]], dy[:, written])
    y, dx, dw = (array.reshape(*array.shape[:2], -1) for array in (y, dx, dw))
    return y + bias, (dx, dw)


# name: (channels in, channels out, taps, options)
CONVOLUTIONS = {
    "depthwise on tensor cores": (72, 72, 15, {"groups": 72, "padding": (14, 0)}),
    "dilated depthwise": (8, 8, 33, {"groups": 8, "dilation": 2, "padding": (20, 9)}),
    "short depthwise": (12, 12, 4, {"groups": 12, "padding": (3, 0)}),
    "strided depthwise": (6, 6, 20, {"groups": 6, "stride": 2}),
    "narrow dense": (16, 16, 3, {"padding": (2, 0)}),
    "narrow grouped": (48, 48, 5, {"groups": 2, "padding": (2, 2)}),
    "padded channels": (20, 10, 3, {"padding": (1, 1)}),
    "narrow strided": (8, 32, 9, {"groups": 2, "stride": 4, "padding": (3, 0)}),
    "few inputs": (1, 16, 5, {}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bfloat16", "float16", "highest"])
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_spreads_them_only_along_its_taps(name, format, channels_first):
    (inputs, outputs, taps, options), (dtype, precision, _, tolerance) = (
        CONVOLUTIONS[name],
        FORMATS[format],
    )
    options = {"groups": 1, "dilation": 1, "padding": (0, 0)} | options
    kernel = normal(1, taps, inputs // options["groups"], outputs, dtype=dtype, scale=0.3)
    x, bias = normal(0, 2, 301, inputs, dtype=dtype), normal(2, outputs)
    x[0, 100, 0], x[1, 200, inputs // 2], x[1, -1, -1] = np.nan, np.inf, np.nan

    def function(x, kernel):
        how = {"precision": precision, "implementation": "cuda"} | options
        if channels_first:
            return so.conv1d(x.mT, kernel.T, bias, channels_first=True, **how).mT
        return so.conv1d(x, kernel, bias, **how)

    dy = random_cotangents(function, (x, kernel))
    dy[0, 70, 3] = -np.inf
    with np.errstate(invalid="ignore"):
        expected = convolve_with_numpy(x, kernel, bias, dy, **options)
    assert_same_non_finite(with_gradients(function, (x, kernel), dy), expected, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_clean_data_passes_debug_nans(primitives, name):
    """The suite fills all results with NaN first, as freed memory might have."""
    case = CASES[name]
    weights, x, lengths = case.arguments()
    with jax.debug_nans(), jax.debug_infs():
        gradients = jax.grad(case.loss(primitives), (0, 1))(weights, x, np.minimum(lengths, 4))
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))


LENGTHS, RESETS = np.array([5, 0, 2]), np.arange(5) == np.array([[0], [1], [3]])


def recurrent(cell, **init):
    params = weights(cell, 4, 8, bidirectional=True, num_layers=2, **init)
    return params, lambda params, x, **how: run(params, x, lengths=LENGTHS, resets=RESETS, **how)


def convolution(function, groups, **options):
    params = normal(2, 3, 4 // groups, 4), normal(3, 4)
    return params, lambda w, x, **how: function(
        x, *w, groups=groups, lengths=LENGTHS, **options, **how
    )


LAYERS = {
    "lstm": recurrent("lstm"),
    "projection": recurrent("lstm", proj_size=2),
    "gru": recurrent("gru"),
    "dense": convolution(so.conv1d, 1, activation="gelu"),
    "depthwise": convolution(so.causal_conv1d, 4, activation="silu"),
    "relu": convolution(so.conv1d, 4, activation="relu"),
    "transposed": convolution(so.conv_transpose1d, 1, stride=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_cotangent_of_a_constant_zero_reaches_nothing(implementation, name):
    """As comes from the norm of a padded output, or of a state that is empty or reset."""
    params, layer = LAYERS[name]

    @jax.jit
    def gradients(params, x):
        outputs, pull_back = jax.vjp(lambda *a: layer(*a, implementation=implementation), params, x)
        return [
            pull_back(jax.tree.map(lambda y, fill=fill: jnp.where(y == 0, fill, y), outputs))[0]
            for fill in (np.float32(np.nan), np.float32(0))
        ]

    found, expected = gradients(params, normal(1, 3, 5, 4))
    assert_close(found, expected, 1e-6)


def test_no_cotangent_passes_a_relu_that_is_off(implementation):
    (layer,) = weights("relu", 4, 8)
    params, x = (dataclasses.replace(layer, w_hh=layer.w_hh / 8),), normal(1, 3, 5, 4)
    gradient = jax.grad(
        lambda x: jnp.sqrt(so.rnn(params, x, implementation=implementation)[0]).sum()
    )
    assert np.isfinite(jax.jit(gradient)(x)).all()
