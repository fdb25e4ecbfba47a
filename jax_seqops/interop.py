"""Converts recurrent weights from and to other frameworks, without importing any of them."""

from jax_seqops._interop.cudnn import cudnn_param_count, from_cudnn, to_cudnn
from jax_seqops._interop.equinox import from_equinox
from jax_seqops._interop.flax import from_flax
from jax_seqops._interop.keras import from_keras
from jax_seqops._interop.onnx import from_onnx
from jax_seqops._interop.torch import from_torch, to_torch

__all__ = [
    "cudnn_param_count",
    "from_cudnn",
    "from_equinox",
    "from_flax",
    "from_keras",
    "from_onnx",
    "from_torch",
    "to_cudnn",
    "to_torch",
]
