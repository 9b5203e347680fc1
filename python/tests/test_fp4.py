"""FP4 weights: the op itself, and the forms that `deep_gemm` brings to it."""

import pytest
import torch
from reference import (
    assert_rounds_to,
    dequantize,
    exponents,
    ints,
    poisoned,
    quantize,
    quantize_fp4,
    randn,
    same_bits,
)
from torch.nn.functional import pad

import moekit
from moekit import deep_gemm

RECIPES = {"recipe_a": (1, 128), "recipe_b": (1, 32)}


def mxfp4(*shape):
    (codes, scales), values = quantize_fp4(randn(*shape))
    return (codes, exponents(scales)), values


def tiled(matrix, rows, columns):
    tiles = matrix.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).transpose(-2, -3)
    return tiles.reshape(matrix.shape)


@pytest.mark.parametrize("code_type", ["int8", "uint8", "float4_e2m1fn_x2"])
@pytest.mark.parametrize("scale_type", ["uint8", "float8_e8m0fnu"])
def test_the_first_code_is_the_low_half_in_every_type(device, code_type, scale_type):
    a = torch.eye(2, 128).to(torch.float8_e4m3fn), torch.tensor(0.5).expand(2, 1)
    codes = torch.zeros(16, 64, dtype=torch.uint8)
    codes[0, 0] = 0xF2
    scales = torch.full((16, 4), 128, dtype=torch.uint8)
    b = codes.view(getattr(torch, code_type)), scales.view(getattr(torch, scale_type))
    d = poisoned(2, 16)
    deep_gemm.fp8_fp4_gemm_nt(a, b, d)
    assert moekit.fp8_fp4_gemm(a, b)[:, 0].tolist() == d[:, 0].tolist() == [1, -6]


@pytest.mark.parametrize("asked", [False, True])
def test_the_fp8_tensor_cores_are_used_on_request(device, asked):
    a, (b, values) = quantize(randn(70, 256)), mxfp4(48, 256)
    out = moekit.fp8_fp4_gemm(a, b, fp8_tensor_cores=asked)
    assert_rounds_to(out, dequantize(a) @ values.T)
    assert ("_fp8_" in moekit.last_plan().kernel) == (asked and device == "cuda")


def test_views_keep_their_offsets_and_strides(device):
    a, ((codes, scales), values) = quantize(randn(5, 256)), mxfp4(50, 512)
    out = moekit.fp8_fp4_gemm(a, (codes[1:49, 64:192], scales[1:49, 4:12]))
    assert_rounds_to(out, dequantize(a) @ values[1:49, 128:384].T)


@pytest.mark.parametrize("layout", ["row_major", "shuffled_b"])
def test_takes_what_mx_quantize_makes(device, layout):
    a, b = quantize(randn(5, 256)), moekit.mx_quantize(randn(48, 256), "mxfp4", layout)
    values = moekit.mx_dequantize(b, dtype=torch.float32)
    assert_rounds_to(moekit.fp8_fp4_gemm(a, b), dequantize(a) @ values.T)
    with pytest.raises(ValueError, match="`a` must have the k of `b`, 224"):
        moekit.fp8_fp4_gemm(a, moekit.mx_quantize(randn(48, 224), "mxfp4", layout))
    with pytest.raises(ValueError, match="E2M1"):
        moekit.fp8_fp4_gemm(a, moekit.mx_quantize(randn(48, 256), "mxfp8", layout))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("form", ["spans", "masked"])
def test_grouped(device, form, shuffled):
    a, ((codes, scales), values) = quantize(randn(40, 256)), mxfp4(2, 48, 256)
    if shuffled:
        codes, scales = tiled(codes, 16, 16), tiled(pad(scales, (0, 0, 0, 16), value=127), 32, 4)
    exact, rows = dequantize(a), moekit.Spans(ints([0, 20]), ints([7, 20]))
    if form == "masked":
        a, rows = [part.unflatten(0, (2, 20)) for part in a], moekit.Masked(rows.sizes)
    out = poisoned(*a[0].shape[:-1], 48)
    b = moekit.Mx(codes, scales, "shuffled_b" if shuffled else "row_major")
    moekit.fp8_fp4_gemm(a, b, rows, expected_rows=8, out=out)
    out = out.view(40, 48)
    assert_rounds_to(out[:7], exact[:7] @ values[0].T)
    assert_rounds_to(out[20:], exact[20:] @ values[1].T)
    assert out[7:20].isnan().all()


@pytest.mark.parametrize("k", [128, 640, 208])
@pytest.mark.parametrize("form", ["floats", "packed", "column_major", "transformed"])
@pytest.mark.parametrize("block", [(1, 32), (1, 128), (32, 32), (128, 128)], ids=str)
def test_forms_of_scales(device, block, form, k):
    x = randn(5, k) * torch.arange(1, 6)[:, None]
    a = deep_gemm.per_token_cast_to_fp8(x, True, use_packed_ue8m0=form != "floats")
    (codes, scales), values = quantize_fp4(randn(144, k) * torch.rand(144, 1), block)
    if form == "transformed":
        scales = deep_gemm.transform_sf_into_required_layout(scales, 144, k, block)
        block = (1, 32) if block[1] == 32 else block
    elif form == "packed":
        scales = deep_gemm.pack_ue8m0_to_int(scales)
    elif form == "column_major":
        scales = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    d = poisoned(5, 144)
    deep_gemm.fp8_fp4_gemm_nt(a, (codes, scales), d, recipe_a=(1, 128), recipe_b=block)
    assert_rounds_to(d, dequantize(quantize(x, power_of_two=True)) @ values.T)


def test_transformed_scales_are_read_in_place(device, monkeypatch):
    (codes, scales), _ = quantize_fp4(randn(16, 256))
    scales = deep_gemm.transform_sf_into_required_layout(scales, 16, 256, (1, 32))
    a, seen = quantize(randn(3, 256)), []
    monkeypatch.setattr(moekit._library, "fp8_fp4_gemm", lambda *given: seen.extend(given[:4]))
    deep_gemm.fp8_fp4_gemm_nt(a, (codes, scales), poisoned(3, 16), **RECIPES)
    assert [part.data_ptr() for part in seen] == [part.data_ptr() for part in (*a, codes, scales)]


def test_a_scale_that_is_no_power_of_two_gives_nan(device):
    a, ((codes, scales), values) = quantize(randn(3, 256)), quantize_fp4(randn(16, 256))
    scales[:6, 3] = torch.tensor([0.75, 1 + 2**-23, -1, 2**-130, float("inf"), float("nan")])
    scales[6:8, 0], values[6:8, :32] = torch.tensor([0, 2**-127]), 0
    d = poisoned(3, 16).zero_()
    deep_gemm.fp8_fp4_gemm_nt(a, (codes, scales), d, **RECIPES)
    assert d[:, :6].isnan().all()
    assert_rounds_to(d[:, 6:], dequantize(a) @ values[6:].T)


@pytest.mark.parametrize("in_place", [False, True])
def test_addend(device, in_place):
    a, (b, _), c = quantize(randn(5, 128)), mxfp4(32, 128), 10 * randn(5, 32)
    expected, d = moekit.fp8_fp4_gemm(a, b) + c, c if in_place else poisoned(5, 32)
    deep_gemm.fp8_fp4_gemm_nt(a, b, d, c, **RECIPES)
    assert same_bits(d, expected)


def test_zero_sizes(device):
    for m, n, k in [(0, 16, 128), (3, 0, 128), (3, 16, 0)]:
        a = torch.zeros(m, k).to(torch.float8_e4m3fn), torch.ones(m, k // 128)
        b, d = (torch.zeros(n, k // 2, dtype=torch.int8), torch.ones(n, k // 32)), poisoned(m, n)
        deep_gemm.fp8_fp4_gemm_nt(a, b, d, **RECIPES)
        assert not d.any()


@pytest.mark.parametrize("gran_k", [32, 128])
@pytest.mark.parametrize("packed", [False, True])
def test_casts(device, gran_k, packed):
    x = randn(6, 208)
    (codes, scales), values = quantize_fp4(x, (1, gran_k))
    got = deep_gemm.per_token_cast_to_fp4(x, True, gran_k, packed)
    floats = deep_gemm.unpack_ue8m0_from_int(got[1]) if packed else got[1]
    assert torch.equal(got[0], codes)
    assert torch.equal(floats[:, : scales.shape[1]], scales)
    assert torch.equal(deep_gemm.cast_back_from_fp4(*got, gran_k, packed), values)
    transposed = deep_gemm.transpose_packed_fp4(codes)
    unscaled = [deep_gemm.cast_back_from_fp4(c, torch.ones(1, 2)) for c in (codes, transposed)]
    assert torch.equal(unscaled[0].T, unscaled[1])


def test_casts_of_known_values(device):
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, -3.5, 5, 6], [0] * 8, [float("nan")] * 8])
    values = deep_gemm.cast_back_from_fp4(*deep_gemm.per_token_cast_to_fp4(x, True))
    assert values[:2].tolist() == [[0, 0.5, 1, 1.5, 2, -3, 4, 6], [0] * 8]
    assert values[2].isnan().all()
    packed = deep_gemm.pack_ue8m0_to_int(torch.tensor([[1, 2, 2**-127, 0.5], [3, 1, 1, 1]]))
    assert packed.tolist() == [[0x7E00807F], [0x7F7F7FFF]]
    assert deep_gemm.unpack_ue8m0_from_int(packed)[0].tolist() == [1, 2, 2**-127, 0.5]
    assert deep_gemm.unpack_ue8m0_from_int(packed)[1, 0].isnan()


@pytest.mark.parametrize("size", [0, -32])
def test_block_sizes_are_positive(size):
    x, utils = randn(4, 128), deep_gemm.utils
    packed, sf = utils.per_token_cast_to_fp4(x, True)
    for name, function, *arguments in [
        ("gran_k", utils.per_token_cast_to_fp4, x, True, size),
        ("gran_k", utils.per_token_cast_to_fp8, x, True, size),
        ("gran_k", utils.per_channel_cast_to_fp8, x, True, size),
        ("gran_k", utils.per_block_cast_to_fp8, x, True, size),
        ("gran_k", utils.cast_back_from_fp4, packed, sf, size),
        ("recipe", utils.transform_sf_into_required_layout, sf, 4, 128, (1, size)),
        ("recipe", utils.transform_sf_into_required_layout, sf, 4, 128, (size, 128)),
        ("element_size", utils.get_tma_aligned_size, 4, size),
        ("y", utils.align, 4, size),
        ("y", utils.ceil_div, 4, size),
    ]:
        with pytest.raises(ValueError, match=f"`{name}` must be .*, but got {size}"):
            function(*arguments)


def test_refusals():
    a, (b, _), d = quantize(randn(4, 256)), quantize_fp4(randn(16, 256)), poisoned(4, 16)
    gemm = deep_gemm.fp8_fp4_gemm_nt
    with pytest.raises(NotImplementedError, match="`d` must be bfloat16"):
        gemm(a, b, d.float(), **RECIPES)
    with pytest.raises(NotImplementedError, match=r"got \(1, 16\)"):
        gemm(a, b, d, recipe_a=(1, 128), recipe_b=(1, 16))
    with pytest.raises(ValueError, match=r"128x128, which `recipe_b` sets, but got \[16, 8\]"):
        gemm(a, b, d)
    with pytest.raises(ValueError, match=r"`k` of 256 like `b`, but got .* \[4, 240\]"):
        gemm((a[0][:, :240], a[1]), b, d, **RECIPES)
    with pytest.raises(ValueError, match="`c` must have the type and shape"):
        gemm(a, b, d, randn(1, 16), **RECIPES)
    with pytest.raises(ValueError, match="`a`'s scales must end in"):
        gemm((a[0], a[1].int()), b, d, **RECIPES)
    with pytest.raises(ValueError, match="UE8M0 scales must be"):
        gemm(a, (b[0], b[1].bfloat16()), d, **RECIPES)
    with pytest.raises(ValueError, match=r"`b.scales` must have type E8M0"):
        moekit.fp8_fp4_gemm(a, b, out=d)
    with pytest.raises(ValueError, match="`b` must have stride 1"):
        moekit.fp8_fp4_gemm(a, (b[0].T.contiguous().T, exponents(b[1])), out=d)
    with pytest.raises(ValueError, match=r"`b.codes` must have type E2M1, but got I32"):
        moekit.fp8_fp4_gemm(a, (b[0].int(), exponents(b[1])), out=d)
    assert d.isnan().all()
