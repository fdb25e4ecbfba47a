"""The arrays of a language model. `cpp/decode/kernels/arguments.h` has them as structs.

A model is three automata: the n-grams and the hotwords, whose arcs are words, and the trie of
spellings, whose arcs are classes. All arcs lie in one hash table, where a node `n` is source `~n`.
"""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

EMPTY_CONTEXT, NO_HOTWORD = 0, 1  # the states that cannot back off
ROOT, UNKNOWN = 0, 1  # nodes
STARTS_WORD, HAS_TEXT = 1, 2  # the bits of a class's kind
GOLDEN_RATIO = np.uint32(0x9E3779B1)


class Tables(NamedTuple):
    """All int32. Floats are stored as their bits."""

    header: Any
    """The buckets of `arcs`, the first state, the word `</s>`, and two bounds for one token's gain:
    its log-probability and its hotword bonus."""
    arcs: Any
    """`[slots, 4]`: source, label, target and value. An empty slot has a negative label."""
    backoffs: Any
    """`[states, 2]`: the state to back off to, and the value of that."""
    nodes: Any
    """`[nodes, 8]`: the word and the hotword that end there, their look-ahead, and 128 bits: each
    class with an arc from there sets one, by its remainder."""
    classes: Any
    """`[V, 2]`: a class's kind, and the node to which it leads from the root."""


def checksum(tables: Tables) -> int:
    """Tells models apart. It fits an int32, and is never 0, which stands for no model."""
    total = 0
    for table in tables:
        total = zlib.crc32(np.ascontiguousarray(table).data, total)
    return total % (2**31 - 1) + 1


def records(integers: Sequence[Any], floats: Sequence[Any]) -> np.ndarray:
    """Joins columns into rows of int32."""
    columns = [np.asarray(column, np.int32) for column in integers]
    columns += [np.asarray(column, np.float32).view(np.int32) for column in floats]
    return np.stack(np.broadcast_arrays(*columns), -1)


def mix(x: Any) -> Any:
    """The finaliser of MurmurHash3, for NumPy's or JAX's uint32."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def home_slot(source: Any, label: Any, buckets: Any) -> Any:
    hashed = mix(source.astype(np.uint32) * GOLDEN_RATIO + label.astype(np.uint32))
    return (hashed % buckets.astype(np.uint32)).astype(np.int32)


def hash_table(arcs: np.ndarray) -> tuple[np.ndarray, int]:
    """The slots and the number of buckets. Linear probing does not wrap, but runs on past those."""
    buckets = 2 * len(arcs) + 1
    homes = home_slot(arcs[:, 0], arcs[:, 1], np.uint32(buckets))
    order, ranks = np.argsort(homes, kind="stable"), np.arange(len(arcs), dtype=np.int32)
    # In the order of their homes, each arc lies at its own or just after the one before.
    slots = np.empty_like(ranks)
    slots[order] = np.maximum.accumulate(homes[order] - ranks) + ranks
    table = np.full((max(buckets, int(slots.max()) + 1) + 1, 4), -1, np.int32)
    table[slots] = arcs
    return table, buckets
