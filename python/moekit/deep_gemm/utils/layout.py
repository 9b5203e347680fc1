"""The layouts that DeepGEMM needs. moekit's GEMMs take these and any other."""

from collections.abc import Sequence

from torch import Tensor

from ..._types import BLOCK, MX_BLOCK
from .. import _scales
from .math import align

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]

_TMA_BYTES = 16

_group_alignment = BLOCK


def get_mk_alignment_for_contiguous_layout() -> int:
    """The multiple that groups start on when they are given as prefix sums."""
    return _group_alignment


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Sets that multiple for the process. Parts of `k` stay multiples of 128."""
    global _group_alignment
    if new_value < 1:
        raise ValueError(f"the alignment must be at least 1, but got {new_value}")
    _group_alignment = new_value


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """128, as DeepGEMM answers on Hopper."""
    return BLOCK


def get_tma_aligned_size(mn: int, element_size: int) -> int:
    """`mn`, rounded up to whole units of 16 bytes."""
    if not 1 <= element_size <= _TMA_BYTES:
        raise ValueError(f"`element_size` must be 1 to {_TMA_BYTES}, but got {element_size}")
    return align(mn, _TMA_BYTES // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The same `[..., mn, blocks]` scales, column-major with columns aligned to 16 bytes."""
    *batch, mn, blocks = sf.shape
    column = get_tma_aligned_size(mn, sf.element_size())
    strides = (*(blocks * column for _ in batch), 1, column)
    if sf.stride() == strides:
        return sf
    return sf.new_empty((*batch, blocks, column)).mT[..., :mn, :].copy_(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor, psum_layout: Tensor | None = None
) -> Tensor:
    """The same layout, of powers of two that are packed four to an `int32`.

    `psum_layout` tells DeepGEMM which rows are padding and may hold anything. Here any row may.
    """
    return get_mn_major_tma_aligned_tensor(_scales.to_words(sf))


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """Checks the shape of scales, and makes those with a row each column-major.

    Scales for blocks of 32, which are those of FP4 weights, come back packed and row-major, with a
    row for each of `mn`. That is the form that the GEMMs read without a conversion.
    Rows of padding may hold anything, with or without `psum_layout`.
    """
    if (len(recipe) == 3) != (is_sfa is not None):
        raise ValueError(f"`is_sfa` goes with a recipe of three sizes, but got {recipe}, {is_sfa}")
    _scales.check_sizes("recipe", *recipe)
    block_rows = recipe[1] if is_sfa is False else recipe[0]
    batch = () if num_groups is None else (num_groups,)
    shape = (*batch, *_scales.shape_for(sf, mn, k, (block_rows, recipe[-1])))
    if sf.shape != shape:
        raise ValueError(f"`sf` must have shape {list(shape)}, but got {list(sf.shape)}")
    if recipe[-1] == MX_BLOCK:
        return _scales.to_words(_scales.spread(sf, mn, block_rows))
    return get_mn_major_tma_aligned_tensor(sf) if block_rows == 1 else sf
