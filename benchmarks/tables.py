"""Turns results into ratios and Markdown tables."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from benchmarks.contenders import OURS

ASIDE = "hoisted"
"""A contender that is shown beside the peers, as it runs another step than ours."""

type Row = dict[str, Any]
type Results = dict[str, dict[str, Any]]


def milliseconds(row: Row) -> float:
    return row["wall_ms"]


@dataclasses.dataclass(frozen=True)
class Match:
    """One of our rows, and the peers that it is compared with."""

    ours: Row
    peers: list[Row]

    @classmethod
    def of(cls, rows: Sequence[Row], ours: Row) -> "Match":
        """A 16-bit row meets peers of any dtype, and a float32 row those in float32."""
        peers = [
            row
            for row in rows
            if row["library"] not in (OURS, ASIDE)
            if "failure" not in row and row["mode"] == ours["mode"]
            if ours["dtype"] != "float32" or row["dtype"] == "float32"
        ]
        return cls(ours, sorted(peers, key=milliseconds))

    @property
    def ratio(self) -> float:
        return milliseconds(self.peers[0]) / milliseconds(self.ours)

    def ratio_cell(self) -> str:
        """By wall time, and in brackets by the span on the GPU, where that was measured."""
        spans = [peer["span_ms"] for peer in self.peers if "span_ms" in peer]
        return f"{self.ratio:.2f}" + (
            f" ({min(spans) / self.ours['span_ms']:.2f})" if spans else ""
        )


def match(case: dict[str, Any], dtype: str, mode: str, variant: str = "") -> Match | None:
    for row in case["rows"]:
        if [row[key] for key in ("library", "variant", "dtype", "mode")] == [
            OURS,
            variant,
            dtype,
            mode,
        ]:
            return None if "failure" in row else Match.of(case["rows"], row)
    return None


def card(case: dict[str, Any]) -> str:
    """The model alone, such as H100."""
    return case["card"].removeprefix("NVIDIA ").split()[0]


def cards(cases: Iterable[dict[str, Any]]) -> str:
    return " and an ".join(sorted(set(map(card, cases))))


def provenance(cases: Collection[dict[str, Any]]) -> str:
    commits = ", ".join(sorted({case["commit"] for case in cases}))
    return f"On an {cards(cases)}, at {commits}."


def peer_name(row: Row) -> str:
    return " ".join(filter(None, (row[key] for key in ("library", "variant", "dtype"))))


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))


def time_cell(row: Row) -> str:
    wall = format(row["wall_ms"], ".3g" if row["wall_ms"] < 100 else ".0f")
    return f"{wall} ({row['span_ms']:.3g})" if "span_ms" in row else wall


def overview(results: Results) -> str:
    """Each of our rows against its best peer. Brackets hold the span on the GPU."""
    lines = []
    for name, case in results.items():
        for ours in (r for r in case["rows"] if r["library"] == OURS and "failure" not in r):
            found, against = Match.of(case["rows"], ours), ["", "", ""]
            if found.peers:
                against = [
                    peer_name(found.peers[0]),
                    time_cell(found.peers[0]),
                    found.ratio_cell(),
                ]
            title = f"{name} {ours['variant']}".strip()
            lines.append([title, ours["dtype"], ours["mode"], time_cell(ours), *against])
    return markdown(["Case", "dtype", "Mode", "Ours, ms", "Best peer", "ms", "Ratio"], lines)
