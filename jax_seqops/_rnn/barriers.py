"""Keeps XLA from giving cuBLAS a slice as a pointer into its parent, which may not be aligned."""

import jax
from jax import lax

from jax_seqops._core.layout import Arrays


def own_buffers[Tree](arrays: Tree) -> Tree:
    """Gives each array a buffer of its own, and its gradient too."""
    return jax.tree.map(lax.optimization_barrier, arrays)


@jax.custom_jvp
def _own_buffer_without_gradient(x: jax.Array) -> jax.Array:
    return own_buffers(x)


_own_buffer_without_gradient.defjvps(lambda tangent, y, x: tangent)


def own_operands(operands: Arrays) -> Arrays:
    """The same for a layer that has products in plain JAX. What has 16 bits is converted anyway."""
    x, wide = operands["x"], {name: a for name, a in operands.items() if a.dtype.itemsize >= 4}
    weights = {name: w for name, w in wide.items() if name.startswith("w_")}
    data = {name: wide[name] for name in ("x", "h0") if name in wide and "x" in wide}
    # A barrier would cost a single step's gradients two more kernels.
    protect = _own_buffer_without_gradient if x.shape[1] == 1 else own_buffers
    return operands | own_buffers(weights) | jax.tree.map(protect, data)
