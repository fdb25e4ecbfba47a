"""What Flax's `RNN` does around its scan, for the NNX and Linen `Scan` modules."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen.recurrent import flip_sequences

from jax_seqops._core import checks
from jax_seqops._scan.api import scan


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a module."""

    module: Any
    inputs: jax.Array
    return_carry: bool
    time_major: bool
    reverse: bool
    keep_order: bool

    @classmethod
    def of(cls, module: Any, inputs: jax.Array, *options: bool | None) -> "Call":
        """An option that is `None` is the module's."""
        names = [field.name for field in dataclasses.fields(cls)[2:]]
        pairs = zip(names, options, strict=True)
        return cls(
            module, inputs, *(bool(getattr(module, n) if v is None else v) for n, v in pairs)
        )

    @property
    def _batch_axes(self) -> int:
        features = self.module.cell.num_feature_axes
        if self.inputs.ndim <= features:
            raise ValueError(f"inputs has shape {self.inputs.shape}; expected an axis for time too")
        return self.inputs.ndim - features - 1

    @property
    def _time_axis(self) -> int:
        return 0 if self.time_major else self._batch_axes

    @property
    def steps(self) -> int:
        return self.inputs.shape[self._time_axis]

    @property
    def step_shape(self) -> tuple[int, ...]:
        return self.inputs.shape[: self._time_axis] + self.inputs.shape[self._time_axis + 1 :]

    def run(self, step: Callable[[Any, Any, Any], Any], carry: Any, keys: Any, lengths: Any) -> Any:
        """`step(carry, x, keys)` gets its own slice of `keys`."""
        axis, batch, valid = self._time_axis, self.step_shape[: self._batch_axes], None
        if lengths is not None:
            lengths, valid = checks.lengths("seq_lengths", lengths, batch, self.steps)
            lengths = jnp.reshape(lengths, batch)

        def per_row(rows: jax.Array, like: jax.Array) -> jax.Array:
            return jnp.expand_dims(rows, range(rows.ndim, like.ndim))

        def flip(x: jax.Array) -> jax.Array:
            return flip_sequences(x, lengths, len(batch), self.time_major)

        # As in Flax the cell runs on through the padding, so a second carry keeps each row's last.
        keeps_last = lengths is not None and self.return_carry

        def body(carries: Any, at: Any) -> Any:
            x, own_keys, time = at
            new, y = step(carries[0], x, own_keys)
            if not keeps_last:
                return (new, None), y

            def choose(now: jax.Array, last: jax.Array) -> jax.Array:
                return jnp.where(per_row(time < lengths, now), now, last)

            return (new, jax.tree.map(choose, new, carries[1])), y

        inputs = flip(self.inputs) if self.reverse else self.inputs
        carries, outputs = scan(
            body,
            (carry, carry if keeps_last else None),
            (jnp.moveaxis(inputs, axis, 0), keys, jnp.arange(self.steps, dtype=jnp.int32)),
            unroll=self.module.unroll,
            implementation=self.module.implementation,
        )
        carry = carries[keeps_last]
        if valid is not None:
            is_valid = valid.reshape(batch)
            carry = jax.tree.map(lambda x: _poisoned(x, per_row(is_valid, x)), carry)
            outputs = jax.tree.map(lambda y: _poisoned(y, per_row(is_valid[None], y)), outputs)
        outputs = jax.tree.map(lambda y: jnp.moveaxis(y, 0, axis), outputs)
        if self.reverse and self.keep_order:
            outputs = jax.tree.map(flip, outputs)
        return (carry, outputs) if self.return_carry else outputs


def _poisoned(x: jax.Array, valid: jax.Array) -> jax.Array:
    """As `checks.poison_with_nan`, for any array that a cell may give."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.where(valid, x, jnp.nan)
    return jnp.where(valid, x, -1) if jnp.issubdtype(x.dtype, jnp.signedinteger) else x
