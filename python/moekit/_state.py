"""Checks a state dict before PyTorch copies any of it, so that a refused one changes nothing."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_NAN_E8M0 = 255
# PyTorch would convert between these by value, though they hold the same bytes.
_BYTES = "torch.uint8", "torch.int8", "torch.float8_e8m0fnu", "torch.float4_e2m1fn_x2"
# With this bias a router never picks the expert.
_MASKING_BIASES = "logit_bias", "correction_bias", "router.bias"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class LoadsWhole(Module):
    """A module that takes all of its part of a state dict, or none of it."""

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As PyTorch's, but nothing is written unless all of it can be."""

        def check_keys(state: dict[str, Any], *rest: Any) -> None:
            ours = self.state_dict().keys()
            wrong = {"Missing": ours - state.keys(), "Unexpected": state.keys() - ours}
            if strict and any(wrong.values()):
                lines = (
                    f"{kind} key(s) in state_dict: {sorted(keys)}"
                    for kind, keys in wrong.items()
                    if keys
                )
                raise RuntimeError(f"{type(self).__name__}: {'. '.join(lines)}")

        # As a hook it runs after the user's own, which may rename the keys.
        with self._register_load_state_dict_pre_hook(check_keys):  # type: ignore[no-untyped-call]
            return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        with self._register_load_state_dict_pre_hook(self._check_state):  # type: ignore[no-untyped-call]
            super()._load_from_state_dict(state, prefix, *rest)

    def _check_state(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        op, assign = type(self).__name__, metadata.get("assign_to_params_buffers", False)
        for name, part in self.named_modules():
            if isinstance(part, LoadsWhole):
                part._check_extra_state(state.get(f"{prefix}{name}{'.' * bool(name)}_extra_state"))
        for name, ours in (
            *self.named_parameters(remove_duplicate=False),
            *self.named_buffers(remove_duplicate=False),
        ):
            if (key := prefix + name) in state:
                state[key] = _checked(op, key, state[key], ours, assign)

    def _check_extra_state(self, state: Any) -> None:
        """Raises if `set_extra_state` would. `state` is None if there is none."""


def _checked(op: str, key: str, theirs: object, ours: Tensor, assign: bool) -> Tensor:
    """`theirs`, with codes and scales in the type of `ours`."""
    if not isinstance(theirs, Tensor):
        raise RuntimeError(f"{op}: `{key}` must be a tensor, but got {type(theirs).__name__}")  # noqa: TRY004  As PyTorch does.
    if theirs.shape != ours.shape:
        shapes = f"must have shape {list(ours.shape)}, but got {list(theirs.shape)}"
        raise RuntimeError(f"{op}: size mismatch for {key}: it {shapes}")
    if theirs.layout != torch.strided or (theirs.is_meta and not ours.is_meta and not assign):
        seen = f"{theirs.layout} on {theirs.device}"
        raise RuntimeError(f"{op}: `{key}` must be a dense tensor with values, but got {seen}")
    if key.endswith(("_codes", "_scales")) and theirs.dtype != ours.dtype:
        bytewise = str(ours.dtype) in _BYTES, str(theirs.dtype) in _BYTES
        if any(bytewise) and not all(bytewise):
            raise RuntimeError(f"{op}: `{key}` must be {ours.dtype}, but got {theirs.dtype}")
        theirs = theirs.view(ours.dtype) if all(bytewise) else theirs.to(ours.dtype)
    check_finite(op, key, theirs if theirs.dtype == ours.dtype else theirs.to(ours.dtype))
    return theirs


def check_finite(op: str, name: str, weight: Tensor) -> None:
    """Refuses NaN and infinity. It waits for the device, and makes no copy of the weight."""
    weight = weight.detach()
    if weight.is_meta or not weight.numel():
        return
    if str(weight.dtype) in _BYTES:
        # Every FP4 code is a number.
        finite = not name.endswith("_scales") or bool(weight.view(torch.uint8).amax() != _NAN_E8M0)
    elif weight.dtype == torch.float8_e4m3fn:
        # Its two NaNs are the largest signed byte and the largest unsigned one.
        kinds = torch.int8, torch.uint8
        finite = all(weight.view(kind).amax() != torch.iinfo(kind).max for kind in kinds)
    else:
        least = name.endswith(_MASKING_BIASES) or weight.amin() > -torch.inf
        finite = bool(least and weight.amax() < torch.inf)
    if not finite:
        raise ValueError(f"{op}: `{name}` must be finite, but got NaN or infinity")


def keeping_type(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For `Module._apply`: it moves a tensor as `fn` would, but never converts it."""

    def move(tensor: Tensor) -> Tensor:
        bits = tensor.view(_INTEGERS[tensor.element_size()])
        result = fn(bits)
        # `Module.type` converts integers too.
        return (result if result.dtype == bits.dtype else bits.to(result.device)).view(tensor.dtype)

    return move
