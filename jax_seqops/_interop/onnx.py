"""The inputs and attributes of ONNX's LSTM, GRU and RNN nodes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import checks
from jax_seqops._interop import common
from jax_seqops._rnn.weights import Cell, Nonlinearity, Params, RNNWeights

# Where our gates stand among ONNX's i, o, f, c and z, r, h.
_ORDER = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "rnn": (0,)}
# Of one direction. A plain RNN's may also be Relu.
_ACTIVATIONS = {"lstm": ["sigmoid", "tanh", "tanh"], "gru": ["sigmoid", "tanh"], "rnn": ["tanh"]}
# The first two lay out the node's data, and no function that we have takes an alpha or a beta.
_HARMLESS = {"layout", "output_sequence", "activation_alpha", "activation_beta"}
_READ = {"hidden_size", "direction", "activations", "clip", "input_forget"}


def _text(value: Any) -> str:
    return (value.decode() if isinstance(value, bytes) else str(value)).lower()


def _nonlinearity(cell: Cell, activations: Sequence[Any]) -> Nonlinearity:
    names = [_text(name) for name in activations]
    if cell == "rnn" and set(names) == {"relu"}:
        return "relu"
    if names not in (_ACTIVATIONS[cell], 2 * _ACTIVATIONS[cell]):
        expected = "tanh or relu in all directions" if cell == "rnn" else _ACTIVATIONS[cell]
        raise ValueError(f"activations is {names}; expected {expected}")
    return "tanh"


def _check_attributes(cell: Cell, directions: int, hidden: int, attributes: dict[str, Any]) -> None:
    common.refuse_unknown(attributes.keys() - _READ - _HARMLESS, "an attribute of the node")
    common.require("hidden_size", attributes.get("hidden_size", hidden), [hidden], "as R has")
    advice = "it clamps the gates' inputs, which cell_clip does not"
    common.require("clip", attributes.get("clip"), [None], advice)
    common.require(
        "input_forget", attributes.get("input_forget", 0), [0, 1][: 1 + (cell == "lstm")]
    )
    fitting = "forward" if directions == 1 else "bidirectional"
    direction = _text(attributes.get("direction", fitting))
    advice = "weights hold no direction: leave it out, and run the layer with reverse=True"
    common.require(
        "direction", direction, [fitting], advice if direction == "reverse" else "as R has"
    )


def _forget_as_input(array: jax.Array, gates: int) -> jax.Array:
    """Makes the forget gate 1 minus the input gate, as `1 - sigmoid(z)` is `sigmoid(-z)`."""
    i, _, *others = jnp.split(array, gates, axis=-1)
    return jnp.concatenate([i, -i, *others], axis=-1)


def from_onnx(
    cell: Cell,
    W: Any,
    R: Any,
    B: Any = None,
    P: Any = None,
    *,
    linear_before_reset: bool | int | None = None,
    nonlinearity: Nonlinearity | None = None,
    **attributes: Any,
) -> Params:
    """One layer from a node's inputs and attributes. Layers stack with `+`.

    Args:
      cell: `"lstm"`, `"gru"` or `"rnn"`.
      W: `[D, n*H, I]`.
      R: `[D, n*H, H]`.
      B: `[D, 2*n*H]`.
      P: an LSTM's peepholes, `[D, 3*H]`.
      linear_before_reset: the GRU node's attribute. ONNX's default is 0, and PyTorch exports 1.
      nonlinearity: a plain RNN's, `"tanh"` or `"relu"`.
      attributes: all the node's others. Each is honoured or refused. If `hidden_size` is among
        them, those left out have ONNX's defaults. If not, the two arguments above are required.

    Example:
      >>> W, R = np.ones((1, 24, 5)), np.ones((1, 24, 8))
      >>> params = so.interop.from_onnx("gru", W, R, hidden_size=8, linear_before_reset=1)
    """
    checks.one_of("cell", cell, tuple(_ORDER))
    if "hidden_size" in attributes and cell == "gru" and linear_before_reset is None:
        linear_before_reset = 0
    if "activations" in attributes or ("hidden_size" in attributes and nonlinearity is None):
        found = _nonlinearity(cell, attributes.get("activations", _ACTIVATIONS[cell]))
        nonlinearity = common.agreed("activations", found, "nonlinearity", nonlinearity)
    nonlinearity, order = common.required_nonlinearity(cell, nonlinearity), _ORDER[cell]
    if linear_before_reset not in ((0, 1) if cell == "gru" else (None,)):
        expected = "the node's attribute, 0 or 1" if cell == "gru" else f"None for {cell}"
        raise ValueError(f"linear_before_reset is {linear_before_reset!r}; expected {expected}")
    if P is not None and cell != "lstm":
        raise ValueError(f"P is given for {cell}; expected it only for lstm")
    W, R = common.as_array("W", W), common.as_array("R", R)
    directions, _, hidden = common.matrix_shape("R", R, ("D", "n*H", "H"))
    inputs, width = common.matrix_shape("W", W, ("D", "n*H", "I"))[2], len(order) * hidden
    checks.shape("R", R, (min(directions, 2), width, hidden), f"[D, {len(order)}*H, H]")
    checks.shape("W", W, (directions, width, inputs), f"[D, {len(order)}*H, I]")
    _check_attributes(cell, directions, hidden, attributes)
    fields: dict[str, Any] = {"w_ih": W.mT, "w_hh": R.mT}
    if B is not None:
        B = common.as_array("B", B)
        checks.shape("B", B, (directions, 2 * width), f"[D, {2 * len(order)}*H]")
        fields["b_ih"], fields["b_hh"] = jnp.split(B, 2, axis=1)
    fields = {name: common.reorder(array, order) for name, array in fields.items()}
    if P is not None:
        P = common.as_array("P", P)
        checks.shape("P", P, (directions, 3 * hidden), "[D, 3*H]")
        fields["peephole"] = common.reorder(P, (0, 2, 1))
    if attributes.get("input_forget"):
        fields = {n: _forget_as_input(w, w.shape[-1] // hidden) for n, w in fields.items()}
    if P is not None:
        fields["peephole"] = fields["peephole"].reshape(directions, 3, hidden)
    reset_after = linear_before_reset != 0
    return (RNNWeights(**fields, cell=cell, nonlinearity=nonlinearity, reset_after=reset_after),)
