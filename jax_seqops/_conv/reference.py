"""Convolution in plain JAX: the definition that the kernels are tested against.

Shapes: `x [B, T, C]` and `kernel [K, input channels / groups, output channels]`. A convolution goes
from its input side to its output side, and the transposed one comes back.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import layout, mapping, numerics
from jax_seqops._core.layout import Arrays

ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """Output t meets input `t * stride + k * dilation - padding` through tap k."""

    stride: int
    dilation: int
    padding: int
    groups: int
    steps: int
    """The length of the result."""
    transposed: bool = False
    activation: str | None = None
    exact: bool = False
    channels_first: bool = False
    """Whether the caller's data is. It changes no shape, only which kernels run."""


def _convolve_by_taps(config: Config, x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """One product for each tap, over an `x` that is already padded."""
    (batch, _, _), (taps, inputs, outputs) = x.shape, kernel.shape
    x = x.reshape(*x.shape[:2], config.groups, inputs)
    kernel = kernel.reshape(taps, inputs, config.groups, -1)
    precision, reach = numerics.lax_precision(config.exact), (config.steps - 1) * stride + 1

    @jax.checkpoint
    def add_tap(y: jax.Array, tap: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        start, weights = tap
        read = lax.dynamic_slice_in_dim(x, start, reach, 1)[:, ::stride]
        product = jnp.einsum("btgi,igo->btgo", read, weights, precision=precision)
        return y + lax.collapse(product, 2), None

    zeros = layout.zeros_beside(x, (batch, config.steps, outputs), x.dtype)
    starts = jnp.arange(taps, dtype=jnp.int32) * config.dilation
    return lax.scan(add_tap, zeros, (starts, kernel))[0]


def convolve(config: Config, x: jax.Array, kernel: jax.Array) -> jax.Array:
    taps, in_channels, out_channels = kernel.shape
    span, steps = (taps - 1) * config.dilation, x.shape[1]
    if config.transposed:
        kernel = kernel[::-1].reshape(taps, in_channels, config.groups, -1).transpose(0, 3, 2, 1)
        kernel = kernel.reshape(taps, out_channels // config.groups, -1)
        left, stride, spread = span - config.padding, 1, config.stride
        right = config.steps + span - left - ((steps - 1) * spread + 1)
    else:
        left, stride, spread = config.padding, config.stride, 1
        # Fewer steps than a stride are left over, and cutting them would cost a copy.
        right = jax.core.max_dim((config.steps - 1) * stride + span + 1 - left - steps, 0)
    if mapping.in_shardable_vmap() and x.size and config.steps:
        padding = (0, 0, 0), (left, right, spread - 1), (0, 0, 0)
        return _convolve_by_taps(config, lax.pad(x, x.dtype.type(0), padding), kernel, stride)
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride,),
        [(left, right)],
        (spread,),
        (config.dilation,),
        ("NWC", "WIO", "NWC"),
        config.groups,
        precision=numerics.lax_precision(config.exact),
    )


def _convolve_from(config: Config, x: jax.Array, kernel: jax.Array, starts: jax.Array) -> jax.Array:
    """A causal convolution in which position t sees no input before `starts[:, t]`."""
    batch, (taps, channels, _) = x.shape[0], kernel.shape
    reach = jnp.arange(taps, dtype=jnp.int32)[None] * config.dilation
    positions = jnp.arange(config.steps, dtype=jnp.int32)[:, None] * config.stride
    positions += reach - config.padding
    x = jnp.pad(x, ((0, 0), (config.padding, 0), (0, 0)))
    every_tap = (x[:, k * config.dilation :: config.stride][:, : config.steps] for k in range(taps))
    windows = jnp.stack(list(every_tap), 2)
    windows = jnp.where((positions[None] >= starts[..., None])[..., None], windows, 0)
    y = jnp.einsum(
        "btkgi,kigo->btgo",
        windows.reshape(batch, config.steps, taps, config.groups, channels),
        kernel.reshape(taps, channels, config.groups, -1),
        precision=numerics.lax_precision(config.exact),
    )
    return lax.collapse(y, 2)


def convolution(
    config: Config,
    *,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    lengths: jax.Array | None = None,
    out_lengths: jax.Array | None = None,
    starts: jax.Array | None = None,
) -> Arrays:
    dtype, wide = x.dtype, numerics.sum_dtype(x.dtype)
    x, kernel = numerics.zero_padding(x, lengths).astype(wide), numerics.as_operand(kernel, dtype)
    y = convolve(config, x, kernel) if starts is None else _convolve_from(config, x, kernel, starts)
    if bias is not None:
        y += bias.astype(wide)[None, None]
    y = ACTIVATIONS[config.activation](y)
    return {"y": numerics.zero_padding(y, out_lengths).astype(dtype)}
