"""The tables that end a run."""

from __future__ import annotations

import statistics

from cases import BLOCK_TARGETS, ENGINES, FORMAT_TARGETS, GEMM_LIBRARIES, GEMM_TARGETS, LIMIT
from results import ROUTER, Comparison, Report, Times, compare, ratios_of

# The planner's pick is good if it takes at most this many times as long as the best kernel.
GOOD_PICK = 1.05


def summarize(report: Report) -> str:
    times = report.times()
    peers = ("GEMM library", (*GEMM_LIBRARIES, "torch")), ("engine", ENGINES)
    tables = [
        _ours(report),
        *(_against(title, rivals, times) for title, rivals in peers),
        _picks(report),
        _targets(times),
        [f"{bad.case}: {bad.impl} {bad.problem}" for bad in report.problems()],
    ]
    return "\n\n".join("\n".join(map(str.rstrip, lines)) for lines in tables if lines)


def _ours(report: Report) -> list[str]:
    lines = [f"{'case':44}{'moekit us':>10}{'router us':>10}{'limit us':>10}{'ratio':>7}  kernel"]
    kernels = report.kernels()
    for case, times in report.times().items():
        one = Comparison.of(case, times, (LIMIT,))
        cells = "".join(_cell(us, 10, 1) for us in (one.ours, times.get(ROUTER), one.theirs))
        lines.append(f"{case.name:44}{cells}{_cell(one.ratio, 7, 2)}  {kernels.get(case, '')}")
    return lines


def _against(title: str, rivals: tuple[str, ...], times: Times) -> list[str]:
    every = (Comparison.of(case, of_case, rivals) for case, of_case in times.items())
    lines = [f"{_cells(one)}  {one.peer}" for one in every if one.theirs]
    return [f"{_header('peer us')}  fastest {title}", *lines] if lines else []


def _picks(report: Report) -> list[str]:
    """The cases in which a forced kernel beats the planner's pick."""
    every = (Comparison.of(case, times, ("moekit:",)) for case, times in report.times().items())
    ranked = sorted(((one.ratio, one) for one in every if one.ratio), key=lambda pair: pair[0])
    if not ranked:
        return []
    kernels, (least, worst) = report.kernels(), ranked[0]
    poor = [one for ratio, one in ranked if ratio * GOOD_PICK < 1]
    lines = [f"{_cells(one)}  {kernels[one.case]}, {one.peer.partition(':')[2]}" for one in poor]
    good = len(ranked) - len(poor)
    verdict = (
        f"the pick is within {GOOD_PICK - 1:.0%} of the best kernel in {good} of {len(ranked)} "
        f"cases ({good / len(ranked):.0%}); the worst is {least:.2f}, in {worst.case.name}"
    )
    header = [f"{_header('best us')}  the pick, the best kernel"] if lines else []
    return [*header, *lines, verdict]


def _targets(times: Times) -> list[str]:
    lines = []
    for target in (*GEMM_TARGETS, *BLOCK_TARGETS, *FORMAT_TARGETS):
        members = compare(target, times)
        if found := ratios_of(members):
            figures = statistics.geometric_mean(found), target.mean, min(found), target.least
            cells = "".join(_cell(figure, 7, 2) for figure in figures)
            lines.append(f"{target.name:44}{f'{len(found)}/{len(members)}':>7}{cells}")
    header = f"{'geometric means of the ratios':44}{'cases':>7}{'mean':>7}{'floor':>7}{'least':>7}"
    return [f"{header}{'floor':>7}", *lines] if lines else []


def _header(theirs: str) -> str:
    return f"{'case':44}{'moekit us':>10}{theirs:>10}{'ratio':>7}"


def _cells(one: Comparison) -> str:
    times = _cell(one.ours, 10, 1) + _cell(one.theirs, 10, 1)
    return f"{one.case.name:44}{times}{_cell(one.ratio, 7, 2)}"


def _cell(value: float | None, width: int, decimals: int) -> str:
    return "-".rjust(width) if value is None else f"{value:{width}.{decimals}f}"
