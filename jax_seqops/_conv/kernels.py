"""Calls the convolution kernels. `cpp/conv/problem.h` explains near, far and bands."""

import math

import jax
import jax.numpy as jnp

from jax_seqops._core import numerics
from jax_seqops._core.ffi import Attributes, Launcher, Shared
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._conv.reference import Config

# The weight gradient is cut into about this many blocks: two waves of a large card.
_WEIGHT_BLOCKS = 528


class Kernels:
    """The three passes of one convolution.

    The tensor-core kernels move 16 bytes at a time, so each band's channels are padded to that.
    """

    def __init__(self, config: Config, launch: Launcher, operands: Arrays) -> None:
        self._config, self._launch, self._kernel = config, launch, operands["kernel"]
        self._dtype, self._bands = operands["x"].dtype, config.groups
        lengths = [operands.get("lengths"), operands.get("out_lengths")]
        self._masks = [*lengths[:: -1 if config.transposed else 1], operands.get("starts")]
        self._taps, self._near, far = self._kernel.shape
        self._far = far // self._bands

    def _padded(self, channels: int) -> int:
        return numerics.round_up(channels, 16 // self._dtype.itemsize)

    def _pad(self, x: jax.Array) -> jax.Array:
        bands = x.reshape(*x.shape[:-1], self._bands, x.shape[-1] // self._bands)
        return jax.lax.collapse(numerics.pad_axis(bands, -1, self._padded(bands.shape[-1])), x.ndim - 1)

    def _trim(self, x: jax.Array, channels: int) -> jax.Array:
        bands = x.reshape(*x.shape[:-1], self._bands, x.shape[-1] // self._bands)
        return jax.lax.collapse(bands[..., :channels], x.ndim - 1)

    def _attributes(self) -> Attributes:
        config = self._config
        return {
            "taps": self._taps,
            "stride": config.stride,
            "dilation": config.dilation,
            "padding": config.padding,
            "bands": self._bands,
            "exact": config.exact,
        }

    def cross(
        self,
        x: jax.Array,
        steps: int,
        *,
        transposed: bool,
        bias: jax.Array | None = None,
        activation: str | None = None,
        save: bool = False,
    ) -> list[jax.Array]:
        """From one side to the other. Returns it, and if `save`, its value before activation."""
        channels = self._near if transposed else self._far
        weights = numerics.pad_axis(self._pad(self._kernel), 1, self._padded(self._near))
        bias = None if bias is None else self._pad(bias).astype(jnp.float32)
        written = Result((steps, self._bands * self._padded(channels)), self._dtype)
        outputs = self._launch(
            "conv_dense",
            [self._pad(x), *self._masks, Shared(weights.astype(self._dtype)), Shared(bias)],
            [written, written if save else None],
            {**self._attributes(), "transposed": transposed, "activation": activation or ""},
        )
        return [self._trim(y, channels) for y in outputs if y is not None]

    def weight_gradients(self, near: jax.Array, far: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The kernel's gradient, and the sum of `far` over its positions, in float32."""
        rows, columns = self._padded(self._near), self._padded(self._far)
        tiles = (self._taps * rows // 128 + 1) * math.ceil(columns / 128) * self._bands
        positions = far.shape[0] * far.shape[1]
        most = positions // 512 if isinstance(positions, int) else _WEIGHT_BLOCKS
        slices = max(1, min(_WEIGHT_BLOCKS // tiles, most))
        weights, bias = self._launch(
            "conv_dense_weights",
            [self._pad(near), *self._masks, self._pad(far)],
            [
                Result((slices, self._taps, rows, self._bands * columns), jnp.float32, shared=True),
                Result((slices, self._bands * columns), jnp.float32, shared=True),
            ],
            self._attributes(),
        )
        weights = self._trim(weights.sum(0)[:, : self._near], self._far)
        return weights, self._trim(bias.sum(0), self._far)
