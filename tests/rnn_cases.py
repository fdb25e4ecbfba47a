"""Random recurrent problems."""

import dataclasses

import jax
import numpy as np
from support import FORMATS, check_against_float64, normal

import jax_seqops as so
from jax_seqops._rnn.weights import layer_shapes, state_shapes

CELLS = ("lstm", "gru", "rnn", "relu")


def weights(cell, inputs, hidden, seed=0, **options):
    """Like `init_rnn`, in NumPy, which spares the suite many small compilations."""
    static = {"cell": cell, "reset_after": options.get("reset_after", True)}
    if cell == "relu":
        static |= {"cell": "rnn", "nonlinearity": "relu"}
    rng, layers = np.random.default_rng(seed), []
    for shapes in layer_shapes(static["cell"], inputs, hidden, **options):
        arrays = {
            n: (rng.uniform(-1, 1, s) / hidden**0.5).astype(np.float32) for n, s in shapes.items()
        }
        layers.append(so.RNNWeights(**{"w_ih": None} | arrays, **static))
    return tuple(layers)


def away_from_the_corner(params):
    """Holds each ReLU unit well on or well off. At the corner, rounding would pick the slope."""

    def move(layer):
        signs = np.where(np.arange(layer.hidden_size) % 3 == 1, -1, 1).astype(np.float32)
        return dataclasses.replace(
            layer, w_ih=layer.w_ih / 8, w_hh=layer.w_hh / 8, b_ih=layer.b_ih + signs
        )

    return tuple(map(move, params))


def random_state(params, batch, dtype=np.float32):
    shapes = state_shapes(params, (batch,))
    h, *c = (normal(7 + i, *shape, dtype=dtype, scale=0.5) for i, shape in enumerate(shapes))
    return (h, *c) if c else h


def random_masks(batch, steps, seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, steps + 1, batch)
    lengths[0] = steps
    return {"lengths": lengths, "resets": rng.random((batch, steps)) < 0.15}


def with_nan_padding(x, lengths):
    x = x.copy()
    x[np.arange(x.shape[1]) >= np.asarray(lengths)[:, None]] = np.nan
    return x


def run(params, x, state=None, **options):
    return getattr(so, params[0].cell)(params, x, state, **options)


def check_layer(
    implementation, format, cell, batch, steps, hidden, *, inputs=12, masks=True, call=None, **init
):
    """Outputs and all gradients against float64, with a state, and NaN in any padding."""
    dtype, precision, *_ = FORMATS[format]
    params = weights(cell, inputs, hidden, **init)
    if cell == "relu":
        params = away_from_the_corner(params)
    options = (
        {"precision": precision} | (random_masks(batch, steps) if masks else {}) | (call or {})
    )
    x = normal(1, batch, steps, inputs, dtype=dtype)
    if masks:
        x = with_nan_padding(x, options["lengths"])
    args = params, x, random_state(params, batch)

    def function(*args, implementation):
        return run(*args, implementation=implementation, **options)

    outputs, _ = check_against_float64(function, args, implementation, format)
    assert outputs[0].dtype == dtype
    return outputs, lambda: jax.jit(lambda *a: function(*a, implementation=implementation))(*args)
