"""Random steps that move their arrays about freely, so that only some of them can fuse."""

import functools
import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

STEPS = 3


def fitted(x, shape, rng):
    """`x` with that shape, by the most ordinary means that gets there."""
    size = math.prod(shape)
    if x.shape == shape:
        return x
    if x.ndim <= len(shape) and all(
        a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        return jnp.broadcast_to(x, shape)
    if x.shape[::-1] == shape:
        return x.T
    if x.size == size:
        return x.reshape(shape)
    if x.shape and x.shape[:-1] == shape[:-1] and shape and x.shape[-1] % shape[-1] == 0:
        parts = jnp.split(x, x.shape[-1] // shape[-1], -1)
        return parts[rng.integers(len(parts))] + parts[-1]
    return fitted(x.mean(rng.integers(x.ndim), keepdims=x.ndim <= len(shape)), shape, rng)


class _Trace:
    """One call of a step. The same seed gives the same equations each time."""

    def __init__(self, seed, units, weights, values):
        self.rng, self.units = np.random.default_rng(seed), units
        self.weights, self.values = weights, list(values)
        self.offsets = itertools.count()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def value(self):
        return self.pick(*self.values, *self.values[-2:])

    def weight(self, *shape):
        """Computed in the step, just before its use."""
        start = next(self.offsets)
        flat = self.weights[start : start + math.prod(shape)]
        return self.pick(flat.reshape(shape), flat.reshape(shape[::-1]).T)

    def matrix_for(self, a, gates):
        return self.weight(a.shape[-1], gates * self.units)

    def product(self, a):
        w = self.matrix_for(a, self.pick(1, 1, 2))
        return self.pick(lambda: a @ w, lambda: jnp.einsum("ki,...i->...k", w.T, a))()

    def product_for_each_gate(self, a):
        return sum(jnp.sin(a @ self.matrix_for(a, 1)) for _ in range(self.pick(2, 3)))

    def product_with_a_vector(self, a):
        return a @ self.weight(a.shape[-1], *self.pick((), (1,)))

    def pair(self, a):
        return self.pick(jnp.add, jnp.multiply, jnp.hypot)(a, self.like(a))

    def like(self, a):
        other = self.pick(self.value, self.value, lambda: self.weight(*a.shape[-1:]))()
        return fitted(other, a.shape, self.rng)

    def axis(self, a):
        return self.pick(-1, -1, *range(a.ndim))

    def concatenated(self, a):
        return jnp.concatenate([a, self.like(a)], self.axis(a))

    def stacked(self, a):
        return jnp.stack([a, self.like(a)], self.axis(a))

    def sliced(self, a):
        size = a.shape[axis := self.axis(a)]
        bounds = self.pick((0, -(-size // 2), 1), (size // 2, size, 1), (0, size, 2), (0, 1, 1))
        return lax.slice_in_dim(a, *bounds, axis % a.ndim)

    def updated(self, a):
        axis = self.axis(a) % a.ndim
        half = a.shape[axis] // 2
        place = (*[slice(None)] * axis, self.pick(0, -1, slice(half, None), slice(0, half + 1)))
        update = getattr(a.at[place], self.pick("set", "add", "subtract"))
        return self.pick(update(self.like(a)[place]), jnp.flip(a, axis), jnp.take(a, half, axis))

    def reshaped(self, a):
        halves = (2, -1) if a.shape[-1] % 2 == 0 else (1, -1)
        return a.reshape(*a.shape[:-1], *self.pick(halves, halves[::-1]))

    def reduced(self, a):
        function = self.pick(jnp.mean, jnp.mean, jnp.max, jnp.min, jnp.prod)
        return function(a, self.axis(a), keepdims=self.pick(False, True))

    def masked(self, a):
        return jnp.where(self.like(a) > 0.1, a, self.pick(0, self.like(a)))

    def add_one(self):
        kinds = [self.product, self.product_for_each_gate, self.product_with_a_vector]
        kinds += [self.concatenated, self.stacked, self.sliced, self.reshaped, self.reduced]
        kinds += [self.pair, self.pair, self.masked, self.updated, jnp.transpose, jnp.tanh]
        result = self.pick(*kinds)(jnp.atleast_1d(self.value()))
        self.values += [result] * (result.size < 600 and max(result.shape, default=0) < 70)


def _step(seed, units, count, weights, carry, x):
    trace = _Trace(seed, units, weights, [*x, *carry])
    for _ in range(count):
        trace.add_one()

    def new(old):
        terms = (fitted(trace.value(), old.shape, trace.rng) for _ in range(2))
        return trace.pick(*[jnp.sin(old + sum(terms))] * 5, fitted(x[0], old.shape, trace.rng), old)

    return [new(old) for old in carry], [trace.value(), trace.pick(1.0, *carry, *x)]


def random_spelling(seed):
    """The weights, the carry, `xs` and the step. Sizes are often 1, or equal to each other."""
    rng = np.random.default_rng([seed, 1])
    rows, units = int(rng.choice([1, 2, 3, 4])), int(rng.choice([1, 2, 4, 6, 12]))
    shapes = [*[(rows, units)] * 6, (units,), (rows,), (rows, 1), (rows, 2, units), ()]

    def some(*leading):
        chosen = rng.integers(len(shapes), size=rng.integers(1, 3))
        return [np.float32(rng.normal(size=(*leading, *shapes[i]))) for i in chosen]

    weights = np.float32(rng.normal(size=2000) / 3)
    return weights, some(), some(STEPS), functools.partial(_step, seed, units, rng.integers(2, 8))
