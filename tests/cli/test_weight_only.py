"""Formats that multiply BF16 activations, against transformers' block with the same values.

`publishers.py` reads the same packings from the tools that define them.
"""

import itertools
import json
from functools import partial

import families
import pytest
import torch
from quantizers import fp8, int4, nvfp4
from safetensors.torch import load_file
from test_families import UNROUNDED
from test_inspect import BY_ROW, INT4, agrees_with_a_load, groups
from test_models import agree
from twins import load_twin, run_block

EXPERT = "model.layers.1.mlp.experts.5.down_proj"
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def compressed(weights):
    return groups(("Linear", weights), ignore=["re:.*shared_experts"])


def gptq(group, **settings):
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": group}
    return scheme | {"modules_to_not_convert": ["shared_experts"]} | settings


# The experts are 192 wide, so the last group of 128 in a row of theirs is partial.
STORED = {
    "modelopt": ("nvfp4", nvfp4, {"quant_algo": "NVFP4", "ignore": ["*shared_experts*"]}),
    "nvfp4-packed": ("nvfp4", partial(nvfp4, divides=True), compressed(NVFP4)),
    "fp8-by-row": ("fp8_row", partial(fp8, block=(1, 256)), compressed(BY_ROW)),
    "int4": ("int4", partial(int4, symmetric=True, dtype=torch.bfloat16), compressed(INT4)),
    "int4-zero-points": (
        "int4",
        partial(int4, group=128, dtype=torch.float32),
        compressed(INT4 | {"group_size": 128, "symmetric": False}),
    ),
    "awq": ("int4", partial(int4, packing="awq", group=64), gptq(64, quant_method="awq")),
    "gptq": ("int4", partial(int4, packing="gptq", group=128), gptq(128)),
    "gptq-v2-by-row": (
        "int4",
        partial(int4, packing="gptq_v2", group=256),
        gptq(-1, checkpoint_format="gptq_v2"),
    ),
}


def stored(name, shared=None):
    _, quantize, scheme = STORED[name]
    routed = {"quantize": quantize, "scale": "weight_scale"}
    shared = {"quantize": shared}
    return families.deepseek_v3(routed=routed, shared=shared, quantization_config=scheme)


@pytest.mark.parametrize("name", STORED)
def test_codes_are_used_as_stored(moekit, tokens, tmp_path, name):
    tiny, format = stored(name), STORED[name][0]
    expected = run_block(load_twin(tiny, tmp_path / "twin"), tokens())
    folder = tiny.save(tmp_path / "model", shards=3)
    agree(moekit.moe(folder, tokens()), expected, UNROUNDED)
    layer = agrees_with_a_load(moekit, folder, "--device", "cpu")
    assert (layer["format"].split(",")[0], layer["shared"].split(",")[0]) == (format, "bf16")
    agree(moekit.moe(folder, tokens(), "--weights", "bf16"), expected, UNROUNDED)
    converted = [moekit.moe(it, tokens(), "--weights", "fp8") for it in (folder, tmp_path / "twin")]
    assert torch.equal(*converted)

    # The shared expert is quantized here, so INT4 has to hold two kinds of groups and scales.
    saved = moekit.quantize(folder, format, tmp_path / "saved")
    output = moekit.moe(folder, tokens(), "--weights", format)
    assert torch.equal(moekit.moe(saved, tokens()), output)
    agrees_with_a_load(moekit, saved, "--device", "cpu")


@pytest.mark.parametrize("name", ["modelopt", "awq", "gptq-v2-by-row"])
def test_saving_rounds_nothing(moekit, tokens, tmp_path, name):
    format, quantize, _ = STORED[name]
    tiny = stored(name, shared=quantize)
    saved = moekit.quantize(tiny.save(tmp_path / "model"), format, tmp_path / "saved")
    expected = run_block(load_twin(tiny, tmp_path / "twin"), tokens())
    agree(moekit.moe(saved, tokens()), expected, UNROUNDED)
    assert json.loads((saved / "config.json").read_text())["moekit_format"] == 2


@pytest.mark.parametrize(
    ("quantizers", "format"),
    [
        ([partial(fp8, block=(1, 256)), partial(fp8, block=(256, 256))], "Fp8Row"),
        ([partial(int4, group=64), partial(int4, symmetric=True, dtype=torch.bfloat16)], "Int4"),
        ([nvfp4, int4, None], "Bf16"),
    ],
)
def test_a_mixture_among_the_experts(moekit, tokens, tmp_path, quantizers, format):
    tiny = families.qwen3(None, quantization_config=None)
    tiny.tensors = {name: it for name, it in tiny.tensors.items() if ".experts." not in name}
    for index, quantize in zip(range(8), itertools.cycle(quantizers)):
        tiny.expert(f"experts.{index}", families.NAMED, 192, quantize=quantize)
    folder = tiny.save(tmp_path / "model")
    expected = run_block(load_twin(tiny, tmp_path / "twin"), tokens())
    agree(moekit.moe(folder, tokens()), expected, UNROUNDED)
    assert f"({format})" in moekit.succeeds("moe", "--model", folder, "--layer", 1, "--tokens", 1)


def test_bf16_is_saved_as_it_is(moekit, tmp_path):
    tiny = families.qwen3(None, quantization_config=None)
    saved = moekit.quantize(tiny.save(tmp_path / "model"), "bf16", tmp_path / "saved")
    tensors = load_file(saved / "model.safetensors")
    torch.testing.assert_close(tensors, tiny.tensors, rtol=0, atol=0)


def test_a_float_that_bf16_cannot_hold(moekit, tmp_path):
    tiny = families.qwen3(None, quantization_config=None)
    tiny.tensors[f"{EXPERT}.weight"] = torch.full((256, 192), torch.finfo().max)
    place = "--model", tiny.save(tmp_path / "model"), "--layer", 1
    moekit.fails("moe", *place, "--weights", "bf16", saying=[EXPERT, "is rounded to inf"])


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


@pytest.mark.parametrize(
    ("name", "part", "change", "saying"),
    [
        ("modelopt", "weight_scale_2", None, ["missing"]),
        ("modelopt", "weight_scale_2", filled(torch.nan), ["NaN", "finite"]),
        ("modelopt", "weight_scale_2", lambda it: it.repeat(2), ["[2]", "[]"]),
        ("modelopt", "weight_scale", filled(torch.nan), ["NaN for output 0"]),
        ("modelopt", "weight_scale", lambda it: it[:, :6], ["[256, 6]", "[256, 12]"]),
        ("modelopt", "weight_scale", lambda it: it.float(), ["F32", "INT8"]),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(192), ["no place"]),
        ("nvfp4-packed", "weight_global_scale", filled(0.0), ["holds 0", "divisor"]),
        ("fp8-by-row", "weight_scale", filled(torch.inf), ["inf for output 0"]),
        ("int4", "weight_packed", lambda it: it.repeat(1, 2), ["INT8"]),
        ("int4", "weight_packed", lambda it: it[:128], ["[128, 24]", "[256, 24]"]),
        ("int4", "weight_scale", lambda it: it[:, :3], ["[256, 3]", "[256, 6]"]),
        ("int4", "weight_shape", lambda it: it - 1, ["[255, 191]", "[256, 192]"]),
        ("int4", "weight_g_idx", lambda _: torch.arange(192) % 6, ["act-order"]),
        ("int4-zero-points", "weight_zero_point", None, ["missing"]),
        ("int4-zero-points", "weight_zero_point", lambda it: it.char(), ["I8", "I32"]),
        ("awq", "qzeros", None, ["missing"]),
        ("awq", "qzeros", lambda it: it.T, ["[32, 3]", "[3, 32]"]),
        ("awq", "scales", filled(torch.inf), ["inf for output 0"]),
        ("gptq", "qweight", lambda it: it.T, ["[256, 24]", "[24, 256]"]),
        ("gptq", "g_idx", lambda it: it.flip(0), ["act-order"]),
        ("gptq", "bias", filled(1.0), ["not zero"]),
    ],
)
def test_damaged_tensor(moekit, tmp_path, name, part, change, saying):
    tiny, tensor = stored(name), f"{EXPERT}.{part}"
    before = tiny.tensors.pop(tensor, None)
    if change:
        tiny.tensors[tensor] = change(before).contiguous()
    place = "--model", tiny.save(tmp_path / "model"), "--layer", 1
    saying = ["model.safetensors", f"`{tensor}`", *saying]
    # One command copies the codes, and the other converts them.
    moekit.fails("moe", *place, "--tokens", 1, saying=saying)
    saved = moekit.outputs / "saved"
    moekit.fails("quantize", *place, "--weights", "fp8", "--output", saved, saying=saying)


def test_a_qweight_needs_its_method(moekit, tmp_path):
    tiny = stored("gptq")
    del tiny.config["quantization_config"]
    place = "--model", tiny.save(tmp_path / "model"), "--layer", 1
    moekit.fails("moe", *place, saying=["qweight`", "quant_method"])


def test_act_order_needs_its_indices(moekit, tmp_path):
    tiny = stored("gptq")
    tiny.config["quantization_config"] = gptq(128, desc_act=True)
    del tiny.tensors[f"{EXPERT}.g_idx"]
    place = "--model", tiny.save(tmp_path / "model"), "--layer", 1
    moekit.fails("moe", *place, saying=[f"`{EXPERT}.g_idx`", "missing"])
