"""FP4 codes in plain PyTorch, for the casts that follow another library's rounding."""

from itertools import pairwise

import torch
from torch import Tensor

from ._types import E2M1_MAGNITUDES

SIGN = 8


def encode(magnitudes: Tensor, *, ties_to_even: bool) -> Tensor:
    """The nearest code for each, as a byte. Without `ties_to_even`, ties go towards zero."""
    codes = torch.zeros_like(magnitudes, dtype=torch.uint8)
    for code, (below, above) in enumerate(pairwise(E2M1_MAGNITUDES)):
        middle = (below + above) / 2
        codes += magnitudes >= middle if ties_to_even and code % 2 else magnitudes > middle
    return codes


def pack(codes: Tensor) -> Tensor:
    length = codes.shape[-1] if codes.dim() else 1
    if length % 2:
        raise ValueError(f"a row of FP4 must have an even length, but got {length}")
    return (codes[..., 0::2] | (codes[..., 1::2] << 4)).contiguous()


def unpack(packed: Tensor) -> Tensor:
    data = packed.view(torch.uint8)
    return torch.stack((data & 15, data >> 4), -1).flatten(-2)
