"""The time and the memory of the experts' forward and backward pass: moekit's FP8 against BF16.

The routes are given, and every gradient is computed: of the hidden states, the routing weights and
the experts. moekit's time includes quantizing the weights, as if every pass were a whole step. No
time counts unless its gradients agree with those of a plain FP32 loop over the experts.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from moekit.training import TrainableExperts

# From the hidden states, the ids, the routing weights and the two parameters.
Layer = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]

# Experts, top-k, hidden size and the width of an expert.
SHAPES = {
    "qwen3-30b": (128, 8, 2048, 768),
    "dsv3-tp8": (256, 8, 7168, 256),
    "small": (8, 2, 256, 128),
}
# The relative L2 error allowed to a gradient. E4M3 costs up to 3.6% at each of five roundings.
BF16_ERROR, FP8_ERROR = 0.02, 0.081
ROUNDS = 15


class Result(NamedTuple):
    error: float
    milliseconds: float
    saved_bytes: int
    peak_bytes: int


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES][:2])
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--no-compile", action="store_true", help="leaves out the compiled peer")
    parser.add_argument("--kernels", action="store_true", help="lists moekit's kernels' times")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; `--device cpu --shapes small` tries the program")
    return options


def looped(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    x = x.float()
    out = torch.zeros_like(x)
    for expert, (inward, outward) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        tokens, choices = torch.where(ids == expert)
        gate, up = (x[tokens] @ inward.float().T).chunk(2, 1)
        results = (silu(gate) * up) @ outward.float().T
        out.index_add_(0, tokens, results * weights[tokens, choices, None])
    return out


def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sorted row's slot, each slot's row, and where each expert's rows end."""
    in_order, slots = ids.flatten().sort()
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=ids.device))
    every = torch.arange(experts, device=ids.device, dtype=ids.dtype)
    return slots, rows, torch.searchsorted(in_order, every, right=True, out_int32=True)


def sorted_experts(
    x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, order: tuple[Tensor, Tensor, Tensor]
) -> Tensor:
    """Weights the narrow activations and not the results, which is faster and saves less."""
    (slots, rows, ends), top_k = order, weights.shape[1]
    gate, up = torch._grouped_mm(x.index_select(0, slots // top_k), gate_up.mT, ends).chunk(2, 1)
    factors = weights.flatten().index_select(0, slots).to(x.dtype)[:, None]
    results = torch._grouped_mm(silu(gate) * up * factors, down.mT, ends)
    return results.index_select(0, rows).view(-1, top_k, x.shape[1]).sum(1)


def grouped(run: Callable[..., Tensor]) -> Layer:
    return lambda x, ids, weights, a, b: run(x, weights, a, b, sort(ids, len(a)))


def sonic(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    run: Any = import_module("sonicmoe.functional").moe_general_routing_inputs
    swiglu = import_module("sonicmoe.enums").ActivationType.SWIGLU
    tokens = torch.arange(ids.numel(), device=x.device, dtype=torch.int32) // ids.shape[1]
    routes = weights.flatten(), tokens, ids.flatten()
    experts = gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None, len(down)
    stream = torch.cuda.current_stream().cuda_stream
    out: Tensor = run(x, *routes, *experts, stream, swiglu, concat_layout=True)[0]
    return out


def ours(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    for parameter in (gate_up, down):
        # Any write makes it quantize the whole parameter again.
        parameter.detach()[0, 0, :1].mul_(1)
    out: Tensor = TrainableExperts(gate_up, down)(x, ids, weights)
    return out


def six_gemms(
    x: Tensor, ids: Tensor, _: Tensor, gate_up: Tensor, down: Tensor
) -> Callable[[], object]:
    ends, a, b = sort(ids, len(down))[2], gate_up.detach(), down.detach()
    wide, narrow, both = (x.new_empty(ids.numel(), n).normal_() for n in (*b.shape[1:], a.shape[1]))
    pairs = (wide, a.mT), (narrow, b.mT), (wide, b), (wide.T, narrow), (both, a), (both.T, wide)
    return lambda: [torch._grouped_mm(left, right, ends).shape for left, right in pairs]


def milliseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median. A GPU rests before each call, and is held until the host has queued all of it."""

    def once() -> float:
        if device.type != "cuda":
            began = time.perf_counter()
            call()
            return 1e3 * (time.perf_counter() - began)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(20_000_000)
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return statistics.median(once() for _ in range(ROUNDS))


def gradients(layer: Layer, inputs: Inputs, given: Tensor) -> tuple[Tensor, ...]:
    out = layer(*inputs)
    return torch.autograd.grad(out, [it for it in inputs if it.requires_grad], given.to(out.dtype))


def saved_bytes(layer: Layer, inputs: Inputs) -> int:
    """What autograd keeps for the backward pass, but for the parameters."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(*inputs)
    parameters = [it.untyped_storage() for it in inputs[3:]]
    return sum(size for storage, size in storages.items() if storage not in parameters)


def measure(layer: Layer, inputs: Inputs, given: Tensor, exact: tuple[Tensor, ...]) -> Result:
    pairs = zip(gradients(layer, inputs, given), exact, strict=True)
    error = torch.stack([(a - b).float().norm() / b.float().norm() for a, b in pairs]).max().item()
    del pairs
    peak = 0
    if given.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients(layer, inputs, given)
        peak = torch.cuda.max_memory_allocated() - before
    elapsed = milliseconds(lambda: gradients(layer, inputs, given), given.device)
    return Result(error, elapsed, saved_bytes(layer, inputs), peak)


def compare(shape: str, options: argparse.Namespace) -> bool:
    """Prints a row for each implementation. Returns whether moekit was right and had a peer."""
    (experts, top_k, hidden, width), tokens = SHAPES[shape], options.tokens
    with options.device:
        x, given = (torch.randn(tokens, hidden, dtype=torch.bfloat16) for _ in range(2))
        logits, ids = torch.randn(tokens, experts).topk(top_k)
        gate_up, down = (
            torch.nn.Parameter(torch.empty(experts, n, k, dtype=x.dtype).normal_(std=k**-0.5))
            for n, k in ((2 * width, hidden), (hidden, width))
        )
    inputs = x.requires_grad_(), ids.int(), logits.softmax(1).requires_grad_(), gate_up, down
    exact, results = gradients(looped, inputs, given), {}
    layers: dict[str, Layer] = {"torch eager": grouped(sorted_experts), "SonicMoE": sonic}
    if not options.no_compile:
        layers["torch compiled"] = grouped(torch.compile(sorted_experts, dynamic=False))
    print(f"{shape}, {tokens} tokens")
    for name, layer in (layers | {"moekit": ours}).items():
        try:
            result = measure(layer, inputs, given, exact)
        except Exception as failure:
            if name == "moekit":
                raise
            print(f"  {name:16} cannot run: {str(failure).partition(chr(10))[0]:.90}")
            continue
        figures = "WRONG"
        if result.error <= (FP8_ERROR if name == "moekit" else BF16_ERROR):
            results[name], figures = result, f"{result.milliseconds:8.2f} ms"
        memory = f"saves {result.saved_bytes / 2**20:.1f} MiB"
        memory += f", peaks at {result.peak_bytes / 2**20:.0f} MiB" * given.is_cuda
        print(f"  {name:16} error {result.error:.3f} {figures}  {memory}")
    peers = [result for name, result in results.items() if name.startswith("torch")]
    if not peers or "moekit" not in results:
        return False
    print(f"  {'six BF16 GEMMs':28} {milliseconds(six_gemms(*inputs), options.device):8.2f} ms")
    speed = min(peer.milliseconds for peer in peers) / results["moekit"].milliseconds
    share = results["moekit"].saved_bytes / min(peer.saved_bytes for peer in peers)
    print(f"  moekit has {speed:.2f} times PyTorch's best speed, and saves {share:.0%} as much")
    if options.kernels:
        with torch.profiler.profile() as profile:
            gradients(ours, inputs, given)[0].sum().item()
        print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=24))
    return True


def main() -> int:
    options = parse_arguments()
    torch.manual_seed(0)
    passed = [compare(shape, options) for shape in options.shapes]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
