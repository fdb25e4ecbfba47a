"""Turns n-grams into an automaton with back-off arcs.

Each n-gram below the highest order is a state, numbered after the two that cannot back off. The
state after some words is the longest n-gram that they end with.
"""

import dataclasses

import numpy as np

from jax_seqops._decode.arpa import ArpaError, Section
from jax_seqops._decode.tables import EMPTY_CONTEXT, NO_HOTWORD, records

_FIRST_STATE = NO_HOTWORD + 1


@dataclasses.dataclass
class Automaton:
    arcs: np.ndarray
    backoffs: np.ndarray
    most_gain: float
    """No word's values add up to more, whatever the state."""


def _keys(states: np.ndarray, words: np.ndarray) -> np.ndarray:
    return states.astype(np.int64) << 32 | words


def _next_states(known: np.ndarray, states: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Along the arcs whose sorted keys are `known`, and -1 where there is none."""
    keys = _keys(states, words)
    # Searches in sorted order find their way in the cache.
    order = np.argsort(keys)
    keys = keys[order]
    places = np.searchsorted(known, keys).clip(max=len(known) - 1)
    found = np.empty_like(states)
    found[order] = np.where(known[places] == keys, places + _FIRST_STATE, -1)
    return found


def _longest_suffixes(
    known: np.ndarray, shorter: np.ndarray, contexts: np.ndarray, words: np.ndarray
) -> np.ndarray:
    """The states that these n-grams back off to. `shorter` has those of their contexts."""
    found, missing = np.empty_like(contexts), np.arange(len(contexts))
    while len(missing):
        contexts = shorter[contexts]
        found[missing] = states = _next_states(known, contexts, words[missing])
        missing, contexts = missing[states < 0], contexts[states < 0]
    return found


def ngram_automaton(sections: list[Section]) -> Automaton:
    """Empties `sections`, to free their memory. Arc `i` is the 1-gram of word `i`."""
    known, arcs, most_gain = np.zeros(0, np.int64), [], 0.0
    backoffs = records([[EMPTY_CONTEXT, NO_HOTWORD]], [0])
    while sections:
        section = sections.pop(0)
        *context, words = section.words.T
        sources = np.full_like(words, EMPTY_CONTEXT)
        for column in context:
            sources = _next_states(known, sources, column)
        if (sources < 0).any():
            message = f"its first {len(context)} words are no {len(context)}-gram"
            raise ArpaError(section.lines[sources.argmin()], message)
        keys = _keys(sources, words)
        order = np.argsort(keys, kind="stable")
        keys, sources, words = keys[order], sources[order], words[order]
        if (twice := keys[1:] == keys[:-1]).any():
            raise ArpaError(section.lines[order[1:][twice].min()], "this n-gram came before")

        targets = sources
        if context:
            targets = _longest_suffixes(known, backoffs[:, 0], sources, words)
        if sections:
            backoffs = np.concatenate([backoffs, records([targets], [section.backoffs[order]])])
            targets = np.arange(len(backoffs) - len(keys), len(backoffs), dtype=np.int32)
            known = np.concatenate([known, keys])
            most_gain += float(section.backoffs.max(initial=0))
        arcs.append(records([sources, words, targets], [section.log_probabilities[order]]))
    return Automaton(np.concatenate(arcs), backoffs, most_gain)
