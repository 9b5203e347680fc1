"""Times the MX GEMM beside what limits it on Hopper: cuBLAS in BF16, or reading memory.

The shapes and the distributions are the defaults of `moekit bench mx`, which checks the results.
The last rows time FP8 by MXFP4 on the FP8 tensor cores, beside the block-FP8 GEMM.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from operands import FP8
from timing import DISCARDED, PAUSE_SECONDS, ROUNDS, TimedGraph

import moekit

SHAPES = [(32768, 16384, 8192), (16384, 16384, 16384), (2, 1 << 20, 16384), (2, 1 << 20, 8192)]
FOLDED_SHAPES = [(4096, 4096, 7168), (8192, 8192, 8192), (32768, 16384, 8192)]
DISTINCT_ROWS = 4096


def operand(
    rows: int, k: int, layout: Literal["shuffled_a", "shuffled_b"], *, fp4: bool
) -> moekit.Mx:
    """Uniform codes with scales of 2^(Binomial(21, 0.5) - 11). A block of rows is repeated."""
    distinct = min(rows, DISTINCT_ROWS)
    if fp4:
        codes = torch.randint(256, (distinct, k // 2), dtype=torch.uint8)
    else:
        codes = (12 * torch.rand(distinct, k) - 6).to(FP8)
    scales = (116 + torch.randint(2, (distinct, k // 32, 21)).sum(2)).byte()
    block = moekit.mx_shuffle(moekit.Mx(codes, scales), layout)
    times = rows // distinct
    whole = block.codes.view(torch.uint8).repeat(times, 1).view(codes.dtype)
    return moekit.Mx(whole, block.scales.repeat(times, 1), layout, (rows, k))


def interleaved_us(*calls: Callable[[], object]) -> list[float]:
    for call in calls:
        call()
    graphs = [TimedGraph(call) for call in calls]
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for graph, times in zip(graphs, samples, strict=True):
            time.sleep(PAUSE_SECONDS)
            times.append(graph.replay_us())
    return [statistics.median(times[DISCARDED:]) for times in samples]


def compare(m: int, n: int, k: int, *, fp4: bool) -> str:
    a = operand(m, k, "shuffled_a", fp4=False)
    b = operand(n, k, "shuffled_b", fp4=fp4)
    ours = partial(moekit.mx_gemm, a, b)
    if m > DISTINCT_ROWS:
        x, w = (torch.randn(rows, k, dtype=torch.bfloat16) for rows in (m, n))
        our_us, their_us = interleaved_us(ours, lambda: x @ w.T)
        rates, unit = [2 * m * n * k / us / 1e6 for us in (our_us, their_us)], "TFLOPS"
    else:
        data = torch.rand(1 << 30)
        our_us, their_us = interleaved_us(ours, data.sum)
        moved = b.codes.nbytes + b.scales.nbytes + 2 * m * n
        rates, unit = [moved / our_us / 1e6, data.nbytes / their_us / 1e6], "TB/s"
    case = f"a8w{4 if fp4 else 8} {m}x{n}x{k}"
    figures = f"{rates[0]:.4g} of {rates[1]:.4g} {unit}"
    return f"{case:26}{our_us:9.0f} us  {figures:24}{rates[0] / rates[1]:.2f}"


def compare_folded(m: int, n: int, k: int) -> str:
    x, w = (torch.randn(rows, k, dtype=torch.bfloat16) for rows in (m, n))
    a, fp8, fp4 = (
        moekit.quantize(x),
        moekit.quantize(w, "tile"),
        moekit.mx_quantize(w, "mxfp4", "shuffled_b"),
    )
    times = interleaved_us(
        partial(moekit.fp8_fp4_gemm, a, fp4, fp8_tensor_cores=True),
        partial(moekit.fp8_fp4_gemm, a, fp4),
        partial(moekit.gemm, a, fp8),
    )
    folded, in_bf16, limit = (2 * m * n * k / us / 1e6 for us in times)
    case, figures = f"folded {m}x{n}x{k}", f"{folded:.4g} of {limit:.4g} TFLOPS"
    return f"{case:26}{times[0]:9.0f} us  {figures:24}{folded / limit:.2f}  ({in_bf16:.4g} in BF16)"


if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())
    print(torch.cuda.get_device_name())
    for shape in SHAPES:
        for packed in (False, True):
            print(compare(*shape, fp4=packed), flush=True)
    for shape in FOLDED_SHAPES:
        print(compare_folded(*shape), flush=True)
