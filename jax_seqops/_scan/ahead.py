"""Parts of the carry that can run ahead of the state, such as a counter or a key that is split.

They hold no floats and depend on none in the carry. Their values at all steps are worked out first,
and are then inputs like `xs`.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._scan import graph, split
from jax_seqops._scan.graph import Atom
from jax_seqops._scan.step import Reads, Step

# Such a step is a few instructions, so XLA's loop would be mostly overhead.
_UNROLL = 4


def parts_of(step: Step) -> set[Atom]:
    read = {
        var: set(graph.inputs_of(graph.needed_for([new], step.eqns), [new])) & set(step.carry)
        for var, new in zip(step.carry, step.new_carry, strict=True)
        if not jnp.issubdtype(var.aval.dtype, jnp.inexact)
    }
    parts = set(read)
    while dependent := {var for var in parts if not read[var] <= parts}:
        parts -= dependent
    return parts


def increment_of(step: Step, var: Atom) -> Atom | None:
    """What each step adds to it, if it is a counter."""
    new = step.ahead[var]
    eqn = None if graph.is_literal(new) else step.producers.get(new)
    if not eqn or eqn.primitive.name != "add":
        return None
    others = [atom for atom in eqn.invars if atom is not var]
    return others[0] if len(others) == 1 and step.reads(*others) <= Reads.INVARIANTS else None


def run(
    step: Step, outside: split.Outside, first: Mapping[Atom, Any], steps: Any, reverse: bool
) -> dict[Atom, jax.Array]:
    """Gives `outside` their values at every step, and returns the last."""
    last, others = {}, []
    for var in step.ahead:
        if (increment := increment_of(step, var)) is None:
            others.append(var)
            continue
        (amount,), counts = outside.compute([increment]), jnp.arange(steps).astype(var.aval.dtype)
        counts = jnp.expand_dims(lax.rev(counts, [0] * reverse), range(1, 1 + var.aval.ndim))
        start = jnp.expand_dims(first[var], 0)
        outside.values[var] = start + counts * jnp.broadcast_to(amount, start.shape)
        last[var] = outside.values[var][0 if reverse else -1] + amount
    return last | _in_a_loop(step, outside, {var: first[var] for var in others}, steps, reverse)


def _in_a_loop(
    step: Step, outside: split.Outside, first: dict[Atom, Any], steps: Any, reverse: bool
) -> dict[Atom, jax.Array]:
    if not first:
        return {}
    results, serial, eqns = [step.ahead[var] for var in first], set(first), []
    for eqn in graph.needed_for(results, step.eqns):
        if not serial.isdisjoint(graph.variables(eqn.invars)):
            eqns.append(eqn)
            serial.update(eqn.outvars)
    others = [var for var in graph.inputs_of(eqns, results) if var not in first]
    fixed = [var for var in others if step.reads(var) < Reads.INPUTS]
    varying = [var for var in others if var not in fixed]
    function = graph.as_function([*fixed, *first, *varying], eqns, results)
    constants = outside.compute(fixed)
    last, sequences = lax.scan(
        lambda carry, xs: (function(*constants, *carry, *xs[0]), carry),
        list(first.values()),
        (outside.compute(varying), jnp.arange(steps)),  # `length` could not be symbolic
        reverse=reverse,
        unroll=_UNROLL if hasattr(steps, "__index__") else 1,
    )
    outside.values.update(zip(first, sequences, strict=True))
    return dict(zip(first, last, strict=True))
