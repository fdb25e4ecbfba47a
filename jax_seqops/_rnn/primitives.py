"""The recurrent layer as an op. The kernels run the recurrence; XLA runs the large products.

The kernels take only some sizes of H, so the others are padded with units that nothing reads. The
weights into them repeat the last real unit's, since zeros would make NaN of an infinite input.

In their sequences a unit's gates lie together, so `w_ih`'s columns are reordered to match.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import extension, numerics
from jax_seqops._core.ffi import Attributes, Launcher, Shared, Workspace
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._core.op import Op
from jax_seqops._core.primitive import Results, Shapes
from jax_seqops._rnn import reference
from jax_seqops._rnn.barriers import own_buffers
from jax_seqops._rnn.products import Products
from jax_seqops._rnn.weights import ARRAY_FIELDS, GATES


def workspace_for(gates: int, units: int, directions: int, dtype: Any, backward: bool) -> Workspace:
    """Enough for any plan of the recurrent planner, on any card."""
    size = dtype.itemsize
    terms = extension.kernels().rnn_workspace_terms(gates, units, directions, size, backward)
    return Workspace(
        lambda rows: sum(each * jax.core.min_dim(rows, most) for each, most in terms),
        least_bytes=directions * gates * units**2 * size,
    )


class _Layer:
    """The sizes of one call, and its operands in the form that the kernels take."""

    def __init__(self, config: reference.Config, operands: dict[str, Any]) -> None:
        self.config, self.operands = config, operands
        self.batch, self.steps, _ = operands["x"].shape
        self.dtype = operands["x"].dtype
        self.gates = len(GATES[config.cell])
        self.directions, self.outputs, width = operands["w_hh"].shape
        self.hidden = width // self.gates

    @functools.cached_property
    def units(self) -> int:
        return extension.kernels().rnn_padded_units(self.hidden)

    def pad(self, x: jax.Array, mode: str = "constant") -> jax.Array:
        """Pads the last axis, which holds H units for each of some gates."""
        count = x.shape[-1] // self.hidden
        x = numerics.pad_axis(x.reshape(*x.shape[:-1], count, self.hidden), -1, self.units, mode)
        return x.reshape(*x.shape[:-2], count * self.units)

    def trim(self, x: jax.Array) -> jax.Array:
        """Undoes `pad`."""
        count = x.shape[-1] // self.units
        x = x.reshape(*x.shape[:-1], count, self.units)[..., : self.hidden]
        return x.reshape(*x.shape[:-2], count * self.hidden)

    def padded(self, name: str, named: Arrays | None = None) -> jax.Array | None:
        array = (self.operands if named is None else named).get(name)
        return None if array is None else self.pad(array)

    def products(self, launch: Launcher) -> Products:
        depth = max(self.operands["x"].shape[2], self.units)
        largest = self.batch * self.steps * depth * self.directions * self.gates * self.units
        return Products(self.dtype, self.config.exact, launch.devices > 1, self.steps, largest)

    def by_unit(self, x: jax.Array) -> jax.Array:
        """Pads the last axis, and reorders it from `[n, H]` to `[H, n]`."""
        x = self.pad(x, "edge").reshape(*x.shape[:-1], self.gates, self.units)
        return jax.lax.collapse(x.swapaxes(-1, -2), x.ndim - 2)

    def by_gate(self, x: jax.Array) -> jax.Array:
        """Reorders the last axis from `[H, n]` to `[n, H]`."""
        x = x.reshape(*x.shape[:-1], self.units, self.gates)
        return jax.lax.collapse(x.swapaxes(-1, -2), x.ndim - 2)

    def w_ih(self) -> jax.Array:
        """`[I, D*H*n]`, so that one product serves both directions."""
        w = self.by_unit(self.operands["w_ih"].astype(self.dtype)).swapaxes(0, 1)
        # Fused into the product, the reordering would slow its loads.
        return jax.lax.optimization_barrier(jax.lax.collapse(w, 1))

    def w_hh(self) -> jax.Array:
        w = self.pad(self.operands["w_hh"], "edge")
        return numerics.pad_axis(w, 1, self.units).astype(self.dtype)

    def bias(self) -> jax.Array | None:
        """The two biases summed. A GRU keeps its candidate's hidden bias apart, as a fourth."""
        b_ih, b_hh = self.padded("b_ih"), self.padded("b_hh")
        if b_ih is None and b_hh is None:
            return None
        zeros = jnp.zeros((self.directions, self.gates * self.units), jnp.float32)
        b_ih, b_hh = (zeros if b is None else b.astype(jnp.float32) for b in (b_ih, b_hh))
        if self.config.cell != "gru":
            return b_ih + b_hh
        at = 2 * self.units
        return jnp.concatenate([b_ih[:, :at] + b_hh[:, :at], b_ih[:, at:], b_hh[:, at:]], axis=1)

    def first_steps(self) -> tuple[jax.Array, ...]:
        """Indices `[B, D]` into `[B, T, D]` of the first step that each row takes."""
        lengths = self.operands.get("lengths", jnp.full(self.batch, self.steps, jnp.int32))
        directions = jnp.arange(self.directions)[None]
        backwards = (directions == 1) | self.config.reverse
        steps = jnp.where(backwards, jnp.maximum(lengths[:, None] - 1, 0), 0)
        return jnp.arange(self.batch)[:, None], steps, directions

    def common_operands(self) -> list[Any]:
        lengths, resets = self.operands.get("lengths"), self.operands.get("resets")
        return [Shared(self.w_hh()), Shared(self.bias()), lengths, resets]

    def attributes(self) -> Attributes:
        config = self.config
        return {
            "cell": config.cell,
            "relu": config.relu,
            "cell_clip": float(config.cell_clip or "inf"),
            "reverse": config.reverse,
            "exact": config.exact,
            "padding_units": self.units - self.hidden,
        }

    def workspace(self, backward: bool) -> Workspace:
        return workspace_for(self.gates, self.units, self.directions, self.dtype, backward)

    def sequence(self, count: int = 1) -> Result:
        return Result((self.steps, self.directions, count * self.units), self.dtype)

    def states(self) -> list[Result | None]:
        state = Result((self.directions, self.units), jnp.dtype(jnp.float32))
        return [state, state if self.config.cell == "lstm" else None]


def _results(config: reference.Config, shapes: Shapes) -> Results:
    layer = _Layer(config, shapes)
    wide = numerics.sum_dtype(layer.dtype)
    results = {
        "y": Result((layer.steps, layer.directions, layer.outputs), layer.dtype),
        "h": Result((layer.directions, layer.outputs), wide),
    }
    if config.cell == "lstm":
        results["c"] = Result((layer.directions, layer.hidden), wide)
    return results


def _saved(config: reference.Config, shapes: dict[str, Any]) -> Results:
    """`cpp/rnn/kernels/cells.cuh` says what `gates` and `extra` hold."""
    layer = _Layer(config, shapes)
    saved = {"gates": layer.sequence(layer.gates), "h_prev": layer.sequence()}
    return saved if config.cell == "rnn" else saved | {"extra": layer.sequence()}


def _forward(
    config: reference.Config, launch: Launcher, operands: Arrays, save: bool
) -> tuple[Arrays, Arrays]:
    layer, x = _Layer(config, operands), operands["x"]
    if "w_ih" in operands:
        inputs = layer.products(launch).einsum(
            "bti,ik->btk", own_buffers(x), layer.w_ih(), layer.dtype
        )
    else:
        inputs = jnp.tile(jnp.repeat(layer.pad(x), layer.gates, axis=2), layer.directions)
    inputs = inputs.reshape(layer.batch, *layer.sequence(layer.gates).shape)
    if "first_input" in operands:
        first = layer.by_unit(operands["first_input"]).astype(layer.dtype)
        inputs = inputs.at[layer.first_steps()].add(first, unique_indices=True)

    wanted = _saved(config, operands) if save else {}
    y, h, c, gates, h_prev, extra = launch(
        "rnn_forward",
        [inputs, *layer.common_operands(), layer.padded("h0"), layer.padded("c0")],
        [layer.sequence(), *layer.states(), *map(wanted.get, ("gates", "h_prev", "extra"))],
        layer.attributes(),
        in_place={0: 3} if save else {},
        workspace=layer.workspace(backward=False),
    )
    results = {"y": y, "h": h, "c": c}
    saved = {"gates": gates, "h_prev": h_prev, "extra": extra}
    return (
        {name: layer.trim(value) for name, value in results.items() if value is not None},
        {name: saved[name] for name in wanted},
    )


def _input_gradients(layer: _Layer, products: Products, d_gates: jax.Array) -> Arrays:
    x, lengths = layer.operands["x"], layer.operands.get("lengths")
    if "w_ih" not in layer.operands:
        d_gates = d_gates.reshape(*x.shape[:2], layer.directions, layer.units, layer.gates)
        return {"x": layer.trim(d_gates.sum((2, 4), dtype=jnp.float32))}
    if not layer.config.zero_padded:
        x = numerics.zero_padding(x, lengths)
    flat = jax.lax.collapse(d_gates, 2)
    x = own_buffers(x)
    d_w = products.weight_gradient(x[:, :, None], flat[:, :, None], layer.operands["w_ih"].dtype)
    d_w = d_w.reshape(x.shape[2], *d_gates.shape[2:]).swapaxes(0, 1)
    d_x = products.einsum("btk,ik->bti", flat, layer.w_ih(), layer.dtype)
    return {"x": own_buffers(d_x), "w_ih": layer.trim(layer.by_gate(d_w))}


def _backward(
    config: reference.Config, launch: Launcher, operands: Arrays, saved: Arrays, gradients: Arrays
) -> Arrays:
    layer, gru = _Layer(config, operands), config.cell == "gru"
    biases = Result((layer.directions, (layer.gates + gru) * layer.units), jnp.dtype(jnp.float32))
    d_gates, d_extra, d_bias, d_h0, d_c0 = launch(
        "rnn_backward",
        [
            saved["gates"],
            *layer.common_operands(),
            saved.get("extra"),
            saved["h_prev"] if gru else None,
            *(layer.padded(name, gradients) for name in ("y", "h", "c")),
        ],
        [layer.sequence(layer.gates), layer.sequence() if gru else None, biases, *layer.states()],
        layer.attributes(),
        in_place={0: 0, 5: 1} if gru else {0: 0},
        workspace=layer.workspace(backward=True),
    )
    products = layer.products(launch)
    hidden_side = functools.partial(
        products.weight_gradient, saved["h_prev"], wanted=operands["w_hh"].dtype
    )
    d_w_hh = layer.by_gate(hidden_side(d_gates))
    d_b_ih = d_b_hh = d_bias.sum(0)
    if gru:
        # The reset gate scales the candidate's hidden side, so that side has its own gradient.
        at = 2 * layer.units
        d_w_hh = jnp.concatenate([d_w_hh[..., :at], hidden_side(d_extra)], axis=-1)
        d_b_hh = jnp.concatenate([d_b_ih[:, :at], d_b_ih[:, at + layer.units :]], axis=-1)
        d_b_ih = d_b_ih[:, : at + layer.units]
    found = {"w_hh": d_w_hh[:, : layer.hidden], "b_ih": d_b_ih, "b_hh": d_b_hh, "h0": d_h0}
    if d_c0 is not None:
        found["c0"] = d_c0
    if "first_input" in operands:
        found["first_input"] = layer.by_gate(d_gates[layer.first_steps()])
    found = {name: layer.trim(x) for name, x in found.items()}
    found |= _input_gradients(layer, products, d_gates)
    # With more gates, a reordering follows the weights' products.
    exposed = found.keys() & {"w_ih", "w_hh"} if layer.gates == 1 else ()
    return found | own_buffers({name: found[name] for name in exposed})


layer_op = Op(
    "rnn",
    shared=ARRAY_FIELDS,
    results=_results,
    reference=reference.layer,
    forward=_forward,
    backward=_backward,
    saved=_saved,
    # One step is two products and a fusion, and would not repay loading the weights on chip.
    too_small=lambda shape: shape[1] == 1,
    # The kernels read only its product with each instance's weights.
    instances_copy_x=False,
)
