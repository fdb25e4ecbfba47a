"""Runs every kernel under compute-sanitizer: `python tests/sanitize.py memcheck synccheck`.

The problems are small, and their traced lengths and labels include wild ones. For racecheck the
kernels must be built with JAX_SEQOPS_FOR_RACECHECK, as `make sanitize` does.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import conftest  # noqa: F401
import jax
import numpy as np
import test_conv
import test_rnn_kernels
from rnn_cases import run, weights
from support import FORMATS, normal

import jax_seqops as so
from jax_seqops._core.overrides import override

TOOLS = ("memcheck", "racecheck", "synccheck")
# XLA provokes API errors on purpose. With too few barriers, the tools end the CUDA context.
OPTIONS = """--kernel-name kns=seqops --report-api-errors no --num-cuda-barriers 512
    --error-exitcode 1 --print-limit 5"""
HOMES = ("block", "cluster", "grid", "streamed")


def wild(batch, size):
    """The first two rows are valid."""
    return np.resize(np.int32([size, size * 2 // 3, 0, -1, size + 1, 2**31 - 1, -(2**31)]), batch)


def layer(format, cell, batch, hidden, fixed, **init):
    dtype, precision, *_ = FORMATS[format]
    resets = np.arange(batch * 4).reshape(batch, 4) % 5 == 2

    def function(x, params, lengths):
        with override(**fixed):
            options = {"precision": precision, "implementation": "cuda"}
            return run(params, x, lengths=lengths, resets=resets, **options)[0]

    params = weights(cell, hidden, hidden, skip_input=True, **init)
    return function, normal(0, batch, 4, hidden, dtype=dtype), params, wild(batch, 4)


def recurrent(format):
    for cell in ("lstm", "gru", "rnn"):
        for home in HOMES:
            yield layer(format, cell, 11, 72, {"rnn_home": home}, bidirectional=True)
    yield layer(format, "lstm", 131, 136, {"rnn_home": "streamed"})


def variants(home):
    for direction in ("forward", "backward"):
        for cell, hidden, fixed in test_rnn_kernels.variants(home, direction == "backward", 0):
            yield layer("bfloat16", cell, 37, hidden, fixed | {"rnn_pass": direction})


def convolution(format, function, steps, inputs, outputs, taps, options):
    dtype, precision, *_ = FORMATS[format]
    x, *params = test_conv.arguments(
        steps, inputs, outputs, taps, options.get("groups", 1), dtype, 7
    )
    options = options | {"precision": precision, "implementation": "cuda"}

    def call(x, params, lengths):
        return jax.tree.leaves(function(x, *params, lengths=lengths, **options))[0]

    return call, x, params, wild(7, steps)


def convolutions(format):
    for shape in test_conv.SHAPES.values():
        yield convolution(format, so.conv1d, *shape)
    yield convolution(format, so.conv_transpose1d, 21, 16, 16, 5, {"stride": 3})
    resets = np.arange(7 * 30).reshape(7, 30) % 11 == 4
    for channels, groups, activation in [(16, 1, None), (8, 8, None), (8, 8, "silu"), (5, 5, None)]:
        options = {"groups": groups, "resets": resets, "activation": activation}
        yield convolution(format, so.causal_conv1d, 30, channels, channels, 3, options)


def ctc_and_dropout(format):
    def loss(x, _, integers):
        return so.ctc_loss(x, *integers, implementation="cuda")

    def alignment(x, _, integers):
        return so.ctc_align(x, *integers, implementation="cuda")[1]

    def dropout(x, _, key):
        return so.dropout(x, 0.3, key, implementation="cuda")

    # Long lattices are slow under racecheck, and read no logits.
    sizes = [(40, 33, 7), (50, 1032, 35), *[(1040, 9, 1030)] * (format == "float32")]
    for frames, classes, width in sizes:
        x = normal(0, 7, frames, classes, dtype=FORMATS[format][0])
        labels = np.resize(np.arange(1, classes, dtype=np.int32), (7, width))
        labels[2, :3] = -5, classes, 2**31 - 1
        lengths = wild(7, frames), wild(7, width)
        lengths[0][2], lengths[1][2] = frames, 3
        for function in (loss, alignment):
            yield function, x, (), (labels, *lengths)
    for columns in (33, 2048):
        yield dropout, normal(0, 3, columns, dtype=FORMATS[format][0]), (), jax.random.key(0)


PARTS = {
    f"{problems.__name__}-{choice}": (problems, choice)
    for problems, choices in [
        (variants, HOMES[:3]),
        (recurrent, FORMATS),
        (convolutions, FORMATS),
        (ctc_and_dropout, list(FORMATS)[1:]),
    ]
    for choice in choices
}


def all_passes(function, x, params, integers):
    y, pull_back = jax.vjp(lambda *floats: function(*floats, integers), x, params)
    return function(x, params, integers), y, pull_back(y)


def run_part(name):
    problems, choice = PARTS[name]
    for function, *arguments in problems(choice):
        outputs = jax.device_get(jax.jit(all_passes, static_argnums=0)(function, *arguments))
        assert all(np.isfinite(y[:2].astype(np.float32)).all() for y in outputs[:2])


def sanitize(tool, part):
    """Whether the part ran to its end, and the tool found nothing."""
    # Without a pool, each of XLA's allocations has bounds of its own.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    command = ["compute-sanitizer", "--tool", tool, *OPTIONS.split()]
    done = subprocess.run(
        [*command, sys.executable, __file__, "--inside", "--parts", part],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    report = done.stdout if done.returncode else done.stdout.splitlines()[-1].strip("= ")
    print(f"{tool} {part}: {report}", flush=True)
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", help=f"any of {TOOLS}")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--inside", action="store_true", help="run the parts in this process")
    arguments = parser.parse_args()
    if arguments.inside:
        return list(map(run_part, arguments.parts))
    if not arguments.tools or set(arguments.tools) - set(TOOLS):
        parser.error(f"expected some of {TOOLS}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(sanitize, t, part) for t in arguments.tools for part in arguments.parts]
    raise SystemExit(not all(job.result() for job in jobs))


if __name__ == "__main__":
    main()
