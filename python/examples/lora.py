"""Trains LoRA on a model's attention, with its own experts and then through moekit's frozen ones.

Both runs start from the same adapters, and take every step on the same short text.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moekit.transformers import replace_moe_blocks


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--formats", nargs="+", default=["fp8"])
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("prose.txt"))
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--share", type=float, default=0.9, help="fail below this share of the original's gain"
    )
    return parser.parse_args()


def train(format: Any, tokens: torch.Tensor, options: argparse.Namespace) -> float:
    """Prints the loss before each step and after the last. Returns how far it fell."""
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    model.to(options.device)
    if format is not None:
        replace_moe_blocks(model, format)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=2e-3)
    losses = []
    for step in range(options.steps + 1):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        losses.append(loss.item())
        if step < options.steps:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    print(f"{format or 'original':8}", *(f"{loss:.3f}" for loss in losses), flush=True)
    return float(losses[0] - losses[-1])


def main() -> int:
    options = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    tokens = tokens[:, : options.tokens].to(options.device)
    original, *ours = (train(format, tokens, options) for format in [None, *options.formats])
    return int(not all(gain >= options.share * original > 0 for gain in ours))


if __name__ == "__main__":
    sys.exit(main())
