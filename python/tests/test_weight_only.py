"""The formats that multiply BF16 activations, against their values as PyTorch computes them."""

import io

import pytest
import torch
from reference import randn, same_bits

import moekit
from moekit import deep_gemm
from moekit.nn import MoeLayer

FORMATS = "bf16", "fp8_row", "nvfp4", "int4"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def values(weight):
    codes, scales, format, tensor_scales, zero_points, group = weight
    if format in ("bf16", "fp8_row"):
        return codes.double() * (1 if scales is None else scales.double())
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()

    def spread(tensor):
        return tensor.double().repeat_interleave(group or 16, -1)[..., : nibbles.shape[-1]]

    if format == "nvfp4":
        factors = tensor_scales.view(*codes.shape[:-2], 1, 1)
        return E2M1.to(codes.device)[nibbles] * spread(scales) * factors
    return ((nibbles ^ 8) - 8 - (0 if zero_points is None else spread(zero_points))) * spread(
        scales
    )


def asymmetric(*shape, group=64, device="cpu"):
    *rows, k = shape
    groups = *rows, -(-k // group)
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device)
    scales = (torch.rand(groups, device=device) / 64).half()
    zero_points = torch.randint(-8, 8, groups, dtype=torch.int8, device=device)
    return moekit.WeightOnly(codes, scales, "int4", zero_points=zero_points, group=group)


def experts(format, *count, device="cpu"):
    shapes = [(*count, 96, 160), (*count, 96, 160), (*count, 160, 96)]
    if format == "asymmetric":
        return moekit.Experts(*(asymmetric(*shape, device=device) for shape in shapes))
    return moekit.quantize_experts(*(randn(*shape).to(device) / 12 for shape in shapes), format)


def error(got, want):
    return ((got.double() - want).norm(dim=-1) / want.norm(dim=-1)).max().item()


@pytest.mark.parametrize(
    ("format", "least", "most"),
    [("bf16", 0, 0.002), ("fp8_row", 0.02, 0.03), ("nvfp4", 0.08, 0.1), ("int4", 0.08, 0.1)],
)
def test_quantizing_costs_what_the_format_is_known_to(device, format, least, most):
    x = torch.randn(3, 2, 64, 64, device=device)
    x = x.mT * torch.tensor([1e-6, 1e3], device=device)[:, None, None]
    for made, floats in zip(moekit.quantize_experts(*x, format), x, strict=True):
        assert least < error(values(made).flatten(1), floats.flatten(1)) < most


@pytest.mark.parametrize("format", [*FORMATS, "asymmetric"])
def test_a_layer_with_a_gated_shared_expert(device, format):
    routed, shared = experts(format, 4, device=device), experts(format, device=device)
    x, gate = randn(9, 160).to(device), randn(1, 160).to(device) / 12
    router = moekit.Router(randn(4, 160).to(device), 2)
    ids, weights = moekit.route(x, router)

    def expert(gate, up, down):
        return (torch.nn.functional.silu(x.double() @ gate.mT) * (x.double() @ up.mT)) @ down.mT

    each = expert(*map(values, routed))[ids.long(), torch.arange(9, device=device)[:, None]]
    want = (each * weights[..., None]).sum(1)
    want += expert(*map(values, shared)) * (x.double() @ gate.double().T).sigmoid()
    got = moekit.moe_layer(x, routed, router, shared=shared, shared_gate=gate)
    assert error(got, want) < 0.015

    module = MoeLayer(routed, router, shared=shared, shared_gate=gate)
    assert same_bits(module(x), got)
    assert same_bits(torch.compile(module, backend="aot_eager", fullgraph=True)(x), got)
    torch.save((module, module.state_dict()), file := io.BytesIO())
    pickled, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert same_bits(pickled.half()(x), got)
    others = experts(format, 4, device=device), experts(format, device=device)
    other = MoeLayer(others[0], router, shared=others[1], shared_gate=gate)
    other.load_state_dict(state)
    assert same_bits(other(x), got)
    assert same_bits(
        moekit.moe_layer(x, other.experts, router, shared=other.shared, shared_gate=gate), got
    )


def test_bf16_weights_are_used_in_place():
    fused = randn(2, 64, 32)
    assert moekit.quantize_experts(fused, fused, fused.mT, "bf16").up.codes is fused


@pytest.mark.parametrize("group", [32, 128, 288, 4096])
def test_a_grouped_gemm_of_int4(device, group):
    a, b = randn(2, 5, 288).to(device), asymmetric(2, 48, 288, group=group, device=device)
    counts = torch.tensor([5, 5], dtype=torch.int32, device=device)
    got = moekit.weight_only_gemm(a, b, moekit.Masked(counts), dtype=torch.float32)
    assert error(got, a.double() @ values(b).mT) < 0.004


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": 96}, "`b.group` must be a power of two"),
        ({"group": None}, "`b.group` must be given"),
        ({"format": "nvfp4"}, "`b.tensor_scales` must be given"),
        ({"format": "bf16"}, "`b.scales` must be None"),
        ({"format": "fp8"}, "`b.format` must be one of"),
        ({"zero_points": torch.zeros(16, 2, dtype=torch.uint8)}, "zero_points` must have type"),
    ],
)
def test_parts_that_do_not_fit_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        moekit.weight_only_gemm(randn(1, 192), asymmetric(16, 192, group=128)._replace(**change))


def test_projections_of_different_formats_are_refused():
    mixed = experts("int4", 2)._replace(up=experts("asymmetric", 2).up)
    for wrong in mixed, mixed._replace(up=experts("fp8", 2).up):
        with pytest.raises(ValueError, match="`experts` must be three of one format"):
            MoeLayer(wrong)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_deep_gemm_dense(device, layout, dtype):
    a, b = randn(37, 208).to(device), randn(48, 208).to(device)
    want, d = a.double() @ b.double().T, torch.empty(37, 48, dtype=dtype, device=device)
    a, b = a.T.contiguous() if layout[0] == "t" else a, b.T.contiguous() if layout[1] == "n" else b
    gemm, most = getattr(deep_gemm, f"bf16_gemm_{layout}"), max(torch.finfo(dtype).eps / 2, 1e-5)
    gemm(a, b, d)
    assert error(d, want) < most
    gemm(a, b, d, c=d)
    assert error(d, 2 * want) < most
    with pytest.raises(ValueError, match="`a` must be bfloat16"):
        gemm(a.float(), b, d)


def test_deep_gemm_grouped(device):
    a, b = randn(256, 64).to(device), randn(2, 32, 64).to(device)
    want = a.double().view(2, 128, 64) @ b.double().mT
    want[0, 100:] = 0
    ids = torch.tensor([0] * 100 + [-1] * 28 + [1] * 128, dtype=torch.int32, device=device)
    ends = ids.new_tensor([100, 256])
    for run in (
        lambda d: deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, ids),
        lambda d: deep_gemm.m_grouped_bf16_gemm_nn_contiguous(
            a, b.mT, d, ends, use_psum_layout=True
        ),
        lambda d: deep_gemm.m_grouped_bf16_gemm_nt_masked(
            a.view(2, 128, 64), b, d.zero_().view(2, 128, 32), ids.new_tensor([100, 128]), 64
        ),
    ):
        run(d := a.new_ones(256, 32))
        torch.testing.assert_close(d, want.flatten(0, 1).bfloat16())
