"""A step's equations, with its products in the forms that the kernels can take."""

import collections
import enum
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._scan import graph, indexing
from jax_seqops._scan.graph import Atom, Eqn, Unfusable

MOST_PIECES = 8
"""Of one array, which the kernel reads as lanes."""


class Reads(enum.IntEnum):
    """The last of these that a value depends on."""

    LITERALS, INVARIANTS, INPUTS, CARRY = range(4)


class Step(graph.Graph):
    """The flat equations of a jaxpr from `(*carry, *xs)` to `(*new_carry, *ys)`."""

    def __init__(self, jaxpr: Any, carries: int, ahead: Collection[Atom] = ()) -> None:
        super().__init__()
        self.given_carry, self.xs = jaxpr.invars[:carries], jaxpr.invars[carries:]
        # A part of the carry that is only passed on, such as the weights, is invariant.
        changing = [var for i, var in enumerate(self.given_carry) if jaxpr.outvars[i] is not var]
        self.carry = [var for var in changing if var not in ahead]
        self._reads = dict.fromkeys(self.carry, Reads.CARRY)
        self._reads |= dict.fromkeys([*self.xs, *ahead], Reads.INPUTS)
        results = self.inline(jaxpr, jaxpr.invars)
        new = dict(zip(self.given_carry, results, strict=False))
        self.new_carry, self.ys = [new[var] for var in self.carry], results[carries:]
        self.ahead = {var: new[var] for var in changing if var in ahead}
        """The parts of the carry that run before the loop, with their new values."""
        self._known.clear()  # an equal equation of the user's might come too late to be reused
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
        if self.reads(*eqn.invars) == Reads.CARRY and (results := self._rewritten(eqn)):
            return results
        return self._append(eqn)

    def _append(self, eqn: Eqn) -> list[Atom]:
        results = super().add(eqn)
        self._reads.update(dict.fromkeys(results, self.reads(*eqn.invars)))
        return results

    def _rewritten(self, eqn: Eqn) -> list[Atom] | None:
        if eqn.primitive.name == "dot_general":
            return self._product_in_parts(eqn) or self._product_as_sum(eqn)
        function = indexing.as_slices(self, eqn)
        return self._add_traced(function, eqn.invars, eqn) if function else None

    def _add_traced(self, function: Any, arguments: Sequence[Atom], replaced: Eqn) -> list[Atom]:
        """Adds the equations of `function(*arguments)`, under the line of the one they replace."""
        jaxpr = jax.make_jaxpr(function)(*(atom.aval for atom in arguments))
        return self.inline(jaxpr, arguments, replaced.source_info)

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

        return self._add_traced(in_parts, [matrix, *joined.invars], eqn)

    def _product_as_sum(self, eqn: Eqn) -> list[Atom] | None:
        """Makes `(h * w).sum(-1)` of a product with a vector, such as a gate for a whole row."""
        contracted, batch = eqn.params["dimension_numbers"]
        shapes, result = [atom.aval.shape for atom in eqn.invars], eqn.outvars[0].aval
        free = [graph.free_axes(eqn, k) for k in range(2)]
        vectors = [all(shapes[k][i] == 1 for i in free[k]) for k in range(2)]
        others = [k for k in range(2) if self.reads(eqn.invars[1 - k]) == Reads.CARRY]
        if not any(vectors[k] for k in others) or all(shapes[0][i] == 1 for i in contracted[0]):
            return None

        def as_sum(*operands: jax.Array) -> jax.Array:
            a, b = (
                x.astype(result.dtype).transpose(*batch[k], *free[k], *contracted[k])
                for k, x in enumerate(operands)
            )
            first, middle = len(batch[0]), len(batch[0]) + len(free[0])
            terms = jnp.expand_dims(a, range(middle, result.ndim))
            terms *= jnp.expand_dims(b, range(first, middle))
            return lax.reduce_sum(terms, range(result.ndim, terms.ndim))

        return self._add_traced(as_sum, eqn.invars, eqn)

    def _products_of_one_input(self) -> list[list[Eqn]]:
        """Such as `x @ w` for each gate's own `w`."""
        groups = collections.defaultdict(list)
        for eqn in self.eqns:
            if eqn.primitive.name == "dot_general" and eqn.invars[1].aval.ndim == 2:
                (x, w), ((_, contracted), batch) = eqn.invars, eqn.params["dimension_numbers"]
                is_dense = tuple(contracted) == (0,) and not batch[0]
                if is_dense and (self.reads(x), self.reads(w)) == (Reads.INPUTS, Reads.INVARIANTS):
                    groups[x, w.aval, str(eqn.params)].append(eqn)
        return [group for group in groups.values() if 1 < len(group) <= MOST_PIECES]

    def _join(self, products: list[Eqn]) -> None:
        """Makes one product of them, whose result the kernel can then read in one piece."""
        first, count = products[0], len(self.eqns)
        # It takes the first one's place, where the later ones' matrices must then be ready.
        self.eqns.sort(key=lambda eqn: self.reads(*eqn.invars) > Reads.INVARIANTS)

        def joined(x: jax.Array, *matrices: jax.Array) -> list[jax.Array]:
            whole = first.primitive.bind(x, jnp.concatenate(matrices, 1), **first.params)
            return jnp.split(whole, len(matrices), -1)

        self._add_traced(joined, [first.invars[0], *(eqn.invars[1] for eqn in products)], first)
        (*added, last), earlier = self.eqns[count:], self.eqns[:count]
        last = last.replace(outvars=[eqn.outvars[0] for eqn in products])
        self.producers.update(dict.fromkeys(last.outvars, last))
        at = earlier.index(first)
        self.eqns = [*earlier[:at], *added, last, *(e for e in earlier[at:] if e not in products)]
