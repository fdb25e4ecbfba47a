"""The dropout op: its results and its CUDA path."""

from jax import Array

from jax_seqops._core.ffi import Launcher, Shared
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._core.op import Op
from jax_seqops._dropout import reference

_SHARED = ("key", "threshold", "scale")


def _forward(config: None, launch: Launcher, operands: Arrays, save: bool) -> tuple[Arrays, Arrays]:
    x = operands["x"]
    inputs: list[Array | Shared] = [
        x,
        operands["row"],
        *(Shared(operands[name]) for name in _SHARED),
    ]
    (y,) = launch("dropout", inputs, [Result(x.shape[1:], x.dtype)], {})
    return {"y": y}, {}


dropout_op = Op(
    "dropout",
    shared=_SHARED,
    results=lambda config, shapes: {"y": Result(shapes["x"].shape[1:], shapes["x"].dtype)},
    reference=reference.dropout,
    forward=_forward,
    self_adjoint="x",
)
