"""Makes a `Cell` of a loop's equations.

Each array stands here as a small one, in which the grid's factors have size 1. Its elements are the
numbers of one thread's values. So NumPy can do the slices, transposes and concatenations, and they
leave nothing for the kernel to do.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_seqops._core import numerics
from jax_seqops._scan import axes, elementwise, graph, reductions, split
from jax_seqops._scan.cell import Cell, Exchanges, Floats, Sequence
from jax_seqops._scan.graph import Atom, Eqn, Unfusable

MOST_GATES = 8


@dataclasses.dataclass(frozen=True)
class Block:
    """The part of a product's matrix that one lane of its operand meets."""

    eqn: Eqn
    product: axes.Product
    gates: int
    batch_lane: int
    contracted_lane: int


def _gates_of(blocks: Iterable[Block]) -> int:
    return sum(block.gates for block in blocks)


@dataclasses.dataclass(frozen=True)
class _Instruction:
    """Appends `function(exchanges, *operands)` to the thread's values."""

    function: Callable[..., list[Any]]
    operands: list[int]


def _add(exchanges: Exchanges, *terms: Any) -> list[Any]:
    return [functools.reduce(lambda a, b: jax.tree.map(jnp.add, a, b), terms)]


def _reduce(function: Callable[..., Any], exchanges: Exchanges, *terms: Any) -> list[Any]:
    return [function(jnp.broadcast_arrays(*terms))]


def _wants_exact(precision: Any) -> bool:
    """Tracing has already applied the ambient default."""
    return isinstance(precision, lax.DotAlgorithm) or numerics.wants_exact(precision or "default")


def _decode(floats: Floats, dtype: Any) -> list[Any]:
    count = elementwise.float_count(dtype)
    return [elementwise.from_floats(some, dtype) for some in itertools.batched(floats, count)]


class Lanes:
    """`cell` is the loop, and `matrices` has the blocks that make up each of its products."""

    def __init__(self, loop: split.Loop, inference: axes.Inference) -> None:
        self._inference, step = inference, loop.step
        self._count, self._totals = 0, 0
        self._instructions: list[_Instruction] = []
        self._joined: dict[int, int] = {}
        self.matrices: list[list[Block]] = []

        given = [*step.carry, *loop.constants, *loop.inputs]
        self._values = {var: self._fresh(self._shape(var)) for var in given}
        for eqn in loop.eqns:
            self._values.update(zip(eqn.outvars, self._results(eqn), strict=True))
        self.cell = self._cell(loop)

    def _shape(self, atom: Atom) -> list[int]:
        return [axes.size_of(axes.lanes_of([axis])) for axis in self._inference[atom]]

    def _fresh(self, shape: list[int]) -> np.ndarray:
        first, self._count = self._count, self._count + math.prod(shape)
        return np.arange(first, self._count).reshape(shape)

    def _emit(self, function: Callable[..., list[Any]], operands: Any, results: int) -> np.ndarray:
        self._instructions.append(_Instruction(function, list(operands)))
        return self._fresh([results])

    def _read(self, atom: Atom) -> np.ndarray:
        if not graph.is_literal(atom):
            return self._values[atom]
        if atom.aval.size != 1:
            raise Unfusable("the step has a constant array that JAX made a literal")
        value = elementwise.constant(atom.val, atom.aval.dtype)
        return self._emit(lambda _: [value], [], 1).reshape(atom.aval.shape)

    def _results(self, eqn: Eqn) -> list[np.ndarray]:
        name, params, shape = eqn.primitive.name, eqn.params, self._shape(eqn.outvars[0])
        if name == "dot_general":
            return [self._product(eqn).reshape(shape)]
        operands = [self._read(atom) for atom in eqn.invars]
        only_rounds = name == "convert_element_type" and all(
            jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in (*eqn.invars, *eqn.outvars)
        )
        if only_rounds or name in elementwise.IDENTITIES:
            return operands
        if elementwise.is_elementwise(eqn):
            return self._elementwise(eqn, operands, shape)
        first, sizes = operands[0], eqn.invars[0].aval.shape
        match name:
            case "broadcast_in_dim":
                new = [i for i in range(len(shape)) if i not in params["broadcast_dimensions"]]
                return [np.broadcast_to(np.expand_dims(first, tuple(new)), shape)]
            case "transpose":
                return [first.transpose(params["permutation"])]
            case "reduce_sum":
                return [self._sum(eqn, first).reshape(shape)]
            case _ if name in reductions.BY_PRIMITIVE:
                function = functools.partial(_reduce, reductions.BY_PRIMITIVE[name])
                results = [self._emit(function, some, 1) for some in self._terms(eqn, first)]
                return [np.reshape(results, shape)]
            case "tile":
                return [np.tile(first, params["reps"])]
            case "slice":
                for i, (start, count) in enumerate(
                    zip(params["start_indices"], shape, strict=True)
                ):
                    stride = params["strides"][i] if params["strides"] else 1
                    if start and stride == 1:
                        start = start * first.shape[i] // sizes[i]
                    first = first.take(range(start, start + count * stride, stride), i)
                return [first]
            case "split":
                counts = [self._shape(var)[params["axis"]] for var in eqn.outvars]
                return np.split(first, np.cumsum(counts[:-1]), params["axis"])
            case "unstack":
                return [np.asarray(part) for part in np.unstack(first, axis=params["axis"])]
            case "stack":
                return [np.stack(operands, params["axis"])]
            case "concatenate":
                return [np.concatenate(operands, params["dimension"])]
        return [first.reshape(shape)]

    def _elementwise(self, eqn: Eqn, operands: list[np.ndarray], shape: list[int]) -> list[Any]:
        grid, places = self._inference.grid, axes.grid_of(self._inference[eqn.outvars[0]])
        # Threads that share a value each hold a part of its gradient. A rule need not be linear.
        is_shared = len(places) < len(grid.rows + grid.heads + grid.units)
        if eqn.primitive.name == "custom_vjp_call" and is_shared:
            raise Unfusable("has a custom gradient, and a result smaller than the state", eqn)
        function, count = elementwise.function_for(eqn), len(eqn.outvars)
        lanes = zip(*(np.broadcast_to(x, shape).ravel() for x in operands), strict=True)
        results = [self._emit(lambda _, *values: function(*values), lane, count) for lane in lanes]
        return [np.reshape(result, shape) for result in np.transpose(results)]

    def _terms(self, eqn: Eqn, operand: np.ndarray) -> np.ndarray:
        """A row for each lane of a reduction's result."""
        reduced = eqn.params["axes"]
        operand = np.moveaxis(operand, reduced, range(-len(reduced), 0))
        return operand.reshape(math.prod(self._shape(eqn.outvars[0])), -1)

    def _sum(self, eqn: Eqn, operand: np.ndarray) -> np.ndarray:
        crosses = axes.grid_of(self._inference[eqn.invars[0]][i] for i in eqn.params["axes"])
        if crosses and not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
            raise Unfusable("has a kernel only for real floats", eqn)
        results = []
        for some in self._terms(eqn, operand):
            result = self._emit(_add, some, 1)
            if crosses:
                index, self._totals = self._totals, self._totals + 1
                result = self._emit(lambda on, x, i=index: [on.total(i, x)], result, 1)
            results.append(result)
        return np.array(results)

    def _product(self, eqn: Eqn) -> np.ndarray:
        """One product for each lane of the operand. Those of the same value share an exchange."""
        product = self._inference.products[eqn]
        roles, operand = (product.batch, product.free, product.contracted), product.operand
        counts = [math.prod(self._shape(operand)[i] for i in role[0]) for role in roles]
        values = self._read(operand).transpose([i for role in roles for i in role[0]])
        gates = axes.size_of(axes.lanes_of(product.of_matrix(product.free)))
        results = np.zeros((*counts[:2], gates), int)
        for batch, free in np.ndindex(*counts[:2]):
            terms = [
                self._times_block(value, Block(eqn, product, gates, batch, lane))
                for lane, value in enumerate(values.reshape(counts)[batch, free])
            ]
            results[batch, free] = [self._emit(_add, some, 1)[0] for some in np.transpose(terms)]
        return results.swapaxes(1, 2) if product.matrix_first else results

    def _times_block(self, value: int, block: Block) -> np.ndarray:
        if value not in self._joined:
            index = len(self.matrices)
            (self._joined[value],) = self._emit(lambda on, x: [on.product(index, x)], [value], 1)
            self.matrices.append([])
        blocks = self.matrices[list(self._joined).index(value)]
        first, gates = _gates_of(blocks), block.gates
        blocks.append(block)
        if sum(map(_gates_of, self.matrices)) > MOST_GATES:
            raise Unfusable(f"brings the products to more than {MOST_GATES} gates", block.eqn)
        return self._emit(lambda _, all: all[first : first + gates], [self._joined[value]], gates)

    def sequence(self, var: Atom, may_be_per_row: bool = False) -> Sequence:
        dtype, units = var.aval.dtype, set(self._inference.grid.units)
        per_row = may_be_per_row and units and units.isdisjoint(axes.leaves(self._inference[var]))
        lanes = math.prod(self._shape(var)) * elementwise.float_count(dtype)
        return Sequence(lanes, elementwise.storage_dtype(dtype), not per_row)

    def _cell(self, loop: split.Loop) -> Cell:
        carry = [self.sequence(var) for var in loop.step.carry]
        constants = [self.sequence(var) for var in loop.constants]
        given = [*loop.step.carry, *loop.constants, *loop.inputs]
        dtypes = [var.aval.dtype for var in given]
        counts = [self.sequence(var).lanes for var in given]
        new_state = [i for atom in loop.step.new_carry for i in self._read(atom).ravel()]
        results: list[Any] = [new_state, *(self._values[var].ravel() for var in loop.outputs)]
        instructions = self._instructions

        # This outlives the trace, so it must not refer to the step's arrays.
        def step(state: Floats, fixed: Floats, inputs: list[Floats], exchanges: Exchanges) -> Any:
            floats, values = itertools.chain(state, fixed, *inputs), []
            for dtype, count in zip(dtypes, counts, strict=True):
                values += _decode(list(itertools.islice(floats, count)), dtype)
            with jax.numpy_dtype_promotion("standard"):
                for each in instructions:
                    values += each.function(exchanges, *(values[i] for i in each.operands))
            found = [
                [x for i in some for x in elementwise.to_floats(values[i])] for some in results
            ]
            return found[0], found[1:]

        def widest(atoms: Iterable[Atom]) -> np.dtype:
            found = {np.dtype(atom.aval.dtype) for atom in atoms}
            return found.pop() if len(found) == 1 else np.dtype(np.float32)

        eqns = [block.eqn for blocks in self.matrices for block in blocks]
        dtype = widest(atom for eqn in eqns for atom in eqn.invars)
        precisions = [eqn.params["precision"] for eqn in eqns]
        return Cell(
            step,
            state=tuple(s.dtype for s in carry for _ in range(s.lanes)),
            constants=sum(s.lanes for s in constants),
            inputs=tuple(self.sequence(var, may_be_per_row=True) for var in loop.inputs),
            outputs=tuple(self.sequence(var) for var in loop.outputs),
            products=tuple(
                Sequence(_gates_of(blocks), widest(block.eqn.outvars[0] for block in blocks))
                for blocks in self.matrices
            ),
            totals=self._totals,
            dtype=dtype,
            exact=dtype == np.float32 and any(map(_wants_exact, precisions)),
        )
