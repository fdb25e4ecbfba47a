"""Faults that other recurrent libraries have had."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import away_from_the_corner, check_layer, random_state, run, weights
from support import (
    FORMATS,
    assert_close,
    assert_equal,
    check_against_float64,
    check_finite_differences,
    in_float64,
    normal,
    random_cotangents,
    with_gradients,
)

import jax_seqops as so


def highest(**options):
    return lambda *args, implementation: run(
        *args, precision="highest", implementation=implementation, **options
    )


def test_short_rows_of_a_bidirectional_batch(implementation):
    lengths = [4, 5, 4, 1, 1, 1, 1, 1]
    args = weights("lstm", 3, 4, bidirectional=True), normal(1, 8, 5, 3)
    (y, _), _ = check_against_float64(highest(lengths=lengths), args, implementation, "highest")
    for row in (0, 3):
        alone, _ = so.lstm(args[0], args[1][row, : lengths[row]], precision="highest")
        assert_close(y[row, : lengths[row]], alone, 1e-5)
        assert not y[row, lengths[row] :].any()


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_an_empty_row_passes_its_state_through(implementation, cell):
    params = weights(cell, 3, 8, bidirectional=True)
    x, state = normal(1, 3, 5, 3), random_state(params, 3)

    def final(state):
        return run(params, x, state, lengths=[0, 3, 5], implementation=implementation)[1]

    cotangents = random_cotangents(final, (state,))
    found, (gradient,) = with_gradients(final, (state,), cotangents)
    assert_equal(*jax.tree.map(lambda s: s[:, 0], ((found, gradient), (state, cotangents))))


@pytest.mark.parametrize("hidden, inputs", [(265, 7), (1, 3), (9, 1)])
def test_odd_sizes(implementation, hidden, inputs):
    check_layer(implementation, "highest", "lstm", 3, 6, hidden, inputs=inputs)


def test_resets_equal_separate_runs(implementation):
    args, resets = (
        (weights("lstm", 3, 8, bidirectional=True), normal(1, 2, 7, 3)),
        np.zeros((2, 7), bool),
    )
    resets[:, [0, 3, 4]] = True

    def packed(params, x):
        return highest(resets=resets)(params, x, implementation=implementation)[0]

    def separate(params, x, implementation):
        return jnp.concatenate([so.lstm(params, part)[0] for part in jnp.split(x, [3, 4], 1)], 1)

    cotangent = random_cotangents(packed, args)
    assert_close(
        with_gradients(packed, args, cotangent), in_float64(separate, args, cotangent), 3e-5
    )


@pytest.mark.parametrize("part", [0, 1])
def test_a_loss_on_the_final_state_alone(implementation, part):
    args = weights("lstm", 3, 8, num_layers=2), normal(1, 2, 7, 3)

    def final(*args, implementation):
        return highest()(*args, implementation=implementation)[1][part]

    check_against_float64(final, args, implementation, "highest")


def test_dropout_repeats_its_bits(implementation):
    args = weights("lstm", 8, 160, num_layers=2), normal(1, 9, 12, 8)

    def function(params, x, implementation=None):
        key = jax.random.key(3)
        return so.lstm(params, x, dropout_rate=0.3, key=key, implementation=implementation)[0]

    step = jax.jit(jax.value_and_grad(lambda *a: (function(*a, implementation) ** 2).sum(), (0, 1)))
    first = step(*args)
    for _ in range(20):
        assert_equal(step(*args), first)
    if implementation == "xla":
        check_finite_differences(function, args)


@pytest.mark.parametrize("batch, steps", [(2, 65_536), (70_000, 5)])
def test_long_axes(primitives, batch, steps):
    check_layer(primitives, "float32", "lstm", batch, steps, 8, inputs=2, masks=False)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_float32_cotangents_keep_their_range(implementation, scale):
    args = weights("gru", 8, 136), normal(1, 4, 10, 8)
    check_against_float64(so.gru, args, implementation, "float32", scale)


def test_large_relu_states(implementation):
    (layer,) = away_from_the_corner(weights("relu", 8, 136))
    args = (dataclasses.replace(layer, b_ih=layer.b_ih * 1e6),), normal(1, 4, 10, 8, scale=1e5)
    (y, _), _ = check_against_float64(so.rnn, args, implementation, "float32")
    assert y.max() > 1e5


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bias", [5, 7])
def test_a_forget_gate_near_one(primitives, bias, format):
    dtype, precision, output_tolerance, tolerance = FORMATS[format]
    (layer,) = weights("lstm", 8, 32)
    layer.b_hh[:, 32:64] += bias
    # With so long a memory, full-size feedback is chaotic, and no precision would be enough.
    layer = dataclasses.replace(
        layer, w_ih=np.float32(layer.w_ih.astype(dtype)), w_hh=layer.w_hh / 1024
    )
    args = (layer,), normal(1, 4, 2000, 8, dtype=dtype)

    def function(*args, implementation=primitives):
        return so.lstm(*args, precision=precision, implementation=implementation)[0]

    cotangent = random_cotangents(function, args)
    y, ((found,), _) = with_gradients(function, args, cotangent)
    expected_y, ((expected,), _) = in_float64(function, args, cotangent)
    assert_close(y, expected_y, output_tolerance)
    assert_close(found.gate("f"), expected.gate("f"), tolerance)


@pytest.mark.parametrize("format", FORMATS)
def test_large_weights_saturate_without_nan(primitives, format):
    dtype, precision, *_ = FORMATS[format]
    (layer,) = weights("lstm", 8, 16)
    layer = dataclasses.replace(layer, w_ih=layer.w_ih * 240, b_hh=np.full_like(layer.b_hh, 60))
    x = normal(1, 4, 1, 8, dtype=dtype).repeat(30, axis=1)

    def function(params, x):
        return so.lstm(params, x, precision=precision, implementation=primitives)

    args = (layer,), x
    (y, (_, c)), gradients = with_gradients(function, args, random_cotangents(function, args))
    assert all(np.isfinite(np.float32(g)).all() for g in jax.tree.leaves((y, gradients)))
    assert np.float32(c).max() > 10


def test_float32_weight_gradients_outgrow_float16(implementation):
    args = weights("gru", 8, 16), normal(1, 64, 64, 8, dtype=np.float16, scale=2)
    _, ((gradient,), _) = check_against_float64(so.gru, args, implementation, "float16", scale=1500)
    assert abs(gradient.w_ih).max() > 65504
