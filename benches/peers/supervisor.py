"""Runs the measurements in a child process, and replaces it if a kernel crashes or hangs."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from multiprocessing.connection import Connection

from cases import Case
from results import Job, Result

_SPAWN = multiprocessing.get_context("spawn")


# Only the children import PyTorch, so that this process starts at once and holds no GPU.
def _measure(job: Job, supervisor: Connection) -> None:
    from measure import measure_all

    measure_all(job, supervisor)


def _warm(library: str, impl: str | None, cases: list[Case], threads: int) -> None:
    from warm import warm

    warm(library, impl, cases, threads)


def warm_peers(job: Job, seconds: float) -> None:
    """Only Humming's compiler is made for threads, so the other peers get processes."""
    tasks: list[tuple[str, str | None, list[Case], int]] = []
    families: dict[str, list[Case]] = {}
    gemms = [case for case in job.cases if case.targets and case.kind != "block"]
    for case in gemms:
        if not case.model or case.model.format == "fp8":
            families.setdefault(case.family, []).append(case)
    for cases in families.values() if "DeepGEMM" in job.libraries else []:
        impls = ["DeepGEMM contiguous", "DeepGEMM masked"] if cases[0].model else ["DeepGEMM"]
        tasks += [("DeepGEMM", impl, cases, 1) for impl in impls]
    if "Humming" in job.libraries:
        for layers in (False, True):
            tasks.append(
                ("Humming", None, [case for case in gemms if bool(case.model) == layers], 12)
            )
    for engine in {"vLLM", "SGLang"} & set(job.libraries):
        by_family = groupby((case for case in job.cases if case.has_engines), lambda c: c.family)
        tasks += [(engine, None, list(cases), 1) for _, cases in by_family]
    children = [_SPAWN.Process(target=_warm, args=task, daemon=True) for task in tasks if task[2]]
    deadline = time.monotonic() + seconds
    for child in children:
        child.start()
    for child in children:
        child.join(max(0, deadline - time.monotonic()))
        child.kill()
        child.join()


def run(job: Job, patience: float) -> Iterator[tuple[Case, list[Result]]]:
    """Yields each case's results. `patience` is the seconds that any one step may take."""
    remaining, lost = list(job.cases), list[Result]()
    while remaining:
        receiver, sender = _SPAWN.Pipe(duplex=False)
        child = _SPAWN.Process(
            target=_measure, args=(replace(job, cases=remaining), sender), daemon=True
        )
        child.start()
        sender.close()
        running, fate = None, f"failed: it did not answer within {patience:.0f} s"
        try:
            while remaining and receiver.poll(patience):
                message = receiver.recv()
                running = message if isinstance(message, str) else None
                if isinstance(message, list):
                    yield remaining.pop(0), lost + message
                    lost = []
        except EOFError:
            fate = "failed: it took the process down"
        finally:
            child.kill()
            child.join()
        if remaining:
            lost.append(Result(remaining[0].name, running or "the case", problem=fate))
            if running:
                job.crashes.append((remaining[0], running))
            else:
                yield remaining.pop(0), lost
                lost = []
