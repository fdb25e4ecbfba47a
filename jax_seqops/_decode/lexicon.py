"""Builds the trie of spellings. A node is the start of a word, however its tokens divide it."""

import array
import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_seqops._decode.tables import HAS_TEXT, ROOT, STARTS_WORD, UNKNOWN, records


class Entry(NamedTuple):
    """What the trie knows of a word."""

    word: int
    hotword: int
    log_probability: float
    bonus: float


class Speller:
    """Knows which tokens can spell which part of a word."""

    def __init__(self, tokens: Sequence[str], boundary: str | None) -> None:
        self.kinds = np.zeros(len(tokens), np.int32)
        self.tokens_are_words = boundary is None
        self._anywhere: dict[str, list[int]] = collections.defaultdict(list)
        self._at_start: dict[str, list[int]] = collections.defaultdict(list)
        for token, given in enumerate(tokens):
            text = given.removeprefix(boundary or "")
            if boundary and boundary in text:
                raise ValueError(
                    f"tokens holds {given!r}; expected the word boundary {boundary!r} only at the "
                    "start of a token"
                )
            self.kinds[token] = STARTS_WORD * (text != given) + HAS_TEXT * bool(text)
            self._at_start[text].append(token)
            if text == given:
                self._anywhere[text].append(token)
        if boundary and not (self.kinds & STARTS_WORD).any():
            raise ValueError(
                f"no token starts with the word boundary {boundary!r}; expected a word_boundary "
                "such as '|' or '\u2581', or None if every token is a word"
            )
        self._longest = max(map(len, self._at_start))
        self._letters = set() if self.tokens_are_words else set(self._anywhere)

    def last_tokens(self, text: str) -> Iterator[tuple[int, list[int]]]:
        """Where a token that ends `text` can start, and all such tokens."""
        if text in self._at_start:
            yield 0, self._at_start[text]
        if not self.tokens_are_words:
            for start in range(max(len(text) - self._longest, 1), len(text)):
                if tokens := self._anywhere.get(text[start:]):
                    yield start, tokens

    def joints(self, word: str) -> set[int]:
        """Where a token can end in a spelling of `word`. It is empty if there is none."""
        if self._letters.issuperset(word):
            return set(range(1, len(word) + 1))
        before: dict[int, list[int]] = {0: []}
        for end in range(1, len(word) + 1):
            if starts := [start for start, _ in self.last_tokens(word[:end]) if start in before]:
                before[end] = starts
        joints = {len(word)} & before.keys()
        for end in reversed(before):
            if end in joints:
                joints.update(before[end])
        return joints - {0}


def trie(
    entries: Mapping[str, Entry], speller: Speller, unknown: Entry
) -> tuple[np.ndarray, np.ndarray, set[str]]:
    """The nodes, the arcs, and the words that the tokens cannot spell.

    `unknown` stands for any other word. A node looks ahead to the best 1-gram that it can lead to,
    and to as much of a hotword's bonus as it has of its letters.
    """
    indices, unspelled = {"": ROOT}, set()
    nodes = [list(unknown), list(unknown)]
    for word, entry in entries.items():
        if not (joints := speller.joints(word)):
            unspelled.add(word)
        for end in sorted(joints):
            index = indices.setdefault(word[:end], len(nodes))
            if index == len(nodes):
                nodes.append(list(nodes[UNKNOWN]))
            node = nodes[index]
            node[2] = max(node[2], entry.log_probability)
            node[3] = max(node[3], entry.bonus * end / len(word))
            if end == len(word):
                node[:2] = entry[:2]
    arcs = array.array("i")
    for text, index in indices.items():
        for start, tokens in speller.last_tokens(text) if text else ():
            if (source := indices.get(text[:start])) is not None:
                for token in tokens:
                    arcs.extend((~source, token, index, 0))
    columns = list(zip(*nodes, strict=True))
    spellings = np.array(arcs, np.int32).reshape(-1, 4)
    parts = records(columns[:2], columns[2:]), _followers(len(nodes), spellings)
    return np.concatenate(parts, 1), spellings, unspelled


def _followers(nodes: int, arcs: np.ndarray) -> np.ndarray:
    bits, (sources, tokens) = np.zeros((nodes, 4), np.int32), arcs[:, :2].T
    np.bitwise_or.at(bits, (~sources, tokens // 32 % 4), 1 << tokens % 32)
    return bits


def classes(speller: Speller, arcs: np.ndarray) -> np.ndarray:
    """Each class's kind, and the node to which it leads from the root."""
    first_nodes = np.where(speller.kinds & HAS_TEXT, UNKNOWN, ROOT)
    _, tokens, targets, _ = arcs[arcs[:, 0] == ~ROOT].T
    first_nodes[tokens] = targets
    return records([speller.kinds, first_nodes], [])
