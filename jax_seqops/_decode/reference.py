"""Prefix beam search in plain JAX, which ranks every candidate of every frame."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_seqops._core import layout
from jax_seqops._decode import tables
from jax_seqops._decode.scorer import NoScorer, Sentence, select


class Beam(NamedTuple):
    """Each field is `[W]`, best first. A prefix is known by a hash of 64 bits, as is its parent,
    which lacks its last class. `blank` and `label` are the log-probabilities of its alignments that
    end in a blank and in that class."""

    hash: jax.Array
    parent: jax.Array
    last: jax.Array
    blank: jax.Array
    label: jax.Array
    sentence: Sentence

    @classmethod
    def unpacked(cls, prefixes: jax.Array, scores: jax.Array) -> "Beam":
        hashes = prefixes[:, :4].astype(jnp.uint32)
        (last, context, hotwords, node), (blank, label, words) = prefixes[:, 4:].T, scores.T
        sentence = Sentence(context, hotwords, node, words)
        return cls(hashes[:, :2], hashes[:, 2:], last, blank, label, sentence)

    def packed(self) -> tuple[jax.Array, jax.Array]:
        """As the kernel's structs `Prefix` and `Scores`."""
        hashes = jnp.concatenate([self.hash, self.parent], 1).astype(jnp.int32)
        others = jnp.stack([self.last, *self.sentence[:3]], 1)
        scores = jnp.stack([self.blank, self.label, self.sentence.score], 1)
        return jnp.concatenate([hashes, others], 1), scores


class Searched(NamedTuple):
    """The last beam. Each hypothesis continues the first beam's at `origins` by `tokens`."""

    prefixes: jax.Array
    scores: jax.Array
    final_scores: jax.Array
    origins: jax.Array
    tokens: jax.Array
    starts: jax.Array


def _appended(hashes: jax.Array, tokens: jax.Array) -> jax.Array:
    low = hashes[:, 0] + tables.mix(hashes[:, 1] + tokens.astype(jnp.uint32) + 1)
    return jnp.stack([low, hashes[:, 1] ^ tables.mix(low + tables.GOLDEN_RATIO)], 1)


def _step(
    beam: Beam, emissions: jax.Array, blank_class: int, scorer: NoScorer
) -> tuple[Beam, jax.Array, jax.Array]:
    """The next beam, each hypothesis's slot in this one, and its token that starts here or -1."""
    (width,), (classes,) = beam.last.shape, emissions.shape
    total = jnp.logaddexp(beam.blank, beam.label)
    tokens = jnp.arange(classes, dtype=jnp.int32)[None]
    # A class is repeated only after a blank.
    before = jnp.where(tokens == beam.last[:, None], beam.blank[:, None], total[:, None])
    extended = jnp.where(tokens == blank_class, -jnp.inf, before + emissions[None])

    # A prefix that is in the beam takes the alignments that its parent's extension would have.
    is_alive = total > -jnp.inf
    is_parent = (beam.parent[:, None] == beam.hash[None]).all(2) & is_alive[None]
    parent = lax.argmax(is_parent, 1, jnp.int32)
    has_parent = is_parent.any(1) & is_alive & (beam.last >= 0)
    inherited = jnp.where(has_parent, extended[parent, beam.last], -jnp.inf)
    extended = extended.at[jnp.where(has_parent, parent, width), beam.last].set(
        -jnp.inf, mode="drop"
    )
    blank, repeated = total + emissions[blank_class], beam.label + emissions[beam.last]
    kept = beam._replace(blank=blank, label=jnp.logaddexp(repeated, inherited))

    sentences = scorer.append(jax.tree.map(lambda x: x[:, None], beam.sentence), tokens)
    candidates = [
        jnp.logaddexp(kept.blank, kept.label) + scorer.outlook(beam.sentence),
        (extended + scorer.outlook(sentences)).ravel(),
    ]
    best, numbers = lax.top_k(jnp.concatenate(candidates), width)
    is_kept = numbers < width
    slots = jnp.where(is_kept, numbers, (numbers - width) // classes)
    token = (numbers - width) % classes
    old = jax.tree.map(lambda x: x[slots], kept)
    new = Beam(
        _appended(old.hash, token),
        old.hash,
        token,
        jnp.full_like(best, -jnp.inf),
        extended[slots, token],
        jax.tree.map(lambda x: x[slots, token], sentences),
    )
    beam = jax.vmap(select)(is_kept, old, new)
    blank_and_label = select(best > -jnp.inf, (beam.blank, beam.label), (-jnp.inf,) * 2)
    beam = beam._replace(blank=blank_and_label[0], label=blank_and_label[1])
    # If most of a prefix's probability now comes from its parent, its last token starts here.
    restarts = is_kept & (inherited > jnp.logaddexp(blank, repeated))[slots]
    return (
        beam,
        jnp.where(restarts, parent[slots], slots),
        jnp.where(is_kept & ~restarts, -1, beam.last),
    )


def search_row(
    emissions: jax.Array,
    frames: jax.Array,
    prefixes: jax.Array,
    scores: jax.Array,
    blank: int,
    scorer: NoScorer,
) -> Searched:
    """`emissions` are one row's log-probabilities `[T, V]`."""
    slots, times = (
        np.arange(len(scores), dtype=np.int32),
        jnp.arange(len(emissions), dtype=jnp.int32),
    )

    def forward(beam: Beam, frame: Any) -> Any:
        t, emissions = frame
        unchanged = beam, slots, jnp.full_like(slots, -1)
        beam, *links = select(t < frames, _step(beam, emissions, blank, scorer), unchanged)
        return beam, links

    def backward(slots: jax.Array, links: Any) -> Any:
        return links[0][slots], links[1][slots]

    first: Beam = jax.tree.map(
        lambda x: layout.vary_like(x, emissions), Beam.unpacked(prefixes, scores)
    )
    beam, links = lax.scan(forward, first, (times, emissions))
    origins, tokens = lax.scan(
        backward, layout.vary_like(jnp.asarray(slots), emissions), links, reverse=True
    )
    total = jnp.logaddexp(beam.blank, beam.label)
    tokens = jnp.where(total[:, None] > -jnp.inf, tokens.T, -1)
    starts = jnp.where(tokens < 0, -1, times[None])
    _, tokens, starts = lax.sort((tokens < 0, tokens, starts), is_stable=True)
    final = total + scorer.final_score(beam.sentence)
    prefixes, scores = beam.packed()
    return Searched(
        prefixes, scores, final, jnp.where(total > -jnp.inf, origins, 0), tokens, starts
    )
