"""Checks and times the libraries on one case after another, in one process."""

from __future__ import annotations

import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from multiprocessing.connection import Connection

import torch
from cases import Case
from libraries import LIBRARIES
from problems import Call, Problem, make_problem
from results import INVARIANT, Job, Result
from timing import DISCARDED, ROUNDS, TimedGraph

import moekit


@contextmanager
def _batch_invariant() -> Iterator[None]:
    moekit.set_batch_invariant(True)
    try:
        yield
    finally:
        moekit.set_batch_invariant(False)


class Measurement:
    """One case. It tells the supervisor what it is about to run, in case that never returns."""

    def __init__(self, job: Job, case: Case, problem: Problem, supervisor: Connection) -> None:
        self.job, self.case, self.problem, self.supervisor = job, case, problem, supervisor
        self.results: list[Result] = []
        self.timers: list[tuple[Result, Callable[[], float]]] = []
        self.graphs: list[TimedGraph] = []
        # Graphs hold only addresses.
        self.operands: list[object] = []

    @contextmanager
    def attempt(self, impl: str) -> Iterator[None]:
        self.supervisor.send(impl)
        try:
            yield
        except NotImplementedError as error:
            self.results.append(Result(self.case.name, impl, problem=f"unsupported: {error}"))
        except Exception as error:  # noqa: BLE001 - each library has exceptions of its own
            traceback.print_exc(limit=-3)
            self.results.append(Result(self.case.name, impl, problem=f"failed: {error!r:.200}"))
        if self.job.device != "cpu":
            # This raises if the context is lost, and the supervisor starts a new process.
            torch.cuda.synchronize()

    def enter(self, library: str) -> None:
        builders = {}
        with self.attempt(library):
            builders = LIBRARIES[library](self.case)
        for impl, build in builders.items():
            if self.job.is_dropped(self.case, impl):
                continue
            kernels: list[str] = []
            with self.attempt(impl):
                sets = [build(inputs) for inputs in self.problem.sets]
                self.operands.append(sets)
                result = self.prepare(impl, sets, nullcontext())
                if library == "moekit" and (plan := moekit.last_plan()):
                    result.kernel = plan.kernel
                    kernels = plan.alternatives if self.job.alternatives else []
                    if self.case.target:
                        self.prepare(INVARIANT, sets, _batch_invariant())
            for kernel in kernels if len(kernels) > 1 else []:
                if not self.job.is_dropped(self.case, name := f"moekit:{kernel}"):
                    with self.attempt(name):
                        self.prepare(name, sets, moekit.force_kernel(kernel))

    def prepare(
        self, impl: str, sets: list[list[Call]], setting: AbstractContextManager[None]
    ) -> Result:
        # A lone set is far larger than L2. Running it twice halves the share of the graph's launch.
        turns = sets if len(sets) > 1 else sets * 2
        result = Result(self.case.name, impl, flops=self.problem.flops, bytes=self.problem.bytes)

        def run() -> None:
            for calls in turns:
                for call in calls:
                    call.run()

        with setting:
            for call in sets[0]:
                if not (error := call.error()) <= call.tolerance:
                    result.problem = f"wrong output: a row is off by {error:.3g}"
            run()
            timer = partial(_host_us, run) if self.job.device == "cpu" else self.captured(run)
        self.results.append(result)
        self.timers.append((result, lambda: timer() / len(turns)))
        return result

    def captured(self, run: Callable[[], None]) -> Callable[[], float]:
        self.graphs.append(TimedGraph(run, self.graphs[0] if self.graphs else None))
        return self.graphs[-1].replay_us

    def finish(self) -> list[Result]:
        self.supervisor.send(None)
        rounds = ROUNDS if self.job.device != "cpu" else DISCARDED + 1
        samples: list[list[float]] = [[] for _ in self.timers]
        for first in range(rounds):
            # Each round starts one further on, so that nobody always runs first.
            for turn in range(first, first + len(samples)):
                index = turn % len(samples)
                samples[index].append(self.timers[index][1]())
        for (result, _), times in zip(self.timers, samples, strict=True):
            result.us = statistics.median(times[DISCARDED:])
        return self.results


def _host_us(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e6


def _measure(job: Job, case: Case, supervisor: Connection) -> list[Result]:
    measurement = Measurement(job, case, make_problem(case, torch.device(job.device)), supervisor)
    for library in job.libraries:
        if not job.is_dropped(case, library):
            measurement.enter(library)
    return measurement.finish()


def measure_all(job: Job, supervisor: Connection) -> None:
    if job.device != "cpu":
        print(torch.cuda.get_device_name(), flush=True)
        # The default stream cannot be captured. TF32 is precise enough for the expected results.
        torch.cuda.set_stream(torch.cuda.Stream())
        torch.set_float32_matmul_precision("high")
    for case in job.cases:
        supervisor.send(_measure(job, case, supervisor))
        torch.cuda.empty_cache()
