"""Alpha-MoE's one kernel, behind the SGLang router, quantization and sort that it is made for."""

from __future__ import annotations

from functools import partial

import alpha_moe  # noqa: F401 - it registers the op
import torch
from alpha_moe_python.utils import interleave_tensor
from cases import Case
from engines import routed_layer, rows_per_expert, whole_call, with_shared_expert_last
from operands import BLOCK, FP8
from problems import Block, Builder, Call, Layer
from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_group_quant_fp8
from sglang.srt.layers.moe.moe_runner.triton_utils import moe_align_block_size
from sglang_calls import router
from torch import Tensor

# Rows, columns of a warp, warps and stages, for few, some and many rows of an expert. They include
# what it was tuned to for DeepSeek-V3 on eight GPUs.
_FEW = [(8, 32, 8, 2), (8, 32, 8, 3), (8, 32, 8, 5), (8, 64, 4, 2), (16, 32, 8, 2), (16, 32, 8, 5)]
_SOME = [(16, 64, 4, 2), (24, 32, 8, 2), (32, 32, 8, 2), (32, 64, 4, 2), (48, 32, 8, 5)]
_MANY = [(48, 32, 8, 5), (64, 32, 8, 5), (72, 32, 8, 5), (80, 32, 8, 4), (80, 32, 8, 5)]


def _build(config: tuple[int, ...], inputs: Layer | Block) -> list[Call]:
    experts, inputs = with_shared_expert_last(inputs)
    layer, (route, scale) = routed_layer(inputs), router(inputs)
    x, prepared = layer.hidden_states, layer.up.b.prepared
    # A model's layer and its block may have the same weights, but not the same number of experts.
    if (key := f"Alpha-MoE {len(experts.down)}") not in prepared:
        codes = interleave_tensor(experts.gate_up.view(torch.uint8), rep=8).view(FP8)
        prepared[key] = codes, interleave_tensor(experts.gate_up_scales, rep=1)
    matrices = *prepared[key], experts.down, experts.down_scales

    def run() -> Tensor:
        weights, ids, _ = route()
        quantized, out = sglang_per_token_group_quant_fp8(x, BLOCK), torch.zeros_like(x)
        order = moe_align_block_size(ids, config[0], len(experts.down))
        torch.ops.alpha_moe.fused_moe_w8a8_up_down(
            *quantized, *matrices, *order, weights, out, ids.shape[1], *config, scale
        )
        return out

    return whole_call(run, inputs)


def builders(case: Case) -> dict[str, Builder]:
    rows = rows_per_expert(case)
    configs = _FEW if rows <= 8 else _SOME if rows <= 32 else _MANY
    return {f"Alpha-MoE:{','.join(map(str, one))}": partial(_build, one) for one in configs}
