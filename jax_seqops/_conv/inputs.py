"""The arguments that all convolutions share, checked and in one layout."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._conv.geometry import Window
from jax_seqops._conv.primitives import convolution_op
from jax_seqops._conv.reference import ACTIVATIONS, Config
from jax_seqops._core import checks, numerics

type Activation = Literal["relu", "silu", "gelu"] | None


@dataclasses.dataclass(frozen=True)
class Inputs:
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
        if 0 in (*self.x.shape[:2], steps):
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
            self.channels_first,
        )
        operands: dict[str, Any] = {"x": self.x, "lengths": self.lengths} | changed
        out = convolution_op(config, implementation, kernel=self.kernel, bias=self.bias, **operands)
        return self.result(out["y"])

    def result(self, rows: jax.Array) -> jax.Array:
        rows = checks.poison_with_nan(self.valid, rows)
        rows = rows.swapaxes(1, 2) if self.channels_first else rows
        return rows if self.batch else rows[0]


def check(
    x: Any,
    kernel: Any,
    bias: Any,
    groups: int,
    lengths: Any,
    channels_first: bool = False,
    transposed: bool = False,
) -> Inputs:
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
    return Inputs(x, kernel, bias, lengths, valid, groups, out_channels, batch, first, transposed)
