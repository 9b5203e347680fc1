"""Times the host's part of an eager call of the layer, as a module and as a function.

On a GPU the host queues a short burst of calls and the clock stops before it waits for them, so a
time includes the launches and none of the kernels. The CPU backend works during the call, so there
only the rows with no tokens show the host's part. Each time is the median over the bursts.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch

import moekit
from moekit.nn import MoeLayer

HIDDEN, WIDTH, EXPERTS, TOP_K = 512, 256, 32, 8
# Few enough that their launches never fill the GPU's queue, which would make the host wait.
BURST = 50


def random_layer(format: Literal["fp8", "mxfp4"], shared: bool) -> MoeLayer:
    def experts(*count: int) -> moekit.Experts:
        gate, up = torch.randn(2, *count, WIDTH, HIDDEN) / HIDDEN**0.5
        down = torch.randn(*count, HIDDEN, WIDTH) / WIDTH**0.5
        return moekit.quantize_experts(gate, up, down, format)

    bias = torch.randn(EXPERTS) if shared else None
    router = moekit.Router(torch.randn(EXPERTS, HIDDEN).bfloat16(), TOP_K, correction_bias=bias)
    return MoeLayer(experts(EXPERTS), router, shared=experts() if shared else None)


def microseconds(call: Callable[[], object], device: torch.device, seconds: float) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        began = time.perf_counter()
        for _ in range(BURST):
            call()
        times.append((time.perf_counter() - began) / BURST)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return statistics.median(times) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    parser.add_argument("--tokens", nargs="+", type=int, help="0, and on a GPU also 1 and 16")
    parser.add_argument("--seconds", type=float, default=0.1, help="spent on each time")
    options = parser.parse_args()
    device = options.device
    on_gpu = device.type == "cuda"
    print(
        f"PyTorch {torch.__version__} on",
        torch.cuda.get_device_name(device) if on_gpu else "the CPU",
    )
    print("format  shared  tokens  MoeLayer us  moe_layer us  kernel")
    for format in ("fp8", "mxfp4"):
        for shared in (False, True):
            # Inside this block every PyTorch call is slower, so nothing is timed in it.
            with device:
                layer = random_layer(format, shared)
            for tokens in options.tokens or ([0, 1, 16] if on_gpu else [0]):
                x = torch.randn(1, tokens, HIDDEN, dtype=torch.bfloat16, device=device)
                function = partial(moekit.moe_layer, x[0], layer.experts, layer.router)
                calls = partial(layer, x), partial(function, shared=layer.shared)
                module, plain = (microseconds(call, device, options.seconds) for call in calls)
                plan = moekit.last_plan()
                row = f"{format:6}  {shared!s:6}  {tokens:6}  {module:11.1f}  {plain:12.1f}"
                print(row, "", plan and plan.kernel)


if __name__ == "__main__":
    main()
