"""Decoding in plain PyTorch, for references."""

import torch
from torch import Tensor

from ..._types import E2M1_VALUES

__all__ = ["e8m0_to_f32", "mxfp4_to_f32"]


def _look_up(table: list[float] | list[list[float]], codes: Tensor) -> Tensor:
    values = torch.tensor(table, dtype=torch.float32, device=codes.device)
    return values[codes.view(torch.uint8).int()]


def mxfp4_to_f32(x: Tensor) -> Tensor:
    """The two values of each byte, the low nibble first, without their scales."""
    return _look_up([[low, high] for high in E2M1_VALUES for low in E2M1_VALUES], x).flatten(-2)


def e8m0_to_f32(scale_e8m0_biased: Tensor) -> Tensor:
    """Byte `b` is `2 ** (b - 127)`, and 255 is NaN."""
    values = [*(2.0**power for power in range(-127, 128)), float("nan")]
    return _look_up(values, scale_e8m0_biased)
