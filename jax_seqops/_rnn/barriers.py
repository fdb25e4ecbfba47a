"""Keeps XLA from giving cuBLAS a slice as a pointer into its parent, which may not be aligned."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core.layout import Arrays


def own_buffers[Tree](arrays: Tree) -> Tree:
    """Gives each array a buffer of its own, and its gradient too."""
    return jax.tree.map(lax.optimization_barrier, arrays)


@jax.custom_jvp
def _own_step(x: jax.Array) -> jax.Array:
    """For one step's data, where a barrier's extra launches would count.

    Its gradient goes through a rounding that changes nothing. XLA keeps that, and fuses it with
    whatever reads the gradient, so no product writes into a slice.
    """
    return lax.optimization_barrier(x)


@_own_step.defjvp
def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    bits = jnp.finfo(primals[0].dtype)
    return _own_step(*primals), lax.reduce_precision(*tangents, bits.nexp, bits.nmant)


def own_operands(operands: Arrays) -> Arrays:
    """For a layer with products in plain JAX. What has 16 bits is converted anyway."""
    wide = {name: a for name, a in operands.items() if a.dtype.itemsize >= 4}
    weights = own_buffers({name: a for name, a in wide.items() if name.startswith("w_")})
    if "x" not in wide:
        return operands | weights
    own = _own_step if wide["x"].shape[1] == 1 else own_buffers
    return operands | weights | {name: own(wide[name]) for name in ("x", "h0") if name in wide}
