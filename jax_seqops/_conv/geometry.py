"""Padding and output lengths of convolutions."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_seqops._core import checks

type Padding = str | int | Sequence[int]


def explicit_padding(padding: Any, least: int | None = 0) -> tuple[int, int]:
    pair = (padding, padding) if isinstance(padding, numbers.Integral) else padding
    if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
        raise TypeError(f"padding is {padding!r}; expected an integer or a pair (left, right)")
    return checks.integer("padding", pair[0], least), checks.integer("padding", pair[1], least)


@dataclasses.dataclass(frozen=True)
class Window:
    """How a kernel moves over its input."""

    stride: int
    dilation: int
    span: int
    """From the first tap to the last, inclusive."""

    @classmethod
    def checked(cls, kernel_size: int, stride: int, dilation: int) -> "Window":
        stride, dilation = (
            checks.integer("stride", stride, 1),
            checks.integer("dilation", dilation, 1),
        )
        span = (checks.integer("kernel_size", kernel_size, 1) - 1) * dilation + 1
        checks.size_limit("the dilated kernel's length", max(span, dilation), 2**22)
        checks.size_limit("stride", stride, 2**22)
        return cls(stride, dilation, span)

    def padding(self, padding: Padding, steps: int | None) -> tuple[int, int]:
        """`(left, right)` for an input of `steps`. `None` means that rows have own lengths."""
        if not isinstance(padding, str):
            return explicit_padding(padding)
        checks.one_of("padding", padding.upper(), ("VALID", "SAME", "CAUSAL"))
        if padding.upper() != "SAME":
            return (self.span - 1 if padding.upper() == "CAUSAL" else 0), 0
        total = self.span - 1
        if self.stride > 1:
            if steps is None:
                raise ValueError(
                    f'padding is "SAME", which with stride {self.stride} would differ from row to '
                    f"row by lengths; expected explicit padding, "
                    f"such as {total // 2, -(-total // 2)}"
                )
            total = jax.core.max_dim(total - (steps - 1) % self.stride, 0)
        return total // 2, total - total // 2

    def transposed_padding(self, padding: Any, output_padding: int) -> tuple[int, int]:
        """The padding of the convolution that a transposed one is, over its spread-out input."""
        (left, right), limit = explicit_padding(padding), max(self.stride, self.dilation)
        if checks.integer("output_padding", output_padding, 0) >= limit:
            raise ValueError(
                f"output_padding is {output_padding}; expected less than {limit}, "
                "the larger of stride and dilation"
            )
        return self.span - 1 - left, self.span - 1 - right + int(output_padding)


def output_lengths(
    lengths: jax.Array, span: int, padding: tuple[int, int], stride: int = 1, spread: int = 1
) -> jax.Array:
    """For an input whose steps are first moved `spread` apart. A negative length gives -1."""
    room = (lengths - 1) * spread + (1 + sum(padding) - span)
    return jnp.where((lengths > 0) & (room >= 0), room // stride + 1, jnp.clip(lengths, -1, 0))


def any_lengths(lengths: checks.Integers) -> jax.Array:
    """Of any shape. A negative one is an error, unless it is traced."""
    given = checks.integers("lengths", lengths)
    values = checks.to_int32(given)
    if isinstance(values, np.ndarray) and (values < 0).any():
        raise ValueError(
            f"lengths holds {given[values < 0][0]}; expected values from 0 to 2^31 - 1"
        )
    return jnp.asarray(values)


def conv1d_output_lengths(
    lengths: checks.Integers,
    kernel_size: int,
    *,
    stride: int = 1,
    padding: Padding = "VALID",
    dilation: int = 1,
) -> jax.Array:
    """The lengths that `conv1d` makes of `lengths`, of any shape.

    An empty or too short one gives 0. A negative length is an error, or gives -1 when traced.

    Example:
      >>> so.conv1d_output_lengths([100, 37, 0], 5, stride=2, padding=2).tolist()
      [50, 19, 0]
    """
    window = Window.checked(kernel_size, stride, dilation)
    # "SAME" gives as many steps as "CAUSAL", which pads all rows alike.
    is_same = isinstance(padding, str) and padding.upper() == "SAME"
    pads = window.padding("CAUSAL" if is_same else padding, None)
    return output_lengths(any_lengths(lengths), window.span, pads, window.stride)


def conv_transpose1d_output_lengths(
    lengths: checks.Integers,
    kernel_size: int,
    *,
    stride: int = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int = 0,
    dilation: int = 1,
) -> jax.Array:
    """The lengths that `conv_transpose1d` makes of `lengths`, as in `conv1d_output_lengths`.

    Example:
      >>> so.conv_transpose1d_output_lengths([50, 19, 0], 4, stride=2, padding=1).tolist()
      [100, 38, 0]
    """
    window = Window.checked(kernel_size, stride, dilation)
    pads = window.transposed_padding(padding, output_padding)
    return output_lengths(any_lengths(lengths), window.span, pads, spread=window.stride)
