"""Finds phrases among a sentence's words, with an Aho-Corasick automaton.

A phrase that has begun is paid its share of the bonus in advance, which keeps it in the beam. If it
breaks off, backing off takes that share away again.
"""

from collections.abc import Mapping

import numpy as np

from jax_seqops._decode.ngrams import Automaton
from jax_seqops._decode.tables import NO_HOTWORD, records

type Phrase = tuple[str, ...]


def hotword_automaton(
    bonuses: Mapping[Phrase, float], labels: Mapping[str, int], first_state: int
) -> Automaton:
    advances: dict[Phrase, float] = {(): 0.0}
    for phrase, bonus in bonuses.items():
        for count in range(1, len(phrase) + 1):
            share = bonus * count / len(phrase) if count < len(phrase) else 0.0
            advances[phrase[:count]] = max(advances.get(phrase[:count], 0.0), share)
    # A state must back off to one with a lower number.
    begun = sorted(advances, key=len)[1:]
    states = {phrase: first_state + i for i, phrase in enumerate(begun)} | {(): NO_HOTWORD}
    arcs, backoffs, most_gain = [np.zeros((0, 4), np.int32)], [np.zeros((0, 2), np.int32)], 0.0
    for phrase in begun:
        suffixes = [phrase[start:] for start in range(len(phrase) + 1)]
        shorter = next(suffix for suffix in suffixes[1:] if suffix in states)
        gain = advances[phrase] + sum(bonuses.get(suffix, 0.0) for suffix in suffixes)
        ends = states[phrase[:-1]], labels[phrase[-1]], states[phrase]
        arcs.append(records(ends, [[gain - advances[phrase[:-1]]]]))
        backoffs.append(records([states[shorter]], [[advances[shorter] - advances[phrase]]]))
        most_gain = max(most_gain, gain)
    return Automaton(np.concatenate(arcs), np.concatenate(backoffs), most_gain)
