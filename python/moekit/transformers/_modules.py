"""The modules that hold block-FP8 weights, under the names that checkpoints give them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers.integrations.finegrained_fp8 import FP8Linear

from .._gemm import gemm
from .._interop import is_traced
from .._moe import moe_layer
from .._quantize import dequantize, quantize
from .._state import keeping_type
from .._training_weights import halves
from .._types import BLOCK, Activation, Experts, Fp8
from ._experts import biases_of, projections_of, read_activation

NAME = "moekit"
PROJECTIONS = "gate_up_proj", "down_proj"
SCALES = "_scale_inv"
# The layer and the GEMM take widths and addresses that are multiples of this.
ALIGNMENT = 16


def run_experts(
    module: Any,
    experts: Experts,
    activation: Activation,
    hidden_states: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    """The layer, on the arguments that transformers gives to a module of experts."""
    if hidden_states.is_meta:
        return torch.empty_like(hidden_states)
    return moe_layer(
        hidden_states.contiguous(),
        experts,
        ids=ids.contiguous(),
        weights=weights.float().contiguous(),
        activation=activation,
        biases=biases_of(module),
        power_of_two=getattr(module, "power_of_two", False),
    )


def stored_experts(module: Any) -> Experts:
    """Views of a module's codes. Its scales are copied only if they are not `float32`."""
    gate, up = halves(aligned(module.gate_up_proj), True)
    gate_scales, up_scales = halves(float_scales(module.gate_up_proj_scale_inv), True)
    down = Fp8(aligned(module.down_proj), float_scales(module.down_proj_scale_inv))
    return Experts(Fp8(gate, gate_scales), Fp8(up, up_scales), down)


def aligned(codes: Tensor) -> Tensor:
    """On a CPU, transformers maps tensors from their file, where they may start at any byte."""
    return (
        codes.clone()
        if codes.is_cpu and not is_traced() and codes.data_ptr() % ALIGNMENT
        else codes
    )


def float_scales(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _blocks(width: int) -> int:
    return (width + BLOCK - 1) // BLOCK


class Fp8Experts(Module):
    """Stands in for a module of float experts, before any weights are loaded.

    `gate_up_proj` is `[experts, 2 * intermediate, hidden]`, with the gate's rows first, whatever
    the layout of the float weights was. The gate and the up share no block of scales.
    """

    def __init__(self, floats: Any, power_of_two: bool) -> None:
        super().__init__()
        self.config, self.power_of_two = floats.config, power_of_two
        self.activation = read_activation(floats)
        # These describe the float weights, and the biases, which are kept as they are.
        self.is_transposed, self.is_concatenated = floats.is_transposed, floats.is_concatenated
        self.has_bias = floats.has_bias
        self.num_experts, self.hidden, self.intermediate = projections_of(floats)[2].shape
        for name, parameter in floats.named_parameters():
            self.register_parameter(name, parameter)
        for name in PROJECTIONS:
            self._reserve(name + SCALES, torch.float32)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if (chosen := self.config._experts_implementation) != NAME:
            raise NotImplementedError(
                f"experts loaded for moekit cannot run as {chosen!r}: load the model again"
            )
        experts = stored_experts(self)
        return run_experts(
            self, experts, self.activation, hidden_states, top_k_index, top_k_weights
        )

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, hidden={self.hidden}, intermediate={self.intermediate}"

    def shape_of(self, name: str) -> tuple[int, int, int]:
        """The shape that the codes or the scales of this name have once they are loaded."""
        rows, columns = self.intermediate, self.hidden
        if name.endswith(SCALES):
            rows, columns = _blocks(rows), _blocks(columns)
        if name.startswith("down"):
            return self.num_experts, columns, rows
        return self.num_experts, 2 * rows, columns

    def expect_codes(self, name: str) -> None:
        """Until this call, the projection has the shape and the type of the float one."""
        self._reserve(name, torch.float8_e4m3fn)

    def quantize(self, name: str, floats: Tensor) -> Fp8:
        """Converts a float projection to what `expect_codes` and the constructor have reserved."""
        codes, scales = (
            floats.new_empty(self.shape_of(key), dtype=dtype)
            for key, dtype in ((name, torch.float8_e4m3fn), (name + SCALES, torch.float32))
        )
        if floats.is_meta:
            return Fp8(codes, scales)
        floats = floats.mT if self.is_transposed else floats
        if name == "down_proj":
            return quantize(floats.contiguous(), "tile", out=(codes, scales))
        parts = halves(floats, self.is_concatenated), halves(codes, True), halves(scales, True)
        for half, its_codes, its_scales in zip(*parts, strict=True):
            rows = half if half.stride(-1) == 1 else half.contiguous()
            quantize(rows, "tile", out=(its_codes, its_scales))
        return Fp8(codes, scales)

    def _reserve(self, name: str, dtype: torch.dtype) -> None:
        empty = torch.empty(self.shape_of(name), dtype=dtype, device="meta")
        self.register_parameter(name, Parameter(empty, requires_grad=False))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Fp8Experts:
        super()._apply(keeping_type(fn), recurse)  # type: ignore[no-untyped-call]
        return self


def _product(rows: Tensor, weight: Fp8, power_of_two: bool) -> Tensor:
    dtype = torch.bfloat16 if rows.dtype == torch.bfloat16 else torch.float32
    return gemm(quantize(rows, power_of_two=power_of_two), weight, dtype=dtype)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, codes: Tensor, scales: Tensor, power_of_two: bool
    ) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.power_of_two = power_of_two
        return _product(rows, Fp8(codes, scales), power_of_two)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        transposed = Fp8(*ctx.saved_tensors).mT
        return _product(gradients[0].contiguous(), transposed, ctx.power_of_two), None, None, None


class Fp8Linear(FP8Linear):  # type: ignore[misc]
    """transformers' module on moekit's GEMM. Its own kernels are downloaded, and need a GPU."""

    power_of_two = False

    def forward(self, input: Tensor) -> Tensor:
        shape = *input.shape[:-1], self.out_features
        if input.is_meta:
            return input.new_empty(shape)
        rows = input.reshape(-1, input.shape[-1]).contiguous()
        weight = aligned(self.weight), float_scales(self.weight_scale_inv)
        if self.in_features % ALIGNMENT or self.out_features % ALIGNMENT:
            out = rows @ dequantize(weight, "tile", dtype=rows.dtype).T
        elif rows.requires_grad and not (weight[0].requires_grad or weight[1].requires_grad):
            out = _FrozenProduct.apply(rows, *weight, self.power_of_two)  # type: ignore[no-untyped-call]
        else:
            out = _product(rows, Fp8(*weight), self.power_of_two)
        return (out if self.bias is None else out + self.bias).to(input.dtype).view(shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Fp8Linear:
        super()._apply(keeping_type(fn), recurse)
        return self
