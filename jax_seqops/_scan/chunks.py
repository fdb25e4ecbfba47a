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

from jax_seqops._scan import graph, passes
from jax_seqops._scan.cell import Floats, Sequence
from jax_seqops._scan.graph import Atom
from jax_seqops._scan.passes import Column, Pass

_MOST_STATES, _LEAST_STEPS, _MOST_CHUNKS, _LEAST_CHUNKS = 4, 64, 64, 8
_ENOUGH_THREADS = 1 << 16


def count(places: Any, steps: Any) -> int:
    """The maps cost a second reading of the inputs, which only many chunks repay."""
    if not (isinstance(places, int) and isinstance(steps, int)):
        return 1
    most = min(steps // _LEAST_STEPS, _ENOUGH_THREADS // places, _MOST_CHUNKS)
    return most if most >= _LEAST_CHUNKS else 1


def _linear_part(program: Pass, states: int, flat: graph.Graph, column: list[Atom]) -> Any:
    """Adds the equations that take `column` through a step without its offsets, if it is affine."""
    moved = dict(zip(program.state[:states], column, strict=True))

    def read(atom: Atom) -> Atom:
        zero = core.Literal(np.float32(0), column[0].aval)
        return zero if graph.is_literal(atom) else moved.get(atom, zero)

    for eqn in graph.needed_for(program.new_state[:states], program.eqns):
        name = eqn.primitive.name
        varies = [not graph.is_literal(atom) and atom in moved for atom in eqn.invars]
        if not any(varies):
            continue
        if name in ("add", "add_any", "sub", "neg", "stop_gradient"):
            operands = list(map(read, eqn.invars))
        elif name == "select_n" and not varies[0]:
            operands = [eqn.invars[0], *map(read, eqn.invars[1:])]
        elif (name == "mul" and not all(varies)) or (name == "div" and not varies[1]):
            operands = [read(a) if v else a for a, v in zip(eqn.invars, varies, strict=True)]
        else:
            return None
        moved[eqn.outvars[0]] = flat.add(eqn.replace(invars=operands))[0]
    return list(map(read, program.new_state[:states]))


def mapping_pass(program: Pass, states: int) -> Pass | None:
    """Its state is an affine map of the first `states`: the offset, and then each column."""
    if program.exchanges or states > _MOST_STATES:
        return None
    flat, state, new_state = graph.Graph(), program.state[:states], program.new_state[:states]
    for _ in range(states):
        column = [core.Var(state[0].aval) for _ in range(states)]
        if (new_column := _linear_part(program, states, flat, column)) is None:
            return None
        state, new_state = state + column, new_state + new_column
    eqns = program.eqns + flat.eqns
    return passes.pruned(
        dataclasses.replace(program, eqns=eqns, state=state, new_state=new_state, stores={})
    )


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
