"""Convolution, transposed or not, as an op."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._conv import channels_first, kernels, reference, routing, segments
from jax_seqops._conv.reference import ACTIVATIONS, Config
from jax_seqops._core import numerics
from jax_seqops._core.ffi import Launcher
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._core.op import Op
from jax_seqops._core.primitive import Results


def _results(config: Config, shapes: dict[str, Any]) -> Results:
    _, inputs, outputs = shapes["kernel"].shape
    channels = inputs * config.groups if config.transposed else outputs
    return {"y": Result((config.steps, channels), shapes["x"].dtype)}


def _saved(config: Config, shapes: dict[str, Any]) -> Results:
    if not config.activation or kernels.fuses_activation_gradient(config, shapes["kernel"].shape):
        return {}
    return {"before_activation": _results(config, shapes)["y"]}


def _passes(config: Config, launch: Launcher, operands: Arrays) -> kernels.Kernels:
    ours = kernels.choose(config, launch, operands)
    routed = ours if launch.required else routing.route(ours)
    if routed is not ours:
        return routed
    x = operands["x"]
    return segments.within_memory(channels_first.without_transposing(ours), x)


def _forward(
    config: Config, launch: Launcher, operands: Arrays, save: bool
) -> tuple[Arrays, Arrays]:
    y, *before = _passes(config, launch, operands).cross(
        operands["x"],
        config.steps,
        transposed=config.transposed,
        bias=operands.get("bias"),
        activation=config.activation,
        save=save and bool(_saved(config, operands)),
    )
    return {"y": y}, {"before_activation": before[0]} if before else {}


def _backward(
    config: Config, launch: Launcher, operands: Arrays, saved: Arrays, gradients: Arrays
) -> Arrays:
    passes, x, dy = _passes(config, launch, operands), operands["x"], gradients["y"]
    if "before_activation" in saved:
        before = saved["before_activation"].astype(jnp.float32)
        (wide,) = jax.vjp(ACTIVATIONS[config.activation], before)[1](dy.astype(jnp.float32))
        dy = wide.astype(dy.dtype)
    if config.transposed:
        (dx,) = passes.cross(dy, x.shape[1], transposed=False)
        d_kernel, _ = passes.weight_gradients(dy, x)
        d_bias = numerics.zero_padding(dy, operands.get("out_lengths")).sum(
            (0, 1), dtype=jnp.float32
        )
    elif kernels.fuses_activation_gradient(config, operands["kernel"].shape):
        assert isinstance(passes, kernels.Depthwise)
        dx, d_kernel, d_bias = passes.activated_gradients(x, dy, operands.get("bias"))
    else:
        dx, d_kernel, d_bias = passes.gradients(x, dy)
    return {"x": dx, "kernel": d_kernel, "bias": d_bias}


convolution_op = Op(
    "conv1d",
    shared=("kernel", "bias"),
    results=_results,
    reference=reference.convolution,
    forward=_forward,
    backward=_backward,
    saved=_saved,
)
