"""Checks the logits and their lengths, for the loss and the decoders alike."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import checks


@dataclasses.dataclass
class Inputs:
    """Checked arguments, with a batch axis. `valid` marks good rows, if known only at run time."""

    x: jax.Array
    frames: jax.Array
    blank: int
    batch: tuple[int, ...]
    valid: jax.Array | None

    def require(self, valid: jax.Array | None) -> None:
        if valid is not None:
            self.valid = valid if self.valid is None else self.valid & valid

    def result(self, rows: jax.Array) -> jax.Array:
        rows = checks.poison_with_nan(self.valid, rows)
        return rows if self.batch else rows[0]


def check_logits(logits: Any, lengths: Any, blank: int, time_major: bool) -> Inputs:
    x = checks.floats("logits", logits)
    if x.ndim not in (2, 3) or x.shape[-1] == 0:
        axes = "T, B" if time_major else "B, T"
        raise ValueError(f"logits has shape {x.shape}; expected [{axes}, V] or [T, V], with V > 0")
    if checks.flag("time_major", time_major) and x.ndim == 3:
        x = x.swapaxes(0, 1)
    batch, (steps, classes) = x.shape[:-2], x.shape[-2:]
    checks.size_limit("the number of frames", steps)
    checks.size_limit("the number of classes", classes)
    if not -classes <= checks.integer("blank", blank) < classes:
        raise ValueError(f"blank is {blank}; expected one of the {classes} classes")
    x = x if batch else x[None]
    frames, valid = checks.lengths("logit_lengths", lengths, batch, steps)
    if frames is None:
        frames = jnp.full(x.shape[:1], steps, jnp.int32)
    return Inputs(x, frames, int(blank) % classes, batch, valid)
