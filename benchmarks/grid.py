"""The heat map of training speed against cuDNN, over a grid of LSTM sizes."""

import pathlib

import numpy as np

from benchmarks import chart, floors
from benchmarks.recurrent import GRID, GRID_ROWS, GRID_UNITS
from benchmarks.tables import Results, match, milliseconds, provenance

PICTURE = "grid.svg"


def _figures(cases: Results) -> tuple[np.ndarray, np.ndarray]:
    """`[H, B]` each: cuDNN's time over ours, and ours over the GEMMs'. NaN where not measured."""
    ratios, over_products = np.full((2, len(GRID_UNITS), len(GRID_ROWS)), np.nan)
    for case in GRID:
        found = case.name in cases and match(cases[case.name], "bfloat16", "train")
        if found and found.peers:
            cell = GRID_UNITS.index(case.hidden), GRID_ROWS.index(case.batch)
            products = floors.products_ms(case, cases[case.name])
            ratios[cell], over_products[cell] = found.ratio, milliseconds(found.ours) / products
    return ratios, over_products


def section(cases: Results) -> str:
    if not cases:
        return "Not measured."
    return f"{provenance(cases.values())}\n\n![cuDNN's time over ours, by H and B]({PICTURE})"


def draw(cases: Results, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    ratios, over_products = _figures(cases)
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    # A tie is white. The colours stay pale enough for black text.
    axes.imshow(np.log2(ratios).clip(-1.2, 1.2), "RdBu", vmin=-2, vmax=2, aspect="auto")
    for (row, column), ratio in np.ndenumerate(ratios):
        text = f"{chart.label(ratio)} ({chart.label(over_products[row, column])})"
        axes.text(column, row, "no result" if np.isnan(ratio) else text, ha="center", va="center")
    axes.set_xticks(range(len(GRID_ROWS)), [f"B={rows}" for rows in GRID_ROWS])
    axes.set_yticks(range(len(GRID_UNITS)), [f"H={units}" for units in GRID_UNITS])
    figure.supxlabel(
        "Times as fast as cuDNN in training. Blue: we win. Red: we lose.\n"
        "In brackets, our time over that of the GEMMs at the card's matrix rate.",
        fontsize=10,
    )
    chart.save(figure, path)
