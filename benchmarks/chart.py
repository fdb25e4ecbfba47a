"""The chart of training speed against the best peer."""

import pathlib
from typing import Any

from benchmarks.tables import Results, cards, match

_PANELS = (
    ("rnn", "bfloat16", "Recurrent, bfloat16, against cuDNN and lax.scan"),
    ("scan", "bfloat16", "Cells written in JAX, bfloat16, against JAX's scans"),
    ("ctc", "float32", "CTC, float32, against PyTorch, cuDNN and optax"),
    ("conv", "bfloat16", "Convolution, dropout, bfloat16, against PyTorch and XLA"),
)
_AHEAD, _LEVEL, _INK = "#2563a8", "#c9822b", "#333333"


def label(ratio: float) -> str:
    """Near a tie, the second decimal says who wins."""
    return f"{ratio:.1f}" if ratio >= 1.5 else f"{ratio:.2f}"


def save(figure: Any, path: pathlib.Path) -> None:
    """The same results give the same file."""
    import matplotlib

    with matplotlib.rc_context({"svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})


def _bars(results: Results, suite: str, dtype: str) -> list[tuple[float, str]]:
    """The ratio and shape of each case that is not a variant of another, best first."""
    bars = []
    for name, case in results.items():
        own_suite, own_name = name.split("/")
        if own_suite == suite and "-" not in own_name and (found := match(case, dtype, "train")):
            bars.append((found.ratio, f"{case['shape']} ({own_name})"))
    return sorted(bars, reverse=True)


def draw(results: Results, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    panels = [_bars(results, suite, dtype) for suite, dtype, _ in _PANELS]
    figure = Figure(figsize=(9, 13), layout="constrained")
    rows = figure.subplots(len(panels), sharex=True, height_ratios=list(map(len, panels)))
    for axes, bars, (suite, _, title) in zip(rows, panels, _PANELS, strict=True):
        ratios, names = zip(*bars, strict=True)
        drawn = axes.barh(
            names, ratios, 0.7, color=[_AHEAD if r >= 1.1 else _LEVEL for r in ratios]
        )
        axes.bar_label(drawn, [label(r) for r in ratios], padding=4, fontsize=9)
        axes.axvline(1, color=_INK, linewidth=0.8, linestyle="--")
        axes.set_ylim(len(bars) - 0.4, -0.6)
        axes.margins(x=0.1)
        cases = (case for name, case in results.items() if name.startswith(f"{suite}/"))
        axes.set_title(f"{title}, on an {cards(cases)}", loc="right", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0, labelsize=9)
    figure.supxlabel(
        "Times as fast as the best peer in training, by wall time. Dashed: a tie.\n"
        "Orange: under 1.1. B rows, T steps, I inputs, H units, V classes, L labels, "
        "C channels, K taps.",
        fontsize=10,
    )
    save(figure, path)
