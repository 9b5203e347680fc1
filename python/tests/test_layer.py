import pytest
import reference
import torch
from reference import assert_same_tokens, quantize, randn, random_experts, same_bits

import moekit

EXPERTS, TOP_K, HIDDEN = 8, 3, 256


def softmax_routes(x, weight):
    scores, ids = (x.double() @ weight.double().T).topk(TOP_K)
    return ids, scores.softmax(1).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_router_ids_and_given_routes_agree_with_the_reference(device, dtype):
    x, experts = randn(33, HIDDEN, dtype=dtype), random_experts(EXPERTS)
    router = moekit.Router(randn(EXPERTS, HIDDEN) / 16, TOP_K)
    ids, weights = softmax_routes(x, router.weight)
    expected = reference.layer(x, experts, ids, weights)
    for routes in ({"router": router}, {"router": router, "ids": ids}):
        assert_same_tokens(moekit.moe_layer(x, experts, **routes), expected)
    out = moekit.moe_layer(x, experts, ids=ids.int(), weights=weights)
    assert out.dtype == dtype
    assert_same_tokens(out, expected)


@pytest.mark.parametrize("activation", [moekit.Clamped(1.5), moekit.GptOss(1.5)], ids=repr)
def test_biases_activation_and_shared_expert(device, activation):
    x, experts = 2 * randn(9, HIDDEN), random_experts(EXPERTS)
    ids, weights = softmax_routes(x, randn(EXPERTS, HIDDEN) / 16)
    extras = {
        "activation": activation,
        "biases": (randn(EXPERTS, 128), randn(EXPERTS, 128), randn(EXPERTS, HIDDEN)),
        "shared": random_experts(intermediate=192),
    }
    out = moekit.moe_layer(x, experts, ids=ids, weights=weights, **extras)
    assert_same_tokens(out, reference.layer(x, experts, ids, weights, **extras))


def test_shards_add_up(device):
    x, experts = randn(17, HIDDEN), random_experts(EXPERTS)
    ids, weights = softmax_routes(x, randn(EXPERTS, HIDDEN) / 16)
    total = 0
    for first, end in ((0, 2), (2, 8)):
        shard = moekit.Experts(
            *((codes[first:end], scales[first:end]) for codes, scales in experts)
        )
        total += moekit.moe_layer(x, shard, ids=ids, weights=weights, first_expert=first).float()
    assert_same_tokens(total, reference.layer(x, experts, ids, weights))


def test_the_separate_ops_make_the_same_layer(device):
    x, router = randn(21, HIDDEN), moekit.Router(randn(EXPERTS, HIDDEN) / 16, TOP_K)
    gate_up = quantize(randn(EXPERTS, 256, HIDDEN) / 16, "tile")
    down = quantize(randn(EXPERTS, HIDDEN, 128) / 11, "tile")
    experts = moekit.Experts.from_fused(gate_up, down)
    ids, weights = moekit.route(x, router)
    sorted_rows = moekit.permute(x, ids, EXPERTS)
    inner = moekit.grouped_gemm(moekit.quantize(sorted_rows.rows), gate_up, sorted_rows.spans)
    outer = moekit.grouped_gemm(moekit.quantize(moekit.swiglu(inner)), down, sorted_rows.spans)
    expected = reference.layer(x, experts, ids, weights)
    assert_same_tokens(moekit.combine(outer, sorted_rows.slot_rows, weights), expected)
    assert_same_tokens(moekit.moe_layer(x, experts, router), expected)
    assert not same_bits(
        *(moekit.moe_layer(x, experts, router, power_of_two=p) for p in (False, True))
    )


def test_no_tokens(device):
    router = moekit.Router(randn(EXPERTS, HIDDEN), TOP_K)
    assert moekit.moe_layer(randn(0, HIDDEN), random_experts(EXPERTS), router).shape == (0, HIDDEN)
