"""Writing a slab into a larger tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import _library

if TYPE_CHECKING:
    from torch import Tensor


def write_slice(
    dest: Tensor,
    source: Tensor,
    starts: Sequence[int] | None = None,
    *,
    position: Tensor | None = None,
    axis: int = 0,
) -> Tensor:
    """Copies `source` into a window of `dest`, bit for bit, and returns `dest`.

    Both have 1 to 8 axes, any strides, and one type of 1, 2, 4 or 8 bytes. Packed 4-bit data is
    indexed by the byte, as PyTorch does.

    Args:
        dest: The whole tensor, such as a KV cache.
        source: Its shape is the window's.
        starts: The window's first index on each axis. By default zeros.
        position: One `int32` or `int64` on the device, which moves the window along `axis`, so that
            one captured graph can append step after step. Nothing is written if it is negative or
            takes any of the window past the end.
        axis: The axis that `position` counts along.
    """
    first = [0] * getattr(source, "ndim", 0) if starts is None else [*starts]
    _library.write_slice(source, position, dest, first, axis)
    return dest
