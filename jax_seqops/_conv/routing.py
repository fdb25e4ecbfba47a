"""The convolutions that XLA runs faster than our kernels, and how they are handed to it."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._conv import reference
from jax_seqops._conv.kernels import Dense, Depthwise, Kernels
from jax_seqops._core import mapping, numerics

_WIDE, _LEAST_INPUTS, _MOST_STEPS = 256, 64, 2


class WideDense(Dense):
    """XLA takes the two passes. The weight gradient stays ours, as XLA's may vary between runs."""

    def cross(self, x: jax.Array, steps: int, **options: Any) -> list[jax.Array]:
        if options.get("activation"):
            return super().cross(x, steps, **options)
        if options["transposed"]:
            inputs = jax.ShapeDtypeStruct((x.shape[0], steps, self.kernel.shape[1]), x.dtype)
            return [
                *jax.linear_transpose(
                    lambda inputs: reference.convolve(self.config, inputs, self.kernel), inputs
                )(x)
            ]
        y, bias = reference.convolve(self.config, x, self.kernel), options.get("bias")
        return [y if bias is None else y + bias.astype(y.dtype)[None, None]]


class StreamingStep(Depthwise):
    """A weighted sum, which XLA fuses with the work on the state around it."""

    def cross(self, x: jax.Array, steps: int, **options: Any) -> list[jax.Array]:
        if options["transposed"]:
            return super().cross(x, steps, **options)
        taps, dilation, bias = (
            self.kernel.astype(jnp.float32),
            self.config.dilation,
            options.get("bias"),
        )
        x = numerics.pad_axis(x, 1, max(x.shape[1], steps + (taps.shape[0] - 1) * dilation))
        y: Any = 0 if bias is None else bias.astype(jnp.float32)[None, None]
        for k in range(taps.shape[0]):
            y = y + x[:, k * dilation :][:, :steps].astype(jnp.float32) * taps[k, None]
        outputs = reference.ACTIVATIONS[options["activation"]](y), y
        return [jnp.asarray(value, x.dtype) for value in outputs[: 1 + options["save"]]]


def route(ours: Kernels) -> Kernels:
    """`ours`, or what replaces them. `docs/convolution.md` states this rule."""
    config, (taps, inputs, outputs) = ours.config, ours.kernel.shape
    masks = ours.input_lengths, ours.output_lengths, ours.starts
    if config.transposed or any(mask is not None for mask in masks):
        return ours
    if isinstance(ours, Depthwise):
        short = isinstance(config.steps, int) and config.steps <= _MOST_STEPS and taps <= 8
        return (
            StreamingStep(**vars(ours))
            if short and (config.stride, config.padding) == (1, 0)
            else ours
        )
    wide = config.groups == config.dilation == 1 and inputs >= _LEAST_INPUTS and outputs >= _WIDE
    hand_over = wide and not config.exact and not mapping.in_shardable_vmap()
    return WideDense(**vars(ours)) if hand_over else ours
