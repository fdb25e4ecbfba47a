"""The public CTC functions: argument checks and canonical shapes."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_seqops._core import checks, numerics
from jax_seqops._ctc.inputs import Inputs, check_logits
from jax_seqops._ctc.primitives import align_op, loss_op
from jax_seqops._ctc.reference import Config


def _check_labels(inputs: Inputs, labels: Any, lengths: Any) -> dict[str, Any]:
    """Returns the operands of the loss and the alignment. An invalid row is left empty."""
    given = checks.integers("labels", labels)
    if given.shape[:-1] != inputs.batch or given.ndim == 0:
        expected = f"[{inputs.batch[0]}, L]" if inputs.batch else "[L]"
        raise ValueError(f"labels has shape {given.shape}; expected {expected}")
    given = given if inputs.batch else given[None]
    values, width, classes = checks.to_int32(given), given.shape[1], inputs.x.shape[2]
    checks.size_limit("the number of labels", width, 2**29)
    counts, valid = checks.lengths("label_lengths", lengths, inputs.batch, width)
    wrong = (values < 0) | (values >= classes) | (values == inputs.blank)
    if isinstance(values, np.ndarray) and valid is None:
        if lengths is not None:
            wrong &= np.arange(width) < np.asarray(lengths).reshape(-1, 1)
        if wrong.any():
            raise ValueError(
                f"labels holds {given[wrong][0]} in row {wrong.any(1).argmax()}; expected classes "
                f"from 0 to {classes - 1} other than the blank, {inputs.blank} "
                "(label_lengths marks padding)"
            )
    else:
        inputs.require(valid)
        inputs.require(
            ~jnp.any(wrong if counts is None else wrong & numerics.within(counts, width), 1)
        )
    if counts is None:
        counts = jnp.full(inputs.x.shape[:1], width, jnp.int32)
    frames = inputs.frames
    if inputs.valid is not None:
        frames, counts = jnp.where(inputs.valid, frames, 0), jnp.where(inputs.valid, counts, 0)
    return {"x": inputs.x, "labels": jnp.asarray(values), "frames": frames, "counts": counts}


def ctc_loss(
    logits: ArrayLike,
    labels: checks.Integers,
    logit_lengths: checks.Integers | None = None,
    label_lengths: checks.Integers | None = None,
    *,
    blank: int = 0,
    apply_softmax: bool = True,
    zero_infinity: bool = False,
    reduction: Literal["none", "mean", "sum"] = "none",
    time_major: bool = False,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """The negative log-probability of `labels`, summed over all their alignments.

    Args:
      logits: `[B, T, V]`, or `[T, V]` for one example. `-inf` is allowed.
      labels: `[B, L]` classes, padded with anything.
      logit_lengths: `[B]`. `None` means T.
      label_lengths: `[B]`. `None` means L.
      blank: the blank's class. A negative one counts from the end.
      apply_softmax: false takes `logits` as log-probabilities, normalised or not.
      zero_infinity: labels that cannot fit cost 0 rather than `inf`. Their gradient is always 0.
      reduction: `"mean"` divides each loss by its label length and averages. `"sum"` adds.
      time_major: `logits` is `[T, B, V]`.
      implementation: `"cuda"`, `"xla"`, or `None` to choose by device.

    Returns:
      The loss in float32 (float64 for float64): `[B]`, or a scalar if reduced.

    Example:
      >>> loss = so.ctc_loss(jnp.zeros((2, 50, 29)), [[8, 9, 0], [3, 1, 20]], [50, 40], [2, 3])
    """
    checks.one_of("reduction", reduction, ("none", "mean", "sum"))
    inputs = check_logits(logits, logit_lengths, blank, time_major)
    operands = _check_labels(inputs, labels, label_lengths)
    config = Config(inputs.blank, checks.flag("apply_softmax", apply_softmax))
    loss = loss_op(config, implementation, **operands)["loss"]
    if checks.flag("zero_infinity", zero_infinity):
        loss = jnp.where(loss == jnp.inf, 0, loss)
    if reduction == "mean":
        loss /= jnp.maximum(operands["counts"], 1).astype(loss.dtype)
        return inputs.result(loss).mean() if loss.size != 0 else loss.sum()
    return inputs.result(loss).sum() if reduction == "sum" else inputs.result(loss)


def ctc_align(
    logits: ArrayLike,
    labels: checks.Integers,
    logit_lengths: checks.Integers | None = None,
    label_lengths: checks.Integers | None = None,
    *,
    blank: int = 0,
    apply_softmax: bool = True,
    time_major: bool = False,
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """The most probable alignment of `labels`. The arguments are those of `ctc_loss`.

    Of equally probable paths it takes the one that is furthest along, looking from the last frame
    back. It has no gradient.

    Returns:
      `path [B, T]`, one class per frame and blank past the length, and its `log_prob [B]`. If no
      alignment fits, the path is all blank and `log_prob` is `-inf`.

    Example:
      >>> path, log_prob = so.ctc_align(jnp.zeros((4, 3)), [1, 2])
      >>> path.tolist()
      [1, 2, 0, 0]
    """
    inputs = check_logits(logits, logit_lengths, blank, time_major)
    operands = _check_labels(inputs, labels, label_lengths)
    config = Config(inputs.blank, checks.flag("apply_softmax", apply_softmax))
    out = align_op(config, implementation, **operands)
    return inputs.result(out["path"]), inputs.result(out["log_prob"])


def ctc_greedy_decode(
    logits: ArrayLike,
    logit_lengths: checks.Integers | None = None,
    *,
    blank: int = 0,
    time_major: bool = False,
    state: checks.Integers | None = None,
    return_state: bool = False,
) -> Any:
    """Takes each frame's best class, merges repeats and drops blanks.

    Args:
      state: `[B]`, the best class of the frame before this chunk.
      return_state: asks for the state even where `state` is `None`.

    Returns:
      `(tokens, lengths)`, or `((tokens, lengths), state)` if there is a state. `tokens [B, T]` are
      those that start in this call, padded with -1.

    Example:
      >>> tokens, length = so.ctc_greedy_decode(jnp.eye(3)[jnp.array([1, 1, 0, 1, 2])])
      >>> tokens[:length].tolist()
      [1, 1, 2]
    """
    inputs = check_logits(logits, logit_lengths, blank, time_major)
    best = lax.argmax(inputs.x, 2, jnp.int32)
    before, valid = checks.lengths("state", state, inputs.batch, inputs.x.shape[2] - 1)
    inputs.require(valid)
    before = jnp.full_like(inputs.frames, inputs.blank) if before is None else before
    path = jnp.concatenate([before[:, None], best], 1)
    kept = (best != inputs.blank) & (best != path[:, :-1])
    kept &= numerics.within(inputs.frames, best.shape[1])
    _, tokens = lax.sort((~kept, jnp.where(kept, best, -1)), is_stable=True)
    found = inputs.result(tokens), inputs.result(kept.sum(1, dtype=jnp.int32))
    if not checks.flag("return_state", return_state) and state is None:
        return found
    is_last = jnp.arange(path.shape[1], dtype=jnp.int32)[None] == inputs.frames[:, None]
    return found, inputs.result(jnp.where(is_last, path, 0).max(1))
