"""The decoders, against an enumeration of all paths."""

import dataclasses
import functools
import itertools
import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decode_cases import (
    ALPHABETS,
    arpa_text,
    as_dict,
    check_random_search,
    enumerate_paths,
    load,
    model_score,
    random_ngrams,
    words_of,
)
from stress import Draw
from support import assert_close, assert_equal, normal

import jax_seqops as so

TOKENS, _, WORDS = ALPHABETS["characters"]
HOTWORDS = {"ab": 1.5, "a b": 2.0, "b a b": 3.0, "b": -0.7}


@functools.cache
def trigrams(**options):
    ngrams = random_ngrams(np.random.default_rng(0), WORDS, 3)
    return load(arpa_text(ngrams), TOKENS, hotwords=HOTWORDS, word_bonus=0.3, **options)


def peaked(path, classes=4):
    return np.float32(9 * np.eye(classes)[path])


def assert_lists(found, expected):
    """The hypotheses are the expected ones, best first."""
    expected = {sequence: score for sequence, score in expected.items() if score > -np.inf}
    assert as_dict(found) == pytest.approx(expected, abs=1e-4)
    assert np.array_equal(found.scores, np.sort(found.scores)[::-1])
    assert not found.lengths[len(expected) :].any() and (found.tokens[len(expected) :] == -1).all()


@pytest.mark.parametrize("steps, classes, blank", [(6, 3, 0), (4, 4, 3), (2, 11, 5), (3, 1, 0)])
def test_a_wide_beam_is_exact(implementation, steps, classes, blank):
    logits = normal(0, steps, classes, scale=2)
    options = {"beam_width": 128, "top_paths": 128, "implementation": implementation}
    assert_lists(so.ctc_beam_search(logits, blank=blank, **options), enumerate_paths(logits, blank))


@pytest.mark.parametrize("open_vocabulary", [False, True])
@pytest.mark.parametrize("alphabet", ALPHABETS)
def test_a_wide_beam_is_exact_with_a_model(implementation, alphabet, open_vocabulary):
    tokens, boundary, words = ALPHABETS[alphabet]
    ngrams = random_ngrams(np.random.default_rng(1), words, 3)
    options = {"weight": 0.7, "word_bonus": 0.4, "open_vocabulary": open_vocabulary}
    options["hotwords"] = HOTWORDS | {"zz" if boundary is None else "abab": 1.0}
    model = load(arpa_text(ngrams), tokens, word_boundary=boundary, **options)
    logits = normal(2, 8 - len(tokens), len(tokens))
    expected = {
        sequence: score + model_score(words_of(sequence, tokens, boundary), ngrams, **options)
        for sequence, score in enumerate_paths(logits).items()
    }
    search = {"beam_width": 128, "top_paths": 128, "implementation": implementation}
    assert_lists(so.ctc_beam_search(logits, language_model=model, **search), expected)


def test_a_lexicon_allows_its_words_alone(implementation):
    logits, words = normal(3, 6, 4), {"ab", "bab"}
    expected = {
        sequence: score
        for sequence, score in enumerate_paths(logits).items()
        if words.issuperset(words_of(sequence, TOKENS, " "))
    }
    options = {"beam_width": 100, "top_paths": 100, "implementation": implementation}
    model = so.LanguageModel.from_words(words, TOKENS)
    assert_lists(so.ctc_beam_search(logits, language_model=model, **options), expected)


def test_a_hotword_stays_in_a_narrow_beam(implementation):
    logits = peaked([2, 0, 2, 0, 2, 0, 2]) / 3
    logits[::2, 3] = 2.0
    model = so.LanguageModel.from_words(["aaaa", "aaab", "aaba"], TOKENS, hotwords={"bbbb": 8.0})
    options = {"beam_width": 2, "implementation": implementation}
    assert list(as_dict(so.ctc_beam_search(logits, language_model=model, **options))) == [(3,) * 4]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_the_kernel_agrees_with_the_reference(seed):
    check_random_search(Draw(seed), "cuda", large=True)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 100])
@pytest.mark.parametrize("open_vocabulary", [False, True])
def test_the_kernels_bounds_lose_no_word_piece(width, open_vocabulary):
    """Flat logits leave thousands of extensions to a frame, by classes from all over the range."""
    rng = np.random.default_rng(0)
    texts = ["".join(t) for n in range(1, 5) for t in itertools.product("abcde", repeat=n)]
    tokens = ["", *map(str, rng.permutation([*texts, "_", *("_" + text for text in texts[:400])]))]
    words = sorted({"".join(rng.choice(texts[:200], 2)) for _ in range(150)})
    text = arpa_text(random_ngrams(rng, words, 2, 0.05))
    model = load(text, tokens, word_boundary="_", open_vocabulary=open_vocabulary, word_bonus=-2.0)
    logits = normal(0, 2, 9, len(tokens))
    found, expected = (
        so.ctc_beam_search(
            logits, beam_width=width, top_paths=width, language_model=model, implementation=way
        )
        for way in ("cuda", "xla")
    )
    for row in range(2):
        assert as_dict(expected, row)
        assert as_dict(found, row) == pytest.approx(as_dict(expected, row), rel=1e-5)


def test_published_values(implementation):
    path = pathlib.Path(os.environ.get("JAX_SEQOPS_TEST_DATA", ""), "ctc-vectors.json")
    if not path.exists():
        pytest.skip("JAX_SEQOPS_TEST_DATA does not name a folder with ctc-vectors.json")
    for case in json.loads(path.read_text())["decode_cases"]:
        options = {"beam_width": case["beam_width"], "implementation": implementation}
        logits = np.float32(case["logits"])
        found = so.ctc_beam_search(logits, case["logit_lengths"], top_paths=2, **options)
        rows = range(len(logits))
        assert [list(map(list, as_dict(found, row))) for row in rows] == case["beam_top2"]
        np.testing.assert_allclose(found.scores, case["beam_log_probs"], atol=1e-5)


def test_tokens_start_at_their_peaks(implementation):
    logits = peaked([0, 0, 2, 2, 0, 0, 2, 3, 3, 3, 0, 1]) + normal(0, 12, 4, scale=0.5)
    found = so.ctc_beam_search(logits, implementation=implementation)
    assert found.tokens[0, :5].tolist() == [2, 2, 3, 1, -1]
    assert found.frames[0, :5].tolist() == [2, 6, 7, 11, -1]


def test_ties_go_to_the_unchanged_prefix_and_then_to_the_lower_class(implementation):
    options = {"beam_width": 3, "top_paths": 3, "blank": 1, "implementation": implementation}
    assert so.ctc_beam_search(np.zeros((1, 5), "f"), **options).tokens.tolist() == [[-1], [0], [2]]


def test_log_probabilities_time_major_and_extreme_frames(implementation):
    search = functools.partial(so.ctc_beam_search, top_paths=3, implementation=implementation)
    logits = normal(0, 2, 7, 4)
    logits[0, 3], logits[1, :, 2] = np.finfo(np.float32).min, -np.inf
    found = search(logits)
    assert np.isfinite(found.scores).all() and (found.tokens[1] != 2).all()
    given = jax.nn.log_softmax(logits).swapaxes(0, 1) + 1
    other = search(given, apply_softmax=False, time_major=True)
    assert_close(other.scores, found.scores + 7, 1e-5)
    logits[0, 3] = -np.inf
    assert not as_dict(search(logits), 0)


@pytest.mark.parametrize("max_tokens", [None, 24])
def test_chunks_equal_one_call(primitives, max_tokens):
    options = {"top_paths": 4, "language_model": trigrams(), "implementation": primitives}
    search = jax.jit(
        functools.partial(so.ctc_beam_search, **options, max_tokens=max_tokens, return_state=True)
    )
    logits, lengths, state = normal(0, 3, 24, 4, scale=3), np.int32([24, 9, 0]), None
    for start in range(0, 24, 8):
        chunk = logits[:, start : start + 8], (lengths - start).clip(0, 8)
        found, state = search(*chunk, state=state)
    whole = so.ctc_beam_search(logits, lengths, **options)
    assert_equal(found._replace(scores=0), whole._replace(scores=0))
    np.testing.assert_allclose(found.scores, whole.scores, rtol=1e-6)


def test_greedy_chunks_equal_one_call():
    logits, lengths = peaked(np.array([[1, 1, 1, 0, 1, 2, 2], [3, 3, 2, 2, 2, 1, 1]])), [7, 4]
    state, found = None, [[], []]
    for start, end in ((0, 2), (2, 2), (2, 3), (3, 6), (6, 7)):
        counts = (np.array(lengths) - start).clip(0, end - start)
        (tokens, _), state = so.ctc_greedy_decode(
            logits[:, start:end], counts, state=state, return_state=True
        )
        found = [old + [t for t in new if t >= 0] for old, new in zip(found, tokens, strict=True)]
    assert found == [[1, 1, 2], [3, 2]] and state.tolist() == [2, 2]


def test_faults_stay_in_their_row(implementation):
    options = {"language_model": trigrams(), "max_tokens": 3, "implementation": implementation}
    search = jax.jit(
        functools.partial(so.ctc_beam_search, beam_width=2, return_state=True, **options)
    )
    clean, lengths = np.stack([peaked([2, 0, 0, 3, 0])] * 6), np.int32([4, 4, 4, 6, -1, 5])
    logits = clean.copy()
    logits[0, 4], logits[1, 2, 1], logits[2, 0, 0] = np.nan, np.nan, np.inf
    logits[5] = peaked([2, 3, 2, 3, 2])
    found, state = search(logits, lengths)
    expected, _ = search(clean, np.full(6, 4, np.int32))
    assert_equal([x[0] for x in found], [x[0] for x in expected])
    for result in (found, search(clean, np.zeros(6, np.int32), state=state)[0]):
        assert np.isfinite(result.scores[0]).all() and np.isnan(result.scores[1:]).all()
        assert all((x[1:] == -1).all() for x in (result.tokens, result.lengths, result.frames))


@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 0, 4)])
def test_nothing_to_decode(implementation, shape):
    found = so.ctc_beam_search(np.zeros(shape, "f"), top_paths=2, implementation=implementation)
    assert found.tokens.shape == (shape[0], 2, shape[1]) and not found.lengths.any()
    assert found.scores.tolist() == [[0, -np.inf]] * shape[0]


def test_vmap_over_logits_weights_and_models(primitives):
    def search(logits, model, weight):
        model = dataclasses.replace(model, weight=weight)
        return so.ctc_beam_search(logits, language_model=model, implementation=primitives)

    models = [trigrams(), trigrams(open_vocabulary=False)]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *models)
    logits, weights = normal(0, 2, 3, 9, 4, scale=3), np.float32([0.2, 1.5])
    one = jax.jit(search)
    for axes in ((0, None, None), (None, None, 0), (0, 0, 0)):
        given = zip(
            axes, (logits, stacked, weights), (logits[0], models[0], weights[0]), strict=True
        )
        found = jax.vmap(search, axes)(
            *(same if axis is None else all for axis, all, same in given)
        )
        last = zip(axes, (logits, models, weights), strict=True)
        assert_close([x[1] for x in found], [*one(*(x[int(axis == 0)] for axis, x in last))], 1e-6)
    assert one._cache_size() == 1
    assert np.isnan(one(logits[0], models[0], np.float32(-1)).scores).all()


def test_there_is_no_gradient(implementation):
    def total(logits):
        return so.ctc_beam_search(logits, implementation=implementation).scores.sum()

    assert not jax.grad(total)(normal(0, 2, 3, 4)).any()


def test_float64_and_wider_beams_run_as_plain_jax():
    logits = np.float64(normal(0, 5, 4))
    with jax.enable_x64():
        found = so.ctc_beam_search(logits, beam_width=400, top_paths=400)
        assert as_dict(found) == pytest.approx(enumerate_paths(logits), abs=1e-12)
        assert so.ctc_beam_search(logits, language_model=trigrams()).scores.dtype == np.float64


def test_export_takes_the_model_as_an_argument():
    search = jax.jit(lambda x, model: so.ctc_beam_search(x, language_model=model))
    logits, (batch,) = normal(0, 2, 6, 4), jax.export.symbolic_shape("batch")
    export = jax.export.export(
        search, platforms=["cpu", "cuda"], disabled_checks=so.export_checks()
    )
    stored = export(jax.ShapeDtypeStruct((batch, 6, 4), "f"), trigrams()).serialize()
    assert_equal(
        jax.export.deserialize(stored).call(logits, trigrams()), search(logits, trigrams())
    )


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"beam_width": 0}, ValueError, "beam_width is 0"),
        ({"beam_width": 2**20}, ValueError, "expected at most 16384"),
        ({"beam_width": 129, "implementation": "cuda"}, ValueError, "beam_width above 128"),
        ({"top_paths": 17}, ValueError, "at most the beam_width"),
        ({"max_tokens": 2**40}, ValueError, "number of frames or tokens"),
        ({"language_model": "model.arpa"}, TypeError, "expected a LanguageModel"),
        ({"state": (1, 2)}, TypeError, "expected one from ctc_beam_search"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        so.ctc_beam_search(np.zeros((2, 3, 4), "f"), **options)


def test_a_model_or_a_state_that_does_not_fit():
    logits = np.zeros((2, 3, 5), "f")
    with pytest.raises(ValueError, match="4 tokens; expected one for each of the 5 classes"):
        so.ctc_beam_search(logits, language_model=trigrams())
    with pytest.raises(ValueError, match="weight is -1"):
        so.ctc_beam_search(
            logits[..., :4], language_model=dataclasses.replace(trigrams(), weight=-1)
        )
    _, state = so.ctc_beam_search(logits, return_state=True)
    with pytest.raises(ValueError, match="the same batch and beam_width"):
        so.ctc_beam_search(logits, beam_width=8, state=state)


@pytest.mark.parametrize("made_with, given", [(None, 0), (0, None), (0, 1)])
def test_a_state_needs_the_model_that_made_it(made_with, given):
    def search(model, state=None):
        return so.ctc_beam_search(logits, language_model=model, state=state, return_state=True)

    def model(index):
        return None if index is None else so.LanguageModel.from_words(["ab"[index]], TOKENS)

    logits, jitted = normal(0, 2, 3, 4), jax.jit(search)
    (_, foreign), (_, own) = search(model(made_with)), search(model(given))
    with pytest.raises(ValueError, match="made with another language_model"):
        search(model(given), foreign)
    mixed = jax.tree.map(lambda a, b: jnp.stack([a[0], b[1]]), own, foreign)
    found, state = jitted(model(given), mixed)
    assert_equal([x[0] for x in found], [x[0] for x in jitted(model(given), own)[0]])
    assert np.isfinite(found.scores[0]).all() and np.isnan(found.scores[1]).all()
    assert state["frames_read"].tolist() == [6, -1]
