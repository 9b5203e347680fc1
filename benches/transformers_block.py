"""Times a randomly initialized Qwen3-30B-A3B MoE block: moekit's against transformers' own.

Each of transformers' experts implementations that runs here is timed in BF16, and moekit is
compared with the fastest. No time counts unless its output agrees with the float32 block's.
"""

import argparse
import copy
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.qwen3_moe import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from moekit.transformers import replace_moe_blocks

# Hidden size, width of an expert, experts and top-k.
FULL, SMALL = (2048, 768, 128, 8), (256, 128, 16, 4)
# The relative L2 error allowed to a token. Formats are given what rounding their operands costs.
LIMITS = {"bf16": 0.02, "fp8": 0.10, "mxfp8": 0.10, "mxfp4": 0.30}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--small", action="store_true", help="a block that a CPU runs quickly")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 1024, 4096])
    formats = ["fp8", "mxfp8", "mxfp4"]
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    parser.add_argument("--seconds", type=float, default=1.0, help="spent on each time")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; `--device cpu --small` tries the program without one")
    if min(options.tokens) < 1:
        parser.error("--tokens must be at least 1")
    return options


def random_block(hidden: int, width: int, experts: int, top_k: int) -> Any:
    sizes: dict[str, Any] = {"hidden_size": hidden, "moe_intermediate_size": width}
    sizes |= {"num_experts": experts, "num_experts_per_tok": top_k, "norm_topk_prob": True}
    block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**sizes, experts_implementation="eager"))
    for weight in block.requires_grad_(False).bfloat16().parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return block.eval()


def clearly_routed(exact: Any, count: int) -> Tensor:
    """Random tokens, without those whose experts would depend on rounding the logits to BF16."""
    top_k = exact.gate.top_k
    kept: list[Tensor] = []
    while sum(len(part) for part in kept) < count:
        tokens = (
            torch.randn(2 * count, exact.gate.hidden_dim).to(exact.gate.weight.device).bfloat16()
        )
        best = (tokens.float() @ exact.gate.weight.T).topk(top_k + 1).values
        kept.append(tokens[best[:, -2] - best[:, -1] > 2**-5])
    return torch.cat(kept)[None, :count]


def microseconds(call: Callable[[], object], device: torch.device, seconds: float) -> float:
    """The median over rounds of calls that are queued back to back. The host's time counts."""

    def run(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - began) / calls

    run(2)
    rounds = 5
    calls = max(1, round(seconds / rounds / run(1)))
    return statistics.median(run(calls) for _ in range(rounds)) * 1e6


def measure(
    block: Any, batches: list[tuple[Tensor, Tensor]], limit: float, seconds: float
) -> tuple[float, float | None]:
    """The worst token's error and, if that is within the limit, the time of a call."""
    errors = [(block(x) - exact).norm(dim=-1) / exact.norm(dim=-1) for x, exact in batches]
    error = torch.cat(errors).max().item()
    if not error <= limit:
        return error, None
    turns = itertools.cycle(x for x, _ in batches)
    return error, microseconds(lambda: block(next(turns)), errors[0].device, seconds)


def compare(original: Any, ours: dict[str, Any], batches: Any, seconds: float) -> bool:
    """Prints a row for each implementation. Returns whether moekit was right and had a peer."""
    times = {}
    for name in ["eager", *ALL_EXPERTS_FUNCTIONS]:
        original.experts.config._experts_implementation = name
        try:
            error, took = measure(original, batches, LIMITS["bf16"], seconds)
        except Exception as failure:  # noqa: BLE001  Each lacks hardware or memory in its own way.
            print(f"  transformers {name:12} cannot run: {str(failure).partition(chr(10))[0]:.90}")
            continue
        print(row(f"transformers {name}", error, took))
        if took is not None:
            times[name] = took
    best, right = min(times, key=lambda name: times[name], default=None), True
    for format, block in ours.items():
        error, took = measure(block, batches, LIMITS[format], seconds)
        ratio = f"  {times[best] / took:.2f} times the speed of {best}" if best and took else ""
        print(row(f"moekit {format}", error, took) + ratio)
        right &= took is not None
    return right and best is not None


def row(name: str, error: float, took: float | None) -> str:
    return f"  {name:25} error {error:.3f}  " + ("WRONG" if took is None else f"{took:10.1f} us")


def benchmark(options: argparse.Namespace) -> bool:
    sizes = SMALL if options.small else FULL
    with options.device:
        original = random_block(*sizes)
    exact, ours = copy.deepcopy(original).float(), {}
    for format in options.formats:
        holder = torch.nn.Sequential(copy.deepcopy(original))
        replace_moe_blocks(holder, format)
        ours[format] = holder[0]

    on_gpu = options.device.type == "cuda"
    device = torch.cuda.get_device_name(options.device) if on_gpu else "the CPU"
    print("hidden {}, width {}, {} experts, top-{}, on".format(*sizes), device)
    passed = True
    for tokens in options.tokens:
        print(f"{tokens} tokens")
        # Small batches take turns, or their few experts would stay in the GPU's cache.
        inputs = [clearly_routed(exact, tokens) for _ in range(max(1, 32 // tokens))]
        batches = [(x, exact(x.float())) for x in inputs]
        passed &= compare(original, ours, batches, options.seconds)
    return passed


def main() -> int:
    options = parse_arguments()
    torch.manual_seed(0)
    with torch.no_grad():
        return int(not benchmark(options))


if __name__ == "__main__":
    sys.exit(main())
