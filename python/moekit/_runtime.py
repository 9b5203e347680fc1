"""Devices, and control over the choice of kernel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from . import _native


@dataclass(frozen=True)
class DeviceInfo:
    """A device, or the reason that it cannot be used."""

    id: str
    """Such as "cpu", "cuda:0" or "rocm:1"."""
    problem: str | None = None
    """Why it cannot be used. The fields below are then None."""
    name: str | None = None
    architecture: str | None = None
    compute_units: int | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class PlanInfo:
    """The kernel that ran an op."""

    op: str
    kernel: str
    alternatives: list[str]
    """Every kernel of the device that can run the same problem, the preferred one first."""
    workspace_bytes: int
    explanation: str
    """Why that kernel was chosen, as text for people."""


def backends() -> list[str]:
    """The backends that this build has, out of "cuda", "rocm" and "cpu"."""
    return _native.backends()


def devices() -> list[DeviceInfo]:
    """Every device in order of preference, with the reason for each that cannot be used."""
    return [DeviceInfo(**fields) for fields in _native.devices()]


def last_plan() -> PlanInfo | None:
    """How this thread's latest op was planned, or None before the first."""
    fields = _native.last_plan()
    return None if fields is None else PlanInfo(*fields)


@contextmanager
def force_kernel(name: str) -> Iterator[None]:
    """Runs this thread's ops with one of `PlanInfo.alternatives`. Names may change by release."""
    previous = _native.swap_forced_kernel(name)
    try:
        yield
    finally:
        _native.swap_forced_kernel(previous)


def max_compute_units() -> int | None:
    """The limit that `set_max_compute_units` set."""
    return _native.max_compute_units()


def set_max_compute_units(units: int | None) -> None:
    """Keeps the process's GPU GEMMs to this many multiprocessors. None lifts the limit."""
    if units is not None and units < 1:
        raise ValueError(f"`units` must be at least 1 or None, but got {units}")
    _native.set_max_compute_units(units or 0)


def batch_invariant() -> bool:
    """What `set_batch_invariant` set. It starts out False."""
    return _native.batch_invariant()


def set_batch_invariant(invariant: bool) -> None:
    """Whether the process uses only kernels that give a token the same bits in any batch.

    On a GPU that is slower for block-FP8 GEMMs with few rows and for layers with few tokens. It
    changes nothing else. A graph keeps the kernels that it was captured with.
    """
    _native.set_batch_invariant(invariant)
