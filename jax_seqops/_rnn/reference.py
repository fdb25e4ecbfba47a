"""One recurrent layer in plain JAX: the definition that the kernels are tested against.

Shapes: `x [B, T, I]`, `y [B, T, D, H]`, states `[B, D, H]` in the sum dtype, and the weights of
`RNNWeights`. An absent operand means zeros, full lengths, or no resets.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import layout, numerics
from jax_seqops._core.layout import Arrays
from jax_seqops._rnn.weights import GATES


@dataclasses.dataclass(frozen=True)
class Config:
    cell: str
    relu: bool = False
    reset_after: bool = True
    cell_clip: float | None = None
    reverse: bool = False
    exact: bool = False
    zero_padded: bool = False
    """Whether the padding of `x` is known to hold zeros, as a previous layer's output does."""
    wrt: tuple[str, ...] = ()
    """The operands whose gradients are wanted."""

    def for_gradients(self, wrt: tuple[str, ...]) -> "Config":
        return dataclasses.replace(self, wrt=wrt)


@jax.custom_jvp
def _sigmoid(x: jax.Array) -> jax.Array:
    """JAX's own slope, `y * (1 - y)`, loses its digits in a gate near 1."""
    return jax.nn.sigmoid(x)


_sigmoid.defjvps(lambda tangent, y, x: tangent * (y * _sigmoid(-x)))


def _product(config: Config, x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.matmul(x, w, precision=numerics.lax_precision(config.exact))


def _lstm_step(config: Config, w: Arrays, x: jax.Array, state: Arrays) -> Arrays:
    i, f, g, o = jnp.split(x + _product(config, state["h"], w["w_hh"]) + w["b_hh"], 4, axis=-1)
    if "peephole" in w:
        i, f = i + w["peephole"][0:1] * state["c"], f + w["peephole"][1:2] * state["c"]
    c = _sigmoid(f) * state["c"] + _sigmoid(i) * jnp.tanh(g)
    if config.cell_clip is not None:
        c = jnp.where(abs(c) > config.cell_clip, jnp.sign(c) * config.cell_clip, c)
    if "peephole" in w:
        o = o + w["peephole"][2:3] * c
    h = _sigmoid(o) * jnp.tanh(c)
    return {"h": _product(config, h, w["w_proj"]) if "w_proj" in w else h, "c": c}


def _gru_step(config: Config, w: Arrays, x: jax.Array, state: Arrays) -> Arrays:
    h = state["h"]
    xr, xz, xn = jnp.split(x, 3, axis=-1)
    hr, hz, hn = jnp.split(_product(config, h, w["w_hh"]) + w["b_hh"], 3, axis=-1)
    r, z = _sigmoid(xr + hr), _sigmoid(xz + hz)
    if config.reset_after:
        n = jnp.tanh(xn + r * hn)
    else:
        w_hn, b_hn = (w[name][:, 2 * h.shape[-1] :] for name in ("w_hh", "b_hh"))
        n = jnp.tanh(xn + _product(config, r * h, w_hn) + b_hn)
    return {"h": n + z * (h - n)}


def _rnn_step(config: Config, w: Arrays, x: jax.Array, state: Arrays) -> Arrays:
    z = x + _product(config, state["h"], w["w_hh"]) + w["b_hh"]
    return {"h": jax.nn.relu(z) if config.relu else jnp.tanh(z)}


_STEPS = {"lstm": _lstm_step, "gru": _gru_step, "rnn": _rnn_step}


def _where(rows: jax.Array | None, chosen: Arrays, other: Arrays) -> Arrays:
    if rows is None:
        return other
    return {name: jnp.where(rows[:, None], chosen[name], other[name]) for name in other}


def _direction(
    config: Config,
    w: Arrays,
    inputs: jax.Array,
    state: Arrays,
    padding: jax.Array | None,
    cuts: jax.Array | None,
    backwards: bool,
    scan: Callable[..., Any],
) -> tuple[jax.Array, Arrays]:
    """Scans time-major gate `inputs`. A cut at step t lies between t-1 and t."""
    zeros = jax.tree.map(jnp.zeros_like, state)

    def step(state: Arrays, at: tuple) -> tuple[Arrays, jax.Array]:
        x, padded, cut = at
        if not backwards:
            state = _where(cut, zeros, state)
        state = _where(padded, state, _STEPS[config.cell](config, w, x, state))
        y = _where(padded, zeros, state)["h"]
        return (_where(cut, zeros, state) if backwards else state), y

    state, y = scan(step, state, (inputs, padding, cuts), reverse=backwards)
    return y, state


def layer(
    config: Config,
    scan: Callable[..., Any] = lax.scan,
    /,
    *,
    x: jax.Array,
    h0: jax.Array | None = None,
    c0: jax.Array | None = None,
    lengths: jax.Array | None = None,
    resets: jax.Array | None = None,
    first_input: jax.Array | None = None,
    **weights: jax.Array,
) -> Arrays:
    """`first_input [B, D, n*H]` is added to the gates at the first step that each row takes."""
    batch, steps, _ = x.shape
    dtype, wide = x.dtype, numerics.sum_dtype(x.dtype)
    directions, outputs, width = weights["w_hh"].shape
    gates = len(GATES[config.cell])
    x = numerics.zero_padding(x, lengths).astype(wide).swapaxes(0, 1)
    padding = None if lengths is None else ~numerics.within(lengths, steps).T
    cuts = None if resets is None else resets.T if padding is None else resets.T & ~padding

    def initial(given: jax.Array | None, size: int) -> jax.Array:
        return layout.zeros_beside(x, (batch, directions, size), wide) if given is None else given

    start = {"h": initial(h0, outputs)}
    if config.cell == "lstm":
        start["c"] = initial(c0, width // gates)

    runs = []
    for d in range(directions):
        backwards = config.reverse or d == 1
        w = {n: numerics.as_operand(v[d], dtype) for n, v in weights.items() if n.startswith("w_")}
        for name in ("b_ih", "b_hh"):
            bias = weights[name][d] if name in weights else jnp.zeros(width)
            w[name] = bias.astype(wide)[None]
        if "peephole" in weights:
            w["peephole"] = weights["peephole"][d].astype(wide)
        inputs = _product(config, x, w["w_ih"]) if "w_ih" in w else jnp.tile(x, gates)
        inputs += w["b_ih"][None]
        if first_input is not None:
            last = steps - 1 if lengths is None else lengths[None] - 1
            is_first = jnp.arange(steps, dtype=jnp.int32)[:, None] == (last if backwards else 0)
            inputs += jnp.where(is_first[..., None], first_input[None, :, d], 0)
        state = {name: value[:, d] for name, value in start.items()}
        y, state = _direction(config, w, inputs, state, padding, cuts, backwards, scan)
        runs.append((y.swapaxes(0, 1).astype(dtype), state))
    final = {name: jnp.stack([state[name] for _, state in runs], axis=1) for name in start}
    return {"y": jnp.stack([y for y, _ in runs], axis=2), **final}
