"""Settings for the whole process."""

from collections.abc import Sequence

import torch

from .._runtime import devices, max_compute_units, set_max_compute_units

__all__ = [
    "get_num_sms",
    "get_pdl",
    "get_tc_util",
    "set_block_size_multiple_of",
    "set_ignore_compile_dims",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
]


def set_num_sms(new_num_sms: int) -> None:
    """`moekit.set_max_compute_units`, where 0 lifts the limit."""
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
    """Has no effect: launches always overlap their predecessors."""


def get_pdl() -> bool:
    """Always true."""
    return True


def set_tc_util(new_tc_util: int) -> None:
    """Has no effect: tensor cores are never throttled."""


def get_tc_util() -> int:
    """Always 100."""
    return 100


def set_ignore_compile_dims(new_value: bool) -> None:
    """Has no effect: nothing is compiled at run time."""


def set_block_size_multiple_of(new_value: int | Sequence[int]) -> None:
    """Has no effect: groups need no alignment to a tile."""
