"""Each released layout against transformers' own MoE block."""

import json
import math
import re
from functools import partial

import families
import pytest
import torch
from quantizers import fp8
from twins import errors, load_twin, run_block

WHOLE, WORST_TOKEN = 0.085, 0.12
# For formats that multiply BF16 activations. Weights that were quantized again would exceed them.
UNROUNDED = 0.008, 0.012


def check(moekit, tiny, inputs, tmp_path, *options, shards=1):
    expected = run_block(load_twin(tiny, tmp_path / "twin"), inputs)
    output = moekit.moe(tiny.save(tmp_path / "model", shards), inputs, *options)
    whole, worst = errors(output, expected)
    print(f"relative L2 error {whole:.4f}, worst token {worst:.4f}")
    assert whole < WHOLE
    assert worst < WORST_TOKEN


@pytest.mark.parametrize("family", families.RELEASED)
def test_as_released(moekit, tokens, tmp_path, family):
    tiny = families.RELEASED[family]()
    check(moekit, tiny, tokens(tiny.hidden), tmp_path, shards=3)


@pytest.mark.parametrize(
    ("family", "formats"),
    [
        ("granite", ["Fp8"]),
        ("qwen3-mxfp8", ["Mxfp8"]),
        ("deepseek-v3", ["Fp8", "Fp8"]),
        ("deepseek-v4", ["Mxfp4", "Fp8"]),
        ("gpt-oss", ["Mxfp4"]),
        ("quark", ["Mxfp4", "Mxfp4"]),
        ("quark-exclusions", ["Mxfp8", "Fp8"]),
    ],
)
def test_formats_of_routed_and_shared_experts(moekit, tmp_path, family, formats):
    model = families.RELEASED[family]().save(tmp_path / "model")
    report = moekit.succeeds(
        "moe", "--device", "cpu", "--model", model, "--layer", 1, "--tokens", 1
    )
    assert re.findall(r"\((\w*[Ff]p\d)\)", report) == formats


@pytest.mark.parametrize("weights", ["fp8", "mxfp8"])
def test_matrices_that_are_read_in_several_bands(moekit, tokens, tmp_path, weights):
    tiny = families.granite(hidden=4096, width=2080, experts=2)
    check(moekit, tiny, tokens(tiny.hidden), tmp_path, "--weights", weights)


@pytest.mark.parametrize("weights", ["fp8", "mxfp8"])
@pytest.mark.parametrize("family", ["granite", "deepseek-v3", "deepseek-v4", "gpt-oss"])
def test_converted_on_load(moekit, tokens, tmp_path, family, weights):
    tiny = families.RELEASED[family]()
    check(moekit, tiny, tokens(tiny.hidden), tmp_path, "--weights", weights)


@pytest.mark.parametrize("block", [(1, 256), (256, 256)], ids=["per-row", "per-tensor"])
def test_other_fp8_scales(moekit, tokens, tmp_path, block):
    scheme = {"quant_method": "compressed-tensors"}
    tiny = families.qwen3(partial(fp8, block=block), quantization_config=scheme)
    check(moekit, tiny, tokens(), tmp_path, "--weights", "fp8")


def test_scales_that_no_format_has_need_a_choice(moekit, tokens, tmp_path):
    scheme = families.BLOCK_FP8 | {"weight_block_size": [64, 64]}
    tiny = families.qwen3(partial(fp8, block=(64, 64)), quantization_config=scheme)
    arguments = moekit.moe_arguments(tiny.save(tmp_path / "model"), tokens())
    moekit.fails(*arguments, saying=["gate_proj.weight", "[64, 64]", "--weights"])


def test_small_blocks_of_exponents_are_used_as_stored(moekit, tokens, tmp_path):
    scheme = families.BLOCK_FP8 | {"weight_block_size": [32, 32]}
    quantize = partial(fp8, block=(32, 32), scale_dtype=families.E8M0)
    check(moekit, families.qwen3(quantize, quantization_config=scheme), tokens(), tmp_path)


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("family", ["granite", "mixtral", "deepseek-v4-hashed", "gpt-oss"])
def test_as_transformers_saves_it(moekit, tokens, tmp_path, family, original_format):
    from transformers import AutoModelForCausalLM

    tiny = families.RELEASED[family]()
    inputs = tokens(tiny.hidden)
    expected = run_block(load_twin(tiny, tmp_path / "twin"), inputs)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "twin", dtype=torch.float32)
    model.save_pretrained(tmp_path / "saved", save_original_format=original_format)
    whole, worst = errors(moekit.moe(tmp_path / "saved", inputs), expected)
    assert whole < WHOLE
    assert worst < WORST_TOKEN


def renamed(config, old, new):
    return {new if key == old else key: value for key, value in config.items()}


NOT_FINITE = {"limits": [-math.inf, math.inf], "note": 'a "NaN" \\', "loss": math.nan}
SPELLINGS = {
    "n_routed_experts": lambda config: renamed(config, "num_experts", "n_routed_experts"),
    "num_local_experts": lambda config: renamed(config, "num_experts", "num_local_experts"),
    "per_token": lambda config: renamed(config, "num_experts_per_tok", "num_experts_per_token"),
    "nested": lambda config: {"model_type": "wrapper", "hidden_size": 7, "text_config": config},
    "nulls": lambda config: config | {"n_routed_experts": None, "mlp_only_layers": None},
    "floats": lambda config: config | {"num_experts": 8.0},
    "not finite": lambda config: config | NOT_FINITE,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_config_spellings(moekit, tokens, tmp_path, spelling):
    tiny = families.qwen3()
    expected = moekit.moe(tiny.save(tmp_path / "model"), tokens())
    text = json.dumps(SPELLINGS[spelling](tiny.config), indent=2).replace("\n", "\r\n")
    (tmp_path / "model/config.json").write_text(text, encoding="utf-8-sig")
    assert torch.equal(moekit.moe(tmp_path / "model", tokens()), expected)


def test_numbers_that_are_not_finite_survive_a_save(moekit, tmp_path):
    from transformers import AutoConfig

    model = families.qwen3(**NOT_FINITE).save(tmp_path / "model")
    saved = AutoConfig.from_pretrained(moekit.quantize(model, "fp8", tmp_path / "saved"))
    assert (saved.limits, saved.note) == (NOT_FINITE["limits"], NOT_FINITE["note"])
    assert math.isnan(saved.loss)


def test_a_null_flag_is_false(moekit, tokens, tmp_path):
    check(moekit, families.deepseek_v3(norm_topk_prob=None), tokens(), tmp_path)


def test_links_as_in_the_hugging_face_cache(moekit, tokens, tmp_path):
    blobs = families.qwen3().save(tmp_path / "blobs", shards=2)
    snapshot = tmp_path / "snapshots/revision"
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert torch.equal(moekit.moe(snapshot, tokens()), moekit.moe(blobs, tokens()))


def test_shards_of_other_layers_are_not_needed(moekit, tokens, tmp_path):
    model = families.qwen3().save(tmp_path / "model", shards=2)
    expected = moekit.moe(model, tokens())
    index = json.loads((model / "model.safetensors.index.json").read_text())
    for layer in (0, 10):
        index["weight_map"][f"model.layers.{layer}.mlp.gate.weight"] = "not-downloaded.safetensors"
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert torch.equal(moekit.moe(model, tokens()), expected)
