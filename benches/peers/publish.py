"""Rewrites the published figures from one run's JSON: python benches/peers/publish.py peers.json

It draws docs/peers.svg, and replaces the table after each `<!-- peers: NAME -->` in the README
and in docs/performance.md.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from cases import CASES, GEMM_LIBRARIES, GEMM_TARGETS
from matplotlib.figure import Figure
from results import INVARIANT, Comparison, ratios_of

PAGES = ("README.md", "docs/performance.md")
CHART = "docs/peers.svg"
WIN, LOSS = "#2a7fb8", "#d9822b"


class Run:
    def __init__(self, path: Path) -> None:
        self.rows: dict[str, dict[str, dict[str, Any]]] = {}
        for row in json.loads(path.read_text()):
            self.rows.setdefault(row["case"], {})[row["impl"]] = row
        cases = [case for case in CASES if set(case.targets) & set(GEMM_TARGETS)]
        every = [Comparison.of(case, self.times(case.name), GEMM_LIBRARIES) for case in cases]
        self.comparisons = [one for one in every if one.ratio]
        # A partial run could hide a loss. Only the untuned shapes may be left out, all together.
        has_untuned = any(one.case.untuned for one in self.comparisons)
        wanted = [one for one in every if has_untuned or not one.case.untuned]
        if missing := [one.case.name for one in wanted if not one.ratio]:
            raise ValueError(f"it lacks moekit's or a peer's time for {', '.join(missing)}")

    def times(self, case: str) -> dict[str, float]:
        return {impl: row["us"] for impl, row in self.rows.get(case, {}).items()}

    def headline(self) -> str:
        found = [
            (target, ratios_of([one for one in self.comparisons if target in one.case.targets]))
            for target in GEMM_TARGETS
        ]
        rows = [
            [
                target.name[0].upper() + target.name[1:],
                f"{statistics.geometric_mean(ratios):.2f}",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
            ]
            for target, ratios in found
            if ratios
        ]
        return _markdown(["Cases", "Geometric mean", "Range"], rows)

    def details(self, layers: bool) -> str:
        chosen = [one for one in self.comparisons if bool(one.case.model) == layers]
        extras = {"Per-tensor us": "cuBLASLt tensor", "Batch-invariant us": INVARIANT}
        present = {impl for one in chosen for impl in self.rows[one.case.name]}
        extras = {title: impl for title, impl in extras.items() if impl in present}

        def row(one: Comparison) -> list[str]:
            ours, times = self.rows[one.case.name]["moekit"], self.times(one.case.name)
            return [
                one.case.name.removeprefix("layer ") + " *" * one.case.untuned,
                *(f"{one.ours:.1f}", f"{ours['tflops']}", f"{ours['tbs']:.2f}"),
                *(one.peer.removesuffix(" pdl"), f"{one.theirs:.1f}", f"{one.ratio:.2f}"),
                *(f"{times[impl]:.1f}" if impl in times else "" for impl in extras.values()),
            ]

        header = ["Layer" if layers else "GEMM", "us", "TFLOPS", "TB/s", "Fastest peer", "Its us"]
        return _markdown([*header, "Ratio", *extras], map(row, chosen))

    def draw(self, path: Path) -> None:
        figure = Figure(figsize=(11, 1 + 0.11 * len(self.comparisons)), layout="constrained")
        titles = "GEMMs", "Our whole layer against two GEMMs"
        axes = figure.subplots(1, 2, sharex=True, squeeze=False)[0]
        for layers, (panel, title) in enumerate(zip(axes, titles, strict=True)):
            chosen = [one for one in self.comparisons if bool(one.case.model) == layers]
            ratios = [one.ratio or 0 for one in chosen]
            names = [one.case.name.removeprefix("layer ") for one in chosen]
            panel.barh(names, ratios, color=[WIN if ratio >= 1 else LOSS for ratio in ratios])
            panel.axvline(1, color="black", linewidth=1)
            panel.set(title=title, xlabel="fastest peer's time / moekit's (below 1 is a loss)")
            panel.invert_yaxis()
            panel.margins(y=0.01)
            panel.spines[["top", "right"]].set_visible(False)
        # Text stays text, and the same figures give the same file.
        with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "moekit"}):
            figure.savefig(path, metadata={"Date": None, "Creator": None})


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |".replace("|  |", "| |") for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="written by benches/peers --json")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[2], help="the checkout")
    arguments = parser.parse_args()
    try:
        run = Run(arguments.json)
    except (OSError, ValueError) as error:
        sys.exit(f"{arguments.json}: {error}")
    tables = {"headline": run.headline(), "gemms": run.details(False), "layers": run.details(True)}
    run.draw(arguments.root / CHART)
    marked = re.compile(r"^(<!-- peers: (\w+) -->\n\n)(?:\|.*\n)*", re.MULTILINE)
    for page in (arguments.root / name for name in PAGES):
        page.write_text(marked.sub(lambda found: found[1] + tables[found[2]], page.read_text()))


if __name__ == "__main__":
    main()
