"""A cell's scan as an op. One handler runs both passes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import extension, numerics, overrides
from jax_seqops._core.ffi import Attributes, Launcher, Shared, TimeMajor, Workspace
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._core.op import Op
from jax_seqops._core.primitive import Results, Shapes
from jax_seqops._rnn.barriers import own_buffers
from jax_seqops._rnn.layer import workspace_for
from jax_seqops._rnn.products import Products
from jax_seqops._scan import chunks, emit, lanes, matrix_gradient, reference
from jax_seqops._scan.cell import Cell, Sequence
from jax_seqops._scan.passes import Passes
from jax_seqops._scan.program import Pass
from jax_seqops._scan.reference import Config


def _result(config: Config, sequence: Sequence, state: Any) -> Result:
    _, heads, *_, units = state.shape
    shape = config.steps, heads, sequence.lanes, units if sequence.per_unit else 1
    return Result(shape, sequence.dtype)


def _results(config: Config, shapes: Shapes) -> Results:
    outputs = enumerate(config.passes.cell.outputs)
    named = {f"output{i}": _result(config, sequence, shapes["x"]) for i, sequence in outputs}
    return {"state": Result(shapes["x"].shape[1:], jnp.float32)} | named


def _saved(config: Config, shapes: dict[str, Any]) -> Results:
    forward, _ = config.passes.training(config.wrt)
    columns = {
        n: forward.stores[forward.twins.get(n, n)] for n in (*forward.stores, *forward.twins)
    }
    return {
        n: _result(config, c.sequence, shapes["x"])
        for n, c in columns.items()
        if not n.startswith("output")
    }


def _needs(cell: Cell, code: emit.Code) -> Attributes:
    """What the planner must know."""
    return {
        "gates": max(cell.gates, 1),
        "products": code.products,
        "totals": code.totals,
        "loads": code.loads,
        "registers": code.registers,
    }


def fits(passes: Passes, names: tuple[str, ...], units: int) -> bool:
    """Whether the card at hand, or else an H100, has a plan for every pass.

    This also writes the passes' code, and so raises `Unfusable` if there can be none.
    """
    cell, programs = passes.cell, (passes.inference, *passes.training(names))
    codes = [(emit.code_for(cell, p, i == 2), i == 2) for i, p in enumerate(programs)]
    if extension.load_failure():
        return True
    kernels, here = extension.kernels(), "" if extension.local_capabilities() else "h100"
    card = dict(overrides.current()).get("as_card") or here
    return all(
        kernels.scan_fits(card, units, cell.dtype.itemsize, backward, **_needs(cell, code))
        for code, backward in codes
    ) and all(len(p.loads) + len(p.stores) <= kernels.scan_most_arrays for p in programs)


def _overwritten(config: Config, program: Pass) -> dict[int, int]:
    """For a load that is saved for this pass alone, a store of its shape. Both are positions."""
    found: dict[int, int] = {}
    for at, (name, load) in enumerate(program.loads.items()):
        if not name.startswith("saved"):
            continue
        twins = config.passes.training(config.wrt)[0].twins
        fitting = (i for i, c in enumerate(program.stores.values()) if c.sequence == load.sequence)
        free = [i for i in fitting if i not in found.values()]
        if free and name not in (*twins, *twins.values()):
            found[at] = free[0]
    return found


def _launch(
    config: Config, launch: Launcher, program: Pass, backward: bool, state: Any, arrays: Arrays
) -> tuple[jax.Array, Arrays]:
    """From each chunk's first state `[B, heads, chunks, floats, H]` to its last, and the stores."""
    cell, (batch, heads, _, _, units) = config.passes.cell, state.shape
    code = emit.code_for(cell, program, backward)
    matrices = [arrays[f"matrix{i}"] for i in range(len(cell.products))]
    workspace = Workspace(lambda rows: 0, least_bytes=0)
    if code.products or code.totals:
        workspace = workspace_for(max(cell.gates, 1), units, heads, cell.dtype, backward)
    needs, asked = _needs(cell, code), matrix_gradient.Request()
    if backward:
        asked = matrix_gradient.request(config, launch, program, state.shape, needs)
    state, *stored = launch(
        "scan",
        [
            state,
            jnp.zeros((batch, config.steps, 0), cell.dtype),  # T may be symbolic
            Shared(jnp.concatenate(matrices, 2) if code.products else None),
            arrays.get("constants"),
            *(TimeMajor(arrays[name]) for name in (*program.loads, *asked.loads)),
        ],
        [
            Result(state.shape[1:], jnp.float32),
            *(TimeMajor(_result(config, c.sequence, state)) for c in program.stores.values()),
            *asked.results,
        ],
        {
            "source": code.source,
            "backward": backward,
            "reverse": config.reverse != backward,
            "exact": cell.exact,
            **needs,
            **asked.attributes,
        },
        in_place={4 + load: 1 + store for load, store in _overwritten(config, program).items()},
        workspace=workspace,
    )
    d_matrix = None
    if asked.results:
        *stored, _, d_matrix, _ = stored
    found = dict(zip(program.stores, stored, strict=True))
    if d_matrix is not None:
        found[f"d_{asked.matrix}"] = d_matrix
    return state, found | {name: found[twin] for name, twin in program.twins.items()}


def _run(
    config: Config, launch: Launcher, program: Pass, backward: bool, state: Any, arrays: Arrays
) -> tuple[jax.Array, Arrays]:
    """The same for one state `[B, heads, floats, H]`. Any beyond the cell's own are sums."""
    (batch, heads, floats, units), own = state.shape, len(config.passes.cell.state)
    count = chunks.count(launch.instances * batch * heads * units, config.steps)
    if count == 1 or not (mapping := chunks.mapping_pass(program, own)):
        last, stored = _launch(config, launch, program, backward, state[:, :, None], arrays)
        return last[:, :, 0], stored
    entries = chunks.identity_map(own)[:, None]
    identity = jnp.broadcast_to(entries, (batch, heads, count, len(entries), units))
    maps, _ = _launch(config, launch, mapping, backward, identity, arrays)
    _, composed = _launch(
        dataclasses.replace(config, steps=count, reverse=False),
        launch,
        chunks.composing_pass(own),
        False,
        state[:, :, None, :own],
        {"maps": maps.swapaxes(1, 2)},
    )
    starts = numerics.pad_axis(composed["starts"].swapaxes(1, 2), 3, floats)
    last, stored = _launch(config, launch, program, backward, starts, arrays)
    return jnp.concatenate([last[:, :, -1, :own], last[:, :, :, own:].sum(2)], 2), stored


def _forward(
    config: Config, launch: Launcher, operands: Arrays, save: bool
) -> tuple[Arrays, Arrays]:
    program = config.passes.training(config.wrt)[0] if save else config.passes.inference
    state, stored = _run(config, launch, program, False, operands["x"], operands)
    outputs = {name: stored.pop(name) for name in list(stored) if name.startswith("output")}
    return {"state": state} | outputs, stored


def _backward(
    config: Config, launch: Launcher, operands: Arrays, saved: Arrays, gradients: Arrays
) -> Arrays:
    cell, (_, program) = config.passes.cell, config.passes.training(config.wrt)
    arrays = operands | saved | {f"d_{name}": d for name, d in gradients.items()}
    state = gradients["state"]
    if "constants" in config.wrt:
        state = jnp.concatenate([state, jnp.zeros_like(operands["constants"])], 2)
    state, stored = _run(config, launch, program, True, state, arrays)

    batch, heads, count, units = operands["x"].shape
    largest = batch * config.steps * heads * cell.gates * units**2
    products = Products(cell.dtype, cell.exact, launch.devices > 1, config.steps, largest)

    def gradient(name: str) -> jax.Array:
        if name in ("x", "constants"):
            return state[:, :, :count] if name == "x" else state[:, :, count:]
        if (index := name.removeprefix("matrix")) != name:
            if f"d_{name}" in stored:
                return stored[f"d_{name}"]
            # These lie time-major, and the product does not mind which axis comes first.
            pair = (saved | stored)[f"operand{index}"], stored[f"d_product{index}"]
            flat = (jax.lax.collapse(array, 3).swapaxes(0, 1) for array in pair)
            # Or XLA would merge this with the input's product, at the cost of copying both.
            operand, d_product = own_buffers(list(flat))
            return own_buffers(products.weight_gradient(operand, d_product, cell.dtype))
        if (found := stored.get(f"d_{name}")) is None:
            return jnp.zeros_like(operands[name])
        is_per_row = found.shape != operands[name].shape
        return found.sum(4, jnp.float32, keepdims=True) if is_per_row else found

    return {name: gradient(name) for name in config.wrt}


scan_op = Op(
    "scan",
    shared=[f"matrix{i}" for i in range(lanes.MOST_GATES)],
    results=_results,
    reference=reference.scan,
    forward=_forward,
    backward=_backward,
    saved=_saved,
    for_gradients=lambda config, wrt: dataclasses.replace(config, wrt=wrt),
    # `x` is only the first state.
    instances_copy_x=False,
)
