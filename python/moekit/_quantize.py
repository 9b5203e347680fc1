"""Conversion to and from block-scaled FP8."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from . import _library
from ._interop import empty, shape_of
from ._types import BLOCK, Fp8, Pair, unpack

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Block = Literal["row", "column", "tile"]


def quantize(
    x: Tensor,
    block: Block = "row",
    *,
    power_of_two: bool = False,
    valid_rows: Tensor | None = None,
    out: Pair | None = None,
) -> Fp8:
    """Converts to E4M3, with a scale for each block that takes its largest magnitude to 448.

    Args:
        x: `[rows, columns]` or `[batch, rows, columns]`: `bfloat16`, `float16` or `float32`.
        block: "row" is 1x128, "column" 128x1 and "tile" 128x128. Edge blocks may be partial.
        power_of_two: Rounds each scale up to one.
        valid_rows: Converts only this many leading rows of each matrix: `int32` or `int64 [batch]`.
        out: The codes, and scales with any strides.
    """
    if out is None:
        *batch, rows, columns = shape_of("quantize", "x", x, 2, 3)
        rows = rows if block == "row" else (rows + BLOCK - 1) // BLOCK
        columns = columns if block == "column" else (columns + BLOCK - 1) // BLOCK
        out = empty(x, x.shape, "float8_e4m3fn"), empty(x, (*batch, rows, columns), "float32")
    codes, scales = unpack("quantize", "out", out)
    _library.quantize(x, valid_rows, codes, scales, block, power_of_two)
    return Fp8(codes, scales)


def dequantize(
    x: Pair,
    block: Block = "row",
    *,
    valid_rows: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `quantize`: each code times its scale, as `bfloat16` unless told otherwise."""
    codes, scales = unpack("dequantize", "x", x)
    if out is None:
        out = empty(codes, shape_of("dequantize", "x", codes, 2, 3), dtype or "bfloat16")
    _library.dequantize(codes, scales, valid_rows, out, block)
    return out
