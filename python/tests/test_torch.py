"""torch.compile, fake tensors and CUDA graphs."""

import pytest
import torch
from reference import ints, quantize, quantize_fp4, randn, random_experts, same_bits
from torch._subclasses import FakeTensorMode

import moekit
from moekit import deep_gemm


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def every_op():
    """A function of hidden states that calls each op, and reads no row that was left unwritten."""
    experts, shared = random_experts(4), random_experts()
    router = moekit.Router(torch.nn.Parameter(randn(4, 256) / 16, requires_grad=False), 2)
    gate_up, square = quantize(randn(4, 512, 256) / 16, "tile"), quantize(randn(256, 256), "tile")
    gradients, parts, position = quantize(randn(256, 32), "column"), ints([128, 128]), ints([1])
    fp4, _ = quantize_fp4(randn(256, 256) / 16)

    def run(x):
        ids, weights = moekit.route(x, router)
        rows = moekit.permute(x, ids, 4, block_m=1)
        inner = moekit.swiglu(moekit.grouped_gemm(moekit.quantize(rows.rows), gate_up, rows.spans))
        x = moekit.combine(inner, rows.slot_rows, moekit.route(x, router, ids=ids).weights)
        x = moekit.moe_layer(x, experts, router, shared=shared, activation=moekit.Clamped(10.0))
        x = moekit.moe_layer(x, experts, ids=ids, weights=weights)
        x = moekit.dequantize(moekit.quantize(x))
        deep_gemm.fp8_gemm_nt(deep_gemm.per_token_cast_to_fp8(x, False), square, x, c=x)
        packed = deep_gemm.per_token_cast_to_fp8(x, True, use_packed_ue8m0=True)
        deep_gemm.fp8_fp4_gemm_nt(packed, fp4, x, recipe_a=(1, 128), recipe_b=(1, 32))
        cache = moekit.write_slice(x.new_zeros(x.shape[0] + 2, 256), x, position=position)
        return cache, moekit.k_grouped_gemm(gradients, gradients, parts)

    return run


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole_and_gives_the_same_bits(device, dynamic):
    run = every_op()
    compiled = torch.compile(run, fullgraph=True, dynamic=dynamic)
    for tokens in (5, 24):
        x = randn(tokens, 256)
        assert all(map(same_bits, compiled(x), run(x)))


def test_one_compilation_serves_every_batch_size(device):
    experts, router = random_experts(4), moekit.Router(randn(4, 256), 2)
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    layer = torch.compile(moekit.moe_layer, backend=counting, fullgraph=True, dynamic=True)
    for tokens in (3, 9, 70):
        assert layer(randn(tokens, 256), experts, router).shape == (tokens, 256)
    assert len(graphs) == 1


def test_a_compiled_function_writes_into_its_arguments(device):
    @torch.compile(fullgraph=True)
    def append(cache, token, position):
        moekit.write_slice(cache[:, 0], token, position=position, axis=1)
        position += 1

    cache, position = torch.zeros(2, 2, 3, 4), ints([0])
    for step in range(3):
        append(cache, torch.full((2, 1, 4), step + 1.0), position)
    assert torch.equal(cache[:, 0], torch.tensor([1.0, 2, 3])[:, None].expand(2, 3, 4))
    assert not cache[:, 1].any()


WRITES = {
    "write_slice": lambda x, out: moekit.write_slice(out[:, :8], x[:, :8]),
    "swiglu": lambda x, out: moekit.swiglu(x, out=out[:, :64]),
    "deep_gemm": lambda x, out: deep_gemm.fp8_gemm_nt(*[moekit.quantize(x)] * 2, out),
}


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_into_a_saved_tensor_fails_the_backward_pass(device, name, backend):
    write = WRITES[name]
    if backend:
        write = torch.compile(write, backend=backend, fullgraph=True)
    x, out, weight = randn(128, 128), randn(128, 128), randn(128, 128).requires_grad_()
    of_input, of_output = (weight * x).sum(), (weight * out).sum()
    write(x, out)
    of_input.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        of_output.backward()


def test_every_output_gets_a_new_version(device):
    out = torch.zeros(3, 128).to(torch.float8_e4m3fn), torch.zeros(3, 1)
    before = [part._version for part in out]
    moekit.quantize(randn(3, 128), out=out)
    assert [part._version - 1 for part in out] == before


def test_inference_tensors_have_no_version_to_change(device):
    with torch.inference_mode():
        cache = moekit.write_slice(torch.zeros(2), torch.ones(1))
    assert moekit.write_slice(cache, torch.ones(1), [1]).all()


def test_fake_tensors_run_no_kernel():
    with FakeTensorMode():
        out = moekit.gemm(moekit.quantize(randn(7, 128)), moekit.quantize(randn(32, 128), "tile"))
    assert (out.shape, out.dtype) == ((7, 32), torch.bfloat16)


def test_schemas_say_what_is_written(device):
    x, ids = randn(3, 128), ints([[0], [1], [1]])
    codes, scales = torch.zeros(3, 128).to(torch.float8_e4m3fn), torch.zeros(3, 1)
    sorted_rows = [torch.zeros_like(part) for part in moekit.permute(x, ids, 2, block_m=1)]
    calls = {
        "quantize": (x, None, codes, scales, "row", False),
        "permute": (x, ids, *sorted_rows, ints([7] * 3), ints([7] * 3), 2, 1, 0),
    }
    for name, arguments in calls.items():
        operator = getattr(torch.ops.moekit, name).default
        before = [part.clone() if torch.is_tensor(part) else None for part in arguments]
        operator(*arguments)
        for declared, old, new in zip(operator._schema.arguments, before, arguments, strict=True):
            assert (old is not None and not same_bits(old, new)) == declared.is_write, declared.name


def test_a_graph_replays_with_new_routing(gpu):
    run, x = every_op(), randn(6, 256)
    graph = torch.cuda.CUDAGraph()
    # There is no warm-up: these shapes are first planned inside the capture.
    with torch.cuda.graph(graph):
        outputs = run(x)
    run(randn(4096, 256))
    for _ in range(3):
        x.copy_(randn(6, 256))
        graph.replay()
        assert all(map(same_bits, outputs, run(x)))


def test_a_graph_appends_step_after_step(gpu):
    cache, token, position = torch.zeros(2, 4, 8), torch.ones(2, 1, 8), ints([0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        moekit.write_slice(cache, token, position=position, axis=1)
        position += 1
        token += 1
    for _ in range(6):
        graph.replay()
    assert torch.equal(cache, torch.tensor([1.0, 2, 3, 4])[:, None].expand(2, 4, 8))
