"""The MX ops, and AITER's names for them."""

import pytest
import torch
from reference import activate, assert_rounds_to, assert_same_tokens, ints, randn, same_bits

import moekit
from moekit import aiter
from moekit.aiter import test_common
from moekit.aiter.jit.utils.chip_info import get_gfx_runtime
from moekit.aiter.ops import shuffle
from moekit.aiter.utility.fp4_utils import e8m0_to_f32, f32_to_mxfp4, mxfp4_to_f32

FORMATS = ["mxfp8", "mxfp4"]


def values(x):
    """Of a row-major tensor, by PyTorch alone."""
    codes = x.codes.float() if x.codes.is_floating_point() else mxfp4_to_f32(x.codes)
    return codes.double() * e8m0_to_f32(x.scales).repeat_interleave(32, -1)


def varied(*shape):
    """Every block of 32 has a size of its own."""
    return (
        randn(*shape)
        * torch.randint(-3, 4, (*shape[:-1], shape[-1] // 32))
        .exp2()
        .repeat_interleave(32, -1)
        .bfloat16()
    )


def test_decoding_tables():
    bytes_ = torch.tensor([0x72, 0xF2, 0x19], dtype=torch.uint8)
    assert mxfp4_to_f32(bytes_).tolist() == [1, 6, 1, -6, -0.5, 0.5]
    scales = e8m0_to_f32(scale_e8m0_biased=torch.tensor([0, 127, 254, 255], dtype=torch.uint8))
    assert scales[:3].tolist() == [2.0**-127, 1, 2.0**127]
    assert scales[3].isnan()


def test_fp8_codes_are_pytorchs_rounding(device):
    x = varied(3, 5, 96)
    got = moekit.mx_quantize(x)
    scales = (x.double().abs().unflatten(-1, (-1, 32)).amax(-1) / 448).log2().ceil()
    assert torch.equal(got.scales, (scales + 127).byte())
    scaled = x / scales.exp2().repeat_interleave(32, -1)
    assert same_bits(got.codes, scaled.float().to(torch.float8_e4m3fn))


def test_fp4_rules_and_ties(device):
    x = torch.zeros(3, 32)
    x[0, :8], x[1, 0], x[2, 0] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]), 6.5, 7
    rules = {"floor": [127, 127, 127], "even": [127, 127, 128], "round_up": [127, 128, 128]}
    for rule, scales in rules.items():
        got = moekit.mx_quantize(x, "mxfp4", rule=rule)
        assert got.scales.flatten().tolist() == scales
        assert values(got)[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


@pytest.mark.parametrize("format", FORMATS)
def test_layouts_keep_the_values(device, format):
    x = varied(2, 5, 160)
    plain = moekit.mx_quantize(x, format)
    for layout in ["shuffled_scales", "shuffled_b", *["shuffled_a"] * (format == "mxfp8")]:
        shuffled = moekit.mx_shuffle(plain, layout)
        assert all(map(same_bits, shuffled[:2], moekit.mx_quantize(x, format, layout)[:2]))
        assert all(map(same_bits, plain[:2], moekit.mx_shuffle(shuffled, "row_major")[:2]))
        assert torch.equal(moekit.mx_dequantize(shuffled, dtype=torch.float32), values(plain))


def test_views_and_other_byte_types(device):
    whole = moekit.mx_quantize(varied(6, 128), "mxfp4")
    codes, scales = whole.codes[1:, 16:48], whole.scales[1:, 1:3]
    for code_type in (torch.int8, torch.float4_e2m1fn_x2):
        part = moekit.Mx(codes.view(code_type), scales.view(torch.float8_e8m0fnu))
        assert torch.equal(moekit.mx_dequantize(part), values(whole)[1:, 32:96])
    with pytest.raises(ValueError, match="stride 1"):
        moekit.mx_dequantize(moekit.Mx(whole.codes[:, ::2], whole.scales[:, :2]))


@pytest.mark.parametrize("format", FORMATS)
def test_gemm_pads_k_and_takes_groups(device, format):
    a, b = moekit.mx_quantize(varied(7, 160)), moekit.mx_quantize(varied(2, 48, 160), format)
    exact = values(a) @ values(b).mT
    a, b = moekit.mx_shuffle(a, "shuffled_a"), moekit.mx_shuffle(b, "shuffled_b")
    first = moekit.Mx(b.codes[0], b.scales[0], b.layout)
    assert_rounds_to(moekit.mx_gemm(a, first), exact[0], noise=1e-5)
    got = moekit.mx_gemm(a, b, moekit.Spans(ints([3, 0]), ints([4, 3])))
    assert_rounds_to(got, torch.cat([exact[1, :3], exact[0, 3:]]), noise=1e-5)


def test_wrong_operands(device):
    a, b = moekit.mx_quantize(randn(2, 128)), moekit.mx_quantize(randn(32, 128))
    with pytest.raises(ValueError, match=r"`b` must be in the layout ShuffledB, but got RowMajor"):
        moekit.mx_gemm(a, b)
    with pytest.raises(TypeError, match=r"must be a moekit\.Mx"):
        moekit.mx_gemm(a, b[:2])
    with pytest.raises(ValueError, match="the k of `b`, 96, but got 128"):
        moekit.mx_gemm(a, moekit.mx_quantize(randn(32, 96), layout="shuffled_b"))
    with pytest.raises(ValueError, match="multiple of 32, but got 40"):
        moekit.mx_quantize(randn(2, 40))
    stack = moekit.mx_quantize(randn(1, 128, 128))
    with pytest.raises(ValueError, match='in the layout "shuffled_b"'):
        moekit.moe_layer(
            randn(2, 128), moekit.Experts(*[stack] * 3), moekit.Router(randn(1, 128), 1)
        )


def test_padding_hides_no_wrong_size(device):
    def padded(*shape):
        return moekit.mx_quantize(randn(*shape), layout="shuffled_b")

    for shape in ((2, 160), (5, 256)):
        with pytest.raises(ValueError, match=r"`out` must have shape \[5, 160\]"):
            moekit.mx_dequantize(padded(5, 160), out=randn(*shape))
    experts = moekit.Experts(padded(2, 96, 160), padded(2, 96, 160), padded(2, 192, 96))
    with pytest.raises(ValueError, match="`experts` must have a gate and an up of one extent"):
        moekit.moe_layer(randn(2, 192), experts, moekit.Router(randn(2, 192), 1))


@pytest.mark.parametrize("format", FORMATS)
def test_layer_also_when_compiled(device, format):
    x, ids, weights = randn(9, 160), torch.randint(0, 3, (9, 2)), torch.rand(9, 2)
    shapes = (3, 96, 160), (3, 96, 160), (3, 160, 96)
    plain = [moekit.mx_quantize(randn(*shape) / 12, format) for shape in shapes]
    gate, up, down = map(values, plain)
    rows = values(moekit.mx_quantize(x))
    each = activate(rows @ gate.mT, rows @ up.mT) @ down.mT
    expected = (each[ids, torch.arange(9)[:, None]] * weights[..., None]).sum(1)

    def run(x):
        experts = moekit.Experts(*[moekit.mx_shuffle(weight, "shuffled_b") for weight in plain])
        y = moekit.moe_layer(x, experts, ids=ids, weights=weights)
        a, b = moekit.mx_quantize(y, layout="shuffled_a"), moekit.mx_shuffle(plain[0], "shuffled_b")
        return y, moekit.mx_dequantize(a), moekit.mx_gemm(a, b, moekit.RowIds(ids[:, 0].int()))

    assert_same_tokens(run(x)[0], expected)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert all(map(same_bits, compiled(x), run(x)))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("preshuffle", [False, True])
def test_aiter_gemms(device, format, preshuffle):
    a, b = moekit.mx_quantize(varied(34, 384)), moekit.mx_quantize(varied(48, 384), format)
    codes = shuffle.shuffle_mxfp8fp4_a(src=a.codes), shuffle.shuffle_mxfp8fp4_b(src=b.codes)
    scales = [shuffle.shuffle_mxfp8fp4_scale(src=x.scales) for x in (a, b)]
    ours = moekit.mx_shuffle(a, "shuffled_a"), moekit.mx_shuffle(b, "shuffled_b")
    assert all(map(same_bits, (*codes, *scales), [x[part] for part in (0, 1) for x in ours]))

    right, wrong = aiter.gemm_a8w8_mxfp8, aiter.gemm_a8w4_mxfp8
    if format == "mxfp4":
        right, wrong = wrong, right
    operands = codes[0] if preshuffle else a.codes, codes[1], *scales
    got = right(*operands, dtype=aiter.dtypes.bf16, a_preshuffle=preshuffle)
    assert_rounds_to(got, values(a) @ values(b).T, noise=1e-5)
    with pytest.raises(ValueError, match="`B` must"):
        wrong(*operands)
    with pytest.raises(NotImplementedError, match="only bfloat16"):
        right(*operands, dtype=aiter.dtypes.fp32)
    with pytest.raises(ValueError, match="tiles of 2 by 128"):
        shuffle.shuffle_mxfp8fp4_a(a.codes[:3])


def test_aiter_test_helpers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    @test_common.benchmark()
    def measured(size, offset=2.0):
        x = torch.ones(size)
        out, us = test_common.run_perftest(torch.add, x, offset, num_iters=3, needTrace=True)
        out[0] = float("nan")
        return {"timed": us > 0, "err": test_common.checkAllclose(x + offset, out)}

    assert measured(4) == {"size": 4, "offset": 2.0, "timed": True, "err": 0.25}
    assert list(tmp_path.glob("aiter_logs/*/*.json"))
    assert aiter.dtypes.str2tuple(v="2,16,128") == (2, 16, 128)
    assert (get_gfx_runtime() == "none") == (not (torch.version.hip and torch.cuda.is_available()))


def test_aiter_encodes_fp4_to_the_nearest_even_code(device):
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]
    values = torch.tensor([*ties, 0.0, 0.26, 0.74, 2.51, 4.9, 7.0, torch.inf])
    codes = [0, 2, 2, 4, 4, 6, 6, 0, 1, 1, 5, 6, 7, 7]
    packed = f32_to_mxfp4(torch.stack((values, -values), 1))
    assert packed.dtype == aiter.dtypes.fp4x2
    assert packed.view(torch.uint8).tolist() == [[code + 16 * (code + 8)] for code in codes]
    every = torch.arange(256, dtype=torch.uint8).view(2, 4, 32)
    assert same_bits(f32_to_mxfp4(mxfp4_to_f32(every)), every)
    with pytest.raises(ValueError, match="even length, but got 3"):
        f32_to_mxfp4(torch.ones(3))


def test_aiter_check_allclose(caplog):
    b, check = torch.full((10,), 4.0), test_common.checkAllclose
    near, far = b + (torch.arange(10) == 3), b + 3 * (torch.arange(10) == 3)
    for arguments, options, logged in [
        ((), {"tol_err_ratio": 0.2, "msg": "x"}, "x: warning: 1 of 10"),
        ((0.01, 0.01, 0.05, "y"), {"catastrophic_check": True}, "y: failed"),
        (
            (0.01, 0.01, "z"),
            {"printNum": 0},
            "z: failed: 1 of 10 elements are not close, by up to 1: []",
        ),
    ]:
        assert check(near, b, *arguments, **options) == 0.1
        assert logged in caplog.records[-1].getMessage()
    for a, options in (near, {"max_abs_delta": 0.5}), (far, {"catastrophic_check": True}):
        with pytest.raises(AssertionError, match="catastrophic"):
            check(a, b, **options)
        assert check(a, b, tol_err_ratio=0.2, printLog=False, **options) == 1
    assert len(caplog.records) == 5


def test_aiter_run_perftest_options(device):
    x, seen = torch.ones(4), set()

    def add(x, offset):
        seen.add(x.data_ptr())
        return x + offset

    options = {"num_iters": 6, "num_rotate_args": 3, "testGraph": False, "use_cuda_event": False}
    assert test_common.run_perftest(add, x, offset=1, **options)[0].tolist() == [2] * 4
    assert len(seen) == 3
    for name in ("testGraph", "use_cuda_event"):
        if device == "cpu":
            with pytest.raises(NotImplementedError, match=f"`{name}` needs tensors on a GPU"):
                test_common.run_perftest(add, x, 1, **{name: True})
        else:
            assert test_common.run_perftest(add, x, 1, **{name: True})[1] > 0
