"""The public language model: its argument checks, and the joining of its parts."""

import dataclasses
import math
import numbers
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_seqops._core import checks
from jax_seqops._decode import arpa, lexicon, tables
from jax_seqops._decode.hotwords import Phrase, hotword_automaton
from jax_seqops._decode.ngrams import Automaton, ngram_automaton

_START, _END, _UNKNOWN = "<s>", "</s>", "<unk>"
_SPECIAL = _START, _END, _UNKNOWN, "<UNK>"
_UNLISTED_UNKNOWN = -100 * math.log(10)  # as in KenLM


def check_number(name: str, value: Any, least: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if not (math.isfinite(value) and float(value) >= least):
        bound = f", at least {least}" if math.isfinite(least) else ""
        raise ValueError(f"{name} is {value}; expected a finite number{bound}")
    return float(value)


def _texts(name: str, values: Any) -> list[str]:
    texts = list(values) if isinstance(values, Iterable) and not isinstance(values, Mapping) else []
    if not texts or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{name} is {values!r:.60}; expected a sequence of strings")
    return texts


def _speller(tokens: Sequence[str], boundary: str | None) -> lexicon.Speller:
    if not isinstance(boundary, str | None) or boundary == "":
        raise TypeError(f"word_boundary is {boundary!r}; expected some text, or None")
    if isinstance(tokens, set | frozenset):
        raise TypeError("tokens is a set; expected a sequence, in the order of the classes")
    return lexicon.Speller(_texts("tokens", tokens), boundary)


def _phrases(hotwords: Mapping[str, float] | None, speller: lexicon.Speller) -> dict[Phrase, float]:
    if not isinstance(hotwords, Mapping | None):
        raise TypeError(f"hotwords is {hotwords!r:.60}; expected a mapping from text to a bonus")
    bonuses = {}
    for text, bonus in (hotwords or {}).items():
        phrase = tuple(text.split()) if isinstance(text, str) else ()
        if not phrase or not all(map(speller.joints, phrase)):
            raise ValueError(f"hotwords holds {text!r}; expected words that the tokens can spell")
        bonuses[phrase] = check_number(f"the bonus of {text!r}", bonus)
    return bonuses


def _unigrams(log_probabilities: Sequence[float], first_word: int = 0) -> arpa.Section:
    values = np.array(log_probabilities, np.float32)
    words = np.arange(first_word, first_word + len(values), dtype=np.int32)
    return arpa.Section(words[:, None], values, np.zeros_like(values), np.zeros_like(words))


def _read(path: str | os.PathLike[str]) -> tuple[list[str], Automaton]:
    try:
        vocabulary, sections = arpa.read(path)
        for word in (_START, _END):
            if word not in vocabulary:
                line = sections[0].lines.max(initial=1)
                raise arpa.ArpaError(line, f"the 1-grams end here without {word}")
        if _UNKNOWN not in vocabulary and "<UNK>" in vocabulary:
            vocabulary[vocabulary.index("<UNK>")] = _UNKNOWN
        if _UNKNOWN not in vocabulary:
            parts = vars(sections[0]), vars(_unigrams([_UNLISTED_UNKNOWN], len(vocabulary)))
            sections[0] = arpa.Section(*(np.concatenate([p[k] for p in parts]) for k in parts[0]))
            vocabulary.append(_UNKNOWN)
        return vocabulary, ngram_automaton(sections)
    except arpa.ArpaError as error:
        raise ValueError(f"{os.fspath(path)}, {error}") from None


def _report(unspelled: set[str], count: int, share: float) -> None:
    """Warns if more than `share` of the `count` words cannot be spelled."""
    message = (
        f"the tokens cannot spell {len(unspelled)} of the {count} words, such as "
        f"{sorted(unspelled)[:3]}; expected the same alphabet and letter case in both"
    )
    if len(unspelled) == count:
        raise ValueError(message)
    if len(unspelled) > share * count:
        warnings.warn(message, stacklevel=4)


def _tables(
    vocabulary: list[str],
    ngrams: Automaton,
    speller: lexicon.Speller,
    phrases: dict[Phrase, float],
    is_open: bool,
    unspelled_share: float,
) -> tuple[tables.Tables, int]:
    unigrams = ngrams.arcs[: len(vocabulary), 3].view(np.float32).tolist()
    entries = {word: lexicon.Entry(i, 0, unigrams[i], 0.0) for i, word in enumerate(vocabulary)}
    start, end, unknown = (entries[word] for word in (_START, _END, _UNKNOWN))
    entries = {word: entry for word, entry in entries.items() if word not in _SPECIAL}
    count, labels = len(entries), dict[str, int]()
    for phrase, bonus in phrases.items():
        for word in phrase:
            entry, label = entries.get(word, unknown), labels.setdefault(word, len(labels) + 1)
            entries[word] = entry._replace(
                hotword=label, bonus=max(entry.bonus, bonus / len(phrase))
            )
    hotwords = hotword_automaton(phrases, labels, len(ngrams.backoffs))
    other = unknown if is_open else lexicon.Entry(-1, 0, float(np.finfo(np.float32).min), 0.0)
    nodes, spellings, unspelled = lexicon.trie(entries, speller, other)
    _report(unspelled, count, unspelled_share)

    start_state = ngrams.arcs[start.word, 2]
    ngrams.arcs = np.concatenate([ngrams.arcs, hotwords.arcs, spellings])
    arcs, buckets = tables.hash_table(ngrams.arcs)
    most_bonus = max(hotwords.most_gain, *(entry.bonus for entry in entries.values()))
    # A word of several tokens is scored when it ends, and the next one's look-ahead is at most 0.
    most_gain = ngrams.most_gain if speller.tokens_are_words else 0.0
    header = tables.records([buckets, start_state, end.word], [most_gain, most_bonus])
    backoffs = np.concatenate([ngrams.backoffs, hotwords.backoffs])
    classes = lexicon.classes(speller, spellings)
    found = tables.Tables(header, arcs, backoffs, nodes, classes)
    with jax.ensure_compile_time_eval():
        return jax.device_put(found), tables.checksum(found)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LanguageModel:
    """A lexicon or an n-gram model for `ctc_beam_search`, made by `from_arpa` or `from_words`.

    It is a pytree, so pass it into `jit` as an argument. `dataclasses.replace` gives it another
    `weight` or `word_bonus`, which may be traced, and compiles nothing again.

    Attributes:
      weight: of the model's natural log-probability in a score. It is at least 0.
      word_bonus: is added to a score for each word.

    Example:
      >>> model = so.LanguageModel.from_words(["a", "ab"], ["", " ", "a", "b"])
    """

    tables: tables.Tables
    checksum: Any
    weight: Any
    word_bonus: Any
    tokens_are_words: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_arpa(
        cls,
        path: str | os.PathLike[str],
        tokens: Sequence[str],
        *,
        word_boundary: str | None = " ",
        weight: float = 0.5,
        word_bonus: float = 0.0,
        open_vocabulary: bool = True,
        hotwords: Mapping[str, float] | None = None,
    ) -> "LanguageModel":
        """Reads an ARPA file, which may be gzipped.

        Args:
          tokens: each class's text. That of the blank is not used.
          word_boundary: a token of its own, or a mark that starts a word piece. `None` if every
            token is a word.
          open_vocabulary: whether a word that the model lacks scores as `<unk>`, or is impossible.
          hotwords: words or phrases, each with a bonus that a score gets whenever it occurs.
        """
        speller = _speller(tokens, word_boundary)
        scales = check_number("weight", weight, 0), check_number("word_bonus", word_bonus)
        options = _phrases(hotwords, speller), checks.flag("open_vocabulary", open_vocabulary)
        found = _tables(*_read(path), speller, *options, unspelled_share=0.5)
        return cls(*found, *scales, speller.tokens_are_words)

    @classmethod
    def from_words(
        cls,
        words: Iterable[str],
        tokens: Sequence[str],
        *,
        word_boundary: str | None = " ",
        word_bonus: float = 0.0,
        hotwords: Mapping[str, float] | None = None,
    ) -> "LanguageModel":
        """A lexicon: any sequence of `words` costs nothing, and no other is possible."""
        if isinstance(words, str):
            raise TypeError(f"words is {words!r:.60}; expected a sequence of strings")
        speller, word_bonus = (
            _speller(tokens, word_boundary),
            check_number("word_bonus", word_bonus),
        )
        vocabulary = list(dict.fromkeys([_START, _END, _UNKNOWN, *_texts("words", words)]))
        ngrams = ngram_automaton([_unigrams([0.0] * len(vocabulary))])
        found = _tables(vocabulary, ngrams, speller, _phrases(hotwords, speller), False, 0.0)
        return cls(*found, 1.0, word_bonus, speller.tokens_are_words)
