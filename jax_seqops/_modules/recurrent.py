"""A recurrent module's first weights, its options and its call."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_seqops._core import checks
from jax_seqops._dropout.api import check_rate
from jax_seqops._modules import common
from jax_seqops._modules.common import Initializer
from jax_seqops._rnn import api as rnn_api
from jax_seqops._rnn import stack
from jax_seqops._rnn.weights import (
    ARRAY_FIELDS,
    GATES,
    Cell,
    Params,
    RNNWeights,
    State,
    init_rnn,
    state_shapes,
    with_forget_bias,
)


class Boxes(NamedTuple):
    """How a library's initialisers wrap an array, as `with_partitioning` does."""

    unbox: Callable[[Any], jax.Array] = lambda array: array
    rebox: Callable[[Any, jax.Array], Any] = lambda box, array: array
    """Puts an array that also has the direction's axis in the box of one gate's."""


def init_recurrent(
    key: jax.Array,
    cell: Cell,
    input_size: int,
    hidden_size: int,
    initializers: tuple[Initializer | None, Initializer | None, Initializer | None],
    boxes: Boxes,
    *,
    forget_bias: float | None,
    **options: Any,
) -> Params:
    """`init_rnn`, with any of the input, recurrent and bias `initializers` in place of its own.

    What they draw stays in their boxes.
    """
    kernel, recurrent, bias = initializers
    chosen = {"w_ih": kernel, "w_hh": recurrent, "w_proj": kernel, "b_ih": bias, "b_hh": bias}

    def redraw(index: int, field: str, like: jax.Array, init: Initializer) -> tuple[Any, jax.Array]:
        gates = 1 if field == "w_proj" else len(GATES[cell])
        own = jax.random.fold_in(key, index * len(ARRAY_FIELDS) + ARRAY_FIELDS.index(field))
        shape = (*like.shape[1:-1], like.shape[-1] // gates)
        keys = jax.random.split(own, (like.shape[0], gates))
        drawn = [[init(k, shape, like.dtype) for k in row] for row in keys]
        array = jnp.stack([jnp.concatenate(list(map(boxes.unbox, row)), -1) for row in drawn])
        # The two biases add up, so only one takes the initialiser's value.
        return drawn[0][0], jnp.zeros_like(array) if field == "b_hh" else array

    def layer(index: int, weights: RNNWeights) -> RNNWeights:
        drawn = {
            field: redraw(index, field, like, init)
            for field, like in weights.arrays().items()
            if (init := chosen[field]) is not None
        }
        arrays: dict[str, Any] = {field: array for field, (_, array) in drawn.items()}
        weights = with_forget_bias(dataclasses.replace(weights, **arrays), forget_bias)
        boxed = {f: boxes.rebox(box, getattr(weights, f)) for f, (box, _) in drawn.items()}
        return dataclasses.replace(weights, **boxed)

    params = init_rnn(key, cell, input_size, hidden_size, **options)
    return tuple(layer(index, weights) for index, weights in enumerate(params))


def initial_state(
    input_shape: Sequence[int], runs: int, widths: Sequence[int], dtype: DTypeLike
) -> State:
    """Zeros for `runs` layers and directions. An LSTM has two `widths`."""
    batch = common.step_shape(input_shape, most_axes=2)[:-1]
    h, *c = (jnp.zeros((runs, *batch, width), dtype) for width in widths)
    return (h, c[0]) if c else h


def state_for(params: Params, input_shape: Sequence[int]) -> State:
    shapes = state_shapes(params, ())
    return initial_state(input_shape, shapes[0][0], [s[1] for s in shapes], params[0].w_hh.dtype)


@dataclasses.dataclass(frozen=True)
class CallOptions:
    """The options of a recurrent module that do not shape its weights."""

    dropout_rate: float = 0.0
    cell_clip: float | None = None
    reverse: bool = False
    time_major: bool = False
    dtype: DTypeLike | None = None
    precision: lax.PrecisionLike = None
    implementation: checks.Implementation = None

    def checked(self, params: Params) -> Self:
        """Dropout lies between layers, so a single layer has none."""
        stack.check_clip(params[0].cell, self.cell_clip)
        rate = float(check_rate("dropout_rate", self.dropout_rate))
        return dataclasses.replace(self, dropout_rate=rate if len(params) > 1 else 0.0)

    def run(
        self, params: Params, x: Any, state: Any, lengths: Any, resets: Any, key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        """Drops nothing without a `key`."""
        return getattr(rnn_api, params[0].cell)(
            params,
            common.promote(x, params, self.dtype),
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
