"""CTC for many label sets over the same logits, as in rescoring a list of hypotheses.

Under such a `vmap`, the kernels would need a copy of the logits for each set. Here the softmax is
taken once, and each set gets only the log-probabilities of its blank and its own labels.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_seqops._core import mapping, numerics
from jax_seqops._core.layout import Arrays
from jax_seqops._core.primitive import Shapes
from jax_seqops._ctc import reference
from jax_seqops._ctc.reference import Config


def on_own_classes(
    config: Config, shapes: Shapes, run: Callable[[Any, Arrays], Arrays]
) -> mapping.Function | None:
    """The loss or the alignment in that form, if it has fewer classes."""
    dropped = shapes["x"].shape[2] - (shapes["labels"].shape[1] + 1)
    if not isinstance(dropped, int) or dropped <= 0:
        return None

    def function(operands: Arrays) -> Arrays:
        x, labels = operands["x"], operands["labels"]
        x = x.astype(numerics.sum_dtype(x.dtype))
        classes = jnp.pad(labels, ((0, 0), (1, 0)), constant_values=config.blank)
        if config.apply_softmax:
            # The sets may differ in length, so it is not known here which frames are padding.
            # A frame without a softmax keeps its NaN, but passes no gradient back.
            is_bad = ~(x < jnp.inf).all(2, keepdims=True)
            x = jnp.where(is_bad, jnp.nan, reference.log_softmax(jnp.where(is_bad, 0, x)))
        # Class 0 is now the blank, and class j + 1 label j. A repeated label keeps its class, as
        # the lattice must see that it needs a blank in between.
        places = jnp.arange(1, classes.shape[1], dtype=jnp.int32)[None]
        own = lax.cummax(jnp.where(labels == classes[:, :-1], 0, places), axis=1)
        out = run(
            dataclasses.replace(config, blank=0, apply_softmax=False),
            operands | {"x": reference.gather(x, classes), "labels": own},
        )
        if "path" in out:
            return out | {"path": jnp.take_along_axis(classes, out["path"], axis=1, mode="clip")}
        return {"loss": reference.at_least_zero(out["loss"])} if config.apply_softmax else out

    return function
