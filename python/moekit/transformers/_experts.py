"""Reads transformers' modules of experts. Activations are told by what they compute."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module

from .._moe import swiglu
from .._training_weights import halves
from .._types import Activation, Clamped, GptOss
from ..nn import _FLOATS
from ._hooks import has_patched_class, is_customized

Projections = tuple[Tensor, Tensor, Tensor]

_LINEARS = ("gate_proj", "up_proj", "down_proj")


class FloatExperts(NamedTuple):
    """Views of a module's parameters, in the shapes that `quantize_experts` takes."""

    projections: Projections
    biases: Projections | None
    activation: Activation


def has_experts_interface(module: Module) -> bool:
    """Whether transformers' `use_experts_implementation` describes what it computes."""
    described = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_apply_gate")
    decorated = hasattr(type(module).forward, "__wrapped__")
    return decorated and all(hasattr(module, name) for name in described)


def read_routed(module: Any) -> FloatExperts:
    """Raises NotImplementedError, with the reason, if the layer would compute something else."""
    check_computation(module)
    if is_customized(module) or has_patched_class(module):
        raise NotImplementedError("it has hooks or a patched `forward`, which replacing would lose")
    check_tensors(module)

    gate, up, down = (weight.detach() for weight in projections_of(module))
    biases = biases_of(module)
    if biases is not None:
        biases = biases[0].detach(), biases[1].detach(), biases[2].detach()
    return FloatExperts((gate, up, down), biases, read_activation(module))


def check_computation(module: Any) -> None:
    """Raises NotImplementedError unless it is a weighted sum of gated experts, all held here."""
    if not has_experts_interface(module):
        raise NotImplementedError("it does not have transformers' common interface for experts")
    if not module.has_gate:
        raise NotImplementedError("its experts have no gate")
    if getattr(module, "_is_expert_parallel", False):
        raise NotImplementedError("it is sharded by transformers")
    if getattr(module, "has_post_expert_norm", False):
        raise NotImplementedError("it normalizes each expert's output")


def projections_of(module: Any) -> Projections:
    gate_up, down = module.gate_up_proj, module.down_proj
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    return *halves(gate_up, module.is_concatenated), down


def biases_of(module: Any) -> Projections | None:
    if not module.has_bias:
        return None
    gate, up = halves(module.gate_up_proj_bias, module.is_concatenated)
    return gate.contiguous(), up.contiguous(), module.down_proj_bias


def read_shared(module: Any, activation: Activation) -> Projections | None:
    """The projections of a shared expert, or None unless the layer can take it in."""
    linears = [getattr(module, name, None) for name in _LINEARS]
    weights = dict(module.named_parameters())
    if (
        any(type(linear) is not Linear for linear in linears)
        or set(weights) != {f"{name}.weight" for name in _LINEARS}
        or any(_fault_of(weight) or not weight.numel() for weight in weights.values())
        or is_customized(module)
        or has_patched_class(module)
    ):
        return None
    # With these weights, it maps a gate and an up value to their activation.
    identity = torch.eye(2, dtype=torch.float32, device="cpu")
    rows = identity[:1], identity[1:], identity[:1, :1]
    probes = {f"{name}.weight": row for name, row in zip(_LINEARS, rows, strict=True)}
    if not _computes(lambda pairs: torch.func.functional_call(module, probes, pairs), activation):
        return None
    gate, up, down = (weights[name].detach() for name in probes)
    return gate, up, down


def check_tensors(module: Any, loaded: bool = True) -> None:
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    expected = {"gate_up_proj", "down_proj"}
    if module.has_bias:
        expected |= {f"{name}_bias" for name in expected}
    for name, tensor in tensors.items():
        if loaded and (fault := _fault_of(tensor)):
            raise NotImplementedError(f"its `{name}` {fault}")
    if set(tensors) != expected:
        raise NotImplementedError(f"it has the tensors {sorted(tensors)}, not {sorted(expected)}")


def _fault_of(tensor: Tensor) -> str | None:
    if tensor.dtype not in _FLOATS:
        return f"is {tensor.dtype}: load the model unquantized, in one of {_FLOATS}"
    if type(tensor.detach()) is not Tensor:
        return f"is a {type(tensor.detach()).__name__}, not a plain tensor"
    return "is offloaded or not loaded" if tensor.is_meta else None


def read_activation(module: Any) -> Activation:
    limit = getattr(module, "limit", getattr(module, "swiglu_limit", None))
    alpha = getattr(module, "alpha", getattr(module, "swiglu_alpha", None))
    candidates: list[Activation] = [None]
    if limit is not None and limit > 0:
        candidates += [Clamped(limit), GptOss(limit, alpha)] if alpha else [Clamped(limit)]
    for candidate in candidates:
        if _computes(module._apply_gate, candidate):
            return candidate
    raise NotImplementedError("its activation is not SwiGLU, plain, clamped or as in gpt-oss")


def _computes(function: Callable[[Tensor], Tensor], activation: Activation) -> bool:
    """Compares the two on every pair of a gate and an up value, of both signs from 1/16 to 4096."""
    magnitudes = torch.logspace(-4, 12, 33, base=2, dtype=torch.float32, device="cpu")
    values = torch.cat((-magnitudes, magnitudes))
    pairs = torch.cartesian_prod(values, values)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        theirs = function(pairs)
    ours = swiglu(pairs, activation=activation)
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-4, atol=1e-6)
