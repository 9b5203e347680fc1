"""moekit's layer as the experts of vLLM's modular kernel, on vLLM's own block-FP8 tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)

from .._engines import NAME, run_fused, why_not_on
from .._types import Activation, Clamped, GptOss

_Shape = tuple[int, ...]


def _activation(
    kind: Any, limit: float | None, alpha: float | None, beta: float | None
) -> Activation:
    if kind == MoEActivation.SILU:
        return None if limit is None else Clamped(limit)
    if kind == MoEActivation.SWIGLUOAI_UNINTERLEAVE and limit is not None and beta == 1:
        return GptOss(limit, 1.0 if alpha is None else alpha)
    raise NotImplementedError(f"kernel does not support {kind} with limit {limit} and beta {beta}")


class MoekitExperts(FusedMoEExpertsModular):  # type: ignore[misc]
    """It quantizes its own input, and weights and sums each token's experts."""

    @staticmethod
    def is_supported_config(kind: Any, moe: Any, *scheme: Any) -> tuple[bool, str | None]:
        if moe.moe_backend != NAME:
            return False, f"it runs only with `--moe-backend {NAME}`"
        supported, reason = FusedMoEExpertsModular.is_supported_config(kind, moe, *scheme)
        if not supported:
            return False, reason
        try:
            _activation(moe.activation, moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta)
        except NotImplementedError as error:
            return False, str(error)
        reason = why_not_on(moe.device, moe.hidden_dim, moe.in_dtype)
        return reason is None, reason

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        """`is_supported_config` asks the layer, which gives a reason."""
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (weight_key, activation_key) == (kFp8Static128BlockSym, kFp8Dynamic128Sym)

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation in (MoEActivation.SILU, MoEActivation.SWIGLUOAI_UNINTERLEAVE)

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """Most other all-to-all backends send FP8, or a batch for each expert."""
        config = moe_parallel_config
        return bool(not config.use_all2all_kernels or config.use_ag_rs_all2all_kernels)

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self, M: int, N: int, K: int, *rest: Any, **named: Any
    ) -> tuple[_Shape, _Shape, _Shape]:
        """The layer takes its workspace from PyTorch's allocator, and not from vLLM's pool."""
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        if expert_map is not None:
            # Padding has the id -1, which as an index would mean the last expert.
            known = topk_ids.long().clamp(0, len(expert_map) - 1)
            topk_ids = torch.where(known == topk_ids, expert_map[known], -1)
        if apply_router_weight_on_input:  # vLLM has applied them already.
            topk_weights = torch.ones_like(topk_weights)
        settings = self.activation_config
        run_fused(
            hidden_states,
            (w1, self.w1_scale),
            (w2, self.w2_scale),
            topk_ids,
            topk_weights,
            _activation(activation, settings.clamp_limit, settings.alpha, settings.beta),
            (self.w1_bias, self.w2_bias),
            out=output,
        )
