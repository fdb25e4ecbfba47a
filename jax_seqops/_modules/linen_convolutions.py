"""The convolution modules of `jax_seqops.linen`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_seqops._conv.inputs import Activation
from jax_seqops._core import checks
from jax_seqops._modules import flax_convolutions
from jax_seqops._modules.common import Initializer
from jax_seqops._modules.convolution import LECUN_NORMAL, ConvOptions, TransposedOptions

type _Size = int | Sequence[int] | None


class _Convolution(linen.Module):
    """A subclass has the fields."""

    @linen.nowrap
    def _options(self) -> ConvOptions:
        raise NotImplementedError

    @linen.compact
    def __call__(
        self,
        x: ArrayLike,
        state: ArrayLike | None = None,
        *,
        lengths: checks.Integers | None = None,
        resets: ArrayLike | None = None,
        return_state: bool = False,
    ) -> Any:
        """Takes `x [..., T, C]`. Returns `y`, or `(y, state)` if it got a state.

        With `padding="CAUSAL"`, `state` and `resets` are those of `causal_conv1d`. `return_state`
        asks for the pair even where `state` is `None`.
        """
        options, x = self._options(), jnp.asarray(x)
        if x.ndim < 2:
            raise ValueError(f"x has shape {x.shape}; expected [..., T, features]")
        shape = options.kernel_shape(x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        arrays = x, flax_convolutions.masked(kernel, self.mask), bias
        if self.promote_dtype:
            arrays = self.promote_dtype(*arrays, dtype=self.dtype)
        return options.run(*arrays, state, lengths, resets, return_state)

    @linen.nowrap
    def initialize_carry(self, rng: jax.Array | None, input_shape: Sequence[int]) -> jax.Array:
        """A zero state. As in Flax, `input_shape` is one step's, `(B, C)`. `rng` is not used."""
        return self._options().initial_state(input_shape, self.param_dtype)

    @linen.nowrap
    def output_lengths(self, lengths: checks.Integers) -> jax.Array:
        """The lengths of this layer's outputs for inputs of `lengths`."""
        return self._options().output_lengths(lengths)


class Conv1d(_Convolution):
    """`conv1d` from `[..., T, C]` to `[..., T_out, features]`.

    It has the argument names, defaults and parameters of `flax.linen.Conv`.

    Example:
      >>> layer, x = jax_seqops.linen.Conv1d(64, 5, padding="CAUSAL"), jnp.ones((2, 100, 40))
      >>> y = layer.apply(layer.init(jax.random.key(0), x), x)
    """

    features: int
    kernel_size: int | Sequence[int]
    strides: _Size = 1
    padding: Any = "SAME"
    kernel_dilation: _Size = 1
    feature_group_count: int = 1
    use_bias: bool = True
    activation: Activation = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    implementation: checks.Implementation = None
    kernel_init: Initializer = LECUN_NORMAL
    bias_init: Initializer = jax.nn.initializers.zeros
    input_dilation: _Size = 1
    mask: ArrayLike | None = None
    promote_dtype: Callable[..., Any] | None = None
    conv_general_dilated: Callable[..., Any] | None = None
    conv_general_dilated_cls: Any = None

    @linen.nowrap
    def _options(self) -> ConvOptions:
        flax_convolutions.refuse_own_convolution(
            conv_general_dilated=self.conv_general_dilated,
            conv_general_dilated_cls=self.conv_general_dilated_cls,
        )
        return ConvOptions.among(vars(self)).checked()


class ConvTranspose1d(_Convolution):
    """A transposed convolution with the arguments, parameters and results of `linen.ConvTranspose`.

    It adds `padding="CAUSAL"`, which gives `strides` steps for each one, and can stream.

    Example:
      >>> layer, x = jax_seqops.linen.ConvTranspose1d(32, 8, strides=4), jnp.ones((2, 25, 64))
      >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
      (2, 100, 32)
    """

    features: int
    kernel_size: int | Sequence[int]
    strides: _Size = None
    padding: Any = "SAME"
    kernel_dilation: _Size = None
    use_bias: bool = True
    mask: ArrayLike | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer = LECUN_NORMAL
    bias_init: Initializer = jax.nn.initializers.zeros
    transpose_kernel: bool = False
    promote_dtype: Callable[..., Any] | None = None
    preferred_element_type: DTypeLike | None = None
    implementation: checks.Implementation = None

    @linen.nowrap
    def _options(self) -> ConvOptions:
        return TransposedOptions.among(vars(self)).checked()
