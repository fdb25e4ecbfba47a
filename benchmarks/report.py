"""Writes the manual's tables and chart from a results file."""

import argparse
import json
import pathlib
import re
import statistics
import textwrap
from typing import Any

from benchmarks import chart, floors, grid
from benchmarks.__main__ import SUITES
from benchmarks.contenders import DTYPES, MODES, OURS
from benchmarks.tables import (
    ASIDE,
    Match,
    Results,
    card,
    cards,
    markdown,
    match,
    milliseconds,
    peer_name,
    provenance,
    time_cell,
)

ROOT = pathlib.Path(__file__).parents[1]


def _suite(results: Results, suite: str) -> Results:
    names = {case.name: f"{suite}/{case.name}" for case in SUITES[suite]}
    return {name: results[key] for name, key in names.items() if key in results}


def _ratio(found: Match | None) -> str:
    return found.ratio_cell() if found and found.peers else ""


def _memory(found: Match | None) -> str:
    rows = [found.ours, *found.peers[:1]] if found else []
    return " / ".join(f"{row['peak_bytes'] / 1e6:.0f}" for row in rows)


def _compile_time(found: Match | None) -> str:
    seconds = found and found.ours.get("compile_seconds")
    return f"{seconds:.1f}" if seconds else ""


def _hoisted(case: dict[str, Any], train: Match | None) -> str:
    rows = [row for row in case["rows"] if row["library"] == ASIDE and "failure" not in row]
    return f"{time_cell(rows[0])}: {Match(train.ours, rows).ratio:.2f}" if train and rows else ""


def _other_decoder(found: Match | None) -> str:
    if not found or all(peer["library"] != "flashlight" for peer in found.peers):
        return ""
    return ", ".join(f"{peer_name(peer)}: {time_cell(peer)}" for peer in found.peers[1:])


def _share(case: dict[str, Any], forward: Match | None) -> str:
    if not forward or "least_bytes" not in case or "kernels" not in forward.ours:
        return ""
    seconds = sum(forward.ours["kernels"].values()) / 1e3
    shares = {
        kind: case[f"least_{kind}"] / case[f"{kind}_per_second"] / seconds
        for kind in ("bytes", "flops")
    }
    nearer = max(shares, key=shares.__getitem__)
    return f"{shares[nearer]:.0%} of {'bandwidth' if nearer == 'bytes' else 'matrix rate'}"


def _table(cases: Results) -> str:
    """Leaves out the columns that are empty."""
    lines, mixed = [], len(set(map(card, cases.values()))) > 1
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
                    "Card": card(case) * mixed,
                    "dtype": dtype,
                    "Forward": time_cell(forward.ours) if forward else "",
                    "Forward ratio": _ratio(forward),
                    "Train": time_cell(train.ours) if train else "",
                    "Train ratio": _ratio(train),
                    "Best peer": f"{peer_name(best)}: {time_cell(best)}" if best else "",
                    "Hoisted": _hoisted(case, train),
                    "Other peer": _other_decoder(forward),
                    "MB, ours / peer": _memory(train),
                    "Compile, s": _compile_time(train),
                    "Share": _share(case, forward),
                }
            )
    header = [column for column in lines[0] if any(line[column] for line in lines)]
    return markdown(header, ([line[column] for column in header] for line in lines))


def _ratios(cases: Results, dtype: str, mode: str) -> list[float]:
    matches = [match(case, dtype, mode) for case in cases.values()]
    return [found.ratio for found in matches if found and found.peers]


def _means(cases: Results) -> str:
    def mean(dtype: str, mode: str) -> str:
        ratios = _ratios(cases, dtype, mode)
        return f"{statistics.geometric_mean(ratios):.2f}" if len(ratios) == len(cases) else ""

    lines = ([dtype, *(mean(dtype, mode) for mode in MODES)] for dtype in DTYPES)
    return markdown(["Geometric mean of the ratios", "Forward", "Train"], lines)


def _scan_mean(results: Results) -> float:
    return statistics.geometric_mean(_ratios(_suite(results, "scan"), "bfloat16", "train"))


def _section(results: Results, suite: str) -> str:
    """Names the cases that are missing, and gives a mean only if none is."""
    cases = _suite(results, suite)
    missing = [case.name for case in SUITES[suite] if case.name not in cases]
    shapes = [[name, case["shape"]] for name, case in cases.items() if case["shape"]]
    parts = [
        cases and provenance(cases.values()),
        suite == "rnn" and not missing and _means(cases),
        suite == "scan" and not missing and f"The geometric mean is {_scan_mean(results):.2f}.",
        cases and _table(cases),
        "-" not in suite and shapes and markdown(["Case", "Shape"], shapes),
        missing
        and textwrap.fill(f"Not measured: {', '.join(missing)}.", 100, break_on_hyphens=False),
    ]
    return "\n\n".join(part for part in parts if isinstance(part, str))


def _headline(results: Results) -> str:
    def train(name: str) -> str:
        (ratio,) = _ratios({name: results[name]}, "float32", "train")
        return f"{chart.label(ratio)} times as fast"

    ratios = _ratios(_suite(results, "rnn"), "bfloat16", "train")
    decoding = milliseconds(results["decoding/chars-4-gram"]["rows"][0])
    return textwrap.fill(
        f"On an {cards(results.values())}, recurrent layers in bfloat16 train "
        f"{chart.label(statistics.geometric_mean(ratios))} times as fast as the best of cuDNN and "
        f"`lax.scan`: the geometric mean over {len(ratios)} shapes, which range from "
        f"{chart.label(min(ratios))} to {chart.label(max(ratios))}. A whole speech recogniser "
        f"trains {train('model/recogniser')} as the best of PyTorch with cuDNN and Flax with "
        "optax. "
        f"CTC on characters is {train('ctc/chars')} as the best of PyTorch, cuDNN and optax. "
        f"Ten cells written in JAX train {chart.label(_scan_mean(results))} times as fast through "
        "`so.scan` as through JAX's own scans, again as a geometric mean. "
        f"Beam search with a 4-gram model decodes 32 rows of 500 frames in {decoding:.1f} ms. "
        "[Performance](docs/performance.md) has the method and every case.",
        100,
    )


def _machines(results: Results) -> str:
    rated = [case for case in results.values() if "flops_per_second" in case]

    def line(name: str) -> list[str]:
        cases = [case for case in rated if case["card"] == name]

        def span(key: str, spec: str) -> str:
            ends = (pick(case[key] for case in cases) / 1e12 for pick in (min, max))
            return " to ".join(dict.fromkeys(format(end, spec) for end in ends))

        return [name, span("bytes_per_second", ".1f"), span("flops_per_second", ".0f")]

    versions = {" ".join(pair) for case in results.values() for pair in case["versions"].items()}
    names = sorted({case["card"] for case in rated})
    header = ["Card", "Copies, TB/s", "Multiplies bfloat16, TFLOP/s"]
    measured = textwrap.fill(f"Measured with {', '.join(sorted(versions))}.", 100)
    return f"{measured}\n\n{markdown(header, map(line, names))}"


def sections(results: Results) -> dict[str, str]:
    return {suite: _section(results, suite) for suite in SUITES} | {
        "headline": _headline(results),
        "machine": _machines(results),
        "floors": floors.table(_suite(results, "rnn")),
        "rnn-grid": grid.section(_suite(results, "rnn-grid")),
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
    if cases := _suite(results, "rnn-grid"):
        grid.draw(cases, ROOT / "docs" / grid.PICTURE)


if __name__ == "__main__":
    main()
