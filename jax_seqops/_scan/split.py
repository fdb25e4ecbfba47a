"""Sorts a step's equations into those that must run in the loop, and those that XLA can take."""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._scan import elementwise, graph
from jax_seqops._scan.graph import Atom, Eqn, Unfusable

_MOST_PIECES = 8


class Reads(enum.IntEnum):
    """The last of these that a value depends on."""

    LITERALS, INVARIANTS, INPUTS, CARRY = range(4)


class Step(graph.Graph):
    """The flat equations of a jaxpr from `(*carry, *xs)` to `(*new_carry, *ys)`."""

    def __init__(self, jaxpr: Any, carries: int) -> None:
        super().__init__()
        self.carry, self.xs = jaxpr.invars[:carries], jaxpr.invars[carries:]
        self._reads = dict.fromkeys(self.carry, Reads.CARRY) | dict.fromkeys(self.xs, Reads.INPUTS)
        results = self.inline(jaxpr, jaxpr.invars)
        self.new_carry, self.ys = results[:carries], results[carries:]
        for products in self._products_of_one_input():
            self._join(products)

    def reads(self, *atoms: Atom) -> Reads:
        found = (self._reads.get(var, Reads.INVARIANTS) for var in graph.variables(atoms))
        return max(found, default=Reads.LITERALS)

    def add(self, eqn: Eqn) -> list[Atom]:
        if eqn.effects or eqn.primitive.name == "rng_uniform":
            raise Unfusable("has a side effect", eqn)
        for atom in (*eqn.invars, *eqn.outvars):
            dtype = getattr(atom.aval, "dtype", None)
            # Other kinds of key give other numbers under `vmap`.
            if dtype is None or (str(dtype).startswith("key") and str(dtype) != "key<fry>"):
                raise Unfusable(f"works on a {atom.aval.str_short()}", eqn)
        if eqn.primitive.name == "dot_general" and (results := self._product_in_parts(eqn)):
            return results
        results = super().add(eqn)
        self._reads.update(dict.fromkeys(results, self.reads(*eqn.invars)))
        return results

    def _product_in_parts(self, eqn: Eqn) -> list[Atom] | None:
        """Makes `h @ w[:H] + x @ w[H:]` of `concatenate([h, x]) @ w`."""
        side = self.reads(eqn.invars[1]) == Reads.CARRY
        operand, matrix = eqn.invars[side], eqn.invars[not side]
        if self.reads(operand) != Reads.CARRY or self.reads(matrix) > Reads.INVARIANTS:
            return None
        joined = self.producers.get(operand)
        if joined and joined.primitive.name == "convert_element_type":
            joined = self.producers.get(joined.invars[0])
        contracted = eqn.params["dimension_numbers"][0]
        if not joined or joined.primitive.name != "concatenate":
            return None
        if (axis := joined.params["dimension"]) not in contracted[side]:
            return None
        matrix_axis = contracted[not side][contracted[side].index(axis)]

        def in_parts(w: jax.Array, *parts: jax.Array) -> jax.Array:
            blocks = lax.split(w, [part.shape[axis] for part in parts], matrix_axis)
            terms = []
            for part, block in zip(parts, blocks, strict=True):
                # cuBLAS must not get a pointer into the middle of `w`.
                pair = part.astype(operand.aval.dtype), lax.optimization_barrier(block)
                terms.append(eqn.primitive.bind(*pair[:: -1 if side else 1], **eqn.params))
            return sum(terms[1:], terms[0])

        arguments = [matrix, *joined.invars]
        jaxpr = jax.make_jaxpr(in_parts)(*(atom.aval for atom in arguments))
        return self.inline(jaxpr, arguments, eqn.source_info)

    def _products_of_one_input(self) -> list[list[Eqn]]:
        """Such as `x @ w` for each gate's own `w`."""
        groups = collections.defaultdict(list)
        for eqn in self.eqns:
            if eqn.primitive.name == "dot_general" and eqn.invars[1].aval.ndim == 2:
                (x, w), ((_, contracted), batch) = eqn.invars, eqn.params["dimension_numbers"]
                is_dense = tuple(contracted) == (0,) and not batch[0]
                if is_dense and (self.reads(x), self.reads(w)) == (Reads.INPUTS, Reads.INVARIANTS):
                    groups[x, w.aval, str(eqn.params)].append(eqn)
        return [group for group in groups.values() if 1 < len(group) <= _MOST_PIECES]

    def _join(self, products: list[Eqn]) -> None:
        """Makes one product of them, whose result the kernel can then read in one piece."""
        first, count = products[0], len(self.eqns)

        def joined(x: jax.Array, *matrices: jax.Array) -> list[jax.Array]:
            whole = first.primitive.bind(x, jnp.concatenate(matrices, 1), **first.params)
            return jnp.split(whole, len(matrices), -1)

        arguments = [first.invars[0], *(eqn.invars[1] for eqn in products)]
        jaxpr = jax.make_jaxpr(joined)(*(atom.aval for atom in arguments))
        self.inline(jaxpr, arguments, first.source_info)
        (*added, last), earlier = self.eqns[count:], self.eqns[:count]
        last = last.replace(outvars=[eqn.outvars[0] for eqn in products])
        self.producers.update(dict.fromkeys(last.outvars, last))
        at = earlier.index(first)
        eqns = [*earlier[:at], *added, last, *(e for e in earlier[at:] if e not in products)]
        # A later product's matrix must now be ready sooner.
        self.eqns = sorted(eqns, key=lambda eqn: self.reads(*eqn.invars) > Reads.INVARIANTS)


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
            and eqn.invars[0].aval.size <= _MOST_PIECES * result.size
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


def _with_consumers(step: Step, loop: list[Eqn], any_arithmetic: bool) -> list[Eqn]:
    """Adds the cheap equations that turn one of the loop's values into another of its shape."""
    loop, defined = list(loop), {*step.carry, *(var for eqn in loop for var in eqn.outvars)}
    after = graph.needed_for(step.ys, step.eqns, defined)
    uses = collections.Counter(
        itertools.chain(graph.variables(step.ys), *(graph.variables(e.invars) for e in after))
    )
    for eqn in after:
        varying = [v for v in graph.variables(eqn.invars) if step.reads(v) > Reads.INVARIANTS]
        if (
            len(varying) == 1
            and varying[0] in defined
            and uses[varying[0]] == 1
            and [var.aval.shape for var in eqn.outvars] == [varying[0].aval.shape]
            and _is_cheap(eqn, any_arithmetic)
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
        eqns = _with_producers(step, _with_consumers(step, eqns, alone), alone)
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
