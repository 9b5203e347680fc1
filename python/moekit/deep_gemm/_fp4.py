"""Brings DeepGEMM's forms of FP4 weights to the one that `moekit.fp8_fp4_gemm` takes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._autograd import refuse_backward
from .._mx import fp8_fp4_gemm
from .._types import BLOCK, MX_BLOCK, Groups, Pair
from . import _scales
from .utils.math import align, transpose_packed_fp4

_BLOCKS = ((1, MX_BLOCK), (1, BLOCK), (MX_BLOCK, MX_BLOCK), (BLOCK, BLOCK))


def is_fp4(codes: Tensor) -> bool:
    return str(codes.dtype) in ("torch.int8", "torch.uint8", "torch.float4_e2m1fn_x2")


def _weights(b: Pair, recipe: Sequence[int] | None) -> Pair:
    """Bytes along `k`, with a scale byte for each 32 codes of a row."""
    codes, scales = b[0].view(torch.uint8), b[1]
    if codes.dim() < 2:
        raise ValueError(f"deep_gemm: `b` must have 2 or 3 axes, but got {list(codes.shape)}")
    if codes.stride(-1) != 1:
        if codes.stride(-2) != 1:
            rule = "have stride 1 along the axis that its codes are packed on"
            raise ValueError(f"deep_gemm: `b` must {rule}, but got {list(codes.stride())}")
        codes = transpose_packed_fp4(codes.mT)
    n, k = codes.shape[-2], 2 * codes.shape[-1]
    defaults = {torch.float32: (BLOCK, BLOCK), torch.int32: (1, BLOCK)}
    rows, columns = defaults.get(scales.dtype, (1, MX_BLOCK)) if recipe is None else recipe
    if (rows, columns) not in _BLOCKS:
        rule = f"the scale blocks of FP4 are one of {_BLOCKS}"
        raise NotImplementedError(f"deep_gemm: {rule}, but got {recipe}")
    shape = _scales.shape_for(scales, n, k, (rows, columns))
    if scales.shape[-2:] != shape:
        rule = f"end in {list(shape)} for blocks of {rows}x{columns}, which `recipe_b` sets"
        raise ValueError(f"deep_gemm: `b`'s scales must {rule}, but got {list(scales.shape)}")
    scales = _scales.spread(_scales.to_bytes(scales), n, rows, columns // MX_BLOCK)
    return codes, scales[..., : align(k, MX_BLOCK) // MX_BLOCK]


def _padded(tensor: Tensor, columns: int) -> Tensor:
    """With zeros up to this width, and adjacent elements in a row."""
    if tensor.shape[-1] < columns:
        tensor = pad(tensor, (0, columns - tensor.shape[-1]))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def multiply(
    a: Pair,
    b: Pair,
    d: Tensor,
    recipe_b: Sequence[int] | None,
    c: Tensor | None,
    rows: Groups | None,
    expected_rows: int | None,
) -> None:
    if d.dtype == torch.float32:
        raise NotImplementedError("deep_gemm: with FP4, `d` must be bfloat16, but got float32")
    if c is not None and (c.shape, c.dtype) != (d.shape, d.dtype):
        seen = f"{c.dtype} {list(c.shape)} for {d.dtype} {list(d.shape)}"
        raise ValueError(f"deep_gemm: `c` must have the type and shape of `d`, but got {seen}")
    (a_codes, a_scales), (codes, scales) = a, _weights(b, recipe_b)
    k = 2 * codes.shape[-1]
    if a_codes.shape[-1:] != (k,) or a_codes.dtype != torch.float8_e4m3fn:
        seen = f"{a_codes.dtype} {list(a_codes.shape)}"
        raise ValueError(f"deep_gemm: `a` must be FP8 with a `k` of {k} like `b`, but got {seen}")
    if k == 0:
        k, a_scales = BLOCK, pad(a_scales, (0, 1))
    k = align(k, BLOCK)
    if a_codes.shape[-1] != k or a_codes.stride(-1) != 1:
        a_codes = _padded(a_codes.view(torch.uint8), k).view(a_codes.dtype)
    weights = _padded(codes, k // 2), _padded(scales, k // MX_BLOCK)
    product = d if c is None else d.new_empty(d.shape)
    fp8_fp4_gemm((a_codes, a_scales), weights, rows, expected_rows=expected_rows, out=product)
    # Whatever was converted as bytes has lost its history.
    refuse_backward([product], [*a, *b])
    if c is not None:
        d.copy_(product.add_(c))
