"""Tokens a second of a random Qwen3-30B-A3B with a few layers: stock transformers, and on moekit.

Each model is loaded from one saved checkpoint, as a user would. No figure counts unless the model's
logits agree with those of the stock one.
"""

import argparse
import sys
import tempfile
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers_block import MODELS, SMALL, microseconds

from moekit.transformers import replace_moe_blocks

STOCK = "grouped_mm", "eager"
# The relative L2 error of the median token's logits. A few tokens are routed to other experts.
LIMIT = 0.15


def save(folder: str, layers: int, small: bool) -> None:
    hidden, width, experts, top_k = SMALL if small else MODELS["qwen3"]
    config = Qwen3MoeConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        moe_intermediate_size=width,
        num_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=True,
        head_dim=hidden // 16,
        vocab_size=1000 if small else 151_936,
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def load(folder: str, device: torch.device) -> dict[str, Any]:
    def model(implementation: str) -> Any:
        loaded = AutoModelForCausalLM.from_pretrained(folder, experts_implementation=implementation)
        return loaded.to(device)

    models = {f"transformers {name}": model(name) for name in STOCK}
    models['experts_implementation="moekit"'] = model("moekit")
    models["replace_moe_blocks"] = model("eager")
    replace_moe_blocks(models["replace_moe_blocks"], "fp8")
    return models


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--small", action="store_true", help="a model that a CPU runs quickly")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--prompt", type=int, default=256, help="tokens of each prompt")
    parser.add_argument("--new", type=int, default=32, help="tokens that each generates")
    parser.add_argument("--seconds", type=float, default=2.0, help="spent on each time")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; `--device cpu --small` tries the program without one")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        with options.device:
            save(folder, options.layers, options.small)
        models = load(folder, options.device)

    passed = True
    for batch in options.batches:
        prompts = torch.randint(1000, (batch, options.prompt), device=options.device)
        lengths = {"min_new_tokens": options.new, "max_new_tokens": options.new}
        read = {name: partial(model, prompts, logits_to_keep=16) for name, model in models.items()}
        write = {
            name: partial(model.generate, prompts[:, :1], do_sample=False, **lengths)
            for name, model in models.items()
        }
        logits = {name: call().logits.float() for name, call in read.items()}
        times = [
            microseconds(dict(calls), options.device, options.seconds) for calls in (read, write)
        ]
        expected = logits[f"transformers {STOCK[0]}"]
        print(f"a batch of {batch}: tokens a second in the prompts, and generated")
        for name, got in logits.items():
            error = ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()
            counts = zip((options.prompt, options.new), times, strict=True)
            rates = "".join(f"{batch * count / time[name] * 1e6:12.0f}" for count, time in counts)
            print(f"  {name:34} error {error:.3f} {rates if error <= LIMIT else 'WRONG'}")
            passed &= error <= LIMIT
    return int(not passed)


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
