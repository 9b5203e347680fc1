"""What AITER's tests measure with."""

import functools
import inspect
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..deep_gemm.testing import bench
from . import logger

__all__ = ["benchmark", "checkAllclose", "run_perftest"]

_P = ParamSpec("_P")
_T = TypeVar("_T")

# Calls take turns on copies of small arguments, up to this much, so that none is found in a cache.
_ROTATED_BYTES = 512 << 20
_TOLERATED = 0.05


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
    a: Tensor,
    b: Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-2,
    tol_err_ratio: float | str = _TOLERATED,
    msg: str = "",
    printNum: int = 8,
    printLog: bool = True,
    max_abs_delta: float | None = None,
    catastrophic_check: bool = False,
) -> float:
    """The share of the elements of `a` that are not close to `b`'s.

    Args:
        tol_err_ratio: A larger share is logged as "failed", and any other but 0 as "warning". Text
            in this place is taken for `msg`.
        printNum: How many pairs the log shows.
        printLog: Without it nothing is logged or raised, and a catastrophe in a tolerated share
            returns 1.
        max_abs_delta: A larger difference is a catastrophe, which raises AssertionError.
        catastrophic_check: Without `max_abs_delta`, a catastrophe is any value that is not finite,
            or a difference above half of `b`'s largest magnitude and above 0.5.
    """
    if isinstance(tol_err_ratio, str):
        msg = tol_err_ratio
        tol_err_ratio = _TOLERATED
    a, b = torch.broadcast_tensors(a, b)
    wrong = ~torch.isclose(a, b, rtol=rtol, atol=atol)
    count = int(wrong.sum())
    if not count:
        return 0.0
    share, ours, theirs = count / a.numel(), a[wrong].double(), b[wrong].double()
    largest = (ours - theirs).abs().max().item()
    if max_abs_delta is not None:
        catastrophe = not largest <= max_abs_delta
    else:
        catastrophe = catastrophic_check and _is_far_off(a, b, largest)
    if not printLog:
        return 1.0 if catastrophe and share < tol_err_ratio else share
    verdict = "catastrophic" if catastrophe else "failed" if share > tol_err_ratio else "warning"
    pairs = list(zip(ours[:printNum].tolist(), theirs[:printNum].tolist(), strict=True))
    report = f"{count} of {a.numel()} elements are not close, by up to {largest:g}: {pairs}"
    logger.warning("%s: %s: %s", msg, verdict, report)
    if catastrophe:
        raise AssertionError(f"{msg}: catastrophic: {report}")
    return share


def _is_far_off(a: Tensor, b: Tensor, difference: float) -> bool:
    if not (a.isfinite().all() and b.isfinite().all()):
        return True
    return b.is_floating_point() and difference > max(b.abs().max().item(), 1) / 2


def run_perftest(
    func: Callable[..., _T],
    *args: Any,
    num_iters: int = 101,
    num_warmup: int = 2,
    testGraph: bool = False,
    num_rotate_args: int = 0,
    needTrace: bool = False,
    use_cuda_event: bool = False,
    **kwargs: Any,
) -> tuple[_T, float]:
    """The result of `func`, and the mean microseconds of calls that are queued back to back.

    Args:
        testGraph: Times a replay of the calls as one graph, which leaves out the host. GPUs only.
        num_rotate_args: How many copies of `args` take turns. By default those that fit in 512 MiB.
        needTrace: Makes further calls under PyTorch's profiler, which writes to `./aiter_logs`.
        use_cuda_event: Times with the GPU's clock instead of the host's. GPUs only.
    """
    if num_iters < 1:
        raise ValueError(f"run_perftest: `num_iters` must be at least 1, but got {num_iters}")
    result = func(*args, **kwargs)
    tensors = [argument for argument in args if isinstance(argument, Tensor)]
    # A function with no tensors among its arguments may hold its own.
    on_gpu = any(it.is_cuda for it in tensors) if tensors else torch.cuda.is_initialized()
    for name, asked in ("testGraph", testGraph), ("use_cuda_event", use_cuda_event):
        if asked and not on_gpu:
            raise NotImplementedError(f"run_perftest: `{name}` needs tensors on a GPU")
    fitting = _ROTATED_BYTES // max(1, sum(tensor.nbytes for tensor in tensors))
    turns = [args]
    while len(turns) < min(num_iters, num_rotate_args if num_rotate_args > 0 else fitting):
        turns.append(tuple(item.clone() if isinstance(item, Tensor) else item for item in args))

    def calls(times: int = num_iters) -> None:
        for turn in range(times):
            func(*turns[turn % len(turns)], **kwargs)

    calls(num_warmup)
    timed: Callable[[], None] = calls
    if testGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            calls()
        timed = graph.replay
        timed()  # The first replay uploads the graph.
    seconds = (
        bench(timed, num_warmups=0, num_tests=1) if use_cuda_event else _host_seconds(timed, on_gpu)
    )
    if needTrace:
        folder = Path("aiter_logs", f"gpu_id_{torch.cuda.current_device() if on_gpu else 'none'}")
        with torch.profiler.profile(
            on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder))
        ):
            _host_seconds(calls, on_gpu)
    return result, seconds / num_iters * 1e6


def _host_seconds(work: Callable[[], None], on_gpu: bool) -> float:
    if on_gpu:
        torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - began
