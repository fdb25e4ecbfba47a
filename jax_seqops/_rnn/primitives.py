"""The recurrent layer as an op. The kernels run the recurrence, and XLA most large products."""

from typing import Any

import jax.numpy as jnp

from jax_seqops._core import numerics
from jax_seqops._core.ffi import Launcher
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._core.op import Op
from jax_seqops._core.primitive import Results, Shapes
from jax_seqops._rnn import input_gemm, reference, weight_gradients
from jax_seqops._rnn.layer import SAVED, Layer
from jax_seqops._rnn.weights import ARRAY_FIELDS


def _results(config: reference.Config, shapes: Shapes) -> Results:
    layer = Layer(config, shapes)
    wide = numerics.sum_dtype(layer.dtype)
    results = {
        "y": Result((layer.steps, layer.directions, layer.outputs), layer.dtype),
        "h": Result((layer.directions, layer.outputs), wide),
    }
    if config.cell == "lstm":
        results["c"] = Result((layer.directions, layer.hidden), wide)
    return results


def _saved(config: reference.Config, shapes: dict[str, Any]) -> Results:
    layer = Layer(config, shapes)
    saved = {"gates": layer.sequence(layer.gates), "h_prev": layer.sequence()}
    return saved if config.cell == "rnn" else saved | {"extra": layer.sequence()}


def _forward(
    config: reference.Config, launch: Launcher, operands: Arrays, save: bool
) -> tuple[Arrays, Arrays]:
    layer = Layer(config, operands)
    asked = input_gemm.request(layer, launch, save)
    inputs, *w_ih = asked.operands
    wanted = _saved(config, operands) if save else {}
    if asked.needs_gates:
        wanted["gates"] = layer.sequence(layer.gates)
    outputs = launch(
        "rnn_forward",
        [inputs, *layer.common_operands(), layer.padded("h0"), layer.padded("c0"), *w_ih],
        [layer.sequence(), *layer.states(), *map(wanted.get, SAVED)],
        {**layer.attributes(), **asked.attributes},
        in_place={0: 3} if save and not w_ih else {},
        workspace=asked.workspace,
    )
    results, saved = layer.results_and_saved(outputs)
    return results, saved if save else {}


def _backward(
    config: reference.Config, launch: Launcher, operands: Arrays, saved: Arrays, gradients: Arrays
) -> Arrays:
    layer, gru = Layer(config, operands), config.cell == "gru"
    biases = Result((layer.directions, (layer.gates + gru) * layer.units), jnp.dtype(jnp.float32))
    asked = weight_gradients.request_for(layer, launch, saved["h_prev"])
    sequences = layer.sequence(layer.gates), layer.sequence() if gru else None
    d_gates, d_extra, d_bias, d_h0, d_c0, *d_weights = launch(
        "rnn_backward",
        [
            saved["gates"],
            *layer.common_operands(),
            saved.get("extra"),
            saved["h_prev"] if gru or asked.operands else None,
            *(layer.padded(name, gradients) for name in ("y", "h", "c")),
            *asked.operands,
        ],
        [*sequences, biases, *layer.states(), *asked.results],
        {**layer.attributes(), **asked.attributes},
        in_place={0: 0, 5: 1} if gru else {0: 0},
        workspace=layer.workspace(backward=True),
    )
    d_b_ih = d_b_hh = d_bias.sum(0)
    if gru:
        # The reset gate scales the candidate's hidden side, so that side has its own gradient.
        at = 2 * layer.units
        d_b_hh = jnp.concatenate([d_b_ih[:, :at], d_b_ih[:, at + layer.units :]], axis=-1)
        d_b_ih = d_b_ih[:, : at + layer.units]
    found = {"b_ih": d_b_ih, "b_hh": d_b_hh, "h0": d_h0}
    if d_c0 is not None:
        found["c0"] = d_c0
    if "first_input" in operands:
        found["first_input"] = layer.by_gate(d_gates[layer.first_steps()])
    if d_weights and d_weights[1] is not None:
        found |= {"w_ih": d_weights[0], "w_hh": d_weights[1][:, : layer.hidden]}
    found = {name: layer.trim(x) for name, x in found.items()}
    if "w_hh" not in found:
        found |= weight_gradients.by_xla(layer, launch, saved["h_prev"], d_gates, d_extra)
    return found | {"x": layer.x_gradient(layer.products(launch), d_gates)}


layer_op = Op(
    "rnn",
    shared=ARRAY_FIELDS,
    results=_results,
    reference=reference.layer,
    forward=_forward,
    backward=_backward,
    saved=_saved,
    for_gradients=reference.Config.for_gradients,
    # One step is two products and a fusion, and would not repay loading the weights on chip.
    too_small=lambda shape: shape[1] == 1,
    # The kernels read only its product with each instance's weights.
    instances_copy_x=False,
)
