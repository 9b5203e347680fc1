"""All that the package needs of PyTorch, which may be absent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, ParamSpec

_HAS_TORCH = find_spec("torch") is not None
if _HAS_TORCH:
    import torch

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


def custom_op(native: Callable[_P, None], arguments: str) -> Callable[_P, None]:
    """Registers `native` as torch.ops.moekit.<its name>, and returns a function to call it by.

    Only a call that PyTorch is tracing goes through the dispatcher, which nearly doubles the host's
    time for a call.
    """
    if not _HAS_TORCH:
        return native
    name = f"moekit::{native.__name__}"
    torch.library.define(name, f"({arguments}) -> ()")
    # Every op writes into outputs that it is given, so there is no result to describe.
    torch.library.register_fake(name, lambda *arguments: None)
    operator = getattr(torch.ops.moekit, native.__name__).default
    written = [at for at, argument in enumerate(operator._schema.arguments) if argument.is_write]
    tensor_type, increment_version = torch.Tensor, torch.autograd.graph.increment_version

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        native(*args, **kwargs)
        # So that a backward pass which saved an output's old values raises.
        for at in written:
            if isinstance(args[at], tensor_type):
                increment_version(args[at])

    torch.library.impl(name, "CompositeExplicitAutograd", lambda *args: run(args, {}))

    def call(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            operator(*args, **kwargs)
        else:
            run(args, kwargs)

    return call


def shape_of(op: str, name: str, tensor: torch.Tensor, *ranks: int) -> torch.Size:
    """The shape of an argument that has to be PyTorch's, with one of these numbers of axes."""
    if not is_torch(tensor):
        kind = type(tensor).__name__
        raise TypeError(f"{op}: `{name}` must be a torch.Tensor, but got {kind}")
    if tensor.dim() not in ranks:
        axes = " or ".join(str(rank) for rank in ranks)
        raise ValueError(f"{op}: `{name}` must have {axes} axes, but got {list(tensor.shape)}")
    return tensor.shape


def empty(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | str) -> torch.Tensor:
    """A new output on the device of `like`. Type names spare the callers an import of torch."""
    return like.new_empty(shape, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype)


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
