"""The three programs that a kernel runs for a cell: inference, forward and backward.

JAX differentiates the cell with its exchanges cut open: what a unit sends counts as a result, and
what it receives as an argument. The backward pass is then another cell of the same kind. Its state
is the gradient of the state and of the constants, and its exchanges are the transposed ones.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_seqops._scan import graph, linear
from jax_seqops._scan.cell import Cell, Floats, Sequence
from jax_seqops._scan.graph import Atom, Eqn
from jax_seqops._scan.program import Column, Exchange, Pass, pruned

_FLOAT32 = np.dtype(np.float32)


class _Arguments(NamedTuple):
    state: Floats
    constants: Floats
    inputs: list[Floats]
    products: list[Floats]
    totals: Floats


class _Results(NamedTuple):
    state: Floats
    outputs: list[Floats]
    operands: Floats
    terms: Floats


class _CutOpen:
    def __init__(self, arguments: _Arguments) -> None:
        self._arguments = arguments
        self.operands: Floats = []
        self.terms: Floats = []

    def product(self, index: int, operand: Any) -> Floats:
        self.operands.append(operand)
        return self._arguments.products[index]

    def total(self, index: int, term: Any) -> Any:
        self.terms.append(term)
        return self._arguments.totals[index]


def _is_zero(atom: Atom) -> bool:
    return graph.is_literal(atom) and atom.val == 0


def _named(prefix: str, sequences: Iterable[Sequence], atoms: list[Floats]) -> dict[str, Column]:
    pairs = zip(sequences, atoms, strict=True)
    return {f"{prefix}{i}": Column(*pair) for i, pair in enumerate(pairs)}


def _in_arrays(groups: dict[Sequence, list[Atom]], gradients: list[Sequence]) -> dict[str, Column]:
    """Gives saved values the shapes of the `gradients` where it can, which then overwrite them."""
    columns, left = [], dict(groups)
    for gradient in gradients:
        kind = dataclasses.replace(gradient, lanes=1)
        if len(atoms := left.get(kind, [])) >= gradient.lanes:
            columns.append(Column(gradient, atoms[: gradient.lanes]))
            left[kind] = atoms[gradient.lanes :]
    for kind, atoms in left.items():
        columns += [Column(dataclasses.replace(kind, lanes=len(atoms)), atoms)] * bool(atoms)
    return {f"saved{i}": column for i, column in enumerate(columns)}


class Passes:
    """Equal for cells that compute the same, so that JAX can reuse what it compiled."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self._first_gates = np.cumsum([0, *(p.lanes for p in cell.products)])[:-1].tolist()

        def scalars(count: int) -> Floats:
            return [jax.ShapeDtypeStruct((), _FLOAT32)] * count

        def step(arguments: _Arguments) -> _Results:
            cut = _CutOpen(arguments)
            return _Results(*cell.step(*arguments[:3], cut), cut.operands, cut.terms)

        def with_gradient(arguments: _Arguments, cotangents: _Results) -> Any:
            results, pull_back = jax.vjp(step, arguments)
            return results, *pull_back(cotangents)

        inputs, outputs, products = (
            [scalars(sequence.lanes) for sequence in some]
            for some in (cell.inputs, cell.outputs, cell.products)
        )
        state, totals = scalars(len(cell.state)), scalars(cell.totals)
        arguments = _Arguments(state, scalars(cell.constants), inputs, products, totals)
        cotangents = _Results(state, outputs, scalars(len(products)), totals)

        eqns, (given,), results, primal_text = self._trace(step, arguments)
        self.inference = pruned(self._forward(eqns, given, results, {}))
        self._eqns, self._given, self._found, text = self._trace(
            with_gradient, arguments, cotangents
        )
        self._key = str(vars(cell) | {"step": None}), primal_text, text
        self.training = functools.cache(self._training)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Passes) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Passes({len(self.inference.eqns)} equations)"

    @staticmethod
    def _trace(function: Any, *arguments: Any) -> tuple[list[Eqn], Any, Any, str]:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        flat = graph.Graph(graph.CALLS | graph.CUSTOM_CALLS)
        results = flat.inline(jaxpr, jaxpr.invars)
        assert not flat.constants
        given = jax.tree.unflatten(jax.tree.structure(arguments), jaxpr.invars)
        return flat.eqns, given, jax.tree.unflatten(jax.tree.structure(shapes), results), str(jaxpr)

    def _forward(self, eqns: list[Eqn], given: Any, found: Any, saved: dict[str, Column]) -> Pass:
        cell = self.cell
        products = zip(found.operands, given.products, self._first_gates, strict=True)
        totals = zip(found.terms, given.totals, strict=True)
        return Pass(
            eqns,
            given.state,
            found.state,
            given.constants,
            [Exchange([operand], gates, first) for operand, gates, first in products]
            + [Exchange([term], [total], None) for term, total in totals],
            loads=_named("input", cell.inputs, given.inputs),
            stores=_named("output", cell.outputs, found.outputs) | saved,
            twins={},
        )

    def _training(self, wrt: Collection[str]) -> tuple[Pass, Pass]:
        """The forward and the backward pass, for the gradients of these operands.

        The forward pass saves the state and the exchanges' results, and the backward pass computes
        all else again. For a matrix's gradient, they store its operand and its result's gradient.
        An operand that the backward pass computes anyway is stored only then, which saves memory.
        """
        cell, (given, cotangents), (found, gradients) = self.cell, self._given, self._found
        trained = [i for i in range(len(cell.products)) if f"matrix{i}" in wrt]
        stores = {
            f"d_product{i}": Column(Sequence(len(d), cell.dtype), d)
            for i, d in enumerate(gradients.products)
            if i in trained
        } | {
            f"d_{name}": Column(dataclasses.replace(sequence, per_unit=True), d)
            for name, (sequence, d) in _named("input", cell.inputs, gradients.inputs).items()
            if name in wrt and not all(map(_is_zero, d))
        }
        eqns, state, new_state = self._eqns, cotangents.state, gradients.state
        if "constants" in wrt:
            eqns, sums, new_sums = self._with_running_sums(gradients.constants)
            state, new_state = state + sums, new_state + new_sums
        products = zip(gradients.products, cotangents.operands, self._first_gates, strict=True)
        totals = zip(gradients.totals, cotangents.terms, strict=True)
        backward = Pass(
            eqns,
            state,
            new_state,
            given.constants,
            [Exchange(d_gates, [d_operand], first) for d_gates, d_operand, first in products]
            + [Exchange([d_total], [d_term], None) for d_total, d_term in totals],
            loads=_named("input", cell.inputs, given.inputs)
            | _named("d_output", cell.outputs, cotangents.outputs),
            stores=stores,
            twins={},
        )
        operands = {
            f"operand{i}": Column(Sequence(1, cell.dtype), [found.operands[i]]) for i in trained
        }
        computed = {eqn.outvars[0] for eqn in pruned(backward).eqns}
        for name, column in list(operands.items()):
            if graph.identity(column.atoms[0]) in computed:
                stores[name] = operands.pop(name)
        backward = dataclasses.replace(backward, stores=stores)
        saved = operands | self._to_save(pruned(backward), operands.values())
        loads = {n: c for n, c in saved.items() if n not in operands or self._can_load(c)}
        backward = pruned(dataclasses.replace(backward, loads=backward.loads | loads))
        forward = pruned(self._forward(self._eqns, given, found, saved))
        return forward, linear.with_fewer_rounds(backward)

    def _with_running_sums(self, terms: Floats) -> tuple[list[Eqn], Floats, Floats]:
        types = [jax.ShapeDtypeStruct((), _FLOAT32)] * len(terms)
        jaxpr = jax.make_jaxpr(lambda a, b: list(map(jax.lax.add, a, b)))(types, types)
        flat, sums = graph.Graph(), jaxpr.invars[: len(terms)]
        new_sums = flat.inline(jaxpr, [*sums, *terms])
        return self._eqns + flat.eqns, sums, new_sums

    def _leaves(self) -> dict[Atom, Sequence]:
        """What the backward pass cannot compute again, and how each would be saved."""
        cell, given = self.cell, self._given[0]
        products = zip(cell.products, given.products, strict=True)
        return (
            {var: Sequence(1, dtype) for var, dtype in zip(given.state, cell.state, strict=True)}
            | {var: Sequence(1, product.dtype) for product, gates in products for var in gates}
            | {var: Sequence(1, _FLOAT32, per_unit=False) for var in given.totals}
        )

    def _can_load(self, operand: Column) -> bool:
        (atom,) = operand.atoms
        return not graph.is_literal(atom) and self._leaves().get(atom) == operand.sequence

    def _to_save(self, backward: Pass, operands: Iterable[Column]) -> dict[str, Column]:
        """Saves a sum such as `x + h @ w` in place of its terms, where nothing else reads them."""
        given, kinds, results = self._given[0], self._leaves(), backward.results
        uses = collections.Counter(
            graph.variables(results) + [v for e in backward.eqns for v in graph.variables(e.invars)]
        )
        inputs = zip(self.cell.inputs, given.inputs, strict=True)
        loaded = {var: s for s, lanes in inputs for var in lanes}
        terms = {var: [var] for var, s in (kinds | loaded).items() if s.per_unit}
        for eqn in backward.eqns:
            varying = [v for v in graph.variables(eqn.invars) if v not in given.constants]
            if eqn.primitive.name == "add" and all(v in terms and uses[v] == 1 for v in varying):
                own = terms[eqn.outvars[0]] = [leaf for var in varying for leaf in terms[var]]
                if len(varying) == 2 and any(leaf in kinds for leaf in own):
                    dtypes = {(kinds | loaded)[leaf].dtype for leaf in own}
                    kinds[eqn.outvars[0]] = Sequence(
                        1, dtypes.pop() if len(dtypes) == 1 else _FLOAT32
                    )
        groups: dict[Sequence, list[Atom]] = {}
        stored = [column.atoms[0] for column in operands if self._can_load(column)]
        for var in graph.inputs_of(graph.needed_for(results, backward.eqns, kinds), results):
            if var in kinds and var not in stored:
                groups.setdefault(kinds[var], []).append(var)
        return _in_arrays(groups, [column.sequence for column in backward.stores.values()])
