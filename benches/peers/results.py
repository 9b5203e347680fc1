"""What is asked of the measuring process, and the report of what it found."""

from __future__ import annotations

import json
import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cases import TARGETS, Case, Target

# The others are limits: plain copies, and a GEMM without block scales.
PEERS = ("DeepGEMM", "Humming", "cuBLASLt block")
INVARIANT = "moekit batch-invariant"


@dataclass
class Job:
    cases: list[Case]
    libraries: list[str]
    device: str
    alternatives: bool
    crashes: list[tuple[Case, str]] = field(default_factory=list)

    def is_dropped(self, case: Case, impl: str) -> bool:
        """Each crash costs a restart, so the second in a family of cases is the last."""
        counts = Counter((crashed.family, name) for crashed, name in self.crashes)
        return (case, impl) in self.crashes or counts[case.family, impl] >= 2


@dataclass
class Result:
    case: str
    impl: str
    us: float | None = None
    flops: int = 0
    bytes: int = 0
    kernel: str | None = None
    problem: str | None = None

    def line(self) -> str:
        speed = " " * 35
        if self.us:
            tflops, tbs = (amount / self.us / 1e6 for amount in (self.flops, self.bytes))
            speed = f"{self.us:9.1f} us {tflops:5.0f} TFLOPS {tbs:4.2f} TB/s"
        return f"  {self.impl:24} {speed}  {self.problem or self.kernel or ''}".rstrip()


class Comparison(NamedTuple):
    """Of one case. A time is None if nothing ran and gave the right output."""

    case: Case
    ours: float | None
    peer: str
    theirs: float | None

    @staticmethod
    def of(case: Case, times: dict[str, float]) -> Comparison:
        peers = [impl for impl in times if impl.startswith(PEERS if case.target else "torch")]
        best = min(peers, key=times.__getitem__, default="")
        return Comparison(case, times.get("moekit"), best, times.get(best))

    @property
    def ratio(self) -> float | None:
        return self.theirs / self.ours if self.ours and self.theirs else None


def ratios_of(target: Target, comparisons: list[Comparison]) -> list[float]:
    return [one.ratio for one in comparisons if one.case.target == target and one.ratio]


class Report:
    def __init__(self) -> None:
        self.cases: list[tuple[Case, list[Result]]] = []

    def add(self, case: Case, results: list[Result]) -> None:
        self.cases.append((case, results))
        print(case.name, *(result.line() for result in results), sep="\n", flush=True)

    def write_json(self, path: Path) -> None:
        """Only times whose output passed its check."""
        rows = [
            {"case": result.case, "impl": result.impl, "us": round(result.us, 2)}
            | {
                "tflops": round(result.flops / result.us / 1e6),
                "tbs": round(result.bytes / result.us / 1e6, 2),
            }
            | ({"kernel": result.kernel} if result.kernel else {})
            for _, results in self.cases
            for result in results
            if result.us and not result.problem
        ]
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
        partial.replace(path)

    def problems(self) -> list[Result]:
        return [result for _, results in self.cases for result in results if result.problem]

    def summary(self) -> str:
        lines = [f"{'case':40}{'moekit us':>10}{'peer us':>10}{'ratio':>7}  fastest peer"]
        comparisons = [
            Comparison.of(case, {one.impl: one.us for one in results if one.us and not one.problem})
            for case, results in self.cases
        ]
        for one in comparisons:
            cells = _cell(one.ours, 10, 1) + _cell(one.theirs, 10, 1) + _cell(one.ratio, 7, 2)
            lines.append(f"{one.case.name:40}{cells}  {one.peer}".rstrip())
        lines += ["", f"{'':40}{'cases':>7}{'mean':>7}{'floor':>7}{'least':>7}{'floor':>7}"]
        for target in TARGETS:
            members = [case for case, _ in self.cases if case.target == target]
            found = ratios_of(target, comparisons)
            mean = statistics.geometric_mean(found) if found else None
            figures = mean, target.mean, min(found, default=None), target.least
            if members:
                cells = "".join(_cell(figure, 7, 2) for figure in figures)
                lines.append(f"{target.name:40}{f'{len(found)}/{len(members)}':>7}{cells}")
        lines += ["", *(f"{bad.case}: {bad.impl} {bad.problem}" for bad in self.problems())]
        return "\n".join(lines)


def _cell(value: float | None, width: int, decimals: int) -> str:
    return "-".rjust(width) if value is None else f"{value:{width}.{decimals}f}"
