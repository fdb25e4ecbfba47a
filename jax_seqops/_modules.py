"""What the NNX and Linen modules share. It does not import Flax."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_seqops._conv.api import Activation, conv1d
from jax_seqops._conv.geometry import Padding, conv1d_output_lengths
from jax_seqops._core import checks
from jax_seqops._dropout.api import check_rate
from jax_seqops._rnn import api as rnn_api
from jax_seqops._rnn.weights import ARRAY_FIELDS, GATES, Cell, Params, RNNWeights, init_rnn

type Initializer = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]

LECUN_NORMAL = jax.nn.initializers.lecun_normal()


def _promote(x: Any, weights: Any, dtype: DTypeLike | None) -> jax.Array:
    """`x` in the dtype that Flax would compute in. The ops cast the weights themselves."""
    x = jnp.asarray(x)
    with jax.numpy_dtype_promotion("standard"):
        return x.astype(dtype or jnp.result_type(x, *jax.tree.leaves(weights)))


def init_recurrent(
    key: jax.Array,
    cell: Cell,
    input_size: int,
    hidden_size: int,
    initializers: tuple[Initializer | None, Initializer | None, Initializer | None],
    **options: Any,
) -> Params:
    """`init_rnn`, with any of the input, recurrent and bias `initializers` in place of its own."""
    kernel, recurrent, bias = initializers
    # The two biases add up, so only one takes the initialiser's value.
    zeros = bias and jax.nn.initializers.zeros
    chosen = {"w_ih": kernel, "w_hh": recurrent, "w_proj": kernel, "b_ih": bias, "b_hh": zeros}

    def redraw(index: int, field: str, like: jax.Array, init: Initializer) -> jax.Array:
        gates = 1 if field == "w_proj" else len(GATES[cell])
        own = jax.random.fold_in(key, index * len(ARRAY_FIELDS) + ARRAY_FIELDS.index(field))
        shape = (*like.shape[1:-1], like.shape[-1] // gates)
        keys = jax.random.split(own, (like.shape[0], gates))
        return jnp.stack(
            [jnp.concatenate([init(k, shape, like.dtype) for k in row], -1) for row in keys]
        )

    def layer(index: int, weights: RNNWeights) -> RNNWeights:
        changes: dict[str, Any] = {
            field: redraw(index, field, getattr(weights, field), init)
            for field, init in chosen.items()
            if init is not None and getattr(weights, field) is not None
        }
        return dataclasses.replace(weights, **changes)

    params = init_rnn(key, cell, input_size, hidden_size, **options)
    return tuple(layer(index, weights) for index, weights in enumerate(params))


@dataclasses.dataclass(frozen=True)
class CallOptions:
    """The options of a recurrent module that do not shape its weights."""

    dropout_rate: float
    cell_clip: float | None
    reverse: bool
    time_major: bool
    dtype: DTypeLike | None
    precision: lax.PrecisionLike
    implementation: checks.Implementation

    def checked(self, params: Params) -> Self:
        """Dropout lies between layers, so a single layer has none."""
        if self.cell_clip is not None and params[0].cell != "lstm":
            raise ValueError(f"cell_clip is {self.cell_clip}; expected None for {params[0].cell}")
        rate = float(check_rate("dropout_rate", self.dropout_rate))
        return dataclasses.replace(self, dropout_rate=rate if len(params) > 1 else 0.0)

    def run(
        self, params: Params, x: Any, state: Any, lengths: Any, resets: Any, key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        """Drops nothing without a `key`."""
        return getattr(rnn_api, params[0].cell)(
            params,
            _promote(x, params, self.dtype),
            state,
            lengths=lengths,
            resets=resets,
            reverse=self.reverse,
            dropout_rate=0.0 if key is None else self.dropout_rate,
            key=key,
            time_major=self.time_major,
            precision=self.precision,
            implementation=self.implementation,
            **{} if self.cell_clip is None else {"cell_clip": self.cell_clip},
        )


def _along_time(value: Any) -> Any:
    """Flax takes one entry per spatial axis."""
    is_wrapped = isinstance(value, Sequence) and not isinstance(value, str) and len(value) == 1
    value = value[0] if is_wrapped else value
    return tuple(value) if isinstance(value, list) else value


@dataclasses.dataclass(frozen=True)
class ConvOptions:
    """The options of a convolution module, under Flax's names."""

    kernel_size: Any
    strides: Any
    padding: Padding
    kernel_dilation: Any
    feature_group_count: int
    activation: Activation
    dtype: DTypeLike | None
    precision: lax.PrecisionLike
    implementation: checks.Implementation

    def checked(self) -> Self:
        names = "kernel_size", "strides", "kernel_dilation", "feature_group_count"
        sizes: dict[str, Any] = {
            n: checks.integer(n, _along_time(getattr(self, n)), 1) for n in names
        }
        return dataclasses.replace(self, padding=_along_time(self.padding), **sizes)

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

    def _window(self) -> dict[str, Any]:
        return {"stride": self.strides, "padding": self.padding, "dilation": self.kernel_dilation}

    def run(self, x: Any, kernel: jax.Array, bias: jax.Array | None, lengths: Any) -> jax.Array:
        return conv1d(
            _promote(x, (kernel, bias), self.dtype),
            kernel,
            bias,
            groups=self.feature_group_count,
            activation=self.activation,
            lengths=lengths,
            precision=self.precision,
            implementation=self.implementation,
            **self._window(),
        )

    def output_lengths(self, lengths: checks.Integers) -> jax.Array:
        return conv1d_output_lengths(lengths, self.kernel_size, **self._window())
