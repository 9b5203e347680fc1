"""The formats whose weights multiply BF16 activations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _library, _native
from ._interop import empty, shape_of
from ._types import (
    Groups,
    WeightOnly,
    WeightOnlyFormat,
    flatten_groups,
    flatten_weight_only,
    unflatten_weight_only,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def quantize_weight(x: Tensor, format: WeightOnlyFormat) -> WeightOnly:
    """BF16 values are used in place. The other formats are encoded on the host."""
    # That module needs PyTorch, and the package does not.
    from ._autograd import refuse_backward

    if format == "bf16":
        return WeightOnly(x.bfloat16().contiguous())
    (codes, scales), extra = _native.quantize_weight(x.detach(), format)
    refuse_backward([scales], [x])
    return unflatten_weight_only(codes, scales, extra, format)


def weight_only_gemm(
    a: Tensor,
    b: Tensor | WeightOnly,
    rows: Groups | None = None,
    *,
    expected_rows: int | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ b.T` for BF16 activations, summed in FP32 and rounded once.

    Args:
        a: `[m, k]`, or `[groups, m, k]` with `Masked`. `float16` and `float32` are rounded to BF16.
        b: `[n, k]`, or `[groups, n, k]` with `rows`. A plain tensor is `bfloat16`. `n` and `k` are
            multiples of 16, and `k` of 32 for 4-bit codes.
        rows: Which rows each group has, as in `grouped_gemm`. Without it, the GEMM is dense.
        expected_rows: The usual rows of a group that has any. It only guides the choice of kernel.
        dtype: `bfloat16`, which is the default, or `float32`, for a new result.
        out: `a`'s shape with `n` in place of `k`, and rows aligned to 16 bytes.
    """
    op = "weight_only_gemm"
    b = b if isinstance(b, WeightOnly) else WeightOnly(b)
    parts = flatten_weight_only(op, "b", b)
    if out is None:
        shape = *shape_of(op, "a", a, 2, 3)[:-1], shape_of(op, "b", b.codes, 2, 3)[-2]
        out = empty(a, shape, dtype or "bfloat16")
    first, second, grouping, alignment = (
        (None, None, "", 1) if rows is None else flatten_groups(op, rows)
    )
    _library.weight_only_gemm(
        a, *parts, first, second, out, grouping, alignment, expected_rows, b.format
    )
    return out
