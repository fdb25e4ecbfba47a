"""Sets each recurrent case's training time beside what the card's limits allow."""

from typing import Any

from benchmarks.recurrent import MAIN, Recurrent
from benchmarks.tables import Results, markdown, match, milliseconds
from jax_seqops._rnn.weights import GATES

_ELEMENT_BYTES = 2


def _weights(case: Recurrent) -> int:
    directions, gates = 1 + case.bidirectional, len(GATES[case.cell])
    inputs = case.inputs + (case.layers - 1) * directions * case.hidden
    return directions * gates * case.hidden * (inputs + case.layers * case.hidden)


def products_ms(case: Recurrent, measured: dict[str, Any]) -> float:
    """Each weight meets each position in three products: forward, and for two gradients."""
    return 1e3 * 3 * 2 * _weights(case) * case.batch * case.steps / measured["flops_per_second"]


def _train_bytes(case: Recurrent) -> int:
    """The input, the output, the weights, and a gradient for each, all moved once."""
    features = case.inputs + (1 + case.bidirectional) * case.hidden
    return 2 * _ELEMENT_BYTES * (case.batch * case.steps * features + _weights(case))


def table(cases: Results) -> str:
    """For bfloat16, from the cases that were run with `--kernels`."""
    lines = []
    for case in MAIN:
        found = case.name in cases and match(cases[case.name], "bfloat16", "train")
        if not found or "kernels" not in found.ours:
            continue
        products = products_ms(case, cases[case.name])
        traffic = 1e3 * _train_bytes(case) / cases[case.name]["bytes_per_second"]
        train = milliseconds(found.ours)
        inside = sum(ms for name, ms in found.ours["kernels"].items() if "recurrence" in name)
        step = 1e3 * inside / (case.layers * case.steps)
        figures = products, traffic, train / max(products, traffic), inside, train - inside, step
        lines.append([case.name, *(f"{figure:.3g}" for figure in figures)])
    header = ["Case", "Products", "Traffic", "Train over floor", "In the recurrence", "Outside it"]
    return markdown([*header, "µs per step, both passes"], lines) if lines else "Not measured."
