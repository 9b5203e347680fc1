"""`experts_implementation="moekit"` on transformers' own modules, which keep their weights."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._backward import float_experts
from .._training_weights import may_keep
from .._types import BLOCK, Activation, flatten_activation
from ._experts import biases_of, check_computation, read_activation
from ._hooks import is_watched
from ._modules import NAME, run_experts, stored_experts

_SETTINGS = bool, int, float, str, type(None)
# What each module's activation was found to be, and what the module was like then.
_ACTIVATIONS: WeakKeyDictionary[Module, tuple[list[object], Activation]] = WeakKeyDictionary()


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register(NAME, _float_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _fp8_forward)


def _float_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    activation = _checked_activation(module, is_fp8=False)
    if hidden_states.is_meta:
        return torch.empty_like(hidden_states)
    # An adapter computes these anew each time that they are read.
    weights = [module.gate_up_proj, module.down_proj]
    return float_experts(
        (hidden_states, top_k_index, top_k_weights),
        [weight.mT for weight in weights] if module.is_transposed else weights,
        biases_of(module) or [],
        flatten_activation(NAME, activation),
        is_concatenated=module.is_concatenated,
        keep=may_keep(module, weights),
    )


def _fp8_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    activation = _checked_activation(module, is_fp8=True)
    experts = stored_experts(module)
    return run_experts(module, experts, activation, hidden_states, top_k_index, top_k_weights)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _checked_activation(module: Any, is_fp8: bool) -> Activation:
    """Probing an activation is slow, so it is repeated only once the module has changed."""
    children = list(module.children())
    state: list[object] = [value for value in vars(module).values() if type(value) in _SETTINGS]
    state += [type(module)._apply_gate, id(vars(module).get("_apply_gate")), *map(type, children)]
    known = _ACTIVATIONS.get(module)
    try:
        if any(map(is_watched, children)):
            raise NotImplementedError("its activation has hooks, which moekit's would not call")
        if known is None or known[0] != state:
            check_computation(module)
            if is_fp8:
                _check_fp8(module)
            known = _ACTIVATIONS[module] = state, read_activation(module)
    except NotImplementedError as error:
        raise NotImplementedError(f"moekit cannot run {type(module).__name__}: {error}") from None
    return known[1]


def check_scheme(block_size: Any, activation_scheme: str, is_fp4: bool) -> None:
    """Raises NotImplementedError unless these settings of transformers' FP8 are the layer's."""
    if is_fp4:
        raise NotImplementedError("its experts are FP4, which `MoeLayer.from_checkpoint` reads")
    if block_size is None or list(block_size) != [BLOCK, BLOCK]:
        raise NotImplementedError(f"its blocks must be {[BLOCK, BLOCK]}, but are {block_size}")
    if activation_scheme != "dynamic":
        raise NotImplementedError(f"its activations' scales are {activation_scheme}, not dynamic")


def check_stored_width(width: int) -> None:
    # The shapes do not always tell whether a block of scales lies across the gate and the up.
    if width % BLOCK:
        raise NotImplementedError(f"its FP8 experts' width, {width}, is no multiple of {BLOCK}")


def _check_fp8(module: Any) -> None:
    is_fp4 = module.down_proj.dtype == torch.int8
    check_scheme(module.block_size, module.activation_scheme, is_fp4)
    check_stored_width(module.down_proj.shape[-1])
