"""Tests of the `moekit` program named by MOEKIT_BIN, on the device named by MOEKIT_DEVICE."""

import os
import subprocess

import pytest
import torch
from families import LAYER, VOCABULARY
from safetensors.torch import load_file, save_file

TOKENS = 37

# The reference is transformers' own code, not kernels that it would download on a GPU machine.
os.environ["USE_HUB_KERNELS"] = "0"


class Moekit:
    def __init__(self, scratch):
        self.program = os.path.abspath(os.environ["MOEKIT_BIN"])
        self.scratch = str(scratch)
        self.input = scratch / "input.safetensors"
        self.outputs = scratch / "outputs"
        self.outputs.mkdir()
        self.output = self.outputs / "output.safetensors"

    def call(self, *arguments, **options):
        command = [self.program, *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=300, check=False, **options
        )

    def succeeds(self, *arguments):
        result = self.call(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def fails(self, *arguments, saying):
        before = sorted(self.outputs.rglob("*"))
        result = self.call(*arguments)
        assert result.returncode in (1, 2), result.stderr
        # The folder is named after the test, so its path may hold the very words that are sought.
        said, *parts = (
            text.replace(self.scratch, "<scratch>") for text in (result.stderr, *saying)
        )
        assert [part for part in parts if part not in said] == [], result.stderr
        assert sorted(self.outputs.rglob("*")) == before

    def moe_arguments(self, model, inputs, layer=LAYER):
        save_file(inputs, self.input)
        files = ["--input", self.input, "--output", self.output]
        return ["moe", "--model", model, "--layer", layer, *files]

    def moe(self, model, inputs, *options, layer=LAYER):
        self.succeeds(*self.moe_arguments(model, inputs, layer), *options)
        return load_file(self.output)["output"].clone()

    def quantize(self, model, weights, folder, layer=LAYER):
        place = ["--model", model, "--layer", layer, "--output", folder]
        self.succeeds("quantize", *place, "--weights", weights)
        return folder


@pytest.fixture
def moekit(tmp_path):
    return Moekit(tmp_path)


@pytest.fixture
def tokens():
    def make(hidden=256, count=TOKENS):
        generator = torch.Generator().manual_seed(1)
        return {
            "hidden_states": torch.randn(count, hidden, generator=generator).bfloat16(),
            "input_ids": torch.randint(VOCABULARY, (count,), generator=generator),
        }

    return make
