"""Checkpoints that compressed-tensors and ModelOpt write. `ci/test publishers` runs this file.

The expected output is that of transformers' block, with the values that the tool gives its codes.
"""

from functools import partial

import models
import pytest
import torch
from families import NAMED
from quantizers import decode
from reference import run_block
from safetensors.torch import load_file
from test_inspect import agrees_with_a_load
from test_models import agree, edit_tensors

TINY = models.Model(models.QWEN3)
# ModelOpt leaves its stacks whole, with one scale for all the experts.
GPT_OSS = models.Model(
    {
        "model_type": "gpt_oss",
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 256,
    }
)


def weight_of(model, name):
    """`name` is that of one expert's projection, which transformers keeps in a stack."""
    _, _, layer, _, _, expert, projection = name.split(".")
    experts = models.blocks(model)[int(layer)].experts
    parts = (*experts.gate_up_proj.data[int(expert)].chunk(2), experts.down_proj.data[int(expert)])
    return parts[NAMED.index(projection)]


def compressed_tensors(folder, preset):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = TINY.build()
    TINY.save(model, folder)
    # The tool works on linear modules, so each expert gets its own, under its stored name.
    linears, root = {}, torch.nn.Module()
    for name, weight in load_file(folder / "model.safetensors").items():
        if ".experts." in name:
            *path, last = name.split(".")[:-1]
            parent = root
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, torch.nn.Module())
                parent = getattr(parent, part)
            linear = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=torch.bfloat16)
            # Rows of different sizes, so that a scale in the wrong place shows.
            linear.weight.data = (weight * 2 ** (2 * torch.rand(len(weight), 1) - 1)).bfloat16()
            parent.add_module(last, linear)
            linears[name.removesuffix(".weight")] = linear

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
    quantization.apply_quantization_config(root, config)
    for linear in linears.values():
        rows, columns = linear.weight.shape
        grid = linear.weight_scale.shape if linear.weight_scale.dim() == 2 else (1, 1)
        tiles = linear.weight.data.view(grid[0], rows // grid[0], grid[1], columns // grid[1])
        low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
        whole = None
        if hasattr(linear, "weight_global_scale"):
            whole = linear.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scales, _ = calculate_qparams(low, high, scheme.weights, whole)
        linear.weight_scale.data.copy_(scales.view(linear.weight_scale.shape))
        if hasattr(linear, "input_scale"):
            linear.input_scale.data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(root)
    compressor.compress_model(root)
    compressor.update_config(str(folder))

    def replace(tensors):
        for name in linears:
            del tensors[f"{name}.weight"]
        tensors.update({name: tensor.clone() for name, tensor in root.state_dict().items()})

    edit_tensors(folder, replace)
    compressor.decompress_model(root)
    for name, linear in linears.items():
        weight_of(model, name).copy_(linear.weight.data)
    return model


def export_modelopt(folder, preset, tiny=TINY):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = tiny.build().bfloat16()
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, getattr(mtq, preset), lambda it: it(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=folder)


def modelopt(folder, preset, tiny=TINY):
    export_modelopt(folder, preset, tiny)
    # The tool cannot read its files back, so a reading is right if it gives what went in.
    model, tensors = tiny.build(), load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("weight_scale") and "experts" in name]:
        scales, name = tensors[name], name.removesuffix("weight_scale")
        if name.endswith("_"):
            weight = model.get_parameter(name[:-1]).data
            values = tensors[name[:-1]].float() * scales
        else:
            weight = weight_of(model, name[:-1])
            scales = scales.view(len(scales) if scales.dim() else 1, -1)
            block = [size // count for size, count in zip(weight.shape, scales.shape, strict=True)]
            values = decode(tensors[f"{name}weight"], scales, block)
        assert (values - weight).norm() < 0.15 * weight.norm()
        weight.copy_(values)
    for block in models.blocks(model).values():
        for name, weight in block.named_parameters():
            if not name.endswith("_proj"):
                weight.data = weight.data.bfloat16().float()
    return model


@pytest.mark.parametrize(
    ("tool", "preset", "format"),
    [
        (compressed_tensors, "FP8", "fp8, from FP8 with a scale for each tensor"),
        (compressed_tensors, "FP8_BLOCK", "fp8, from block FP8"),
        (compressed_tensors, "MXFP8", "mxfp8, from MXFP8"),
        (compressed_tensors, "MXFP4", "mxfp4, from MXFP4"),
        (modelopt, "FP8_DEFAULT_CFG", "fp8, from FP8 with a scale for each tensor"),
        (modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8, from block FP8"),
        (modelopt, "MXFP8_DEFAULT_CFG", "mxfp8, from MXFP8"),
        (modelopt, "MXFP4_MLP_WEIGHT_ONLY_CFG", "mxfp4, from MXFP4"),
        (modelopt, "W4A8_MXFP4_FP8_CFG", "mxfp4, from MXFP4"),
        (
            partial(modelopt, tiny=GPT_OSS),
            "FP8_DEFAULT_CFG",
            "fp8, from FP8 with a scale for each tensor",
        ),
    ],
)
def test_formats_that_load(moekit, tokens, tmp_path, tool, preset, format):
    folder = tmp_path / "model"
    model = tool(folder, preset)
    agree(moekit.moe(folder, tokens()), run_block(models.block(model), tokens()))
    assert agrees_with_a_load(moekit, folder, "--device", "cpu")["format"] == format


@pytest.mark.parametrize(
    ("tool", "preset", "name"),
    [
        (compressed_tensors, "NVFP4A16", "NVFP4"),
        (compressed_tensors, "W4A16", "INT4"),
        (compressed_tensors, "W8A8", "INT8"),
        (compressed_tensors, "FP8_DYNAMIC", "FP8 with a scale for each row"),
        (export_modelopt, "NVFP4_DEFAULT_CFG", "NVFP4"),
    ],
)
def test_formats_that_are_refused(moekit, tmp_path, tool, preset, name):
    folder = tmp_path / "model"
    tool(folder, preset)
    moekit.fails("inspect", folder, saying=[name])
    moekit.fails("moe", "--model", folder, "--layer", 1, saying=[name, "experts.0.gate_proj"])
