"""What DeepGEMM's tests measure with."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

__all__ = ["bench", "calc_diff", "count_bytes", "get_arch_major"]

_Tensors: TypeAlias = "Tensor | Sequence[_Tensors] | None"


def calc_diff(x: Tensor, y: Tensor) -> float:
    """`|x - y|^2 / (|x|^2 + |y|^2)`, or 0 if both are all zeros. It hides local errors."""
    x, y = x.double(), y.double()
    energy = (x.square().sum() + y.square().sum()).item()
    return (x - y).square().sum().item() / energy if energy else 0.0


def count_bytes(*tensors: _Tensors) -> int:
    """The size of tensors in any nesting of sequences."""
    present = (item for item in tensors if item is not None)
    return sum(item.nbytes if isinstance(item, Tensor) else count_bytes(*item) for item in present)


def get_arch_major() -> int:
    """The current GPU's major compute capability."""
    return torch.cuda.get_device_capability()[0]


def bench(
    fn: Callable[[], object],
    num_warmups: int = 5,
    num_tests: int = 10,
    high_precision: bool = False,
) -> float:
    """The mean seconds of `fn` on the GPU. `high_precision` hides the time to launch it."""
    for _ in range(num_warmups):
        fn()
    if high_precision:
        torch.cuda._sleep(10_000_000)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(num_tests):
        fn()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / num_tests
