"""Settings for the whole process."""

from collections.abc import Sequence

import torch

from .. import _native
from .._runtime import (
    batch_invariant,
    devices,
    max_compute_units,
    set_batch_invariant,
    set_max_compute_units,
)

__all__ = [
    "get_compile_mode",
    "get_deterministic_algorithms",
    "get_num_sms",
    "get_pdl",
    "get_tc_util",
    "set_block_size_multiple_of",
    "set_compile_mode",
    "set_ignore_compile_dims",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
    "use_deterministic_algorithms",
]

_compile_mode = 0


def set_num_sms(new_num_sms: int) -> None:
    """`moekit.set_max_compute_units`, where 0 lifts the limit."""
    if new_num_sms and new_num_sms < 0:
        raise ValueError(f"deep_gemm: `new_num_sms` must not be negative, but got {new_num_sms}")
    set_max_compute_units(new_num_sms or None)


def get_num_sms() -> int:
    """That limit, or else all that the current device has."""
    limit = max_compute_units()
    if limit is not None:
        return limit
    if torch.cuda.is_available():
        return int(torch.cuda.get_device_properties("cuda").multi_processor_count)
    return devices()[-1].compute_units or 1


def set_pdl(new_enable_pdl: bool) -> None:
    """Whether any of moekit's launches may overlap the one before it. They may at first."""
    _native.set_pdl(bool(new_enable_pdl))


def get_pdl() -> bool:
    """What `set_pdl` set."""
    return _native.pdl()


def use_deterministic_algorithms(enabled: bool) -> None:
    """`moekit.set_batch_invariant`: whether a row gets the same bits in any batch. Off at first.

    The same call gives the same bits on every run either way.
    """
    set_batch_invariant(bool(enabled))


def get_deterministic_algorithms() -> bool:
    """What `use_deterministic_algorithms` or `moekit.set_batch_invariant` set."""
    return batch_invariant()


def set_compile_mode(new_compile_mode: int) -> None:
    """In mode 1 the GEMMs only compile, which here is to do nothing. In mode 0 they run."""
    global _compile_mode
    if new_compile_mode not in (0, 1):
        rule = "`new_compile_mode` must be 0 or 1"
        raise ValueError(f"deep_gemm: {rule}, but got {new_compile_mode!r}")
    _compile_mode = int(new_compile_mode)


def get_compile_mode() -> int:
    """What `set_compile_mode` set."""
    return _compile_mode


def set_tc_util(new_tc_util: int) -> None:
    """Has no effect: tensor cores are never throttled."""


def get_tc_util() -> int:
    """Always 100."""
    return 100


def set_ignore_compile_dims(new_value: bool) -> None:
    """Has no effect: nothing is compiled at run time."""


def set_block_size_multiple_of(new_value: int | Sequence[int]) -> None:
    """Has no effect: groups need no alignment to a tile."""
