"""What is asked of the measuring process, and the report of what it found."""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cases import Case, Target

INVARIANT = "moekit batch-invariant"
ROUTER = "moekit router"


@dataclass
class Job:
    cases: list[Case]
    libraries: list[str]
    device: str
    alternatives: bool
    skipped: re.Pattern[str] | None
    crashes: list[tuple[Case, str]] = field(default_factory=list)

    def is_dropped(self, case: Case, impl: str) -> bool:
        """Each crash costs a restart, so a peer's second in a family of cases is its last."""
        if self.skipped and self.skipped.search(impl):
            return True
        counts = Counter((crashed.family, name) for crashed, name in self.crashes)
        return (case, impl) in self.crashes or (impl != "moekit" and counts[case.family, impl] >= 2)


@dataclass
class Result:
    case: str
    impl: str
    us: float | None = None
    flops: int = 0
    bytes: int = 0
    kernel: str | None = None
    explanation: str | None = None
    problem: str | None = None

    def line(self) -> str:
        time, rates = f"{self.us:9.1f} us" if self.us else "", ""
        if self.us and self.bytes:
            tflops, tbs = (amount / self.us / 1e6 for amount in (self.flops, self.bytes))
            rates = f"{tflops:5.0f} TFLOPS {tbs:4.2f} TB/s"
        return (
            f"  {self.impl:24} {time:12} {rates:22}  {self.problem or self.kernel or ''}".rstrip()
        )


class Comparison(NamedTuple):
    """Of one case. A time is None if nothing ran and gave the right output."""

    case: Case
    ours: float | None
    peer: str
    theirs: float | None

    @staticmethod
    def of(case: Case, times: dict[str, float], rivals: tuple[str, ...]) -> Comparison:
        peers = [impl for impl in times if impl.startswith(rivals)]
        best = min(peers, key=times.__getitem__, default="")
        return Comparison(case, times.get("moekit"), best, times.get(best))

    @property
    def ratio(self) -> float | None:
        return self.theirs / self.ours if self.ours and self.theirs else None


Times = dict[Case, dict[str, float]]
"""For each case, the time of everything that gave the right output."""


def compare(target: Target, times: Times) -> list[Comparison]:
    members = (case for case in times if target in case.targets)
    return [Comparison.of(case, times[case], target.rivals) for case in members]


def ratios_of(comparisons: list[Comparison]) -> list[float]:
    return [one.ratio for one in comparisons if one.ratio]


class Report:
    def __init__(self) -> None:
        self.cases: list[tuple[Case, list[Result]]] = []

    def add(self, case: Case, results: list[Result]) -> None:
        self.cases.append((case, results))
        print(case.name, *(result.line() for result in results), sep="\n", flush=True)

    def write_json(self, path: Path) -> None:
        """Only times whose output passed its check."""
        rows = [
            _row(case, result, result.us)
            for case, results in self.cases
            for result in results
            if result.us and not result.problem
        ]
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
        partial.replace(path)

    def problems(self) -> list[Result]:
        return [result for _, results in self.cases for result in results if result.problem]

    def times(self) -> Times:
        return {
            case: {one.impl: one.us for one in results if one.us and not one.problem}
            for case, results in self.cases
        }

    def kernels(self) -> dict[Case, str]:
        return {case: one.kernel for case, results in self.cases for one in results if one.kernel}


def _row(case: Case, result: Result, us: float) -> dict[str, object]:
    row: dict[str, object] = {"case": result.case, "impl": result.impl, "us": round(us, 2)}
    row |= {"tflops": round(result.flops / us / 1e6), "tbs": round(result.bytes / us / 1e6, 2)}
    if result.kernel:
        row["kernel"] = result.kernel
    # With the forced kernels' times, these are what a cost model is fitted to.
    if result.explanation:
        row |= {"explanation": result.explanation, "sizes": case.sizes, "skewed": case.skewed}
        row |= {"bytes": result.bytes, "model": case.model and case.model._asdict()}
    return row
