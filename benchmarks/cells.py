"""Ten cells as people write them for `lax.scan`. They need nothing but JAX.

Each takes `array(*shape, scale=1.0)`, which makes random data, and the sizes T, B and H. It returns
the weights, the first carry, the inputs, and `step(weights, carry, x)`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid

type Maker = Callable[..., Any]
type Problem = tuple[Any, Any, Any, Callable[[Any, Any, Any], tuple[Any, Any]]]


def _matrix(array: Maker, inputs: int, outputs: int, gain: float = 1.0) -> Any:
    return array(inputs, outputs, scale=gain / inputs**0.5)


def _layer_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    x -= x.mean(-1, keepdims=True)
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5) * (1 + gain[None])


def policy_gru(array: Maker, steps: int, batch: int, units: int) -> Problem:
    """A GRU with a matrix for each gate, whose step resets finished episodes."""

    def step(w: Any, h: jax.Array, x: Any) -> Any:
        observation, done = x
        h = jnp.where(done[:, None], jnp.zeros_like(h), h)
        reset, update = (
            sigmoid(observation @ w["input"][i] + h @ w["hidden"][i] + w["bias"][i, None])
            for i in range(2)
        )
        hidden = h @ w["hidden"][2] + w["bias"][3, None]
        candidate = jnp.tanh(observation @ w["input"][2] + w["bias"][2, None] + reset * hidden)
        h = (1 - update) * candidate + update * h
        return h, h

    weights = {side: [_matrix(array, units, units) for _ in "rzn"] for side in ("input", "hidden")}
    xs = array(steps, batch, units), array(steps, batch) > 2
    return weights | {"bias": array(4, units, scale=0.1)}, array(batch, units), xs, step


def leaky(array: Maker, steps: int, batch: int, units: int) -> Problem:
    """A rate network in continuous time, with a readout."""

    def step(w: Any, v: jax.Array, x: jax.Array) -> Any:
        v += 0.2 * sigmoid(w["rate"]) * (jnp.tanh(v) @ w["hidden"] + x @ w["input"] - v)
        return v, jnp.tanh(v) @ w["readout"]

    weights = {
        "hidden": _matrix(array, units, units, 0.8),
        "input": _matrix(array, 16, units),
        "rate": array(1, units),
        "readout": _matrix(array, units, 8),
    }
    return weights, array(batch, units), array(steps, batch, 16), step


@jax.custom_jvp
def _spike(v: jax.Array) -> jax.Array:
    return (v > 0).astype(v.dtype)


_spike.defjvps(lambda tangent, spikes, v: tangent / (1 + 10 * abs(v)) ** 2)


def spiking(array: Maker, steps: int, batch: int, units: int) -> Problem:
    """Leaky integrate-and-fire neurons, with a surrogate gradient."""

    def step(w: Any, carry: Any, x: jax.Array) -> Any:
        current, v, spikes = carry
        current = 0.8 * current + x @ w["input"] + spikes @ w["hidden"]
        v = sigmoid(w["decay"] + 2) * v * (1 - lax.stop_gradient(spikes)) + current
        spikes = _spike(v - 1)
        return (current, v, spikes), spikes

    weights = {side: _matrix(array, units, units, 0.3) for side in ("hidden", "input")}
    rest = array(batch, units, scale=0.0)
    return weights | {"decay": array(1, units)}, (rest,) * 3, array(steps, batch, units), step


def norm_lstm(array: Maker, steps: int, batch: int, units: int) -> Problem:
    """An LSTM with a layer norm on each product, and one on the cell state."""

    def step(w: Any, carry: Any, x: jax.Array) -> Any:
        (h, c), (input_gain, hidden_gain, bias) = carry, w["gates"]
        gates = _layer_norm(x @ w["input"], input_gain)
        gates += _layer_norm(h @ w["hidden"], hidden_gain - 0.5)
        i, f, g, o = jnp.split(gates + bias[None], 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(_layer_norm(c, w["cell"]))
        return (h, c), h

    weights = {side: _matrix(array, units, 4 * units) for side in ("hidden", "input")}
    weights |= {"gates": array(3, 4 * units, scale=0.1), "cell": array(units, scale=0.1)}
    return weights, (array(batch, units), array(batch, units)), array(steps, batch, units), step


def norm_gru(array: Maker, steps: int, batch: int, units: int) -> Problem:
    """A world model's GRU: one product of the state and the input together, and then a norm."""

    def step(w: Any, h: jax.Array, x: jax.Array) -> Any:
        gates = _layer_norm(jnp.concatenate([h, x], -1) @ w["matrix"], w["gain"])
        reset, candidate, update = jnp.split(gates, 3, -1)
        update = sigmoid(update - 1)
        h = update * jnp.tanh(sigmoid(reset) * candidate) + (1 - update) * h
        return h, h

    weights = {"matrix": _matrix(array, 2 * units, 3 * units), "gain": array(3 * units, scale=0.1)}
    return weights, array(batch, units), array(steps, batch, units), step


def slstm(array: Maker, steps: int, batch: int, units: int) -> Problem:
    """xLSTM's scalar cell, with four heads: exponential gates, and four states."""
    heads, width = 4, units // 4

    def step(w: Any, carry: Any, x: jax.Array) -> Any:
        h, c, normaliser, stabiliser = carry
        gates = x + jnp.einsum("bnd,ndk->bnk", h, w["hidden"]) + w["bias"]
        log_i, f, z, o = jnp.split(gates, 4, -1)
        log_f = jax.nn.log_sigmoid(f) + stabiliser
        stabiliser = jnp.maximum(log_f, log_i)
        i, f = jnp.exp(log_i - stabiliser), jnp.exp(log_f - stabiliser)
        c, normaliser = f * c + i * jnp.tanh(z), f * normaliser + i
        h = sigmoid(o) * c / normaliser
        return (h, c, normaliser, stabiliser), h

    weights = {
        "hidden": array(heads, width, 4 * width, scale=0.5 / width**0.5),
        "bias": array(1, heads, 4 * width, scale=0.1),
    }
    zeros = array(batch, heads, width, scale=0.0)
    carry = zeros, zeros, (zeros + 1).astype(zeros.dtype), zeros
    return weights, carry, array(steps, batch, heads, 4 * width), step


def two_products(array: Maker, steps: int, batch: int, units: int) -> Problem:
    """The original GRU, in which the second product needs the first."""

    def step(w: Any, h: jax.Array, x: jax.Array) -> Any:
        x = x @ w["input"]
        reset, update = jnp.split(sigmoid(x[:, : 2 * units] + h @ w["gates"]), 2, -1)
        h = update * h + (1 - update) * jnp.tanh(x[:, 2 * units :] + (reset * h) @ w["candidate"])
        return h, h

    gates = {"gates": 2, "candidate": 1, "input": 3}
    weights = {name: _matrix(array, units, count * units) for name, count in gates.items()}
    return weights, array(batch, units), array(steps, batch, units), step


def min_gru_terms(bias: jax.Array, x: Any) -> tuple[jax.Array, jax.Array]:
    """The new state is `a * h + b`."""
    update = sigmoid(x[0] + bias)
    return 1 - update, update * x[1]


def min_gru(array: Maker, steps: int, batch: int, units: int) -> Problem:
    """Linear in the state, with no product."""

    def step(bias: jax.Array, h: jax.Array, x: Any) -> Any:
        a, b = min_gru_terms(bias, x)
        return (a * h + b,) * 2

    xs = array(steps, batch, units), array(steps, batch, units)
    return array(1, units), array(batch, units), xs, step


def rotating_terms(w: jax.Array, x: Any) -> tuple[jax.Array, jax.Array]:
    """The new state is `a * h + b`."""
    wide = jnp.float64 if w.dtype == jnp.float64 else jnp.float32
    log_rate, angle, real, imaginary = (part.astype(wide) for part in (*w, *x))
    return jnp.exp(lax.complex(-0.01 * jnp.exp(log_rate), angle)), lax.complex(real, imaginary)


def rotating(array: Maker, steps: int, batch: int, units: int) -> Problem:
    """A linear recurrent unit, whose state is complex."""

    def step(w: jax.Array, h: jax.Array, x: Any) -> Any:
        a, b = rotating_terms(w, x)
        h = a * h + b
        return h, h.real.astype(x[0].dtype)

    xs = array(steps, batch, units), array(steps, batch, units)
    return array(2, 1, units), jnp.zeros((batch, units), jnp.complex64), xs, step


def independent(array: Maker, steps: int, batch: int, units: int) -> Problem:
    """IndRNN: not linear, and each unit feeds only itself."""

    def step(w: jax.Array, h: jax.Array, x: jax.Array) -> Any:
        return (jax.nn.relu(x + jnp.tanh(w) * h),) * 2

    return array(1, units), array(batch, units), array(steps, batch, units), step


CELLS = {
    cell.__name__: cell
    for cell in (
        *(policy_gru, leaky, spiking, norm_lstm, norm_gru),
        *(slstm, two_products, min_gru, rotating, independent),
    )
}
