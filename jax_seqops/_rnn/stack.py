"""Checks the arguments of `lstm`, `gru` and `rnn`, and runs their layers in turn."""

import dataclasses
import functools
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import checks, layout, numerics
from jax_seqops._core.layout import Arrays
from jax_seqops._dropout.api import check_key, check_rate, dropout
from jax_seqops._rnn import pair, reference
from jax_seqops._rnn.barriers import own_buffers, own_operands
from jax_seqops._rnn.primitives import layer_op
from jax_seqops._rnn.projection import projected_layer
from jax_seqops._rnn.reference import Config
from jax_seqops._rnn.weights import (
    ARRAY_FIELDS,
    Cell,
    Params,
    RNNWeights,
    check_params,
    state_shapes,
)
from jax_seqops._scan.api import quiet_scan


def _check_state(params: Params, state: Any, batch: tuple[int, ...]) -> Arrays:
    if state is None:
        return {}
    is_pair = isinstance(state, tuple | list)
    if params[0].cell == "lstm" and not (is_pair and len(state) == 2):
        raise TypeError(f"state is a {type(state).__name__}; expected a pair (h, c)")
    if params[0].cell != "lstm" and is_pair:
        raise TypeError(f"state is a {type(state).__name__}; expected one array, h")
    arrays = {}
    parts = state if is_pair else [state]
    for name, part, shape in zip("hc", parts, state_shapes(params, batch), strict=False):
        arrays[name] = checks.floats(f"state {name}", part)
        meaning = "[layers*D, B, H]"
        if not batch:
            meaning = "[layers*D, H], as a 2-D x is [T, I] (for one step of a batch, use rnn_step)"
        checks.shape(f"state {name}", arrays[name], shape, meaning)
    return arrays


def check_clip(cell: Cell, cell_clip: Any) -> float | None:
    if cell_clip is None:
        return None
    if cell != "lstm":
        raise ValueError(f"cell_clip is {cell_clip}; expected None for {cell}")
    if isinstance(cell_clip, bool) or not isinstance(cell_clip, numbers.Real):
        raise TypeError(f"cell_clip is {cell_clip!r}; expected a Python number or None")
    if not float(cell_clip) > 0:
        raise ValueError(f"cell_clip is {cell_clip}; expected a positive number or None")
    return float(cell_clip)


def _run_layer(
    layer: RNNWeights, config: Config, implementation: checks.Implementation, **inputs: Any
) -> Arrays:
    config = dataclasses.replace(
        config, relu=layer.nonlinearity == "relu", reset_after=layer.reset_after
    )
    inputs |= {field: getattr(layer, field) for field in ARRAY_FIELDS}
    operands = {name: value for name, value in inputs.items() if value is not None}
    x, missing = operands["x"], None
    plain = implementation == "xla" or x.size == 0 or x.dtype == jnp.float64
    if not plain and (layer.peephole is not None or not layer.reset_after):
        # No cell is written for these, so one is generated from their reference.
        if layer.w_proj is not None:
            missing = "LSTM peepholes with a projection"
        elif layout.is_explicitly_sharded(operands.values()):
            missing = "LSTM peepholes or reset_after=False on an explicit mesh"
        else:
            scan = functools.partial(quiet_scan, implementation=implementation)
            return reference.layer(config, scan, **own_operands(operands))
        plain = True
    if implementation != "xla" and (plain or x.shape[1] == 1 or layer.w_proj is not None):
        operands = own_operands(operands)
    if layer.w_proj is not None and not plain:
        return own_buffers(projected_layer(config, implementation, operands))
    return layer_op(config, implementation, no_kernel_for=missing, **operands)


def _run_layers(
    layers: Params, config: Config, implementation: checks.Implementation, **inputs: Any
) -> Arrays:
    """One layer, or a pair."""
    if len(layers) == 1:
        return _run_layer(layers[0], config, implementation, **inputs)
    upper = {pair.UPPER + name: array for name, array in layers[1].arrays().items()}
    return pair.pair_op(
        config, implementation, no_kernel_for=None, **inputs, **layers[0].arrays(), **upper
    )


def _in_groups(params: Params, most_paired_units: int) -> Iterator[range]:
    """The indices of the layers that run together."""
    first = 0
    while first < len(params):
        lower, *above = params[first:]
        count = 2 if above and pair.can_pair(lower, above[0], most_paired_units) else 1
        yield range(first, first + count)
        first += count


def run(
    cell: Cell,
    params: Any,
    x: Any,
    state: Any,
    *,
    cell_clip: float | None = None,
    lengths: checks.Integers | None,
    resets: Any,
    reverse: bool,
    dropout_rate: float | jax.Array,
    key: jax.Array | None,
    time_major: bool,
    precision: lax.PrecisionLike,
    implementation: checks.Implementation,
) -> tuple[jax.Array, Arrays]:
    """Returns `y`, and the final state by name."""
    params = check_params(params, cell)
    x = checks.floats("x", x)
    first, directions = params[0], params[0].directions
    if x.ndim not in (2, 3) or x.shape[-1] != first.input_size:
        axes = "T, B" if time_major else "B, T"
        size = first.input_size
        raise ValueError(f"x has shape {x.shape}; expected [{axes}, {size}] or [T, {size}]")
    if checks.flag("reverse", reverse) and directions == 2:
        raise ValueError("reverse is True; expected False for bidirectional params")
    if resets is not None:
        resets = checks.booleans("resets", resets, x.shape[:-1], "that of x without its features")
    rate = check_rate("dropout_rate", dropout_rate)
    drops = not (isinstance(rate, float) and rate == 0)
    if drops and key is None:
        raise ValueError("key is None; expected a jax.random key, as dropout_rate may be above 0")
    batched, swapped = x.ndim == 3, checks.flag("time_major", time_major) and x.ndim == 3

    def batch_major(array: jax.Array) -> jax.Array:
        return array.swapaxes(0, 1) if swapped else array if batched else array[None]

    x, resets = batch_major(x), None if resets is None else batch_major(resets)
    batch = x.shape[:1] if batched else ()
    checks.size_limit("the number of steps", x.shape[1])
    checks.size_limit("the batch size", x.shape[0])
    lengths, valid = checks.lengths("lengths", lengths, batch, x.shape[1])
    state = _check_state(params, state, batch)
    wide = numerics.sum_dtype(x.dtype)
    rows = {n: (s.swapaxes(0, 1) if batched else s[None]).astype(wide) for n, s in state.items()}
    exact = numerics.wants_exact(precision) and x.dtype.itemsize >= 4
    config = Config(cell, cell_clip=check_clip(cell, cell_clip), reverse=bool(reverse), exact=exact)

    finals = []
    plain = implementation == "xla" or x.shape[1] == 1 or x.dtype == jnp.float64
    may_pair = len(params) > 1 and not (plain or drops) and resets is None
    most_units = pair.most_units(x.shape[0] if batched else None, x.dtype, exact) if may_pair else 0
    for group in _in_groups(params, most_units):
        own = slice(group.start * directions, group.stop * directions)
        start = {f"{name}0": value[:, own] for name, value in rows.items()}
        out = _run_layers(
            params[group.start : group.stop],
            dataclasses.replace(config, zero_padded=group.start > 0),
            implementation,
            x=x,
            lengths=lengths,
            resets=resets,
            **start,
        )
        x = lax.collapse(out.pop("y"), 2)
        finals.append(out)
        if drops and group.stop < len(params):
            layer_key = jax.random.fold_in(check_key(key), group.start)
            x = dropout(x, rate, layer_key, implementation=implementation)

    def final(name: str) -> jax.Array:
        value = checks.poison_with_nan(
            valid, jnp.concatenate([out[name] for out in finals], axis=1)
        )
        value = value.astype(state[name].dtype if state else x.dtype)
        return value.swapaxes(0, 1) if batched else value[0]

    y = checks.poison_with_nan(valid, x)
    y = y.swapaxes(0, 1) if swapped else y if batched else y[0]
    return y, {name: final(name) for name in finals[0]}
