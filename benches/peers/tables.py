"""The published tables: the cases of each, and its rows as Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cases import (
    BF16_LAYER,
    BLOCK_ENGINES,
    BLOCK_LIMIT,
    CASES,
    ENGINES,
    FORMAT_LIMIT,
    FOUR_BIT_LAYER,
    GEMM_LIBRARIES,
    GEMM_TARGETS,
    LAYER_ENGINES,
    LIMIT,
    Case,
    Target,
)
from results import INVARIANT, ROUTER, Comparison

Rows = dict[str, dict[str, Any]]
"""One case's rows of a run's JSON, by the name of what ran."""

Cells = dict[str, str]
"""A table's row, by the titles of the columns."""

RATIO = "Ratio"


def label(case: Case) -> str:
    return case.name.removeprefix(f"{case.kind} ") if case.model else case.name


def _us(rows: Rows, *impls: str) -> str:
    """The least time of these libraries' variants."""
    times = [row["us"] for impl, row in rows.items() if impl.partition(":")[0] in impls]
    return f"{min(times):.1f}" if times else ""


def _ours(rows: Rows) -> Cells:
    ours = rows["moekit"]
    return {"us": f"{ours['us']:.1f}", "TFLOPS": f"{ours['tflops']}", "TB/s": f"{ours['tbs']:.2f}"}


def _against_limit(one: Comparison, rows: Rows) -> Cells:
    return _ours(rows) | {
        "Limit us": _us(rows, LIMIT),
        RATIO: f"{one.ratio:.2f}",
        "Router alone us": _us(rows, ROUTER),
        "Batch-invariant us": _us(rows, INVARIANT),
    }


def _against_engines(one: Comparison, rows: Rows) -> Cells:
    theirs = {f"{engine} us": _us(rows, engine) for engine in ENGINES}
    return {"us": f"{one.ours:.1f}", **theirs, RATIO: f"{one.ratio:.2f}"}


def _against_torch(one: Comparison, rows: Rows) -> Cells:
    theirs = {"Eager us": _us(rows, "torch"), "Compiled us": _us(rows, "torch compiled")}
    return _ours(rows) | theirs | {RATIO: f"{one.ratio:.2f}"}


def _against_gemms(one: Comparison, rows: Rows) -> Cells:
    return _ours(rows) | {
        "Fastest peer": one.peer.removesuffix(" pdl"),
        "Its us": f"{one.theirs:.1f}",
        RATIO: f"{one.ratio:.2f}",
        "Per-tensor us": _us(rows, "cuBLASLt tensor"),
        "Batch-invariant us": _us(rows, INVARIANT),
    }


class Table(NamedTuple):
    name: str
    """As in the page's marker."""
    title: str
    heading: str
    """Of the first column."""
    cases: tuple[Case, ...]
    rivals: tuple[str, ...]
    cells: Callable[[Comparison, Rows], Cells]

    def counts_towards(self, target: Target) -> bool:
        return target.rivals == self.rivals and any(target in case.targets for case in self.cases)

    def compare(self, run: dict[str, Rows]) -> list[Comparison]:
        """Nothing if the run has none of this table. A part could hide a loss, and is an error."""

        def of(case: Case) -> Comparison:
            times = {impl: row["us"] for impl, row in run.get(case.name, {}).items()}
            return Comparison.of(case, times, self.rivals)

        every = [*map(of, self.cases)]
        found = [one for one in every if one.ratio]
        # Only the untuned shapes may be left out, all together.
        has_untuned = any(one.case.untuned for one in found)
        wanted = [one for one in every if has_untuned or not one.case.untuned]
        if found and (missing := [one.case.name for one in wanted if not one.ratio]):
            raise ValueError(f"it lacks moekit's or a peer's time for {', '.join(missing)}")
        return found

    def markdown(self, comparisons: list[Comparison], run: dict[str, Rows]) -> str:
        rows = [
            {self.heading: label(one.case) + " *" * one.case.untuned}
            | self.cells(one, run[one.case.name])
            for one in comparisons
        ]
        header = [title for title in rows[0] if any(row[title] for row in rows)]
        return to_markdown(header, ([row[title] for title in header] for row in rows))

    def published_ratios(self, text: str) -> dict[Case, float]:
        rows = {row[self.heading].removesuffix(" *"): row for row in from_markdown(text)}
        return {case: float(rows[label(case)][RATIO]) for case in self.cases if label(case) in rows}


def to_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [
        "|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (header, *rows)
    ]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def from_markdown(text: str) -> list[Cells]:
    lines = (line for line in text.splitlines() if line.startswith("|"))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [dict(zip(rows[0], row, strict=True)) for row in rows[2:]]


def _cases(*targets: Target, layers: bool = True) -> tuple[Case, ...]:
    members = (case for case in CASES if set(case.targets) & set(targets))
    return tuple(case for case in members if bool(case.model) == layers)


BLOCK_TABLES = (
    Table(
        "blocks",
        "Whole block against the limit",
        "Block",
        _cases(BLOCK_LIMIT),
        (LIMIT,),
        _against_limit,
    ),
    Table(
        "block_engines",
        "Whole block against the engines",
        "Block",
        _cases(BLOCK_ENGINES),
        ENGINES,
        _against_engines,
    ),
    Table(
        "layer_engines",
        "Whole layer against the engines",
        "Layer",
        _cases(LAYER_ENGINES),
        ENGINES,
        _against_engines,
    ),
)
GEMM_TABLES = (
    Table(
        "gemms",
        "GEMMs",
        "GEMM",
        _cases(*GEMM_TARGETS, layers=False),
        GEMM_LIBRARIES,
        _against_gemms,
    ),
    Table(
        "layers",
        "Our whole layer against two GEMMs",
        "Layer",
        _cases(*GEMM_TARGETS),
        GEMM_LIBRARIES,
        _against_gemms,
    ),
)
FORMAT_TABLES = (
    Table(
        "format_limits",
        "Layer against the memory's limit",
        "Layer",
        _cases(FORMAT_LIMIT),
        (LIMIT,),
        _against_limit,
    ),
    Table(
        "bf16_layers",
        "BF16 layer against PyTorch's",
        "Layer",
        _cases(BF16_LAYER),
        BF16_LAYER.rivals,
        _against_torch,
    ),
    Table(
        "four_bit_layers",
        "Our whole layer against two GEMMs",
        "Layer",
        _cases(FOUR_BIT_LAYER),
        GEMM_LIBRARIES,
        _against_gemms,
    ),
)
