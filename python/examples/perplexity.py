"""A model's perplexity on a text, and its answer to a question, before and after moekit.

prose.txt, the default text, was written by a language model for this check, so that no model
under test has memorized it.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moekit.transformers import replace_moe_blocks

QUESTION = "What is the capital of France? Answer in one sentence."


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    formats = ["fp8", "mxfp8", "mxfp4"]
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("prose.txt"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--within", type=float, help="fail if a perplexity moves by more percent")
    return parser.parse_args()


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    with torch.inference_mode():
        return math.exp(model(tokens, labels=tokens, use_cache=False).loss.item())


def answer(model: Any, tokenizer: Any) -> str:
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt.to(model.device), max_new_tokens=24, do_sample=False)
    return str(
        tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    )


def main() -> int:
    options = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8")
    tokens = tokenizer(text, return_tensors="pt").input_ids.to(options.device)
    print(f"{tokens.numel()} tokens of {options.text.name}")

    original, missed = None, False
    for format in options.formats:
        model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
        model.to(options.device)
        if original is None:
            original = perplexity(model, tokens)
            print(f"original {original:8.3f}")
        replace_moe_blocks(model, format)
        value = perplexity(model, tokens)
        change = 100 * (value / original - 1)
        print(f"{format:8} {value:8.3f} {change:+6.2f}%  {answer(model, tokenizer)!r}", flush=True)
        missed |= options.within is not None and not abs(change) <= options.within
        del model
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
