"""moekit's layer as a runner, for SGLang's FP8 method and for the plug-in's own."""

from __future__ import annotations

from typing import Any, NamedTuple

from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import (
    get_moe_a2a_backend,
    resolve_moe_runner_backend,
)
from sglang.srt.runtime_context import get_lora
from sglang.srt.utils import is_cpu
from torch import Tensor

from .._engines import NAME, split_biases
from .._moe import moe_layer
from .._types import Activation, Clamped, Experts, GptOss


class Weights(NamedTuple):
    """What a method hands to the runner: views of the layer's own tensors."""

    experts: Experts
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class MoekitRunnerCore(DispatchMoeRunnerCore):  # type: ignore[misc]
    """Computes what SGLang's Triton runner does, and in place if that would."""

    @property
    def runner_backend(self) -> Any:
        return resolve_moe_runner_backend(NAME)

    def run_from_dispatch(
        self, dispatch_output: Any, quant_info: Weights, runner_config: Any, hooks: Any = None
    ) -> Any:
        hidden_states, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        weights, experts = routes.topk_weights, quant_info.experts
        if runner_config.routed_scaling_factor not in (None, 1):
            weights = weights.float() * runner_config.routed_scaling_factor
        out = moe_layer(
            hidden_states,
            experts,
            ids=routes.topk_ids,
            weights=weights,
            activation=_activation(runner_config),
            biases=split_biases(quant_info.gate_up_bias, quant_info.down_bias, experts),
            # Other ranks' experts are -1, but the total tells the planner how many those are.
            total_experts=max(runner_config.num_experts, len(experts.gate[0]), weights.shape[1]),
            out=hidden_states if runner_config.inplace else None,
        )
        return StandardCombineInput(hidden_states=out)


def _activation(config: Any) -> Activation:
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if config.activation != "silu" or not config.is_gated:
        raise NotImplementedError(f"its activation, {config.activation}, is not SwiGLU")
    if alpha is None and limit is None:
        return None if config.swiglu_limit is None else Clamped(config.swiglu_limit)
    if alpha is None or limit is None or config.gemm1_beta not in (None, 1):
        raise NotImplementedError("its SwiGLU is clamped in another way than moekit's")
    if config.gate_up_interleaved:
        raise NotImplementedError("its gate and its up projection are interleaved")
    return GptOss(limit, alpha)


def check_settings(config: Any) -> None:
    """Raises NotImplementedError if the runner cannot serve a layer, whatever its weights."""
    faults = {
        "it uses an all-to-all backend": not get_moe_a2a_backend().is_none(),
        "it applies the routing weights to the input": config.apply_router_weight_on_input,
        "it wants each expert's output apart": config.no_combine or config.no_combine_rows,
        "it gathers activations from other ranks": config.use_tp_all_gather_activation,
        "LoRA is enabled": get_lora().enable_lora or get_lora().lora_paths,
        "SGLang's CPU engine repacks the weights": is_cpu(),
    }
    for fault, applies in faults.items():
        if applies:
            raise NotImplementedError(fault)
    _activation(config)
