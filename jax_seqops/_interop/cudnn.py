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
# The biases that each of cuDNN's `biasMode`s packs.
_BIASES = {"double": ("b_ih", "b_hh"), "single_input": ("b_ih",), "single_recurrent": ("b_hh",)}


def _absent_biases(bias_mode: Any) -> set[str]:
    checks.one_of("bias_mode", bias_mode, tuple(_BIASES))
    return {*_SECTIONS[1]} - {*_BIASES[bias_mode]}


def _layers(cell: Cell, input_size: int, hidden_size: int, options: dict[str, Any]) -> list[Any]:
    if not options.get("reset_after", True):
        raise ValueError("reset_after is False; expected True, the only form that cuDNN has")
    absent = _absent_biases(options.get("bias_mode", "double"))
    sizes = {name: value for name, value in options.items() if name not in ("dtype", "bias_mode")}
    return [
        {field: shape for field, shape in shapes.items() if field not in absent}
        for shapes in layer_shapes(cell, input_size, hidden_size, **sizes)
    ]


def cudnn_param_count(cell: Cell, input_size: int, hidden_size: int, **options: Any) -> int:
    """The length of the packed weights. The options are those of `from_cudnn`.

    Example:
      >>> so.interop.cudnn_param_count("lstm", 3, 5, num_layers=2, bidirectional=True)
      1080
    """
    layers = _layers(cell, input_size, hidden_size, options)
    return sum(math.prod(shape) for shapes in layers for shape in shapes.values())


def from_cudnn(flat: Any, cell: Cell, input_size: int, hidden_size: int, **options: Any) -> Params:
    """Unpacks `flat [count]`. The options are those of `init_rnn`, and `bias_mode`.

    `bias_mode` is cuDNN's: `"double"`, the default, `"single_input"` or `"single_recurrent"`.
    A plain RNN's `nonlinearity` is required. This is differentiable, and works under `jit`.

    Example:
      >>> params = so.interop.from_cudnn(jnp.ones(200), "lstm", 3, 5)
    """
    nonlinearity = common.required_nonlinearity(cell, options.pop("nonlinearity", None))
    layers, flat = _layers(cell, input_size, hidden_size, options), common.as_array("flat", flat)
    count = cudnn_param_count(cell, input_size, hidden_size, **options)
    checks.shape("flat", flat, (count,), "the cudnn_param_count of these options and bias_mode")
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


def to_cudnn(params: Sequence[RNNWeights], *, bias_mode: str = "double") -> jax.Array:
    """Packs `params` into one array `[count]`, for a `bias_mode` as in `from_cudnn`.

    Example:
      >>> so.interop.to_cudnn(so.init_rnn(jax.random.key(0), "lstm", 3, 5)).shape
      (200,)
    """
    layers = common.exportable(params, "cuDNN")
    if any(layer.w_ih is None for layer in layers[1:]):
        raise ValueError("a layer after the first has no w_ih, which cuDNN cannot hold")
    for field in _absent_biases(bias_mode):
        if any(getattr(layer, field) is not None for layer in layers):
            raise ValueError(f"params has a {field}, which bias_mode={bias_mode!r} cannot hold")
    biases = [
        [b for field, b in zip(_SECTIONS[1], both, strict=False) if field in _BIASES[bias_mode]]
        for both in common.both_biases(layers)
    ]
    matrices = [[getattr(layer, field) for field in _SECTIONS[0]] for layer in layers]
    return jnp.concatenate(
        [
            array[d].T.ravel()
            for arrays in (*matrices, *biases)
            for d in range(layers[0].directions)
            for array in arrays
            if array is not None
        ]
    )
