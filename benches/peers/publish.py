"""Rewrites the published figures from one run's JSON: python benches/peers/publish.py peers.json

It replaces each table of docs/performance.md whose cases the run has, and leaves the others. The
README's summaries and the charts follow from those tables. A line `<!-- peers: NAME -->` marks the
place of each table.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from cases import BLOCK_TARGETS, FORMAT_TARGETS, GEMM_TARGETS, LIMIT, Case, Target
from charts import Panel, draw
from tables import (
    BLOCK_TABLES,
    FORMAT_TABLES,
    GEMM_TABLES,
    Rows,
    Table,
    from_markdown,
    label,
    to_markdown,
)

SUMMARY_HEADER = ["Cases", "Geometric mean", "Range"]


class Topic(NamedTuple):
    """Tables that share a chart and a summary in the README."""

    summary: str
    chart: str
    caption: str | None
    """Of the chart, if it stands above the summary."""
    tables: tuple[Table, ...]
    targets: tuple[Target, ...]


TOPICS = (
    Topic(
        "block_headline",
        "docs/blocks.svg",
        "The hardware's limit and the fastest engine's time over moekit's, case by case",
        BLOCK_TABLES,
        BLOCK_TARGETS,
    ),
    Topic("headline", "docs/peers.svg", None, GEMM_TABLES, GEMM_TARGETS),
    Topic("format_headline", "docs/formats.svg", None, FORMAT_TABLES, FORMAT_TARGETS),
)


class Page:
    """A marker owns the pictures and the tables that follow it."""

    def __init__(self, path: Path) -> None:
        self.path, self.text = path, path.read_text()

    def _find(self, name: str) -> re.Match[str]:
        marked = rf"^<!-- peers: {name} -->\n((?:\n(?:(?:\||!\[).*\n)+)*)"
        if found := re.search(marked, self.text, re.MULTILINE):
            return found
        raise ValueError(f"{self.path} has no line `<!-- peers: {name} -->`")

    def __getitem__(self, name: str) -> str:
        return self._find(name)[1]

    def __setitem__(self, name: str, content: str) -> None:
        start, end = self._find(name).span(1)
        self.text = f"{self.text[:start]}\n{content}{self.text[end:]}"


def _summary(
    topic: Topic, ratios: dict[Table, dict[Case, float]], fresh: list[Table], old: str
) -> str:
    """A row of the old summary stays unless one of its tables is fresh: it had exact ratios."""
    rows, kept = [], {row["Cases"]: list(row.values()) for row in from_markdown(old)}
    for target in topic.targets:
        tables = [table for table in topic.tables if table.counts_towards(target)]
        found = [
            ratio
            for table in tables
            for case, ratio in ratios[table].items()
            if target in case.targets
        ]
        name = target.name[0].upper() + target.name[1:]
        if name in kept and not any(table in fresh for table in tables):
            rows.append(kept[name])
        elif found:
            mean = statistics.geometric_mean(found)
            rows.append([name, f"{mean:.2f}", f"{min(found):.2f} to {max(found):.2f}"])
    picture = f"![{topic.caption}]({topic.chart})\n\n" if topic.caption else ""
    return picture + to_markdown(SUMMARY_HEADER, rows)


def publish(run: dict[str, Rows], root: Path) -> list[str]:
    """Returns the names of the tables that it replaced. After an error nothing is written."""
    readme, details = Page(root / "README.md"), Page(root / "docs/performance.md")
    charts, names = {}, []
    for topic in TOPICS:
        ratios, fresh = {}, []
        for table in topic.tables:
            if comparisons := table.compare(run):
                details[table.name] = table.markdown(comparisons, run)
                ratios[table] = {one.case: one.ratio for one in comparisons if one.ratio}
                fresh.append(table)
            else:
                ratios[table] = table.published_ratios(details[table.name])
        if fresh:
            readme[topic.summary] = _summary(topic, ratios, fresh, readme[topic.summary])
            charts[root / topic.chart] = [
                Panel(
                    table.title,
                    {label(case): ratio for case, ratio in of.items()},
                    LIMIT in table.rivals,
                )
                for table, of in ratios.items()
                if of
            ]
            names += [table.name for table in fresh]
    if not names:
        raise ValueError("it has the cases of no table")
    for path, panels in charts.items():
        draw(panels, path)
    for page in (readme, details):
        page.path.write_text(page.text)
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="written by benches/peers --json")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[2], help="the checkout")
    arguments = parser.parse_args()
    try:
        run: dict[str, Rows] = {}
        for row in json.loads(arguments.json.read_text()):
            run.setdefault(row["case"], {})[row["impl"]] = row
        print("replaced:", *publish(run, arguments.root))
    except (OSError, ValueError) as error:
        sys.exit(f"{arguments.json}: {error}")


if __name__ == "__main__":
    main()
