"""Chooses and calls the convolution kernels. `cpp/conv/kernels/arguments.h` has their terms."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._conv.reference import Config
from jax_seqops._core import extension, numerics
from jax_seqops._core.ffi import Launcher, Shared
from jax_seqops._core.layout import Arrays, Result

# A weight gradient is cut into about this many blocks: two at once on each SM of a large card.
_WEIGHT_BLOCKS = 264
# Up to here, a few input channels are laid out as windows.
_MOST_WINDOW = 512


def _vector_width(x: jax.Array) -> int:
    return extension.kernels().vector_bytes // x.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The passes of one convolution. Subclasses fit the operands to their kernels."""

    config: Config
    launch: Launcher
    kernel: jax.Array
    """In the compute dtype."""
    input_lengths: jax.Array | None
    output_lengths: jax.Array | None
    starts: jax.Array | None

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
        raise NotImplementedError

    def weight_gradients(
        self, inputs: jax.Array, outputs: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The kernel's gradient, and the sum of `outputs` over its positions, in float32."""
        raise NotImplementedError

    def copied_per_position(self) -> int:
        """How many elements a pass copies for each output position, to fit the kernels."""
        return 0

    def gradients(self, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
        """Of the input, kernel and bias of a convolution that is not transposed."""
        return *self.cross(dy, x.shape[1], transposed=True), *self.weight_gradients(x, dy)

    def _call(
        self,
        handler: str,
        x: jax.Array,
        others: list[Any],
        results: list[Result | None],
        **attributes: Any,
    ) -> list[Any]:
        """An attribute of `None` is left out."""
        config = self.config
        common = {
            name: getattr(config, name) for name in ("stride", "dilation", "padding", "exact")
        }
        # "bands" is what released programs call the groups.
        attributes = common | {"taps": self.kernel.shape[0], "bands": config.groups} | attributes
        return self.launch(
            handler,
            [x, self.input_lengths, self.output_lengths, self.starts, *others],
            results,
            {name: value for name, value in attributes.items() if value is not None},
        )

    def _pass(
        self,
        handler: str,
        x: jax.Array,
        shape: tuple[int, int],
        weights: jax.Array | None,
        *,
        transposed: bool,
        bias: jax.Array | None = None,
        activation: str | None = None,
        save: bool = False,
    ) -> list[jax.Array]:
        written = Result(shape, x.dtype)
        others = [Shared(weights), Shared(None if bias is None else bias.astype(jnp.float32))]
        outputs = self._call(
            handler,
            x,
            others,
            [written, written if save else None],
            transposed=transposed,
            activation=activation or "",
        )
        return [y for y in outputs if y is not None]

    def _partial_sums(
        self, outputs: jax.Array, rows: int, tiles: int, least_positions: int
    ) -> Result:
        """For a kernel that covers `rows` of one instance's weights with `tiles` blocks."""
        positions, instances = outputs.shape[0] * outputs.shape[1], self.launch.instances
        tiles *= max(instances // self.launch.devices, 1) if isinstance(instances, int) else 1
        most = positions // least_positions if isinstance(positions, int) else _WEIGHT_BLOCKS
        # More splits even out the last wave, but take longer to add up.
        counts = range(1, max(1, min(most, 4 * _WEIGHT_BLOCKS // tiles)) + 1)
        splits = min(counts, key=lambda n: math.ceil(n * tiles / _WEIGHT_BLOCKS) * (most / n + 1))
        return Result((splits, rows + 1, outputs.shape[2]), jnp.float32, shared=True)


class Dense(Kernels):
    """On tensor cores. A group's channels are padded to whole vector accesses, or for a pass that
    fits the narrow kernels to an even number."""

    channels_first = False

    def _by_group(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.config.groups, x.shape[-1] // self.config.groups)

    def _pad(self, x: jax.Array, multiple: int) -> jax.Array:
        split = self._by_group(x)
        padded = numerics.pad_axis(split, -1, numerics.round_up(split.shape[-1], multiple))
        return lax.collapse(padded, x.ndim - 1)

    def _trim(self, x: jax.Array, channels: int) -> jax.Array:
        return lax.collapse(self._by_group(x)[..., :channels], x.ndim - 1)

    def _narrow_layer(self) -> Any:
        if self.kernel.dtype.itemsize != 2 or self.starts is not None:
            return None
        config, (taps, inputs, groups, outputs) = self.config, self._by_group(self.kernel).shape
        channels = (numerics.round_up(n, 2) for n in (inputs, outputs))
        return extension.kernels().ConvLayer(
            taps, config.stride, config.dilation, groups, *channels, self.channels_first
        )

    def is_narrow(self, transposed: bool) -> bool:
        layer = self._narrow_layer()
        return bool(layer) and extension.kernels().conv_fits_narrow(layer, transposed)

    def narrow_weight_blocks(self) -> int:
        """0 if the weight gradient does not fit the narrow kernel."""
        layer = self._narrow_layer()
        return extension.kernels().conv_narrow_weight_blocks(layer) if layer else 0

    def is_all_narrow(self) -> bool:
        return self.is_narrow(False) and self.is_narrow(True) and self.narrow_weight_blocks() > 0

    def _multiple(self, narrow: bool) -> int:
        return 2 if narrow else _vector_width(self.kernel)

    def copied_per_position(self) -> int:
        _, inputs, groups, outputs = self._by_group(self.kernel).shape
        multiple = self._multiple(self.is_all_narrow())
        inputs, outputs = (
            numerics.round_up(n, multiple) if n % multiple else 0 for n in (inputs, outputs)
        )
        return groups * (inputs * self.config.stride + outputs)

    def cross(self, x: jax.Array, steps: int, **options: Any) -> list[jax.Array]:
        _, inputs, groups, outputs = self._by_group(self.kernel).shape
        channels = inputs if options["transposed"] else outputs
        multiple = self._multiple(self.is_narrow(options["transposed"]))
        weights = self._pad(self.kernel, multiple)
        weights = numerics.pad_axis(weights, 1, numerics.round_up(inputs, multiple))
        if options.get("bias") is not None:
            options["bias"] = self._pad(options["bias"], multiple)
        shape = steps, groups * numerics.round_up(channels, multiple)
        written = self._pass("conv_dense", self._pad(x, multiple), shape, weights, **options)
        return [self._trim(y, channels) for y in written]

    def weight_gradients(
        self, inputs: jax.Array, outputs: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        taps, c_in, groups, c_out = self._by_group(self.kernel).shape
        tiles = self.narrow_weight_blocks()
        multiple = self._multiple(tiles > 0)
        inputs, outputs = self._pad(inputs, multiple), self._pad(outputs, multiple)
        rows = taps * inputs.shape[2] // groups
        tiles = tiles or groups * extension.kernels().conv_dense_weight_blocks(
            rows, c_out, self.starts is not None
        )
        sums = self._partial_sums(outputs, rows, tiles, 512)
        (total,) = self._call("conv_dense_weights", inputs, [outputs], [sums])
        total = self._trim(total, c_out)
        d_kernel = total[:, :-1].sum(0).reshape(taps, -1, groups * c_out)[:, :c_in]
        return d_kernel, total[:, -1].sum(0)


class Depthwise(Kernels):
    """For one channel per group on both sides."""

    def cross(self, x: jax.Array, steps: int, **options: Any) -> list[jax.Array]:
        return self._pass("conv_depthwise", x, (steps, x.shape[2]), self.kernel, **options)

    def weight_blocks(self) -> int:
        taps, _, channels = self.kernel.shape
        size = self.kernel.dtype.itemsize
        return extension.kernels().conv_depthwise_weight_blocks(taps, channels, size)

    def _sum(
        self,
        inputs: jax.Array,
        outputs: jax.Array,
        *others: jax.Array | None,
        **attributes: Any,
    ) -> tuple[Any, ...]:
        """`others` starts with the kernel, or with `None` if the input gradient is not wanted."""
        results = [
            self._partial_sums(outputs, self.kernel.shape[0], self.weight_blocks(), 128),
            None if others[0] is None else Result(inputs.shape[1:], inputs.dtype),
        ]
        total, d_inputs = self._call(
            "conv_depthwise_weights", inputs, [outputs, *map(Shared, others)], results, **attributes
        )
        return d_inputs, total[:, :-1, None].sum(0), total[:, -1].sum(0)

    def weight_gradients(
        self, inputs: jax.Array, outputs: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return self._sum(inputs, outputs, None)[1:]

    def gradients(self, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
        return self._sum(x, dy, self.kernel)

    def activated_gradients(
        self, x: jax.Array, dy: jax.Array, bias: jax.Array | None
    ) -> tuple[jax.Array, ...]:
        """Goes back through the activation too, where `fuses_activation_gradient`."""
        bias = None if bias is None else bias.astype(jnp.float32)
        # Given a stride, an extension that knows no activation here would run without it.
        return self._sum(x, dy, self.kernel, bias, activation=self.config.activation, stride=None)


class FewChannels(Kernels):
    """Lays out each output position's window, over which the convolution has a single tap.

    A pass that fits the narrow kernels needs no windows. A single channel would leave seven eighths
    of their MMAs empty.
    """

    def _direct(self) -> Dense | None:
        return Dense(**vars(self)) if self.kernel.shape[1] > 1 else None

    def _product(self) -> Dense:
        config = dataclasses.replace(self.config, stride=1, dilation=1, padding=0)
        rows = lax.collapse(self.kernel, 0, 2)
        kernel = numerics.pad_axis(rows, 0, numerics.round_up(rows.shape[0], 8))[None]
        return Dense(config, self.launch, kernel, self.output_lengths, self.output_lengths, None)

    def _windows(self, inputs: jax.Array, steps: int) -> jax.Array:
        shape = steps, self._product().kernel.shape[1]
        return self._pass("conv_windows", inputs, shape, None, transposed=False)[0]

    def copied_per_position(self) -> int:
        if (direct := self._direct()) and direct.is_all_narrow():
            return direct.copied_per_position()
        product = self._product()
        return product.kernel.shape[1] + product.copied_per_position()

    def cross(self, x: jax.Array, steps: int, **options: Any) -> list[jax.Array]:
        taps, inputs, outputs = self.kernel.shape
        size = x.dtype.itemsize
        shallow = extension.kernels().conv_fits_shallow(taps * inputs * size, outputs * size)
        if not options["transposed"] and shallow:
            return self._pass("conv_shallow", x, (steps, outputs), self.kernel, **options)
        if (direct := self._direct()) and direct.is_narrow(options["transposed"]):
            return direct.cross(x, steps, **options)
        if not options["transposed"]:
            return self._product().cross(self._windows(x, steps), steps, **options)
        (windows,) = self._product().cross(x, x.shape[1], transposed=True)
        return self._pass("conv_windows", windows, (steps, self.kernel.shape[1]), None, **options)

    def weight_gradients(
        self, inputs: jax.Array, outputs: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if (direct := self._direct()) and direct.narrow_weight_blocks():
            return direct.weight_gradients(inputs, outputs)
        d_kernel, total = self._product().weight_gradients(
            self._windows(inputs, outputs.shape[1]), outputs
        )
        taps, channels, _ = self.kernel.shape
        return d_kernel[0, : taps * channels].reshape(self.kernel.shape), total


def _is_depthwise(config: Config, kernel_shape: tuple[int, ...]) -> bool:
    _, inputs, outputs = kernel_shape
    fits = extension.kernels().conv_fits_depthwise(config.stride, config.dilation)
    return inputs == 1 and outputs == config.groups and fits


def fuses_activation_gradient(config: Config, kernel_shape: tuple[int, ...]) -> bool:
    """Whether the gradient's kernel computes the activation's input again, so none is saved."""
    taps, _, channels = kernel_shape
    if config.activation is None or not _is_depthwise(config, kernel_shape):
        return False
    return extension.kernels().conv_fuses_activation(taps, config.stride, channels)


def choose(config: Config, launch: Launcher, operands: Arrays) -> Kernels:
    """The kernels for a convolution."""
    x, kernel = operands["x"], operands["kernel"].astype(operands["x"].dtype)
    taps, inputs, _ = kernel.shape
    kind: type[Kernels] = Dense
    if _is_depthwise(config, kernel.shape):
        kind = Depthwise
    elif config.groups == 1 and inputs < _vector_width(x) and 1 < taps <= _MOST_WINDOW // inputs:
        kind = FewChannels
    lengths = [operands.get("lengths"), operands.get("out_lengths")]
    input_lengths, output_lengths = lengths[:: -1 if config.transposed else 1]
    return kind(config, launch, kernel, input_lengths, output_lengths, operands.get("starts"))
