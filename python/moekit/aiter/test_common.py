"""What AITER's tests measure with."""

import functools
import inspect
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from . import logger

__all__ = ["benchmark", "checkAllclose", "run_perftest"]

_P = ParamSpec("_P")
_T = TypeVar("_T")

# Calls take turns on copies of small arguments, up to this much, so that none is found in a cache.
_ROTATED_BYTES = 512 << 20


def benchmark() -> Callable[[Callable[_P, dict[str, Any] | None]], Callable[_P, dict[str, Any]]]:
    """Makes a test return one row of a table: its arguments, then what it returned."""

    def decorate(test: Callable[_P, dict[str, Any] | None]) -> Callable[_P, dict[str, Any]]:
        @functools.wraps(test)
        def run(*args: _P.args, **kwargs: _P.kwargs) -> dict[str, Any]:
            given = inspect.signature(test).bind(*args, **kwargs)
            given.apply_defaults()
            return {**given.arguments, **(test(*args, **kwargs) or {})}

        return run

    return decorate


def checkAllclose(
    a: Tensor, b: Tensor, rtol: float = 1e-2, atol: float = 1e-2, msg: str = ""
) -> float:
    """The share of elements that are not close, which is logged unless it is 0."""
    wrong = int((~torch.isclose(a, b, rtol=rtol, atol=atol)).sum())
    if wrong:
        logger.warning("%s: %d of %d elements are not close", msg, wrong, a.numel())
    return wrong / a.numel() if wrong else 0.0


def run_perftest(
    func: Callable[..., _T],
    *args: Any,
    num_iters: int = 101,
    num_warmup: int = 2,
    needTrace: bool = False,
    **kwargs: Any,
) -> tuple[_T, float]:
    """The result of `func`, and the mean microseconds of calls that are queued back to back.

    `needTrace` makes further calls under PyTorch's profiler, which writes to `./aiter_logs`.
    """
    if num_iters < 1:
        raise ValueError(f"run_perftest: `num_iters` must be at least 1, but got {num_iters}")
    tensors = [argument for argument in args if isinstance(argument, Tensor)]
    on_gpu = any(tensor.is_cuda for tensor in tensors)
    copies = min(num_iters, _ROTATED_BYTES // max(1, sum(tensor.nbytes for tensor in tensors)))
    turns = [args]
    while len(turns) < copies:
        turns.append(tuple(item.clone() if isinstance(item, Tensor) else item for item in args))

    def call(times: int) -> float:
        began = time.perf_counter()
        for turn in range(times):
            func(*turns[turn % len(turns)], **kwargs)
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    result = func(*args, **kwargs)
    call(num_warmup)
    microseconds = call(num_iters) / num_iters * 1e6
    if needTrace:
        folder = Path("aiter_logs", f"gpu_id_{torch.cuda.current_device() if on_gpu else 'none'}")
        with torch.profiler.profile(
            on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder))
        ):
            call(num_iters)
    return result, microseconds
