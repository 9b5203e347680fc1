"""Random quantized operands and their values, made by PyTorch alone. Codes are kept as bytes."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 128
FP8 = torch.float8_e4m3fn

# With this spread, a block's largest code is near 448, as it is after real quantization.
_CODE_SPREAD = 128
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
# The value of each 4-bit code, the codes under one scale, and the scales' type.
_FOUR_BITS = {
    "mxfp4": (_E2M1, 32, torch.float32),
    "nvfp4": (_E2M1, 16, FP8),
    "int4": ([*range(8), *range(-8, 0)], 32, torch.bfloat16),
}
NVFP4_TENSOR_SCALE = 2**-12
BYTES_EACH = {"fp8": 1, "fp8_row": 1, "bf16": 2, "mxfp4": 17 / 32, "nvfp4": 9 / 16, "int4": 9 / 16}


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def _codes(*shape: int, device: torch.device) -> Tensor:
    values = torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(_CODE_SPREAD)
    return values.clamp_(-448, 448).to(FP8).view(torch.uint8)


def _scales(*shape: int, device: torch.device) -> Tensor:
    return (torch.rand(shape, device=device) + 0.5) / _CODE_SPREAD


def exact_in_fp8(x: Tensor) -> Tensor:
    """Rounds values below 7 so that 1x128 scales and MX scales both hold them exactly.

    The peers are given the former and our MX layer makes the latter, so this gives all one input.
    """
    codes = (x.float() * 64).clamp_(-448, 448).to(FP8).float()
    codes[:, ::BLOCK] = codes.new_tensor(448).copysign(codes[:, ::BLOCK])
    return (codes / 64).to(x.dtype)


class Rows(NamedTuple):
    """FP8 with 1x128 scales."""

    codes: Tensor
    scales: Tensor

    @staticmethod
    def random(m: int, k: int, device: torch.device) -> Rows:
        return Rows(_codes(m, k, device=device), _scales(m, ceil_div(k, BLOCK), device=device))

    @staticmethod
    def quantized(x: Tensor) -> Rows:
        k = x.shape[1]
        blocks = torch.nn.functional.pad(x.float(), (0, -k % BLOCK)).unflatten(1, (-1, BLOCK))
        scales = blocks.abs().amax(2) / 448
        codes = (blocks * (1 / scales[..., None])).flatten(1)[:, :k].to(FP8)
        return Rows(codes.view(torch.uint8).contiguous(), scales)

    def take(self, rows: Tensor) -> Rows:
        return Rows(self.codes[rows], self.scales[rows])

    def placed(self, rows: Tensor, total: int) -> Rows:
        """These rows at the given places among `total` rows of zeros."""
        codes, scales = (part.new_zeros(total, part.shape[1]) for part in self)
        codes[rows], scales[rows] = self
        return Rows(codes, scales)

    def values(self) -> Tensor:
        scales = self.scales.repeat_interleave(BLOCK, 1)[:, : self.codes.shape[1]]
        return self.codes.view(FP8).float() * scales


class Weights:
    """`[groups, n, k]` in one of the weight formats.

    Groups repeat a few matrices of codes, each with a factor of its own. So they are
    quick to make, and a result from the wrong group is still wrong.
    """

    def __init__(
        self, groups: int, n: int, k: int, device: torch.device, form: str = "fp8"
    ) -> None:
        self.groups, self.n, self.k, self.format = groups, n, k, form
        distinct, index = min(groups, 4), torch.arange(groups, device=device)
        if form == "fp8":
            self._codes = _codes(distinct, n, k, device=device)
            shape = distinct, ceil_div(n, BLOCK), ceil_div(k, BLOCK)
            self._scales: Tensor = _scales(*shape, device=device) / k**0.5
            self._factors = 1 + index // distinct / 32
        elif form == "fp8_row":
            self._codes = _codes(distinct, n, k, device=device)
            self._scales = _scales(distinct, n, 1, device=device) / k**0.5
            self._factors = 1 + index // distinct / 32
        elif form == "bf16":
            self._codes = torch.randn(distinct, n, k, dtype=torch.bfloat16, device=device) / k**0.5
            self._scales = torch.ones(distinct, n, 1, device=device)
            self._factors = (index // distinct % 3).exp2()
        else:
            self._codes = torch.randint(
                256, (distinct, n, k // 2), dtype=torch.uint8, device=device
            )
            shape = distinct, n, k // _FOUR_BITS[form][1]
            self._scales = torch.randint(-9, -6, shape, device=device).exp2()
            self._factors = (index // distinct % 3).exp2()
        self.prepared: dict[str, Any] = {}
        """What each library made of them at load time."""

    def fill(self, codes: Tensor) -> Tensor:
        """Writes the codes of all groups into a tensor of their shape and type."""
        for first, matrix in enumerate(self._codes):
            codes[first :: len(self._codes)] = matrix
        return codes.mul_(self._factors[:, None, None]) if self.format == "bf16" else codes

    @cached_property
    def codes(self) -> Tensor:
        return self.fill(self._codes.new_empty(self.groups, *self._codes.shape[1:]))

    @cached_property
    def scales(self) -> Tensor:
        """In the type that checkpoints have. MXFP4's are bytes."""
        which = torch.arange(self.groups, device=self._codes.device) % len(self._codes)
        scales = self._scales[which].mul_(self._factors[:, None, None])
        if self.format == "mxfp4":
            return (scales.view(torch.int32) >> 23).byte()
        scales = scales / NVFP4_TENSOR_SCALE if self.format == "nvfp4" else scales
        return scales.to(_FOUR_BITS[self.format][2]) if self.format in _FOUR_BITS else scales

    def _values(self, which: int) -> Tensor:
        codes, scales = self._codes[which], self._scales[which]
        if self.format == "fp8":
            return Rows(codes, scales.repeat_interleave(BLOCK, 0)[: self.n]).values()
        if self.format not in _FOUR_BITS:
            return (codes if self.format == "bf16" else codes.view(FP8)).float() * scales
        table, group, _ = _FOUR_BITS[self.format]
        nibbles = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
        return scales.new_tensor(table)[nibbles.int()] * scales.repeat_interleave(group, 1)

    def multiply(self, x: Tensor, groups: Tensor) -> Tensor:
        """Each row of FP32 `x` times its group's matrix."""
        out = x.new_empty(len(x), self.n)
        for which in range(len(self._codes)):
            rows = groups % len(self._codes) == which
            out[rows] = x[rows] @ self._values(which).T
        return out.mul_(self._factors[groups, None])
