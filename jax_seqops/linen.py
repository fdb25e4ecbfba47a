"""Flax Linen modules. They need the `flax` extra."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen
from flax.core import FrozenDict
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_seqops._core import checks
from jax_seqops._dropout.api import dropout
from jax_seqops._modules import recurrent
from jax_seqops._modules.common import Initializer
from jax_seqops._modules.linen_convolutions import Conv1d, ConvTranspose1d
from jax_seqops._rnn.weights import (
    Cell,
    Nonlinearity,
    RNNWeights,
    State,
    check_params,
    layer_shapes,
)
from jax_seqops._scan import flax_rnn

__all__ = ["GRU", "LSTM", "RNN", "Conv1d", "ConvTranspose1d", "Dropout", "Scan", "to_variables"]


def to_variables(params: Sequence[RNNWeights]) -> dict[str, Any]:
    """`params` as the variables of the module with the same options: a dict per layer.

    Linen's variables hold arrays alone, so `nonlinearity` and `reset_after` are the module's. Where
    they differ from its defaults the layer's name says so, and another module will not load it.

    Example:
      >>> variables = jax_seqops.linen.to_variables(so.init_rnn(jax.random.key(0), "gru", 4, 8))
      >>> y, h = jax_seqops.linen.GRU(8).apply(variables, jnp.ones((2, 10, 4)))
    """
    layers = enumerate(check_params(params))
    return {
        "params": {_layer_name(i, w.nonlinearity, w.reset_after): w.arrays() for i, w in layers}
    }


def _layer_name(index: int, nonlinearity: str, reset_after: bool) -> str:
    return f"layer_{index}{'_relu' * (nonlinearity == 'relu')}{'_reset_before' * (not reset_after)}"


def _rebox(box: Any, array: jax.Array) -> Any:
    if not isinstance(box, linen.meta.AxisMetadata):
        return array
    box = box.replace_boxed(array)
    is_named_whole = len(getattr(box, "names", ())) == array.ndim
    return box if is_named_whole else box.add_axis(0, {linen.meta.PARTITION_NAME: None})


_BOXES = recurrent.Boxes(lambda box: jax.tree.leaves(box)[0], _rebox)


class _Recurrent(linen.Module):
    """The options are those of `init_rnn` and `lstm`.

    An initialiser is called for each gate and direction. `None` draws as `init_rnn` does.
    """

    cell: ClassVar[Cell]
    hidden_features: int
    num_layers: int = 1
    bidirectional: bool = False
    dropout_rate: float = 0.0
    use_bias: bool = True
    proj_size: int = 0
    skip_input: bool = False
    nonlinearity: Nonlinearity = "tanh"
    reset_after: bool = True
    cell_clip: float | None = None
    reverse: bool = False
    time_major: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    implementation: checks.Implementation = None
    kernel_init: Initializer | None = None
    recurrent_kernel_init: Initializer | None = None
    bias_init: Initializer | None = None
    deterministic: bool | None = None
    forget_bias: float | None = None

    @linen.nowrap
    def initialize_carry(self, rng: jax.Array | None, input_shape: Sequence[int]) -> State:
        """A zero state. As in Flax, `input_shape` is one step's, `(B, I)`. `rng` is not used."""
        widths = [self.proj_size or self.hidden_features, self.hidden_features]
        runs = self.num_layers * (1 + self.bidirectional)
        return recurrent.initial_state(
            input_shape, runs, widths[: 1 + (self.cell == "lstm")], self.param_dtype
        )

    def _params(self, inputs: int) -> tuple[RNNWeights, ...]:
        static: dict[str, Any] = {
            "nonlinearity": self.nonlinearity,
            "reset_after": self.reset_after,
        }
        cell, hidden = self.cell, self.hidden_features
        names = "num_layers", "bidirectional", "use_bias", "proj_size", "skip_input"
        options = static | {name: getattr(self, name) for name in names}
        initializers = self.kernel_init, self.recurrent_kernel_init, self.bias_init

        def init(index: int, key: jax.Array) -> dict[str, jax.Array]:
            given: dict[str, Any] = {"forget_bias": self.forget_bias, "dtype": self.param_dtype}
            params = recurrent.init_recurrent(
                key, cell, inputs, hidden, initializers, _BOXES, **given, **options
            )
            return params[index].arrays()

        layers = []
        for index, shapes in enumerate(layer_shapes(cell, inputs, hidden, **options)):
            name = _layer_name(index, **static)
            # Read as they are: Linen's own check ignores names, and would refuse peepholes.
            stored = self.has_variable("params", name)
            arrays: Any = (
                linen.unbox(self.get_variable("params", name))
                if stored
                else self.param(name, functools.partial(init, index))
            )
            found = {field: array.shape for field, array in arrays.items() if field != "peephole"}
            if found != shapes:
                raise ValueError(f"{name} has shapes {found}; expected {shapes}")
            fields: dict[str, Any] = {"w_ih": None, **arrays}
            layers.append(RNNWeights(**fields, cell=self.cell, **static))
        return tuple(layers)

    @linen.compact
    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: checks.Integers | None = None,
        resets: ArrayLike | None = None,
        deterministic: bool | None = None,
    ) -> tuple[jax.Array, Any]:
        """Takes `x [B, T, I]`. Returns `y [B, T, D*H]` and the final state."""
        params = self._params(_features(x))
        options = recurrent.CallOptions(
            self.dropout_rate,
            self.cell_clip,
            self.reverse,
            self.time_major,
            self.dtype,
            self.precision,
            self.implementation,
        ).checked(params)
        drops = options.dropout_rate > 0 and not linen.merge_param(
            "deterministic", self.deterministic, deterministic
        )
        return options.run(
            params, x, state, lengths, resets, self.make_rng("dropout") if drops else None
        )


def _features(x: Any) -> int:
    shape = jnp.asarray(x).shape
    if len(shape) not in (2, 3):
        raise ValueError(f"x has shape {shape}; expected [B, T, features] or [T, features]")
    return shape[-1]


class LSTM(_Recurrent):
    """A stack of LSTM layers. Its state is `(h, c)`, each `[layers*D, B, H]`.

    Example:
      >>> layer, x = jax_seqops.linen.LSTM(128, bidirectional=True), jnp.ones((2, 100, 40))
      >>> y, (h, c) = layer.apply(layer.init(jax.random.key(0), x), x, lengths=[100, 60])
    """

    cell = "lstm"


class GRU(_Recurrent):
    """A stack of GRU layers. Its state is `h [layers*D, B, H]`.

    Example:
      >>> variables = jax_seqops.linen.GRU(128).init(jax.random.key(0), jnp.ones((2, 100, 40)))
    """

    cell = "gru"


class RNN(_Recurrent):
    """A stack of plain recurrent layers. Its state is `h [layers*D, B, H]`.

    Example:
      >>> variables = jax_seqops.linen.RNN(128).init(jax.random.key(0), jnp.ones((2, 100, 40)))
    """

    cell = "rnn"


class Dropout(linen.Module):
    """`dropout` on any shape, with the arguments of `flax.linen.Dropout`.

    Example:
      >>> layer = jax_seqops.linen.Dropout(0.1, deterministic=False)
      >>> y = layer.apply({}, jnp.ones((8, 64)), rngs={"dropout": jax.random.key(0)})
    """

    rate: float
    broadcast_dims: Sequence[int] = ()
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    implementation: checks.Implementation = None

    @linen.compact
    def __call__(
        self, x: ArrayLike, deterministic: bool | None = None, rng: jax.Array | None = None
    ) -> jax.Array:
        keeps = self.rate == 0 or linen.merge_param(
            "deterministic", self.deterministic, deterministic
        )
        key = rng if keeps or rng is not None else self.make_rng(self.rng_collection)
        return dropout(
            x,
            self.rate,
            key,
            deterministic=keeps,
            broadcast_dims=self.broadcast_dims,
            implementation=self.implementation,
        )


class Scan(linen.Module):
    """Stands in for `flax.linen.RNN(cell)`, with its parameters, and runs it through `so.scan`.

    The cell may read any variable, and change none. It gets the random streams that `split_rngs`
    names: with a key for each step if the name maps to `True`, and else with one for all.

    Example:
      >>> from flax import linen
      >>> rnn, x = jax_seqops.linen.Scan(linen.GRUCell(8)), jnp.ones((2, 10, 4))
      >>> y = rnn.apply(rnn.init(jax.random.key(0), x), x)
    """

    cell: Any
    time_major: bool = False
    return_carry: bool = False
    reverse: bool = False
    keep_order: bool = False
    unroll: int = 1
    split_rngs: Mapping[str, bool] = FrozenDict()
    implementation: checks.Implementation = None

    def __call__(
        self,
        inputs: jax.Array,
        *,
        initial_carry: Any = None,
        init_key: jax.Array | None = None,
        seq_lengths: checks.Integers | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> Any:
        """Returns the outputs, or with `return_carry` the last carry and the outputs."""
        call = flax_rnn.Call.of(self, inputs, return_carry, time_major, reverse, keep_order)
        if initial_carry is None:
            key = jax.random.key(0) if init_key is None else init_key
            initial_carry = self.cell.initialize_carry(key, call.step_shape)
        if self.is_initializing():
            self.cell(initial_carry, jnp.zeros(call.step_shape, inputs.dtype))
        cell, variables = self.cell.unbind()
        keys = {name: self.make_rng(name) for name in self.split_rngs if self.has_rng(name)}
        own = {
            n: jax.random.split(key, call.steps) for n, key in keys.items() if self.split_rngs[n]
        }

        def step(carry: Any, x: jax.Array, step_keys: dict[str, jax.Array]) -> Any:
            return cell.apply(variables, carry, x, rngs=keys | step_keys)

        return call.run(step, initial_carry, own, seq_lengths)
