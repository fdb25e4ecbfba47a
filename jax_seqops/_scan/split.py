"""Sorts a step's equations into those that must run in the loop, and those that XLA can take."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._scan import elementwise, graph
from jax_seqops._scan.graph import Atom, Eqn, Unfusable
from jax_seqops._scan.step import MOST_PIECES, Reads, Step


def matrix_side(step: Step, product: Eqn) -> int:
    """Which operand of a product in the loop is the matrix."""
    side = int(step.reads(product.invars[0]) == Reads.CARRY)
    if step.reads(product.invars[side]) > Reads.INVARIANTS:
        raise Unfusable("multiplies the state by a matrix that changes from step to step", product)
    return side


@dataclasses.dataclass(frozen=True)
class Loop:
    """What runs in the kernel."""

    step: Step
    eqns: list[Eqn]
    constants: list[Atom]
    """What it reads besides the carry and the matrices, and is the same at every step."""
    inputs: list[Atom]
    """What it reads that is not."""
    outputs: list[Atom]
    """What the `ys` need of its values."""


def _operands(step: Step, eqn: Eqn) -> list[Atom]:
    if eqn.primitive.name == "dot_general":
        return graph.variables([eqn.invars[1 - matrix_side(step, eqn)]])
    return graph.variables(eqn.invars)


def _is_cheap(eqn: Eqn, any_arithmetic: bool) -> bool:
    """Whether it costs the kernel less than another pass over memory would cost XLA."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    if not all(map(elementwise.has_dtype, (*graph.variables(eqn.invars), *eqn.outvars))):
        return False
    if name in ("split", "slice"):
        sizes = eqn.invars[0].aval.shape, result.shape
        starts = eqn.params.get("start_indices", [0] * result.ndim)
        return (
            not eqn.params.get("strides")
            and all(var.aval.shape == result.shape for var in eqn.outvars)
            and all(isinstance(size, int) for size in sizes[0])
            and all(w % p == s % p == 0 for w, p, s in zip(*sizes, starts, strict=True))
            and eqn.invars[0].aval.size <= MOST_PIECES * result.size
        )
    if name in ("broadcast_in_dim", "convert_element_type", "pvary"):
        return True
    is_arithmetic = elementwise.is_elementwise(eqn) and name != "custom_vjp_call"
    return any_arithmetic and is_arithmetic and jnp.issubdtype(result.dtype, jnp.inexact)


def _with_producers(step: Step, loop: list[Eqn], any_arithmetic: bool) -> list[Eqn]:
    """Adds the cheap equations that lead up to the loop, such as a broadcast or a bias."""
    wanted = {var for eqn in loop for var in _operands(step, eqn)}
    wanted.update(graph.variables(step.new_carry))
    added = []
    for eqn in reversed(step.eqns):
        reads = step.reads(*eqn.invars)
        if reads not in (Reads.LITERALS, Reads.INPUTS) or wanted.isdisjoint(eqn.outvars):
            continue
        adds_bias = eqn.primitive.name == "add" and min(map(step.reads, eqn.invars)) < reads
        if _is_cheap(eqn, any_arithmetic or adds_bias or reads == Reads.LITERALS):
            added.append(eqn)
            wanted.update(graph.variables(eqn.invars))
    return added[::-1] + loop


def _with_consumers(step: Step, loop: list[Eqn]) -> list[Eqn]:
    """Adds the casts of the loop's values, which make its outputs smaller.

    Any other function could have an infinite slope. The kernel would multiply that by the zero
    cotangent of a `y` that the loss does not use.
    """
    loop, defined = list(loop), {*step.carry, *(var for eqn in loop for var in eqn.outvars)}
    after = graph.needed_for(step.ys, step.eqns, defined)
    uses = collections.Counter(
        itertools.chain(graph.variables(step.ys), *(graph.variables(e.invars) for e in after))
    )
    for eqn in after:
        is_cast = eqn.primitive.name in ("convert_element_type", "real", "imag")
        if (
            is_cast
            and _is_cheap(eqn, True)
            and graph.identity(eqn.invars[0]) in defined
            and uses[eqn.invars[0]] == 1
        ):
            loop.append(eqn)
            defined.update(eqn.outvars)
    return loop


def loop_of(step: Step, with_neighbours: bool) -> Loop:
    """Only what leads from the carry to the new carry has to be in the loop."""
    eqns = graph.needed_for(step.new_carry, step.eqns)
    eqns = [eqn for eqn in eqns if step.reads(*eqn.invars) == Reads.CARRY]
    if with_neighbours:
        # Without an exchange, a kernel waits for memory and has time for any arithmetic.
        alone = not any(eqn.primitive.name in ("dot_general", "reduce_sum") for eqn in eqns)
        eqns = _with_producers(step, _with_consumers(step, eqns), alone)
    defined = {*step.carry, *(var for eqn in eqns for var in eqn.outvars)}
    read = graph.variables([*(v for eqn in eqns for v in _operands(step, eqn)), *step.new_carry])
    read = [var for var in read if var not in defined]
    sequential = {var for var in defined if step.reads(var) == Reads.CARRY}
    after = graph.needed_for(step.ys, step.eqns, sequential)
    return Loop(
        step,
        eqns,
        [var for var in read if step.reads(var) < Reads.INPUTS],
        [var for var in read if step.reads(var) == Reads.INPUTS],
        [var for var in graph.inputs_of(after, step.ys) if var in sequential],
    )


class Outside:
    """Runs the other equations: once if they are invariant, else over all steps at once."""

    def __init__(self, step: Step, xs: Sequence[Any]) -> None:
        self._step = step
        self.values = step.constants | dict(zip(step.xs, xs, strict=True))
        """With a first axis for time, unless they are invariant."""

    def compute(self, wanted: Sequence[Atom]) -> list[Any]:
        """Literals and invariants come as they are."""
        step = self._step
        eqns = graph.needed_for(wanted, step.eqns, self.values)
        once = [eqn for eqn in eqns if step.reads(*eqn.invars) < Reads.INPUTS]
        each_step = [eqn for eqn in eqns if step.reads(*eqn.invars) >= Reads.INPUTS]
        self._run(once, graph.inputs_of(each_step, wanted))
        self._run(each_step, graph.variables(wanted))
        return [a.val if graph.is_literal(a) else self.values[a] for a in wanted]

    def _run(self, eqns: list[Eqn], wanted: list[Atom]) -> None:
        defined = {var for eqn in eqns for var in eqn.outvars}
        results, inputs = [var for var in wanted if var in defined], graph.inputs_of(eqns, ())
        function = graph.as_function(inputs, eqns, results)
        axes = [0 if self._step.reads(var) >= Reads.INPUTS else None for var in inputs]
        if 0 in axes:
            function = jax.vmap(function, axes)
        try:
            self.values.update(zip(results, function(*map(self.values.get, inputs)), strict=True))
        except NotImplementedError as error:
            raise Unfusable(
                f"`jax.vmap` cannot run its other parts over all steps: {error}"
            ) from None
