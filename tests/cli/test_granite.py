"""A real model on real text. It downloads 2.7 GB from huggingface.co, once."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer
from twins import block_of, errors

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = (0, 12)
TEXT = (
    "A mixture of experts sends each token to a few of its many feed-forward networks, so a model "
    "can hold far more parameters than it uses for any one word. The router scores every expert, "
    "keeps the best eight, and adds up their answers in proportion to those scores."
)
# Relative L2 error of the whole output and of the worst token, by weight format and layer.
LIMITS = {
    "fp8": {0: (0.06, 0.10), 12: (0.06, 0.10)},
    "mxfp8": {0: (0.044, 0.063), 12: (0.065, 0.10)},
    "mxfp4": {0: (0.138, 0.179), 12: (0.20, 0.274)},
    "bf16": dict.fromkeys(LAYERS, (0.008, 0.012)),
}
# With activations that are not quantized, these must do as well as the formats of their size.
LIMITS |= {"fp8_row": LIMITS["fp8"], "nvfp4": LIMITS["mxfp4"], "int4": LIMITS["mxfp4"]}


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])


@pytest.fixture(scope="module")
def recorded(folder):
    """The BF16 input of each layer's block, and what transformers makes of it in float32."""
    depth = max(LAYERS) + 1
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, num_hidden_layers=depth, experts_implementation="eager"
    )
    records = {}
    for layer in LAYERS:

        def record(_, arguments, output, layer=layer):
            records[layer] = ({"hidden_states": arguments[0][0].bfloat16()}, output[0].clone())

        block = block_of(model, layer)
        block.register_forward_pre_hook(lambda _, arguments: arguments[0].bfloat16().float())
        block.register_forward_hook(record)
    with torch.no_grad():
        model.model(**AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt"))
    return records


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("weights", LIMITS)
def test_matches_transformers(moekit, folder, recorded, weights, layer):
    inputs, expected = recorded[layer]
    whole, worst = errors(moekit.moe(folder, inputs, "--weights", weights, layer=layer), expected)
    print(f"relative L2 error {whole:.4f}, worst token {worst:.4f}")
    whole_limit, worst_limit = LIMITS[weights][layer]
    assert whole < whole_limit
    assert worst < worst_limit
