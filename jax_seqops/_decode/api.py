"""The public beam search: argument checks and canonical shapes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_seqops._core import checks, numerics
from jax_seqops._core.layout import Arrays
from jax_seqops._ctc.inputs import Inputs, check_logits
from jax_seqops._decode.model import LanguageModel, check_number
from jax_seqops._decode.primitives import STATE, Config, beam_search_op, state_results

_WIDEST_KERNEL = 128


class Hypotheses(NamedTuple):
    """What `ctc_beam_search` found, best first. A missing hypothesis has length 0 and score `-inf`.

    Attributes:
      tokens: `[B, top_paths, T]` classes, padded with -1.
      lengths: `[B, top_paths]`.
      scores: `[B, top_paths]`.
      frames: like `tokens`, the frame at which each token starts.

    Example:
      >>> so.ctc_beam_search(9 * jnp.eye(3)).frames.tolist()
      [[1, 2, -1]]
    """

    tokens: jax.Array
    lengths: jax.Array
    scores: jax.Array
    frames: jax.Array


def _check_model(inputs: Inputs, model: Any) -> Arrays:
    """Its two numbers go by row, so that a `vmap` over them copies no table."""
    if not isinstance(model, LanguageModel):
        raise TypeError(f"language_model is a {type(model).__name__}; expected a LanguageModel")
    if model.tables.classes.shape[:-1] != inputs.x.shape[2:]:
        raise ValueError(
            f"language_model has {model.tables.classes.shape[-2]} tokens; expected one for each "
            f"of the {inputs.x.shape[2]} classes, the blank included"
        )
    operands = {name: jnp.asarray(table) for name, table in model.tables._asdict().items()}
    zeros = jnp.zeros_like(inputs.frames, numerics.sum_dtype(inputs.x.dtype))
    for name, least in (("weight", 0), ("word_bonus", -np.inf)):
        value = getattr(model, name)
        if checks.is_readable(value):
            check_number(name, np.asarray(value).item() if np.ndim(value) == 0 else value, least)
        value = jnp.asarray(value, zeros.dtype)
        checks.shape(name, value, (), "a number")
        operands[name] = rows = zeros + value
        inputs.require(jnp.isfinite(rows) & (rows >= least))
    return operands


def _check_same_model(inputs: Inputs, stored: Any, checksum: Any) -> None:
    """A state points into its model's tables, so under another model it would mean nothing."""
    stored = checks.integers("state['model']", stored)
    checks.shape("state['model']", stored, inputs.batch, "from a call with the same batch")
    if not checks.is_readable((stored, checksum)):
        inputs.require(jnp.atleast_1d(checks.to_int32(stored) == checksum))
    elif np.any(stored != int(checksum)):
        raise ValueError("state was made with another language_model; expected the same one")


def _check_state(inputs: Inputs, state: Any, width: int, checksum: Any) -> Arrays:
    if not isinstance(state, Mapping) or set(state) != {*STATE, "model"}:
        raise TypeError(f"state is a {type(state).__name__}; expected one from ctc_beam_search")
    _check_same_model(inputs, state["model"], checksum)
    arrays = {name: jnp.asarray(state[name]) for name in STATE}
    for name, result in state_results(
        width, arrays["all_tokens"].shape[-1], inputs.x.dtype
    ).items():
        meaning = "from a call with the same batch and beam_width"
        checks.shape(f"state[{name!r}]", arrays[name], (*inputs.batch, *result.shape), meaning)
        arrays[name] = arrays[name].astype(result.dtype)
    return {name: array if inputs.batch else array[None] for name, array in arrays.items()}


def ctc_beam_search(
    logits: ArrayLike,
    logit_lengths: checks.Integers | None = None,
    *,
    beam_width: int = 16,
    top_paths: int = 1,
    blank: int = 0,
    apply_softmax: bool = True,
    language_model: LanguageModel | None = None,
    time_major: bool = False,
    state: Mapping[str, jax.Array] | None = None,
    return_state: bool = False,
    max_tokens: int | None = None,
    implementation: checks.Implementation = None,
) -> Any:
    """The best sequences of classes by prefix beam search. Other arguments are those of `ctc_loss`.

    A score is the natural log of a sequence's probability, summed over the alignments that stayed
    in the beam, plus the model's score. It has no gradient.

    Args:
      beam_width: how many prefixes are kept after each frame. The kernel takes up to 128.
      top_paths: how many of them are returned.
      language_model: a `LanguageModel`, with a token for each class.
      state: from the chunk before, with the same beam and model.
      return_state: asks for the state even where `state` is `None`.
      max_tokens: the last axis of `tokens`, which otherwise is the number of all frames so far. It
        keeps the state's shape fixed. A row whose beam outgrows it gets NaN and -1.

    Returns:
      `Hypotheses` for all frames so far, or `(hypotheses, state)` if there is a state.

    Example:
      >>> found = so.ctc_beam_search(9 * jnp.eye(3)[jnp.array([1, 1, 0, 1, 2])], top_paths=2)
      >>> found.tokens[0, : found.lengths[0]].tolist()
      [1, 1, 2]
    """
    inputs = check_logits(logits, logit_lengths, blank, time_major)
    width, (_, steps, classes) = checks.integer("beam_width", beam_width, 1), inputs.x.shape
    if checks.integer("top_paths", top_paths, 1) > width:
        raise ValueError(f"top_paths is {top_paths}; expected at most the beam_width, {width}")
    checks.size_limit("beam_width", width, 2**14)
    checks.size_limit("beam_width times the number of classes", width * classes)
    operands = {} if language_model is None else _check_model(inputs, language_model)
    checksum = 0 if language_model is None else language_model.checksum
    if state is not None:
        operands |= _check_state(inputs, state, width, checksum)
    if max_tokens is None:
        max_tokens = steps + (0 if state is None else operands["all_tokens"].shape[2])
    else:
        max_tokens = checks.integer("max_tokens", max_tokens, 0)
    for size in (steps, max_tokens):
        checks.size_limit("beam_width times the number of frames or tokens", width * size)
    config = Config(
        inputs.blank,
        checks.flag("apply_softmax", apply_softmax),
        width,
        int(top_paths),
        max_tokens,
        language_model is not None and language_model.tokens_are_words,
    )
    found = beam_search_op(
        config,
        implementation,
        no_kernel_for=f"a beam_width above {_WIDEST_KERNEL}" if width > _WIDEST_KERNEL else None,
        x=inputs.x,
        counts=checks.poison_with_nan(inputs.valid, inputs.frames),
        **operands,
    )
    found = {name: rows if inputs.batch else rows[0] for name, rows in found.items()}
    hypotheses = Hypotheses(*(found[name] for name in Hypotheses._fields))
    if checks.flag("return_state", return_state) or state is not None:
        model = jnp.full_like(found["frames_read"], checksum)
        return hypotheses, {name: found[name] for name in STATE} | {"model": model}
    return hypotheses
