"""Checkpoints that transformers writes, against the block that it wrote them from."""

import json
import re

import families
import models
import pytest
import torch
from quantizers import fp8, mxfp4
from reference import errors, load_twin, run_block
from safetensors.torch import load_file, save_file
from test_families import WHOLE, WORST_TOKEN
from test_inspect import agrees_with_a_load, inspect


def agree(output, expected):
    whole, worst = errors(output, expected)
    print(f"relative L2 error {whole:.4f}, worst token {worst:.4f}")
    assert whole < WHOLE
    assert worst < WORST_TOKEN


@pytest.mark.parametrize("name", models.MODELS)
def test_as_transformers_saves_it(moekit, tokens, tmp_path, name):
    tiny, inputs = models.MODELS[name], tokens()
    model = tiny.build()
    expected = run_block(models.block(model), inputs)
    released = tiny.save(model, tmp_path / "released")
    output = moekit.moe(released, inputs, "--weights", "fp8")
    agree(output, expected)
    # Neither transformers' own layout nor moekit's changes a bit.
    own = tiny.save(model, tmp_path / "own", original_format=False)
    assert torch.equal(moekit.moe(own, inputs, "--weights", "fp8"), output)
    saved = moekit.quantize(released, "fp8", tmp_path / "saved")
    assert torch.equal(moekit.moe(saved, inputs), output)
    agrees_with_a_load(moekit, released, "--device", "cpu")
    assert set(inspect(moekit, released)) == set(models.blocks(model))
    for dense in set(range(3)) - set(models.blocks(model)):
        moekit.fails("moe", "--model", released, "--layer", dense, saying=[f"{dense} is dense"])


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


# With these widths, first the fused stack and then the down projection is square.
@pytest.mark.parametrize("width", [128, 256, 384])
@pytest.mark.parametrize("stored", ["float32", "bfloat16", "fp8"])
def test_stacks_of_inputs_by_outputs(moekit, tokens, tmp_path, width, stored):
    """As Qwen3-VL is released. vLLM transposes block scales together with their codes."""
    tiny = models.qwen3_vl(moe_intermediate_size=width)
    model = tiny.build()
    folder = tiny.save(model, tmp_path / "model", original_format=False)

    def transpose(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stack = tensors[name].mT.contiguous()
            if stored != "fp8":
                tensors[name] = stack.to(getattr(torch, stored))
                continue
            codes, scales, values = map(torch.stack, zip(*map(fp8, stack), strict=True))
            tensors[name], tensors[f"{name}_scale_inv"] = codes, scales
            model.get_parameter(name).data = values.mT

    edit_tensors(folder, transpose)
    agree(moekit.moe(folder, tokens()), run_block(models.block(model), tokens()))


def test_a_layer_with_a_limit_after_the_silu_is_refused(moekit, tmp_path):
    tiny = models.step(swiglu_limits=[0, 0, 7])
    folder = tiny.save(tiny.build(), tmp_path / "model")
    moekit.succeeds("moe", "--model", folder, "--layer", 1, "--tokens", 1)
    moekit.fails("moe", "--model", folder, "--layer", 2, saying=["`swiglu_limits` is 7", "SiLU"])
    extra = "model.layers.1.share_expert.up_proj.bias"
    edit_tensors(folder, lambda tensors: tensors.update({extra: torch.ones(96)}))
    moekit.fails("moe", "--model", folder, "--layer", 1, saying=[extra, "no place"])


@pytest.mark.parametrize(
    ("tiny", "saying"),
    [
        (models.Model({"model_type": "phimoe"}), ["phimoe", "SparseMixer"]),
        (models.Model({"model_type": "gemma4_text"}), ["gemma4_text", "GELU"]),
        (models.nemotron(mlp_hidden_act="silu"), ["mlp_hidden_act", "silu"]),
        (models.ernie(use_bias=True), ["`use_bias` is true", "biases"]),
        (models.hunyuan(num_shared_expert=[1, 2, 1]), ["`num_shared_expert` is 2"]),
        (models.hunyuan(moe_intermediate_size=[192, 96]), ["moe_intermediate_size", "96", "192"]),
        (models.hunyuan(moe_topk=[2]), ["`moe_topk` has no entry for layer 1"]),
        (models.step(moe_layers_enum="1;2"), ["moe_layers_enum", "1;2"]),
    ],
)
def test_what_the_layer_cannot_compute_is_named(moekit, tmp_path, tiny, saying):
    folder = families.qwen3().save(tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(tiny.config))
    moekit.fails("moe", "--model", folder, "--layer", 1, saying=["config.json", *saying])


@pytest.mark.parametrize(
    ("codes", "scales", "saying"),
    [
        (torch.uint8, torch.float8_e4m3fn, "NVFP4"),
        (torch.int32, torch.bfloat16, "INT4"),
        (torch.int8, torch.float32, "INT8"),
    ],
)
def test_other_weight_formats_are_named(moekit, tmp_path, codes, scales, saying):
    tiny = families.qwen3(None, quantization_config={"quant_method": "compressed-tensors"})
    name = f"{tiny.prefix}experts.3.up_proj.weight"
    del tiny.tensors[name]
    tiny.tensors[f"{name}_packed"] = torch.zeros(192, 128, dtype=codes)
    tiny.tensors[f"{name}_scale"] = torch.ones(192, 16).to(scales)
    place = "--model", tiny.save(tmp_path / "model"), "--layer", 1
    moekit.fails("moe", *place, saying=[name, "does not support", saying])


def test_each_layer_has_its_own_format(moekit, tokens, tmp_path):
    scheme = {"quant_method": "compressed-tensors"}
    tiny = families.qwen3(None, num_hidden_layers=3, quantization_config=scheme)
    formats = {0: (None, "Fp8"), 1: (mxfp4, "Mxfp4"), 2: (fp8, "Fp8")}
    for layer, (quantize, _) in formats.items():
        tiny.prefix = f"model.layers.{layer}.mlp."
        tiny.linear("gate", families.matrix(8, tiny.hidden))
        tiny.experts(8, families.NAMED, 192, quantize=quantize, scale="weight_scale")
    tiny.tensors = {
        re.sub("weight$", "weight_packed", name) if tensor.dtype == torch.uint8 else name: tensor
        for name, tensor in tiny.tensors.items()
    }
    folder = tiny.save(tmp_path / "model")
    agree(moekit.moe(folder, tokens()), run_block(load_twin(tiny, tmp_path / "twin"), tokens()))
    for layer, (_, name) in formats.items():
        place = "--model", folder, "--layer", layer
        assert f"({name})" in moekit.succeeds("moe", "--device", "cpu", *place, "--tokens", 1)


def test_a_quantized_router(moekit, tokens, tmp_path):
    tiny = families.qwen3()
    tiny.linear("gate", families.matrix(8, tiny.hidden), fp8)
    expected = run_block(load_twin(tiny, tmp_path / "twin"), tokens())
    agree(moekit.moe(tiny.save(tmp_path / "model"), tokens()), expected)
