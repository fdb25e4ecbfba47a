import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from rnn_cases import with_nan_padding
from support import FORMATS, assert_close, assert_equal, check_finite_differences, normal, on_gpu

import jax_seqops as so


def problem(batch, steps, classes, width, seed=0, blank=0, ragged=True):
    rng = np.random.default_rng(seed)
    labels = (rng.integers(1, classes, (batch, width)) + blank) % classes
    frames, counts = np.full(batch, steps), np.full(batch, width)
    if ragged:
        frames[1:] = rng.integers(steps * 3 // 4, steps + 1, batch - 1)
        counts[1:] = rng.integers(0, width + 1, batch - 1)
    logits = normal(seed, batch, steps, classes)
    logits[np.arange(steps) >= frames[:, None]] = np.nan
    labels[np.arange(width) >= counts[:, None]] = -7
    return logits, labels, frames, counts


def loss_and_gradient(logits, *rest, weights=None, **options):
    @jax.jit
    def run(logits, *rest):
        loss, pull_back = jax.vjp(lambda x: so.ctc_loss(x, *rest, **options), logits)
        return loss, pull_back(jnp.ones_like(loss) if weights is None else weights)[0]

    return jax.device_get(run(logits, *map(np.asarray, rest)))


def check(implementation, logits, labels, frames, counts, tolerance=3e-5, **options):
    expected = oracle.ctc_batch(logits, labels, frames, counts, **options)
    loss, gradient = loss_and_gradient(
        logits, labels, frames, counts, implementation=implementation, **options
    )
    assert loss.dtype == jnp.float32 and gradient.dtype == logits.dtype
    np.testing.assert_allclose(loss, expected[0], rtol=1e-5, atol=1e-6)
    assert_close(gradient, expected[1], tolerance)
    return loss, gradient, expected[1]


@pytest.mark.parametrize("classes", [7, 1032, 1501])
@pytest.mark.parametrize("format", ["highest", "float16", "bfloat16"])
def test_matches_numpy(implementation, format, classes):
    logits, *rest = problem(5, 37, classes, 11, blank=classes - 2)
    check(
        implementation,
        logits.astype(FORMATS[format][0]),
        *rest,
        FORMATS[format][3],
        blank=classes - 2,
    )


@pytest.mark.parametrize("labels", [[1], [1, 1], [2, 1, 2], [1, 1, 2], []])
def test_matches_brute_force(implementation, labels):
    logits = normal(len(labels), 6, 3)
    paths = oracle.alignments(oracle.log_softmax(np.float64(logits)), labels)
    loss = so.ctc_loss(logits, labels, implementation=implementation)
    np.testing.assert_allclose(loss, -np.logaddexp.reduce(list(paths.values())), rtol=1e-5)
    path, log_prob = so.ctc_align(logits, labels, implementation=implementation)
    assert tuple(path.tolist()) == max(paths, key=paths.get)
    np.testing.assert_allclose(log_prob, max(paths.values()), rtol=1e-5)


def test_published_values(implementation):
    path = pathlib.Path(os.environ.get("JAX_SEQOPS_TEST_DATA", ""), "ctc-vectors.json")
    if not path.exists():
        pytest.skip("JAX_SEQOPS_TEST_DATA does not name a folder with ctc-vectors.json")
    for case in json.loads(path.read_text())["cases"]:
        logits, frames = np.float32(case["logits"]), case["logit_lengths"]
        if case.get("fill_padding_with_nan"):
            logits = with_nan_padding(logits, frames)
        rest = np.array(case["labels"], int), frames, case["label_lengths"]
        loss, gradient = loss_and_gradient(
            logits, *rest, blank=case["blank"], implementation=implementation
        )
        np.testing.assert_allclose(
            loss, np.float64(case["loss"]), rtol=1e-6, atol=case["loss_atol"]
        )
        assert (loss >= 0).all()
        if case.get("grad_logits") is not None:
            np.testing.assert_allclose(gradient, case["grad_logits"], atol=case["grad_atol"])


def test_log_probabilities_are_taken_as_they_are(implementation):
    logits, *rest = problem(3, 12, 5, 4, ragged=False)
    loss, *_ = check(implementation, logits + 1, *rest, apply_softmax=False)
    assert (loss < 0).all()
    check_finite_differences(lambda x: so.ctc_loss(x, *rest, apply_softmax=False), (logits,))


def test_options(implementation):
    logits, labels, frames, counts = problem(4, 12, 5, 4, blank=4)
    counts[1], frames[3], counts[3], labels[3] = 0, 1, 2, 0
    losses, _ = oracle.ctc_batch(logits, labels, frames, counts, blank=4)
    assert losses[3] == np.inf
    losses[3] = 0
    args = logits.swapaxes(0, 1), labels.astype(np.int8), frames.astype(np.uint64), list(counts)
    options = {
        "blank": -1,
        "zero_infinity": True,
        "time_major": True,
        "implementation": implementation,
    }
    expected = {
        "none": losses,
        "sum": losses.sum(),
        "mean": (losses / np.maximum(counts, 1)).mean(),
    }
    for reduction, value in expected.items():
        assert_close(so.ctc_loss(*args, reduction=reduction, **options), value, 1e-5)


def test_a_certain_label_costs_nothing(implementation):
    assert (
        0 <= so.ctc_loss(np.float32([[0, 17], [0, 17]]), [1], implementation=implementation) <= 1e-6
    )


def test_weighted_losses(implementation):
    args, weights = problem(3, 12, 5, 4), np.float32([2, 0, -1])
    _, gradient = loss_and_gradient(*args, weights=weights, implementation=implementation)
    assert_close(gradient, oracle.ctc_batch(*args)[1] * weights[:, None, None], 3e-5)


def test_empty_and_impossible_rows(implementation):
    logits, labels = normal(0, 6, 8, 4), np.ones((6, 2), int)
    logits[5, :, 1] = -np.inf
    loss, gradient, _ = check(
        implementation, logits, labels, [8, 3, 0, 2, 0, 8], [2, 0, 0, 2, 1, 1]
    )
    assert loss[2] == 0 and (loss[3:] == np.inf).all() and not gradient[2:].any()


@pytest.mark.parametrize("batch, steps, width", [(0, 4, 2), (2, 0, 2), (2, 4, 0), (2, 0, 0)])
def test_empty_axes(implementation, batch, steps, width):
    logits, labels = normal(0, batch, steps, 3), np.ones((batch, width), int)
    check(implementation, logits, labels, np.full(batch, steps), np.full(batch, width))
    path, _ = so.ctc_align(logits, labels, implementation=implementation)
    assert path.shape == so.ctc_greedy_decode(logits)[0].shape == (batch, steps)


def test_the_same_bits_every_time(implementation):
    logits, *rest = problem(4, 500, 5, 100)
    step = jax.jit(
        jax.grad(lambda x: so.ctc_loss(x, *rest, reduction="sum", implementation=implementation))
    )
    first = step(logits)
    for _ in range(20):
        assert_equal(step(logits), first)


def test_sharp_logits_and_impossible_classes(implementation):
    logits, labels, frames, counts = problem(2, 30, 5000, 6)
    logits *= 20
    logits[..., np.setdiff1d(np.arange(1, 20), labels)] = -np.inf
    check(implementation, logits, labels, frames, counts, 1e-4)


def test_nan_in_a_real_frame_shows(implementation):
    logits, *rest = problem(2, 20, 5, 3, ragged=False)
    logits[0, 7, 0] = np.nan
    loss, gradient = loss_and_gradient(logits, *rest, implementation=implementation)
    assert np.isnan(loss[0]) and np.isnan(gradient[0]).any() and np.isfinite(gradient[1]).all()
    assert np.isnan(so.ctc_align(logits, *rest, implementation=implementation)[1][0])


def test_wrong_traced_values_spoil_only_their_row(implementation):
    logits, labels, frames, counts = problem(8, 10, 5, 3, ragged=False)
    expected = oracle.ctc(logits[0], labels[0])
    frames[1:3], counts[3:5], labels[5:, 1] = (-1, 11), (-1, 2**31 - 1), (5, 0, -(2**31))
    loss, gradient = loss_and_gradient(
        logits, labels, frames, counts, zero_infinity=True, implementation=implementation
    )
    assert np.isnan(loss[1:]).all() and not gradient[1:].any()
    assert_close((loss[0], gradient[0]), expected, 3e-5)
    path, score = jax.jit(lambda *a: so.ctc_align(*a, implementation=implementation))(
        logits, labels, frames, counts
    )
    assert (path[1:] == -1).all() and np.isnan(score[1:]).all() and (path[0] >= 0).all()


@pytest.mark.parametrize("width", [1024, *on_gpu(256, 640, 1023, 2048, 5000)])
def test_no_cap_on_labels(primitives, width):
    args = problem(2 if width < 5000 else 1, width * 3 // 2, 12, width)
    check(primitives, *args, 1e-3)


@pytest.mark.parametrize("steps, width, blank_logit", [(16_000, 1000, 0), (1000, 200, 8)])
def test_long_inputs_keep_their_gradient(implementation, steps, width, blank_logit):
    logits, *rest = problem(1, steps, 32, width)
    logits[..., 0] += blank_logit
    _, gradient, expected = check(implementation, logits, *rest, 1e-3)
    assert abs(gradient - expected).max() < 1e-3


@pytest.mark.parametrize("steps, width", [(70, 9), (100, 70), (2600, 1100)])
def test_alignments_are_valid_and_agree(primitives, steps, width):
    logits, labels, frames, counts = problem(4, steps, 40, width)
    # Whole numbers add without rounding, and tie often.
    args, options = (np.round(logits), labels, frames, counts), {"apply_softmax": False}
    path, score = jax.device_get(so.ctc_align(*args, implementation=primitives, **options))
    assert_equal((path, score), so.ctc_align(*args, implementation="xla", **options))
    for b in np.flatnonzero(score > -np.inf):
        assert (
            oracle.collapse(path[b]) == list(labels[b, : counts[b]])
            and not path[b, frames[b] :].any()
        )
        assert args[0][b, np.arange(frames[b]), path[b, : frames[b]]].sum() == score[b]
    assert score[0] > -np.inf


def test_alignment_ties_and_misfits(implementation):
    logits, labels = np.zeros((2, 5, 3), np.float32), [[0, 1], [1, 1]]

    def align(x):
        return so.ctc_align(x, labels, [5, 2], blank=2, implementation=implementation)

    path, score = align(logits)
    assert path.tolist() == [[0, 1, 2, 2, 2], [2] * 5] and score[1] == -np.inf
    assert not jax.grad(lambda x: align(x)[1][0])(logits).any()


def test_greedy_decode():
    logits, _, frames, _ = problem(5, 30, 4, 1)
    tokens, lengths = so.ctc_greedy_decode(logits.swapaxes(0, 1), frames, blank=-1, time_major=True)
    for b, count in enumerate(frames):
        expected = oracle.collapse(logits[b, :count].argmax(-1), blank=3)
        assert lengths[b] == len(expected)
        assert tokens[b].tolist() == expected + [-1] * (30 - len(expected))
