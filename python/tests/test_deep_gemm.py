from functools import partial

import deep_gemm_problems as problems
import pytest
import torch
from reference import (
    assert_rounds_to,
    dequantize,
    ints,
    poisoned,
    quantize,
    quantize_fp4,
    randn,
    same_bits,
)

import moekit
from moekit import deep_gemm
from moekit.deep_gemm.testing import bench, calc_diff, count_bytes, get_arch_major


@pytest.fixture(autouse=True)
def leave_gpu_memory_to_other_workers():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "make", problems.K_MAJOR + problems.MN_MAJOR + problems.FP4, ids=problems.name
)
def test_every_form_by_both_metrics(device, make):
    problem = make()
    d = problem.run(deep_gemm)
    for part in problem.parts:
        assert calc_diff(d[part.where], part.unquantized) < (
            0.01 if make in problems.FP4 else 0.001
        )
        assert_rounds_to(d[part.where], part.exact)


@pytest.mark.parametrize("make", problems.K_MAJOR, ids=problems.name)
def test_agrees_with_deep_gemm(gpu, make):
    original = pytest.importorskip("deep_gemm")
    problem = make()
    ours, theirs = problem.run(deep_gemm), problem.run(original)
    for part in problem.parts:
        assert_rounds_to(ours[part.where], theirs[part.where], roundings=2, noise=1e-3)


def test_prefix_sums_follow_the_alignment_setting(device):
    a, b = quantize(randn(64, 128)), quantize(randn(3, 16, 128), "tile")
    deep_gemm.set_mk_alignment_for_contiguous_layout(32)
    try:
        for zeroed in (True, False):
            d, options = poisoned(64, 16), {"use_psum_layout": True, "ensure_zero_padding": zeroed}
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ints([5, 32, 40]), **options)
            for group, rows in ((0, slice(5)), (2, slice(32, 40))):
                assert_rounds_to(d[rows], dequantize(a)[rows] @ dequantize(b, "tile")[group].T)
            assert (d[5:32] == 0).all() if zeroed else d[5:32].isnan().all()
    finally:
        deep_gemm.set_mk_alignment_for_contiguous_layout(128)


def test_casts(device):
    x = randn(300, 256).T
    casts = {"row": "token", "column": "channel", "tile": "block"}
    for block, name in casts.items():
        for use_ue8m0 in (False, True):
            got = getattr(deep_gemm.utils, f"per_{name}_cast_to_fp8")(x, use_ue8m0)
            assert all(map(same_bits, got, quantize(x, block, use_ue8m0)))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_column_major_scales(device, batch):
    scales = torch.rand(*batch, 5, 3)
    groups = batch[0] if batch else None
    aligned = deep_gemm.transform_sf_into_required_layout(
        scales, 5, 300, (1, 128, 128), groups, True
    )
    assert torch.equal(aligned, scales)
    assert aligned.stride() == (24, 1, 8)[-scales.dim() :]
    assert deep_gemm.get_mn_major_tma_aligned_tensor(aligned) is aligned
    assert (
        deep_gemm.transform_sf_into_required_layout(scales, 600, 300, (128, 128), groups) is scales
    )


def test_small_helpers():
    assert (deep_gemm.ceil_div(129, 128), deep_gemm.align(129, 128)) == (2, 256)
    rounded = deep_gemm.ceil_to_ue8m0(torch.tensor([0, 0.3, -1, 1.001]))
    assert rounded.tolist() == [2**-126, 0.5, 1, 2]
    assert count_bytes((randn(3), [torch.zeros(2)]), None) == 14
    assert calc_diff(torch.tensor([1.0, 2]), torch.tensor([2.0, 1])) == pytest.approx(0.2)
    assert calc_diff(torch.zeros(2), torch.zeros(2)) == 0


def test_gpu_helpers(gpu):
    assert get_arch_major() >= 9
    x = randn(1024, 1024)
    assert bench(lambda: moekit.quantize(x), high_precision=True) > 0


def test_a_limit_on_multiprocessors(device):
    a, b, d = quantize(randn(300, 256)), quantize(randn(512, 256), "tile"), poisoned(300, 512)
    everything = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(3)
    try:
        assert deep_gemm.get_num_sms() == moekit.max_compute_units() == 3
        deep_gemm.fp8_gemm_nt(a, b, d)
    finally:
        deep_gemm.set_num_sms(0)
    assert deep_gemm.get_num_sms() == everything
    assert_rounds_to(d, dequantize(a) @ dequantize(b, "tile").T)


def test_refusals():
    a, b, d = quantize(randn(16, 256)), quantize(randn(16, 256), "tile"), poisoned(16, 16)
    with pytest.raises(NotImplementedError, match="FP4"):
        deep_gemm.fp8_fp4_gemm_nt((a[0].view(torch.int8), a[1]), b, d)
    with pytest.raises(NotImplementedError, match=r"got \(1, 32\)"):
        deep_gemm.fp8_fp4_gemm_nt(a, b, d, recipe_a=(1, 32), recipe_b=(1, 32))
    with pytest.raises(ValueError, match="`b` must have scale blocks"):
        deep_gemm.fp8_gemm_nt(a, b, d, recipe=(1, 1, 128))
    with pytest.raises(ValueError, match="`ks_cpu` must be 2 multiples of 128"):
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(
            a, a, poisoned(2, 16, 16), [64, 192], ints([64, 192])
        )
    with pytest.raises(ValueError, match="`recipe` must have 3 sizes"):
        deep_gemm.fp8_gemm_nt(a, b, d, recipe=(1, 128))
    with pytest.raises(TypeError, match=r"`a.scales` must be a torch.Tensor"):
        deep_gemm.fp8_gemm_nt((a[0], None), b, d)
    with pytest.raises(ValueError, match="`b` must have 2 or 3 axes"):
        deep_gemm.fp8_gemm_nn(a, (b[0][0], b[1]), d)
    with pytest.raises(TypeError, match="`alpha` must be a number, but got Tensor"):
        deep_gemm.fp8_gemm_nt(a, b, d, alpha=randn(2))
    with pytest.raises(ValueError, match="`new_num_sms` must not be negative"):
        deep_gemm.set_num_sms(-1)
    assert d.isnan().all()


def test_a_missing_output_is_refused():
    a, b = quantize(randn(16, 128)), quantize(randn(16, 128), "tile")
    stack, columns = quantize(randn(1, 16, 128), "tile"), quantize(randn(128, 16), "column")
    for call in (
        lambda: deep_gemm.fp8_gemm_nt(a, b, None),
        lambda: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, stack, None, ints([0] * 16)),
        lambda: deep_gemm.k_grouped_fp8_gemm_tn_contiguous(columns, columns, None, [], ints([128])),
    ):
        with pytest.raises(TypeError, match=r"`d` must be a torch.Tensor"):
            call()


@pytest.mark.parametrize("fp4", [False, True])
def test_alpha_scales_the_product_and_not_c(device, fp4):
    a, c, d = quantize(randn(20, 256)), randn(20, 32), poisoned(20, 32)
    if fp4:
        b, values = quantize_fp4(randn(32, 256))
    else:
        values = dequantize(b := quantize(randn(32, 256), "tile"), "tile")
    recipes = {"recipe_a": (1, 128), "recipe_b": (1, 32) if fp4 else (128, 128)}
    deep_gemm.fp8_fp4_gemm_nt(a, b, d, c=c, alpha=-0.3, epilogue=None, **recipes)
    product = -0.3 * dequantize(a) @ values.T
    # With FP4, the product is rounded before `c` is added.
    assert_rounds_to(d, (product.bfloat16().float() if fp4 else product) + c, 1 + 2 * fp4)


def every_gemm():
    """Each function with its output, as a call that takes further keywords."""
    a, b = quantize(randn(16, 128)), quantize(randn(1, 16, 128), "tile")
    columns, d = quantize(randn(128, 16), "column"), poisoned(1, 16, 16)
    stacked, k_first = (a[0][None], a[1][None]), (b[0].mT.contiguous(), b[1].mT)
    return d, [
        partial(deep_gemm.fp8_gemm_nt, a, (b[0][0], b[1][0]), d[0]),
        partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, a, b, d[0], ints([0] * 16)),
        partial(deep_gemm.m_grouped_fp8_gemm_nn_contiguous, a, k_first, d[0], ints([0] * 16)),
        partial(deep_gemm.m_grouped_fp8_gemm_nt_masked, stacked, b, d, ints([16]), 16),
        partial(
            deep_gemm.k_grouped_fp8_gemm_tn_contiguous, columns, columns, d, [128], ints([128])
        ),
    ]


def test_what_is_not_supported_is_refused_by_name():
    d, calls = every_gemm()
    refusals = [(call, "epilogue") for call in calls] + [(calls[4], "use_psum_layout")]
    refusals += [(calls[3], name) for name in ("enable_overlap", "max_block_n", "signal")]
    for call, name in refusals:
        with pytest.raises(NotImplementedError, match=f"`{name}` is not supported"):
            call(**{name: 1})
    assert d.isnan().all()


def test_compile_mode_runs_nothing(device):
    d, calls = every_gemm()
    for call in calls:
        d.fill_(torch.nan)
        deep_gemm.set_compile_mode(1)
        try:
            assert deep_gemm.get_compile_mode() == 1
            call()
        finally:
            deep_gemm.set_compile_mode(0)
        assert d.isnan().all()
        call(epilogue=None)
        assert d.isfinite().all()
    with pytest.raises(ValueError, match="`new_compile_mode` must be 0 or 1"):
        deep_gemm.set_compile_mode(2)


def test_deterministic_algorithms_give_a_row_the_same_bits_in_any_batch(device):
    a, b = quantize(randn(300, 4096)), quantize(randn(128, 4096), "tile")
    outputs = [poisoned(m, 128) for m in (1, 17, 300)]
    assert not deep_gemm.get_deterministic_algorithms()
    deep_gemm.use_deterministic_algorithms(True)
    try:
        assert moekit.batch_invariant()
        for d in outputs:
            deep_gemm.fp8_gemm_nt((a[0][: len(d)], a[1][: len(d)]), b, d)
    finally:
        deep_gemm.use_deterministic_algorithms(False)
    assert all(same_bits(d, outputs[-1][: len(d)]) for d in outputs)


def test_pdl_can_be_turned_off_and_changes_no_result(device):
    d, (call, *_) = every_gemm()
    assert deep_gemm.get_pdl()
    call()
    expected = d.clone()
    deep_gemm.set_pdl(False)
    try:
        assert not deep_gemm.get_pdl()
        d.fill_(torch.nan)
        call()
    finally:
        deep_gemm.set_pdl(True)
    assert same_bits(d, expected)


def test_scales_in_the_padding_of_a_psum_layout_may_hold_anything(device):
    scales, ends = torch.ones(256, 4), ints([3, 130])
    scales[3:128] = torch.nan
    packed = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales, psum_layout=ends)
    assert packed[[0, 2, 128, 129], 0].tolist() == [0x7F7F7F7F] * 4
    moved = deep_gemm.transform_sf_into_required_layout(
        scales, 256, 512, (1, 128), psum_layout=ends
    )
    assert same_bits(moved, scales)
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(4, num_groups=2) == 128
