"""What transformers' own MoE blocks compute, in float32, and how far a result is from it."""

import inspect

import torch
from families import LAYER, Tiny
from transformers import AutoModelForCausalLM

# Attention is never run, so it is made as small as each family allows.
SMALL_ATTENTION = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "o_lora_rank": 16,
    "o_groups": 2,
    "index_n_heads": 2,
}


def block_of(model, layer):
    decoder = model.model.layers[layer]
    names = "block_sparse_moe", "feed_forward", "mlp"
    return next(getattr(decoder, name) for name in names if hasattr(decoder, name))


def run_block(block, inputs):
    arguments = [inputs["hidden_states"].float()[None]]
    if "input_ids" in inspect.signature(block.forward).parameters:
        arguments.append(inputs["input_ids"][None])
    with torch.no_grad():
        output = block(*arguments)
    return (output[0] if isinstance(output, tuple) else output).flatten(0, -2)


def load_twin(tiny, folder):
    config = {key: value for key, value in tiny.config.items() if key != "quantization_config"}
    # Kimi-K2 ships DeepSeek-V3's code under a name of its own.
    if config["model_type"] == "kimi_k2":
        config["model_type"] = "deepseek_v3"
    Tiny(SMALL_ATTENTION | config, tiny.prefix, tiny.twin).save(folder)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    block = block_of(model, LAYER)
    name = next(name for name, module in model.named_modules() if module is block)
    assert not report["unexpected_keys"]
    assert not [key for key in report["missing_keys"] if key.startswith(name)]
    return block


def errors(output, expected):
    """Relative L2 error of the whole output, and of the worst token."""
    assert output.shape == expected.shape
    difference = output.float() - expected
    worst = (difference.norm(dim=1) / expected.norm(dim=1)).max()
    return (difference.norm() / expected.norm()).item(), worst.item()
