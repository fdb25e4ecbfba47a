"""Times a first training step, with an empty kernel cache and with a warm one.

Each runs in a fresh process, and is timed after XLA has compiled it.
"""

import argparse
import functools
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import convolution, ctc, recurrent
from benchmarks.contenders import DTYPES, OURS

CASES: dict[str, Any] = {
    case.name: case for case in (*ctc.CASES, *convolution.CASES, *recurrent.MAIN)
}
DEFAULT = ("long", "lm", "huge", "conformer", "waveform", "chars", "demo")


def _demo_step() -> Callable[[], Any]:
    sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
    import optax
    import recognise
    from flax import nnx

    task = recognise.handwriting()
    model = recognise.Recogniser(task.features, 64, len(task.alphabet), nnx.Rngs(0))
    arguments = (
        model,
        nnx.Optimizer(model, optax.adamw(0.01), wrt=nnx.Param),
        task.sample(np.random.default_rng(0)),
    )
    return functools.partial(recognise.train_step.lower(*arguments).compile(), *arguments)


def _layer_step(case: Any) -> Callable[[], Any]:
    contenders = (c for dtype in DTYPES for c in case.contenders(dtype, "train"))
    ours = next(c for c in contenders if c.label.library == OURS)
    data = case.data()
    ours.compile(data)
    return ours.ready(data).call


def first_step_seconds(name: str) -> float:
    step = _demo_step() if name == "demo" else _layer_step(CASES[name])
    start = time.perf_counter()
    jax.block_until_ready(step())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_step", description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT, help="as in the tables, or demo")
    parser.add_argument("--here", action="store_true", help="time one case in this process")
    arguments = parser.parse_args()
    if arguments.here:
        return print(first_step_seconds(*arguments.cases))
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-m", "benchmarks.first_step", "--here", name]
            # NVRTC has a cache of its own, which would make ours seem to fill faster.
            environment = os.environ | {"JAX_SEQOPS_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
            empty, warm = (float(subprocess.check_output(command, env=environment)) for _ in "12")
        print(f"{name}: {empty:.2f} s with an empty cache, {warm:.2f} s with a warm one")


if __name__ == "__main__":
    main()
