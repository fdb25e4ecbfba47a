"""Equinox modules. They need the `equinox` extra."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_seqops._conv import geometry
from jax_seqops._conv.inputs import Activation
from jax_seqops._core import checks
from jax_seqops._modules import recurrent
from jax_seqops._modules.convolution import ConvOptions, TransposedOptions, along_time
from jax_seqops._rnn.weights import (
    Cell,
    Nonlinearity,
    Params,
    RNNWeights,
    State,
    check_params,
    init_rnn,
)

__all__ = ["GRU", "LSTM", "RNN", "Conv1d", "ConvTranspose1d"]

type _Size = int | Sequence[int]

_MODES = {"ZEROS": "constant", "REFLECT": "reflect", "REPLICATE": "edge", "CIRCULAR": "wrap"}


class _Recurrent(eqx.Module):
    cell: ClassVar[Cell]
    params: Params
    inference: bool
    options: recurrent.CallOptions = eqx.field(static=True)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        proj_size: int = 0,
        skip_input: bool = False,
        nonlinearity: Nonlinearity = "tanh",
        reset_after: bool = True,
        forget_bias: float | None = None,
        cell_clip: float | None = None,
        reverse: bool = False,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        precision: lax.PrecisionLike = None,
        implementation: checks.Implementation = None,
        inference: bool = False,
        key: jax.Array,
    ) -> None:
        """The options are those of `init_rnn` and `lstm`. `dtype` is that of the weights."""
        self.params = init_rnn(
            key,
            self.cell,
            input_size,
            hidden_size,
            num_layers=num_layers,
            bidirectional=bidirectional,
            use_bias=use_bias,
            proj_size=proj_size,
            skip_input=skip_input,
            nonlinearity=nonlinearity,
            reset_after=reset_after,
            forget_bias=forget_bias,
            dtype=dtype or jnp.result_type(float),
        )
        self.inference = inference
        self.options = recurrent.CallOptions(
            dropout_rate, cell_clip, reverse, time_major, None, precision, implementation
        ).checked(self.params)

    @classmethod
    def from_params(cls, params: Sequence[RNNWeights], **options: Any) -> Self:
        """A module that holds `params`, such as those from `jax_seqops.interop`.

        `options` are any of `dropout_rate`, `cell_clip`, `reverse`, `time_major`, `precision`,
        `implementation` and `inference`.
        """
        params = check_params(params, cls.cell)
        known = {"inference", *(f.name for f in dataclasses.fields(recurrent.CallOptions))}
        for name in options.keys() - (known - {"dtype"}):
            raise TypeError(f"{name} is given; expected only options that params does not hold")
        key = jax.random.key(0)
        blank = eqx.filter_eval_shape(cls, 1, 1, num_layers=len(params), key=key, **options)
        return eqx.tree_at(lambda module: module.params, blank, params)

    def initialize_carry(self, input_shape: Sequence[int]) -> State:
        """A zero state for steps of `input_shape`, which is `(I,)` or `(B, I)`."""
        return recurrent.state_for(self.params, input_shape)

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: checks.Integers | None = None,
        resets: ArrayLike | None = None,
        key: jax.Array | None = None,
        inference: bool | None = None,
    ) -> tuple[jax.Array, Any]:
        """Takes `x [T, I]` or `[B, T, I]`. Returns `y` and the last state. `key` is for dropout."""
        keeps = self.inference if inference is None else inference
        drops = self.options.dropout_rate > 0 and not keeps
        if drops and key is None:
            raise ValueError("key is None; expected a key for dropout, or inference=True")
        return self.options.run(self.params, x, state, lengths, resets, key if drops else None)


class LSTM(_Recurrent):
    """A stack of LSTM layers. Its state is `(h, c)`, each `[layers*D, H]` for one example.

    Example:
      >>> layer = jax_seqops.equinox.LSTM(40, 128, key=jax.random.key(0))
      >>> y, (h, c) = jax.vmap(layer)(jnp.ones((2, 100, 40)))
    """

    cell: ClassVar[Cell] = "lstm"


class GRU(_Recurrent):
    """A stack of GRU layers. Its state is `h [layers*D, H]` for one example.

    Example:
      >>> y, h = jax_seqops.equinox.GRU(40, 128, key=jax.random.key(0))(jnp.ones((100, 40)))
    """

    cell: ClassVar[Cell] = "gru"


class RNN(_Recurrent):
    """A stack of plain recurrent layers. Its state is `h [layers*D, H]` for one example.

    Example:
      >>> y, h = jax_seqops.equinox.RNN(40, 128, key=jax.random.key(0))(jnp.ones((100, 40)))
    """

    cell: ClassVar[Cell] = "rnn"


class _Convolution(eqx.Module):
    weight: jax.Array
    bias: jax.Array | None
    options: ConvOptions = eqx.field(static=True)
    channels_first: bool = eqx.field(static=True)

    def __init__(
        self,
        options: ConvOptions,
        channels: tuple[int, int],
        use_bias: bool,
        dtype: DTypeLike | None,
        channels_first: bool,
        key: jax.Array,
    ) -> None:
        self.options, self.channels_first = options.checked(), channels_first
        shape = self.options.kernel_shape(*channels)[::-1]
        bound, (first, second) = 1 / math.sqrt(shape[1] * shape[2]), jax.random.split(key)

        def draw(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return jax.random.uniform(key, shape, dtype or float, -bound, bound)

        self.weight = draw(first, shape)
        self.bias = draw(second, (shape[0], 1)) if use_bias else None

    def __call__(
        self,
        x: ArrayLike,
        state: ArrayLike | None = None,
        *,
        lengths: checks.Integers | None = None,
        resets: ArrayLike | None = None,
        return_state: bool = False,
        key: jax.Array | None = None,
    ) -> Any:
        """Takes `x [..., C, T]`. Returns `y`, or `(y, state)` if it got a state.

        With `padding="CAUSAL"`, `state` and `resets` are those of `causal_conv1d`. `return_state`
        asks for the pair even where `state` is `None`. `key` is not used.
        """

        def swapped(array: Any) -> Any:
            return jnp.matrix_transpose(array) if self.channels_first else array

        bias = None if self.bias is None else self.bias[:, 0]
        found = self.options.run(
            swapped(x), self.weight.T, bias, state, lengths, resets, return_state
        )
        return (swapped(found[0]), found[1]) if isinstance(found, tuple) else swapped(found)

    def initialize_carry(self, input_shape: Sequence[int]) -> jax.Array:
        """A zero state for steps of `input_shape`, which is `(C,)` or `(B, C)`."""
        return self.options.initial_state(input_shape, self.weight.dtype)

    def output_lengths(self, lengths: checks.Integers) -> jax.Array:
        """The lengths of this layer's outputs for inputs of `lengths`."""
        return self.options.output_lengths(lengths)


def _mode(padding_mode: str, names: Sequence[str]) -> str:
    checks.one_of("padding_mode", str(padding_mode).upper(), names)
    return _MODES[padding_mode.upper()]


class Conv1d(_Convolution):
    """`conv1d` with the arguments, parameters and results of `equinox.nn.Conv1d`.

    It also takes `padding="CAUSAL"` and any batch axes. With `channels_first=False` its data is
    `[..., T, C]`, like the recurrent layers', which spares two transpositions.

    Example:
      >>> layer = jax_seqops.equinox.Conv1d(40, 64, 5, stride=2, padding=2, key=jax.random.key(0))
      >>> layer(jnp.ones((40, 100))).shape
      (64, 50)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Size,
        stride: _Size = 1,
        padding: Any = 0,
        dilation: _Size = 1,
        groups: int = 1,
        use_bias: bool = True,
        padding_mode: str = "ZEROS",
        dtype: DTypeLike | None = None,
        *,
        activation: Activation = None,
        channels_first: bool = True,
        precision: lax.PrecisionLike = None,
        implementation: checks.Implementation = None,
        key: jax.Array,
    ) -> None:
        options = ConvOptions(
            *(kernel_size, stride, padding, dilation, groups, activation),
            precision=precision,
            implementation=implementation,
            padding_mode=_mode(padding_mode, tuple(_MODES)),
        )
        super().__init__(options, (in_channels, out_channels), use_bias, dtype, channels_first, key)


def _transposed_padding(window: geometry.Window, padding: Any, output_padding: int) -> Any:
    """Equinox cuts its padding from the output, as PyTorch does, and Flax adds it to the input."""
    name = padding.upper() if isinstance(padding, str) else None
    checks.one_of("padding", name, (None, "SAME", "SAME_LOWER", "VALID", "CAUSAL"))
    if name is None or name == "VALID":
        return window.transposed_padding(0 if name else padding, output_padding)
    if name == "CAUSAL":
        if output_padding:
            raise ValueError(f'output_padding is {output_padding}; expected 0 with "CAUSAL"')
        return name
    excess = window.span - window.stride + output_padding
    left = (max(excess, 0) + (name == "SAME_LOWER")) // 2
    return window.transposed_padding((left, max(excess, 0) - left), max(-excess, 0))


class ConvTranspose1d(_Convolution):
    """A transposed convolution with the arguments and results of `equinox.nn.ConvTranspose1d`.

    It has that one's parameters, and adds what `Conv1d` does.

    Example:
      >>> layer = jax_seqops.equinox.ConvTranspose1d(64, 32, 4, 2, padding=1, key=jax.random.key(0))
      >>> layer(jnp.ones((64, 50))).shape
      (32, 100)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Size,
        stride: _Size = 1,
        output_padding: _Size = 0,
        padding: Any = 0,
        dilation: _Size = 1,
        groups: int = 1,
        use_bias: bool = True,
        padding_mode: str = "ZEROS",
        dtype: DTypeLike | None = None,
        *,
        channels_first: bool = True,
        precision: lax.PrecisionLike = None,
        implementation: checks.Implementation = None,
        key: jax.Array,
    ) -> None:
        window = geometry.Window.checked(*map(along_time, (kernel_size, stride, dilation)))
        pads = _transposed_padding(window, along_time(padding), along_time(output_padding))
        options = TransposedOptions(
            *(kernel_size, stride, pads, dilation, groups),
            precision=precision,
            implementation=implementation,
            padding_mode=_mode(padding_mode, ("ZEROS", "CIRCULAR")),
        )
        super().__init__(options, (in_channels, out_channels), use_bias, dtype, channels_first, key)
