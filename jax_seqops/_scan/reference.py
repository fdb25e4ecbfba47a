"""A cell's scan in plain JAX: its definition, and the path off CUDA.

`x` is the first state `[B, heads, floats, H]`, and `constants` has the same form. Inputs and
outputs are as `cell.Sequence` says, and each matrix is `[heads, H, gates * H]`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import layout, numerics
from jax_seqops._core.layout import Arrays
from jax_seqops._scan.cell import Cell, Floats
from jax_seqops._scan.passes import Passes


@dataclasses.dataclass(frozen=True)
class Config:
    passes: Passes
    steps: Any
    reverse: bool
    wrt: tuple[str, ...] = ()
    """The operands whose gradients are wanted."""


@dataclasses.dataclass(frozen=True)
class _Exchanges:
    cell: Cell
    matrices: list[jax.Array]
    shape: tuple[int, ...]

    def product(self, index: int, operand: Any) -> Floats:
        operand = numerics.as_operand(jnp.broadcast_to(operand, self.shape), self.cell.dtype)
        precision = numerics.lax_precision(self.cell.exact)
        result = jnp.einsum("bnh,nhk->bnk", operand, self.matrices[index], precision=precision)
        return jnp.split(result, self.cell.products[index].lanes, -1)

    def total(self, index: int, term: Any) -> Any:
        return jnp.broadcast_to(term, self.shape).sum(-1, keepdims=True)


def scan(config: Config, x: jax.Array, **operands: jax.Array) -> Arrays:
    cell, shape = config.passes.cell, (*x.shape[:2], x.shape[3])
    constants = list(jnp.unstack(operands["constants"], axis=2)) if cell.constants else []
    matrices = [operands[f"matrix{i}"] for i in range(len(cell.products))]
    exchanges = _Exchanges(cell, [numerics.as_operand(w, cell.dtype) for w in matrices], shape)

    def spread(floats: Floats) -> Floats:
        return [layout.vary_like(jnp.broadcast_to(value, shape), x) for value in floats]

    def step(state: Floats, at: tuple[list[jax.Array], Any]) -> tuple[Floats, list[jax.Array]]:
        floats = [list(jnp.unstack(array.astype(jnp.float32), axis=2)) for array in at[0]]
        state, outputs = cell.step(state, constants, floats, exchanges)
        pairs = zip(outputs, cell.outputs, strict=True)
        return spread(state), [jnp.stack(spread(some), 2).astype(s.dtype) for some, s in pairs]

    inputs = [operands[f"input{i}"].swapaxes(0, 1) for i in range(len(cell.inputs))]
    first = list(jnp.unstack(x, axis=2))
    xs = inputs, jnp.arange(config.steps)  # `length` could not be symbolic
    state, outputs = lax.scan(step, first, xs, reverse=config.reverse)
    named = {f"output{i}": output.swapaxes(0, 1) for i, output in enumerate(outputs)}
    return {"state": jnp.stack(state, 2)} | named
