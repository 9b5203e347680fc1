"""Times a randomly initialized MoE block of a released model: moekit's against transformers' own.

Each of transformers' experts implementations that runs here is timed in BF16, and on a CPU also in
FP32. moekit is compared with the fastest. All of them take turns, so that a busy machine slows
each alike. No time counts unless its output agrees with the float32 block's.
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
from transformers.models.granitemoe import GraniteMoeConfig
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE
from transformers.models.qwen3_moe import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from moekit.transformers import replace_moe_blocks

Call = Callable[[], object]
# Each input, and the float32 block's output for it.
Batches = list[tuple[Tensor, Tensor]]

# Hidden size, width of an expert, experts and top-k, of Qwen3-30B-A3B and Granite 3.1 1B-A400M.
MODELS = {"qwen3": (2048, 768, 128, 8), "granite": (1024, 512, 32, 8)}
SMALL = (256, 128, 16, 4)
# The relative L2 error allowed to a token. Formats are given what rounding their operands costs.
LIMITS = {"fp32": 0.02, "bf16": 0.02, "fp8": 0.10, "mxfp8": 0.10, "mxfp4": 0.30}
# `batched_mm` copies an expert's weights for each slot. A GPU refuses a copy that does not fit, but
# the host would end the process.
LARGEST_HOST_COPY = 2 << 30
ROUNDS = 9


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--model", choices=MODELS, default="qwen3")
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


def random_block(model: str, hidden: int, width: int, experts: int, top_k: int) -> Any:
    sizes: dict[str, Any] = {"hidden_size": hidden, "num_experts_per_tok": top_k}
    block: torch.nn.Module
    if model == "granite":
        sizes |= {"intermediate_size": width, "num_local_experts": experts}
        block = GraniteMoeMoE(GraniteMoeConfig(**sizes, experts_implementation="eager"))
    else:
        sizes |= {"moe_intermediate_size": width, "num_experts": experts, "norm_topk_prob": True}
        block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**sizes, experts_implementation="eager"))
    for weight in block.requires_grad_(False).bfloat16().parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return block.eval()


def router_of(block: Any) -> Any:
    return block.router if isinstance(block, GraniteMoeMoE) else block.gate


def clearly_routed(router: Any, count: int) -> Tensor:
    """Random tokens, without those whose experts would depend on rounding the logits to BF16."""
    kept: list[Tensor] = []
    while sum(len(part) for part in kept) < count:
        tokens = torch.randn(2 * count, router.weight.shape[1]).to(router.weight.device).bfloat16()
        best = (tokens.float() @ router.weight.T).topk(router.top_k + 1).values
        kept.append(tokens[best[:, -2] - best[:, -1] > 2**-5])
    return torch.cat(kept)[None, :count]


def microseconds(
    calls: dict[str, Call], device: torch.device, seconds: float, count: int | None = None
) -> dict[str, float]:
    """The median over rounds of calls that are queued back to back. The host's time counts.

    `count` fixes the calls of a round, which otherwise share `seconds`.
    """

    def run(call: Call, count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - began) / count

    rounds: dict[str, list[float]] = {name: [] for name in calls}
    probes = {name: run(call, 1) for name, call in calls.items()}
    for turn in range(ROUNDS):
        for name, probe in probes.items():
            # A call that outlasts the whole budget by itself gets only one round.
            if count or probe < seconds or turn == 0:
                repeats = count or max(1, round(seconds / ROUNDS / probe))
                rounds[name].append(run(calls[name], repeats))
    return {name: statistics.median(times) * 1e6 for name, times in rounds.items()}


def check(block: Callable[[Tensor], Tensor], batches: Batches) -> tuple[float, Call]:
    """The worst token's error, and a call that takes the batches in turn."""
    errors = [(block(x) - exact).norm(dim=-1) / exact.norm(dim=-1) for x, exact in batches]
    turns = itertools.cycle(x for x, _ in batches)
    return torch.cat(errors).max().item(), lambda: block(next(turns))


def check_peer(block: Any, implementation: str, batches: Batches) -> tuple[float, Call]:
    weights, first = list(block.experts.parameters()), batches[0][0]
    copied = first.shape[1] * router_of(block).top_k * sum(each[0].nbytes for each in weights)
    if implementation == "batched_mm" and first.is_cpu and copied > LARGEST_HOST_COPY:
        raise MemoryError(f"it would copy {copied / 2**30:.0f} GiB of weights")

    def forward(x: Tensor) -> Any:
        block.experts.config._experts_implementation = implementation
        return block(x)

    return check(forward, [(x.to(weights[0].dtype), exact) for x, exact in batches])


def compare(peers: dict[str, Any], ours: dict[str, Any], batches: Batches, seconds: float) -> bool:
    """Prints a row for each implementation. Returns whether moekit was right and had a peer."""
    checked: dict[str, tuple[str, float, Call]] = {}
    implementations = [name for name in ["eager", *ALL_EXPERTS_FUNCTIONS] if name != "moekit"]
    for dtype, implementation in itertools.product(peers, implementations):
        name = f"transformers {implementation} {dtype}"
        try:
            checked[name] = dtype, *check_peer(peers[dtype], implementation, batches)
        except Exception as failure:  # noqa: BLE001  Each lacks hardware or memory in its own way.
            print(f"  {name:30} cannot run: {str(failure).partition(chr(10))[0]:.90}")
    theirs = set(checked)
    checked |= {f"moekit {kind}": (kind, *check(block, batches)) for kind, block in ours.items()}
    right = {name: call for name, (kind, error, call) in checked.items() if error <= LIMITS[kind]}
    times = microseconds(right, batches[0][0].device, seconds)
    best = min(theirs & set(times), key=lambda name: times[name], default=None)
    for name, (_, error, _) in checked.items():
        result = f"{times[name]:10.1f} us" if name in times else "WRONG"
        if best and name in times and name not in theirs:
            result += f"  {times[best] / times[name]:.2f} times the speed of {best}"
        print(f"  {name:30} error {error:.3f}  {result}")
    return best is not None and set(checked) - theirs <= set(times)


def benchmark(options: argparse.Namespace) -> bool:
    sizes = SMALL if options.small else MODELS[options.model]
    with options.device:
        original = random_block(options.model, *sizes)
    exact, ours = copy.deepcopy(original).float(), {}
    for format in options.formats:
        holder = torch.nn.Sequential(copy.deepcopy(original))
        replace_moe_blocks(holder, format)
        ours[format] = holder[0]

    on_gpu = options.device.type == "cuda"
    peers = {"bf16": original} if on_gpu else {"bf16": original, "fp32": copy.deepcopy(exact)}
    host = f"the CPU, with {torch.get_num_threads()} threads"
    device = torch.cuda.get_device_name(options.device) if on_gpu else host
    print("hidden {}, width {}, {} experts, top-{}, on".format(*sizes), device)
    passed = True
    for tokens in options.tokens:
        print(f"{tokens} tokens")
        # Small batches take turns, or their few experts would stay in the cache.
        inputs = [clearly_routed(router_of(exact), tokens) for _ in range(max(1, 32 // tokens))]
        batches = [(x, exact(x.float())) for x in inputs]
        passed &= compare(peers, ours, batches, options.seconds)
    return passed


def main() -> int:
    options = parse_arguments()
    torch.manual_seed(0)
    with torch.no_grad():
        return int(not benchmark(options))


if __name__ == "__main__":
    sys.exit(main())
