"""Finds and compiles the kernels that a call would launch on a given card. It needs no GPU.

The real handlers run on the CPU, where they check their buffers and plan, but launch nothing.
"""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import processes
from rnn_cases import weights
from scan_cases import CELLS, arrays

import jax_seqops as so
from jax_seqops._core import extension
from jax_seqops._core.overrides import override

CARDS = {"a100": "sm_80", "l4": "sm_89", "h100": "sm_90a", "b200": "sm_100a", "rtx5090": "sm_120"}


@functools.cache
def register_on_cpu():
    for name, stages in extension.kernels().handlers().items():
        jax.ffi.register_ffi_target(name, stages["execute"], platform="cpu")


def kernels_of(function, *shapes, card="h100", train=True, **overrides):
    """For `function` of zeros with these shapes, and if `train` for its gradient."""
    register_on_cpu()

    def step(*args):
        if not train:
            return function(*args)
        y, pull_back = jax.vjp(function, *args)
        return y, pull_back(y)

    switches = {"handlers_on_any_platform": True, "list_kernels": True, "as_card": card}
    with jax.default_device(jax.devices("cpu")[0]), override(**switches, **overrides):
        jax.block_until_ready(
            jax.jit(step)(*jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
        )
    return set(extension.kernels().take_listed_kernels())


COMPILE = """
import hashlib, json, sys
from jax_seqops import _kernels
found = [_kernels.compile(*kernel, sys.argv[1]) for kernel in json.load(sys.stdin)]
print(json.dumps([[hashlib.sha256(cubin).hexdigest(), log] for cubin, log in found]))
"""


def compile_in_a_process(kernels, card, **environment):
    """The hash of each kernel's cubin, and its log."""
    return json.loads(processes.run("-c", COMPILE, card, input=json.dumps(kernels), **environment))


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def recurrent(cell, batch, hidden, dtype=jnp.bfloat16, steps=2, layers=1, inputs=8, **options):
    def layer(params, x):
        return getattr(so, params[0].cell)(params, x, implementation="cuda", **options)[0]

    return (
        layer,
        weights(cell, inputs, hidden, num_layers=layers),
        array(batch, steps, inputs, dtype=dtype),
    )


def generated(name, batch, units, dtype=jnp.bfloat16, steps=2):
    parameters, init, xs, step = CELLS[name](arrays(dtype), steps, batch, units)

    def scan(parameters):
        return so.scan(functools.partial(step, parameters), init, xs, implementation="cuda")[1]

    return scan, parameters


def convolution(
    taps, inputs, outputs, groups=1, dtype=jnp.bfloat16, steps=200, resets=False, **options
):
    def layer(x, kernel):
        how = {"groups": groups, "implementation": "cuda"} | options
        if resets:
            return so.causal_conv1d(x, kernel, resets=np.zeros(x.shape[:2], bool), **how)[0]
        return so.conv1d(x, kernel, padding="SAME", **how)

    order = -1 if options.get("channels_first") else 1
    return (
        layer,
        array(2, *(steps, inputs)[::order], dtype=dtype),
        array(*(taps, inputs // groups, outputs)[::order], dtype=dtype),
    )


def ctc(classes, dtype=jnp.bfloat16, steps=9, labels=3):
    def scores(x):
        given = np.ones((2, labels), np.int32)
        return (
            so.ctc_loss(x, given, implementation="cuda")
            + so.ctc_align(x, given, implementation="cuda")[1]
        )

    return scores, array(2, steps, classes, dtype=dtype)


def beam_search(steps=2):
    model = so.LanguageModel.from_words(["ab"], "- ab")
    options = {"language_model": model, "implementation": "cuda"}
    return lambda x: so.ctc_beam_search(x, **options).scores, array(2, steps, 4)


def dropout(dtype=jnp.bfloat16, steps=9):
    return lambda x: so.dropout(x, 0.5, jax.random.key(0), implementation="cuda"), array(
        2, steps, dtype=dtype
    )
