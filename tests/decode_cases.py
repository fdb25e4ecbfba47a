"""Random language models, and a scorer and a search that share nothing with the package's."""

import collections
import functools
import itertools
import math
import pathlib
import tempfile
import warnings

import jax
import numpy as np
from support import FORMATS

import jax_seqops as so

# name: (tokens, word boundary, words). Class 0 is the blank.
ALPHABETS = {
    "characters": (["", " ", "a", "b"], " ", ["a", "b", "ab", "ba", "aab", "bb"]),
    "pieces": (["-", "\u2581a", "\u2581", "b", "ab"], "\u2581", ["a", "ab", "b", "aab", "abb"]),
    "words": (["<blank>", "a", "ab", "b", "zz"], None, ["a", "ab", "b", "ba"]),
}


def random_ngrams(rng, words, order, keep=0.4):
    """`{words: (log10 probability, back-off)}`. Each has its context, but may lack its suffix."""
    ngrams, level = {}, [(word,) for word in ["<unk>", "<s>", "</s>", *words]]
    for size in range(1, order + 1):
        for gram in level:
            backoff = rng.uniform(-1, 0.3) if size < order and rng.random() < 0.8 else 0.0
            ngrams[gram] = round(-rng.uniform(0.1, 2), 4), round(backoff * (gram[-1] != "</s>"), 4)
        longer = itertools.product(level, ["<unk>", "</s>", *words])
        level = [(*g, word) for g, word in longer if g[-1] != "</s>" and rng.random() < keep]
    return ngrams


def arpa_text(ngrams):
    orders = range(1, max(map(len, ngrams)) + 1)
    lines = ["\\data\\", *(f"ngram {n}={sum(len(g) == n for g in ngrams)}" for n in orders)]
    for order in orders:
        lines += ["", f"\\{order}-grams:"]
        for gram, (value, backoff) in ngrams.items():
            if len(gram) == order:
                last = f"\t{backoff}" * (order < orders[-1])
                lines.append(f"{value}\t{' '.join(gram)}{last}")
    return "\n".join([*lines, "", "\\end\\", ""])


def load(content, tokens, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.arpa")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return so.LanguageModel.from_arpa(path, tokens, **options)


def log10_probability(ngrams, history, word):
    if (*history, word) in ngrams:
        return ngrams[*history, word][0]
    return ngrams.get(history, (0, 0))[1] + log10_probability(ngrams, history[1:], word)


def words_of(classes, tokens, boundary):
    texts = [tokens[c] for c in classes]
    return texts if boundary is None else "".join(texts).replace(boundary, " ").split()


def model_score(words, ngrams, weight=0.5, word_bonus=0.0, open_vocabulary=True, hotwords=None):
    phrases = {tuple(text.split()): bonus for text, bonus in (hotwords or {}).items()}
    allowed = {*itertools.chain(*phrases), *(gram[0] for gram in ngrams)}
    if not open_vocabulary and not allowed.issuperset(words):
        return -math.inf
    known = ["<s>", *(word if (word,) in ngrams else "<unk>" for word in words), "</s>"]
    longest = max(map(len, ngrams)) - 1
    total = sum(
        log10_probability(ngrams, tuple(known[max(i - longest, 0) : i]), known[i])
        for i in range(1, len(known))
    )
    spans = itertools.combinations(range(len(words) + 1), 2)
    bonus = sum(phrases.get(tuple(words[a:b]), 0) for a, b in spans)
    return weight * math.log(10) * total + word_bonus * len(words) + bonus


def enumerate_paths(logits, blank=0):
    """The log-probability of every sequence, from all V ** T paths."""
    logits = np.float64(logits)
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    totals = collections.defaultdict(float)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        merged = tuple(c for c, _ in itertools.groupby(path) if c != blank)
        totals[merged] += math.prod(probabilities[t, c] for t, c in enumerate(path))
    return {sequence: math.log(total) for sequence, total in totals.items()}


def as_dict(found, row=...):
    tokens, lengths, scores, _ = (np.asarray(x)[row] for x in found)
    listed = zip(tokens.tolist(), lengths, scores, strict=True)
    return {tuple(t[:length]): float(score) for t, length, score in listed if score > -np.inf}


def random_model(draw, classes):
    """Its tokens are single letters, word pieces or words."""
    kind, rng = draw.one("tokens", *ALPHABETS), draw.rng
    texts = ["".join(t) for n in range(1, 7) for t in itertools.product("abcd", repeat=n)]
    tokens, boundary = texts[:classes], ALPHABETS[kind][1]
    if kind != "words":
        tokens = [
            boundary,
            *(boundary * (kind == "pieces" and i % 3 == 1) + t for i, t in enumerate(tokens[:-1])),
        ]
    words = list(dict.fromkeys(["a", *map(str, rng.choice(texts[:80], 12))]))
    ngrams = random_ngrams(rng, words, draw.one("order", 1, 2, 4), 0.2)
    options = {
        "weight": draw.one("weight", 0.0, 0.5, 2.0),
        "word_bonus": draw.one("word bonus", -1.0, 0.0, 1.5),
        "open_vocabulary": draw.one("open", False, True),
        "hotwords": draw.one("hotwords", None, {"a": -0.5, "a a": 3.0, "b a b": 2.0}),
    }
    with warnings.catch_warnings(action="ignore"):  # few classes spell few of the words
        return load(arpa_text(ngrams), tokens, word_boundary=boundary, **options)


def check_random_search(draw, implementation, large):
    classes = draw.around("classes", 6, 32, *[256, 1024, 2100] * large)
    width = draw.one("width", 1, 2, 7, 16, 16, *[33, 128] * large)
    batch, steps = draw.around("batch", 2, 4), draw.around("steps", 2, 12, 40)
    dtype = FORMATS[draw.one("format", "float32", "bfloat16", "float16")][0]
    logits = draw.rng.normal(0, draw.one("spread", 1, 3), (batch, steps, classes))
    peaks = draw.rng.integers(0, min(classes, 12), (batch, steps, 1))
    logits += draw.one("peak", 0, 8) * (np.arange(classes) == peaks)
    logits, lengths = logits.astype(dtype), draw.lengths(batch, steps)
    logits[np.arange(steps) >= lengths[:, None]] = np.nan
    search = functools.partial(
        so.ctc_beam_search,
        beam_width=width,
        top_paths=width,
        blank=draw.one("blank", classes - 1, 4),
        language_model=random_model(draw, classes)
        if draw.one("model", False, True, True)
        else None,
    )
    found = jax.device_get(search(logits, lengths, implementation=implementation))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(search(logits, lengths, implementation="xla"))
    # Rounding may swap hypotheses whose scores are equal, as many are with 16-bit logits. Where it
    # does so at the end of the beam, a few others later lack some of their alignments.
    close = np.isclose(found.scores, expected.scores, rtol=1e-5, atol=1e-4)
    assert close.all() if dtype == np.float32 else close.mean() > 0.9
    gaps = abs(
        np.nan_to_num(expected.scores[:, :, None] - 0.0, neginf=-1e9)
        - np.nan_to_num(expected.scores[:, None], neginf=-1e9)
    )
    is_apart = close & ((gaps < 1e-3).sum(2) == 1)
    if dtype == np.float32:
        for ours, theirs in zip(found[::3], expected[::3], strict=True):
            np.testing.assert_array_equal(ours[is_apart], theirs[is_apart])
