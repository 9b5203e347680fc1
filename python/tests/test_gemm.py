import pytest
import torch
from reference import assert_rounds_to, dequantize, ints, poisoned, quantize, randn, same_bits

import moekit


def k_first(pair):
    """The same values, stored transposed."""
    return moekit.Fp8(*(part.mT.contiguous() for part in pair)).mT


@pytest.mark.parametrize("b_block", ["tile", "row"])
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_dense_layouts_and_recipes(device, layout, b_block):
    a, b = quantize(randn(37, 320)), quantize(randn(192, 320), b_block)
    exact = dequantize(a) @ dequantize(b, b_block).T
    a, b = k_first(a) if layout[0] == "t" else a, k_first(b) if layout[1] == "n" else b
    out = moekit.gemm(a, b)
    assert (out.dtype, out.device.type) == (torch.bfloat16, device)
    assert_rounds_to(out, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("in_place", [False, True])
def test_addend(device, dtype, in_place):
    a, b = quantize(randn(5, 128)), quantize(randn(32, 128), "tile")
    c = 10 * randn(5, 32, dtype=dtype)
    exact = dequantize(a) @ dequantize(b, "tile").T + c
    # Another object for the same memory accumulates too.
    out = moekit.gemm(a, b, c=c, out=c[:] if in_place else None)
    assert out.dtype == dtype
    assert (out.data_ptr() == c.data_ptr()) == in_place
    assert_rounds_to(out, exact)


def test_views_keep_their_offsets_and_strides(device):
    codes, scales = quantize(randn(9, 384))
    a, b = (codes[1:5, 128:], scales[1:5, 1:]), quantize(randn(48, 256), "tile")
    whole = poisoned(6, 128)
    moekit.gemm(a, b, out=whole[1:5, 16:64])
    assert_rounds_to(whole[1:5, 16:64], dequantize(a) @ dequantize(b, "tile").T)
    assert whole.isnan().sum() == whole.numel() - 4 * 48


@pytest.mark.parametrize("form", ["row_ids", "spans", "prefix_sums"])
@pytest.mark.parametrize("b_k_first", [False, True])
def test_grouped(device, form, b_k_first):
    spans = [(0, 70), (80, 0), (80, 21)]
    a, b = quantize(randn(300, 256)), quantize(randn(3, 144, 256), "tile")
    rows = {
        "row_ids": moekit.RowIds(ints([0] * 70 + [-1] * 10 + [2] * 21 + [-1] * 199)),
        "spans": moekit.Spans(*ints(spans).T.contiguous()),
        "prefix_sums": moekit.PrefixSums(ints([70, 80, 101]), alignment=16),
    }[form]
    out = moekit.grouped_gemm(a, k_first(b) if b_k_first else b, rows, out=poisoned(300, 144))
    for weight, (start, size) in zip(dequantize(b, "tile"), spans, strict=True):
        assert_rounds_to(out[start : start + size], dequantize(a)[start : start + size] @ weight.T)
    assert out[128:].isnan().all()


def test_masked(device):
    a, b = quantize(randn(3, 20, 128)), quantize(randn(3, 32, 128), "tile")
    counts = [5, 0, 20]
    rows = moekit.Masked(ints(counts))
    out = moekit.grouped_gemm(a, b, rows, expected_rows=8, dtype=torch.float32)
    exact = dequantize(a) @ dequantize(b, "tile").mT
    assert out.dtype == torch.float32
    for group, count in enumerate(counts):
        assert_rounds_to(out[group, :count], exact[group, :count])


def test_k_grouped(device):
    parts = [128, 0, 256]
    a, b = quantize(randn(384, 40), "column"), quantize(randn(384, 48), "column")
    out = moekit.k_grouped_gemm(a, b, ints(parts))
    pieces = zip(*(dequantize(pair, "column").split(parts) for pair in (a, b)), strict=True)
    assert out.dtype == torch.float32
    assert_rounds_to(out, torch.stack([x.T @ y for x, y in pieces]))


def test_no_rows(device):
    out = moekit.gemm(moekit.quantize(randn(0, 128)), quantize(randn(16, 128), "tile"))
    assert out.shape == (0, 16)


def test_each_alternative_can_be_forced(device):
    a, b = quantize(randn(3, 256)), quantize(randn(128, 256), "tile")
    chosen = moekit.gemm(a, b)
    plan = moekit.last_plan()
    assert (plan.op, plan.kernel) == ("gemm", plan.alternatives[0])
    for name in plan.alternatives:
        with moekit.force_kernel(name):
            assert_rounds_to(moekit.gemm(a, b), dequantize(a) @ dequantize(b, "tile").T)
        assert moekit.last_plan().kernel == name
    with pytest.raises(NotImplementedError, match="no such"), moekit.force_kernel("no such"):
        moekit.gemm(a, b)
    assert same_bits(moekit.gemm(a, b), chosen)


def test_batch_invariance(device):
    x, b = randn(200, 4096), quantize(randn(256, 4096), "tile")
    moekit.set_batch_invariant(True)
    try:
        assert moekit.batch_invariant()
        alone = moekit.gemm(quantize(x[:1]), b)
        plan = moekit.last_plan()
        among_others = moekit.gemm(quantize(x), b)
    finally:
        moekit.set_batch_invariant(False)
    assert torch.equal(alone[0], among_others[0])
    assert plan.explanation.startswith(plan.kernel)
    assert "split" not in " ".join(plan.alternatives)
