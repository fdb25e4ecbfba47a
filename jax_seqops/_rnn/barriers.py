"""Keeps XLA from giving cuBLAS a slice as a pointer into its parent, which may not be aligned."""

import jax
from jax import lax

from jax_seqops._core.layout import Arrays


def own_buffers[Tree](arrays: Tree) -> Tree:
    """Gives each array a buffer of its own, and its gradient too."""
    return jax.tree.map(lax.optimization_barrier, arrays)


def own_operands(operands: Arrays) -> Arrays:
    """The same for a layer that has products in plain JAX. What has 16 bits is converted anyway."""
    wide = {name: a for name, a in operands.items() if a.dtype.itemsize >= 4}
    data = ("x", "h0") if "x" in wide else ()
    return operands | own_buffers(
        {n: a for n, a in wide.items() if n.startswith("w_") or n in data}
    )
