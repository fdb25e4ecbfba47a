"""Writes the manual's tables and chart from a results file."""

import argparse
import json
import pathlib
import re
import statistics
import textwrap
from typing import Any

from benchmarks import chart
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


def _costs(found: Match | None) -> list[str]:
    """Our memory and the best peer's, and our compile time."""
    if not found:
        return ["", ""]
    rows = [found.ours, *found.peers[:1]]
    return [
        " / ".join(f"{row['peak_bytes'] / 1e6:.0f}" for row in rows),
        f"{found.ours['compile_seconds']:.1f}",
    ]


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


def _table(cases: Results, dtypes: tuple[str, ...] = DTYPES) -> str:
    shares, lines = any("least_bytes" in case for case in cases.values()), []
    for name, case in cases.items():
        kinds = {(r["dtype"], r["variant"]): None for r in case["rows"] if r["library"] == OURS}
        for dtype, variant in (kind for kind in kinds if kind[0] in dtypes):
            forward, train = (match(case, dtype, mode, variant) for mode in MODES)
            line = [f"{name} {variant}".strip(), dtype]
            for found in (forward, train):
                line += [time_cell(found.ours) if found else "", _ratio(found)]
            last = train or forward
            best = last.peers[0] if last and last.peers else None
            line += [f"{peer_name(best)}: {time_cell(best)}" if best else "", *_costs(train)]
            lines.append(line + [_share(case, forward)] * shares)
    header = [
        "Case",
        "dtype",
        "Forward",
        "Ratio",
        "Train",
        "Ratio",
        "Best peer",
        "MB, ours / peer",
        "Compile, s",
    ]
    return markdown(header + ["Share"] * shares, lines)


def _mean(cases: Results, dtype: str, mode: str) -> float:
    matches = [match(case, dtype, mode) for case in cases.values()]
    return statistics.geometric_mean(found.ratio for found in matches if found and found.peers)


def _shapes(cases: Results) -> str:
    return markdown(
        ["Case", "Shape"], ([name, case["shape"]] for name, case in cases.items() if case["shape"])
    )


def sections(results: Results) -> dict[str, str]:
    rnn, first = _suite(results, "rnn"), next(iter(results.values()))
    machines = {(case["card"], case["commit"]) for case in results.values()}
    versions = ", ".join(f"{name} {version}" for name, version in first["versions"].items())
    means = [[dtype, *(f"{_mean(rnn, dtype, mode):.2f}" for mode in MODES)] for dtype in DTYPES]

    def train(name: str, dtype: str) -> str:
        found = match(results[name], dtype, "train")
        return f"{found.ratio:.1f}" if found else "?"

    tables = {
        suite: _table(_suite(results, suite)) for suite in {name.split("/")[0] for name in results}
    }
    for suite in ("rnn", "ctc", "conv"):
        tables[suite] += f"\n\n{_shapes(_suite(results, suite))}"
    card, mean = first["card"], _mean(rnn, "bfloat16", "train")
    long, speech, huge = (train(f"rnn/{name}", "bfloat16") for name in ("long", "speech", "huge"))
    headline = (
        f"On an {card}, recurrent layers train {mean:.1f} times as fast as the best of cuDNN and "
        f"`lax.scan` (bfloat16, geometric mean of {len(rnn)} cases): {long} times on a long LSTM, "
        f"{speech} on a speech BiLSTM, and {huge} on the largest. CTC on characters is "
        f"{train('ctc/chars', 'float32')} times as fast as the best of PyTorch, cuDNN and optax. "
        "[Performance](docs/performance.md) has every case and the method."
    )
    runs = " and ".join(f"an {card} at commit {commit}" for card, commit in sorted(machines))
    machine = (
        f"Measured on {runs}, with {versions}. The card copies "
        f"{first['bytes_per_second'] / 1e12:.1f} TB/s, and multiplies bfloat16 at "
        f"{first['flops_per_second'] / 1e12:.0f} TFLOP/s."
    )
    summary = markdown(["Geometric mean of the ratios", "Forward", "Train"], means)
    return tables | {
        "rnn": f"{summary}\n\n{tables['rnn']}",
        "machine": textwrap.fill(machine, 100),
        "headline": textwrap.fill(headline, 100),
    }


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
