"""The public convolutions: argument checks and canonical shapes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_seqops._conv.geometry import Padding, Window, explicit_padding
from jax_seqops._conv.primitives import convolution_op
from jax_seqops._conv.reference import ACTIVATIONS, Config
from jax_seqops._core import checks, numerics

type Activation = Literal["relu", "silu", "gelu"] | None


@dataclasses.dataclass(frozen=True)
class _Inputs:
    """Checked arguments: channels last, with a batch axis."""

    x: jax.Array
    kernel: jax.Array
    bias: jax.Array | None
    lengths: jax.Array | None
    valid: jax.Array | None
    groups: int
    out_channels: int
    batch: tuple[int, ...]
    channels_first: bool
    transposed: bool

    def convolve(
        self,
        window: Window,
        padding: int,
        steps: int,
        activation: Activation,
        precision: lax.PrecisionLike,
        implementation: checks.Implementation,
        **changed: jax.Array | None,
    ) -> jax.Array:
        checks.one_of("activation", activation, tuple(ACTIVATIONS))
        checks.one_of("implementation", implementation, (None, "cuda", "xla"))
        checks.size_limit("the padded input's length", self.x.shape[1] + padding)
        checks.size_limit("the output's length", steps * (1 if self.transposed else window.stride))
        exact = numerics.wants_exact(precision) and self.x.dtype.itemsize >= 4
        if 0 in self.x.shape[:2]:
            return self.result(jnp.zeros((self.x.shape[0], steps, self.out_channels), self.x.dtype))
        config = Config(
            window.stride,
            window.dilation,
            padding,
            self.groups,
            steps,
            self.transposed,
            activation,
            exact,
        )
        operands: dict[str, Any] = {"x": self.x, "lengths": self.lengths} | changed
        out = convolution_op(config, implementation, kernel=self.kernel, bias=self.bias, **operands)
        return self.result(out["y"])

    def result(self, rows: jax.Array) -> jax.Array:
        rows = checks.poison_with_nan(self.valid, rows)
        rows = rows.swapaxes(1, 2) if self.channels_first else rows
        return rows if self.batch else rows[0]


def _check(
    x: Any,
    kernel: Any,
    bias: Any,
    groups: int,
    lengths: Any,
    channels_first: bool = False,
    transposed: bool = False,
) -> _Inputs:
    x, kernel = checks.floats("x", x), checks.floats("kernel", kernel)
    groups = checks.integer("groups", groups, 1)
    first = checks.flag("channels_first", channels_first)
    axes = ["K", "C_out/groups", "C_in"] if transposed else ["K", "C_in/groups", "C_out"]
    meaning = f"[{', '.join(axes[::-1] if first else axes)}]"
    if x.ndim not in (2, 3):
        expected = "[B, C, T] or [C, T]" if first else "[B, T, C] or [T, C]"
        raise ValueError(f"x has shape {x.shape}; expected {expected}")
    if kernel.ndim != 3 or 0 in kernel.shape:
        raise ValueError(f"kernel has shape {kernel.shape}; expected {meaning}, none of them 0")
    given, batch = kernel.shape, x.shape[:-2]
    x = x if batch else x[None]
    if first:
        x, kernel = x.swapaxes(1, 2), kernel.T
    second, third = kernel.shape[1] * groups, kernel.shape[2]
    in_channels, out_channels = (third, second) if transposed else (second, third)
    if x.shape[2] % groups or third % groups:
        raise ValueError(
            f"groups is {groups}; expected a divisor of the {x.shape[2]} input and "
            f"{out_channels} output channels"
        )
    if x.shape[2] != in_channels:
        raise ValueError(
            f"kernel has shape {given}; expected {meaning} for C_in = {x.shape[2]} and "
            f"groups = {groups}"
        )
    checks.size_limit("the batch size", x.shape[0])
    checks.size_limit("the size of kernel", kernel.size)
    if bias is not None:
        bias = checks.floats("bias", bias)
        checks.shape("bias", bias, (out_channels,), "one per output channel")
    lengths, valid = checks.lengths("lengths", lengths, batch, x.shape[1])
    return _Inputs(x, kernel, bias, lengths, valid, groups, out_channels, batch, first, transposed)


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
    inputs = _check(x, kernel, bias, groups, lengths, channels_first)
    window, steps = Window.checked(inputs.kernel.shape[0], stride, dilation), inputs.x.shape[1]
    pads = window.padding(padding, steps if lengths is None else None)
    room = steps + sum(pads) - window.span
    if steps == 0 or (isinstance(room, int) and room < 0):
        raise ValueError(
            f"x has {steps} steps, {steps + sum(pads)} with padding; expected at least 1, and with "
            f"padding at least {window.span}, the length of the dilated kernel"
        )
    out_lengths = None if inputs.lengths is None else window.output_lengths(inputs.lengths, pads)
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
    inputs = _check(x, kernel, bias, groups, lengths, channels_first, transposed=True)
    window, steps = Window.checked(inputs.kernel.shape[0], stride, dilation), inputs.x.shape[1]
    pads, limit = explicit_padding(padding), max(window.stride, window.dilation)
    if checks.integer("output_padding", output_padding, 0) >= limit:
        raise ValueError(
            f"output_padding is {output_padding}; expected less than {limit}, "
            "the larger of stride and dilation"
        )
    extra = window.span - window.stride - sum(pads) + int(output_padding)
    out_steps = 0 if steps == 0 else steps * window.stride + extra
    if steps != 0 and isinstance(out_steps, int) and out_steps < 1:
        raise ValueError(
            f"padding is {padding}, which leaves {out_steps} steps; expected at least 1"
        )
    out_lengths = None
    if inputs.lengths is not None:
        out_lengths = jnp.where(
            inputs.lengths > 0, jnp.maximum(inputs.lengths * window.stride + extra, 0), 0
        )
    return inputs.convolve(
        window, pads[0], out_steps, None, precision, implementation, out_lengths=out_lengths
    )


def _last_inputs(
    extended: jax.Array, size: int, ends: jax.Array | None, first: jax.Array | None
) -> jax.Array:
    """The `size` steps of `extended` before each row's end, with zeros before step `first`."""
    if ends is None:
        ends, last = (
            jnp.full(extended.shape[:1], extended.shape[1], jnp.int32),
            extended[:, extended.shape[1] - size :],
        )
    else:
        last = jax.vmap(lambda row, end: lax.dynamic_slice_in_dim(row, end - size, size))(
            extended, ends
        )
    if first is None:
        return last
    positions = ends[:, None] + jnp.arange(-size, 0, dtype=jnp.int32)[None]
    return jnp.where((positions >= first[:, None])[..., None], last, 0)


def causal_conv1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    state: ArrayLike | None = None,
    *,
    dilation: int = 1,
    groups: int = 1,
    activation: Activation = None,
    lengths: checks.Integers | None = None,
    resets: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """A causal convolution that can run in chunks. Other arguments are those of `conv1d`.

    Args:
      state: the last inputs, `[B, (K-1)*dilation, C_in]`. `None` means zeros.
      resets: `[B, T]` booleans, true at the first step of a new sequence. No tap crosses one.

    Returns:
      `y [B, T, C_out]`, and the state for the next chunk, in the dtype that it came in.

    Example:
      >>> kernel = jnp.ones((4, 1, 16))
      >>> y, state = so.causal_conv1d(jnp.ones((2, 10, 16)), kernel, groups=16)
      >>> y, state = so.causal_conv1d(jnp.ones((2, 1, 16)), kernel, None, state, groups=16)
    """
    inputs = _check(x, kernel, bias, groups, lengths)
    window = Window.checked(inputs.kernel.shape[0], 1, dilation)
    (rows, steps, channels), size = inputs.x.shape, window.span - 1
    if state is None:
        history = jnp.zeros_like(inputs.x, shape=(rows, size, channels))
    else:
        history = checks.floats("state", state)
        checks.shape(
            "state", history, (*inputs.batch, size, channels), "the last (K-1)*dilation inputs"
        )
        history = history.reshape(rows, size, channels)
    extended = jnp.concatenate([history, inputs.x.astype(history.dtype)], axis=1)
    ends = None if inputs.lengths is None else inputs.lengths + size

    # Counted along `extended`, the first input that each step may use.
    starts = first = None
    if resets is not None:
        cuts = checks.booleans(
            "resets", resets, (*inputs.batch, steps), "that of x without its channels"
        )
        cuts = cuts.reshape(rows, steps)
        if inputs.lengths is not None:
            cuts &= numerics.within(inputs.lengths, steps)
        marks = jnp.where(cuts, jnp.arange(steps, dtype=jnp.int32)[None] + size, 0)
        starts, first = lax.cummax(marks, axis=1), marks.max(1, initial=0)

    # Without a state, padding stands in for it, and x need not be copied.
    operands: dict[str, Any] = {"out_lengths": inputs.lengths, "starts": starts}
    if state is not None:
        operands |= {
            "x": jnp.concatenate([history.astype(inputs.x.dtype), inputs.x], axis=1),
            "lengths": ends,
        }
    elif starts is not None:
        operands["starts"] = starts - size
    y = inputs.convolve(
        window,
        size if state is None else 0,
        steps,
        activation,
        precision,
        implementation,
        **operands,
    )
    return y, inputs.result(_last_inputs(extended, size, ends, first))
