"""ARPA files as they come, and the models that are made of them."""

import codecs
import gzip
import math
import re

import jax
import numpy as np
import pytest
from decode_cases import arpa_text, load, model_score, random_ngrams
from support import assert_equal

import jax_seqops as so

TOKENS, WORDS = ["", " ", "a", "b", "\xe9", "\xa0"], ["a", "b", "ab", "b\xe9", "a\xa0b"]
NGRAMS = random_ngrams(np.random.default_rng(0), WORDS, 3)
TEXT = arpa_text(NGRAMS)


@jax.jit
def _scores(logits, model):
    options = {"beam_width": 1, "apply_softmax": False, "language_model": model}
    return so.ctc_beam_search(logits, **options).scores[:, 0]


def scores(model, sentences):
    """The model's own, from logits that allow one path."""
    paths = np.zeros((len(sentences), 80), int)
    for path, words in zip(paths, sentences, strict=True):
        text = " ".join(words)
        path[: 2 * len(text) : 2] = list(map(TOKENS.index, text))
    return _scores(np.where(np.eye(len(TOKENS))[paths], 0, -np.inf).astype("f"), model)


def random_sentences(rng):
    return [list(map(str, rng.choice([*WORDS, "bbb"], count % 9))) for count in range(60)]


FORMS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "spaces": lambda text: text.replace("\t", "  ").replace("\n", " \n"),
    "comments": lambda text: b"# made from caf\xe9.txt\nngram 1=9\n\n" + text.encode(),
    "no zero back-offs": lambda text: re.sub(r"\t-?0\.0\n", "\n", text),
    "no blank lines": lambda text: text.replace("\n\n", "\n").strip(),
    "padded counts": lambda text: re.sub(r"ngram (\d)=", r"ngram  \1=    ", text),
    "upper-case unknown": lambda text: text.replace("<unk>", "<UNK>"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_model(form):
    assert_equal(load(FORMS[form](TEXT), TOKENS), load(TEXT, TOKENS))


def test_a_missing_unknown_word_is_as_in_kenlm():
    ngrams = {gram: values for gram, values in NGRAMS.items() if "<unk>" not in gram}
    sentences = random_sentences(np.random.default_rng(0))
    expected = [model_score(words, ngrams | {("<unk>",): (-100, 0)}) for words in sentences]
    np.testing.assert_allclose(scores(load(arpa_text(ngrams), TOKENS), sentences), expected, 1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_random_models_in_any_order_score_by_their_back_offs(seed):
    rng = np.random.default_rng(seed)
    ngrams = list(random_ngrams(rng, WORDS, 1 + seed % 5).items())
    ngrams, sentences = dict(ngrams[i] for i in rng.permutation(len(ngrams))), random_sentences(rng)
    phrases = [" ".join(rng.choice(WORDS[:3], count)) for count in (1, 2, 2, 3, 3, 4)]
    options = {"word_bonus": 0.2, "hotwords": {text: rng.uniform(-1, 3) for text in phrases}}
    expected = [model_score(words, ngrams, **options) for words in sentences]
    found = scores(load(arpa_text(ngrams), TOKENS, **options), sentences)
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5)


def test_scores_are_kenlms(tmp_path):
    kenlm, rng = pytest.importorskip("kenlm"), np.random.default_rng(0)
    (path := tmp_path / "model.arpa").write_text(arpa_text(random_ngrams(rng, WORDS, 4, 0.9)))
    theirs, sentences = kenlm.Model(str(path)), random_sentences(rng)
    expected = [math.log(10) * theirs.score(" ".join(words)) for words in sentences]
    found = scores(so.LanguageModel.from_arpa(path, TOKENS, weight=1.0), sentences)
    np.testing.assert_allclose(found, expected, 1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_line_is_named(seed):
    rng, lines = np.random.default_rng(seed), TEXT.encode().split(b"\n")
    entries = [i for i, line in enumerate(lines) if line.startswith(b"-")]
    faults = [
        lambda fields: [b"x" + fields[0], *fields[1:]],
        lambda fields: [b"nan", *fields[1:]],
        lambda fields: [b"0.5", *fields[1:]],
        lambda fields: fields[:1],
        lambda fields: [*fields, b"-1", b"-1"],
        lambda fields: [*fields[:2], b"inf"],
        lambda fields: [fields[0], b"\xff" + fields[1], *fields[2:]],
    ]
    for fault in faults * 5:
        at = rng.choice(entries)
        damaged = [*lines[:at], b"\t".join(fault(lines[at].split(b"\t"))), *lines[at + 1 :]]
        with pytest.raises(ValueError, match=f"model.arpa, line {at + 1}: "):
            load(b"\n".join(damaged), TOKENS)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_cut_anywhere_is_refused(pack):
    whole = pack(TEXT.strip().encode())
    for size in [0, *np.random.default_rng(0).integers(len(whole), size=150), len(whole) - 1]:
        with pytest.raises(ValueError, match=r"model.arpa, line \d+: "):
            load(whole[:size], TOKENS)


SMALL = {("<s>",): (-99, 0), ("</s>",): (-1, 0), ("a",): (-1, 0), ("a", "a"): (-1, 0)}


@pytest.mark.parametrize(
    "content, message",
    [
        (b"mmap lm format version 5\n\0", "KenLM's binary format"),
        (TEXT.encode("utf-16"), "expected an ARPA file in UTF-8"),
        ("\\data\\\nngram 1=999999999999\n", "line 2: .* expected at most 268435456"),
        (arpa_text(SMALL).replace("1=3", "1=2"), r"line 8: found '-1 a 0'; expected \\2-grams:"),
        (arpa_text(SMALL).replace("1=3", "1=4"), "line 10: .* expected 1-gram 4 of 4"),
        (arpa_text(SMALL | {("a", "b"): (-1, 0)}), "line 12: 'b' is no 1-gram"),
        (arpa_text(SMALL | {("<s>", "a", "a"): (-1, 0)}), "line 15: its first 2 words are no"),
        (arpa_text(SMALL | {("b",): (-1, 0)}).replace("\tb", "\ta"), "line 9: this n-gram came"),
        (arpa_text(SMALL).replace("</s>", "b"), "line 8: the 1-grams end here without </s>"),
        (TEXT + TEXT, "expected nothing after"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_bad_files(content, message):
    with pytest.raises(ValueError, match=message):
        load(content, TOKENS)


def test_words_that_the_tokens_cannot_spell():
    with pytest.raises(ValueError, match=r"cannot spell 5 of the 5 words.*letter case"):
        load(TEXT, [token.upper() for token in TOKENS])
    with pytest.warns(UserWarning, match="cannot spell 4 of the 5 words"):
        load(TEXT, TOKENS[:3])
    with pytest.warns(UserWarning, match=r"cannot spell 1 of the 3 words, such as \['c'\]"):
        so.LanguageModel.from_words(["a", "b", "c"], TOKENS)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"tokens": {"a": 1, " ": 0}}, TypeError, "tokens is .* a sequence of strings"),
        ({"tokens": set(TOKENS)}, TypeError, "tokens is a set"),
        ({"word_boundary": "|"}, ValueError, "no token starts with the word boundary"),
        ({"tokens": ["", " ", "a "]}, ValueError, "only at the start of a token"),
        ({"weight": -1.0}, ValueError, "weight is -1.0"),
        ({"word_bonus": math.nan}, ValueError, "word_bonus is nan"),
        ({"hotwords": ["a"]}, TypeError, "a mapping from text to a bonus"),
        ({"hotwords": {"A": 1.0}}, ValueError, "words that the tokens can spell"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        load(TEXT, **{"tokens": TOKENS} | options)
