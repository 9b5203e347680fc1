"""The layer on operands in the forms that serving engines hand over."""

import copy

import families
import pytest
import reference
import torch
from reference import assert_same_tokens, quantize, randn, random_experts, same_bits

import moekit
from moekit.nn import MoeLayer

EXPERTS, TOP_K, HIDDEN, TOKENS = 6, 2, 256, 9


def problem(tokens=TOKENS):
    weights, ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
    return randn(tokens, HIDDEN), random_experts(EXPERTS), {"ids": ids, "weights": weights}


def some(experts, ids):
    return moekit.Experts(*((codes[ids], scales[ids]) for codes, scales in experts))


def test_fp8_input_has_the_bits_of_the_floats_that_it_came_from(device):
    x, experts, routes = problem(40)
    codes, scales = quantize(x)
    by_column = scales.T.contiguous().T
    got = moekit.moe_layer((codes, by_column), experts, **routes)
    assert got.dtype == torch.bfloat16
    assert_same_tokens(got, reference.layer(x, experts, **routes))
    with moekit.force_kernel(moekit.last_plan().kernel):
        assert same_bits(got, moekit.moe_layer(x, experts, **routes))
    stacked = codes.view(2, 20, -1), scales.view(2, 20, -1)
    wide = moekit.moe_layer(stacked, experts, **routes, dtype=torch.float32)
    assert (wide.shape, wide.dtype) == ((2, 20, HIDDEN), torch.float32)
    assert same_bits(wide.bfloat16().view(40, -1), got)


@pytest.mark.parametrize("compiled", [False, True])
def test_in_place_with_a_workspace_a_map_and_strided_routes(device, compiled):
    x, experts, routes = problem()
    ids, weights = routes["ids"].T.contiguous().T, routes["weights"].bfloat16()
    held, places = some(experts, [5, 1, 2]), torch.tensor([-1, 1, 2, 7, -1, 0])
    ours = (ids == 5) | (ids == 1) | (ids == 2)
    expected = reference.layer(x, experts, ids, weights.float() * ours)
    options = {"ids": ids, "weights": weights.repeat(1, 2)[:, 2:], "expert_map": places}
    size = moekit.layer_workspace_bytes(TOKENS, x[:0], held, **options)
    workspace = torch.zeros(size + 1, dtype=torch.uint8)[1:]

    def run(x):
        return moekit.moe_layer(x, held, **options, workspace=workspace, out=x)

    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    assert run(x).data_ptr() == x.data_ptr()
    assert_same_tokens(x[ours.any(1)], expected[ours.any(1)])
    assert workspace.any()
    assert not x[~ours.any(1)].any()
    with pytest.raises(ValueError, match=f"`workspace` must hold {size} bytes"):
        moekit.moe_layer(x, held, **options, workspace=workspace[1:])


@pytest.mark.parametrize("fp8", [False, True])
def test_batches_with_counts(device, fp8):
    x, experts = randn(EXPERTS, 5, HIDDEN), random_experts(EXPERTS)
    counts = torch.tensor([5, 0, 2, 99, -3, 1])
    used = torch.arange(5) < counts[:, None]
    ids = torch.arange(EXPERTS).repeat_interleave(5)[:, None]
    expected = reference.layer(x.flatten(0, 1), experts, ids, torch.ones(len(ids), 1))
    x[~used] = torch.nan
    got = moekit.moe_layer(quantize(x) if fp8 else x, experts, counts=counts)
    assert_same_tokens(got[used], expected[used.flatten()])
    assert not got[~used].any()


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4", "bf16"])
def test_tensor_parallel_shards_that_end_inside_a_block(device, format):
    shapes = (2, 200, 64), (2, 200, 64), (2, 64, 200)
    # Every format holds these weights exactly.
    gate, up, down = (torch.randint(-1, 2, shape) / 8 for shape in shapes)
    x, ids = torch.randn(4, 64), torch.tensor([[0], [1], [1], [0]])
    inner = reference.activate(*((whole[ids[:, 0]] @ x[..., None]) for whole in (gate, up)))
    shards = zip(gate.chunk(4, 1), up.chunk(4, 1), down.chunk(4, 2), strict=True)
    routes = {"ids": ids, "weights": torch.ones(4, 1)}
    got = sum(moekit.moe_layer(x, moekit.quantize_experts(*s, format), **routes) for s in shards)
    expected = (down[ids[:, 0]] @ inner)[..., 0]
    # Two roundings to E4M3 at most.
    assert ((got - expected).norm(dim=1) < 0.085 * expected.norm(dim=1)).all()


def test_a_module_holds_any_set_of_experts(device, tmp_path):
    families.RELEASED["deepseek-v3"]().save(tmp_path)
    whole = MoeLayer.from_checkpoint(tmp_path, 1)
    sets = range(0, 16, 2), [15, 1, 3], (5, 7, 9, 11, 13)
    shards = [MoeLayer.from_checkpoint(tmp_path, 1, experts=ids) for ids in sets]
    assert [shard.held_experts for shard in shards] == [tuple(ids) for ids in sets]
    x = randn(7, whole.hidden, dtype=torch.float32)
    reference.assert_rounds_to(sum(shard(x) for shard in shards).bfloat16(), whole(x))

    compiled = torch.compile(copy.deepcopy(shards[1]), fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(x), shards[1](x))
    shards[1].load_state_dict(shards[1].state_dict())
    reordered = MoeLayer.from_checkpoint(tmp_path, 1, experts=[1, 3, 15])
    with pytest.raises(ValueError, match=r"be of the experts in \(15, 1, 3\)"):
        shards[1].load_state_dict(reordered.state_dict())
    for wrong in [1, 1], [-1, 4], [3, 16], {1, 2}, range(0, 2**60, 2):
        with pytest.raises(ValueError, match="`experts` must"):
            MoeLayer.from_checkpoint(tmp_path, 1, experts=wrong)


def test_wrong_operands_are_named():
    x, experts, routes = problem()
    codes, scales = quantize(x)
    counts, router = torch.ones(EXPERTS, dtype=torch.int32), moekit.Router(randn(6, HIDDEN), 2)
    both = randn(TOKENS + 1, HIDDEN)
    for message, states, options in [
        ("`hidden_states.scales` must have shape", (codes, scales[:, :1]), routes),
        ("`hidden_states.codes` must have type E4M3", (x, scales), routes),
        ("`dtype` must be one of", codes, routes),
        ("`dtype` must be that of the result", x, routes | {"dtype": torch.float32}),
        ("`out` must not overlap `hidden_states`", both[1:], routes | {"out": both[:-1]}),
        ("`workspace` must not overlap", x, routes | {"workspace": x}),
        ("`workspace` must be contiguous", x, routes | {"workspace": randn(1 << 20)[::2]}),
        ("`expert_map` must have shape", x, {"router": router, "expert_map": counts[:5]}),
        ("`expert_map` must be one of", x, routes | {"expert_map": counts.float()}),
        ("`counts` must come with no router", x[:6, None], {"router": router, "counts": counts}),
        ("`hidden_states` must have 3 axes", x, {"counts": counts}),
    ]:
        with pytest.raises(ValueError, match=message):
            moekit.moe_layer(states, experts, **options)
    for ids in [0, 1], [0, 1, 2, 3, 4, 9]:
        with pytest.raises(ValueError, match="`held_experts` must"):
            MoeLayer(experts, router, held_experts=ids)
