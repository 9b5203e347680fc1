"""Rounding, and casts to FP8 by moekit's own kernels."""

import torch
from torch import Tensor

from ..._quantize import Block, quantize
from ..._types import BLOCK, Pair

__all__ = [
    "align",
    "ceil_div",
    "ceil_to_ue8m0",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp8",
]

_MANTISSA_BITS = 23


def ceil_div(x: int, y: int) -> int:
    """`x / y`, rounded up."""
    return -(-x // y)


def align(x: int, y: int) -> int:
    """`x`, rounded up to a multiple of `y`."""
    return y * ceil_div(x, y)


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Each magnitude, rounded up to a power of two that is a normal `float32`."""
    bits = x.float().abs().clamp(2.0**-126, 2.0**127).view(torch.int32)
    fraction = (1 << _MANTISSA_BITS) - 1
    return ((bits + fraction) & ~fraction).view(torch.float32)


def _cast(x: Tensor, block: Block, use_ue8m0: bool, gran_k: int) -> Pair:
    if gran_k != BLOCK:
        raise NotImplementedError(f"FP8 scale blocks are {BLOCK} long, but got gran_k={gran_k}")
    rows = x if x.stride(-1) == 1 else x.contiguous()
    codes, scales = quantize(rows, block, power_of_two=use_ue8m0)
    return codes, scales


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = BLOCK, use_packed_ue8m0: bool = False
) -> Pair:
    """Codes and 1x128 scales."""
    if use_packed_ue8m0:
        raise NotImplementedError("packed scales are for Blackwell: pass use_packed_ue8m0=False")
    return _cast(x, "row", use_ue8m0, gran_k)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = BLOCK) -> Pair:
    """Codes and 128x1 scales."""
    return _cast(x, "column", use_ue8m0, gran_k)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = BLOCK) -> Pair:
    """Codes and 128x128 scales."""
    return _cast(x, "tile", use_ue8m0, gran_k)
