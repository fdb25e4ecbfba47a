"""Works out what the axes of a step's arrays mean.

A kernel gives each thread a place in a *grid* of rows, heads and units. An axis is a product of
*factors*, in row-major order. Some factors belong to the grid. The others are *lanes*, such as an
LSTM's four gates, and a thread holds all of those. Equations say which factors are the same, and a
slice or a concatenation says which must be lanes.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from jax_seqops._scan import elementwise, graph, reductions, split
from jax_seqops._scan.graph import Atom, Eqn, Unfusable

_MOST_LANES = 32


@dataclasses.dataclass(eq=False)
class Factor:
    size: Any
    is_lane: bool = False
    parts: Sequence["Factor"] | None = None
    """Once it is known to be a product of others, or the same as another."""


type Axes = Sequence[Factor]


def leaves(factors: Iterable[Factor]) -> list[Factor]:
    """The smallest factors, but for those of size 1."""
    nested = ([f] * bool(f.size != 1) if f.parts is None else leaves(f.parts) for f in factors)
    return [leaf for some in nested for leaf in some]


def size_of(factors: Iterable[Factor]) -> Any:
    return math.prod(factor.size for factor in factors)


def lanes_of(factors: Iterable[Factor]) -> list[Factor]:
    return [leaf for leaf in leaves(factors) if leaf.is_lane]


def grid_of(factors: Iterable[Factor]) -> list[Factor]:
    return [leaf for leaf in leaves(factors) if not leaf.is_lane]


def _joined(*parts: Factor) -> Factor:
    return Factor(size_of(parts), parts=parts)


def _lanes(count: int) -> Factor:
    return Factor(count, is_lane=True)


def _fixed(eqn: Eqn | None, *sizes: Any) -> None:
    if not all(hasattr(size, "__index__") for size in sizes):
        raise Unfusable("cuts up an axis of symbolic size", eqn)


def _unify(these: Axes, those: Axes, eqn: Eqn | None) -> None:
    """Makes the same factors of two products of equal size."""
    while (these := leaves(these)) and (those := leaves(those)):
        a, b = these[0], those[0]
        if a is b:
            these, those = these[1:], those[1:]
        elif a.size == b.size:
            a.is_lane, b.parts = a.is_lane or b.is_lane, [a]
        else:
            _fixed(eqn, a.size, b.size)
            small, large = sorted((a, b), key=lambda factor: factor.size)
            if large.size % small.size:
                raise Unfusable(f"moves values between units{' in the carry' * (not eqn)}", eqn)
            large.parts = [Factor(n, large.is_lane) for n in (small.size, large.size // small.size)]


@dataclasses.dataclass(frozen=True)
class Product:
    """The axes of a `dot_general` between the state's side and a matrix, by their roles."""

    operand: Atom
    matrix: Atom
    batch: tuple[Sequence[int], Sequence[int]]
    """Of the operand, and of the matrix; and so for the others."""
    contracted: tuple[Sequence[int], Sequence[int]]
    free: tuple[Sequence[int], Sequence[int]]
    matrix_first: bool
    matrix_axes: Axes

    def of_matrix(self, role: tuple[Sequence[int], Sequence[int]]) -> list[Factor]:
        return leaves(self.matrix_axes[axis] for axis in role[1])


@dataclasses.dataclass(frozen=True)
class Grid:
    rows: list[Factor]
    heads: list[Factor]
    units: list[Factor]

    def is_led_by_rows(self, axis: Axes) -> bool:
        """Only such an axis can be sharded."""
        return bool(self.rows) and leaves(axis)[:1] == self.rows[:1]


class Inference:
    """Finds the axes of every value in a loop, and the grid."""

    def __init__(self, loop: split.Loop) -> None:
        self._step = step = loop.step
        self._axes: dict[Atom, Axes] = {}
        self.products: dict[Eqn, Product] = {}
        for eqn in loop.eqns:
            for atom in (*graph.variables(eqn.invars), *eqn.outvars):
                if not elementwise.has_dtype(atom):
                    raise Unfusable(f"has no kernel for {atom.aval.dtype}", eqn)
            self._axes.update(zip(eqn.outvars, self._results(eqn), strict=True))
        for old, new in zip(step.carry, step.new_carry, strict=True):
            if not elementwise.has_dtype(old):
                raise Unfusable(f"the carry has a {old.aval.dtype}, for which there is no kernel")
            _unify(self[old], self[new], None)
        self.grid = self._find_grid(loop)
        for var, axes in self._axes.items():
            places = grid_of(axes)
            if len(set(places)) < len(places) or size_of(lanes_of(axes)) > _MOST_LANES:
                raise self._scattered(var, loop)

    def __getitem__(self, atom: Atom) -> Axes:
        if graph.is_literal(atom):
            return [Factor(size) for size in atom.aval.shape]
        return self._axes.setdefault(atom, [Factor(size) for size in atom.aval.shape])

    def _scattered(self, var: Atom, loop: split.Loop) -> Unfusable:
        """Blames the equation that most likely made `var` more than a few values per unit."""
        own = set(leaves(self[var]))
        for names in (("slice", "split", "unstack", "concatenate", "transpose"), ("dot_general",)):
            for eqn in loop.eqns:
                atoms = graph.variables([*eqn.invars, *eqn.outvars])
                touched = leaves(axis for atom in atoms for axis in self._axes.get(atom, ()))
                if eqn.primitive.name in names and not own.isdisjoint(touched):
                    return Unfusable("moves values between units, or changes their number", eqn)
        what = f"a {var.aval.str_short()} that does not fit the shape of the largest state"
        if eqn := self._step.producers.get(var):
            return Unfusable(f"makes {what}", eqn)
        return Unfusable(f"the step reads {what}")

    def _results(self, eqn: Eqn) -> list[Axes]:
        name, params, shape = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
        if name == "dot_general":
            return [self._product(eqn)]
        operands = [self[atom] for atom in eqn.invars]
        if name in elementwise.IDENTITIES:
            return operands
        if elementwise.is_elementwise(eqn):
            return [self._broadcast(eqn, operands)] * len(eqn.outvars)
        first = list(operands[0]) if operands else []
        match name:
            case "broadcast_in_dim":
                given = dict(zip(params["broadcast_dimensions"], first, strict=True))
                kept = {i: axis for i, axis in given.items() if axis.size == shape[i]}
                return [[kept.get(i) or Factor(size) for i, size in enumerate(shape)]]
            case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
                result = [Factor(size) for size in shape]
                _unify(first, result, eqn)
                return [result]
            case "transpose":
                return [[first[i] for i in params["permutation"]]]
            case "reduce_sum":
                return [[axis for i, axis in enumerate(first) if i not in params["axes"]]]
            case _ if name in reductions.BY_PRIMITIVE:
                return [self._reduction(eqn, first)]
            case "tile":
                return [[_joined(_lanes(n), a) for n, a in zip(params["reps"], first, strict=True)]]
            case "slice":
                strides = params["strides"] or [1] * len(first)
                ranges = zip(first, params["start_indices"], shape, strides, strict=True)
                return [[self._slice(eqn, *each) for each in ranges]]
            case "split" | "unstack":
                at = params["axis"]
                sizes = [var.aval.shape[at] if name == "split" else 1 for var in eqn.outvars]
                pieces = self._pieces(eqn, first[at], sizes)
                own = name == "split"
                return [[*first[:at], *[piece] * own, *first[at + 1 :]] for piece in pieces]
            case "stack":
                first = self._broadcast(eqn, operands)
                return [[*first[: params["axis"]], _lanes(len(operands)), *first[params["axis"] :]]]
            case "concatenate":
                at, whole = params["dimension"], Factor(shape[params["dimension"]])
                pieces = self._pieces(eqn, whole, [axes[at].size for axes in operands])
                for axes, piece in zip(operands, pieces, strict=True):
                    _unify(axes, [*first[:at], piece, *first[at + 1 :]], eqn)
                return [[*first[:at], whole, *first[at + 1 :]]]
        raise Unfusable("lies between one carry and the next, and has no kernel", eqn)

    def _broadcast(self, eqn: Eqn, operands: list[Axes]) -> list[Factor]:
        shapes = [[axis.size for axis in axes] for axes in operands]
        if eqn.primitive.name in graph.CUSTOM_CALLS:
            wanted = {var.aval.shape for var in eqn.outvars}
            try:
                wanted.add(jnp.broadcast_shapes(*shapes))
            except ValueError:
                wanted = set()
            if len(wanted) != 1:
                raise Unfusable("has a custom derivative, and is not elementwise", eqn)
        result = [Factor(size) for size in jnp.broadcast_shapes(*shapes)]
        for axes in operands:
            for axis, common in zip(reversed(axes), reversed(result), strict=False):
                if axis.size == common.size:
                    _unify([axis], [common], eqn)
        return result

    def _reduction(self, eqn: Eqn, given: list[Factor]) -> Axes:
        """Only a sum can cross the units, so the reduced axes must be lanes."""
        reduced = [given[i] for i in eqn.params["axes"]]
        _fixed(eqn, count := size_of(reduced))
        is_complex = jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.complexfloating)
        if is_complex or count > reductions.MOST_TERMS:
            most = f"{reductions.MOST_TERMS} real values"
            raise Unfusable(f"has a kernel only for up to {most}, such as a unit's gates", eqn)
        _unify(reduced, [_lanes(count)], eqn)
        return [axis for i, axis in enumerate(given) if i not in eqn.params["axes"]]

    def _pieces(self, eqn: Eqn, axis: Factor, sizes: Sequence[int]) -> list[Factor]:
        _fixed(eqn, *sizes)
        block = Factor(math.gcd(*sizes))
        _unify([axis], [_lanes(axis.size // block.size), block], eqn)
        return [_joined(_lanes(size // block.size), block) for size in sizes]

    def _slice(self, eqn: Eqn, axis: Factor, start: int, count: int, stride: int) -> Factor:
        if count == axis.size:
            return axis
        if stride == 1:
            return self._pieces(eqn, axis, [start, count, axis.size - start - count])[1]
        _fixed(eqn, axis.size)
        is_interleaved = count * stride == axis.size
        result = Factor(count, is_lane=not is_interleaved)
        _unify([axis], [result, _lanes(stride)] if is_interleaved else [_lanes(axis.size)], eqn)
        return result

    def _product(self, eqn: Eqn) -> Axes:
        side = split.matrix_side(self._step, eqn)
        operand, matrix = eqn.invars[1 - side], eqn.invars[side]
        if not all(jnp.issubdtype(a.aval.dtype, jnp.floating) for a in (*eqn.invars, *eqn.outvars)):
            raise Unfusable("has a kernel only for real floats", eqn)
        contracted, batch = ((r[1 - side], r[side]) for r in eqn.params["dimension_numbers"])
        own, others = graph.free_axes(eqn, 1 - side), graph.free_axes(eqn, side)
        axes, matrix_axes = self[operand], [Factor(size) for size in matrix.aval.shape]
        for i, j in (*zip(*contracted, strict=True), *zip(*batch, strict=True)):
            matrix_axes[j] = axes[i]
        self.products[eqn] = Product(
            operand, matrix, batch, contracted, (own, others), side == 0, matrix_axes
        )
        free = [[axes[i] for i in own], [matrix_axes[j] for j in others]]
        return [*(axes[i] for i in batch[0]), *free[1 - side], *free[side]]

    def _find_grid(self, loop: split.Loop) -> Grid:
        """The largest state sets the grid. All other factors become lanes."""

        def weight(var: Atom) -> tuple[int, int]:
            sizes = [leaf.size for leaf in grid_of(self[var])]
            fixed = [size for size in sizes if hasattr(size, "__index__")]
            return len(sizes) - len(fixed), math.prod(fixed)

        main = max(self._step.carry, key=weight)
        for state in self._step.carry:
            strays = not set(grid_of(self[state])) <= set(grid_of(self[main]))
            if strays and state.aval.shape == main.aval.shape:
                _unify(self[main], self[state], None)

        crossed = {
            eqn: [self[p.operand][i] for i in p.contracted[0]] for eqn, p in self.products.items()
        } | {
            eqn: [self[eqn.invars[0]][i] for i in eqn.params["axes"]]
            for eqn in loop.eqns
            if eqn.primitive.name == "reduce_sum"
        }

        def in_grid(factors: Iterable[Factor]) -> list[Factor]:
            among = leaves(factors)
            return [leaf for leaf in grid_of(self[main]) if leaf in among]

        def units() -> list[Factor]:
            return next(filter(None, map(in_grid, crossed.values())), [])

        # A layer between two products can have any multiple of the units.
        for eqn, product in self.products.items():
            made = grid_of(product.of_matrix(product.free))
            _fixed(eqn, size_of(made), size_of(units()))
            if not in_grid(made) and made and size_of(made) % size_of(units()) == 0:
                _unify(made, [_lanes(size_of(made) // size_of(units())), *units()], eqn)
        everything = [axis for axes in self._axes.values() for axis in axes]
        for leaf in set(leaves(everything)) - set(grid_of(self[main])):
            _fixed(None, leaf.size)
            leaf.is_lane = True

        if not units() and not self.products:
            rows = grid_of(self[main][:1]) if main.aval.ndim > 1 else []
            return Grid(rows, [], [leaf for leaf in grid_of(self[main]) if leaf not in rows])
        heads = in_grid(leaf for p in self.products.values() for leaf in p.of_matrix(p.batch))
        for eqn, axes in crossed.items():
            sides = [grid_of(axes)] if grid_of(axes) or eqn in self.products else []
            if found := self.products.get(eqn):
                sides.append(grid_of(found.of_matrix(found.free)))
            if any(set(side) != set(units()) or set(side) & set(heads) for side in sides):
                verb = "map the units onto themselves" if found else "sum over just the units"
                raise Unfusable(f"does not {verb}", eqn)
        rows = [leaf for leaf in grid_of(self[main]) if leaf not in (*heads, *units())]
        return Grid(rows, heads, units())
