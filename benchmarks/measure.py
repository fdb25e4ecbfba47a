"""Checks and times the contenders of one case."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import timing
from benchmarks.contenders import OURS, Case, Contender, Data, Jitted, Label, Ready

# Of gradients, as documented. A peer only has to show that it computes the same thing.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 5e-3, "float32": 5e-3}
_PEER_TOLERANCE = 0.25
# Below this, the host's time to launch a call hides the GPU's.
_LEAST_WALL_MS = 0.5


@jax.jit
def _error(found: Sequence[jax.Array], expected: Sequence[jax.Array]) -> jax.Array:
    pairs = zip(found, expected, strict=False)
    errors = [jnp.sum((a.astype(b.dtype) - b) ** 2) / jnp.sum(b**2) for a, b in pairs]
    return jnp.sqrt(jnp.stack(errors).max())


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
        self.reference = function and Jitted(Label("reference", "", "float32", mode), function)

    def load(self) -> None:
        self.data: Data = self.case.data()

    def facts(self) -> dict[str, Any]:
        """The case's shape, and what its forward pass needs, where it knows them."""
        names = [name for name in ("least_bytes", "least_flops") if hasattr(self.case, name)]
        shape = self.case.describe() if hasattr(self.case, "describe") else ""
        return {"shape": shape} | {name: getattr(self.case, name)() for name in names}

    def to_compile(self) -> list[Contender]:
        return [*self.contenders, *filter(None, [self.reference])]

    def _measure(self, label: Label, ready: Ready, expected: Any) -> dict[str, Any]:
        row: dict[str, Any] = dataclasses.asdict(label)
        if expected is not None:
            row["error"] = float(_error(ready.results(), expected))
            if not row["error"] <= (
                _TOLERANCES[label.dtype] if label.library == OURS else _PEER_TOLERANCE
            ):
                raise ValueError(f"wrong result, with a relative error of {row['error']:.2g}")
        row["wall_ms"] = timing.wall_ms(ready)
        return row | {"peak_bytes": ready.peak_bytes, "compile_seconds": ready.compile_seconds}

    def run(self, show_kernels: bool) -> list[dict[str, Any]]:
        """One row per contender. A peer that fails gets a row that says why."""
        expected = self.reference.ready(self.data).results() if self.reference else None
        rows = []
        for mode in sorted({contender.label.mode for contender in self.contenders}):
            timed = []
            for contender in (c for c in self.contenders if c.label.mode == mode):
                try:
                    ready = contender.ready(self.data)
                    rows.append(self._measure(contender.label, ready, expected))
                    timed.append((rows[-1], ready))
                except (RuntimeError, ValueError) as error:
                    failure = str(error).splitlines()[0]
                    print(f"{self.case.name}, {contender.label}: {failure}", file=sys.stderr)
                    rows.append(dataclasses.asdict(contender.label) | {"failure": failure})
            ours = [row["wall_ms"] for row, _ in timed if row["library"] == OURS]
            by_gpu = self.suite == "ctc" or min(ours, default=_LEAST_WALL_MS) < _LEAST_WALL_MS
            profiled = [
                (row, ready)
                for row, ready in timed
                if ready.profiled and (by_gpu or (show_kernels and row["library"] == OURS))
            ]
            summaries = timing.gpu_ms([ready for _, ready in profiled]) if profiled else []
            for (row, _), (busy, kernels) in zip(profiled, summaries, strict=True):
                if by_gpu:
                    row["gpu_ms"] = busy
                if show_kernels and row["library"] == OURS:
                    row["kernels"] = kernels
        return rows
