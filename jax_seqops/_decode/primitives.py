"""The beam search as an op: what comes before and after the search, and its two versions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_seqops._core import checks, numerics
from jax_seqops._core.ffi import Launcher, Shared
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._core.op import Op
from jax_seqops._core.primitive import Results
from jax_seqops._decode import reference
from jax_seqops._decode.reference import Searched
from jax_seqops._decode.scorer import NoScorer, Scorer
from jax_seqops._decode.tables import EMPTY_CONTEXT, NO_HOTWORD, ROOT, Tables

STATE = "prefixes", "log_probabilities", "all_tokens", "all_frames", "frames_read"
_PREFIX_INTEGERS, _SCORE_FLOATS = 8, 3


@dataclasses.dataclass(frozen=True)
class Config:
    blank: int
    apply_softmax: bool
    width: int
    top_paths: int
    max_tokens: int
    tokens_are_words: bool


def state_results(width: int, max_tokens: int, dtype: Any) -> Results:
    sequences = Result((width, max_tokens), jnp.int32)
    results = (
        Result((width, _PREFIX_INTEGERS), jnp.int32),
        Result((width, _SCORE_FLOATS), numerics.sum_dtype(dtype)),
        sequences,
        sequences,
        Result((), jnp.int32),
    )
    return dict(zip(STATE, results, strict=True))


def _results(config: Config, shapes: dict[str, Any]) -> Results:
    sequences = Result((config.top_paths, config.max_tokens), jnp.int32)
    return state_results(config.width, config.max_tokens, shapes["x"].dtype) | {
        "tokens": sequences,
        "frames": sequences,
        "lengths": Result((config.top_paths,), jnp.int32),
        "scores": Result((config.top_paths,), numerics.sum_dtype(shapes["x"].dtype)),
    }


def _first_state(config: Config, operands: Arrays) -> Arrays:
    """The beam holds only the empty prefix."""
    x = operands["x"]
    context = operands["header"][1] if "header" in operands else EMPTY_CONTEXT
    # Its hash is 0, and its parent's is that of no prefix.
    prefix = jnp.array([0, 0, 1, 0, -1, context, NO_HOTWORD, ROOT], jnp.int32)
    scores = np.tile([-np.inf, -np.inf, 0], (config.width, 1))
    scores[0, 0] = 0
    values = zip(
        state_results(config.width, 0, x.dtype).items(), (prefix, scores, 0, 0, 0), strict=True
    )
    return {
        name: jnp.broadcast_to(jnp.asarray(value, result.dtype), (x.shape[0], *result.shape))
        for (name, result), value in values
    }


def _normalisers(config: Config, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether a frame is free of NaN and +inf, and the two terms that its log-softmax subtracts."""
    x = x.astype(numerics.sum_dtype(x.dtype))
    largest = x.max(2)
    is_sound, zeros = largest < jnp.inf, jnp.zeros_like(largest)
    if not config.apply_softmax:
        return is_sound, zeros, zeros
    is_finite = jnp.isfinite(largest)
    largest = jnp.where(is_finite, largest, 0)
    return (
        is_sound,
        largest,
        jnp.where(is_finite, jnp.log(jnp.exp(x - largest[..., None]).sum(2)), 0),
    )


def _joined(old: jax.Array, new: jax.Array, size: int) -> jax.Array:
    """Appends rows that are padded with -1."""
    old_count = (old >= 0).sum(2, keepdims=True, dtype=jnp.int32)
    if old.shape[2] == 0 and new.shape[2] == size:
        return new
    both = jnp.pad(jnp.concatenate([old, new], 2), ((0, 0), (0, 0), (0, 1)), constant_values=-1)
    places = jnp.arange(size, dtype=jnp.int32)[None, None]
    places = jnp.where(places < old_count, places, places - old_count + old.shape[2])
    return jnp.take_along_axis(both, places, 2, mode="clip")


def _decode(config: Config, operands: Arrays, search: Callable[..., Searched]) -> Arrays:
    """A row that is not valid comes with -1 `counts` of frames, or has read -1 before."""
    operands = jax.tree.map(lax.stop_gradient, operands)
    operands = _first_state(config, operands) | operands
    x, counts, read = operands["x"], operands["counts"], operands["frames_read"]
    is_sound, *normalisers = _normalisers(config, x)
    valid = (is_sound | ~numerics.within(counts, x.shape[1])).all(1) & (counts >= 0) & (read >= 0)
    found = search(operands, jnp.where(valid, counts, 0), *normalisers)

    is_alive = found.scores[..., :2].max(2) > -jnp.inf
    old_tokens, old_frames = (
        jnp.where(
            is_alive[..., None],
            jnp.take_along_axis(operands[name], found.origins[..., None], 1),
            -1,
        )
        for name in ("all_tokens", "all_frames")
    )
    lengths = sum((t >= 0).sum(2, dtype=jnp.int32) for t in (old_tokens, found.tokens))
    valid &= jnp.all(lengths <= config.max_tokens, 1)
    starts = jnp.where(found.starts < 0, -1, found.starts + read[:, None, None])
    tokens = _joined(old_tokens, found.tokens, config.max_tokens)
    frames = _joined(old_frames, starts, config.max_tokens)

    # XLA would gather the rows of a sharded `top_k`.
    slots = lax.broadcasted_iota(jnp.int32, is_alive.shape, 1)
    costs, slots = lax.sort((-found.final_scores, slots), is_stable=True)
    scores, slots = -costs[:, : config.top_paths], slots[:, : config.top_paths]

    def best(x: Any, missing: int) -> jax.Array:
        chosen = jax.vmap(lambda row, slots: row[slots])(x, slots)
        return jnp.where(jnp.expand_dims(scores > -jnp.inf, range(2, x.ndim)), chosen, missing)

    state = found.prefixes, found.scores, tokens, frames, read + counts
    results = dict(zip(STATE, state, strict=True)) | {
        "tokens": best(tokens, -1),
        "frames": best(frames, -1),
        "lengths": best(lengths, 0),
        "scores": scores,
    }
    return {name: checks.poison_with_nan(valid, result) for name, result in results.items()}


def _search_in_jax(
    config: Config, operands: Arrays, counts: jax.Array, largest: jax.Array, log_sum: jax.Array
) -> Searched:
    def row(scales: Any, emissions: jax.Array, count: jax.Array, beam: Any) -> Searched:
        scorer = NoScorer()
        if scales:
            model = Tables(*(operands[name] for name in Tables._fields))
            scorer = Scorer(model, scales[0], scales[1], config.tokens_are_words)
        return reference.search_row(emissions, count, beam[0], beam[1], config.blank, scorer)

    emissions = operands["x"].astype(largest.dtype) - largest[..., None] - log_sum[..., None]
    scales = [operands[name] for name in ("weight", "word_bonus") if name in operands]
    beam = operands["prefixes"], operands["log_probabilities"]
    return jax.vmap(row)(scales, emissions, counts, beam)


def _search_in_kernel(
    config: Config, launch: Launcher, operands: Arrays, counts: jax.Array, *normalisers: jax.Array
) -> Searched:
    x, width = operands["x"], config.width
    prefixes, scores, sequences, *_ = state_results(width, x.shape[1], x.dtype).values()
    others = map(operands.get, ("prefixes", "log_probabilities", "weight", "word_bonus"))
    model = [Shared(operands.get(name)) for name in Tables._fields]
    links = Result((x.shape[1] * width * 2,), jnp.int32)
    per_slot = [Result((width,), dtype) for dtype in (jnp.float32, jnp.int32)]
    sizes = {name: len(operands.get(name, ())) for name in ("arcs", "backoffs", "nodes")}
    _, *found = launch(
        "beam_search",
        [x, counts, *normalisers, lax.argmax(x, 2, jnp.int32), *others, *model],
        [links, prefixes, scores, *per_slot, sequences, sequences],
        {"blank": config.blank, "tokens_are_words": config.tokens_are_words, **sizes},
    )
    return Searched(*found)


# Called eagerly, its many small operations would each be compiled.
@functools.partial(jax.jit, static_argnums=0)
def _decode_in_jax(config: Config, **operands: jax.Array) -> Arrays:
    return _decode(config, operands, functools.partial(_search_in_jax, config))


beam_search_op = Op(
    "ctc_beam_search",
    shared=Tables._fields,
    results=_results,
    reference=_decode_in_jax,
    forward=lambda config, launch, operands, save: (
        _decode(config, operands, functools.partial(_search_in_kernel, config, launch)),
        {},
    ),
)
