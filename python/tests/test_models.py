"""Layers with a gated shared expert, ungated experts or weighted inputs, against transformers."""

import math
import pickle
from functools import partial

import families
import models
import pytest
import quantizers
import torch
import twins
from reference import randn, random_experts, same_bits

import moekit
from moekit.nn import MoeLayer


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-3-nano", "llama-4"])
def test_agrees_with_transformers(tmp_path, name):
    model, x = models.MODELS[name].build(), torch.randn(37, 256)
    layer = MoeLayer.from_checkpoint(models.MODELS[name].save(model, tmp_path), 1)
    with torch.no_grad():
        expected = models.block(model)(x[None])
    expected = (expected[0] if isinstance(expected, tuple) else expected).view(x.shape)
    out = layer(x)
    assert ((out - expected).norm(dim=1) < 0.12 * expected.norm(dim=1)).all()

    names = "activation", "shared", "shared_gate", "weight_on_input"
    options = {name: getattr(layer, name) for name in names}
    assert same_bits(moekit.moe_layer(x, layer.experts, layer.router, **options), out)
    assert same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), out)
    assert same_bits(torch.export.export(layer, (x,), strict=True).module()(x), out)


def test_a_layer_that_was_pickled_by_release_0_1():
    layer, x = MoeLayer(random_experts(4), moekit.Router(randn(4, 256), 2)), randn(3, 256)
    expected = layer(x)
    del layer.weight_on_input, layer._buffers["shared_gate"]
    old = MoeLayer.__new__(MoeLayer)
    old.__setstate__(vars(layer))
    assert same_bits(old(x), expected)


def test_a_wrong_gate():
    experts, router = random_experts(4), moekit.Router(randn(4, 256), 2)
    with pytest.raises(ValueError, match="`shared` must be given with `shared_gate`"):
        MoeLayer(experts, router, shared_gate=randn(1, 256))
    with pytest.raises(ValueError, match=r"`shared_gate` must have shape \[1, 256\]"):
        MoeLayer(experts, router, shared=random_experts(), shared_gate=randn(2, 256))


def worst_token(out, expected):
    return ((out - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("name", ["gemma-4", "kimi-k3", "nemotron-3-super", "step-3.7-limits"])
def test_other_activations_and_separate_routers(tmp_path, name):
    tiny = models.MODELS[name]
    model = tiny.build()
    inputs, expected = tiny.case(model, {"hidden_states": torch.randn(37, 256)})
    layer = MoeLayer.from_checkpoint(tiny.save(model, tmp_path), 1, "bf16").half()
    layer, x, routes = pickle.loads(pickle.dumps(layer)), inputs["hidden_states"], ()
    if "router_states" in inputs:
        routes = layer.separate_router(inputs["router_states"])
        with pytest.raises(ValueError, match="router"):
            layer(x)
    assert worst_token(layer(x, *routes), expected) < 0.012


def test_the_whole_of_a_latent_block(tmp_path):
    tiny = models.MODELS["nemotron-3-super"]
    model, x = tiny.build(), torch.randn(2, 9, 256)
    layer, moe = (
        MoeLayer.from_checkpoint(tiny.save(model, tmp_path), 1, "bf16"),
        models.block(model),
    )
    with torch.no_grad():
        routed = layer(moe.fc1_latent_proj(x), *layer.separate_router(x))
        out = moe.fc2_latent_proj(routed) + moe.shared_experts(x)
        assert worst_token(out.flatten(0, 1), moe(x).flatten(0, 1)) < 0.012


@pytest.mark.parametrize("format", ["fp8", "bf16", "nvfp4"])
def test_ungated_experts_are_held_once(tmp_path, format):
    tiny = models.MODELS["nemotron-3-nano"]
    layer = MoeLayer.from_checkpoint(tiny.save(tiny.build(), tmp_path), 1, format)
    x = randn(3, 256)
    expected = layer(x)
    layer._apply(torch.clone)
    assert layer.gate_codes is layer.up_codes
    assert layer.shared_gate_codes is layer.shared_up_codes
    assert same_bits(layer(x), expected)


@pytest.mark.parametrize(
    ("quantize", "format"),
    [
        (quantizers.nvfp4, "nvfp4"),
        (partial(quantizers.int4, group=128), "int4"),
        (partial(quantizers.fp8, block=(1, 256)), "fp8_row"),
    ],
)
def test_weight_only_checkpoints(tmp_path, quantize, format):
    tiny, x = families.qwen3(quantize, quantization_config=None), torch.randn(37, 256)
    expected = twins.run_block(twins.load_twin(tiny, tmp_path / "twin"), {"hidden_states": x})
    folder = tiny.save(tmp_path / "model")
    shards = [MoeLayer.from_checkpoint(folder, 1, experts=it) for it in (range(3), range(3, 8))]
    assert shards[0].format == format
    assert worst_token(sum(shard(x) for shard in shards), expected) < 0.012


@pytest.mark.parametrize(
    "activation",
    [moekit.Situ(-4), moekit.Situ(4, math.inf), moekit.ClampedSilu(7, 0), moekit.GptOss(7, -1)],
)
def test_a_wrong_activation(activation):
    with pytest.raises(ValueError, match=r"`activation` must have .*positive"):
        moekit.swiglu(randn(2, 32), activation=activation)
