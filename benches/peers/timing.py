"""Times work on a GPU as the replay of a CUDA graph."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

ROUNDS, DISCARDED = 13, 1
# Keeps a GPU off its power limit, where clocks depend on what ran before.
PAUSE_SECONDS = 0.004


class TimedGraph:
    """The events are inside the graph, since its launch takes up to tens of microseconds."""

    def __init__(self, run: Callable[[], object], sharing: TimedGraph | None = None) -> None:
        """The current stream is not the default one. Graphs that take turns may share memory."""
        self.graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        self.start, self.end = (
            torch.cuda.Event(enable_timing=True, external=True) for _ in range(2)
        )
        torch.cuda.synchronize()
        self.graph.capture_begin(sharing.graph.pool() if sharing else None)
        try:
            # The GPU is kept busy until the host has launched the rest.
            torch.cuda._sleep(400_000)
            self.start.record()
            run()
            self.end.record()
        finally:
            self.graph.capture_end()

    def replay_us(self) -> float:
        """Of the second of two replays. A first one is quicker if the graph before had the same
        kernels, as a peer's other mode does."""
        for _ in range(2):
            time.sleep(PAUSE_SECONDS)
            self.graph.replay()
            torch.cuda.synchronize()
        return float(self.start.elapsed_time(self.end)) * 1e3
