"""Asks the backward handler for one matrix's gradient, which it makes beside the pass."""

import dataclasses
from collections.abc import Sequence

from jax_seqops._core import extension
from jax_seqops._core.ffi import Attributes, Launcher
from jax_seqops._core.layout import Result
from jax_seqops._rnn import weight_gradients
from jax_seqops._scan.program import Pass
from jax_seqops._scan.reference import Config


@dataclasses.dataclass(frozen=True)
class Request:
    """What to add to the call. `cpp/scan/handlers.cc` explains it."""

    matrix: str = ""
    loads: Sequence[str] = ()
    results: Sequence[Result | None] = ()
    attributes: Attributes = dataclasses.field(default_factory=dict)


def request(
    config: Config, launch: Launcher, program: Pass, shape: tuple[int, ...], needs: Attributes
) -> Request:
    """For the largest matrix that is trained. `shape` is the state's: `[B, heads, ..., H]`."""
    cell, (rows, heads, *_, units) = config.passes.cell, shape
    gates = {i: p.lanes for i, p in enumerate(cell.products) if f"matrix{i}" in config.wrt}
    is_able = weight_gradients.may_ask(launch, cell.dtype, rows * config.steps, units)
    if not (is_able and gates and needs["products"]):
        return Request()
    index, kernels = max(gates, key=gates.__getitem__), extension.kernels()
    factors = [program.twins.get(n, n) for n in (f"operand{index}", f"d_product{index}")]
    more = [name for name in factors if name not in program.loads | program.stores]
    sequences = [*program.loads, *more, *program.stores]
    planned = kernels.scan_gradients(launch.instances, rows, heads, units, gates[index], **needs)
    wanted = None, Result((heads, units, gates[index] * units), cell.dtype, True)
    results = weight_gradients.results_for(launch, planned, rows, config.steps, wanted)
    if not results or len(sequences) > kernels.scan_most_arrays:
        return Request()
    operand, product = map(sequences.index, factors)
    attributes = {
        "gradient_gates": gates[index],
        "gradient_operand": operand,
        "gradient_product": product,
        "float32_gradients": False,
    }
    return Request(f"matrix{index}", more, results, attributes)
