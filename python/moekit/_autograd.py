"""A backward pass that reaches an op with no gradient raises, instead of leaving that part out."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling

from ._native import any_requires_grad

NO_GRADIENTS = (
    "moekit has no backward pass for this op or this operand, and no forward-mode gradient: "
    "only the layer and the router have first derivatives"
)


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


def refuse_tangents(tensors: Sequence[Tensor]) -> None:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(NO_GRADIENTS)


def _mark(result: Tensor, sources: list[Tensor]) -> None:
    refuse_tangents([result, *sources])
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
        return tuple(no_gradients(gradients[0], ctx.inputs, ctx.needs_input_grad))


def no_gradients(
    gradient: Tensor, inputs: Sequence[tuple[torch.Size, torch.dtype]], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Raises in a backward pass, in place of the gradients of inputs that have none."""
    # torch.compile traces that pass along with the forward one, so an op has to do the raising.
    never = torch.ops.moekit.no_gradient.default(gradient)
    # One path back keeps that op in the graph. It avoids FP8, which Triton cannot add.
    each = zip(inputs, needed, strict=True)
    widest = max(dtype.itemsize for (_, dtype), is_needed in each if is_needed)
    return [
        never.to(dtype).expand(shape) if dtype.itemsize == widest else None
        for shape, dtype in inputs
    ]


def linked(
    results: Sequence[Tensor],
    sources: Sequence[Tensor | None],
    backward: Callable[..., Sequence[Tensor | None]],
) -> tuple[Tensor, ...]:
    """Gives results that have no history one. `backward` maps their gradients to the sources'."""
    outputs: tuple[Tensor, ...] = _Link.apply(results, backward, *sources)  # type: ignore[no-untyped-call]
    return outputs


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Sequence[Tensor], backward: Any, *_: Any) -> tuple[Tensor, ...]:
        ctx.through = backward
        return tuple(result.detach() for result in results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.through(*gradients)


def _no_gradient(gradient: Tensor) -> NoReturn:
    raise NotImplementedError(NO_GRADIENTS)


# Dynamo cannot trace `mark_dirty`. It records this op whole, and AOTAutograd then looks inside.
torch.library.define("moekit::refuse_backward", "(Tensor(a!) result, Tensor[] sources) -> ()")
torch.library.impl("moekit::refuse_backward", "CompositeImplicitAutograd", _mark)
torch.library.define("moekit::no_gradient", "(Tensor gradient) -> Tensor")
torch.library.impl("moekit::no_gradient", "CompositeExplicitAutograd", _no_gradient)
torch.library.register_fake(
    "moekit::no_gradient", lambda gradient: gradient.new_empty((), dtype=torch.float32)
)
