"""Encoding and decoding in plain PyTorch, for references."""

import torch
from torch import Tensor

from ..._e2m1 import SIGN, encode, pack
from ..._types import E2M1_VALUES
from . import dtypes

__all__ = ["e8m0_to_f32", "f32_to_mxfp4", "mxfp4_to_f32"]


def _look_up(table: list[float] | list[list[float]], codes: Tensor) -> Tensor:
    values = torch.tensor(table, dtype=torch.float32, device=codes.device)
    return values[codes.view(torch.uint8).int()]


def f32_to_mxfp4(x: Tensor) -> Tensor:
    """The nearest E2M1 codes, two to a byte with the first in the low nibble. Nothing is scaled.

    Ties go to the even code, and zero keeps its sign. Magnitudes above 6, and NaN, become 6.
    """
    values = x.float()
    codes = encode(values.abs().nan_to_num(nan=torch.inf), ties_to_even=True)
    return pack(codes | (values.signbit().to(torch.uint8) * SIGN)).view(dtypes.fp4x2)


def mxfp4_to_f32(x: Tensor) -> Tensor:
    """The two values of each byte, the low nibble first, without their scales."""
    return _look_up([[low, high] for high in E2M1_VALUES for low in E2M1_VALUES], x).flatten(-2)


def e8m0_to_f32(scale_e8m0_biased: Tensor) -> Tensor:
    """Byte `b` is `2 ** (b - 127)`, and 255 is NaN."""
    values = [*(2.0**power for power in range(-127, 128)), float("nan")]
    return _look_up(values, scale_e8m0_biased)
