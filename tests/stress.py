"""Compares random problems with float64: `python tests/stress.py --cases 1000 --log FILE`.

A case is fixed by its seed. Sizes crowd around the kernels' boundaries, and padding, results and
workspaces start as NaN. Some cases are too large to run, and only their scratch memory is checked.
Seeds that the log shows as passed are not run again.
"""

import argparse
import multiprocessing
import os
import pathlib
from concurrent.futures import ProcessPoolExecutor, as_completed

import conftest
import jax
import memory_cases
import numpy as np
import oracle
from decode_cases import check_random_search
from rnn_cases import CELLS, check_layer, with_nan_padding
from scan_cases import check_random_step
from support import (
    FORMATS,
    assert_close,
    assert_equal,
    check_against_float64,
    normal,
    with_gradients,
)

import jax_seqops as so
from jax_seqops._core import extension
from jax_seqops._core.overrides import override


class Draw:
    """Random choices, which it remembers for the log."""

    def __init__(self, seed):
        self.rng, self.seed, self.made = np.random.default_rng(seed), seed, {}

    def one(self, name, *choices):
        self.made[name] = choices[self.rng.integers(len(choices))]
        return self.made[name]

    def around(self, name, *edges):
        return self.one(name, *(max(edge + by, 1) for edge in edges for by in (-1, 0, 0, 1)))

    def lengths(self, batch, steps):
        lengths = self.rng.integers(0, steps + 1, batch)
        lengths[self.rng.integers(batch)] = steps
        return lengths


def recurrent(draw, implementation, large):
    cell, both = draw.one("cell", *CELLS), draw.one("bidirectional", False, True)
    hidden = draw.around("hidden", 3, 8, 16, 32, 64, *[96, 128, 192, 256, 384, 512, 768] * large)
    batch = draw.around("batch", 2, 4, 8, 16, *[64, 128, 132] * (large and hidden < 300))
    init = {"bidirectional": both, "skip_input": draw.one("skip", cell != "relu", False, False)}
    if cell == "lstm":
        init["proj_size"] = draw.one("projection", 0, 0, 0, hidden // 2 + 4)
    call = {"reverse": not both and draw.one("reverse", False, True)}
    scopes = ["compact", "block"] * (hidden <= 64) + ["streamed"] * (hidden > 4)
    scope = draw.one("scope", "", "", *scopes, *["grid", "cluster"] * (16 < hidden < 300))
    if scope == "cluster" and draw.made.get("card") not in (None, "", "b200"):
        scope = ""  # that card has no clusters, or too small ones
    inputs = hidden if init["skip_input"] else draw.around("inputs", 8, 32)
    format, steps = draw.one("format", *FORMATS), draw.around("steps", 2, 4, 8, 12)
    masks = draw.one("masks", False, True)
    on_hopper = not draw.made.get("card") and extension.local_capabilities() == {"9.0"}
    if on_hopper and hidden > 4 and format != "highest" and draw.one("wide", False, False, True):
        scope = "wide"
    may_stack = cell != "relu" and not both and scope in ("", "streamed", "wide")
    if may_stack and draw.one("stack", False, True):
        init["num_layers"], call["resets"] = 2, None  # small layers then run as a pair
    count = draw.one("units per thread", 1, 2) if scope == "compact" and hidden > 2 else 0
    fixed = {"rnn_scope": scope, "rnn_units_per_thread": count}
    most_fused = {"highest": 0, "float32": 128}.get(format, 256) * on_hopper
    may_fuse = cell in ("lstm", "gru") and 4 < hidden <= most_fused and "num_layers" not in init
    if may_fuse and draw.one("fused", False, True, True):
        fixed = {"rnn_scope": "fused", "rnn_tiles": draw.one("eights", 1, 2)}
        if init["skip_input"] or init.get("proj_size"):
            fixed["rnn_pass"] = "backward"
    if on_hopper and draw.one("gradient kernel", False, True, True):
        fixed["rnn_least_positions"] = 0
    if on_hopper and draw.one("input's GEMM", False, True, True):
        fixed["rnn_overlaps_inputs"] = True
    with override(**fixed):
        check_layer(
            implementation,
            format,
            cell,
            batch,
            steps,
            hidden,
            inputs=inputs,
            masks=masks,
            call=call,
            seed=draw.seed,
            **init,
        )


def convolution(draw, implementation, large):
    kind, format = (
        draw.one("kind", "dense", "grouped", "depthwise", "depthwise", "few"),
        draw.one("format", *FORMATS),
    )
    function = draw.one("function", "conv1d", "conv1d", "causal_conv1d", "conv_transpose1d")
    if kind == "depthwise":
        groups, inputs, outputs, taps = (
            draw.around("groups", 8, 64, 72, 256),
            1,
            1,
            draw.around("taps", 3, 8, 16, 33),
        )
    else:
        groups = draw.one("groups", 2, 3) if kind == "grouped" else 1
        inputs = draw.one("inputs", 1, 2, 3) if kind == "few" else draw.around("inputs", 8, 16, 64)
        outputs, taps = draw.around("outputs", 8, 64, 128), draw.around("taps", 2, 4, 16)
    dilation, batch = draw.one("dilation", 1, 1, 2, 3), draw.around("batch", 2, 3)
    steps = (taps - 1) * dilation + draw.around("steps", 8, 64, *[128, 192, 256, 600] * large)
    lengths = draw.lengths(batch, steps)
    options = {
        "groups": groups,
        "dilation": dilation,
        "lengths": lengths,
        "precision": FORMATS[format][1],
    }
    channels = [inputs * groups, outputs * groups]
    if function == "causal_conv1d":
        options["resets"] = (
            draw.rng.random((batch, steps)) < 0.05 if draw.one("resets", False, True) else None
        )
    else:
        options |= {
            "stride": draw.one("stride", 1, 1, 2, 3),
            "padding": draw.one("padding", 0, (3, 0), (1, 2)),
        }
    if function == "conv_transpose1d":
        channels.reverse()
    else:
        options["activation"] = draw.one("activation", None, "silu", "gelu")
    x = with_nan_padding(
        normal(draw.seed, batch, steps, channels[0], dtype=FORMATS[format][0]), lengths
    )
    args = (
        x,
        normal(1, taps, inputs, outputs * groups, scale=(taps * inputs) ** -0.5),
        normal(2, channels[1]),
    )
    if function != "causal_conv1d" and draw.one("channels first", False, True):
        args, options = (x.mT, args[1].T, args[2]), options | {"channels_first": True}
    check_against_float64(
        lambda *a, **how: getattr(so, function)(*a, **options, **how), args, implementation, format
    )


def ctc(draw, implementation, large):
    width = draw.around("labels", 2, 31, 63, *[255, 1023] * large)
    steps, classes = (
        width + draw.around("spare frames", 8, 32, 2 * width),
        draw.around("classes", 4, 32, 128, 1024),
    )
    batch, blank, format = (
        draw.around("batch", 2, 4),
        draw.one("blank", 0, classes - 1),
        draw.one("format", *FORMATS),
    )
    options = {"blank": blank, "apply_softmax": draw.one("softmax", True, True, False)}
    frames, counts = draw.lengths(batch, steps), draw.lengths(batch, width)
    labels = (draw.rng.integers(1, classes, (batch, width)) + blank) % classes
    logits = with_nan_padding(
        normal(draw.seed, batch, steps, classes, dtype=FORMATS[format][0]), frames
    )

    def loss(x):
        return so.ctc_loss(x, labels, frames, counts, implementation=implementation, **options)

    found, (gradient,) = with_gradients(loss, (logits,), np.ones(batch))
    expected = oracle.ctc_batch(logits, labels, frames, counts, **options)
    np.testing.assert_allclose(found, expected[0], rtol=1e-5, atol=1e-4)
    assert_close(gradient, expected[1], FORMATS[format][3] if logits.itemsize == 2 else 1e-3)


def dropout(draw, implementation, large):
    shape = draw.around("rows", 2, 32), draw.around("columns", 8, 16, 2048)
    x = normal(draw.seed, *shape, dtype=FORMATS[draw.one("format", *FORMATS)][0])
    rate = draw.one("rate", 0.1, 0.5, 0.9)

    def both(x):
        return [
            so.dropout(x, rate, jax.random.key(draw.seed), implementation=i)
            for i in (implementation, "xla")
        ]

    assert_equal(*jax.jit(both)(x))


def memory(draw, implementation, large):
    dtype = FORMATS[draw.one("format", "float32", "bfloat16")][0]
    kind = draw.one("kind", "rows", "layers", "filter", "filters", "label sets", "masks")
    if kind in ("rows", "layers"):
        cell, steps = draw.one("cell", "lstm", "gru", "rnn"), draw.one("steps", 2, 4, 30)
        hidden = draw.one("hidden", 1, 2, 3, 5, 8, 9, 16, 40, 128)
        many = 2**23 // (hidden * (steps if kind == "rows" else steps + hidden))
        batch, members = (many, 0) if kind == "rows" else (1, many // 8)
        problem = memory_cases.recurrent(cell, batch, steps, hidden, hidden, members, dtype)
    elif kind in ("filter", "filters"):
        groups, taps = draw.one("groups", 1, 1, 4), draw.one("taps", 3, 31, 511, 1025)
        inputs, outputs = (groups * draw.one(side, 1, 2, 3, 30) for side in ("inputs", "outputs"))
        members, batch = 16 * (kind == "filters"), draw.one("batch", 1, 16)
        steps = max(2**24 // (batch * max(inputs, outputs) * max(members // 4, 1)), 2048)
        sizes = batch, steps, inputs, outputs, taps, groups, members
        problem = memory_cases.convolution(*sizes, dtype)
    elif kind == "label sets":
        sizes = draw.one("sets", 16, 256), 500, draw.one("classes", 30, 5000)
        problem = memory_cases.label_sets(*sizes, draw.one("labels", 5, 100), dtype)
    else:
        problem = memory_cases.dropout_samples(draw.one("samples", 4, 64), 2**22, dtype)
    memory_cases.check_scratch(problem, draw.one("train", False, True), implementation)


OPS = [recurrent, convolution, ctc, recurrent, convolution] * 3 + [dropout, memory]
OPS += [check_random_search] * 2
# Seeds from this one on make random steps for `so.scan`.
FIRST_STEP = 1_000_000


def run_case(seed, implementation="cuda", large=True):
    """Returns a line for the log."""
    draw, op = Draw(seed), OPS[seed % len(OPS)] if seed < FIRST_STEP else check_random_step
    # Hopper can run the other cards' code.
    others = ["a100", "l4", "b200", "rtx5090"] * (extension.local_capabilities() == {"9.0"})
    draw.made["card"] = card = [*[""] * 9, *others][seed % (9 + len(others))]
    try:
        with override(poison=True, as_card=card):
            op(draw, implementation, large)
    except (AssertionError, RuntimeError, ValueError) as error:
        return f"{seed} FAILED {op.__name__} {draw.made}: {' '.join(str(error).split())[:200]}"
    return f"{seed} passed {op.__name__} {draw.made}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000, help="of the built-in ops")
    parser.add_argument("--steps", type=int, default=1000, help="random steps for so.scan")
    parser.add_argument("--log", type=pathlib.Path, default=pathlib.Path("build/stress.log"))
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 16))
    arguments = parser.parse_args()
    if not conftest.has_gpu():
        raise SystemExit("the stress test needs a CUDA GPU, and JAX sees none")
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    with arguments.log.open("a+", buffering=1) as log:
        log.seek(0)
        passed = {int(line.split()[0]) for line in log if line.split()[1:2] == ["passed"]}
        wanted = [*range(arguments.cases), *range(FIRST_STEP, FIRST_STEP + arguments.steps)]
        seeds, failures = [seed for seed in wanted if seed not in passed], 0
        with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
            # In any order, or a case that hangs would keep all later ones from the log.
            for job in as_completed([pool.submit(run_case, seed) for seed in seeds]):
                print(line := job.result(), file=log)
                if " FAILED " in line:
                    failures += 1
                    print(line, flush=True)
    print(f"{len(wanted) - failures} of {len(wanted)} cases passed")
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
