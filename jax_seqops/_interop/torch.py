"""PyTorch's `state_dict`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_seqops._core import checks
from jax_seqops._interop import common
from jax_seqops._interop.state_dict import WEIGHT, Module
from jax_seqops._rnn.weights import GATES, Cell, Nonlinearity, Params, RNNWeights, layer_shapes

_NAMES = {
    "w_ih": "weight_ih",
    "w_hh": "weight_hh",
    "b_ih": "bias_ih",
    "b_hh": "bias_hh",
    "w_proj": "weight_hr",
}
_CELLS: dict[int, Cell] = {4: "lstm", 3: "gru", 1: "rnn"}


def _suffix(layer: int, direction: int) -> str:
    return f"_l{layer}{'_reverse' * direction}"


def from_torch(
    state_dict: Mapping[str, Any], prefix: str = "", *, nonlinearity: Nonlinearity | None = None
) -> Params:
    """The weights of a `torch.nn.LSTM`, `GRU` or `RNN`, or of one of their cells.

    Args:
      state_dict: tensors or arrays under PyTorch's names, such as `weight_ih_l0 [n*H, I]`, or a
        checkpoint that holds them under `state_dict` or `model_state_dict`. Pruning, weight norm
        and weight drop are resolved. Any other key of the module is refused.
      prefix: the module's path or its end, such as `"encoder.lstm"`. Needed only if there are
        several recurrent modules.
      nonlinearity: `"tanh"` or `"relu"`, required for a plain RNN.

    Example:
      >>> checkpoint = {"gru.weight_ih_l0": np.ones((24, 5)), "gru.weight_hh_l0": np.ones((24, 8))}
      >>> so.interop.from_torch(checkpoint)[0].cell
      'gru'
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict is a {type(state_dict).__name__}; expected module.state_dict()"
        )
    module = Module(state_dict, prefix)
    keys = [match for match in map(WEIGHT.fullmatch, module.weights) if match]
    is_cell = all(key["layer"] is None for key in keys)

    def name(field: str, layer: int = 0, direction: int = 0) -> str:
        return f"{_NAMES[field]}{'' if is_cell else _suffix(layer, direction)}"

    def sizes(field: str, axes: tuple[str, str]) -> tuple[int, ...]:
        return common.matrix_shape(module.path + name(field), module.read(name(field)), axes)

    def has(*fields: str) -> bool:
        return any(key["kind"] == _NAMES[field] for key in keys for field in fields)

    width, hidden = first_shape = sizes("w_hh", ("n*H", "H"))
    _, inputs = sizes("w_ih", ("n*H", "I"))
    projection = hidden * has("w_proj")
    if projection:
        hidden = width // len(GATES["lstm"])
    if not hidden or width % hidden or width // hidden not in _CELLS:
        raise ValueError(
            f"{module.path}{name('w_hh')} has shape {first_shape}; expected [n*H, H] with n of "
            "4, 3 or 1"
        )
    cell, directions = _CELLS[width // hidden], 1 + any(key["reverse"] for key in keys)
    static = {"cell": cell, "nonlinearity": common.required_nonlinearity(cell, nonlinearity)}
    layers = layer_shapes(
        cell,
        inputs,
        hidden,
        num_layers=1 + max(int(key["layer"] or 0) for key in keys),
        bidirectional=directions == 2,
        use_bias=has("b_ih", "b_hh"),
        proj_size=projection,
    )

    def convert(key: str, shape: tuple[int, ...]) -> jax.Array:
        array = module.read(key)
        checks.shape(module.path + key, array, shape[:0:-1], f"for {cell} with {hidden} units")
        return array.T

    params = tuple(
        common.join_directions(
            [
                {field: convert(name(field, index, d), shape) for field, shape in shapes.items()}
                for d in range(directions)
            ],
            **static,
        )
        for index, shapes in enumerate(layers)
    )
    module.refuse_unread(is_cell)
    return params


def to_torch(params: Sequence[RNNWeights]) -> dict[str, np.ndarray]:
    """NumPy arrays under the names of a `torch.nn.LSTM`, `GRU` or `RNN`.

    bfloat16 becomes float32, as `torch.from_numpy` cannot read it.

    Example:
      >>> so.interop.to_torch(so.init_rnn(jax.random.key(0), "gru", 5, 8))["weight_ih_l0"].shape
      (24, 5)
    """
    layers, arrays = common.exportable(params, "PyTorch"), {}
    for index, (layer, biases) in enumerate(zip(layers, common.both_biases(layers), strict=True)):
        if layer.w_ih is None:
            raise ValueError(f"params[{index}] has skip_input, which PyTorch cannot hold")
        fields = {"w_ih": layer.w_ih, "w_hh": layer.w_hh}
        fields |= dict(zip(("b_ih", "b_hh"), biases, strict=False))
        fields |= {} if layer.w_proj is None else {"w_proj": layer.w_proj}
        for d in range(layer.directions):
            for field, array in fields.items():
                dtype = np.float32 if array.dtype == jnp.bfloat16 else array.dtype
                arrays[_NAMES[field] + _suffix(index, d)] = np.asarray(array)[d].T.astype(
                    dtype, "C"
                )
    return arrays
