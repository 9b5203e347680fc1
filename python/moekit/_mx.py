"""MXFP8 and MXFP4: conversion, AITER's preshuffled layouts, and the GEMMs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from . import _library
from ._interop import empty, shape_of
from ._types import BLOCK, MX_BLOCK, Groups, Mx, MxLayout, Pair, flatten_groups, unpack

if TYPE_CHECKING:
    import torch
    from torch import Tensor

SCALE_TILE = 32, 4
CODE_TILES = {"shuffled_a": (2, 128), "shuffled_b": (16, 16)}


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def _new(like: Tensor, shape: Sequence[int], fp4: bool, layout: MxLayout) -> Mx:
    *batch, rows, k = shape
    plain = layout == "row_major"
    padded = k if plain else _round_up(k, BLOCK)
    code_rows = _round_up(rows, CODE_TILES.get(layout, (1, 1))[0])
    scale_rows = rows if plain else _round_up(rows, SCALE_TILE[0])
    code_type, columns = ("uint8", padded // 2) if fp4 else ("float8_e4m3fn", padded)
    codes = empty(like, (*batch, code_rows, columns), code_type)
    scales = empty(like, (*batch, scale_rows, padded // MX_BLOCK), "uint8")
    return Mx(codes, scales, layout, (rows, k))


def _is_fp4(x: Mx) -> bool:
    return str(x.codes.dtype) != "torch.float8_e4m3fn"


def _shape(op: str, name: str, x: Mx) -> tuple[int, ...]:
    """The shape of the values."""
    if not isinstance(x, Mx):
        raise TypeError(f"{op}: `{name}` must be a moekit.Mx, but got {type(x).__name__}")
    *batch, rows, columns = shape_of(op, name, x.codes, 2, 3)
    return (*batch, *(x.extent or (rows, 2 * columns if _is_fp4(x) else columns)))


def _flatten_rows(op: str, rows: Groups | None) -> tuple[Tensor | None, Tensor | None, str, int]:
    return (None, None, "", 1) if rows is None else flatten_groups(op, rows)


def _check_output(op: str, out: Tensor, shape: tuple[int, ...]) -> None:
    if shape_of(op, "out", out, 2, 3) != shape:
        raise ValueError(f"{op}: `out` must have shape {list(shape)}, but got {list(out.shape)}")


def _product(
    op: str, like: Tensor, outer: Sequence[int], k: int | None, b: Mx, out: Tensor | None
) -> Tensor:
    """A GEMM's output. Padding could make the stored shapes agree where the values' do not."""
    *_, n, b_k = _shape(op, "b", b)
    if k is not None and b.extent and k != b_k:
        raise ValueError(f"{op}: `a` must have the k of `b`, {b_k}, but got {k}")
    if out is None:
        return empty(like, (*outer, n), "bfloat16")
    _check_output(op, out, (*outer, n))
    return out


def mx_quantize(
    x: Tensor,
    format: Literal["mxfp8", "mxfp4"] = "mxfp8",
    layout: MxLayout = "row_major",
    *,
    rule: Literal["floor", "round_up", "even"] = "round_up",
    valid_rows: Tensor | None = None,
) -> Mx:
    """Converts to E4M3 or E2M1, with a power-of-two scale for every 32 values of a row.

    Args:
        x: `[rows, k]` or `[batch, rows, k]`: `bfloat16`, `float16` or `float32`. `k` is a multiple
            of 32.
        layout: "shuffled_b" for weights, and "shuffled_a" or "shuffled_scales" for activations.
        rule: For the scales: "floor" is the OCP specification's, "even" is AMD Quark's, and with
            "round_up" nothing saturates.
        valid_rows: Converts only this many leading rows of each matrix: `int32` or `int64 [batch]`.
    """
    if format not in ("mxfp8", "mxfp4"):
        raise ValueError(f'mx_quantize: `format` must be "mxfp8" or "mxfp4", but got {format!r}')
    out = _new(x, shape_of("mx_quantize", "x", x, 2, 3), format == "mxfp4", layout)
    _library.mx_quantize(x, valid_rows, out.codes, out.scales, layout, rule)
    return out


def mx_dequantize(x: Mx, *, dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor:
    """The inverse of `mx_quantize`: each code times its scale, as `bfloat16` unless told."""
    shape = _shape("mx_dequantize", "x", x)
    if out is None:
        out = empty(x.codes, shape, dtype or "bfloat16")
    elif x.extent:
        _check_output("mx_dequantize", out, shape)
    _library.mx_dequantize(x.codes, x.scales, out, x.layout)
    return out


def mx_shuffle(x: Mx, layout: MxLayout) -> Mx:
    """Copies `x` into another layout. Shuffled ones pad `k` to the multiple that GEMMs need."""
    shape = _shape("mx_shuffle", "x", x)
    out = _new(x.codes, shape, _is_fp4(x), layout)
    rows, k = shape[-2:]
    _library.mx_shuffle(x.codes, x.scales, out.codes, out.scales, x.layout, layout, rows, k)
    return out


def mx_gemm(
    a: Mx,
    b: Mx,
    rows: Groups | None = None,
    *,
    expected_rows: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ b.T`, summed in FP32 and rounded to `bfloat16`.

    Args:
        a: MXFP8 `[m, k]`, or `[groups, m, k]` with `Masked`, in any layout but "shuffled_b".
        b: MXFP8 or MXFP4 `[n, k]` in "shuffled_b", or `[groups, n, k]` with `rows`. `n` is a
            multiple of 16.
        rows: Which rows each group has, as in `grouped_gemm`.
        expected_rows: The usual rows of a group that has any. It only guides the choice of kernel.
        out: `a`'s shape with `n` in place of `k`, and rows aligned to 16 bytes.
    """
    op = "mx_gemm"
    *outer, k = _shape(op, "a", a)
    out = _product(op, a.codes, outer, k if a.extent else None, b, out)
    first, second, grouping, alignment = _flatten_rows(op, rows)
    tensors = a.codes, a.scales, b.codes, b.scales, first, second, out
    _library.mx_gemm(*tensors, a.layout, b.layout, grouping, alignment, expected_rows)
    return out


def fp8_fp4_gemm(
    a: Pair,
    b: Pair | Mx,
    rows: Groups | None = None,
    *,
    expected_rows: int | None = None,
    fp8_tensor_cores: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ b.T` for block-scaled FP8 and MXFP4, summed in FP32 and rounded to `bfloat16`.

    Args:
        a: `[m, k]`, or `[groups, m, k]` with `Masked`, with 1x128 scales. `k` is a multiple of 128.
        b: `[n, k]`, or `[groups, n, k]` with `rows`, in "row_major" or "shuffled_b". A plain pair
            is row-major, as in checkpoints. `n` is a multiple of 16.
        rows: Which rows each group has, as in `grouped_gemm`. Without it, the GEMM is dense.
        expected_rows: The usual rows of a group that has any. It only guides the choice of kernel.
        fp8_tensor_cores: Whether Hopper multiplies on its FP8 tensor cores, which is faster. No
            value is rounded, but the sums have the precision of `gemm`'s. Other devices ignore it.
        out: `a`'s shape with `n` in place of `k`.
    """
    op = "fp8_fp4_gemm"
    a, b = unpack(op, "a", a), b if isinstance(b, Mx) else Mx(*unpack(op, "b", b))
    *outer, k = shape_of(op, "a", a[0], 2, 3)
    out = _product(op, a[0], outer, k, b, out)
    first, second, grouping, alignment = _flatten_rows(op, rows)
    tensors = *a, b.codes, b.scales, first, second, out
    _library.fp8_fp4_gemm(*tensors, grouping, alignment, expected_rows, b.layout, fp8_tensor_cores)
    return out
