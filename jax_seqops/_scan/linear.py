"""Finds where a pass is linear in some of its values, and uses that to save an exchange."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.extend import core

from jax_seqops._scan import graph
from jax_seqops._scan.graph import Atom, Eqn
from jax_seqops._scan.program import TOTALS_AT_ONCE, Exchange, Pass, pruned

_SCALAR = jax.core.ShapedArray((), np.float32)
_SUMS = ("add", "add_any", "sub", "neg", *graph.NO_EFFECT_ON_SCALARS)


def _number(value: float) -> Atom:
    return core.Literal(np.float32(value), _SCALAR)


def linear_part(
    eqns: Sequence[Eqn], results: Sequence[Atom], given: Mapping[Atom, Atom], flat: graph.Graph
) -> list[Atom] | None:
    """If `results` are affine in the keys of `given`, adds their linear part at its values."""
    moved = dict(given)

    def read(atom: Atom) -> Atom:
        return _number(0) if graph.is_literal(atom) else moved.get(atom, _number(0))

    for eqn in graph.needed_for(results, eqns):
        name = eqn.primitive.name
        varies = [not graph.is_literal(atom) and atom in moved for atom in eqn.invars]
        if not any(varies):
            continue
        if name in _SUMS:
            operands = list(map(read, eqn.invars))
        elif name == "select_n" and not varies[0]:
            operands = [eqn.invars[0], *map(read, eqn.invars[1:])]
        elif (name == "mul" and not all(varies)) or (name == "div" and not varies[1]):
            operands = [read(a) if v else a for a, v in zip(eqn.invars, varies, strict=True)]
        else:
            return None
        moved[eqn.outvars[0]] = flat.add(eqn.replace(invars=operands))[0]
    return list(map(read, results))


def _at_zero(eqns: Sequence[Eqn], result: Atom, var: Atom, flat: graph.Graph) -> Atom:
    """Adds the equations for `result` where `var` is zero."""
    moved = {var: _number(0)}
    for eqn in graph.needed_for([result], eqns):
        if not moved.keys().isdisjoint(graph.variables(eqn.invars)):
            operands = [a if graph.is_literal(a) else moved.get(a, a) for a in eqn.invars]
            moved[eqn.outvars[0]] = flat.add(eqn.replace(invars=operands))[0]
    return moved[result]


def _awaited(program: Pass) -> tuple[list[list[int]], list[int]]:
    """For each exchange, those whose results it reads, and the longest chain before it."""
    source = {var: i for i, exchange in enumerate(program.exchanges) for var in exchange.received}
    awaited = []
    for exchange in program.exchanges:
        read = graph.inputs_of(graph.needed_for(exchange.sent, program.eqns), exchange.sent)
        awaited.append([source[var] for var in read if var in source])
    depths = [0] * len(awaited)
    for _ in awaited:
        depths = [max((depths[i] + 1 for i in some), default=0) for some in awaited]
    return awaited, depths


def _sent_earlier(program: Pass, later: Exchange, earlier: Exchange) -> Pass | None:
    """`total(a + b * r)` is `total(a) + total(b) * r`, if `r` is the same for all units."""
    (term,), (r,), flat = later.sent, earlier.received, graph.Graph()
    slope = linear_part(program.eqns, [term], {r: _number(1)}, flat)
    if slope is None:
        return None
    terms = _at_zero(program.eqns, term, r, flat), *slope
    totals, joined = [core.Var(_SCALAR) for _ in terms], graph.Graph()
    joined.inline(jax.make_jaxpr(lambda a, b, r: a + b * r)(*[_SCALAR] * 3), [*totals, r])
    joined.eqns[-1] = joined.eqns[-1].replace(outvars=later.received)
    exchanges = [exchange for exchange in program.exchanges if exchange is not later]
    exchanges += [Exchange([a], [b], None) for a, b in zip(terms, totals, strict=True)]
    eqns = joined.eqns + program.eqns + flat.eqns
    return pruned(dataclasses.replace(program, eqns=eqns, exchanges=exchanges))


def with_fewer_rounds(program: Pass) -> Pass:
    """Sends a total together with the one that it waits for, as a norm's gradient allows."""
    exchanges, (awaited, depths) = program.exchanges, _awaited(program)
    for later, some, depth in zip(exchanges, awaited, depths, strict=True):
        last = [exchanges[i] for i in some if depths[i] == depth - 1]
        totals_only = all(exchange.first_gate is None for exchange in (later, *last))
        has_room = depths.count(depth - 1) + 2 <= TOTALS_AT_ONCE
        pays = len(last) == 1 and totals_only and has_room and depths.count(depth) == 1
        if pays and (shorter := _sent_earlier(program, later, last[0])):
            return with_fewer_rounds(shorter)
    return program
