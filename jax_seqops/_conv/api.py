"""The public convolutions over a whole sequence."""

from collections.abc import Sequence

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_seqops._conv.geometry import Padding, Window, output_lengths
from jax_seqops._conv.inputs import Activation, check
from jax_seqops._core import checks


def conv1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int = 1,
    padding: Padding = "VALID",
    dilation: int = 1,
    groups: int = 1,
    activation: Activation = None,
    lengths: checks.Integers | None = None,
    channels_first: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """Convolves along time, without flipping the kernel, as Flax and PyTorch do.

    Args:
      x: `[B, T, C_in]`, or `[T, C_in]` for one example. Its dtype is the compute and output dtype.
      kernel: `[K, C_in/groups, C_out]`.
      bias: `[C_out]`.
      stride: the step between outputs.
      padding: an integer, `(left, right)`, `"VALID"`, `"SAME"` or `"CAUSAL"`.
      dilation: the step between taps.
      groups: how many independent groups the channels form. `C_in` is depthwise.
      activation: `"relu"`, `"silu"` or the exact `"gelu"`, after the bias.
      lengths: `[B]`. Each example is convolved as if alone, and its padded outputs are 0.
        `conv1d_output_lengths` gives the new lengths.
      channels_first: `x` is `[B, C_in, T]` and `kernel` is `[C_out, C_in/groups, K]`.
      precision: as in `jax.lax`. `"highest"` is true float32.
      implementation: `"cuda"`, `"xla"`, or `None` to choose by device and shape.

    Returns:
      `[B, T_out, C_out]`, or `[B, C_out, T_out]` with `channels_first`.

    Example:
      >>> so.conv1d(jnp.ones((8, 100, 40)), jnp.ones((5, 40, 64)), stride=2, padding=2).shape
      (8, 50, 64)
    """
    inputs = check(x, kernel, bias, groups, lengths, channels_first)
    window, steps = Window.checked(inputs.kernel.shape[0], stride, dilation), inputs.x.shape[1]
    pads = window.padding(padding, steps if lengths is None else None)
    room = steps + sum(pads) - window.span
    if steps == 0 or (isinstance(room, int) and room < 0):
        raise ValueError(
            f"x has {steps} steps, {steps + sum(pads)} with padding; expected at least 1, and with "
            f"padding at least {window.span}, the length of the dilated kernel"
        )
    out_lengths = (
        None
        if inputs.lengths is None
        else output_lengths(inputs.lengths, window.span, pads, window.stride)
    )
    out_steps = room // window.stride + 1
    return inputs.convolve(
        window, pads[0], out_steps, activation, precision, implementation, out_lengths=out_lengths
    )


def conv_transpose1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    lengths: checks.Integers | None = None,
    channels_first: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """The transposed convolution, with PyTorch's meaning. Other arguments are those of `conv1d`.

    T steps become `(T - 1) * stride + (K - 1) * dilation + 1 - 2 * padding + output_padding`.

    Args:
      kernel: `[K, C_out/groups, C_in]`, or `[C_in, C_out/groups, K]` with `channels_first`.
      padding: how many steps to cut from each end of the output, or `(left, right)`.
      output_padding: steps to add at the end, fewer than `stride` or `dilation`.

    Example:
      >>> x, kernel = jnp.ones((8, 50, 64)), jnp.ones((4, 32, 64))
      >>> so.conv_transpose1d(x, kernel, stride=2, padding=1).shape
      (8, 100, 32)
    """
    inputs = check(x, kernel, bias, groups, lengths, channels_first, transposed=True)
    window, steps = Window.checked(inputs.kernel.shape[0], stride, dilation), inputs.x.shape[1]
    pads = window.transposed_padding(padding, output_padding)
    extra = sum(pads) - window.span - window.stride + 2
    out_steps = 0 if steps == 0 else steps * window.stride + extra
    if steps != 0 and isinstance(out_steps, int) and out_steps < 1:
        raise ValueError(
            f"padding is {padding}, which leaves {out_steps} steps; expected at least 1"
        )
    out_lengths = None
    if inputs.lengths is not None:
        out_lengths = output_lengths(inputs.lengths, window.span, pads, spread=window.stride)
    cut = window.span - 1 - pads[0]
    return inputs.convolve(
        window, cut, out_steps, None, precision, implementation, out_lengths=out_lengths
    )
