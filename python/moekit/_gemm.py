"""GEMMs of block-scaled FP8."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from . import _library
from ._interop import empty, is_torch, shape_of
from ._types import Groups, Pair, flatten_groups, unpack

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def _output_type(dtype: torch.dtype | None, c: Tensor | None, default: str) -> torch.dtype | str:
    """The op itself refuses a `c` that is no tensor."""
    return dtype or (c.dtype if c is not None and is_torch(c) else default)


def gemm(
    a: Pair,
    b: Pair,
    *,
    c: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ b.T (+ c)`, summed in FP32 and rounded once.

    Args:
        a: `[m, k]` with 1x128 scales. Pass an operand that is stored with `k` first as its `.mT`.
        b: `[n, k]` with 128x128 or 1x128 scales. `n` and `k` are multiples of 16.
        c: Of the result's type and shape. It may be `out` itself.
        dtype: `bfloat16` or `float32`, for a new result. By default that of `c`, or `bfloat16`.
        out: `[m, n]`, with rows aligned to 16 bytes.
    """
    a, b = unpack("gemm", "a", a), unpack("gemm", "b", b)
    if out is None:
        shape = shape_of("gemm", "a", a[0], 2)[0], shape_of("gemm", "b", b[0], 2)[0]
        out = empty(a[0], shape, _output_type(dtype, c, "bfloat16"))
    _library.gemm(*a, *b, c, out)
    return out


def grouped_gemm(
    a: Pair,
    b: Pair,
    rows: Groups,
    *,
    expected_rows: int | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies each row of `a` by its own group's `b[group].T`.

    Rows of no group cost no time and are left untouched, so in a new result they hold anything.

    Args:
        a: `[m, k]`, or `[groups, m, k]` with `Masked`, with 1x128 scales.
        b: `[groups, n, k]` with 128x128 scales. If it is stored with `k` first, pass its `.mT`.
        rows: Which rows each group has. Groups need no alignment.
        expected_rows: The usual rows of a group that has any. It only guides the choice of kernel.
        dtype: `bfloat16`, the default, or `float32`, for a new result.
        out: `a`'s shape with `n` in place of `k`.
    """
    op = "grouped_gemm"
    a, b = unpack(op, "a", a), unpack(op, "b", b)
    first, second, grouping, alignment = flatten_groups(op, rows)
    if out is None:
        shape = *shape_of(op, "a", a[0], 2, 3)[:-1], shape_of(op, "b", b[0], 3)[1]
        out = empty(a[0], shape, dtype or "bfloat16")
    _library.grouped_gemm(*a, *b, first, second, out, grouping, alignment, expected_rows)
    return out


def k_grouped_gemm(
    a: Pair,
    b: Pair,
    parts: Tensor,
    *,
    layout: Literal["tn", "nt"] = "tn",
    c: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The experts' weight gradients: `a[part].T @ b[part] (+ c)` for consecutive parts of `k`.

    Args:
        a: `[k, m]` with 128x1 scales.
        b: `[k, n]` with 128x1 scales.
        parts: Each group's share of `k`, a multiple of 128 that may be 0: `int32 [groups]`.
        layout: With "nt", `a` is `[m, k]` with 1x128 scales, but the memory of its codes holds each
            group's `[m, part]` matrix in turn; and likewise `b`.
        c: Of the result's type and shape. It may be `out` itself.
        dtype: `float32` or `bfloat16`, for a new result. By default that of `c`, or `float32`.
        out: `[groups, m, n]`.
    """
    op = "k_grouped_gemm"
    a, b = unpack(op, "a", a), unpack(op, "b", b)
    if layout not in ("tn", "nt"):
        raise ValueError(f'{op}: `layout` must be "tn" or "nt", but got {layout!r}')
    if out is None:
        axis = 1 if layout == "tn" else 0
        m, n = shape_of(op, "a", a[0], 2)[axis], shape_of(op, "b", b[0], 2)[axis]
        groups = shape_of(op, "parts", parts, 1)[0]
        out = empty(a[0], (groups, m, n), _output_type(dtype, c, "float32"))
    _library.k_grouped_gemm(*a, *b, parts, c, out, layout == "tn")
    return out
