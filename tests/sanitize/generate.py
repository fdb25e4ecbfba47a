"""Prints the code of some generated cells, in the form that generated.cc reads."""

import functools
import pathlib
import sys

import jax

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from scan_cases import CELLS, arrays
from support import FORMATS

from jax_seqops._scan import emit, fusion

# In the order of `Format`. Between them they have every kind of exchange and of sequence.
CHOSEN = {
    "bfloat16": ("norm_lstm", "rotating"),
    "float16": ("policy_gru", "independent"),
    "float32": ("two_products",),
    "highest": ("norm_gru", "min_gru"),
}

for index, (format, names) in enumerate(CHOSEN.items()):
    for name in names:
        weights, init, xs, step = CELLS[name](arrays(FORMATS[format][0]), 2, 3, 8)
        with jax.default_matmul_precision(FORMATS[format][1]):
            jaxpr = jax.make_jaxpr(functools.partial(step, jax.device_put(weights)))(
                init, jax.tree.map(lambda x: x[0], xs)
            )
        fused = fusion.fuse(jaxpr, len(jax.tree.leaves(init)), 2)
        for backward, program in enumerate(fused.passes.training(fused.operand_names)):
            code = emit.code_for(fused.cell, program, bool(backward))
            print(index, backward, max(fused.cell.gates, 1), code.products, code.totals, code.loads)
            print(code.registers, len(program.state), len(program.constants))
            print(len(program.loads), len(program.stores))
            for sequence, _ in (*program.loads.values(), *program.stores.values()):
                print(sequence.dtype.itemsize, sequence.lanes, int(sequence.per_unit))
            print(code.source, end="\0")
