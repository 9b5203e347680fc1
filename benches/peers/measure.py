"""Checks and times the libraries on one case after another, in one process."""

from __future__ import annotations

import statistics
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from multiprocessing.connection import Connection

import torch
from cases import LIMIT, Case
from libraries import LIBRARIES
from problems import Call, Problem, make_problem
from results import INVARIANT, ROUTER, Job, Result
from timing import DISCARDED, ROUNDS, TimedGraph

import moekit

# After this many rounds, a variant that is this much slower than its library's best is dropped.
TRIAL_ROUNDS, HOPELESS = DISCARDED + 2, 1.1
# Giving memory back is slow, but a capture cannot take what PyTorch has cached.
MOST_CACHED_BYTES = 20_000_000_000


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
            sets, kernels = [], []
            with self.attempt(impl):
                sets = [build(inputs) for inputs in self.problem.sets]
                self.operands.append(sets)
                result = self.prepare(impl, sets, nullcontext())
                if impl == "moekit" and (plan := moekit.last_plan()):
                    result.kernel, kernels = plan.kernel, plan.alternatives
                    result.explanation = plan.explanation if self.job.alternatives else None
            if sets and impl == "moekit":
                self.enter_settings(sets, kernels)

    def enter_settings(self, sets: list[list[Call]], kernels: list[str]) -> None:
        """The same calls of moekit, with other kernels than the planner's pick."""
        settings: dict[str, AbstractContextManager[None]] = {}
        if self.case.targets:
            settings[INVARIANT] = _batch_invariant()
        if self.job.alternatives and len(kernels) > 1:
            settings |= {f"moekit:{kernel}": moekit.force_kernel(kernel) for kernel in kernels}
        for impl, setting in settings.items():
            if not self.job.is_dropped(self.case, impl):
                with self.attempt(impl):
                    self.prepare(impl, sets, setting)

    def prepare(
        self, impl: str, sets: list[list[Call]], setting: AbstractContextManager[None]
    ) -> Result:
        # A lone set is far larger than L2. Running it twice halves the share of the graph's launch.
        turns = sets if len(sets) > 1 else sets * 2
        result = self.result(impl) if impl != ROUTER else Result(self.case.name, impl)

        def run() -> None:
            for calls in turns:
                for call in calls:
                    call()

        def check(call: Call, how: Callable[[], object], when: str) -> None:
            if not result.problem and not (error := call.error(how)) <= call.tolerance:
                result.problem = f"wrong output: a row is off by {error:.3g}{when}"

        with setting:
            for call in sets[0]:
                check(call, call, "")
            run()
            timer = partial(_host_us, run) if self.job.device == "cpu" else self.captured(run)
            # State that one launch leaves for the next shows only when they run back to back.
            for call in sets[-1]:
                if not call.accumulates:
                    check(call, timer, " in a replay")
        self.results.append(result)
        self.timers.append((result, lambda: timer() / len(turns)))
        return result

    def result(self, impl: str, us: float | None = None) -> Result:
        return Result(self.case.name, impl, us, self.problem.flops, self.problem.bytes)

    def captured(self, run: Callable[[], None]) -> Callable[[], float]:
        self.graphs.append(TimedGraph(run, self.graphs[0] if self.graphs else None))
        return self.graphs[-1].replay_us

    def finish(self) -> list[Result]:
        rounds = ROUNDS if self.job.device != "cpu" else DISCARDED + 1
        timers, samples = self.timers, defaultdict[str, list[float]](list)
        for first in range(rounds):
            if first == TRIAL_ROUNDS:
                timers = [(result, timer) for result, timer in timers if self.is_close(result)]
            # Each round starts one further on, so that nobody always runs first.
            for turn in range(first, first + len(timers)):
                result, timer = timers[turn % len(timers)]
                self.supervisor.send(result.impl)
                samples[result.impl].append(timer())
                if first >= DISCARDED:
                    result.us = statistics.median(samples[result.impl][DISCARDED:])
        self.supervisor.send(None)
        if any(LIMIT in target.rivals for target in self.case.targets):
            name = torch.cuda.get_device_name() if self.job.device == "cuda" else "CPU"
            self.results.append(self.result(LIMIT, self.problem.limit_us(name)))
        return self.results

    def is_close(self, result: Result) -> bool:
        """To the best of its library's variants, which are named `library:variant`."""
        library, colon, _ = result.impl.partition(":")
        right = [one for one in self.results if not one.problem]
        times = [one.us for one in right if one.us and one.impl.startswith(f"{library}:")]
        return not (colon and times and result.us) or result.us <= HOPELESS * min(times)


def _host_us(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e6


def _measure(job: Job, case: Case, supervisor: Connection) -> list[Result]:
    problem = make_problem(case, torch.device(job.device), rotated=job.device != "cpu")
    measurement = Measurement(job, case, problem, supervisor)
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
        if torch.cuda.memory_reserved() > MOST_CACHED_BYTES:
            torch.cuda.empty_cache()
