"""What the recurrent layers mean, on both back ends."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from rnn_cases import CELLS, check_layer, random_masks, random_state, run, weights, with_nan_padding
from support import (
    assert_close,
    assert_equal,
    cast,
    check_against_float64,
    check_finite_differences,
    handlers_in,
    lowered_for_cuda,
    normal,
    on_gpu,
)

import jax_seqops as so

OPTIONS = {
    "lstm": ("lstm", {"num_layers": 2, "bidirectional": True}, {}),
    "gru": ("gru", {"num_layers": 2, "bidirectional": True}, {}),
    "tanh": ("rnn", {"bidirectional": True}, {}),
    "relu": ("relu", {"num_layers": 2}, {}),
    "reverse": ("gru", {"num_layers": 2}, {"reverse": True}),
    "no bias": ("gru", {"use_bias": False}, {}),
    "clip": ("lstm", {}, {"cell_clip": 0.2}),
    "skip input": ("lstm", {"skip_input": True, "bidirectional": True, "num_layers": 2}, {}),
    "projection": ("lstm", {"proj_size": 3, "bidirectional": True, "num_layers": 2}, {}),
    "reverse projection": ("lstm", {"proj_size": 3}, {"reverse": True}),
}


def small_problem(cell, init, call):
    params, masks = weights(cell, 6, 6, **init), random_masks(5, 7)
    masks["lengths"][1], masks["resets"][0, 0] = 0, True
    return (params, normal(1, 5, 7, 6), random_state(params, 5)), masks | call


@pytest.mark.parametrize("name", OPTIONS)
def test_matches_numpy(implementation, name):
    args, options = small_problem(*OPTIONS[name])
    found = jax.jit(
        lambda *a: run(*a, precision="highest", implementation=implementation, **options)
    )(*args)
    assert_close(found, oracle.recurrent(*args, **options), 1e-5)


@pytest.mark.parametrize("name", ["lstm", "gru", "relu", "clip", "projection"])
def test_float64_gradient_matches_finite_differences(name):
    args, options = small_problem(*OPTIONS[name])
    check_finite_differences(lambda *a: run(*a, **options), args)


@pytest.mark.parametrize("name", list(OPTIONS)[4:])
def test_gradients_with_each_option(primitives, name):
    cell, init, call = OPTIONS[name]
    check_layer(primitives, "highest", cell, 5, 9, 12, call=call, **init)


@pytest.mark.parametrize("format", ["highest", "float16", "bfloat16", *on_gpu("float32")])
@pytest.mark.parametrize("cell", CELLS)
def test_accuracy(implementation, cell, format):
    check_layer(implementation, format, cell, 6, 20, 40, bidirectional=True)


@pytest.mark.parametrize("format", ["float16", "bfloat16"])
def test_projection_in_16_bits(primitives, format):
    check_layer(primitives, format, "lstm", 6, 20, 40, proj_size=24, bidirectional=True)


@pytest.mark.parametrize("variant", ["peephole", "reset_after"])
def test_variants_with_a_generated_cell(implementation, variant):
    options = {"bidirectional": True, "reset_after": variant != "reset_after"}
    params = weights("lstm" if variant == "peephole" else "gru", 4, 6, **options)
    if variant == "peephole":
        params = (dataclasses.replace(params[0], peephole=normal(3, 2, 3, 6)),)
    x, masks = normal(1, 3, 5, 4), random_masks(3, 5)

    def layer(params, x, implementation):
        return run(params, x, precision="highest", implementation=implementation, **masks)

    args = params, with_nan_padding(x, masks["lengths"])
    found, _ = check_against_float64(layer, args, implementation, "highest")
    assert_close(found, oracle.recurrent(params, x, **masks), 1e-5)
    assert handlers_in(lowered_for_cuda(lambda *a: layer(*a, None), *args)) == ["scan"] * 2


def test_peepholes_with_a_projection_have_no_kernel():
    (layer,), x = weights("lstm", 4, 6, proj_size=3), normal(1, 3, 5, 4)
    params = (dataclasses.replace(layer, peephole=normal(3, 1, 3, 6)),)
    assert_close(run(params, x, precision="highest"), oracle.recurrent(params, x), 1e-5)
    with pytest.raises(ValueError, match="no kernel for LSTM peepholes with a projection"):
        run(params, x, implementation="cuda")


def test_time_major_and_unbatched(implementation):
    (params, x, state), masks = small_problem(*OPTIONS["projection"])
    y, final = oracle.recurrent(params, x, state, **masks)
    options = {"precision": "highest", "implementation": implementation}
    found = so.lstm(
        params,
        x.swapaxes(0, 1),
        state,
        lengths=list(masks["lengths"]),
        resets=masks["resets"].T,
        time_major=True,
        **options,
    )
    assert_close(found, (y.swapaxes(0, 1), final), 1e-5)
    row = jax.tree.map(lambda s: s[:, 2], (state, final))
    found = so.lstm(params, x[2], row[0], **{name: m[2] for name, m in masks.items()}, **options)
    assert_close(found, (y[2], row[1]), 1e-5)


def test_a_float32_state_carries_a_bfloat16_stream(implementation):
    params, x = weights("lstm", 8, 16, num_layers=2), normal(1, 3, 12, 8, dtype=jnp.bfloat16)
    step = jax.jit(lambda x, state: so.lstm(params, x, state, implementation=implementation))
    state, chunks = so.init_state(params, 3), []
    for chunk in np.split(x, 4, axis=1):
        y, state = step(chunk, state)
        chunks.append(y)
    assert state[0].dtype == state[1].dtype == jnp.float32
    assert_close((np.concatenate(chunks, 1), state), step(x, so.init_state(params, 3)), 1e-6)
    assert step(x, None)[1][0].dtype == jnp.bfloat16


def test_weights_in_16_bits_get_16_bit_gradients(implementation):
    params, x = cast(weights("gru", 8, 16), jnp.bfloat16), normal(1, 3, 5, 8, dtype=jnp.bfloat16)

    def gradient(params, implementation):
        return jax.jit(jax.grad(lambda p: so.gru(p, x, implementation=implementation)[0].sum()))(
            params
        )

    found = gradient(params, implementation)
    assert {g.dtype for g in jax.tree.leaves(found)} == {np.dtype(jnp.bfloat16)}
    assert_close(found, gradient(cast(params, np.float32), "xla"), 2e-2)


def test_dropout_acts_between_layers(implementation):
    params, x, key = weights("gru", 4, 8, num_layers=3), normal(1, 3, 6, 4), jax.random.key(5)
    expected = x
    for index, layer in enumerate(params):
        expected = oracle.recurrent((layer,), expected)[0].astype(np.float32)
        if index < 2:
            expected = np.asarray(so.dropout(expected, 0.4, jax.random.fold_in(key, index)))
    options = {"dropout_rate": 0.4, "key": key, "precision": "highest", "time_major": True}
    y, _ = so.gru(params, x.swapaxes(0, 1), implementation=implementation, **options)
    assert_close(y.swapaxes(0, 1), expected, 1e-5)


@pytest.mark.parametrize("batch, steps", [(0, 4), (3, 0)])
def test_empty_input(implementation, batch, steps):
    params = weights("lstm", 4, 8, bidirectional=True, proj_size=2)
    x, state = normal(1, batch, steps, 4), random_state(params, batch)
    (y, final), pull_back = jax.vjp(
        lambda s: so.lstm(params, x, s, implementation=implementation), state
    )
    assert y.shape == (batch, steps, 4)
    assert_equal(final, state)
    assert_equal(pull_back((y, final))[0], state)


def test_a_wrong_traced_length_spoils_only_its_row(implementation):
    params, x = weights("gru", 4, 8), normal(1, 4, 5, 4)

    @jax.jit
    def function(params, x, lengths):
        outputs, pull_back = jax.vjp(
            lambda p, x: so.gru(p, x, lengths=lengths, implementation=implementation), params, x
        )
        return outputs, pull_back(jax.tree.map(jnp.ones_like, outputs))

    (y, h), gradients = jax.device_get(function(params, x, np.array([3, -1, 2**31 - 1, 5])))
    (good_y, _), good_gradients = jax.device_get(function(params, x, np.array([3, 0, 0, 5])))
    assert np.isnan(y[1:3]).all() and np.isnan(h[:, 1:3]).all()
    assert_equal((y[::3], gradients), (good_y[::3], good_gradients))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_single_step(implementation, cell):
    check_layer(implementation, "highest", cell, 5, 1, 12, bidirectional=True)
    params = weights(cell, 4, 8)
    text = lowered_for_cuda(
        lambda x: run(params, x, implementation=implementation), normal(0, 2, 1, 4)
    )
    assert handlers_in(text) == ["rnn_forward"] * (implementation == "cuda")


def test_init_rnn():
    params = so.init_rnn(
        jax.random.key(0), "lstm", 5, 64, num_layers=2, bidirectional=True, proj_size=7
    )
    assert [w.w_ih.shape for w in params] == [(2, 5, 256), (2, 14, 256)]
    assert params[0].w_hh.shape == (2, 7, 256) and params[0].w_proj.shape == (2, 64, 7)
    for leaf in jax.device_get(jax.tree.leaves(params)):
        assert abs(leaf).max() <= 1 / 8 and abs(leaf.std() * 8 * 3**0.5 - 1) < 0.1
    assert not np.array_equal(params[0].b_ih, params[0].b_hh)
    assert not np.array_equal(params[0].w_hh, params[1].w_hh)
    assert_equal(params[1].gate("g").w_ih, params[1].w_ih[..., 128:192])
    assert [s.shape for s in so.init_state(params, 3)] == [(4, 3, 7), (4, 3, 64)]
    assert [s.shape for s in so.init_state(params)] == [(4, 7), (4, 64)]


@pytest.mark.parametrize("cell", ["lstm", "gru", "relu"])
def test_single_steps_make_up_the_sequence(implementation, cell):
    params, x, resets = weights(cell, 4, 8, num_layers=2), normal(0, 3, 5, 4), normal(1, 3, 5) > 0.5
    options, state = (
        {"precision": "highest", "implementation": implementation},
        random_state(params, 3),
    )

    def step(state, at):
        return so.rnn_step(params, at[0], state, resets=at[1], **options)[::-1]

    last, y = jax.lax.scan(step, state, (x.swapaxes(0, 1), resets.T))
    assert_close((y.swapaxes(0, 1), last), run(params, x, state, resets=resets, **options), 1e-5)
    assert_close(
        so.rnn_step(params, x[0, 0], **options)[0], run(params, x[0], **options)[0][0], 1e-5
    )


def test_a_step_and_a_sequence_are_not_mistaken():
    params, x = weights("gru", 4, 8), normal(0, 3, 4)
    with pytest.raises(ValueError, match="use rnn_step"):
        so.gru(params, x, random_state(params, 3))
    with pytest.raises(ValueError, match="without time"):
        so.rnn_step(params, x[None])
    with pytest.raises(ValueError, match="bidirectional"):
        so.rnn_step(weights("gru", 4, 8, bidirectional=True), x)
