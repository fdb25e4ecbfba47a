"""Sets each recurrent case's training time beside its floor."""

from benchmarks.recurrent import MAIN, Recurrent
from benchmarks.tables import Results, markdown, match, milliseconds
from jax_seqops._rnn.weights import GATES


def _train_flops(case: Recurrent) -> int:
    """Each weight meets each position in three products: forward, and for two gradients."""
    directions, gates = 1 + case.bidirectional, len(GATES[case.cell])
    inputs = case.inputs + (case.layers - 1) * directions * case.hidden
    weights = directions * gates * case.hidden * (inputs + case.layers * case.hidden)
    return 3 * 2 * weights * case.batch * case.steps


def table(cases: Results) -> str:
    """For bfloat16, from the cases that were run with `--kernels`."""
    measured = []
    for case in MAIN:
        found = case.name in cases and match(cases[case.name], "bfloat16", "train")
        if found and "kernels" in found.ours:
            kernels = sum(ms for name, ms in found.ours["kernels"].items() if "recurrence" in name)
            measured.append((case, milliseconds(found.ours), kernels, case.layers * case.steps))
    if not measured:
        return "Not measured."
    shortest = min(kernels / steps for *_, kernels, steps in measured)
    lines = []
    for case, total, kernels, steps in measured:
        products = 1e3 * _train_flops(case) / cases[case.name]["flops_per_second"]
        floor = steps * shortest + products
        figures = floor, total / floor, kernels, 1e3 * kernels / steps
        lines.append([case.name, *(f"{figure:.3g}" for figure in figures)])
    header = ["Case", "Floor", "Train over floor", "In our kernels", "µs per step, both passes"]
    return markdown(header, lines)
