"""The chart of training speed against the best peer."""

import pathlib

from benchmarks.tables import Results, cards, match

_PANELS = (
    ("rnn", "bfloat16", "Recurrent, bfloat16\nagainst cuDNN and lax.scan"),
    ("ctc", "float32", "CTC, float32\nagainst PyTorch, cuDNN and optax"),
    ("conv", "bfloat16", "Convolution and dropout, bfloat16\nagainst PyTorch and XLA"),
)
_AHEAD, _LEVEL, _INK = "#2563a8", "#c9822b", "#333333"


def label(ratio: float) -> str:
    """Near a tie, the second decimal says who wins."""
    return f"{ratio:.1f}" if ratio >= 1.5 else f"{ratio:.2f}"


def draw(results: Results, path: pathlib.Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels, titles = [], []
    for suite, dtype, title in _PANELS:
        names = [name for name in results if name.startswith(f"{suite}/") and "-" not in name]
        matches = {name.split("/")[1]: match(results[name], dtype, "train") for name in names}
        panels.append(sorted(((m.ratio, name) for name, m in matches.items() if m), reverse=True))
        titles.append(f"{title}\non an {cards(results[name] for name in names)}")

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, bars, title in zip(figure.subplots(1, 3, sharex=True), panels, titles, strict=True):
        ratios, names = zip(*bars, strict=True)
        drawn = axes.barh(
            names, ratios, 0.7, color=[_AHEAD if r >= 1.1 else _LEVEL for r in ratios]
        )
        axes.bar_label(drawn, [label(r) for r in ratios], padding=4)
        axes.axvline(1, color=_INK, linewidth=0.8, linestyle="--")
        axes.set_ylim(max(map(len, panels)) - 0.4, -0.6)
        axes.margins(x=0.15)
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    figure.supxlabel(
        "Times as fast as the best peer in training. Dashed: a tie. Orange: under 1.1.", fontsize=10
    )
    with matplotlib.rc_context({"svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})
