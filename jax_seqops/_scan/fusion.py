"""Compiles a step, and runs it: XLA's part before the loop, the kernel, and XLA's part after it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import checks
from jax_seqops._scan import ahead, arrange, axes, graph, lanes, primitives, split
from jax_seqops._scan.flatten import FlatStep
from jax_seqops._scan.graph import Unfusable
from jax_seqops._scan.passes import Passes
from jax_seqops._scan.reference import Config
from jax_seqops._scan.step import Reads, Step

# The kernel's sequences may be this large, or else this many times `xs` and `ys`.
_SEQUENCE_BYTES, _SEQUENCE_RATIO = 4 << 30, 16


def fuse(jaxpr: Any, carries: int, steps: Any) -> "Fusion":
    """Raises `Unfusable` if the step cannot run on the kernels."""
    step = Step(jaxpr, carries)
    if not step.carry:
        raise Unfusable("the step changes no carry, so `jax.vmap` can run it")
    try:
        return _fused(step, steps)
    except Unfusable:
        step = FlatStep(jaxpr, carries)
    if (parts := ahead.parts_of(step)) and len(parts) < len(step.carry):
        step = FlatStep(jaxpr, carries, parts)
    return _fused(step, steps)


def _fused(step: Step, steps: Any) -> "Fusion":
    try:
        return Fusion(split.loop_of(step, with_neighbours=True), steps)
    except Unfusable:
        return Fusion(split.loop_of(step, with_neighbours=False), steps)


def _bytes_of(atoms: Iterable[Any]) -> Any:
    return sum(math.prod(atom.aval.shape) * atom.aval.dtype.itemsize for atom in atoms)


class Fusion:
    def __init__(self, loop: split.Loop, steps: Any) -> None:
        self.loop, self._steps = loop, steps
        self._axes = axes.Inference(loop)
        self.grid = grid = self._axes.grid
        found = lanes.Lanes(loop, self._axes)
        self.cell, self._matrices = found.cell, found.matrices
        self._carry_floats = [found.sequence(var).lanes for var in loop.step.carry]
        self._check_sharding()
        self._check_size()
        self.passes = Passes(self.cell)

        units, products = axes.size_of(grid.units), list(self._axes.products)
        if not all(hasattr(leaf.size, "__index__") for leaf in grid.heads + grid.units):
            raise Unfusable("the number of units is symbolic")
        self.operand_names = (
            *["constants"] * bool(self.cell.constants),
            *(f"input{i}" for i in range(len(loop.inputs))),
            *(f"matrix{i}" for i in range(len(self._matrices))),
        )
        if not primitives.fits(self.passes, self.operand_names, units):
            what = f"{units} units with {self.cell.gates} gates in {self.cell.dtype}"
            if not products:
                raise Unfusable("the step is too large to fuse: it has too many units or arrays")
            raise Unfusable(f"is too large to fuse: {what} do not fit on the chip", products[0])

    def _check_sharding(self) -> None:
        loop = self.loop
        for var in (*loop.step.carry, *loop.constants, *loop.inputs):
            for axis, spec in zip(self._axes[var], var.aval.sharding.spec, strict=True):
                if spec and not (self.grid.is_led_by_rows([axis]) and self._rows_divide(var, spec)):
                    raise Unfusable(f"a {var.aval.str_short()} is sharded, and not by its rows")

    def _rows_divide(self, var: Any, spec: Any) -> bool:
        devices = math.prod(var.aval.sharding.mesh.shape[name] for name in jax.tree.leaves(spec))
        return self.grid.rows[0].size % devices == 0

    def _check_size(self) -> None:
        step, grid, cell = self.loop.step, self.grid, self.cell
        rounds = self._steps * (len(cell.products) + cell.totals + 1)
        if hasattr(rounds, "__index__") and rounds > 2**30:
            raise Unfusable("the scan is too long to fuse: it has over 2^30 steps and exchanges")
        # A readout of a matrix state, say, would need that state at every step.
        sequences = [s for s in (*cell.inputs, *cell.outputs) if s.per_unit]
        places = axes.size_of(grid.rows + grid.heads + grid.units)
        ours = self._steps * places * sum(s.lanes * s.dtype.itemsize for s in sequences)
        ours += self._steps * _bytes_of(step.ahead)
        theirs = self._steps * _bytes_of([*step.xs, *step.ys])
        is_fixed = hasattr(ours, "__index__") and hasattr(theirs, "__index__")
        if is_fixed and ours > max(_SEQUENCE_BYTES, _SEQUENCE_RATIO * theirs):
            raise Unfusable(
                f"the step is too large to fuse: its loop would read and write {ours / 1e9:.1f} GB "
                f"of sequences, for {theirs / 1e9:.2g} GB of xs and ys"
            )

    def __call__(
        self,
        carry: Sequence[Any],
        xs: Sequence[Any],
        reverse: bool,
        implementation: checks.Implementation,
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        loop, cell, grid, steps = self.loop, self.cell, self.grid, self._steps
        step, outside = loop.step, split.Outside(loop.step, xs)
        given = dict(zip(step.given_carry, carry, strict=True))
        outside.values |= {var: x for var, x in given.items() if var not in step.carry}
        last = given | ahead.run(step, outside, given, steps, reverse)

        def stacked(variables: Sequence[Any], values: Sequence[Any]) -> jax.Array | None:
            pairs = zip(variables, values, strict=True)
            arrays = [arrange.to_kernel(x, self._axes[var], grid)[:, 0] for var, x in pairs]
            if not arrays:
                return None
            like = jax.typeof(max(arrays, key=lambda x: bool(graph.mesh_axes(x))))
            return jnp.concatenate([graph.typed_as(x.astype(jnp.float32), like) for x in arrays], 2)

        def matrix(blocks: list[lanes.Block]) -> jax.Array:
            arrays = outside.compute([block.product.matrix for block in blocks])
            pairs = zip(arrays, blocks, strict=True)
            cut = (arrange.block_of(jnp.asarray(w), block, grid) for w, block in pairs)
            return jnp.concatenate([w.astype(cell.dtype) for w in cut], 2)

        inputs = zip(loop.inputs, outside.compute(loop.inputs), cell.inputs, strict=True)
        found = primitives.scan_op(
            Config(self.passes, steps, reverse),
            implementation,
            no_kernel_for=None,
            x=stacked(step.carry, [given[var] for var in step.carry]),
            constants=stacked(loop.constants, outside.compute(loop.constants)),
            **{
                f"input{i}": arrange.to_kernel(x, self._axes[var], grid, steps, sequence.per_unit)
                for i, (var, x, sequence) in enumerate(inputs)
            },
            **{f"matrix{i}": matrix(blocks) for i, blocks in enumerate(self._matrices)},
        )

        def restored(var: Any, array: jax.Array) -> jax.Array:
            return arrange.from_kernel(array, self._axes[var], grid, var.aval)

        for i, var in enumerate(loop.outputs):
            outside.values[var] = restored(var, found[f"output{i}"])
        ys = [
            y if step.reads(var) >= Reads.INPUTS else jax.lax.broadcast(y, (steps,))
            for var, y in zip(step.ys, outside.compute(step.ys), strict=True)
        ]
        parts = jax.lax.split(found["state"][:, None], self._carry_floats, 3)
        states = zip(step.carry, parts, strict=True)
        last |= {var: restored(var, x)[0] for var, x in states}
        return list(last.values()), ys


def summary(fusion: Fusion) -> str:
    """What runs where."""
    loop, cell, grid, step = fusion.loop, fusion.cell, fusion.grid, fusion.loop.step

    def counted(count: Any, noun: str) -> str:
        return f"{count} {noun}{'s' * (count != 1)}"

    def listed(eqns: Sequence[Any]) -> str:
        names = list(map(graph.name_of, eqns))
        return ", ".join(f"{names.count(n)} {n}" for n in dict.fromkeys(names)) or "nothing"

    before = graph.needed_for(loop.inputs, step.eqns)
    after = graph.needed_for(step.ys, step.eqns, {*loop.outputs, *loop.inputs})
    before, after = (
        [eqn for eqn in eqns if step.reads(*eqn.invars) >= Reads.INPUTS] for eqns in (before, after)
    )
    sizes = zip((grid.rows, grid.heads, grid.units), ("row", "head", "unit"), strict=True)
    exchanges = [f"a product of {counted(p.lanes, 'gate')} in {cell.dtype}" for p in cell.products]
    exchanges += [f"{counted(cell.totals, 'sum')} over the units"] * bool(cell.totals)
    counters = [var for var in step.ahead if ahead.increment_of(step, var) is not None]
    serial = ", ".join(var.aval.str_short() for var in step.ahead if var not in counters)
    first = f"In a loop of their own, by XLA: the carry's {serial}.\n" * bool(serial)
    return (
        f"Fused: {', '.join(counted(axes.size_of(some), noun) for some, noun in sizes)}.\n"
        f"{first}Before the loop, over all steps: {listed(before)}.\n"
        f"In the kernel: {listed(loop.eqns)}.\n"
        f"Between the units: {', '.join(exchanges) or 'nothing'}.\n"
        f"After the loop, over all steps: {listed(after)}."
    )
