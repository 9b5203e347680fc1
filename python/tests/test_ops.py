"""Quantization, the steps of a layer, and write_slice."""

import pytest
import reference
import torch
from reference import assert_rounds_to, ints, poisoned, randn, same_bits

import moekit

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("block", ["row", "column", "tile"])
@pytest.mark.parametrize("shape", [(130, 200), (2, 5, 256)])
def test_quantize_and_back(device, shape, block, power_of_two):
    x = randn(*shape)
    got = moekit.quantize(x, block, power_of_two=power_of_two)
    expected = reference.quantize(x, block, power_of_two)
    assert same_bits(got.scales, expected[1])
    assert same_bits(got.codes, expected[0])
    values = reference.dequantize(expected, block)
    assert same_bits(moekit.dequantize(got, block, dtype=torch.float32), values)
    assert same_bits(moekit.dequantize(got, block), values.bfloat16())


def test_conversions_skip_rows_that_are_not_valid(device):
    x, counts = randn(2, 4, 128), torch.tensor([3, 0])
    out = torch.zeros(x.shape, dtype=torch.float8_e4m3fn), poisoned(2, 4, 1, dtype=torch.float32)
    moekit.quantize(x, valid_rows=counts, out=out)
    assert out[1].isnan().flatten().tolist() == [False] * 3 + [True] * 5
    back = moekit.dequantize(reference.quantize(x), valid_rows=counts, out=poisoned(*x.shape))
    assert back.isnan().all(-1).flatten().tolist() == [False] * 3 + [True] * 5


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
def test_route(device, scoring):
    x, weight = randn(19, 64), randn(16, 64) / 8
    logit_bias, correction = randn(16), randn(16, dtype=torch.float32) / 4
    logits = x.double() @ weight.double().T + logit_bias
    scores = {
        "softmax": logits.softmax(1),
        "sigmoid": logits.sigmoid(),
        "sqrt_softplus": torch.nn.functional.softplus(logits).sqrt(),
    }[scoring]
    ranks = (scores + correction).view(19, 4, 4)
    dropped = ranks.topk(2).values.sum(2).topk(3, largest=False).indices[:, :2]
    ranks[torch.arange(19)[:, None], dropped] = -torch.inf
    expected = ranks.flatten(1).topk(3).indices
    router = moekit.Router(weight, 3, scoring, True, 2.5, 4, 2, logit_bias, correction)
    ids, weights = moekit.route(x, router)
    assert ids.tolist() == expected.tolist()
    chosen = scores.gather(1, expected)
    assert_rounds_to(weights, 2.5 * chosen / chosen.sum(1, keepdim=True), noise=1e-5)

    given = torch.randint(16, (19, 3))
    routes = moekit.route(x, router._replace(renormalize=False, scale=1), ids=given)
    assert routes.ids is given
    assert_rounds_to(routes.weights, scores.gather(1, given), noise=1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_permute_drops_foreign_ids_and_pads_with_zeros(device, dtype):
    x, ids = randn(3, 32, dtype=dtype), torch.tensor([[10, -1], [14, 9], [13, 10]])
    capacity = moekit.permute_capacity(3, 2, 4, block_m=4)
    row_slots, row_experts = torch.empty(2, capacity, dtype=torch.int32)
    rows, starts, sizes, offsets, slot_rows = moekit.permute(
        x, ids, 4, block_m=4, first_expert=10, row_slots=row_slots, row_experts=row_experts
    )
    assert (starts.tolist(), sizes.tolist()) == ([0, 4, 4, 4], [4, 0, 0, 4])
    assert offsets.tolist() == [0, 2, 2, 2, 3]
    assert slot_rows.tolist() == [0, -1, -1, -1, 4, 1]
    assert row_slots[:8].tolist() == [0, 5, -1, -1, 4, -1, -1, -1]
    assert row_experts[:8].tolist() == [0, 0, -1, -1, 3, -1, -1, -1]
    zero = torch.zeros_like(x[0])
    assert same_bits(rows[:8], torch.stack([x[0], x[2], zero, zero, x[2], zero, zero, zero]))


def test_combine_with_bias_and_addend(device):
    rows, bias, addend = randn(5, 32), randn(2, 32), randn(2, 32)
    weights, row_experts = torch.tensor([[0.25, torch.nan], [0.5, 2]]), ints([0, 0, 1, 1, 1])
    out = moekit.combine(
        rows,
        ints([4, -1, 0, 2]),
        weights,
        bias=bias,
        row_experts=row_experts,
        addend=addend,
        dtype=torch.float32,
    )
    biased = rows.float() + bias[row_experts]
    expected = torch.stack([biased[4] / 4, biased[0] / 2 + 2 * biased[2]]) + addend
    assert_rounds_to(out, expected, noise=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("activation", [None, moekit.Clamped(10), moekit.GptOss()], ids=repr)
def test_swiglu(device, activation, interleaved):
    gate, up, biases = 8 * randn(7, 24), 8 * randn(7, 24), (randn(2, 24), randn(2, 24))
    gate_up = torch.stack([gate, up], -1 if interleaved else -2).flatten(1)
    ids = ints([0, 1, 1, 0, 1, 0, 0])
    out = moekit.swiglu(
        gate_up, activation=activation, interleaved=interleaved, biases=biases, row_experts=ids
    )
    exact = reference.activate(
        gate.float() + biases[0][ids], up.float() + biases[1][ids], activation
    )
    assert_rounds_to(out, exact, noise=1e-5)


@pytest.mark.parametrize("count_type", [torch.int32, torch.int64])
def test_masked_swiglu(device, count_type):
    gate_up, counts = randn(4, 8, 32), torch.tensor([5, 8, 0, 3], dtype=count_type)
    out = moekit.swiglu(gate_up, counts, out=poisoned(4, 8, 16))
    valid = torch.arange(8) < counts[:, None]
    assert_rounds_to(
        out[valid], reference.activate(*gate_up[valid].float().chunk(2, -1)), noise=1e-5
    )
    assert out[~valid].isnan().all()


@pytest.mark.parametrize(
    "dtype",
    [
        *FLOATS,
        torch.float64,
        torch.int8,
        torch.uint16,
        torch.complex64,
        torch.float8_e5m2,
        torch.float4_e2m1fn_x2,
    ],
)
def test_write_slice_into_an_interleaved_cache(device, dtype):
    size = dtype.itemsize
    cache = torch.randint(256, (4, 2, 16, 8 * size), dtype=torch.uint8)
    source = torch.randint(256, (2, 3, 4 * size), dtype=torch.uint8)
    expected = cache.clone()
    expected[1:3, 0, 5:8, 2 * size : 6 * size] = source
    keys = cache.view(dtype)[:, 0]
    assert moekit.write_slice(keys, source.view(dtype), (1, 5, 2)) is keys
    assert torch.equal(cache, expected)


def test_write_slice_at_a_position_on_the_device(device):
    cache = torch.zeros(2, 3, 4)
    for step in (-1, 0, 2, 3, 2**40):
        token = torch.full((2, 1, 4), step + 10.0)
        moekit.write_slice(cache, token, position=torch.tensor(step), axis=-2)
    assert torch.equal(cache, torch.tensor([10.0, 0, 12])[:, None].expand(2, 3, 4))
