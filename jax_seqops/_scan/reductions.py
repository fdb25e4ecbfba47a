"""Reductions other than sums, over the few values that one unit holds, such as maxout's pieces."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_seqops._scan.elementwise import Value

MOST_TERMS = 8


def _extreme(of_two: Callable[[Value, Value], Value], terms: Sequence[Value]) -> Value:
    """Tied terms share the gradient evenly, as in `jnp.max`. A chain of `lax.max` would not."""

    def chain(terms: Sequence[Value]) -> Value:
        return functools.reduce(of_two, terms)

    def jvp(primals: tuple[Sequence[Value]], tangents: tuple[Sequence[Value]]) -> Value:
        result = chain(*primals)
        ties = [(term == result).astype(np.float32) for term in primals[0]]
        return result, sum(map(lax.mul, ties, *tangents)) / jnp.maximum(sum(ties), 1)

    if terms[0].dtype != np.float32:
        return chain(terms)
    function = jax.custom_jvp(chain)
    function.defjvp(jvp)
    return function(terms)


def _place_of(of_two: Callable[[Value, Value], Value], terms: Sequence[Value]) -> Value:
    """The first extreme term's index. A NaN counts as extreme."""
    terms = [term.astype(np.int32) if term.dtype == np.bool_ else term for term in terms]
    best = functools.reduce(of_two, terms)
    place: Value = np.int32(0)
    for index, term in reversed(list(enumerate(terms))):
        place = jnp.where((term == best) | (term != term), np.int32(index), place)
    return place


BY_PRIMITIVE: dict[str, Callable[[Sequence[Value]], Value]] = {
    "argmax": functools.partial(_place_of, lax.max),
    "argmin": functools.partial(_place_of, lax.min),
    "reduce_and": functools.partial(functools.reduce, lax.bitwise_and),
    "reduce_max": functools.partial(_extreme, lax.max),
    "reduce_min": functools.partial(_extreme, lax.min),
    "reduce_or": functools.partial(functools.reduce, lax.bitwise_or),
    "reduce_prod": functools.partial(functools.reduce, lax.mul),
}
