"""Trains a tiny MoE language model from scratch, with BF16 experts and with moekit's FP8 ones.

Both runs have the same initial weights and batches, FP32 parameters, and BF16 autocast. The model
reads bytes, and the text is the language reference that comes with Python.
"""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import moekit.transformers  # noqa: F401  It registers the implementation.

IMPLEMENTATIONS = {"BF16": "eager", "FP8": "moekit"}
BATCH, LENGTH, HELD_OUT, EVALUATIONS = 8, 64, 64, 12


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--chart", type=Path, help="draws both curves into this file")
    parser.add_argument("--within", type=float, default=2, help="the percent allowed at the end")
    return parser.parse_args()


def new_model(implementation: str) -> Any:
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        norm_topk_prob=True,
        router_aux_loss_coef=0.01,
        use_cache=False,
    )
    return AutoModelForCausalLM.from_config(config, experts_implementation=implementation)


def train(implementation: str, options: argparse.Namespace) -> dict[int, float]:
    """Returns the loss on text that it was not trained on, by step."""
    torch.manual_seed(options.seed)
    text = torch.tensor([*"".join(sorted(set(topics.values()))).encode()])
    pieces = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH)
    pieces = pieces[torch.randperm(len(pieces))].to(options.device)
    held_out, pieces = pieces[:HELD_OUT], pieces[HELD_OUT:]
    model = new_model(implementation).to(options.device)

    def loss(tokens: Tensor, is_balanced: bool) -> Any:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return model(tokens, labels=tokens, output_router_logits=is_balanced).loss

    def rate(step: int) -> float:
        return min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / options.steps))

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
    schedule, losses = torch.optim.lr_scheduler.LambdaLR(optimizer, rate), {}
    for step in range(1, options.steps + 1):
        batch = pieces[torch.arange(step * BATCH, (step + 1) * BATCH) % len(pieces)]
        loss(batch, is_balanced=True).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step == options.steps or step % max(options.steps // EVALUATIONS, 1) == 0:
            with torch.no_grad():
                losses[step] = loss(held_out, is_balanced=False).item()
            print(f"{implementation:7} step {step:4} {losses[step]:.4f}", flush=True)
    return losses


def draw(curves: dict[str, dict[int, float]], file: Path) -> None:
    from matplotlib import figure, rc_context

    axes = figure.Figure((6, 3.2), layout="constrained").subplots()
    for (name, losses), style in zip(curves.items(), ("o-", "x--"), strict=True):
        axes.plot([*losses], [*losses.values()], style, label=f"{name} experts")
    axes.set(xlabel="Step", ylabel="Held-out loss, nats per byte")
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        axes.figure.figure.savefig(file)


def main() -> int:
    options = parse_arguments()
    curves = {name: train(chosen, options) for name, chosen in IMPLEMENTATIONS.items()}
    change = 100 * (curves["FP8"][options.steps] / curves["BF16"][options.steps] - 1)
    print(f"FP8 ends {change:+.2f}% from BF16")
    if options.chart:
        draw(curves, options.chart)
    return int(not abs(change) <= options.within)


if __name__ == "__main__":
    sys.exit(main())
