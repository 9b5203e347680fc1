"""The layer remembers its weights' views, and has to notice whatever changes between two calls."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import randn, random_experts, same_bits
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrize

import moekit
from moekit.nn import MoeLayer

HIDDEN = 256


@pytest.fixture
def layer(device):
    router = moekit.Router(randn(4, HIDDEN) / 16, 2, logit_bias=randn(4))
    biases = randn(4, 256), randn(4, 256), randn(4, HIDDEN)
    experts = random_experts(4, intermediate=256)
    for _, scales in experts:
        scales *= 1 + torch.rand_like(scales)
    return MoeLayer(experts, router, biases=biases, shared=random_experts())


def first_call(layer, x):
    """A copy has other addresses, and a new thread remembers nothing, not even the grad mode."""
    call = torch.set_grad_enabled(torch.is_grad_enabled())(copy.deepcopy(layer).__call__)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, x).result()


def swap_the_biases_of_the_router(layer):
    layer.router_correction_bias, layer.router_logit_bias = layer.router_logit_bias, None


def drop_the_shared_expert(layer):
    for name, _ in list(layer.named_buffers()):
        if name.startswith("shared"):
            setattr(layer, name, None)


CHANGES = {
    "values": lambda layer: layer.down_scales.mul_(2),
    "another tensor": lambda layer: setattr(layer, "up_scales", 2 * layer.up_scales),
    "other memory": lambda layer: setattr(layer.down_bias, "data", -layer.down_bias),
    "strides": lambda layer: layer.down_scales.as_strided_((4, 2, 2), (0, 2, 1)),
    "transposed": lambda layer: layer.gate_scales.transpose_(1, 2),
    "type": lambda layer: setattr(layer, "up_bias", layer.up_bias.view(torch.float16)),
    "a parameter": lambda layer: setattr(
        layer, "router_weight", torch.nn.Parameter(-layer.router_weight)
    ),
    "a parametrization": lambda layer: parametrize.register_parametrization(
        layer, "down_bias", torch.nn.Tanh()
    ),
    "the role of a tensor": swap_the_biases_of_the_router,
    "no shared expert": drop_the_shared_expert,
    "activation": lambda layer: setattr(layer, "activation", moekit.Clamped(0.5)),
    "a hook": lambda layer: layer.register_forward_hook(lambda module, inputs, out: -out),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_between_calls_takes_effect(layer, change):
    x = randn(9, HIDDEN)
    before = layer(x)
    assert same_bits(layer(x), before)
    CHANGES[change](layer)
    assert not same_bits(layer(x), before)
    assert same_bits(layer(x), first_call(layer, x))


FAULTS = {
    "without storage": lambda layer: layer.down_codes.untyped_storage().resize_(0),
    "must have shape": lambda layer: layer.up_bias.resize_(3, 256),
    "a lazy view": lambda layer: setattr(layer, "up_scales", torch._neg_view(layer.up_scales)),
    "a dense tensor .* on meta": lambda layer: layer.to("meta"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_after_a_good_call_is_refused(layer, message):
    x = randn(2, HIDDEN)
    layer(x)
    FAULTS[message](layer)
    with pytest.raises(ValueError, match=message):
        layer(x)


def test_an_output_over_remembered_weights_is_refused(device):
    x, experts, router = randn(4, HIDDEN), random_experts(4), moekit.Router(randn(4, HIDDEN), 2)
    moekit.moe_layer(x, experts, router)
    with pytest.raises(ValueError, match=r"`router.weight` must not overlap `out`"):
        moekit.moe_layer(x, experts, router, out=router.weight)


def test_a_call_keeps_no_weight_alive(layer):
    layer(randn(2, HIDDEN))
    storages = [StorageWeakRef(buffer.untyped_storage()) for buffer in layer.buffers()]
    gc.disable()
    try:
        layer.to("meta")
        assert all(storage.expired() for storage in storages)
    finally:
        gc.enable()


def test_each_call_goes_on_its_own_current_stream(gpu):
    layer = MoeLayer(random_experts(4), moekit.Router(randn(4, HIDDEN), 2))
    x, late = randn(3, HIDDEN), torch.zeros(3, HIDDEN, dtype=torch.bfloat16)
    expected = layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # On any other stream, the layer would run during the sleep and see zeros.
        torch.cuda._sleep(200_000_000)
        got = layer(late.copy_(x))
    torch.cuda.synchronize()
    assert same_bits(got, expected)


def test_the_function_merges_leading_axes_only_where_memory_allows(device):
    x, weights = randn(2, 3, HIDDEN), (random_experts(4), moekit.Router(randn(4, HIDDEN), 2))
    expected = moekit.moe_layer(x.flatten(0, 1), *weights).view(x.shape)
    assert same_bits(moekit.moe_layer(x, *weights), expected)
    with pytest.raises(ValueError, match="`hidden_states` must be contiguous unless"):
        moekit.moe_layer(x.transpose(0, 1), *weights)
    with pytest.raises(ValueError, match=r"`out` must have shape \[2, 3, 256\]"):
        moekit.moe_layer(x, *weights, out=randn(3, 2, HIDDEN))
