"""Fills the peers' caches of compiled kernels, which takes minutes if done one call at a time."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import torch
from cases import Case
from libraries import LIBRARIES
from problems import Call, make_problem


def _first_calls(library: str, impl: str | None, case: Case) -> list[Call]:
    builders = [build for name, build in LIBRARIES[library](case).items() if impl in (None, name)]
    inputs = make_problem(case, torch.device("cuda"), rotated=False).sets[0] if builders else None
    return [call for build in builders for call in build(inputs)]


def warm(library: str, impl: str | None, cases: list[Case], threads: int) -> None:
    """Errors are left for the measurement to meet again and report."""
    batches = groupby(cases, lambda case: case.family if threads > 1 else case.name)
    for _, batch in batches:
        with ThreadPoolExecutor(threads) as pool:
            for case in batch:
                try:
                    for call in _first_calls(library, impl, case):
                        pool.submit(call.run)
                except Exception as error:  # noqa: BLE001 - each library has exceptions of its own
                    print(f"warming {library} for {case.name}: {error!r:.200}", flush=True)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
