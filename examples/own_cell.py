"""Trains a layer-norm GRU with zoneout, which the library does not ship, through `so.scan`.

It reads scikit-learn's 8 x 8 digits (Alpaydin and Kaynak, 1998) two pixels at a time.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jax_seqops as so

PIXELS, UNITS, BATCH, ZONEOUT, HELD_OUT = 2, 128, 64, 0.1, 397

type Weights = dict[str, jax.Array]


def init(key: jax.Array) -> Weights:
    shapes = {"input": (PIXELS, 3 * UNITS), "hidden": (UNITS, 3 * UNITS), "readout": (UNITS, 10)}
    keys = jax.random.split(key, len(shapes))
    matrices = {
        name: jax.nn.initializers.lecun_normal()(own, shape)
        for own, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    return matrices | {"gain": jnp.ones(3 * UNITS), "bias": jnp.zeros(3 * UNITS)}


def step(w: Weights, h: jax.Array, at: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
    x, zoned_out = at
    gates = jax.nn.standardize(x @ w["input"] + h @ w["hidden"]) * w["gain"] + w["bias"]
    reset, candidate, update = jnp.split(gates, 3, -1)
    change = jax.nn.sigmoid(update - 1) * (jnp.tanh(jax.nn.sigmoid(reset) * candidate) - h)
    return h + (1 - zoned_out) * change, None


def logits(scan: Callable[..., Any], w: Weights, x: jax.Array, key: jax.Array | None) -> jax.Array:
    """For `x [B, T, PIXELS]`. Without a key, zoneout takes its mean."""
    shape = x.shape[1], len(x), UNITS
    zoned_out = (
        jnp.full(shape[0], ZONEOUT) if key is None else jax.random.bernoulli(key, ZONEOUT, shape)
    )
    h, _ = scan(functools.partial(step, w), jnp.zeros(shape[1:]), (x.swapaxes(0, 1), zoned_out))
    return h @ w["readout"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="of training (default: %(default)s)")
    steps = parser.parse_args().steps
    images, digits = load_digits(return_X_y=True)
    x, labels = jnp.asarray(images / 8 - 0.6).reshape(len(images), -1, PIXELS), jnp.asarray(digits)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.01, max(steps, 1)))

    @functools.partial(jax.jit, static_argnums=0)
    def train(scan: Callable[..., Any], state: Any, index: int) -> Any:
        (w, moments), keys = state, jax.random.split(jax.random.key(index))
        rows = jax.random.randint(keys[0], (BATCH,), 0, len(x) - HELD_OUT)

        def loss(w: Weights) -> jax.Array:
            found = logits(scan, w, x[rows], keys[1])
            return optax.softmax_cross_entropy_with_integer_labels(found, labels[rows]).mean()

        changes, moments = optimiser.update(jax.grad(loss)(w), moments)
        return optax.apply_updates(w, changes), moments

    w = init(jax.random.key(0))
    state = w, optimiser.init(w)
    xs = x[:BATCH].swapaxes(0, 1), jnp.zeros((x.shape[1], BATCH, UNITS), bool)
    print(so.explain_scan(functools.partial(step, w), jnp.zeros((BATCH, UNITS)), xs))
    for index in range(steps):
        state = train(so.scan, state, index)
    guesses = logits(so.scan, state[0], x[-HELD_OUT:], None).argmax(-1)
    print(f"accuracy: {np.mean(guesses == labels[-HELD_OUT:]):.1%} of {HELD_OUT} held-out digits")

    for name, scan in (("so.scan", so.scan), ("lax.scan", jax.lax.scan)):
        jax.block_until_ready(train(scan, state, 0))
        start = time.perf_counter()
        jax.block_until_ready([train(scan, state, index) for index in range(20)])
        milliseconds = 1e3 * (time.perf_counter() - start) / 20
        print(f"{name}: {milliseconds:.2f} ms per training step on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    main()
