"""Times expert parallelism against the same layer on one device, eagerly and in a CUDA graph.

By itself it runs one rank. Under `torchrun` each rank has a share of a random Qwen3-30B-A3B layer,
and tokens of its own. No time counts unless the output agrees with the local layer's.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from transformers_block import MODELS, ROUNDS, SMALL, microseconds

import moekit
from moekit.distributed import ExpertParallel
from moekit.nn import MoeLayer

# Another kernel may be chosen for another number of rows, and round the activations differently.
LIMIT = 0.05


def layers(hidden: int, width: int, count: int, top_k: int) -> tuple[MoeLayer, MoeLayer]:
    """The whole layer, which is the same on every rank, and this rank's shard."""
    torch.manual_seed(0)
    shapes = (width, hidden), (width, hidden), (hidden, width)
    gate, up, down = (torch.randn(count, n, k, dtype=torch.bfloat16) / k**0.5 for n, k in shapes)
    router = moekit.Router(torch.randn(count, hidden, dtype=torch.bfloat16) / hidden**0.5, top_k)
    first, end = (count * (dist.get_rank() + at) // dist.get_world_size() for at in (0, 1))
    held = moekit.quantize_experts(gate[first:end], up[first:end], down[first:end])
    whole = MoeLayer(moekit.quantize_experts(gate, up, down), router)
    return whole, MoeLayer(held, router, first_expert=first)


def captured(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


def compare(whole: MoeLayer, shard: MoeLayer, tokens: int, seconds: float) -> bool:
    x = torch.randn(tokens, whole.hidden, dtype=torch.bfloat16)
    fixed, expected = ExpertParallel(shard, capacity=tokens), whole(x).float()
    calls: dict[str, Callable[[], Tensor]] = {
        "local": partial(whole, x),
        "fixed capacity": partial(fixed, x),
        "waiting for the counts": partial(ExpertParallel(shard), x),
    }
    if x.is_cuda:
        # NCCL sets itself up in the first call, which cannot be captured.
        fixed(x)
        calls |= {f"{name}, in a graph": captured(calls[name]) for name in list(calls)[:2]}
    errors = {
        name: ((call() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
        for name, call in calls.items()
    }
    # Ranks have to make the same number of calls, which they would not by their own clocks.
    count = None if dist.get_world_size() == 1 else max(1, round(seconds / ROUNDS / 1e-3))
    times = microseconds(dict(calls), x.device, seconds, count)
    fixed.check_capacity()
    for name, error in errors.items() if dist.get_rank() == 0 else ():
        local = times["local, in a graph" if "graph" in name else "local"]
        result = f"{times[name]:9.1f} us  {times[name] / local:.2f} times the local layer's"
        print(f"{tokens:5} tokens  {name:28} {result if error <= LIMIT else 'WRONG'}")
    return all(error <= LIMIT for error in errors.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="a layer that a CPU runs quickly")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 1024])
    parser.add_argument("--seconds", type=float, default=1.0, help="spent on each time")
    options = parser.parse_args()
    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error(
                "PyTorch sees no GPU; `--device cpu --small` tries the program without one"
            )
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    torch.set_default_device(options.device)
    backend = "nccl" if options.device == "cuda" else "gloo"
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        if "RANK" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, Path(folder, "ranks").as_uri(), rank=0, world_size=1)
        whole, shard = layers(*SMALL if options.small else MODELS["qwen3"])
        torch.manual_seed(1 + dist.get_rank())
        passed = [compare(whole, shard, tokens, options.seconds) for tokens in options.tokens]
        dist.destroy_process_group()
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
