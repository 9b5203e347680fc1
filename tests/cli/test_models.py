"""Checkpoints that transformers writes, against the block that it wrote them from."""

import json
import re

import families
import models
import pytest
import torch
from quantizers import fp8, mxfp4
from safetensors.torch import load_file, save_file
from test_families import UNROUNDED, WHOLE, WORST_TOKEN
from test_inspect import agrees_with_a_load, inspect
from twins import errors, load_twin, run_block


def agree(output, expected, limits=(WHOLE, WORST_TOKEN)):
    whole, worst = errors(output, expected)
    print(f"relative L2 error {whole:.4f}, worst token {worst:.4f}")
    assert whole < limits[0]
    assert worst < limits[1]


@pytest.mark.parametrize("name", models.MODELS)
def test_as_transformers_saves_it(moekit, tokens, tmp_path, name):
    tiny = models.MODELS[name]
    model = tiny.build()
    inputs, expected = tiny.case(model, tokens())
    released = tiny.save(model, tmp_path / "released")
    output = moekit.moe(released, inputs, "--weights", "fp8")
    agree(output, expected)
    agree(moekit.moe(released, inputs, "--weights", "bf16"), expected, UNROUNDED)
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


def test_a_router_with_an_input_of_its_own(moekit, tokens, tmp_path):
    tiny = models.MODELS["nemotron-3-super"]
    folder = tiny.save(tiny.build(), tmp_path / "model")
    layer = inspect(moekit, folder)[1]
    assert "256 wide" in layer["router"]
    assert layer["without"] == "the latent projections and the shared expert"
    inputs = tokens(128)
    moekit.fails(*moekit.moe_arguments(folder, inputs), saying=["`router_states`", "its own"])
    inputs["router_states"] = inputs["hidden_states"].clone()
    moekit.fails(*moekit.moe_arguments(folder, inputs), saying=["[37, 256]", "[37, 128]"])


def test_a_shared_expert_beside_the_block_is_checked_too(moekit, tmp_path):
    tiny = models.step()
    folder = tiny.save(tiny.build(), tmp_path / "model")
    extra = "model.layers.1.share_expert.up_proj.bias"
    edit_tensors(folder, lambda tensors: tensors.update({extra: torch.ones(96)}))
    moekit.fails("moe", "--model", folder, "--layer", 1, saying=[extra, "no place"])


@pytest.mark.parametrize(
    ("tiny", "saying"),
    [
        (models.Model({"model_type": "phimoe"}), ["phimoe", "SparseMixer"]),
        (models.Model(models.GEMMA | {"hidden_activation": "gelu"}), ["hidden_activation", "gelu"]),
        (models.Model(models.GEMMA | {"enable_moe_block": False}), ["enable_moe_block", "dense"]),
        (models.Model(models.KIMI_LINEAR | {"hidden_act": "situ"}), ["situ_beta", "missing"]),
        (models.step(swiglu_limits=[0, -7, 0]), ["swiglu_limits", "-7"]),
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
