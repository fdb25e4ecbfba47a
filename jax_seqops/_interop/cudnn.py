"""cuDNN's packed weights: every layer's and direction's matrices, then all their biases."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import checks
from jax_seqops._interop import common
from jax_seqops._rnn.weights import Cell, Params, RNNWeights, layer_shapes

_SECTIONS = ("w_ih", "w_hh", "w_proj"), ("b_ih", "b_hh")


def _layers(cell: Cell, input_size: int, hidden_size: int, options: dict[str, Any]) -> list[Any]:
    if not options.get("reset_after", True):
        raise ValueError("reset_after is False; expected True, the only form that cuDNN has")
    sizes = {name: value for name, value in options.items() if name != "dtype"}
    return layer_shapes(cell, input_size, hidden_size, **sizes)


def cudnn_param_count(cell: Cell, input_size: int, hidden_size: int, **options: Any) -> int:
    """The length of the packed weights. The options are those of `init_rnn`.

    Example:
      >>> so.interop.cudnn_param_count("lstm", 3, 5, num_layers=2, bidirectional=True)
      1080
    """
    layers = _layers(cell, input_size, hidden_size, options)
    return sum(math.prod(shape) for shapes in layers for shape in shapes.values())


def from_cudnn(flat: Any, cell: Cell, input_size: int, hidden_size: int, **options: Any) -> Params:
    """Unpacks `flat [count]`. The options are those of `init_rnn`.

    A plain RNN's `nonlinearity` is required. This is differentiable, and works under `jit`.

    Example:
      >>> params = so.interop.from_cudnn(jnp.ones(200), "lstm", 3, 5)
    """
    nonlinearity = common.required_nonlinearity(cell, options.pop("nonlinearity", None))
    layers, flat = _layers(cell, input_size, hidden_size, options), common.as_array("flat", flat)
    count = cudnn_param_count(cell, input_size, hidden_size, **options)
    checks.shape("flat", flat, (count,), "the cudnn_param_count of these options")
    flat = flat.astype(options.get("dtype", flat.dtype))
    found: list[list[dict]] = [[{} for _ in range(shapes["w_hh"][0])] for shapes in layers]
    start = 0
    for section in _SECTIONS:
        for shapes, directions in zip(layers, found, strict=True):
            for arrays in directions:
                for field in filter(shapes.__contains__, section):
                    end = start + math.prod(shapes[field][1:])
                    arrays[field], start = flat[start:end].reshape(shapes[field][:0:-1]).T, end
    return tuple(common.join_directions(d, cell=cell, nonlinearity=nonlinearity) for d in found)


def to_cudnn(params: Sequence[RNNWeights]) -> jax.Array:
    """Packs `params` into one array `[count]`.

    Example:
      >>> so.interop.to_cudnn(so.init_rnn(jax.random.key(0), "lstm", 3, 5)).shape
      (200,)
    """
    layers = common.exportable(params, "cuDNN")
    if any(layer.w_ih is None for layer in layers[1:]):
        raise ValueError("a layer after the first has no w_ih, which cuDNN cannot hold")
    matrices = [[getattr(layer, field) for field in _SECTIONS[0]] for layer in layers]
    return jnp.concatenate(
        [
            array[d].T.ravel()
            for arrays in (*matrices, *common.both_biases(layers))
            for d in range(layers[0].directions)
            for array in arrays
            if array is not None
        ]
    )
