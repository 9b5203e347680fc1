"""`moekit quantize`, and the layout that docs/formats.md promises."""

import json
import resource
import signal

import families
import pytest
import torch
from quantizers import decode
from safetensors.torch import load_file

# The types of codes and scales, the scales' name and block, and the weights' relative error.
LAYOUTS = {
    "fp8": (torch.float8_e4m3fn, torch.float32, "weight_scale_inv", (128, 128), 0.03),
    "mxfp8": (torch.float8_e4m3fn, torch.uint8, "weight_scale_inv", (1, 32), 0.03),
    "mxfp4": (torch.uint8, torch.uint8, "weight_scale", (1, 32), 0.13),
}


@pytest.mark.parametrize("weights", [*LAYOUTS, "bf16", "fp8_row", "nvfp4", "int4"])
@pytest.mark.parametrize("family", ["granite", "deepseek-v3", "deepseek-v4-hashed", "gpt-oss"])
def test_saved_layer_gives_the_same_bits(moekit, tokens, tmp_path, family, weights):
    tiny = families.RELEASED[family]()
    model, inputs = tiny.save(tmp_path / "model"), tokens(tiny.hidden)
    saved = moekit.quantize(model, weights, tmp_path / "saved")
    assert torch.equal(moekit.moe(saved, inputs), moekit.moe(model, inputs, "--weights", weights))


@pytest.mark.parametrize("weights", LAYOUTS)
def test_other_programs_can_read_it(moekit, tmp_path, weights):
    code_type, scale_type, scale_name, block, tolerance = LAYOUTS[weights]
    tiny = families.mixtral()
    saved = moekit.quantize(tiny.save(tmp_path / "model"), weights, tmp_path / "saved")
    config = json.loads((saved / "config.json").read_text())
    assert config.pop("moekit_format") == 1
    method = config.pop("quantization_config")["quant_method"]
    assert method == {"mxfp4": "quark"}.get(weights, weights)
    assert config == tiny.config

    tensors = load_file(saved / "model.safetensors")
    router = tensors.pop("model.layers.1.mlp.gate.weight")
    assert torch.equal(router, tiny.tensors[f"{tiny.prefix}gate.weight"])
    for expert in range(8):
        for name, source in zip(families.NAMED, families.NUMBERED, strict=True):
            module = f"model.layers.1.mlp.experts.{expert}.{name}"
            codes, scales = tensors.pop(f"{module}.weight"), tensors.pop(f"{module}.{scale_name}")
            assert (codes.dtype, scales.dtype) == (code_type, scale_type)
            original = tiny.tensors[f"{tiny.prefix}experts.{expert}.{source}.weight"].float()
            assert (decode(codes, scales, block) - original).norm() < tolerance * original.norm()
    assert not tensors


def test_matrices_of_several_bands(moekit, tmp_path):
    tiny = families.granite(hidden=4096, width=2112, experts=2)
    saved = moekit.quantize(tiny.save(tmp_path / "model"), "fp8", tmp_path / "saved")
    again = moekit.quantize(saved, "fp8", tmp_path / "again") / "model.safetensors"
    assert again.read_bytes() == (saved / "model.safetensors").read_bytes()
    tensors, up = load_file(again), "model.layers.1.mlp.experts.1.up_proj.weight"
    original = tiny.tensors[f"{tiny.prefix}input_linear.weight"][1, 2112:].float()
    difference = decode(tensors[up], tensors[f"{up}_scale_inv"], (128, 128)) - original
    assert (difference.norm(dim=1) < 0.03 * original.norm(dim=1)).all()


def test_only_a_new_or_empty_folder_is_written(moekit, tmp_path):
    model = families.mixtral().save(tmp_path / "model")
    command = ["quantize", "--model", model, "--layer", 1, "--weights", "fp8", "--output"]
    moekit.fails(*command, model, saying=[str(model), "not empty"])
    moekit.fails(*command, model / "config.json", saying=["config.json"])
    moekit.fails(*command, moekit.outputs / "missing/saved", saying=["missing/saved"])
    moekit.succeeds(*command, moekit.outputs)
    assert {file.name for file in moekit.outputs.iterdir()} == {"config.json", "model.safetensors"}


def test_an_existing_folder_is_kept(moekit, tmp_path):
    model = families.mixtral().save(tmp_path / "model")
    command = ["quantize", "--model", model, "--layer", 1, "--weights", "fp8", "--output", "."]
    before = moekit.outputs.stat().st_ino, tmp_path.stat().st_mtime_ns
    result = moekit.call(*command, cwd=moekit.outputs)
    assert result.returncode == 0, result.stderr
    # The parent of a mount point may be read-only, or on another file system.
    assert (moekit.outputs.stat().st_ino, tmp_path.stat().st_mtime_ns) == before
    moekit.succeeds("moe", "--model", moekit.outputs, "--layer", 1)


def test_failed_write_leaves_nothing(moekit, tokens, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    model = families.mixtral().save(tmp_path / "model")
    quantize = ["quantize", "--model", model, "--layer", 1, "--weights", "fp8", "--output"]
    for command in (
        [*quantize, moekit.outputs / "saved"],
        [*quantize, moekit.outputs],
        moekit.moe_arguments(model, tokens()),
    ):
        result = moekit.call(*command, preexec_fn=limit_file_size)
        assert result.returncode == 1
        assert "too large" in result.stderr
        assert not list(moekit.outputs.iterdir())
