"""Walks a language model's tables in plain JAX, for any number of sentences at once."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import layout
from jax_seqops._decode import tables
from jax_seqops._decode.tables import HAS_TEXT, NO_HOTWORD, ROOT, STARTS_WORD, UNKNOWN


class Sentence(NamedTuple):
    """The finished words' states and score, and the spelling of the unfinished one."""

    context: jax.Array
    hotwords: jax.Array
    node: jax.Array
    score: jax.Array


def select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def _columns(table: jax.Array, rows: jax.Array) -> tuple[jax.Array, ...]:
    return jnp.unstack(table.at[rows].get(mode="clip"), axis=-1)


class NoScorer:
    """Stands in where there is no model."""

    def outlook(self, sentence: Sentence) -> jax.Array:
        return sentence.score

    def append(self, sentence: Sentence, tokens: jax.Array) -> Sentence:
        return Sentence(*jnp.broadcast_arrays(*sentence, tokens)[:-1])

    def final_score(self, sentence: Sentence) -> jax.Array:
        return sentence.score


@dataclasses.dataclass
class Scorer(NoScorer):
    tables: tables.Tables
    weight: jax.Array
    word_bonus: jax.Array
    tokens_are_words: bool

    def _float(self, bits: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(bits, jnp.float32).astype(self.weight.dtype)

    def _find(self, source: jax.Array, label: jax.Array) -> tuple[jax.Array, ...]:
        """Whether there is such an arc, and its target and value."""
        arcs = self.tables.arcs

        def holds_another(slot: jax.Array) -> jax.Array:
            its_source, its_label, *_ = _columns(arcs, slot)
            differs = (its_source != source) | (its_label != label)
            return (its_label >= 0) & differs & (slot < len(arcs))

        slot = lax.while_loop(
            lambda slot: holds_another(slot).any(),
            lambda slot: jnp.where(holds_another(slot), slot + 1, slot),
            layout.vary_like(tables.home_slot(source, label, self.tables.header[0]), arcs),
        )
        _, its_label, target, value = _columns(arcs, slot)
        return its_label >= 0, target, self._float(value)

    def _follow(self, state: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Backs off until there is an arc, and takes it. Returns its target and the values' sum."""

        def step(carry: Any) -> Any:
            state, total, goes_on = carry
            found, target, value = self._find(state, label)
            shorter, backoff = _columns(self.tables.backoffs, state)
            backed_off = jnp.minimum(shorter, state - 1), total + self._float(backoff), True
            missed = select(state > NO_HOTWORD, backed_off, (state, total, False))
            return select(goes_on, select(found, (target, total + value, False), missed), carry)

        first = state, jnp.zeros(state.shape, self.weight.dtype), jnp.ones(state.shape, bool)
        carry = tuple(layout.vary_like(x, label, self.tables.arcs) for x in first)
        state, total, _ = lax.while_loop(lambda carry: carry[2].any(), step, carry)
        return state, total

    def _finish_word(self, sentence: Sentence) -> Sentence:
        word, hotword, *_ = _columns(self.tables.nodes, sentence.node)
        context, log_probability = self._follow(sentence.context, word)
        hotwords, bonus = self._follow(sentence.hotwords, hotword)
        score = sentence.score + (self.weight * log_probability + bonus + self.word_bonus)
        root = jnp.full_like(sentence.node, ROOT)
        finished = Sentence(context, hotwords, root, jnp.where(word < 0, -jnp.inf, score))
        return select(sentence.node == ROOT, sentence, finished)

    def outlook(self, sentence: Sentence) -> jax.Array:
        """The score by which the beam is ranked. It has an estimate for the unfinished word."""
        word, _, log_probability, bonus, *_ = _columns(self.tables.nodes, sentence.node)
        ahead = self.weight * self._float(log_probability) + self._float(bonus) + self.word_bonus
        ahead = jnp.where((sentence.node == UNKNOWN) & (word < 0), -jnp.inf, ahead)
        return sentence.score + jnp.where(sentence.node == ROOT, 0, ahead)

    def append(self, sentence: Sentence, tokens: jax.Array) -> Sentence:
        kinds = self.tables.classes[tokens, 0]
        sentence = select(kinds & STARTS_WORD > 0, self._finish_word(sentence), sentence)
        found, target, _ = self._find(~sentence.node, tokens)
        node = jnp.where(kinds & HAS_TEXT > 0, jnp.where(found, target, UNKNOWN), sentence.node)
        sentence = sentence._replace(node=node)
        return self._finish_word(sentence) if self.tokens_are_words else sentence

    def final_score(self, sentence: Sentence) -> jax.Array:
        context, hotwords, node, score = self._finish_word(sentence)
        _, end = self._follow(context, jnp.full_like(node, self.tables.header[2]))
        return score + (self.weight * end + self._follow(hotwords, jnp.zeros_like(node))[1])
