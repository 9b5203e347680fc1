"""Rounding, casts to FP8 by moekit's own kernels, and casts of weights to FP4."""

from math import nan

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import _e2m1
from ..._quantize import Block, quantize
from ..._types import BLOCK, E2M1_MAGNITUDES, E2M1_VALUES, Pair
from .. import _scales

__all__ = [
    "align",
    "cast_back_from_fp4",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
]


def ceil_div(x: int, y: int) -> int:
    """`x / y`, rounded up."""
    _scales.check_sizes("y", y)
    return -(-x // y)


def align(x: int, y: int) -> int:
    """`x`, rounded up to a multiple of `y`."""
    return y * ceil_div(x, y)


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Each magnitude, rounded up to a power of two that is a normal `float32`."""
    bits = x.float().abs().clamp(2.0**-126, 2.0**127).view(torch.int32)
    fraction = (1 << _scales.MANTISSA_BITS) - 1
    return ((bits + fraction) & ~fraction).view(torch.float32)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """Four powers of two to each `int32`, the first in the low byte. Any other value is NaN."""
    return _scales.to_words(x)


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    """The inverse of `pack_ue8m0_to_int`."""
    return _scales.to_floats(packed_sf)


def _packed_if(packed: bool, use_ue8m0: bool, scales: Tensor) -> Tensor:
    if packed and not use_ue8m0:
        raise ValueError("`use_packed_ue8m0` needs `use_ue8m0`, but got False")
    return _scales.to_words(scales) if packed else scales


def _cast(x: Tensor, block: Block, use_ue8m0: bool, gran_k: int) -> Pair:
    if gran_k != BLOCK:
        _scales.check_sizes("gran_k", gran_k)
        raise NotImplementedError(f"FP8 scale blocks are {BLOCK} long, but got gran_k={gran_k}")
    rows = x if x.stride(-1) == 1 else x.contiguous()
    codes, scales = quantize(rows, block, power_of_two=use_ue8m0)
    return codes, scales


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = BLOCK, use_packed_ue8m0: bool = False
) -> Pair:
    """Codes and 1x128 scales."""
    codes, scales = _cast(x, "row", use_ue8m0, gran_k)
    return codes, _packed_if(use_packed_ue8m0, use_ue8m0, scales)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = BLOCK) -> Pair:
    """Codes and 128x1 scales."""
    return _cast(x, "column", use_ue8m0, gran_k)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = BLOCK) -> Pair:
    """Codes and 128x128 scales."""
    return _cast(x, "tile", use_ue8m0, gran_k)


def per_token_cast_to_fp4(
    x: Tensor, use_ue8m0: bool, gran_k: int = BLOCK, use_packed_ue8m0: bool = False
) -> Pair:
    """E2M1 codes, two to an `int8`, and a scale for each `gran_k` of a row.

    It rounds as DeepGEMM does: ties go towards zero, and a block's largest magnitude counts as at
    least 1e-4. The GEMMs need `use_ue8m0`.
    """
    _scales.check_sizes("gran_k", gran_k)
    k = x.shape[-1]
    blocks = pad(x.float(), (0, -k % gran_k)).unflatten(-1, (ceil_div(k, gran_k), gran_k))
    largest = blocks.abs().amax(-1)
    scales = largest.clamp(min=1e-4) / E2M1_MAGNITUDES[-1]
    scales = torch.where(largest.isfinite(), ceil_to_ue8m0(scales) if use_ue8m0 else scales, nan)
    values = (blocks * scales.reciprocal().unsqueeze(-1)).flatten(-2)[..., :k]
    codes = _e2m1.encode(values.abs(), ties_to_even=False)
    codes = torch.where((values < 0) & (codes > 0), codes | _e2m1.SIGN, codes)
    return _e2m1.pack(codes).view(torch.int8), _packed_if(use_packed_ue8m0, use_ue8m0, scales)


def transpose_packed_fp4(a: Tensor) -> Tensor:
    """`[..., rows, columns / 2]` bytes of FP4 to `[..., columns, rows / 2]`."""
    return _e2m1.pack(_e2m1.unpack(a).mT).view(a.dtype)


def cast_back_from_fp4(
    packed: Tensor, sf: Tensor, gran_k: int = BLOCK, use_packed_ue8m0: bool = False
) -> Tensor:
    """Each code times its scale, as `float32`."""
    _scales.check_sizes("gran_k", gran_k)
    codes = torch.tensor(E2M1_VALUES, device=packed.device)[_e2m1.unpack(packed).int()]
    scales = _scales.to_floats(sf) if use_packed_ue8m0 else sf
    return codes * scales.repeat_interleave(gran_k, -1)[..., : codes.shape[-1]]
