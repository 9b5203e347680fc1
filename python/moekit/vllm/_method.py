"""The quantization method for BF16 and 4-bit experts, for which vLLM asks no other backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig, biased_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from .. import _engine_weights as schemes
from .._engines import NAME
from .._types import width_multiple
from ._experts import experts_for


def choose_method(theirs: Callable[[], Any], moe: Any) -> Any:
    """`theirs` makes vLLM's method, which knows what the checkpoint holds for this layer."""
    with skip_checkpoint_backend_selection():
        method = theirs()
    try:
        scheme = _scheme_of(method)
    except NotImplementedError as error:
        raise _declined(error) from None
    # An FP8 method finds moekit among the platform's backends.
    return theirs() if scheme is None else MoekitMethod(moe, scheme)


def _scheme_of(method: Any) -> schemes.Scheme | None:
    match type(method).__name__:
        case "UnquantizedFusedMoEMethod":
            return schemes.BF16
        case "CompressedTensorsWNA16MoEMethod":
            of = method.weight_quant
            return schemes.compressed_int4(of.num_bits, of.group_size, of.symmetric, of.actorder)
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            return schemes.COMPRESSED_NVFP4
        case "ModelOptNvFp4FusedMoE":
            return schemes.MODELOPT_NVFP4
        case "AutoGPTQMoEMethod" | "AutoAWQMoEMethod" | "MoeWNA16Method":
            return schemes.gptq_or_awq(method.quant_config.full_config)
        case name if "Fp8" not in name:
            raise NotImplementedError(f"it has {name}, whose weights the plug-in cannot take")
    return None


def _declined(reason: object) -> ValueError:
    return ValueError(f"`--moe-backend {NAME}` cannot run this MoE layer: {reason}")


class MoekitMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """To the rest of vLLM the experts are unquantized, since their input is."""

    def __init__(self, moe: Any, scheme: schemes.Scheme) -> None:
        super().__init__(moe)
        self.scheme, self.experts_cls = scheme, experts_for(moe)
        kind = self.experts_cls
        supported, reason = kind.is_supported_config(kind, moe, None, None, moe.activation_format)
        if not supported:
            raise _declined(reason)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *rest: Any, **named: Any
    ) -> Any:
        """A shard that ends inside a block is filled out with zeros."""
        width = intermediate_size_per_partition
        if self.scheme.group and width % self.scheme.group:
            raise _declined(
                f"its width on this rank, {width}, splits a group of {self.scheme.group}"
            )
        width += -width % width_multiple(self.scheme.format)
        return super().maybe_roundup_sizes(hidden_size, width, *rest, **named)

    def create_weights(
        self,
        layer: torch.nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        sizes = num_experts, hidden_size, intermediate_size_per_partition
        bias = "bias" if self.moe.has_bias else None
        try:
            self.scheme.create(layer, sizes, params_dtype, attributes["weight_loader"], bias)
        except NotImplementedError as error:
            raise _declined(error) from None

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        activation = {
            "gemm1_alpha": layer.swiglu_alpha,
            "gemm1_beta": layer.swiglu_beta,
            "gemm1_clamp_limit": layer.swiglu_limit,
        }
        if self.moe.has_bias:
            return biased_moe_quant_config(layer.w13_bias, layer.w2_bias, **activation)
        return FusedMoEQuantConfig.make(**activation)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config,
            self.moe,
            self.experts_cls,
            layer._expert_routing_tables(),
            experts_kwargs={"weights": lambda: self.scheme.experts(layer._parameters)},
        )

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        codes = self.scheme.parts["codes"][0]
        return self.moe_kernel.apply(
            x,
            getattr(layer, f"w13_{codes}"),
            getattr(layer, f"w2_{codes}"),
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
