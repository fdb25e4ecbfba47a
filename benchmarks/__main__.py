"""Times jax_seqops against its peers on a GPU, and writes the results as JSON and as tables."""

import argparse
import importlib.metadata
import json
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# PyTorch needs its share of the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# XLA still tunes every product, but leaves the checking of results to us.
os.environ["XLA_FLAGS"] = (
    f"--xla_gpu_autotune_level=2 --xla_gpu_redzone_padding_bytes=0 {os.getenv('XLA_FLAGS', '')}"
)

import jax

from benchmarks import convolution, ctc, decoding, model, recurrent, scan, tables, timing
from benchmarks.contenders import DTYPES, MODES, OURS, Contender, Data, release_torch_memory
from benchmarks.measure import Trial

SUITES: dict[str, Sequence[Any]] = {
    "rnn": recurrent.MAIN,
    "rnn-options": recurrent.OPTIONS,
    "rnn-sizes": recurrent.SIZES,
    "rnn-grid": recurrent.GRID,
    "scan": scan.CASES,
    "layers": scan.LAYERS,
    "ctc": ctc.CASES,
    "decoding": decoding.CASES,
    "conv": convolution.CASES,
    "model": model.CASES,
}
PEERS = ("cudnn", "torch", "scan", "hoisted", "built-in", "xla", "optax", "flax", "flashlight")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--cases", nargs="+", help="names, as in the tables (default: all)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("build/results.json"))
    parser.add_argument("--resume", action="store_true", help="keep the cases that --output holds")
    parser.add_argument("--no-check", action="store_true", help="do not compare with the reference")
    parser.add_argument("--kernels", action="store_true", help="record the time of our kernels")
    parser.add_argument("--commit", help="the commit to record (default: git's HEAD)")
    return parser.parse_args()


def environment(commit: str | None) -> dict[str, Any]:
    found = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    names = [
        n
        for n in found
        if n in ("jax", "torch", "optax", "flax") or n.startswith("nvidia-cudnn-cu")
    ]
    if commit is None:
        git = subprocess.run(
            "git rev-parse --short HEAD", shell=True, capture_output=True, text=True
        )
        commit = git.stdout.strip()
    versions = {name: found[name] for name in sorted(names)}
    return {"card": jax.devices()[0].device_kind, "versions": versions, "commit": commit}


def select(arguments: argparse.Namespace, done: dict[str, Any]) -> list[Trial]:
    known = {case.name for suite in arguments.ops for case in SUITES[suite]}
    if unknown := set(arguments.cases or ()) - known:
        raise SystemExit(f"unknown cases {sorted(unknown)}; expected some of {sorted(known)}")
    trials = []
    for suite in arguments.ops:
        for case in SUITES[suite]:
            contenders = [
                contender
                for dtype in arguments.dtypes
                for mode in arguments.modes
                for contender in case.contenders(dtype, mode)
                if contender.label.library in (OURS, *arguments.peers)
            ]
            wanted = case.name in (arguments.cases or known) and f"{suite}/{case.name}" not in done
            if wanted and contenders:
                trials.append(Trial(suite, case, contenders, not arguments.no_check))
    return trials


def compiled(trials: list[Trial]) -> Iterator[Trial]:
    """Compiles enough of `trials` at a time to fill all cores, and none while one is timed."""

    def compile_in_turn(chain: list[Contender], data: Data) -> None:
        for contender in chain:
            contender.compile(data)

    cores = os.cpu_count() or 1
    while trials:
        batch = [trials.pop(0)]
        while trials and sum(len(trial.to_compile()) for trial in batch) < 8 * cores:
            batch.append(trials.pop(0))
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(Trial.load, batch))
            jobs = [pool.submit(compile_in_turn, c, t.data) for t in batch for c in t.to_compile()]
            for job in jobs:
                job.result()
        while batch:
            yield batch.pop(0)


def main() -> None:
    arguments = parse_arguments()
    if jax.default_backend() != "gpu":
        raise SystemExit("the benchmarks need a CUDA GPU, and JAX sees none")
    output = arguments.output
    results = json.loads(output.read_text()) if arguments.resume and output.exists() else {}
    trials, measured_on = select(arguments, results), environment(arguments.commit)

    output.parent.mkdir(parents=True, exist_ok=True)
    start, measured_on = time.perf_counter(), measured_on | timing.ceilings()
    for trial in compiled(trials):
        name = f"{trial.suite}/{trial.case.name}"
        results[name] = measured_on | trial.facts() | {"rows": trial.run(arguments.kernels)}
        output.write_text(json.dumps(results, indent=1))
        release_torch_memory()
        print(f"{time.perf_counter() - start:.0f} s: {name}", file=sys.stderr)
    print(tables.overview(results))
    if any(r["library"] == OURS and "failure" in r for c in results.values() for r in c["rows"]):
        raise SystemExit("some of our results failed")


if __name__ == "__main__":
    main()
