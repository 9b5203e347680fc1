"""No op has a gradient, so a backward pass that reaches one raises instead of leaving it out."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ._native import any_requires_grad

_NO_GRADIENTS = "moekit's ops have no backward pass, and no forward-mode gradient"


def is_recording(sources: Sequence[Any]) -> bool:
    """A quick test, for eager calls, of whether autograd may be following any of the sources."""
    return (is_grad_enabled() and any_requires_grad(sources)) or forward_ad._current_level >= 0


def refuse_backward(results: Sequence[Any], sources: Sequence[Any]) -> None:
    """Makes it an error to differentiate `results`, which were just written from `sources`.

    Each source is a tensor or a list of them. Anything else, in either argument, is passed over.
    """
    # While compiling, `requires_grad` does not show what an earlier op's write has changed.
    if not (torch.is_grad_enabled() if is_compiling() else is_recording(sources)):
        return
    flat = [
        part for item in sources for part in (item if isinstance(item, (list, tuple)) else [item])
    ]
    tensors = [item for item in flat if isinstance(item, Tensor)]
    mark = torch.ops.moekit.refuse_backward.default if is_compiling() else _mark
    for result in results:
        # As everywhere in PyTorch, integers have no gradient.
        if isinstance(result, Tensor) and (result.is_floating_point() or result.is_complex()):
            mark(result, [tensor for tensor in tensors if tensor is not result])


def _mark(result: Tensor, sources: list[Tensor]) -> None:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in (result, *sources)):
        raise NotImplementedError(_NO_GRADIENTS)
    tracked = [source for source in sources if source.requires_grad]
    # A leaf that is overwritten with constants is still a leaf, and its gradient is right.
    has_history = not (result if result._base is None else result._base).is_leaf
    if is_grad_enabled() and (tracked or has_history):
        _NoBackward.apply(result, *tracked)  # type: ignore[no-untyped-call]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in (result, *sources)]
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # torch.compile traces this along with the forward pass, so an op has to do the raising.
        never = torch.ops.moekit.no_gradient.default(gradients[0])
        # One path back keeps that op in the graph. It avoids FP8, which Triton cannot add.
        needed = zip(ctx.inputs, ctx.needs_input_grad, strict=True)
        widest = max(dtype.itemsize for (_, dtype), is_needed in needed if is_needed)
        return tuple(
            never.to(dtype).expand(shape) if dtype.itemsize == widest else None
            for shape, dtype in ctx.inputs
        )


def _no_gradient(gradient: Tensor) -> NoReturn:
    raise NotImplementedError(_NO_GRADIENTS)


# Dynamo cannot trace `mark_dirty`. It records this op whole, and AOTAutograd then looks inside.
torch.library.define("moekit::refuse_backward", "(Tensor(a!) result, Tensor[] sources) -> ()")
torch.library.impl("moekit::refuse_backward", "CompositeImplicitAutograd", _mark)
torch.library.define("moekit::no_gradient", "(Tensor gradient) -> Tensor")
torch.library.impl("moekit::no_gradient", "CompositeExplicitAutograd", _no_gradient)
torch.library.register_fake(
    "moekit::no_gradient", lambda gradient: gradient.new_empty((), dtype=torch.float32)
)
