"""CTC in plain JAX: the definition that the kernels are tested against.

Shapes: `x [B, T, V]`, `labels [B, L]`, and counts `[B]` of each row's frames and labels. A lattice
has L + 1 pairs of states: the blank before label j, and that label.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import layout, numerics
from jax_seqops._core.layout import Arrays

# Stands for the log of zero, which would turn gradients into NaN.
_FLOOR = -7e27


@dataclasses.dataclass(frozen=True)
class Config:
    blank: int
    apply_softmax: bool


@jax.custom_jvp
def gather(x: jax.Array, classes: jax.Array) -> jax.Array:
    """`x[b, t, classes[b, j]]`."""
    return jnp.take_along_axis(x, classes[:, None], axis=2, mode="clip")


@gather.defjvp
def _gather_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    # A gather's own gradient is a scatter, whose atomic sums differ from run to run on a GPU.
    x, classes = primals
    picks = jax.nn.one_hot(classes, x.shape[2], dtype=x.dtype)
    tangent = jnp.einsum("btv,bjv->btj", tangents[0], picks, precision=lax.Precision.HIGHEST)
    return gather(x, classes), tangent


def log_softmax(x: jax.Array) -> jax.Array:
    """Leaves a frame of nothing but -inf as it is."""
    largest = lax.stop_gradient(x.max(-1, keepdims=True))
    shifted = x - jnp.where(largest == -jnp.inf, 0, largest)
    total = jnp.exp(shifted).sum(-1, keepdims=True)
    return shifted - jnp.log(jnp.where(total == 0, 1, total))


class _Lattice:
    """Time-major emissions, and the pieces of a walk that the loss and the alignment share."""

    def __init__(
        self, config: Config, x: jax.Array, labels: jax.Array, frames: jax.Array, counts: jax.Array
    ) -> None:
        x = numerics.zero_padding(x, frames).astype(numerics.sum_dtype(x.dtype))
        pairs = labels.shape[1] + 1
        self.has_label = numerics.within(counts, pairs)
        self.has_blank = numerics.within(counts + 1, pairs)
        self.classes = jnp.where(self.has_label, numerics.pad_axis(labels, 1, pairs), config.blank)
        self.may_skip = self.classes != jnp.roll(self.classes, 1, axis=1)
        emissions = gather(log_softmax(x) if config.apply_softmax else x, self.classes)
        # The last pair never has a label, so its class is the blank.
        emissions = emissions.swapaxes(0, 1)
        self.steps = (
            emissions[..., -1:],
            emissions,
            numerics.within(frames, x.shape[1]).T[..., None],
        )
        self.zeros = layout.zeros_beside(x, self.classes.shape, x.dtype)
        self.is_last = self.has_blank & ~self.has_label

    def start(self, impossible: float) -> tuple[jax.Array, jax.Array]:
        is_first = jnp.arange(self.zeros.shape[1])[None] == 0
        return jnp.where(is_first, self.zeros, impossible), self.zeros + impossible

    def before(self, label: jax.Array, impossible: float) -> jax.Array:
        return jnp.pad(label[:, :-1], ((0, 0), (1, 0)), constant_values=impossible)

    def at_end(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.is_last, values, 0).sum(1)


def _log_add(*terms: jax.Array) -> jax.Array:
    # Unlike logaddexp's, these weights sum to 1 however large the terms are.
    stacked = jnp.stack(terms)
    largest = lax.stop_gradient(stacked.max(0))
    return largest + jnp.log(jnp.exp(stacked - largest[None]).sum(0))


def _floor(x: jax.Array, possible: jax.Array | bool = True) -> jax.Array:
    return jnp.where((x < _FLOOR) | jnp.logical_not(possible), _FLOOR, x)


def at_least_zero(cost: jax.Array) -> jax.Array:
    """Rounding can take a certain label's cost below zero. The gradient is left as it is."""
    return cost - lax.stop_gradient(jnp.minimum(cost, 0))


def loss(
    config: Config, *, x: jax.Array, labels: jax.Array, frames: jax.Array, counts: jax.Array
) -> Arrays:
    lattice = _Lattice(config, x, labels, frames, counts)

    def step(state: tuple, at: tuple) -> tuple[tuple, jax.Array]:
        (blank, label), (blank_emission, label_emission, active) = state, at
        before = lattice.before(label, _FLOOR)
        into_label = _log_add(label, blank, _floor(before, lattice.may_skip))
        new_blank = _floor(_log_add(blank, before) + blank_emission, lattice.has_blank)
        new_label = _floor(into_label + label_emission, lattice.has_label)
        # Keeping the largest state at 0 keeps float32's digits on long inputs.
        shift = lax.stop_gradient(jnp.maximum(new_blank, new_label).max(1, keepdims=True))
        blank = jnp.where(active, new_blank - shift, blank)
        label = jnp.where(active, new_label - shift, label)
        return (blank, label), jnp.where(active, shift, 0)[:, 0]

    (blank, label), shifts = lax.scan(step, lattice.start(_FLOOR), lattice.steps)
    cost = 0 - (lattice.at_end(_log_add(blank, lattice.before(label, _FLOOR))) + shifts.sum(0))
    if config.apply_softmax:
        cost = at_least_zero(cost)
    return {"loss": jnp.where(cost > -_FLOOR / 2, jnp.inf, cost)}


def _beats(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a > b) | jnp.isnan(a)


def align(
    config: Config, *, x: jax.Array, labels: jax.Array, frames: jax.Array, counts: jax.Array
) -> Arrays:
    """State 2j is pair j's blank and 2j + 1 its label. On a tie the later state wins."""
    lattice = _Lattice(config, lax.stop_gradient(x), labels, frames, counts)

    def step(state: tuple, at: tuple) -> tuple[tuple, jax.Array]:
        (blank, label), (blank_emission, label_emission, active) = state, at
        before = lattice.before(label, -jnp.inf)
        from_blank, left_label = _beats(blank, label), _beats(before, blank)
        into_label = jnp.where(from_blank, blank, label)
        skips = lattice.may_skip & _beats(before, into_label)
        new_blank = jnp.where(left_label, before, blank) + blank_emission
        new_label = jnp.where(skips, before, into_label) + label_emission
        back = [left_label.astype(jnp.int8), jnp.where(skips, 2, from_blank.astype(jnp.int8))]
        state = jnp.where(active, new_blank, blank), jnp.where(active, new_label, label)
        return state, jnp.where(active, lax.collapse(jnp.stack(back, axis=2), 1), 0)

    (blank, label), choices = lax.scan(step, lattice.start(-jnp.inf), lattice.steps)
    blank, label = lattice.at_end(blank), lattice.at_end(lattice.before(label, -jnp.inf))
    on_label = _beats(label, blank)
    score = jnp.where(on_label, label, blank)

    def trace(state: jax.Array, back: jax.Array) -> tuple[jax.Array, jax.Array]:
        taken = jnp.take_along_axis(back, state[:, None], axis=1, mode="clip")[:, 0]
        return state - taken.astype(jnp.int32), state

    states = lax.scan(trace, 2 * counts - on_label.astype(jnp.int32), choices, reverse=True)[1].T
    on_path = (states % 2 == 1) & numerics.within(frames, x.shape[1]) & (score > -jnp.inf)[:, None]
    classes = jnp.take_along_axis(lattice.classes, states // 2, axis=1, mode="clip")
    return {"path": jnp.where(on_path, classes, config.blank), "log_prob": score}
