"""Keeps a module from dropping gradients unnoticed."""

from typing import Any, NoReturn

import torch
from torch import Tensor


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        # Otherwise it would come back as a view that may not be written.
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError("moekit's layers are for inference: they have no backward pass")


def refuse_backward(result: Tensor, *sources: Tensor | None) -> Tensor:
    """Makes it an error to ask for a gradient of `result`, a new tensor, by any of `sources`."""
    if not torch.is_grad_enabled():
        return result
    tracked = [source for source in sources if source is not None and source.requires_grad]
    if tracked:
        result = _NoBackward.apply(result, *tracked)  # type: ignore[no-untyped-call]
    return result
