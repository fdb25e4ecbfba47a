"""Writes the manual's tables and chart from a results file."""

import argparse
import json
import pathlib
import re
import statistics
import textwrap
from typing import Any

from benchmarks import chart
from benchmarks.__main__ import SUITES
from benchmarks.contenders import DTYPES, OURS
from benchmarks.tables import Match, Results, markdown, match, milliseconds, peer_name, time_cell

ROOT = pathlib.Path(__file__).parents[1]
MODES = ("forward", "train")


def _suite(results: Results, suite: str) -> Results:
    return {
        name.split("/")[1]: case for name, case in results.items() if name.startswith(f"{suite}/")
    }


def _ratio(found: Match | None) -> str:
    return f"{found.ratio:.2f}" if found and found.peers else ""


def _memory(found: Match | None) -> str:
    rows = [found.ours, *found.peers[:1]] if found else []
    return " / ".join(f"{row['peak_bytes'] / 1e6:.0f}" for row in rows)


def _compile_time(found: Match | None) -> str:
    return (
        f"{found.ours['compile_seconds']:.1f}" if found and "compile_seconds" in found.ours else ""
    )


def _share(case: dict[str, Any], forward: Match | None) -> str:
    if not forward or "least_bytes" not in case:
        return ""
    seconds = milliseconds(forward.ours) / 1e3
    shares = {
        kind: case[f"least_{kind}"] / case[f"{kind}_per_second"] / seconds
        for kind in ("bytes", "flops")
    }
    nearer = max(shares, key=shares.__getitem__)
    return f"{shares[nearer]:.0%} of {'bandwidth' if nearer == 'bytes' else 'matrix rate'}"


def _table(cases: Results) -> str:
    """Leaves out the columns that are empty."""
    lines = []
    for name, case in cases.items():
        kinds = {(r["dtype"], r["variant"]): None for r in case["rows"] if r["library"] == OURS}
        for dtype, variant in kinds:
            forward, train = (match(case, dtype, mode, variant) for mode in MODES)
            best = next(
                (found.peers[0] for found in (train, forward) if found and found.peers), None
            )
            lines.append(
                {
                    "Case": f"{name} {variant}".strip(),
                    "dtype": dtype,
                    "Forward": time_cell(forward.ours) if forward else "",
                    "Forward ratio": _ratio(forward),
                    "Train": time_cell(train.ours) if train else "",
                    "Train ratio": _ratio(train),
                    "Best peer": f"{peer_name(best)}: {time_cell(best)}" if best else "",
                    "MB, ours / peer": _memory(train),
                    "Compile, s": _compile_time(train),
                    "Share": _share(case, forward),
                }
            )
    header = [column for column in lines[0] if any(line[column] for line in lines)]
    return markdown(header, ([line[column] for column in header] for line in lines))


def _means(cases: Results) -> str:
    def mean(dtype: str, mode: str) -> str:
        matches = [match(case, dtype, mode) for case in cases.values()]
        ratios = [found.ratio for found in matches if found and found.peers]
        return f"{statistics.geometric_mean(ratios):.2f}" if len(ratios) == len(cases) else ""

    lines = ([dtype, *(mean(dtype, mode) for mode in MODES)] for dtype in DTYPES)
    return markdown(["Geometric mean of the ratios", "Forward", "Train"], lines)


def _section(results: Results, suite: str) -> str:
    """Names the cases that are missing, and gives a mean only if none is."""
    cases = _suite(results, suite)
    missing = [case.name for case in SUITES[suite] if case.name not in cases]
    shapes = [[name, case["shape"]] for name, case in cases.items() if case["shape"]]
    parts = [
        suite == "rnn" and not missing and _means(cases),
        cases and _table(cases),
        "-" not in suite and shapes and markdown(["Case", "Shape"], shapes),
        missing
        and textwrap.fill(f"Not measured: {', '.join(missing)}.", 100, break_on_hyphens=False),
    ]
    return "\n\n".join(part for part in parts if isinstance(part, str))


def sections(results: Results) -> dict[str, str]:
    def train(name: str, dtype: str) -> str:
        found = match(results[name], dtype, "train")
        return f"{found.ratio:.1f}" if found else "?"

    def distinct(key: str) -> list[Any]:
        return sorted({case[key] for case in results.values()})

    def span(key: str, spec: str) -> str:
        return " to ".join(
            dict.fromkeys(f"{pick(distinct(key)) / 1e12:{spec}}" for pick in (min, max))
        )

    card = " and ".join(distinct("card"))
    versions = ", ".join(map(" ".join, results["rnn/long"]["versions"].items()))
    headline = (
        f"On an {card}, a bfloat16 LSTM trains {train('rnn/long', 'bfloat16')} times as fast as "
        "the best of cuDNN and `lax.scan` on long sequences, and a speech BiLSTM "
        f"{train('rnn/speech', 'bfloat16')} times. CTC on characters is "
        f"{train('ctc/chars', 'float32')} times as fast as the best of PyTorch, cuDNN and optax. "
        "[Performance](docs/performance.md) has the method and the other cases."
    )
    machine = (
        f"Measured on an {card} at commit {' and '.join(distinct('commit'))}, with {versions}. "
        f"The card copied {span('bytes_per_second', '.1f')} TB/s, and multiplied bfloat16 at "
        f"{span('flops_per_second', '.0f')} TFLOP/s."
    )
    prose = {"machine": textwrap.fill(machine, 100), "headline": textwrap.fill(headline, 100)}
    return prose | {suite: _section(results, suite) for suite in SUITES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=pathlib.Path)
    results = json.loads(parser.parse_args().results.read_text())
    for path in (ROOT / "README.md", ROOT / "docs/performance.md"):
        text = path.read_text()
        for name, body in sections(results).items():
            marked = rf"(?s)(<!-- begin {name} -->\n).*?(<!-- end {name} -->)"
            text = re.sub(marked, rf"\g<1>{body}\n\g<2>", text)
        path.write_text(text)
    chart.draw(results, ROOT / "docs/speed.svg")


if __name__ == "__main__":
    main()
