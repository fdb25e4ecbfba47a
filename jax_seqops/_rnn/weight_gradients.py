"""The weights' gradients: from the backward handler on Hopper where that pays, else from XLA."""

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

# Rows times steps. More would overflow the kernel's ints.
_MOST_POSITIONS = 2**29
# Of all instances together.
_MOST_WORKSPACE_BYTES = 2**26


@dataclasses.dataclass(frozen=True)
class Request:
    """What to add to a call of a backward handler. `cpp/rnn/handlers.cc` explains it."""

    operands: Sequence[jax.Array | None] = ()
    results: Sequence[Result | None] = ()
    attributes: Attributes = dataclasses.field(default_factory=dict)


def may_ask(launch: Launcher, dtype: Any, positions: int, units: int) -> bool:
    """Whether the kernel can take that many rows times steps. TMA needs rows of whole vectors."""
    is_able = launch.on_hopper and launch.devices == 1 and dtype.itemsize == 2
    return is_able and units % 8 == 0 and 0 < positions <= _MOST_POSITIONS


def results_for(
    launch: Launcher, planned: Any, rows: int, steps: int, wanted: Sequence[Result | None]
) -> list[Result | None]:
    """The handler's three results, given the two `wanted`. Empty where XLA is always faster."""
    least = dict(launch.overrides).get("rnn_least_positions", planned.least_positions() or None)
    if least is None:
        return []
    workspace = planned.workspace_bytes(steps)
    if rows * steps < int(least) or launch.instances * workspace > _MOST_WORKSPACE_BYTES:
        # The handler then only compiles the kernels, so that another length need not.
        wanted, workspace = [None, None], 1
    return [*wanted, Result((workspace,), jnp.uint8, True)]


def request(
    launch: Launcher, h_prev: jax.Array, gates: int, dtype: Any, x: Any = None, **options: bool
) -> Request:
    """For `[D, I, n*H]` and `[D, H, n*H]`, from `x [B, T, I]` and `h_prev [B, T, D, H]`.

    `options` may say that the layer `has_extra` or `has_lengths`.
    """
    rows, steps, directions, units = h_prev.shape
    if not may_ask(launch, h_prev.dtype, rows * steps, units):
        return Request()
    inputs = 0 if x is None else x.shape[2]
    sizes = launch.instances, rows, directions, inputs, units, gates
    shapes = [(directions, size, gates * units) for size in (inputs, units)]
    wanted = [Result(shape, dtype, True) if all(shape) else None for shape in shapes]
    planned = extension.kernels().rnn_gradients(*sizes, **options)
    if not (results := results_for(launch, planned, rows, steps, wanted)):
        return Request()
    return Request([x], results, {"float32_gradients": dtype == jnp.float32})


def request_for(layer: Layer, launch: Launcher, h_prev: jax.Array) -> Request:
    """The kernel gains by reading the gates' gradients once, so both weights must need them."""
    operands = layer.operands
    if not {"w_ih", "w_hh"} <= set(layer.config.wrt) or not layer.may_pass_x(launch):
        return Request()
    if layer.vector_inputs > operands["x"].shape[2]:  # a padded copy would cost more than that
        return Request()
    narrow = operands["w_ih"].dtype == operands["w_hh"].dtype == layer.dtype
    return request(
        launch,
        h_prev,
        layer.gates,
        layer.dtype if narrow else jnp.float32,
        layer.zero_padded_x(),
        has_extra=layer.config.cell == "gru",
        has_lengths="lengths" in operands,
    )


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
