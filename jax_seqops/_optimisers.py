"""Tells weight matrices from other parameters, for optimisers that treat them apart."""

import re
from typing import Any

import jax
import jax.numpy as jnp

# Ours have an axis for the direction. Others' may have one for heads, channels or stacked layers.
_VECTORS = re.compile(r"b|b_ih|b_hh|peephole|(.*_)?(bias|scale)|bias_.*")


def _is_matrix(path: tuple[Any, ...], leaf: Any) -> bool:
    # Flax's variables and boxes keep their array as `value`.
    names = [name for key in path if (name := jax.tree_util.keystr((key,), simple=True)) != "value"]
    is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    return is_float and leaf.ndim > 1 and not (names and _VECTORS.fullmatch(names[-1]))


def matrix_mask(tree: Any) -> Any:
    """`tree` with `True` for each weight matrix, and `False` for every other leaf.

    A matrix is a float array of two or more axes, such as a convolution's kernel or an embedding,
    unless its name says that it is a bias, a scale or a peephole. The usual test, `ndim > 1`, takes
    a recurrent layer's biases `[D, n*H]` for matrices.

    Example:
      >>> (mask,) = so.matrix_mask(so.init_rnn(jax.random.key(0), "gru", 4, 8))
      >>> mask.w_hh, mask.b_hh
      (True, False)
    """
    return jax.tree.map_with_path(_is_matrix, tree)
