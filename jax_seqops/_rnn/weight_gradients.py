"""The weights' gradients: from the backward handler for a small layer on Hopper, else from XLA."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import extension
from jax_seqops._core.ffi import Attributes, Launcher
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._rnn.barriers import own_buffers
from jax_seqops._rnn.layer import Layer

# Larger products are bound by the tensor cores, and cuBLAS is as fast. Fewer units would fill too
# little of a panel.
_MOST_WEIGHTS, _LEAST_UNITS = 3 * 2**19, 32
# Rows times steps. Fewer do not repay the partial sums, and more would overflow the kernel's ints.
_LEAST_POSITIONS, _MOST_POSITIONS = 3 * 2**12, 2**29
# Of all instances together.
_MOST_WORKSPACE_BYTES = 2**25


@dataclasses.dataclass(frozen=True)
class Request:
    """What to add to a call of a backward handler. `cpp/rnn/handlers.cc` explains it."""

    operands: Sequence[jax.Array | None] = ()
    results: Sequence[Result | None] = ()
    attributes: Attributes = dataclasses.field(default_factory=dict)


def request(
    launch: Launcher, x: jax.Array | None, h_prev: jax.Array, gates: int, gru: bool, dtype: Any
) -> Request:
    """For `[D, I, n*H]` and `[D, H, n*H]`, from `x [B, T, I]` and `h_prev [B, T, D, H]`."""
    if not launch.on_hopper or launch.devices > 1 or h_prev.dtype.itemsize != 2:
        return Request()
    rows, steps, directions, units = h_prev.shape
    inputs = 0 if x is None else x.shape[2]
    shapes = [(directions, size, gates * units) for size in (inputs, units)]
    if units < _LEAST_UNITS or directions * (inputs + units) * gates * units > _MOST_WEIGHTS:
        return Request()
    sizes = launch.instances, directions, inputs, units, gates, gru
    workspace = extension.kernels().rnn_gradient_workspace_bytes(*sizes)
    if launch.instances * workspace > _MOST_WORKSPACE_BYTES or rows * steps > _MOST_POSITIONS:
        return Request()
    # For a short sequence the handler only compiles the kernels, so that a longer one need not.
    is_long = rows * steps >= int(
        dict(launch.overrides).get("rnn_least_positions", _LEAST_POSITIONS)
    )
    results = [Result(shape, dtype, True) if is_long and all(shape) else None for shape in shapes]
    results.append(Result((workspace if is_long else 1,), jnp.uint8, True))
    return Request([x], results, {"float32_gradients": dtype == jnp.float32})


def request_for(layer: Layer, launch: Launcher, h_prev: jax.Array) -> Request:
    """The kernel gains by reading the gates' gradients once, so both weights must need them."""
    operands = layer.operands
    if not {"w_ih", "w_hh"} <= set(layer.config.wrt) or not layer.may_pass_x(launch):
        return Request()
    if layer.vector_inputs > operands["x"].shape[2]:  # a padded copy would cost more than that
        return Request()
    narrow = operands["w_ih"].dtype == operands["w_hh"].dtype == layer.dtype
    dtype, gru = layer.dtype if narrow else jnp.float32, layer.config.cell == "gru"
    return request(launch, layer.zero_padded_x(), h_prev, layer.gates, gru, dtype)


def by_xla(
    layer: Layer, launch: Launcher, h_prev: jax.Array, d_gates: jax.Array, d_extra: jax.Array | None
) -> Arrays:
    """`d_extra` is for the hidden side of a GRU's candidate."""
    products, dtype = layer.products(launch), layer.operands["w_hh"].dtype
    hidden_side = functools.partial(products.weight_gradient, h_prev, wanted=dtype)
    d_w_hh = layer.by_gate(hidden_side(d_gates))
    if d_extra is not None:
        d_w_hh = jnp.concatenate([d_w_hh[..., : -layer.units], hidden_side(d_extra)], axis=-1)
    found = {"w_hh": layer.trim(d_w_hh[:, : layer.hidden])}
    if "w_ih" in layer.operands:
        found["w_ih"] = layer.w_ih_gradient(products, d_gates)
    # With more gates, a reordering follows the products.
    return own_buffers(found) if layer.gates == 1 else found
