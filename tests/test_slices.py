"""Operands that are slices of a larger array, and results that are written into one.

XLA may hand a custom call a pointer into the parent, if the slice has a multiple of 256 bytes.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import random_state, weights
from support import FORMATS, assert_equal, normal

import jax_seqops as so
from jax_seqops._core import extension

pytestmark = pytest.mark.gpu


def convolution(taps, inputs, outputs, **options):
    shapes = (2, 256, inputs), (taps, inputs // options.get("groups", 1), outputs), (outputs,)
    return (
        lambda *args: so.conv1d(*args, padding="SAME", implementation="cuda", **options),
        lambda: [normal(seed, *shape, scale=0.3) for seed, shape in enumerate(shapes)],
    )


def recurrent(cell, steps=8, implementation="cuda", **init):
    params = weights(cell, 64, 64, **init)
    return (
        lambda *args: getattr(so, cell)(*args, implementation=implementation),
        lambda: (params, normal(1, 32, steps, 64), random_state(params, 32)),
    )


OPS = {
    "dropout": (
        lambda x: so.dropout(x, 0.1, jax.random.key(0), implementation="cuda"),
        lambda: [normal(0, 32, 20)],
    ),
    "ctc": (
        lambda x: so.ctc_loss(x, [[1, 2], [3, 3]], implementation="cuda"),
        lambda: [normal(0, 2, 8, 256)],
    ),
    "dense": convolution(3, 64, 128),
    "depthwise": convolution(4, 128, 128, groups=128, activation="silu"),
    "long depthwise": convolution(15, 128, 128, groups=128),
    "few inputs": convolution(8, 1, 128),
    "lstm": recurrent("lstm"),
    "gru": recurrent("gru"),
    "rnn": recurrent("rnn"),
    "projection": recurrent("lstm", proj_size=32),
    "one step": recurrent("lstm", steps=1, implementation=None),
    "plain gru": recurrent("gru", implementation=None, reset_after=False),
    "rnn without an input product": recurrent("rnn", skip_input=True),
}


@pytest.mark.parametrize("format", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", OPS)
def test_a_slice_gives_the_same_bits_as_a_whole_array(name, format):
    function, make = OPS[name]
    leaves, tree = jax.tree.flatten(make())
    leaves = [leaf.astype(FORMATS[format][0]) for leaf in leaves]

    def step(leaves):
        outputs, pull_back = jax.vjp(function, *tree.unflatten(leaves))
        return [y.ravel() for y in jax.tree.leaves((outputs, pull_back(outputs)))]

    @jax.jit
    def on_slices(parents, targets):
        found = step([p[1:].reshape(x.shape) for p, x in zip(parents, leaves, strict=True)])
        return [
            jax.lax.dynamic_update_slice(t, y, (1,)) for t, y in zip(targets, found, strict=True)
        ]

    expected = jax.device_get(jax.jit(step)(leaves))
    parents = [np.concatenate([x.ravel()[:1], x.ravel()]) for x in leaves]
    found = on_slices(parents, [np.zeros(y.size + 2, y.dtype) for y in expected])
    assert_equal([y[1:-1] for y in jax.device_get(found)], expected)


def test_a_handler_refuses_a_pointer_that_it_cannot_use():
    """A program exported by an earlier release may make such a call."""
    absent = jnp.zeros((1, 1, 0), jnp.uint8)
    results = [jax.ShapeDtypeStruct((1, 1, 2, 8, 64), jnp.float32), absent]
    call = jax.ffi.ffi_call(extension.kernels().target_name("conv_dense"), results)
    sizes = {"taps": 1, "stride": 1, "dilation": 1, "padding": 0, "bands": 1}
    attributes = {n: np.int64(v) for n, v in (sizes | {"exact": 0, "transposed": 0}).items()}

    @jax.jit(static_argnums=2)
    def convolve(x, flat, offset):
        kernel = flat[offset : offset + 64 * 64].reshape(1, 1, 1, 64, 64)
        return call(x, absent, absent, absent, kernel, absent, activation="", **attributes)[0]

    x, flat = np.ones((1, 1, 2, 8, 64), np.float32), np.ones(64 * 65, np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="not aligned to 16 bytes"):
        convolve(x, flat, 1).block_until_ready()
    assert (np.asarray(convolve(x, flat, 64)) == 64).all()
