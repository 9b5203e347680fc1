"""No function leaves its part out of a gradient in silence."""

import pytest
import torch
from reference import ints, quantize, quantize_fp4, randn, random_experts, same_bits
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.autograd import forward_ad

import moekit
from moekit import aiter, deep_gemm
from moekit.aiter.ops import shuffle
from moekit.nn import MoeLayer

N = 128


def experts(*count):
    return random_experts(*count, hidden=N)


def router():
    return moekit.Router(randn(4, N), 2)


def ids():
    return ints([[0, 1]] * N)


def tiles(*count):
    return quantize(randn(*count, N, N), "tile")


def mx_weight(format):
    return moekit.mx_quantize(randn(N, N), format, "shuffled_b")


def written(write):
    out = randn(N, N)
    write(out)
    return out


def fp4_gemm(a):
    b = quantize_fp4(randn(N, a[0].shape[1]))[0]
    recipes = {"recipe_a": (1, 128), "recipe_b": (1, 32)}
    return written(lambda d: deep_gemm.fp8_fp4_gemm_nt(a, b, d, **recipes))


def aiter_gemm(x):
    a, b = shuffle.shuffle_mxfp8fp4_a(x.to(torch.float8_e4m3fn)), mx_weight("mxfp8")
    return aiter.gemm_a8w8_mxfp8(a, b.codes, b.scales, b.scales)


# Each is a function of one `[N, N]` tensor, named after the op and the operand that it feeds.
CALLS = {
    "quantize_experts": lambda x: moekit.moe_layer(
        randn(2, N), experts(4), router(), shared=moekit.quantize_experts(x.mT, x.mT, x.mT)
    ),
    "permute": lambda x: moekit.permute(x, ids(), 2).rows,
    "combine": lambda x: moekit.combine(x, ints([0, 1]), torch.ones(1, 2)),
    "swiglu": moekit.swiglu,
    "quantize": lambda x: moekit.quantize(x).scales,
    "dequantize": lambda x: moekit.dequantize(moekit.quantize(x)),
    "gemm": lambda x: moekit.gemm(moekit.quantize(x), tiles()),
    "gemm c": lambda x: moekit.gemm(quantize(randn(N, N)), tiles(), c=x),
    "gemm out": lambda x: moekit.gemm(quantize(randn(N, N)), tiles(), out=2 * x),
    "grouped_gemm": lambda x: moekit.grouped_gemm(
        moekit.quantize(x), tiles(1), moekit.PrefixSums(ints([N]))
    ),
    "k_grouped_gemm": lambda x: moekit.k_grouped_gemm(
        *[moekit.quantize(x, "column")] * 2, ints([N])
    ),
    "fp8_fp4_gemm": lambda x: moekit.fp8_fp4_gemm(moekit.quantize(x), mx_weight("mxfp4")),
    "mx_quantize": lambda x: moekit.mx_dequantize(moekit.mx_quantize(x)),
    "mx_shuffle": lambda x: moekit.mx_shuffle(moekit.mx_quantize(x), "shuffled_a").codes.float(),
    "mx_gemm": lambda x: moekit.mx_gemm(moekit.mx_quantize(x), mx_weight("mxfp4")),
    "write_slice": lambda x: moekit.write_slice(randn(N, N), x[:2]),
    "write_slice into a view": lambda x: written(lambda out: moekit.write_slice(out[4:], x[:2])),
    "write_slice over a view": lambda x: moekit.write_slice((2 * x)[4:], randn(2, N)),
    "deep_gemm": lambda x: written(
        lambda d: deep_gemm.fp8_gemm_nt(deep_gemm.per_token_cast_to_fp8(x, False), tiles(), d)
    ),
    "deep_gemm padded": lambda x: fp4_gemm((x[:, :64].to(torch.float8_e4m3fn), torch.ones(N, 1))),
    "aiter": aiter_gemm,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_backward_pass_through_an_op_raises(device, name):
    x = randn(N, N).requires_grad_()
    loss = x.sum() + CALLS[name](x).sum()
    with pytest.raises(NotImplementedError, match="no backward pass"):
        torch.autograd.grad(loss, x)
    with torch.no_grad():
        assert not CALLS[name](x).requires_grad


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_it_raises_in_a_compiled_function_too(device, backend):
    torch.compiler.reset()
    layer, weight, x = MoeLayer(experts(4), router()), tiles(), randn(5, N)

    def block(x):
        return x + moekit.gemm(moekit.quantize(layer(x)), weight)

    compiled = torch.compile(block, fullgraph=True, backend=backend)
    assert not compiled(x).requires_grad
    out = compiled(x.requires_grad_())
    assert same_bits(out.detach(), block(x).detach())
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


def test_a_compiled_backward_pass_adds_no_fp8_gradients():
    """Triton cannot, so on a GPU Inductor would fail before the pass could say what is wrong."""
    torch.compiler.reset()
    weight, sums = tiles(), []

    def block(x):
        quantized = moekit.quantize(x)
        return moekit.gemm(quantized, weight) * moekit.gemm(quantized, weight)

    def note_sums(graph, _):
        adds = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
        sums.extend(node.meta["val"].dtype for node in adds)
        return make_boxed_func(graph)

    compiled = torch.compile(block, fullgraph=True, backend=aot_autograd(fw_compiler=note_sums))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        compiled(randn(5, N).requires_grad_()).sum().backward()
    assert sums
    assert torch.float8_e4m3fn not in sums


def test_a_compiled_backward_pass_raises_if_only_codes_lead_back():
    torch.compiler.reset()
    weight, scales = tiles(), torch.ones(5, 1)

    def block(x):
        return x + moekit.gemm((x.to(torch.float8_e4m3fn), scales), weight)

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with pytest.raises(NotImplementedError, match="no backward pass"):
        compiled(randn(5, N).requires_grad_()).sum().backward()


@pytest.mark.parametrize("name", ["swiglu", "MoeLayer"])
def test_forward_mode_is_refused(name):
    call = CALLS.get(name) or MoeLayer(experts(4), router())
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(call(randn(N, N))).tangent is None
        with pytest.raises(NotImplementedError, match="no forward-mode gradient"):
            call(forward_ad.make_dual(randn(N, N), randn(N, N)))


def test_a_parameter_that_is_filled_with_constants_keeps_its_gradient():
    weight = torch.nn.Parameter(torch.zeros(4))
    moekit.write_slice(weight[1:], torch.ones(2))
    weight.square().sum().backward()
    assert weight.grad.tolist() == [0, 2, 2, 0]


def test_an_autograd_function_may_use_the_ops_in_both_passes():
    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return moekit.write_slice(torch.empty_like(x), x)

        backward = forward

    x = torch.ones(3, requires_grad=True)
    (3 * Copy.apply(x)).sum().backward()
    assert x.grad.tolist() == [3, 3, 3]
