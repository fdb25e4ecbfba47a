"""Checks and times the contenders of one case."""

import dataclasses
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.contenders import OURS, Case, Contender, Data, Jitted, Label, Ready
from benchmarks.tables import Row

# Of gradients, as documented. A peer only has to show that it computes the same thing.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 5e-3, "float32": 5e-3}
_PEER_TOLERANCE = 0.25
# Below this, the host's time to launch a call may hide the GPU's, which is then measured too.
_SHORT_MS = 0.5
# The reference's speed does not matter.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@jax.jit
def _error(found: jax.Array, expected: jax.Array) -> jax.Array:
    """The larger of the two errors that docs/conventions.md bounds, on the scale of the first."""
    error = found.astype(expected.dtype) - expected
    overall = jnp.sqrt(jnp.sum(error**2) / jnp.sum(expected**2))
    return jnp.maximum(overall, abs(error).max() / abs(expected).max() / 2)


def _checked(contender: Contender, data: Data, expected: Any) -> tuple[Row, Ready | None]:
    """A contender that fails gets a row that says why, and is not timed."""
    label = contender.label
    row = dataclasses.asdict(label)
    try:
        ready = contender.ready(data)
        if expected is not None:
            row["error"] = float(np.max(list(map(_error, ready.results(), expected))))
            if not row["error"] <= (
                _TOLERANCES[label.dtype] if label.library == OURS else _PEER_TOLERANCE
            ):
                raise ValueError(f"wrong result, with a relative error of {row['error']:.2g}")
    except (RuntimeError, ValueError) as error:
        if "NOT_SUPPORTED" not in str(error):  # as most of cuDNN's algorithms say of most shapes
            print(f"{label}: {error}", file=sys.stderr)
        return row | {"failure": str(error).splitlines()[0]}, None
    return row | {"peak_bytes": ready.peak_bytes}, ready


@dataclasses.dataclass
class Trial:
    """A case with its chosen contenders."""

    suite: str
    case: Case
    contenders: list[Contender]
    checked: bool

    def __post_init__(self) -> None:
        function = self.case.reference() if self.checked else None
        mode = max(contender.label.mode for contender in self.contenders)
        self.reference = function and Jitted(
            Label("reference", "", "float32", mode), function, None, _UNTUNED
        )

    def load(self) -> None:
        self.data: Data = self.case.data()

    def facts(self) -> dict[str, Any]:
        """The case's shape, and what its forward pass needs, where it knows them."""
        names = [name for name in ("least_bytes", "least_flops") if hasattr(self.case, name)]
        shape = self.case.describe() if hasattr(self.case, "describe") else ""
        return {"shape": shape} | {name: getattr(self.case, name)() for name in names}

    def to_compile(self) -> list[list[Contender]]:
        """In chains whose members share their products, so that XLA tunes each only once."""
        chains: dict[tuple[str, str], list[Contender]] = {}
        for contender in [*self.contenders, *filter(None, [self.reference])]:
            label = contender.label
            chains.setdefault((label.library, label.dtype), []).append(contender)
        return list(chains.values())

    def _profile(self, timed: list[tuple[Row, Ready]], show_kernels: bool) -> None:
        ours = [(row, ready) for row, ready in timed if row["library"] == OURS]
        short = any(row["wall_ms"] < _SHORT_MS for row, _ in ours)
        chosen = ours if short or show_kernels else []
        if short:
            # A peer far behind the others of its dtype would only fill the profile.
            peers = [(row, ready) for row, ready in timed if row["library"] != OURS]
            chosen = ours + [
                (row, ready)
                for row, ready in peers
                if all(
                    row["wall_ms"] < 5 * r["wall_ms"]
                    for r, _ in peers
                    if r["dtype"] == row["dtype"]
                )
            ]
        profiled = [(row, ready) for row, ready in chosen if not ready.span_ms]
        summaries = timing.profile([ready for _, ready in profiled]) if profiled else []
        for (row, _), (span, kernels) in zip(profiled, summaries, strict=True):
            if short:
                row["span_ms"] = span
            if show_kernels and row["library"] == OURS:
                row["kernels"] = kernels
        for row, ready in chosen:
            if ready.span_ms:
                row["span_ms"] = ready.span_ms()

    def run(self, show_kernels: bool) -> list[Row]:
        """One row per contender."""
        expected = self.reference.ready(self.data).results() if self.reference else None
        check = functools.partial(_checked, data=self.data, expected=expected)
        jitted = [c for c in self.contenders if isinstance(c, Jitted)]
        # Checks compile small programs of their own. PyTorch cannot capture a graph beside them.
        with ThreadPoolExecutor() as pool:
            checked = list(pool.map(check, jitted))
        checked += [check(c) for c in self.contenders if not isinstance(c, Jitted)]

        for mode in sorted({contender.label.mode for contender in self.contenders}):
            timed = [(row, ready) for row, ready in checked if ready and row["mode"] == mode]
            for row, ready in timed:
                row["wall_ms"] = timing.wall_ms(ready)
            self._profile(timed, show_kernels)
        for contender, (row, ready) in zip(jitted, checked, strict=False):
            if ready and (row["library"], row["mode"]) == (OURS, "train"):
                row["compile_seconds"] = contender.compile_seconds(self.data)
                break
        return [row for row, _ in checked]
