"""A faulty checkpoint or input gives a message with the cause, and leaves no output."""

import json
import os

import families
import pytest
import torch

SHARD = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
EXPERT = "model.layers.1.mlp.experts.5.up_proj"
QUARK_INT4 = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "int4"}}}
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


@pytest.fixture
def refused(moekit, tokens):
    def check(model, *saying, layer=families.LAYER):
        moekit.fails(*moekit.moe_arguments(model, tokens(), layer), saying=saying)
        place = ["--model", model, f"--layer={layer}", "--output", moekit.outputs / "saved"]
        moekit.fails("quantize", *place, "--weights", "fp8", saying=saying)

    return check


@pytest.fixture
def model(tmp_path):
    return families.qwen3().save(tmp_path / "model", shards=2)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_truncated_shard(refused, model, kept):
    data = (model / SHARD).read_bytes()[:kept]
    (model / SHARD).write_bytes(data)
    refused(model, SHARD, "truncated", f"{len(data)} bytes")


@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json"])
def test_missing_file(refused, model, name):
    (model / name).unlink()
    refused(model, name)


@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json"])
def test_lfs_pointer(refused, model, name):
    (model / name).write_text(LFS_POINTER)
    refused(model, name, "git lfs pull")


@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json"])
def test_web_page_in_place_of_a_file(refused, model, name):
    (model / name).write_text("<!DOCTYPE html><title>Sign in</title>")
    refused(model, name, "this is not")


@pytest.mark.parametrize("name", [INDEX, "config.json"])
def test_syntax_error_is_quoted(refused, model, name):
    (model / name).write_text((model / name).read_text().replace("{", "{\n  // édité", 1))
    refused(model, name, "line 2", "// édité")


def test_pipe_in_place_of_a_shard(refused, model):
    (model / SHARD).unlink()
    os.mkfifo(model / SHARD)
    refused(model, SHARD, "not a regular file")


def test_absurd_shape_in_a_header(refused, model):
    tensor = {"dtype": "F32", "shape": [2**40, 2**40], "data_offsets": [0, 0]}
    header = json.dumps({"x": tensor}).encode()
    (model / SHARD).write_bytes(len(header).to_bytes(8, "little") + header)
    refused(model, SHARD, "overflow")


@pytest.mark.parametrize("name", ["../{}", "a/../../{}", "{folder}/{}", "link/{}"])
def test_shard_outside_the_folder(refused, model, name):
    (model / SHARD).rename(model.parent / SHARD)
    (model / "a").mkdir()
    (model / "link").symlink_to(model.parent)
    name = name.format(SHARD, folder=model.parent)
    (model / INDEX).write_text((model / INDEX).read_text().replace(SHARD, name))
    refused(model, INDEX, name, "outside")


def test_index_that_names_the_wrong_shard(refused, model):
    (model / INDEX).write_text((model / INDEX).read_text().replace("00001-of", "00002-of"))
    refused(model, SHARD, "is missing")


@pytest.mark.parametrize("part", ["weight", "weight_scale_inv"])
def test_missing_tensor(refused, tmp_path, part):
    tiny = families.qwen3()
    del tiny.tensors[f"{EXPERT}.{part}"]
    refused(tiny.save(tmp_path / "model"), f"`{EXPERT}.{part}`", "missing")


TENSORS = {
    "weight": (torch.zeros(192, 256, dtype=torch.int32), "I32"),
    "weight_scale_inv": (torch.ones(1, 2), "[1, 2]", "[2, 2]"),
    "weight_zero_point": (torch.ones(2, 2), "no place"),
}


@pytest.mark.parametrize("part", TENSORS)
def test_unusable_tensor(refused, tmp_path, part):
    tiny = families.qwen3()
    tiny.tensors[f"{EXPERT}.{part}"], *saying = TENSORS[part]
    refused(tiny.save(tmp_path / "model"), f"`{EXPERT}.{part}`", *saying)


NAN, INF = float("nan"), float("inf")


def spoil(tiny, ending, value):
    """Sets the last element of the last tensor with this ending, and returns the tensor's name."""
    name = max(name for name in tiny.tensors if name.endswith(ending))
    tiny.tensors[name] = tensor = tiny.tensors[name].clone(memory_format=torch.contiguous_format)
    (tensor.view(torch.uint8) if isinstance(value, int) else tensor).view(-1)[-1] = value
    return name


@pytest.mark.parametrize(
    ("family", "ending", "value", "saying"),
    [
        ("mixtral", "w2.weight", NAN, "NaN for output 255 and input"),
        ("mixtral", "w1.weight", -INF, "-inf for output"),
        ("mixtral", "gate.weight", INF, "inf in element 2047"),
        ("granite", "input_linear.weight", NAN, "input 255 of expert 7"),
        ("qwen3", "up_proj.weight", 0xFF, "NaN for output 191 and input 255"),
        ("qwen3", "up_proj.weight_scale_inv", INF, "inf for output 128 and input 128"),
        ("deepseek-v3", "shared_experts.down_proj.weight", 0x7F, "NaN"),
        ("deepseek-v3", "e_score_correction_bias", NAN, "NaN"),
        ("gpt-oss", "down_proj_scales", 0xFF, "NaN"),
        ("gpt-oss", "gate_up_proj_bias", -INF, "-inf"),
    ],
)
def test_number_that_is_not_finite(moekit, tmp_path, family, ending, value, saying):
    tiny = families.RELEASED[family]()
    saying = [f"`{spoil(tiny, ending, value)}`", saying]
    place = "--model", tiny.save(tmp_path / "model"), "--layer", families.LAYER
    # One command copies quantized weights, and the other converts them.
    moekit.fails("moe", *place, "--tokens", 1, saying=saying)
    saved = moekit.outputs / "saved"
    moekit.fails("quantize", *place, "--weights", "mxfp8", "--output", saved, saying=saying)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_only_the_largest_float_is_finite(moekit, tmp_path, dtype):
    tiny = families.mixtral()
    tiny.tensors = {name: tensor.to(dtype) for name, tensor in tiny.tensors.items()}
    spoil(tiny, "w2.weight", torch.finfo(dtype).max)
    moekit.quantize(tiny.save(tmp_path / "finite"), "fp8", tmp_path / "saved")
    name = spoil(tiny, "w2.weight", INF)
    model = tiny.save(tmp_path / "infinite")
    moekit.fails("moe", "--model", model, "--layer", 1, saying=[name, "holds inf"])


def test_value_that_overflows_under_its_scale(moekit, tmp_path):
    tiny = families.qwen3()
    name = spoil(tiny, "up_proj.weight_scale_inv", 1e38).removesuffix("_scale_inv")
    place = "--model", tiny.save(tmp_path / "model"), "--layer", 1
    moekit.fails("moe", *place, "--weights", "mxfp8", saying=[f"`{name}` is scaled to", "inf"])


def test_an_expert_that_is_switched_off_is_no_error(moekit, tmp_path, tokens):
    tiny = families.deepseek_v3()
    spoil(tiny, "e_score_correction_bias", -INF)
    assert moekit.moe(tiny.save(tmp_path / "model"), tokens()).isfinite().all()


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"moe_intermediate_size": 128}, ["gate_proj.weight`", "[192, 256]", "[128, 256]"]),
        ({"num_experts": 4}, ["gate.weight`", "[8, 256]", "[4, 256]"]),
        ({"num_experts": 10**12}, ["config.json", "num_experts", "1000000000000"]),
        ({"num_experts": 2**20}, ["gate.weight`", "1048576"]),
        ({"num_experts": "8"}, ["num_experts", '"8"']),
        ({"num_experts": None}, ["num_experts", "missing"]),
        ({"num_local_experts": 16}, ["`num_experts` is 8", "16"]),
        ({"num_experts": float("inf")}, ["num_experts", "Infinity"]),
        ({"hidden_size": -256}, ["hidden_size", "-256"]),
        ({"num_experts_per_tok": 9}, ["num_experts_per_tok", "9", "8"]),
        ({"model_type": "llama"}, ["config.json", "llama", "qwen3_moe"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["quant_method", "hqq"]),
        ({"quantization_config": {"weight_block_size": [0, 1]}}, ["weight_block_size", "[0, 1]"]),
        ({"quantization_config": QUARK_INT4}, ["weight.dtype", "int4"]),
        ({"mlp_only_layers": [1]}, ["layer 1 is dense", "mlp_only_layers"]),
        ({"decoder_sparse_step": 4}, ["layer 1 is dense", "decoder_sparse_step"]),
        ({"moekit_format": 3}, ["moekit_format", "3", "newer"]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_config(refused, tmp_path, change, saying):
    tiny = families.qwen3()
    tiny.config |= change
    refused(tiny.save(tmp_path / "model"), *saying)


def test_layer_index(refused, tmp_path):
    model = families.deepseek_v3(num_hidden_layers=3).save(tmp_path / "model")
    refused(model, "layer 0 is dense", "first_k_dense_replace", layer=0)
    refused(model, "no tensors of layer 2", layer=2)
    refused(model, "no layer 3", "3 layers", layer=3)


STATES = torch.ones(3, 256)


@pytest.mark.parametrize(
    ("inputs", "saying"),
    [
        ({"x": STATES}, ["hidden_states", '"x"']),
        ({"hidden_states": torch.ones(3, 255)}, ["hidden_states", "[3, 255]", "256"]),
        ({"hidden_states": torch.ones(256)}, ["hidden_states", "[256]"]),
        ({"hidden_states": STATES.long()}, ["hidden_states", "I64"]),
    ],
)
def test_input(moekit, model, inputs, saying):
    moekit.fails(*moekit.moe_arguments(model, inputs), saying=["input.safetensors", *saying])


@pytest.mark.parametrize(
    ("ids", "saying"), [(None, []), ([0, 1], ["[2]"]), ([0, 64, 1], ["64"]), ([0, -1, 1], ["-1"])]
)
def test_token_ids_of_a_hashed_layer(moekit, tmp_path, ids, saying):
    model = families.deepseek_v4(hashed=True).save(tmp_path / "model")
    inputs = {"hidden_states": STATES} | ({"input_ids": torch.tensor(ids)} if ids else {})
    moekit.fails(*moekit.moe_arguments(model, inputs), saying=["input_ids", *saying])


def test_failure_keeps_an_earlier_output(moekit, model):
    moekit.output.write_text("earlier")
    moekit.fails(*moekit.moe_arguments(model, {"x": STATES}), saying=["hidden_states"])
    assert moekit.output.read_text() == "earlier"


def test_output_in_a_missing_folder(moekit, model, tokens):
    moekit.output = moekit.outputs / "missing/output.safetensors"
    moekit.fails(*moekit.moe_arguments(model, tokens()), saying=["missing/output.safetensors"])


def test_output_that_would_replace_a_source(moekit, model, tokens):
    for source in (moekit.input, model / SHARD):
        moekit.output = source
        moekit.fails(*moekit.moe_arguments(model, tokens()), saying=[source.name, "overwrite"])


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("name", ["experts.safetensors", "parts/2.bin"])
def test_output_that_would_replace_a_shard_of_any_name(moekit, model, tokens, name, linked):
    shard = model / name
    shard.parent.mkdir(exist_ok=True)
    moekit.output = (model / SHARD).rename(model.parent / "blob" if linked else shard)
    if linked:
        shard.symlink_to(moekit.output)
    (model / INDEX).write_text((model / INDEX).read_text().replace(SHARD, name))
    moekit.fails(*moekit.moe_arguments(model, tokens()), saying=["overwrite"])


def test_output_in_the_folder_of_the_model(moekit, model, tokens):
    for name in ("config.json", INDEX, "model.safetensors"):
        moekit.output = model / name
        moekit.fails(*moekit.moe_arguments(model, tokens()), saying=[name, "overwrite"])
    moekit.output = model / "output.safetensors"
    for count in (3, 5):
        assert len(moekit.moe(model, tokens(count=count))) == count


def test_unknown_device(moekit):
    moekit.fails("moe", "--device", "tpu", saying=["tpu", "cuda[:N]"])
    moekit.fails("moe", "--device", "cuda:99", saying=["cuda:99 is not available"])
