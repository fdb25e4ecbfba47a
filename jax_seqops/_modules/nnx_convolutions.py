"""The convolution modules of `jax_seqops.nnx`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_seqops._conv.inputs import Activation
from jax_seqops._core import checks
from jax_seqops._modules import flax_convolutions
from jax_seqops._modules.common import Initializer
from jax_seqops._modules.convolution import LECUN_NORMAL, ConvOptions, TransposedOptions
from jax_seqops._modules.nnx_options import WithOptions

type _Size = int | Sequence[int] | None


class _Convolution(WithOptions):
    mask: Any = None
    promote_dtype: Any = None

    def _hold(self, options: ConvOptions, features: tuple[int, int], given: dict[str, Any]) -> None:
        """`given` has the constructor's arguments."""
        options = options.checked()

        def parameter(name: str, shape: tuple[int, ...]) -> nnx.Param:
            value = given[f"{name}_init"](given["rngs"].params(), shape, given["param_dtype"])
            return nnx.Param(value, **given[f"{name}_metadata"] or {})

        self.kernel = parameter("kernel", options.kernel_shape(*features))
        self.bias = nnx.data(parameter("bias", features[1:]) if given["use_bias"] else None)
        self.mask, self.promote_dtype = nnx.data(given["mask"]), given["promote_dtype"]
        self.options = options

    def __call__(
        self,
        x: ArrayLike,
        state: ArrayLike | None = None,
        *,
        lengths: checks.Integers | None = None,
        resets: ArrayLike | None = None,
        return_state: bool = False,
        out_sharding: Any = None,
    ) -> Any:
        """Takes `x [..., T, in_features]`. Returns `y`, or `(y, state)` if it got a state.

        With `padding="CAUSAL"`, `state` and `resets` are those of `causal_conv1d`. `return_state`
        asks for the pair even where `state` is `None`.
        """
        kernel = flax_convolutions.masked(self.kernel[...], self.mask)
        arrays = x, kernel, None if self.bias is None else self.bias[...]
        if self.promote_dtype:
            arrays = self.promote_dtype(arrays, dtype=self.options.dtype)
        found = self.options.run(*arrays, state, lengths, resets, return_state)
        if out_sharding is None:
            return found
        return jax.tree.map(lambda array: jax.reshard(array, out_sharding), found)

    def initialize_carry(self, input_shape: Sequence[int], rngs: Any = None) -> jax.Array:
        """A zero state. As in Flax, `input_shape` is one step's, `(B, C)`. `rngs` is not used."""
        return self.options.initial_state(input_shape, self.kernel.dtype)

    def output_lengths(self, lengths: checks.Integers) -> jax.Array:
        """The lengths of this layer's outputs for inputs of `lengths`."""
        return self.options.output_lengths(lengths)


class Conv1d(_Convolution):
    """`conv1d` from `[..., T, in_features]` to `[..., T_out, out_features]`.

    It has the argument names, defaults and parameters of `flax.nnx.Conv`.

    Example:
      >>> layer = jax_seqops.nnx.Conv1d(40, 64, 5, strides=2, padding=2, rngs=nnx.Rngs(0))
      >>> y = layer(jnp.ones((2, 100, 40)), lengths=[100, 37])
      >>> layer.output_lengths([100, 37]).tolist()
      [50, 19]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: _Size = 1,
        *,
        padding: Any = "SAME",
        input_dilation: _Size = 1,
        kernel_dilation: _Size = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        activation: Activation = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        implementation: checks.Implementation = None,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = jax.nn.initializers.zeros,
        conv_general_dilated: Callable[..., Any] | None = None,
        promote_dtype: Callable[..., Any] | None = None,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        flax_convolutions.refuse_own_convolution(conv_general_dilated=conv_general_dilated)
        self._hold(ConvOptions.among(locals()), (in_features, out_features), locals())


class ConvTranspose1d(_Convolution):
    """A transposed convolution with the arguments, parameters and results of `nnx.ConvTranspose`.

    It adds `padding="CAUSAL"`, which gives `strides` steps for each one, and can stream.

    Example:
      >>> layer = jax_seqops.nnx.ConvTranspose1d(64, 32, 8, strides=4, rngs=nnx.Rngs(0))
      >>> layer(jnp.ones((2, 25, 64))).shape
      (2, 100, 32)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: _Size = None,
        *,
        padding: Any = "SAME",
        kernel_dilation: _Size = None,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        implementation: checks.Implementation = None,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = jax.nn.initializers.zeros,
        transpose_kernel: bool = False,
        promote_dtype: Callable[..., Any] | None = None,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self._hold(TransposedOptions.among(locals()), (in_features, out_features), locals())
