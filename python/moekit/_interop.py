"""All that the package needs of PyTorch, which may be absent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, ParamSpec, cast

_HAS_TORCH = find_spec("torch") is not None
if _HAS_TORCH:
    import torch
    from torch import Tensor
    from torch._C import _len_torch_dispatch_stack
    from torch.autograd.graph import increment_version
    from torch.compiler import is_compiling

    from ._autograd import is_recording, refuse_backward
    from ._backward import DIFFERENTIABLE

_P = ParamSpec("_P")

_DLPACK_CPU = 1
# Older releases of PyTorch cannot export these, so they cross as bytes with their DLPack code.
_BYTE_TYPE_CODES = {
    "torch.float8_e4m3fn": 10,
    "torch.float8_e5m2": 12,
    "torch.float8_e8m0fnu": 14,
    "torch.float4_e2m1fn_x2": 17,
}


def is_torch(value: object) -> bool:
    return _HAS_TORCH and isinstance(value, torch.Tensor)


def is_traced() -> bool:
    """Whether torch.compile, or a dispatch mode as of fake tensors, has to see each op."""
    return is_compiling() or _len_torch_dispatch_stack() > 0


def custom_op(native: Callable[_P, object], arguments: str) -> Callable[_P, None]:
    """Registers `native` as torch.ops.moekit.<its name>, and returns it to call by position.

    Only a call that PyTorch is tracing goes through the dispatcher, which nearly doubles the host's
    time for a call.
    """
    if not _HAS_TORCH:
        return cast("Callable[_P, None]", native)
    name = f"moekit::{native.__name__}"
    torch.library.define(name, f"({arguments}) -> ()")
    # Every op writes into outputs that it is given, so there is no result to describe.
    torch.library.register_fake(name, lambda *arguments: None)
    operator = getattr(torch.ops.moekit, native.__name__).default
    schema = operator._schema.arguments
    written = [
        at for at, argument in enumerate(schema) if getattr(argument.alias_info, "is_write", False)
    ]
    # Settings come after the tensors, and would only slow the search for gradients.
    tensors = 1 + max(at for at, argument in enumerate(schema) if "Tensor" in str(argument.type))
    function: Callable[..., object] = native
    for_autograd = DIFFERENTIABLE.get(native.__name__)

    def run(args: tuple[Any, ...]) -> None:
        # So that a backward pass which saved an output's old values raises, even after Ctrl-C.
        for at in written:
            # A call may leave out its last arguments.
            if at < len(args) and isinstance(args[at], Tensor):
                increment_version(args[at])
        function(*args)

    torch.library.impl(name, "CompositeExplicitAutograd", lambda *args: run(args))

    def call(*args: Any) -> None:
        if for_autograd is not None and torch.is_grad_enabled() and for_autograd(args):
            return
        if is_traced():
            operator(*args)
        else:
            run(args)
            if not is_recording(args[:tensors]):
                return
        refuse_backward([args[at] for at in written if at < len(args)], args[:tensors])

    return cast("Callable[_P, None]", call)


def _check_torch(op: str, name: str, tensor: torch.Tensor) -> None:
    if not is_torch(tensor):
        kind = type(tensor).__name__
        raise TypeError(f"{op}: `{name}` must be a torch.Tensor, but got {kind}")


def shape_of(op: str, name: str, tensor: torch.Tensor, *ranks: int) -> torch.Size:
    """The shape of an argument that has to be PyTorch's, with one of these numbers of axes."""
    _check_torch(op, name, tensor)
    if tensor.dim() not in ranks:
        axes = " or ".join(str(rank) for rank in ranks)
        raise ValueError(f"{op}: `{name}` must have {axes} axes, but got {list(tensor.shape)}")
    return tensor.shape


def empty(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | str) -> torch.Tensor:
    """A new output on the device of `like`. Type names spare the callers an import of torch."""
    return like.new_empty(shape, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def empty_like(
    op: str, name: str, tensor: torch.Tensor, dtype: torch.dtype | str | None = None
) -> torch.Tensor:
    """A new contiguous output like an argument that has to be PyTorch's."""
    _check_torch(op, name, tensor)
    if dtype is not None:
        return empty(tensor, tensor.shape, dtype)
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def workspace(like: Any, size: int) -> torch.Tensor | None:
    """Called by the native module, which allocates for itself if this returns None."""
    return like.new_empty(size, dtype=torch.uint8) if is_torch(like) else None


def export(tensor: Any) -> tuple[object, int, int | None]:
    """Called by the native module for a tensor without DLPack's C exchange table.

    Returns a DLPack producer, its current stream, and the type code if it crosses as bytes.
    """
    if not is_torch(tensor):
        if tensor.__dlpack_device__()[0] != _DLPACK_CPU:
            kind = type(tensor).__name__
            raise TypeError(f"moekit cannot tell which stream a {kind} is used on")
        return tensor, 0, None
    stream = torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else 0
    code = _BYTE_TYPE_CODES.get(str(tensor.dtype))
    data = tensor.detach() if code is None else tensor.detach().view(torch.uint8)
    return torch.utils.dlpack.to_dlpack(data), stream, code  # type: ignore[attr-defined]
