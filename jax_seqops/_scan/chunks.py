"""Runs chunks of time in parallel, where a pass is linear in its state and has few units.

One launch finds each chunk's affine map of the state. A second composes the maps, which gives each
chunk's first state, and a third runs the pass on all chunks. Most backward passes are linear.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jax_seqops._scan import graph, linear
from jax_seqops._scan.cell import Floats, Sequence
from jax_seqops._scan.program import Column, Pass, pruned

_MOST_STATES, _LEAST_STEPS, _MOST_CHUNKS, _LEAST_CHUNKS = 4, 64, 64, 8
_ENOUGH_THREADS = 1 << 16


def count(places: Any, steps: Any) -> int:
    """The maps cost a second reading of the inputs, which only many chunks repay."""
    if not (isinstance(places, int) and isinstance(steps, int)):
        return 1
    most = min(steps // _LEAST_STEPS, _ENOUGH_THREADS // places, _MOST_CHUNKS)
    return most if most >= _LEAST_CHUNKS else 1


def mapping_pass(program: Pass, states: int) -> Pass | None:
    """Its state is an affine map of the first `states`: the offset, and then each column."""
    if program.exchanges or states > _MOST_STATES:
        return None
    flat, state, new_state = graph.Graph(), program.state[:states], program.new_state[:states]
    for _ in range(states):
        column = [core.Var(state[0].aval) for _ in range(states)]
        given = dict(zip(state[:states], column, strict=True))
        if (
            new_column := linear.linear_part(program.eqns, new_state[:states], given, flat)
        ) is None:
            return None
        state, new_state = state + column, new_state + new_column
    eqns = program.eqns + flat.eqns
    bare = dataclasses.replace(program, stores={}, twins={})
    return pruned(dataclasses.replace(bare, eqns=eqns, state=state, new_state=new_state))


def identity_map(states: int) -> np.ndarray:
    return np.eye(states + 1, states, -1, np.float32).ravel()


def composing_pass(states: int) -> Pass:
    """Takes a state through the sequence `maps`, and stores it before each as `starts`."""

    def step(state: Floats, affine: Floats) -> Floats:
        new = affine[:states]
        for j, value in enumerate(state):
            for i, slope in enumerate(affine[(1 + j) * states :][:states]):
                # A reset in the chunk must end a NaN, and a zero state meet no overflow.
                is_zero = (slope == 0) | (value == 0)
                new[i] += lax.select(is_zero, np.float32(0), slope * value)
        return new

    scalar, float32 = jax.ShapeDtypeStruct((), np.float32), np.dtype(np.float32)
    jaxpr = jax.make_jaxpr(step)([scalar] * states, [scalar] * (states * (states + 1)))
    flat, state, affine = graph.Graph(), jaxpr.invars[:states], jaxpr.invars[states:]
    new_state = flat.inline(jaxpr, jaxpr.invars)
    loads = {"maps": Column(Sequence(len(affine), float32), affine)}
    stores = {"starts": Column(Sequence(states, float32), state)}
    return Pass(flat.eqns, state, new_state, [], [], loads, stores, {})
