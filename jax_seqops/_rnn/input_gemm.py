"""Who makes the input side of the gates: XLA, the fused kernel, or our GEMM beside the pass."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from jax_seqops._core import extension, numerics
from jax_seqops._core.ffi import Attributes, Launcher, Shared, Workspace
from jax_seqops._rnn.layer import Layer
from jax_seqops._rnn.weight_gradients import may_ask

# A layer whose GEMM is not worth overlapping at this length never compiles the kernels for that.
_LONG_STEPS = 4096


@dataclasses.dataclass(frozen=True)
class Request:
    """What a call of the forward handler needs for that. `cpp/rnn/handlers.cc` explains it."""

    operands: Sequence[Any]
    """The gates' input side, or else `x` and `w_ih`."""
    workspace: Workspace
    attributes: Attributes = dataclasses.field(default_factory=dict)
    needs_gates: bool = False
    """Even where nothing is saved."""


def request(layer: Layer, launch: Launcher, save: bool) -> Request:
    is_plain = "first_input" not in layer.operands and not layer.config.exact
    may_pass = is_plain and layer.may_pass_x(launch)
    if may_pass and (found := _fused(layer, launch, save) or _overlapped(layer, launch)):
        return found
    return Request([_by_xla(layer, launch)], layer.workspace(backward=False))


def _by_xla(layer: Layer, launch: Launcher) -> jax.Array:
    inputs = layer.input_side(layer.products(launch))
    if "first_input" not in layer.operands:
        return inputs
    first = layer.by_unit(layer.operands["first_input"]).astype(layer.dtype)
    return inputs.at[layer.first_steps()].add(first, unique_indices=True)


def _fused(layer: Layer, launch: Launcher, save: bool) -> Request | None:
    fixed, inputs = dict(launch.overrides), layer.vector_inputs
    scope = "" if fixed.get("rnn_pass") == "backward" else fixed.get("rnn_scope", "")
    rows = -(-layer.batch // launch.devices)
    sizes = launch.instances, rows, layer.directions, layer.units, inputs
    size = extension.kernels().rnn_fused_workspace_bytes(
        layer.config.cell, layer.dtype.itemsize, save, *sizes, scope
    )
    if not size:
        return None
    x, w = layer.operands["x"], layer.pad(layer.operands["w_ih"].astype(layer.dtype), "edge")
    padded = [numerics.pad_axis(x, 2, inputs), Shared(numerics.pad_axis(w, 1, inputs))]
    return Request(padded, Workspace(lambda rows: size, least_bytes=size))


def _can_overlap(layer: Layer, launch: Launcher) -> bool:
    # The GEMM makes a step for all rows at once, so they must all be at the same time.
    staggered = "lengths" in layer.operands and (layer.config.reverse or layer.directions > 1)
    return (
        may_ask(launch, layer.dtype, layer.batch * layer.steps, layer.units)
        and launch.instances == 1
        and not staggered
        and layer.vector_inputs == layer.operands["x"].shape[2] > 0
        and layer.gates * layer.units >= extension.kernels().rnn_least_overlapped_gates
    )


def _overlapped(layer: Layer, launch: Launcher) -> Request | None:
    if not _can_overlap(layer, launch):
        return None
    kernels, x = extension.kernels(), layer.operands["x"]
    sizes = layer.batch, layer.directions, layer.units, x.shape[2]
    pays_at = functools.partial(kernels.rnn_overlaps_inputs, layer.config.cell, *sizes)
    forced = dict(launch.overrides).get("rnn_overlaps_inputs")
    if not (pays_at(_LONG_STEPS) if forced is None else forced):
        return None
    own = layer.workspace(backward=False)
    workspace = dataclasses.replace(
        own, bytes_for=lambda rows: kernels.rnn_counter_bytes + own.bytes_for(rows)
    )
    attributes = {"overlapped_inputs": x.shape[2]}
    if forced or pays_at(layer.steps):
        return Request([x, Shared(layer.w_ih())], workspace, attributes, needs_gates=True)
    # The handler then only compiles the GEMM, so that another length need not.
    return Request([_by_xla(layer, launch)], workspace, attributes)
