"""The CTC loss and alignment as ops. `cpp/ctc/kernels/arguments.h` describes the buffers."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jax_seqops._core import extension, numerics
from jax_seqops._core.ffi import Launcher
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._core.op import Op
from jax_seqops._core.primitive import Results, Shapes
from jax_seqops._ctc import reference
from jax_seqops._ctc.reference import Config
from jax_seqops._ctc.shared_logits import on_own_classes

_OPERANDS = ("x", "labels", "frames", "counts")
_SAVED = ("normalisers", "alpha", "beta", "total")


def _floats(*shape: int) -> Result:
    return Result(shape, jnp.float32)


def _saved(config: Config, shapes: dict[str, Any]) -> Results:
    frames, labels = shapes["x"].shape[1], shapes["labels"].shape[1]
    # Flat, because XLA may choose a poor layout for a last axis of 2.
    table = _floats(frames * labels * 2)
    return {"normalisers": _floats(frames * 2), "alpha": table, "beta": table, "total": _floats(2)}


def _scratch(operands: Arrays) -> list[Result | None]:
    """The emissions, and the edges between strips."""
    frames, labels = operands["x"].shape[1], operands["labels"].shape[1]
    sizes = extension.kernels()
    one_strip = isinstance(labels, int) and labels < sizes.ctc_strip_pairs
    return [
        _floats(frames, labels + 1),
        None if one_strip else _floats(sizes.ctc_edge_floats * frames),
    ]


def _forward(
    config: Config, launch: Launcher, operands: Arrays, save: bool
) -> tuple[Arrays, Arrays]:
    wanted = _saved(config, operands) if save else {}
    _, _, loss, *saved = launch(
        "ctc_forward",
        [operands[name] for name in _OPERANDS],
        [*_scratch(operands), _floats(), *map(wanted.get, _SAVED)],
        dataclasses.asdict(config),
    )
    return {"loss": loss}, dict(zip(_SAVED, saved, strict=True)) if save else {}


def _backward(
    config: Config, launch: Launcher, operands: Arrays, saved: Arrays, gradients: Arrays
) -> Arrays:
    x = operands["x"]
    inputs = [*(operands[name] for name in _OPERANDS), *(saved[name] for name in _SAVED)]
    (gradient,) = launch(
        "ctc_backward",
        [*inputs, gradients["loss"]],
        [Result(x.shape[1:], x.dtype)],
        dataclasses.asdict(config),
    )
    return {"x": gradient}


def _align_results(config: Config, shapes: dict[str, Any]) -> Results:
    x = shapes["x"]
    return {"path": Result(x.shape[1:2], jnp.int32), "log_prob": _score(shapes)}


def _score(shapes: Shapes) -> Result:
    return Result((), numerics.sum_dtype(shapes["x"].dtype))


def _align(config: Config, launch: Launcher, operands: Arrays, save: bool) -> tuple[Arrays, Arrays]:
    choices = Result((operands["x"].shape[1], operands["labels"].shape[1] + 1), jnp.uint8)
    *_, path, log_prob = launch(
        "ctc_align",
        [operands[name] for name in _OPERANDS],
        [*_scratch(operands), choices, *_align_results(config, operands).values()],
        dataclasses.asdict(config),
    )
    return {"path": path, "log_prob": log_prob}, {}


loss_op = Op(
    "ctc_loss",
    shared=(),
    results=lambda config, shapes: {"loss": _score(shapes)},
    reference=reference.loss,
    forward=_forward,
    backward=_backward,
    saved=_saved,
    for_shared_x=on_own_classes,
)
align_op = Op(
    "ctc_align",
    shared=(),
    results=_align_results,
    reference=reference.align,
    forward=_align,
    for_shared_x=on_own_classes,
)
