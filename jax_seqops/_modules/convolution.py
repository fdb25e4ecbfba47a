"""A convolution module's options and its call, in the terms of `lax.conv_general_dilated`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_seqops._conv import geometry
from jax_seqops._conv.api import conv1d, conv_transpose1d
from jax_seqops._conv.causal import causal_conv1d, causal_conv_transpose1d
from jax_seqops._conv.geometry import Window
from jax_seqops._conv.inputs import Activation
from jax_seqops._conv.reference import ACTIVATIONS
from jax_seqops._core import checks, numerics
from jax_seqops._modules import common

LECUN_NORMAL = jax.nn.initializers.lecun_normal()
_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


def along_time(value: Any) -> Any:
    """Flax and Equinox take one entry per spatial axis."""
    is_wrapped = isinstance(value, Sequence) and not isinstance(value, str) and len(value) == 1
    value = value[0] if is_wrapped else value
    return tuple(value) if isinstance(value, list) else value


def _extended(
    x: jax.Array, lengths: Any, widths: Sequence[int], mode: str
) -> tuple[jax.Array, Any]:
    """Pads each row around its own length, as `jnp.pad` would in that `mode`."""
    if not any(widths):
        return x, lengths
    padding = (0, 0), tuple(widths), (0, 0)
    if lengths is None:
        return jnp.pad(x, padding, mode), None
    lengths, valid = checks.lengths("lengths", lengths, x.shape[:1], x.shape[1])
    assert lengths is not None
    if mode == "constant":
        x = jnp.pad(numerics.zero_padding(x, lengths), padding)
    else:
        at = jnp.arange(-widths[0], x.shape[1] + widths[1], dtype=jnp.int32)[None]
        count = jnp.maximum(lengths, 1)[:, None]
        period = jnp.maximum(2 * count - 2, 1)
        places = {
            "wrap": at % count,
            "edge": jnp.clip(at, 0, count - 1),
            "reflect": jnp.minimum(at % period, -at % period),
        }
        x = jnp.take_along_axis(x, places[mode][..., None], axis=1)
    return x, checks.poison_with_nan(valid, jnp.where(lengths > 0, lengths + sum(widths), 0))


def _rows(name: str, value: Any, batch: tuple[int, ...], axes: int) -> Any:
    """Makes one axis of the `batch` axes, after which `value` has `axes` more."""
    if value is None:
        return None
    array = checks.integers(name, value) if name == "lengths" else jnp.asarray(value)
    if array.ndim != len(batch) + axes or array.shape[: len(batch)] != batch:
        raise ValueError(f"{name} has shape {array.shape}; expected {batch} and {axes} more axes")
    return array.reshape(math.prod(batch), *array.shape[len(batch) :])


@dataclasses.dataclass(frozen=True)
class ConvOptions:
    """Under the names of Flax's `Conv`. A kernel is `[K, C_in/groups, C_out]`."""

    kernel_size: Any
    strides: Any
    padding: Any
    kernel_dilation: Any
    feature_group_count: int = 1
    activation: Activation = None
    dtype: DTypeLike | None = None
    precision: lax.PrecisionLike = None
    implementation: checks.Implementation = None
    input_dilation: Any = 1
    preferred_element_type: DTypeLike | None = None
    padding_mode: str = "constant"
    """As in `jnp.pad`."""

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """From a module's arguments, of which some are options."""
        return cls(
            **{f.name: arguments[f.name] for f in dataclasses.fields(cls) if f.name in arguments}
        )

    def checked(self) -> Self:
        sizes: dict[str, Any] = {
            name: 1 if (value := along_time(getattr(self, name))) is None else value
            for name in ("strides", "kernel_dilation", "input_dilation", "feature_group_count")
        }
        sizes["kernel_size"] = along_time(self.kernel_size)
        sizes = {name: checks.integer(name, value, 1) for name, value in sizes.items()}
        padding = along_time(self.padding)
        if isinstance(padding, str):
            checks.one_of("padding", padding := padding.upper(), self._padding_names())
        else:
            padding = geometry.explicit_padding(padding, None)
        if sizes["input_dilation"] > 1 and isinstance(padding, str):
            raise ValueError(f"padding is {padding!r}; expected numbers, with an input_dilation")
        checks.one_of("activation", self.activation, tuple(ACTIVATIONS))
        return dataclasses.replace(self, padding=padding, **sizes)

    def kernel_shape(self, in_features: int, out_features: int) -> tuple[int, int, int]:
        groups = self.feature_group_count
        if (
            checks.integer("in_features", in_features, 1) % groups
            or checks.integer("out_features", out_features, 1) % groups
        ):
            raise ValueError(
                f"feature_group_count is {groups}; expected a divisor of the {in_features} input "
                f"and {out_features} output features"
            )
        return self.kernel_size, in_features // groups, out_features

    def output_lengths(self, lengths: checks.Integers) -> jax.Array:
        (stride, spread), rows = self._stride_and_spread(), geometry.any_lengths(lengths)
        # Whatever the length, "SAME" gives as many steps as it does with the padding for one.
        return geometry.output_lengths(rows, self._window().span, self._pads(1), stride, spread)

    def initial_state(self, input_shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
        self._require_causal()
        *batch, channels = common.step_shape(input_shape)
        steps = (self._window().span - 1) // self._stride_and_spread()[1]
        return jnp.zeros((*batch, steps, channels), dtype)

    def run(
        self,
        x: Any,
        kernel: jax.Array,
        bias: jax.Array | None,
        state: Any,
        lengths: Any,
        resets: Any,
        return_state: bool,
    ) -> Any:
        """`x` has any number of batch axes. With a `state` or `return_state`, gives a pair."""
        x, kernel = common.promote(x, (kernel, bias), self.dtype), self._usual(kernel)
        if x.ndim < 2:
            raise ValueError(f"x has shape {x.shape}; expected [..., T, features]")
        result_dtype, batch = self.preferred_element_type or x.dtype, x.shape[:-2]
        if jnp.dtype(result_dtype).itemsize > x.dtype.itemsize:
            x, kernel = x.astype(result_dtype), numerics.as_operand(kernel, x.dtype)
        x, lengths = _rows("x", x, batch, 2), _rows("lengths", lengths, batch, 0)
        gives_state = checks.flag("return_state", return_state) or state is not None
        if gives_state or resets is not None:
            self._require_causal()
            state, resets = _rows("state", state, batch, 2), _rows("resets", resets, batch, 1)
            y, state = self._stream(x, kernel, bias, state, lengths=lengths, resets=resets)
        else:
            y = self._whole(x, kernel, bias, lengths)
        y = y.reshape(*batch, *y.shape[1:]).astype(result_dtype)
        return (y, state.reshape(*batch, *state.shape[1:])) if gives_state else y

    def _padding_names(self) -> tuple[str, ...]:
        return "SAME", "SAME_LOWER", "VALID", "CAUSAL", *_MODES

    def _usual(self, kernel: jax.Array) -> jax.Array:
        """The module's kernel as `lax.conv_general_dilated` would take it."""
        return kernel

    def _window(self) -> Window:
        return Window.checked(self.kernel_size, self.strides, self.kernel_dilation)

    def _stride_and_spread(self) -> tuple[int, int]:
        return self.strides, self.input_dilation

    def _pads(self, steps: int | None) -> tuple[int, int]:
        """Around the spread-out input. `steps` is as in `Window.padding`."""
        window = self._window()
        if not isinstance(self.padding, str):
            return geometry.explicit_padding(self.padding, None)
        if self.padding in _MODES:
            return (window.span - 1) // 2, window.span // 2
        left, right = window.padding(self.padding.removesuffix("_LOWER"), steps)
        return (right, left) if self.padding == "SAME_LOWER" else (left, right)

    def _require_causal(self) -> None:
        if self.padding != "CAUSAL" or self.padding_mode != "constant":
            raise ValueError(
                f'padding is {self.padding!r}; expected "CAUSAL", with zeros, for a state or resets'
            )

    def _shared(self) -> dict[str, Any]:
        names = "precision", "implementation"
        return {"groups": self.feature_group_count} | {name: getattr(self, name) for name in names}

    def _stream(
        self, x: Any, kernel: Any, bias: Any, state: Any, **masks: Any
    ) -> tuple[jax.Array, jax.Array]:
        window = {"stride": self.strides, "dilation": self.kernel_dilation}
        return causal_conv1d(
            x, kernel, bias, state, activation=self.activation, **window, **masks, **self._shared()
        )

    def _for_transposed(self, kernel: jax.Array) -> jax.Array:
        """The kernel with which `conv_transpose1d` does the same."""
        by_group = kernel[::-1].reshape(*kernel.shape[:2], self.feature_group_count, -1)
        return lax.collapse(by_group.transpose(0, 3, 2, 1), 2)

    def _whole(self, x: jax.Array, kernel: jax.Array, bias: Any, lengths: Any) -> jax.Array:
        (stride, spread), span = self._stride_and_spread(), self._window().span
        pads: Sequence[int] = self._pads(x.shape[1] if lengths is None else None)
        if (mode := _MODES.get(self.padding, self.padding_mode)) != "constant":
            widths = [max(pad, 0) // spread for pad in pads]
            x, lengths = _extended(x, lengths, widths, mode)
            pads = [pad - width * spread for pad, width in zip(pads, widths, strict=True)]
        options = self._shared() | {"dilation": self.kernel_dilation, "lengths": lengths}
        if spread == 1 and not any(isinstance(pad, int) and pad < 0 for pad in pads):
            # Only by its name can the padding depend on a symbolic length.
            by_name = self.padding == "SAME" and mode == "constant" and stride > 1
            padding = "SAME" if by_name else pads
            return conv1d(
                x,
                kernel,
                bias,
                stride=stride,
                padding=padding,
                activation=self.activation,
                **options,
            )

        # A transposed convolution cuts its output. To lengthen that, its input gets more zeros.
        widths = [-(min(span - 1 - pad, 0) // spread) for pad in pads]
        x, options["lengths"] = _extended(x, lengths, widths, "constant")
        cuts = [span - 1 - pad + width * spread for pad, width in zip(pads, widths, strict=True)]
        y = conv_transpose1d(
            x, self._for_transposed(kernel), bias, stride=spread, padding=cuts, **options
        )
        return ACTIVATIONS[self.activation](y[:, ::stride])


@dataclasses.dataclass(frozen=True)
class TransposedOptions(ConvOptions):
    """As Flax's `ConvTranspose`, whose `strides` spread the input out."""

    transpose_kernel: bool = False

    def kernel_shape(self, in_features: int, out_features: int) -> tuple[int, int, int]:
        taps, inputs, outputs = super().kernel_shape(in_features, out_features)
        return (taps, outputs, inputs) if self.transpose_kernel else (taps, inputs, outputs)

    def _padding_names(self) -> tuple[str, ...]:
        return "SAME", "VALID", "CAUSAL", "CIRCULAR"

    def _usual(self, kernel: jax.Array) -> jax.Array:
        return kernel[::-1].mT if self.transpose_kernel else kernel

    def _stride_and_spread(self) -> tuple[int, int]:
        return 1, self.strides

    def _pads(self, steps: int | None) -> tuple[int, int]:
        if not isinstance(self.padding, str):
            return super()._pads(steps)
        reach, stride = self._window().span - 1, self.strides
        # With these, T steps become T * stride. The whole output has `overhang` more.
        total, overhang = reach + stride - 1, max(reach + 1 - stride, 0)
        cut = {"SAME": overhang // 2, "CIRCULAR": (overhang + self.transpose_kernel) // 2}
        left = reach - cut.get(self.padding, 0)
        return left, total - left + overhang * (self.padding == "VALID")

    def _stream(
        self, x: Any, kernel: Any, bias: Any, state: Any, **masks: Any
    ) -> tuple[jax.Array, jax.Array]:
        if self.kernel_dilation > 1:
            raise ValueError(
                f"kernel_dilation is {self.kernel_dilation}; expected 1, for a state or resets"
            )
        return causal_conv_transpose1d(
            x,
            self._for_transposed(kernel),
            bias,
            state,
            stride=self.strides,
            **masks,
            **self._shared(),
        )
