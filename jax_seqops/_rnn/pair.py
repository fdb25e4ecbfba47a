"""Two small stacked layers as one op, which takes about as many steps as one of them.

`cpp/rnn/kernels/pair.cuh` explains how. The upper layer's weights are named `upper_w_ih` and so on,
and a state is `[B, 2, H]`, with the lower layer first.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import extension, numerics
from jax_seqops._core.ffi import Launcher, Shared, Workspace
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._core.op import Op
from jax_seqops._core.primitive import Results, Shapes
from jax_seqops._rnn import reference, weight_gradients
from jax_seqops._rnn.barriers import own_buffers
from jax_seqops._rnn.layer import SAVED, Layer, workspace_for
from jax_seqops._rnn.weights import ARRAY_FIELDS, RNNWeights

UPPER = "upper_"
# A layer of fewer units could share a thread's vector with the other.
_LEAST_UNITS = 5
# Of a layer's h. Beyond one block, a pair needs a cluster.
_MOST_BYTES, _MOST_BYTES_ON_HOPPER = 128, 512
# The rows times the square of those bytes.
_MOST_WORK, _HIDDEN_ROWS = 2**23, 512

# Where a GRU's gates lie among the pair's four, on each side. Other cells have the same gates.
_GRU_GATES = {"w_ih": (0, 1, 2), "w_hh": (0, 1, 3)}


def most_units(rows: Any, dtype: Any, exact: bool) -> int:
    """Up to which H a pair beats its two layers. `docs/recurrent.md` states this rule.

    A pair saves latency and wastes a quarter of its MMAs, so it needs a card with room to spare.
    """
    # A `vmap` or a symbolic size may hide a large batch.
    rows = rows if isinstance(rows, int) else _HIDDEN_ROWS
    most = _MOST_BYTES_ON_HOPPER if extension.local_capabilities() == {"9.0"} else _MOST_BYTES
    return min(most, math.isqrt(_MOST_WORK // max(rows, 1))) // (dtype.itemsize * (1 + exact))


def can_pair(lower: RNNWeights, upper: RNNWeights, most_units: int) -> bool:
    def is_plain(layer: RNNWeights) -> bool:
        extras = layer.w_proj is not None or layer.peephole is not None or layer.w_ih is None
        usual = layer.reset_after and layer.nonlinearity == "tanh"
        return usual and not extras and layer.directions == 1

    fits = _LEAST_UNITS <= lower.hidden_size == upper.hidden_size <= most_units
    return fits and is_plain(lower) and is_plain(upper)


def _weights(operands: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {name: operands[prefix + name] for name in ARRAY_FIELDS if prefix + name in operands}


def _reference(config: reference.Config, **operands: jax.Array) -> Arrays:
    x, runs = operands["x"], []
    for index, prefix in enumerate(("", UPPER)):
        state = {n: operands[n][:, index : index + 1] for n in ("h0", "c0") if n in operands}
        given = state | _weights(operands, prefix)
        runs.append(reference.layer(config, x=x, lengths=operands.get("lengths"), **given))
        x = runs[-1].pop("y")[:, :, 0]
    final = {name: jnp.concatenate([run[name] for run in runs], axis=1) for name in runs[0]}
    return {"y": x[:, :, None], **final}


class _Pair:
    """Joins the operands of two layers into those of one, and parts their gradients again."""

    def __init__(self, config: reference.Config, operands: dict[str, Any]) -> None:
        self.lower = Layer(config, operands)
        self.upper = Layer(config, {"x": operands["x"], **_weights(operands, UPPER)})
        self.gates = self.lower.gates + (config.cell == "gru")

    def _places(self, name: str) -> tuple[int, ...]:
        return _GRU_GATES[name] if self.gates > self.lower.gates else tuple(range(self.gates))

    def _block(self, layer: Layer, name: str) -> jax.Array:
        """`[H, gates, H]`."""
        own = jnp.split(layer.square(name)[0], layer.gates, axis=1)
        gates = dict(zip(self._places(name), own, strict=True))
        return jnp.stack([gates.get(i, jnp.zeros_like(own[0])) for i in range(self.gates)], axis=1)

    def _matrix(self) -> jax.Array:
        first = self._block(self.lower, "w_hh")
        top = jnp.concatenate([first, self._block(self.upper, "w_ih")], axis=2)
        bottom = jnp.concatenate([jnp.zeros_like(first), self._block(self.upper, "w_hh")], axis=2)
        return lax.collapse(jnp.concatenate([top, bottom]), 1)[None]

    def _bias(self) -> jax.Array:
        shape = self.gates, self.lower.units
        biases = (layer.bias() for layer in (self.lower, self.upper))
        parts = [jnp.zeros(shape, jnp.float32) if b is None else b.reshape(shape) for b in biases]
        return jnp.concatenate(parts, axis=1).reshape(1, -1)

    def common_operands(self) -> list[Any]:
        lengths = self.lower.operands.get("lengths")
        lengths = None if lengths is None else lengths.clip(0, self.lower.steps) + 1
        return [Shared(self._matrix()), Shared(self._bias()), lengths, None]

    def sequence(self, count: int = 1) -> Result:
        return Result((self.lower.steps + 1, 2 * count * self.lower.units), self.lower.dtype)

    def states(self) -> list[Result | None]:
        return [s and dataclasses.replace(s, shape=(2, s.shape[1])) for s in self.lower.states()]

    def workspace(self, backward: bool) -> Workspace:
        return workspace_for(self.gates, 2 * self.lower.units, 1, self.lower.dtype, backward)

    def weight_gradients(self, d_matrix: jax.Array, d_bias: jax.Array) -> Arrays:
        """From `[2*H, gates, 2*H]` and `[gates, 2, H]`."""
        hidden, units = self.lower.hidden, self.lower.units
        blocks = jnp.moveaxis(d_matrix.reshape(2, units, self.gates, 2, units), 2, 4)
        blocks = blocks[:, :hidden, :, :hidden]

        def side(gates: jax.Array, name: str) -> jax.Array:
            return jnp.concatenate([gates[..., i] for i in self._places(name)], axis=-1)[None]

        found = {
            "w_hh": side(blocks[0, :, 0], "w_hh"),
            UPPER + "w_ih": side(blocks[0, :, 1], "w_ih"),
            UPPER + "w_hh": side(blocks[1, :, 1], "w_hh"),
        }
        for index, prefix in enumerate(("", UPPER)):
            own = d_bias[:, index, :hidden].T
            found |= {prefix + "b_ih": side(own, "w_ih"), prefix + "b_hh": side(own, "w_hh")}
        return found


def _results(config: reference.Config, shapes: Shapes) -> Results:
    layer = Layer(config, shapes)
    state = Result((2, layer.hidden), numerics.sum_dtype(layer.dtype))
    results = {"y": Result((layer.steps, 1, layer.hidden), layer.dtype), "h": state}
    return results | {"c": state} if config.cell == "lstm" else results


def _saved(config: reference.Config, shapes: dict[str, Any]) -> Results:
    pair = _Pair(config, shapes)
    saved = {"gates": pair.sequence(pair.gates), "h_prev": pair.sequence()}
    return saved | {"extra": pair.sequence()} if config.cell == "lstm" else saved


def _forward(
    config: reference.Config, launch: Launcher, operands: Arrays, save: bool
) -> tuple[Arrays, Arrays]:
    pair = _Pair(config, operands)
    lower, wanted = pair.lower, _saved(config, operands) if save else {}
    inputs = lower.input_side(lower.products(launch))
    outputs = launch(
        "rnn_pair_forward",
        [inputs, *pair.common_operands(), lower.padded("h0"), lower.padded("c0")],
        [lower.sequence(), *pair.states(), *map(wanted.get, SAVED)],
        lower.attributes(),
        workspace=pair.workspace(backward=False),
    )
    return lower.results_and_saved(outputs)


def _backward(
    config: reference.Config, launch: Launcher, operands: Arrays, saved: Arrays, gradients: Arrays
) -> Arrays:
    pair = _Pair(config, operands)
    lower = pair.lower
    biases = Result((pair.gates, 2, lower.units), jnp.dtype(jnp.float32))
    h_prev = saved["h_prev"][:, :, None]
    asked = weight_gradients.Request()
    if "w_hh" in config.wrt:
        asked = weight_gradients.request(launch, h_prev, pair.gates, jnp.float32)
    sequences = pair.sequence(pair.gates), lower.sequence(lower.gates)
    d_gates, d_inputs, d_bias, d_h0, d_c0, *d_weights = launch(
        "rnn_pair_backward",
        [
            saved["gates"],
            *pair.common_operands(),
            saved.get("extra"),
            saved["h_prev"] if config.cell == "gru" or asked.operands else None,
            *(lower.padded(name, gradients) for name in ("y", "h", "c")),
            *asked.operands,
        ],
        [*sequences, biases, *pair.states(), *asked.results],
        {**lower.attributes(), **asked.attributes},
        in_place={0: 0},
        workspace=pair.workspace(backward=True),
    )
    products = lower.products(launch)
    d_matrix = d_weights[1] if d_weights else None
    if d_matrix is None:
        d_matrix = products.weight_gradient(h_prev, d_gates[:, :, None], jnp.float32)
        d_matrix = d_matrix.reshape(2 * lower.units, -1, pair.gates).mT
    found = pair.weight_gradients(d_matrix, d_bias.sum(0))
    found |= {name: lower.trim(d) for name, d in (("h0", d_h0), ("c0", d_c0)) if d is not None}
    found["x"] = lower.x_gradient(products, d_inputs)
    return found | {"w_ih": own_buffers(lower.w_ih_gradient(products, d_inputs))}


pair_op = Op(
    "rnn_pair",
    shared=[prefix + name for prefix in ("", UPPER) for name in ARRAY_FIELDS],
    results=_results,
    reference=_reference,
    forward=_forward,
    backward=_backward,
    saved=_saved,
    for_gradients=reference.Config.for_gradients,
    instances_copy_x=False,
)
