"""The block-FP8 form of float parameters, which is made again exactly when they may have changed.

A tensor's version cannot tell, since neither a write through `.data` nor a fused optimizer changes
it. So the parameter's storage is marked as copy-on-write, with no second owner. PyTorch takes that
mark off, without copying, whenever anything asks for the address in order to write.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module, Parameter
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _native

_BLOCK = 128
# The codes and scales of each view of a storage.
_KEPT: WeakKeyDictionary[UntypedStorage, dict[object, list[Tensor]]] = WeakKeyDictionary()


def halves(fused: Tensor, is_concatenated: bool) -> tuple[Tensor, Tensor]:
    """Views of the gate's and the up's part of the second axis."""
    width = fused.shape[1] // 2
    if is_concatenated:
        return fused[:, :width], fused[:, width:]
    return fused[:, 0::2], fused[:, 1::2]


def may_keep(module: Module, weights: Sequence[Tensor]) -> bool:
    """Not for what an adapter has just computed, nor for what FSDP gathers only to free again."""
    is_sharded = getattr(module, "_is_fsdp_managed_module", False)
    return not is_sharded and all(isinstance(weight, Parameter) for weight in weights)


def quantized(views: Sequence[Tensor], keep: bool) -> list[Tensor]:
    """The codes and scales of each view of one tensor. With `keep`, later calls may get them."""
    first = views[0]
    storage = first.untyped_storage()
    # Memory that NumPy, a file or another process shares can be written without PyTorch.
    if not (keep and storage.resizable()) or _is_captured(first):
        return _quantize(views)
    if not torch._C._is_cow_tensor(first):  # type: ignore[attr-defined]
        _KEPT.pop(storage, None)
    key = first.dtype, *((view.storage_offset(), view.shape, view.stride()) for view in views)
    if (parts := _KEPT.get(storage, {}).get(key)) is None:
        parts = _quantize(views)
        try:
            first.detach()._lazy_clone()
        except RuntimeError:  # Its allocator does not allow the mark.
            return parts
        _forget_after_each_step()
        _KEPT.setdefault(storage, {})[key] = parts
    return parts


def _is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _quantize(views: Sequence[Tensor]) -> list[Tensor]:
    parts = []
    for view in views:
        *experts, rows, columns = view.shape
        codes = view.new_empty(view.shape, dtype=torch.float8_e4m3fn)
        blocks = *experts, -(-rows // _BLOCK), -(-columns // _BLOCK)
        scales = view.new_empty(blocks, dtype=torch.float32)
        floats = view if view.stride(-1) == 1 else view.contiguous()
        _native.quantize(floats, None, codes, scales, "tile", False)
        parts += [codes, scales]
    return parts


@cache
def _forget_after_each_step() -> None:
    """That frees the memory, and covers an optimizer that writes to addresses that it has saved."""
    register_optimizer_step_post_hook(torch.compiler.disable(lambda *_: _KEPT.clear()))
