"""`devices`, and what `moe` does apart from reading checkpoints."""

import json
import os
import re
import stat

import families
import pytest
import torch
from safetensors.torch import load_file


def test_devices(moekit):
    rows = json.loads(moekit.succeeds("devices", "--json"))
    assert {row["backend"] for row in rows} == {"cuda", "rocm", "cpu"}
    assert all(row["usable"] == (row["reason"] is None) for row in rows)
    (default,) = [row["id"] for row in rows if row["default"]]
    assert re.search(rf"\| {default} +\| default", moekit.succeeds("devices"))


def test_option_overrides_the_environment(moekit):
    environment = os.environ | {"MOEKIT_DEVICE": "cuda:99"}
    assert "cuda:99 is not available" in moekit.call("moe", env=environment).stderr
    result = moekit.call("moe", "--device", "cpu", "--tokens", 0, env=environment)
    assert result.returncode == 0
    assert result.stdout.startswith("device  cpu")


@pytest.mark.parametrize("weights", ["", "mxfp8", "mxfp4"])
def test_builtin_layer(moekit, weights):
    report = moekit.succeeds("moe", *["--weights", weights, "--tokens", 130] * bool(weights))
    assert 0.01 < float(re.search(r"error +(\S+) relative L2", report)[1]) < 0.06
    assert re.search(r"stage.*time.*TFLOPS.*TB/s", report)
    assert re.search(r"whole layer( *\| +[\d.]+){3}", report)


@pytest.fixture
def model(tmp_path):
    return families.qwen3().save(tmp_path / "model")


@pytest.mark.parametrize("family", ["qwen3", "deepseek-v4-hashed"])
def test_model_without_input(moekit, tmp_path, family):
    model = families.RELEASED[family]().save(tmp_path / "model")
    assert "5 tokens" in moekit.succeeds("moe", "--model", model, "--layer", 1, "--tokens", 5)


def test_absurd_number_of_tokens(moekit):
    moekit.fails("moe", "--tokens", 2**60, saying=[str(2**60)])


def test_no_tokens(moekit, model, tokens):
    assert moekit.moe(model, tokens(count=0)).shape == (0, 256)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_output_has_the_type_and_shape_of_the_input(moekit, model, tokens, dtype):
    states = tokens(count=6)["hidden_states"]
    expected = moekit.moe(model, {"hidden_states": states}).to(dtype).view(2, 3, 256)
    output = moekit.moe(model, {"hidden_states": states.to(dtype).view(2, 3, 256)})
    torch.testing.assert_close(output, expected, rtol=2**-7, atol=1e-6)


def test_output_is_an_ordinary_file(moekit, model, tokens):
    moekit.moe(model, tokens())
    assert list(moekit.outputs.iterdir()) == [moekit.output]
    assert moekit.output.stat().st_mode == (model / "config.json").stat().st_mode


def test_output_does_not_replace_a_pipe(moekit, model, tokens):
    os.mkfifo(moekit.output)
    moekit.fails(*moekit.moe_arguments(model, tokens()), saying=["regular file"])
    assert stat.S_ISFIFO(moekit.output.stat().st_mode)


def test_formats_are_listed_and_named_in_any_case(moekit):
    assert re.search(r"mxfp4: +E2M1 with", moekit.succeeds("quantize", "--help"))
    assert "(Mxfp8)" in moekit.succeeds("moe", "--tokens", 0, "--weights", "MXFP8")
    moekit.fails("moe", "--weights", "fp6", saying=["fp6", "fp8, mxfp8, mxfp4"])


def test_output_of_seeded_tokens(moekit, model):
    for layer, hidden in (([], 1024), (["--model", model, "--layer", 1], 256)):
        moekit.succeeds("moe", *layer, "--tokens", 16, "--output", moekit.output)
        output = load_file(moekit.output)["output"]
        assert output.shape == (16, hidden)
        assert output.float().norm(dim=1).min() > 0


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["--tokens", 1, "--layer", 1], "--model"),
        (["--tokens", 1, "--model", "m"], "--layer"),
        (["--input", "i"], "--model"),
        (["--model", "m", "--layer", 1, "--input", "i", "--tokens", 1], "cannot be used with"),
        (["--tokens", 1, "--tokens", 2], "multiple times"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(moekit, options, saying):
    moekit.fails("moe", *options, saying=[saying])
