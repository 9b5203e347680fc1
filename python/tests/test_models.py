"""Layers with a gated shared expert, ungated experts or weighted inputs, against transformers."""

import models
import pytest
import torch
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
