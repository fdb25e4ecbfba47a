"""The inputs of ONNX's LSTM, GRU and RNN nodes."""

from typing import Any

import jax.numpy as jnp

from jax_seqops._core import checks
from jax_seqops._interop import common
from jax_seqops._rnn.weights import Cell, Nonlinearity, Params, RNNWeights

# Where our gates stand among ONNX's i, o, f, c and z, r, h.
_ORDER = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "rnn": (0,)}


def from_onnx(
    cell: Cell,
    W: Any,
    R: Any,
    B: Any = None,
    P: Any = None,
    *,
    linear_before_reset: bool | int | None = None,
    nonlinearity: Nonlinearity | None = None,
) -> Params:
    """One layer from a node's inputs. Layers stack with `+`.

    Args:
      cell: `"lstm"`, `"gru"` or `"rnn"`.
      W: `[D, n*H, I]`.
      R: `[D, n*H, H]`.
      B: `[D, 2*n*H]`.
      P: an LSTM's peepholes, `[D, 3*H]`.
      linear_before_reset: the GRU node's attribute, which is required. ONNX's default is 0, and
        PyTorch exports 1.
      nonlinearity: `"tanh"` or `"relu"`, required for a plain RNN.

    Example:
      >>> W, R = np.ones((1, 24, 5)), np.ones((1, 24, 8))
      >>> params = so.interop.from_onnx("gru", W, R, linear_before_reset=1)
    """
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
    fields: dict[str, Any] = {"w_ih": W.mT, "w_hh": R.mT}
    if B is not None:
        B = common.as_array("B", B)
        checks.shape("B", B, (directions, 2 * width), f"[D, {2 * len(order)}*H]")
        fields["b_ih"], fields["b_hh"] = jnp.split(B, 2, axis=1)
    fields = {name: common.reorder(array, order) for name, array in fields.items()}
    if P is not None:
        P = common.as_array("P", P)
        checks.shape("P", P, (directions, 3 * hidden), "[D, 3*H]")
        fields["peephole"] = common.reorder(P, (0, 2, 1)).reshape(directions, 3, hidden)
    reset_after = linear_before_reset != 0
    return (RNNWeights(**fields, cell=cell, nonlinearity=nonlinearity, reset_after=reset_after),)
