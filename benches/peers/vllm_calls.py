"""vLLM's Triton experts, with the router and the shared expert that its models put round them."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from cases import Case
from engines import Config, Experts, routed_layer, triton_configs, whole_call
from operands import BLOCK, FP8
from problems import Block, Builder, Call, Layer
from torch import Tensor
from vllm import _custom_ops as ops
from vllm import envs
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import fused_grouped_topk
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
from vllm.v1.worker.workspace import init_workspace_manager

# Scales that are powers of two would give it other inputs than the rest have, and cost it a launch.
os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"
init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))

_side_stream = cache(torch.cuda.Stream)


def _routed_experts(layer: Layer) -> Callable[[Tensor, Tensor], Tensor]:
    """A function of the routing weights and the ids."""
    experts, x = Experts.of(layer), layer.hidden_states
    count, hidden, width = experts.down.shape
    shape = moe_config.FusedMoEConfig(
        num_experts=count,
        experts_per_token=layer.ids.shape[1],
        hidden_dim=hidden,
        intermediate_size=width,
        num_local_experts=count,
        num_logical_experts=count,
        activation=MoEActivation.SILU,
        device=x.device,
        routing_method=moe_config.RoutingMethodType.Unspecified,
        moe_parallel_config=moe_config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=x.dtype,
    )
    scales = moe_config.fp8_w8a8_moe_quant_config(
        experts.gate_up_scales, experts.down_scales, block_shape=[BLOCK, BLOCK]
    )
    kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), TritonExperts(shape, scales))
    return partial(
        kernel.apply,
        *(x, experts.gate_up, experts.down),
        activation=MoEActivation.SILU,
        global_num_experts=count,
        expert_map=None,
        apply_router_weight_on_input=False,
    )


def _route(block: Block) -> tuple[Tensor, Tensor]:
    x, top_k, rule = block.routed.hidden_states, block.model.top_k, block.model.routing
    logits = torch.nn.functional.linear(x, block.router)
    if rule.scoring == "softmax":
        weights, ids, _ = fused_topk(x, logits, top_k, renormalize=True)
    else:
        groups = rule.groups, rule.kept_groups
        weights, ids = fused_grouped_topk(
            x, logits, top_k, True, block.correction_bias, *groups, rule.scoring, rule.scale
        )
    return weights, ids


def _shared_expert(layer: Layer) -> Tensor:
    """On its CUTLASS GEMMs, with the activation and the quantization fused as its compiler does."""
    gate_up, gate_up_scales, down, down_scales = (part[0] for part in Experts.of(layer))
    x = layer.hidden_states
    codes, scales = per_token_group_quant_fp8(x, BLOCK, column_major_scales=True)
    both = ops.cutlass_scaled_mm(codes, gate_up.T, scales, gate_up_scales.T, x.dtype)
    codes, scales = ops.silu_and_mul_per_block_quant(both, BLOCK, FP8, is_scale_transposed=True)
    out: Tensor = ops.cutlass_scaled_mm(codes, down.T, scales, down_scales.T, x.dtype)
    return out


def _beside_shared_expert(routed: Callable[[], Tensor], shared: Layer) -> Tensor:
    if len(shared.hidden_states) > envs.VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD:
        return _shared_expert(shared) + routed()
    main, side = torch.cuda.current_stream(), _side_stream()
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            addend = _shared_expert(shared)
        out = routed()
    finally:
        main.wait_stream(side)
    return addend + out


def _build(config: Config | None, inputs: Layer | Block) -> list[Call]:
    layer = routed_layer(inputs)
    experts = _routed_experts(layer)

    def routed() -> Tensor:
        routes = _route(inputs) if isinstance(inputs, Block) else (layer.weights, layer.ids)
        with fused_moe.override_config(config):
            return experts(*routes)

    if isinstance(inputs, Block) and inputs.shared:
        return whole_call(partial(_beside_shared_expert, routed, inputs.shared), inputs)
    return whole_call(routed, inputs)


def builders(case: Case) -> dict[str, Builder]:
    """It gives both GEMMs the first config."""
    configs = triton_configs(case, Path(fused_moe.__file__).parent)
    return {f"vLLM:{name}": partial(_build, first) for name, (first, _) in configs.items()}
