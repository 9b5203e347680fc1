"""What compressed-tensors, ModelOpt and AutoRound write. `ci/test publishers` runs this file.

The expected output is that of transformers' block, with the values that the tool gives its codes.
"""

import json
import re
from dataclasses import replace
from functools import partial

import families
import models
import pytest
import tools
import torch
from quantizers import decode
from safetensors.torch import load_file
from test_families import UNROUNDED, WHOLE, WORST_TOKEN
from test_inspect import agrees_with_a_load
from test_models import agree, edit_tensors
from test_weight_only import STORED
from twins import load_twin, run_block

# Calibration runs the whole model, which needs a layer of plain attention.
QWEN3_5 = models.MODELS["qwen3.5"]
MODELS = models.MODELS | {
    "qwen3": models.Model(models.QWEN3),
    "qwen3.5": replace(QWEN3_5, text=QWEN3_5.text | {"layer_types": ["full_attention"] * 3}),
    "gpt-oss": models.Model(
        {
            "model_type": "gpt_oss",
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "intermediate_size": 256,
        }
    ),
}


def check(moekit, folder, inputs, expected, format):
    weight_only = format.split(",")[0] in ("nvfp4", "int4", "fp8_row")
    agree(moekit.moe(folder, inputs), expected, UNROUNDED if weight_only else (WHOLE, WORST_TOKEN))
    assert agrees_with_a_load(moekit, folder, "--device", "cpu")["format"].startswith(format)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def matrices(block):
    """Each matrix of a block's experts. It is found by its values, so no name is taken on trust."""
    found = {}
    for name, weight in block.named_parameters():
        for matrix in weight.data if weight.dim() == 3 else [weight.data]:
            for part in matrix.chunk(2) if "gate_up" in name else [matrix]:
                found[key_of(part)] = part
    return found


def key_of(matrix):
    return tuple(matrix.flatten()[:16].bfloat16().tolist())


def repack(folder, block, pack):
    """Packs each expert's matrices, and gives `block` their new values."""

    def change(tensors):
        # As the tools do, each expert of a stack gets modules of its own.
        for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
            start = name.removesuffix("gate_up_proj")
            pairs = zip(tensors.pop(name), tensors.pop(f"{start}down_proj"), strict=True)
            for index, (gate_up, down) in enumerate(pairs):
                for module, weight in zip(families.NAMED, (*gate_up.chunk(2), down), strict=True):
                    tensors[f"{start}{index}.{module}.weight"] = weight.clone()
        places = matrices(block)
        for name in [it for it in tensors if re.search(r"s\.1\.(.*\.)?(shared_)?experts?\.", it)]:
            weight = tensors.pop(name).float()
            place = places[key_of(weight)]
            # Rows of different sizes, so that a scale in the wrong place shows.
            weight *= 2 ** (2 * torch.rand(len(weight), 1) - 1)
            parts, values = pack(weight)
            assert (values - weight).norm() < 0.2 * weight.norm()
            place.copy_(values)
            tensors |= {
                name[: -len("weight")] + part: it.contiguous() for part, it in parts.items()
            }

    edit_tensors(folder, change)


def float_model(name, folder, inputs):
    """Saves the model, and returns its block and a function that makes the case from that."""
    if name in MODELS:
        tiny = MODELS[name]
        model = tiny.build()
        tiny.save(model, folder)
        return models.block(model), partial(tiny.case, model, inputs)
    twin = families.RELEASED[name]()
    twin.config.pop("quantization_config")
    families.Tiny(twin.config, twin.prefix, twin.twin).save(folder)
    block = load_twin(twin, folder.parent / "twin")
    return block, lambda: (inputs, run_block(block, inputs))


def modelopt_nvfp4():
    def describe(folder):
        scheme = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
        (folder / "hf_quant_config.json").write_text(json.dumps(scheme))

    return tools.modelopt_nvfp4, describe


def auto_round(method, group):
    scheme = {"quant_method": method, "bits": 4, "group_size": group}
    return tools.auto_round(method, group), partial(edit_config, quantization_config=scheme)


def compressed(preset, **changes):
    return partial(tools.compressed_tensors, preset, **changes)


# Every family that NVIDIA has released in NVFP4.
IN_NVFP4 = [
    *["deepseek-v3", "deepseek-v4", "glm-5", "gemma-4", "kimi-k2.5", "minimax-m2", "qwen3"],
    *["qwen3.5", "nemotron-3-nano", "nemotron-3-super", "nemotron-3.5"],
]
PACKED = [
    ("qwen3", compressed("FP8"), "fp8, from FP8 with a scale for each tensor"),
    ("qwen3", compressed("FP8_BLOCK"), "fp8, from block FP8"),
    ("qwen3", compressed("FP8_DYNAMIC"), "fp8_row, from FP8 with a scale for each row"),
    ("qwen3", compressed("MXFP8"), "mxfp8, from MXFP8"),
    ("qwen3", compressed("MXFP4"), "mxfp4, from MXFP4"),
    ("qwen3", compressed("NVFP4"), "nvfp4, from NVFP4"),
    ("qwen3", compressed("NVFP4A16"), "nvfp4, from NVFP4"),
    ("qwen3", compressed("W4A16"), "int4, from INT4 with a scale for each 128"),
    ("qwen3", compressed("W4A16_ASYM"), "int4, from INT4 with a scale and a zero point for each"),
    ("qwen3", partial(auto_round, "awq", 128), "int4"),
    ("qwen3", partial(auto_round, "gptq", 128), "int4"),
    ("qwen2", partial(auto_round, "gptq", 32), "int4"),
    ("kimi-k2.5", compressed("W4A16", group_size=32), "int4, from INT4 with a scale for each 32"),
    ("kimi-k3", compressed("MXFP4A16"), "mxfp4, from MXFP4"),
    *[(name, modelopt_nvfp4, "nvfp4, from NVFP4") for name in IN_NVFP4],
]


@pytest.mark.parametrize(("name", "tool", "format"), PACKED)
def test_packed_by_a_tool(moekit, tokens, tmp_path, name, tool, format):
    folder, (pack, describe) = tmp_path / "model", tool()
    block, case = float_model(name, folder, tokens())
    repack(folder, block, pack)
    describe(folder)
    check(moekit, folder, *case(), format)


def read_modelopt(tensors, start, shape):
    """The values of the matrix or stack whose scales' names begin with `start`."""
    codes = tensors.get(f"{start}weight", tensors.get(start[:-1]))
    scales, factor = tensors[f"{start}weight_scale"], tensors.get(f"{start}weight_scale_2")
    if factor is not None and codes.dim() == 3:
        pairs = zip(codes.mT.contiguous(), scales.mT.contiguous(), strict=True)
        return torch.stack([tools.read_nvfp4(*pair, factor) for pair in pairs]).mT
    if factor is not None:
        return tools.read_nvfp4(codes, scales, factor)
    if not scales.dim():
        return codes.float() * scales
    scales = scales.view(len(scales), -1)
    block = [size // count for size, count in zip(shape, scales.shape, strict=True)]
    return decode(codes, scales, block)


def weight_of(block, start):
    """transformers keeps each expert's projection in a stack."""
    found = re.search(r"experts\.(\d+)\.(\w+)\.$", start)
    if not found:
        ending = re.search(r"(\w*experts?\.\w+)[._]$", start)[1]
        return block.get_parameter(ending + ".weight" * start.endswith(".")).data
    index, name, experts = int(found[1]), found[2], block.experts
    if hasattr(experts, name):
        return getattr(experts, name).data[index]
    return experts.gate_up_proj.data[index].chunk(2)[families.NAMED.index(name)]


@pytest.mark.parametrize(
    ("name", "preset", "format"),
    [
        ("qwen3", "FP8_DEFAULT_CFG", "fp8, from FP8 with a scale for each tensor"),
        ("qwen3", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8, from block FP8"),
        ("qwen3", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "fp8_row"),
        ("qwen3", "MXFP8_DEFAULT_CFG", "mxfp8, from MXFP8"),
        ("qwen3", "MXFP4_MLP_WEIGHT_ONLY_CFG", "mxfp4, from MXFP4"),
        ("qwen3", "W4A8_MXFP4_FP8_CFG", "mxfp4, from MXFP4"),
        ("qwen3", "NVFP4_DEFAULT_CFG", "nvfp4"),
        ("qwen3", "W4A16_NVFP4_CFG", "nvfp4"),
        ("qwen3.5", "NVFP4_EXPERTS_ONLY_CFG", "nvfp4"),
        ("gemma-4", "NVFP4_EXPERTS_ONLY_CFG", "nvfp4"),
        ("nemotron-3-super", "FP8_DEFAULT_CFG", "fp8, from FP8 with a scale for each tensor"),
        ("nemotron-3-super", "NVFP4_DEFAULT_CFG", "nvfp4"),
        # ModelOpt leaves these stacks whole and transposed, with one factor for all the experts.
        ("gpt-oss", "FP8_DEFAULT_CFG", "fp8, from FP8 with a scale for each tensor"),
        ("gpt-oss", "NVFP4_DEFAULT_CFG", "nvfp4"),
    ],
)
def test_exported_by_modelopt(moekit, tokens, tmp_path, name, preset, format):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    tiny, folder = MODELS[name], tmp_path / "model"
    model = tiny.build().bfloat16()
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, getattr(mtq, preset), lambda it: it(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=folder)

    model, tensors = tiny.build().bfloat16().float(), load_file(folder / "model.safetensors")
    for stored in tensors:
        if found := re.fullmatch(r"(.*s\.1\.(.*\.)?(shared_)?experts?\..*)weight_scale", stored):
            weight = weight_of(models.block(model), found[1])
            values = read_modelopt(tensors, found[1], weight.shape)
            # The tool reads back only NVFP4, so a reading is right if it gives what went in.
            assert (values - weight).norm() < 0.15 * weight.norm()
            weight.copy_(values)
    check(moekit, folder, *tiny.case(model, tokens()), format)


def test_int8_is_refused(moekit, tmp_path):
    for preset in ["W8A8", "W8A16"]:
        folder, (pack, describe) = tmp_path / preset, tools.compressed_tensors(preset)
        repack(folder, float_model("qwen3", folder, None)[0], pack)
        describe(folder)
        moekit.fails("inspect", folder, saying=["INT8"])
        moekit.fails("moe", "--model", folder, "--layer", 1, saying=["INT8", "0.gate_proj"])


@pytest.mark.parametrize(
    ("tool", "weights", "tolerance"),
    [
        (None, "fp8_row", 0.03),
        (None, "nvfp4", 0.1),
        (None, "int4", 0.1),
        (partial(auto_round, "awq", 128), "int4", 1e-3),
        (compressed("NVFP4"), "nvfp4", 4e-3),
    ],
)
def test_the_tools_read_a_saved_layer(moekit, tmp_path, tool, weights, tolerance):
    folder = tmp_path / "model"
    block, _ = float_model("qwen3", folder, None)
    if tool:
        pack, describe = tool()
        repack(folder, block, pack)
        describe(folder)
    saved = moekit.quantize(folder, weights, tmp_path / "saved")
    tensors = load_file(saved / "model.safetensors")
    scheme = json.loads((saved / "config.json").read_text())["quantization_config"]
    for module in families.NAMED:
        start = f"model.layers.1.mlp.experts.5.{module}."
        weight = weight_of(block, start)
        if weights == "nvfp4":
            values = read_modelopt(tensors, start, weight.shape)
        else:
            parts = {name[len(start) :]: it for name, it in tensors.items() if start in name}
            values = tools.read_compressed_tensors(parts, scheme)
        assert (values - weight).norm() < tolerance * weight.norm()


@pytest.mark.parametrize("name", ["modelopt", "awq", "gptq", "int4-zero-points"])
def test_fused_matrices_of_several_bands(moekit, tokens, tmp_path, name):
    """No tool writes these. The test is here because it is slow."""
    _, quantize, scheme = STORED[name]
    tiny = families.granite(hidden=4096, width=2080, experts=2)
    tiny.config["quantization_config"] = scheme
    for module in ["input_linear", "output_linear"]:
        parts, values = zip(*map(quantize, tiny.twin[f"{tiny.prefix}{module}.weight"]), strict=True)
        del tiny.tensors[f"{tiny.prefix}{module}.weight"]
        tiny.twin[f"{tiny.prefix}{module}.weight"] = torch.stack(values)
        for part in set(parts[0]) - {"weight_shape"}:
            tiny.tensors[f"{tiny.prefix}{module}.{part}"] = torch.stack([it[part] for it in parts])
    expected = run_block(load_twin(tiny, tmp_path / "twin"), tokens(4096, 4))
    agree(moekit.moe(tiny.save(tmp_path / "model"), tokens(4096, 4)), expected, UNROUNDED)
