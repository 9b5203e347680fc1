"""`moekit inspect`, which must agree with what a load does, though it reads no tensor."""

import json
import re

import families
import models
import pytest
from families import BLOCK_FP8, LAYER, QUARK


def inspect(moekit, folder, *options):
    """The lines of each layer, by their names."""
    layers = {}
    for paragraph in moekit.succeeds("inspect", folder, *options).split("\n\n")[1:]:
        heading, *lines = paragraph.splitlines()
        for first, last in re.findall(r"(\d+)-?(\d*)", heading):
            described = dict(line.split(maxsplit=1) for line in lines)
            layers |= dict.fromkeys(range(int(first), int(last or first) + 1), described)
    return layers


def agrees_with_a_load(moekit, folder, *options):
    layer = inspect(moekit, folder, *options)[LAYER]
    report = moekit.succeeds("moe", "--model", folder, "--layer", LAYER, "--tokens", 1, *options)
    assert layer["shape"] in report
    formats = [
        layer[line].split(",")[0].replace("_", "") for line in ("format", "shared") if line in layer
    ]
    assert formats == re.findall(r"(?:intermediate|shared) \d+ \((\w+)\)", report.lower())
    return layer


@pytest.fixture
def folder_of(tmp_path):
    def write(config, modelopt=None):
        folder = tmp_path / "configs"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        if modelopt is not None:
            (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": modelopt}))
        return folder

    return write


@pytest.mark.parametrize("family", [name for name in families.RELEASED if "2880" not in name])
def test_agrees_with_a_load(moekit, tmp_path, family):
    folder = families.RELEASED[family]().save(tmp_path / "model")
    agrees_with_a_load(moekit, folder, "--device", "cpu")


@pytest.mark.parametrize("weights", ["fp8", "mxfp8", "mxfp4", "bf16", "nvfp4", "int4"])
@pytest.mark.parametrize("family", ["granite", "deepseek-v4", "gpt-oss"])
def test_agrees_with_a_conversion(moekit, tmp_path, family, weights):
    folder = families.RELEASED[family]().save(tmp_path / "model")
    agrees_with_a_load(moekit, folder, "--weights", weights)
    saved = moekit.quantize(folder, weights, tmp_path / "saved")
    agrees_with_a_load(moekit, saved, "--device", "cpu")


def test_a_model_of_released_size(moekit, folder_of):
    sizes = {"hidden_size": 7168, "moe_intermediate_size": 2048, "n_routed_experts": 256}
    depth = {"num_hidden_layers": 61, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}
    folder = folder_of(families.deepseek_v3().config | sizes | depth)
    # 257 experts of three matrices, each with 7168 x 2048 codes and 56 x 16 scales of four bytes.
    assert moekit.succeeds("inspect", folder, "--device", "cpu").splitlines()[2:] == [
        "layers 3-60",
        "  shape       top 4 of 256 experts, hidden 7168, intermediate 2048",
        "  router      sigmoid, correction bias, best 2 of 4 groups, renormalized, times 2.5",
        "  activation  SwiGlu",
        "  format      fp8, from block FP8",
        "  shared      fp8, from block FP8, intermediate 2048",
        "  memory      11.32 GB for each layer, 656.62 GB in all",
    ]


def test_layers_that_differ(moekit, folder_of):
    layers = inspect(moekit, folder_of(families.deepseek_v4().config))
    assert ["token id" in layer["router"] for layer in layers.values()] == [True, False]
    layers = inspect(moekit, folder_of(models.hunyuan().config))
    assert [layer["shape"][:5] for layer in layers.values()] == ["top 2", "top 3", "top 4"]
    layers = inspect(moekit, folder_of(models.step(swiglu_limits=[0, 0, 7]).config))
    assert ["limit: 7" in layer["activation"] for layer in layers.values()] == [False, True]


def groups(*pairs, **settings):
    named = {f"group_{n}": {"targets": [it], "weights": w} for n, (it, w) in enumerate(pairs)}
    return {"quant_method": "compressed-tensors", "config_groups": named} | settings


def mixed(layers):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = INT4 | {"num_bits": 8}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
MXFP4 = INT4 | {"type": "float"}
BY_ROW = {"type": "float", "num_bits": 8, "strategy": "channel"}
FLOATS, BLOCKS, BY_TENSOR = "floats", "block FP8", "FP8 with a scale for each tensor"
EXPERTS = "model.layers.1.mlp.experts"


def qwen3(scheme):
    return models.COMMON | models.QWEN3 | {"quantization_config": scheme}


@pytest.mark.parametrize(
    ("scheme", "stored"),
    [
        (BLOCK_FP8 | {"modules_to_not_convert": ["gate", "model.layers.1"]}, [BLOCKS, FLOATS]),
        (BLOCK_FP8 | {"ignored_layers": ["model.layers.1.mlp.gate"]}, [BLOCKS, BLOCKS]),
        ({"quant_method": "fp8"}, [BY_TENSOR, BY_TENSOR]),
        (QUARK | {"exclude": ["*.1.mlp.*.down_proj"]}, ["MXFP4", "MXFP4 and floats"]),
        (groups(("Linear", MXFP4), ignore=[r"re:.*layers\.0\."]), [FLOATS, "MXFP4"]),
        (groups(("Linear", INT4), ("re:.*experts", MXFP4)), ["MXFP4", "MXFP4"]),
        (groups(("re:.*self_attn", INT4)), [FLOATS, FLOATS]),
        (mixed({EXPERTS: "FP8", "lm_head": "NVFP4"}), [FLOATS, BY_TENSOR]),
        ({"quant_algo": "NVFP4", "ignore": ["*.experts*"]}, [FLOATS, FLOATS]),
        (BLOCK_FP8 | mixed({EXPERTS: "W4A16_NVFP4"}), [BLOCKS, "NVFP4"]),
        (groups(("Linear", MXFP4 | {"group_size": 16, "strategy": "tensor_group"})), ["NVFP4"] * 2),
        (groups(("Qwen3MoeExperts", INT4)), ["INT4 with a scale for each 32"] * 2),
        (GPTQ, ["INT4 with a scale and a zero point for each 128"] * 2),
        (GPTQ | {"dynamic": {"-:.*layers": {}}}, [FLOATS, FLOATS]),
        (groups(("Linear", BY_ROW)), ["FP8 with a scale for each row"] * 2),
    ],
)
def test_which_modules_are_quantized(moekit, folder_of, scheme, stored):
    layers = inspect(moekit, folder_of(qwen3(scheme)), "--device", "cpu")
    assert [layers[index]["format"].split(", from ")[1] for index in (0, 1)] == stored


@pytest.mark.parametrize(
    ("scheme", "saying"),
    [
        (groups(("Linear", INT8)), ["3 of 3", "layers 0-2", "INT8"]),
        (groups(("Linear", MXFP4 | {"group_size": 16})), ['"group_size":16']),
        (groups(("Linear", MXFP4), (f"{EXPERTS}.7.up_proj", INT8)), ["1 of 3", "layer 1:", "INT8"]),
        (groups(("re:.*gate_up_proj", INT8)), ["INT8"]),
        (groups(("Qwen3MoeExperts", INT8)), ["INT8"]),
        (groups(("Linear", INT4 | {"group_size": 96})), ["groups of 96", "power of two"]),
        (groups(("Linear", INT4 | {"actorder": "group"})), ["act-order"]),
        (GPTQ | {"desc_act": True}, ["act-order"]),
        (GPTQ | {"bits": 8}, ["INT8"]),
        (GPTQ | {"checkpoint_format": "marlin"}, ["checkpoint_format", "marlin"]),
        (GPTQ | {"dynamic": {"+:.*experts": {"bits": 8}}}, ["`dynamic`"]),
        (groups(("decoder.0.experts", INT4)), ["decoder.0.experts", "matches no expert"]),
        (groups(("re:(?!lm_head)", INT4)), ["(?!lm_head)", "cannot be read"]),
        (groups(("Linear", MXFP4 | {"symmetric": False})), ["zero points"]),
        (groups(("Linear", BY_ROW | {"block_structure": [64, 64]})), ["[64,64]"]),
        (groups(("Linear", MXFP4), quantization_status="frozen"), ["frozen"]),
        (groups(("Linear", MXFP4), transform_config={"config_groups": {}}), ["transform_config"]),
        (groups(("Linear", MXFP4), ignore="lm_head"), ["`ignore` must be a list"]),
        (BLOCK_FP8 | mixed({EXPERTS: "NVFP4_AWQ"}), ["layer 1:", "NVFP4_AWQ"]),
        (BLOCK_FP8 | mixed({EXPERTS: "FP8"}), ["layer 1:", "weight_block_size"]),
        (BLOCK_FP8 | {"fmt": "e5m2"}, ["e5m2"]),
        (BLOCK_FP8 | {"weight_block_size": [64, 64]}, ["64x64", "--weights"]),
        (QUARK | {"layer_quant_config": {"*.2.*": {"weight": {"dtype": "int4"}}}}, ["int4"]),
        ({"quant_method": "awq", "version": "GEMV"}, ["version", "gemv"]),
        ({"quant_method": "bitsandbytes"}, ["bitsandbytes"]),
        ({"bits": 4}, ["quant_method", "missing"]),
        ({"quant_algo": "W4A16_AWQ"}, ["W4A16_AWQ"]),
        ({"quant_algo": "NVFP4", "group_size": "16"}, ['`group_size` "16"']),
        (GPTQ | {"group_size": "128"}, ['`group_size` "128"']),
    ],
)
def test_formats_that_would_not_load(moekit, folder_of, scheme, saying):
    moekit.fails("inspect", folder_of(qwen3(scheme)), saying=["config.json", *saying])


def test_scales_by_row_can_be_converted(moekit, folder_of):
    layer = inspect(moekit, folder_of(qwen3(groups(("Linear", BY_ROW)))), "--weights", "fp8")[0]
    assert layer["format"] == "fp8, from FP8 with a scale for each row"


def test_the_file_of_modelopt(moekit, folder_of):
    nvfp4 = {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.0*"]}
    layers = inspect(moekit, folder_of(qwen3(None), nvfp4), "--device", "cpu").values()
    assert [it["format"] for it in layers] == ["fp8, from floats", *["nvfp4, from NVFP4"] * 2]
    both = folder_of({"model_type": "phimoe"}, {"quant_algo": "W4A16_AWQ"})
    moekit.fails("inspect", both, saying=["SparseMixer", "W4A16_AWQ"])
    twice = folder_of(qwen3(mixed({EXPERTS: "NVFP4"})), mixed({EXPERTS: "NVFP4"}))
    assert inspect(moekit, twice)[1]["format"] == "nvfp4, from NVFP4"
    other = folder_of(qwen3({"quant_algo": "FP8"}), nvfp4)
    moekit.fails("inspect", other, saying=["hf_quant_config.json", "NVFP4", "FP8"])
    moekit.fails("inspect", folder_of(qwen3(None), {}), saying=["hf_quant_config", "quant_algo"])


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"mlp_only_layers": [0, 1, 2]}, ["no MoE layer"]),
        ({"hidden_size": 250}, ["hidden", "multiple of 16"]),
        ({"hidden_size": 48, "quantization_config": QUARK}, ["48", "multiple of 32"]),
        ({"num_experts": 2**20, "num_hidden_layers": 2**20}, ["too many"]),
        (models.nemotron(moe_latent_size=0).config, ["moe_latent_size", "0"]),
        ({"quantization": {"bits": 4}}, ["`quantization`"]),
    ],
)
def test_models_that_would_not_load(moekit, folder_of, change, saying):
    moekit.fails("inspect", folder_of(qwen3(None) | change), saying=saying)


def test_a_quantized_model_whose_config_does_not_say_so(moekit, folder_of, tmp_path):
    for scheme, name in [(None, "a-NVFP4"), (None, "b"), ({"quant_algo": "NVFP4"}, "c-NVFP4")]:
        report = moekit.succeeds("inspect", folder_of(qwen3(scheme)).rename(tmp_path / name))
        assert ("hf_quant_config.json missing" in report) == (name == "a-NVFP4")


def test_a_folder_without_a_config(moekit, tmp_path):
    moekit.fails("inspect", tmp_path, saying=["config.json"])
