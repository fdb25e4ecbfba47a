"""Flax NNX modules. They need the `flax` extra."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_seqops._core import checks
from jax_seqops._dropout.api import check_rate, dropout
from jax_seqops._modules import recurrent
from jax_seqops._modules.common import Initializer
from jax_seqops._modules.nnx_convolutions import Conv1d, ConvTranspose1d
from jax_seqops._modules.nnx_options import WithOptions
from jax_seqops._rnn.weights import (
    ARRAY_FIELDS,
    Cell,
    Nonlinearity,
    Params,
    RNNWeights,
    State,
    check_params,
)
from jax_seqops._scan import flax_rnn

__all__ = ["GRU", "LSTM", "RNN", "Conv1d", "ConvTranspose1d", "Dropout", "Scan"]

type _Rngs = nnx.Rngs | nnx.RngStream | jax.Array | None


class _Random(nnx.Module):
    """What the modules with dropout share: a mode, and a stream of keys."""

    def _keep(self, rate: float, deterministic: bool, collection: str, rngs: _Rngs) -> None:
        self.deterministic, self.rng_collection = deterministic, collection
        stream = rngs[collection] if isinstance(rngs, nnx.Rngs) and rate > 0 else rngs
        # Without dropout there is no state to update, so plain `jax.jit` can close over the module.
        self.rngs = nnx.data(
            stream.fork() if isinstance(stream, nnx.RngStream) and rate > 0 else None
        )

    def _key(self, rate: float, deterministic: bool | None, rngs: _Rngs) -> jax.Array | None:
        """A fresh key, or `None` if nothing is to be dropped."""
        if rate == 0 or (self.deterministic if deterministic is None else deterministic):
            return None
        source = self.rngs if rngs is None else rngs
        if source is None:
            raise ValueError("rngs is None; expected it here or in the constructor, for dropout")
        if isinstance(source, nnx.Rngs):
            source = source[self.rng_collection]
        return source() if isinstance(source, nnx.RngStream) else source

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch dropout.

        Args:
          deterministic: if true, nothing is dropped.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class _Layer(nnx.Module):
    """One layer's `RNNWeights` as parameters."""

    def __init__(self, weights: RNNWeights) -> None:
        self.nonlinearity, self.reset_after = weights.nonlinearity, weights.reset_after
        for field in ARRAY_FIELDS:
            array = getattr(weights, field)
            setattr(self, field, nnx.data(None) if array is None else nnx.Param(array))

    def weights(self, cell: Cell) -> RNNWeights:
        parts = {field: getattr(self, field) for field in ARRAY_FIELDS}
        arrays: dict[str, Any] = {f: None if p is None else p[...] for f, p in parts.items()}
        return RNNWeights(
            **arrays, cell=cell, nonlinearity=self.nonlinearity, reset_after=self.reset_after
        )


def _rebox(box: Any, array: jax.Array) -> Any:
    if not isinstance(box, nnx.VariableMetadata):
        return array
    metadata = dict(box.metadata)
    if (names := metadata.get("out_sharding")) and len(names) < array.ndim:
        metadata["out_sharding"] = None, *names
    return dataclasses.replace(box, raw_value=array, metadata=metadata)


_BOXES = recurrent.Boxes(lambda box: getattr(box, "raw_value", box), _rebox)


class _Recurrent(_Random, WithOptions):
    cell: ClassVar[Cell]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        proj_size: int = 0,
        skip_input: bool = False,
        nonlinearity: Nonlinearity = "tanh",
        reset_after: bool = True,
        cell_clip: float | None = None,
        reverse: bool = False,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        implementation: checks.Implementation = None,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        forget_bias: float | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        """The options are those of `init_rnn` and `lstm`.

        An initialiser is called for each gate and direction. `None` draws as `init_rnn` does.
        """
        params = recurrent.init_recurrent(
            rngs.params(),
            self.cell,
            in_features,
            hidden_features,
            (kernel_init, recurrent_kernel_init, bias_init),
            _BOXES,
            forget_bias=forget_bias,
            num_layers=num_layers,
            bidirectional=bidirectional,
            use_bias=use_bias,
            proj_size=proj_size,
            skip_input=skip_input,
            nonlinearity=nonlinearity,
            reset_after=reset_after,
            dtype=param_dtype,
        )
        options = recurrent.CallOptions(
            dropout_rate, cell_clip, reverse, time_major, dtype, precision, implementation
        )
        self._hold(params, options, deterministic, rngs)

    def _hold(
        self, params: Params, options: recurrent.CallOptions, deterministic: bool, rngs: _Rngs
    ) -> None:
        self.layers = nnx.List(map(_Layer, params))
        self.options = options.checked(params)
        self._keep(self.options.dropout_rate, deterministic, "dropout", rngs)

    def _checked(self, options: Any) -> Any:
        return options.checked(self.params)

    def initialize_carry(self, input_shape: Sequence[int], rngs: _Rngs = None) -> State:
        """A zero state. As in Flax, `input_shape` is one step's, `(B, I)`. `rngs` is not used."""
        return recurrent.state_for(self.params, input_shape)

    @classmethod
    def from_params(
        cls,
        params: Sequence[RNNWeights],
        *,
        deterministic: bool = False,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> Self:
        """A module that holds `params`, such as those from `jax_seqops.interop`.

        `options` are any of `dropout_rate`, `cell_clip`, `reverse`, `time_major`, `dtype`,
        `precision` and `implementation`.
        """
        params = check_params(params, cls.cell)
        # Only the constructor can make a module, and abstractly it draws nothing.
        module = nnx.eval_shape(lambda: cls(1, 1, rngs=nnx.Rngs(0)))
        module._hold(params, dataclasses.replace(module.options, **options), deterministic, rngs)
        return module

    @property
    def params(self) -> Params:
        """The weights, for the plain functions and for `jax_seqops.interop`."""
        return tuple(layer.weights(self.cell) for layer in self.layers)

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: checks.Integers | None = None,
        resets: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: _Rngs = None,
    ) -> tuple[jax.Array, Any]:
        """Takes `x [B, T, I]`. Returns `y [B, T, D*H]` and the final state."""
        key = self._key(self.options.dropout_rate, deterministic, rngs)
        return self.options.run(self.params, x, state, lengths, resets, key)


class LSTM(_Recurrent):
    """A stack of LSTM layers. Its state is `(h, c)`, each `[layers*D, B, H]`.

    Example:
      >>> layer = jax_seqops.nnx.LSTM(40, 128, bidirectional=True, rngs=nnx.Rngs(0))
      >>> y, (h, c) = layer(jnp.ones((2, 100, 40)), lengths=[100, 60])
    """

    cell = "lstm"


class GRU(_Recurrent):
    """A stack of GRU layers. Its state is `h [layers*D, B, H]`.

    Example:
      >>> y, h = jax_seqops.nnx.GRU(40, 128, rngs=nnx.Rngs(0))(jnp.ones((2, 100, 40)))
    """

    cell = "gru"


class RNN(_Recurrent):
    """A stack of plain recurrent layers. Its state is `h [layers*D, B, H]`.

    Example:
      >>> y, h = jax_seqops.nnx.RNN(40, 128, rngs=nnx.Rngs(0))(jnp.ones((2, 100, 40)))
    """

    cell = "rnn"


class Dropout(_Random):
    """`dropout` on any shape, with the arguments of `flax.nnx.Dropout`.

    Example:
      >>> y = jax_seqops.nnx.Dropout(0.1, rngs=nnx.Rngs(0))(jnp.ones((8, 100, 64)))
    """

    def __init__(
        self,
        rate: float,
        *,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool = False,
        rng_collection: str = "dropout",
        implementation: checks.Implementation = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> None:
        self.rate = float(check_rate("rate", rate))
        self.broadcast_dims, self.implementation = tuple(broadcast_dims), implementation
        self._keep(self.rate, deterministic, rng_collection, rngs)

    def __call__(
        self, x: ArrayLike, *, deterministic: bool | None = None, rngs: _Rngs = None
    ) -> jax.Array:
        key = self._key(self.rate, deterministic, rngs)
        return dropout(
            x,
            self.rate,
            key,
            deterministic=key is None,
            broadcast_dims=self.broadcast_dims,
            implementation=self.implementation,
        )


class Scan(nnx.Module):
    """Stands in for `flax.nnx.RNN(cell)`, and runs the cell through `so.scan`.

    The cell may draw random numbers, but must change no other variable. Each step gets keys of its
    own, except from the streams that the filter `broadcast_rngs` picks, which give every step the
    same.

    Example:
      >>> rnn = jax_seqops.nnx.Scan(nnx.GRUCell(4, 8, rngs=nnx.Rngs(0)))
      >>> y = rnn(jnp.ones((2, 10, 4)))
    """

    def __init__(
        self,
        cell: Any,
        *,
        time_major: bool = False,
        return_carry: bool = False,
        reverse: bool = False,
        keep_order: bool = False,
        unroll: int = 1,
        broadcast_rngs: Any = None,
        rngs: nnx.Rngs | nnx.RngStream | bool = True,
        implementation: checks.Implementation = None,
    ) -> None:
        self.cell, self.time_major, self.return_carry = cell, time_major, return_carry
        self.reverse, self.keep_order, self.unroll = reverse, keep_order, unroll
        self.broadcast_rngs, self.implementation = broadcast_rngs, implementation
        # For the first carry, and kept as Flax keeps it, so that either loads the other's state.
        if isinstance(rngs, nnx.Rngs):
            rngs = rngs.carry.fork()
        self.rngs = nnx.data(nnx.RngStream(0, tag="carry") if rngs is True else rngs or None)

    def __call__(
        self,
        inputs: jax.Array,
        *,
        initial_carry: Any = None,
        seq_lengths: checks.Integers | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> Any:
        """Returns the outputs, or with `return_carry` the last carry and the outputs."""
        call = flax_rnn.Call.of(self, inputs, return_carry, time_major, reverse, keep_order)
        if initial_carry is None:
            rngs = rngs.carry.fork() if isinstance(rngs, nnx.Rngs) else rngs
            initial_carry = self.cell.initialize_carry(call.step_shape, rngs or self.rngs)
        keys = {}
        for path, stream in nnx.iter_graph(self.cell):
            if isinstance(stream, nnx.RngStream):
                is_shared = nnx.filterlib.to_predicate(self.broadcast_rngs)(
                    (*path, "key"), stream.key
                )
                keys[path] = stream(), is_shared
        own = [
            None if shared else jax.random.split(key, call.steps) for key, shared in keys.values()
        ]
        structure, state = nnx.split(self.cell)

        def step(carry: Any, x: jax.Array, step_keys: list[jax.Array | None]) -> Any:
            cell = nnx.merge(structure, state, copy=True)
            nodes = dict(nnx.iter_graph(cell))
            for (path, (key, _)), step_key in zip(keys.items(), step_keys, strict=True):
                nodes[path].key.set_value(key if step_key is None else step_key)
            before = jax.tree.leaves(nnx.state(cell, nnx.Not(nnx.RngState)))
            results = cell(carry, x)
            after = jax.tree.leaves(nnx.state(cell, nnx.Not(nnx.RngState)))
            if list(map(id, before)) != list(map(id, after)):
                raise ValueError(
                    "the cell changed one of its variables; expected that in its carry"
                )
            return results

        return call.run(step, initial_carry, own, seq_lengths)
