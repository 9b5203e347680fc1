"""The buffer that expert parallelism exchanges when it has a fixed capacity."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ._types import BLOCK

_WORD = 4
# Rows start on multiples of 16 bytes.
_ROW_WORDS = 4


class Packets(NamedTuple):
    """Each rank has `capacity` rows. One holds a token's FP8 codes, their scales, and its routes.

    The buffer is `float32`, which every backend of `torch.distributed` can send.
    """

    ranks: int
    capacity: int
    hidden: int
    top_k: int

    def new(self, like: Tensor) -> Tensor:
        return like.new_empty(self.ranks * self.capacity, sum(self._widths()), dtype=torch.float32)

    def fields(self, buffer: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Views of the codes, the scales, the ids and the weights."""
        codes, scales, ids, weights, _ = buffer.split_with_sizes(self._widths(), 1)
        return codes.view(torch.float8_e4m3fn), scales, ids.view(torch.int32), weights

    def empty(self, buffer: Tensor) -> Tensor:
        """Makes every row one that is not in use."""
        buffer.view(torch.int32).fill_(-1)
        return buffer

    def _widths(self) -> list[int]:
        used = [self.hidden // _WORD, -(-self.hidden // BLOCK), self.top_k, self.top_k]
        return [*used, -sum(used) % _ROW_WORDS]
