"""SGLang's Triton fused MoE behind its own router. It runs a shared expert as one more expert."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from cases import Case
from engines import Config, routed_layer, triton_configs, whole_call, with_shared_expert_last
from operands import BLOCK
from problems import Block, Builder, Call, Layer
from sglang.kernels.ops.gemm.bf16_fp32 import linear_bf16_fp32
from sglang.kernels.ops.gemm.tiny_gemm import tiny_gemm_bf16, tiny_router_gemm_max_tokens
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig, triton_utils
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopKConfig, select_experts
from sglang.srt.runtime_context import get_context, get_parallel
from torch import Tensor

# Its layers read the server's settings. These are the defaults, on one GPU.
get_context().override_server_args().install()
get_parallel().override_permanently(tp_group=None)


def _gate(block: Block) -> Callable[[Tensor, Tensor], Tensor]:
    """Its DeepSeek model computes the logits in FP32, and its Qwen model in BF16."""
    model = block.model
    if model.routing.scoring == "softmax":
        return torch.nn.functional.linear
    few = tiny_router_gemm_max_tokens(
        num_experts=model.experts, hidden_size=model.hidden, weight_dtype=block.router.dtype
    )
    tiny = partial(tiny_gemm_bf16, out_dtype=torch.float32)
    return tiny if len(block.routed.hidden_states) <= few else linear_bf16_fp32


def router(inputs: Layer | Block) -> tuple[Callable[[], Any], float]:
    """What gives the routes, and the factor that it leaves for the experts to apply."""
    if isinstance(inputs, Layer):
        return lambda: StandardTopKOutput(inputs.weights, inputs.ids, None), 1.0
    x, rule, shared = inputs.routed.hidden_states, inputs.model.routing, int(bool(inputs.shared))
    config = TopKConfig(
        inputs.model.top_k + shared,
        use_grouped_topk=rule.groups > 1,
        num_expert_group=rule.groups,
        topk_group=rule.kept_groups,
        shared_experts=SharedExpertsConfig(num_fused_shared_experts=shared),
        correction_bias=inputs.correction_bias,
        routed_scaling_factor=rule.scale,
        scoring_func=rule.scoring,
    )
    gate = _gate(inputs)
    return lambda: select_experts(x, gate(x, inputs.router), config), rule.scale


def _build(configs: tuple[Config | None, Config | None], inputs: Layer | Block) -> list[Call]:
    experts, inputs = with_shared_expert_last(inputs)
    (route, scale), count = router(inputs), len(experts.down)
    runner = MoeRunnerConfig(count, count, inplace=False, routed_scaling_factor=scale)
    x, weights = routed_layer(inputs).hidden_states, (experts.gate_up, experts.down)
    scales = {"w1_scale": experts.gate_up_scales, "w2_scale": experts.down_scales}

    def run() -> Tensor:
        with triton_utils.override_config(*configs):
            out: Tensor = triton_utils.fused_experts(
                x, *weights, route(), runner, use_fp8_w8a8=True, block_shape=[BLOCK] * 2, **scales
            )
        return out

    return whole_call(run, inputs)


def builders(case: Case) -> dict[str, Builder]:
    configs = triton_configs(case, Path(triton_utils.__file__).parent)
    return {f"SGLang:{name}": partial(_build, pair) for name, pair in configs.items()}
