"""The preshuffles, for one tensor at a time. `moekit.mx_shuffle` does both, and pads K."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._autograd import refuse_backward
from ..._mx import CODE_TILES, SCALE_TILE

__all__ = ["shuffle_mxfp8fp4_a", "shuffle_mxfp8fp4_b", "shuffle_mxfp8fp4_scale"]

_SCALE_OF_ONE = 0x7F


def _tiled(x: Tensor, tile: tuple[int, int]) -> Tensor:
    height, width = tile
    if x.dim() != 2 or x.element_size() != 1 or x.shape[0] % height or x.shape[1] % width:
        rule = f"be a matrix of bytes that divides into tiles of {height} by {width}"
        raise ValueError(f"shuffle: `src` must {rule}, but got {x.dtype} {list(x.shape)}")
    tiles = x.view(torch.uint8).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    shuffled: Tensor = (
        tiles.transpose(1, 2)
        .clone(memory_format=torch.contiguous_format)
        .view(x.shape)
        .view(x.dtype)
    )
    refuse_backward([shuffled], [x])
    return shuffled


def shuffle_mxfp8fp4_a(src: Tensor) -> Tensor:
    """FP8 activations `[M, K]`, with M even and K a multiple of 128."""
    return _tiled(src, CODE_TILES["shuffled_a"])


def shuffle_mxfp8fp4_b(src: Tensor) -> Tensor:
    """FP8 weights `[N, K]` or packed FP4 ones `[N, K / 2]`. Both sizes are multiples of 16."""
    return _tiled(src, CODE_TILES["shuffled_b"])


def shuffle_mxfp8fp4_scale(src: Tensor) -> Tensor:
    """E8M0 scales `[rows, K / 32]`. The result's rows are padded to a multiple of 32."""
    if src.dim() == 2 and src.element_size() == 1:
        rows = 0, 0, 0, -src.shape[0] % SCALE_TILE[0]
        src = pad(src.view(torch.uint8), rows, value=_SCALE_OF_ONE).view(src.dtype)
    return _tiled(src, SCALE_TILE)
