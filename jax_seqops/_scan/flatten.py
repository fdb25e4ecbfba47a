"""Rewrites branches, short loops and factored matrices, for a step that cannot fuse as it is."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_seqops._scan.graph import Atom, Eqn
from jax_seqops._scan.step import Reads, Step

_MOST_UNROLLED = 16


def _nested(eqns: Sequence[Eqn]) -> Iterator[Eqn]:
    for eqn in eqns:
        yield eqn
        for jaxpr in core.jaxprs_in_params(eqn.params):
            yield from _nested(jaxpr.eqns)


def _may_always_run(cond: Eqn) -> bool:
    """Where its branch is not taken, a loop might never end, and foreign code might raise."""
    return not any(
        eqn.primitive.name in ("while", "pure_callback", "ffi_call")
        or eqn.params.get("branches_platforms")
        for eqn in _nested([cond])
    )


def _is_inexact(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _unrolled(loop: Eqn, *operands: jax.Array) -> list[jax.Array]:
    body, length = loop.params["jaxpr"], loop.params["length"]
    # The operands are constants, carries and sequences, and only sequences gain an axis.
    carries = sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(loop.outvars, body.outvars, strict=True)
    )
    whole = sum(x.ndim == var.aval.ndim for x, var in zip(operands, body.invars, strict=True))
    constants, carry = operands[: whole - carries], operands[whole - carries : whole]
    ys = {}
    for index in range(length)[:: -1 if loop.params["reverse"] else 1]:
        xs = (lax.index_in_dim(x, index, keepdims=False) for x in operands[whole:])
        results = core.jaxpr_as_fun(body)(*constants, *carry, *xs)
        carry, ys[index] = results[:carries], results[carries:]
    return [*carry, *map(jnp.stack, zip(*(ys[index] for index in range(length)), strict=True))]


class FlatStep(Step):
    def __init__(self, jaxpr: Any, carries: int, ahead: Collection[Atom] = ()) -> None:
        self._taken: Atom | None = None
        """While a branch is added, whether the step takes it."""
        self._guards: dict[Atom, Atom] = {}
        super().__init__(jaxpr, carries, ahead)

    def _rewritten(self, eqn: Eqn) -> list[Atom] | None:
        name = eqn.primitive.name
        if name == "cond" and _may_always_run(eqn):
            return self._selected(eqn)
        if name == "scan" and eqn.params["length"] in range(1, _MOST_UNROLLED + 1):
            return self._add_traced(functools.partial(_unrolled, eqn), eqn.invars, eqn)
        return super()._rewritten(eqn) or (self._folded(eqn) if name == "dot_general" else None)

    def _selected(self, cond: Eqn) -> list[Atom]:
        """Runs all branches, and picks one's results."""
        (which, *operands), outer, results = cond.invars, self._taken, []
        for index, branch in enumerate(cond.params["branches"]):
            (taken,) = self._add_traced(lambda which, i=index: which == i, [which], cond)
            if outer is not None:
                (taken,) = self._add_traced(lax.bitwise_and, [outer, taken], cond)
            self._taken = taken
            results.append(self.inline(branch, self._guarded(operands, cond)))
            self._taken = outer
        picked = zip(*results, strict=True)
        return [self._add_traced(lax.select_n, [which, *cases], cond)[0] for cases in picked]

    def _guarded(self, atoms: Sequence[Atom], eqn: Eqn) -> list[Atom]:
        """Where the branch is not taken, these are 1 and get no gradient, whatever it computes."""
        taken, self._taken, results = self._taken, None, []
        for atom in atoms:
            varies = self.reads(atom) >= Reads.INPUTS and _is_inexact(atom)
            if varies and self._guards.get(atom) is not taken:
                (atom,) = self._add_traced(
                    lambda taken, x: lax.select(taken, x, lax.full_like(x, 1)), [taken, atom], eqn
                )
                self._guards[atom] = taken
            results.append(atom)
        self._taken = taken
        return results

    def _append(self, eqn: Eqn) -> list[Atom]:
        """A guarded weight would change from step to step, so what it meets is guarded instead."""
        has_weight = any(self.reads(a) == Reads.INVARIANTS and _is_inexact(a) for a in eqn.invars)
        if self._taken is None or not has_weight:
            return super()._append(eqn)
        results = super()._append(eqn.replace(invars=self._guarded(eqn.invars, eqn)))
        return self._guarded(results, eqn)

    def _dense(self, eqn: Eqn | None) -> tuple[int, int, int] | None:
        """For the state times a fixed matrix: the matrix's side, and each one's contracted axis."""
        if not eqn or eqn.primitive.name != "dot_general":
            return None
        side = int(self.reads(eqn.invars[0]) == Reads.CARRY)
        (contracted, batch), matrix = eqn.params["dimension_numbers"], eqn.invars[side]
        is_fixed = matrix.aval.ndim == 2 and self.reads(matrix) <= Reads.INVARIANTS
        if not is_fixed or batch[0] or len(contracted[0]) != 1:
            return None
        return side, contracted[1 - side][0], contracted[side][0]

    def _folded(self, second: Eqn) -> list[Atom] | None:
        """Makes `h @ (u @ v)` of `(h @ u) @ v`, where `h @ u` does not fill whole gates."""
        if not (of_second := self._dense(second)):
            return None
        v_side, inner_axis, v_axis = of_second
        inner, v = second.invars[1 - v_side], second.invars[v_side]
        if not (of_first := self._dense(first := self.producers.get(inner))) or not first:
            return None
        u_side, h_axis, u_axis = of_first
        h, u = first.invars[1 - u_side], first.invars[u_side]
        if (
            inner_axis != (inner.aval.ndim - 1) * u_side
            or u.aval.shape[1 - u_axis] % u.aval.shape[u_axis] == 0
            or len({atom.aval.dtype for atom in (h, u, inner, v)}) > 1
            or first.params["precision"] != second.params["precision"]
        ):
            return None

        def folded(h: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
            w = lax.dot_general(u, v, (((1 - u_axis,), (v_axis,)), ((), ())), "highest")
            order = 1 if v_side else -1
            numbers = (((h_axis,), (0,))[::order], ((), ()))
            params = second.params | {"dimension_numbers": numbers}
            return second.primitive.bind(*(h, w)[::order], **params)

        return self._add_traced(folded, [h, u, v], second)
