"""moekit's layer as the experts of vLLM's modular kernel, on vLLM's own tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)

from .._engines import NAME, fp8_experts, fp8_probe, split_biases, why_not
from .._moe import layer_workspace_bytes, moe_layer
from .._types import Activation, Clamped, Experts, GptOss

_Shape = tuple[int, ...]

_BLOCK_FP8 = kFp8Static128BlockSym, kFp8Dynamic128Sym


def _activation(
    kind: Any, limit: float | None, alpha: float | None, beta: float | None
) -> Activation:
    if kind == MoEActivation.SILU:
        return None if limit is None else Clamped(limit)
    if kind == MoEActivation.SWIGLUOAI_UNINTERLEAVE and limit is not None and beta == 1:
        return GptOss(limit, 1.0 if alpha is None else alpha)
    raise NotImplementedError(f"kernel does not support {kind} with limit {limit} and beta {beta}")


class MoekitExperts(FusedMoEExpertsModular):  # type: ignore[misc]
    """It weights and sums each token's experts. Without `weights`, they are block FP8."""

    def __init__(
        self, *arguments: Any, weights: Callable[[], Experts] | None = None, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._weights = weights
        # The bytes of workspace, by the number of tokens, and the most tokens so far.
        self._needs: dict[int, int] = {}
        self._most_tokens = 0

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
        if scheme[:2] == _BLOCK_FP8:
            reason = why_not(fp8_probe(moe.device, moe.hidden_dim), moe.in_dtype)
        return reason is None, reason

    @staticmethod
    def activation_format() -> Any:
        """Rows whose ids are all -1 may hold anything."""
        return FusedMoEActivationFormat.PaddedStandard

    @staticmethod
    def _supports_current_device() -> bool:
        """`is_supported_config` asks the layer, which gives a reason."""
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (weight_key, activation_key) in (_BLOCK_FP8, (None, None))

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation in (MoEActivation.SILU, MoEActivation.SWIGLUOAI_UNINTERLEAVE)

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """These all-to-all backends hand over tokens with their routes."""
        config = moe_parallel_config
        return bool(
            not config.use_all2all_kernels
            or config.use_ag_rs_all2all_kernels
            or config.use_deepep_ht_kernels
        )

    @property
    def expects_unquantized_inputs(self) -> bool:
        """The layer quantizes in a launch that it has anyway, but FP8 is less to send."""
        is_sent = self.moe_config.moe_parallel_config.use_all2all_kernels
        return self._weights is None and not is_sent

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> Any:
        """vLLM calls this before `workspace_shapes`, which is given no tensor."""
        tokens = a1.shape[-2]
        if tokens not in self._needs:
            x = a1[..., :0, :]
            is_fp8 = x.dtype == torch.float8_e4m3fn
            self._needs[tokens] = layer_workspace_bytes(
                tokens,
                (x, x.new_empty(x.shape, dtype=torch.float32)) if is_fp8 else x,
                self._experts(w1, w2),
                activation=self._activation(self.moe_config.activation),
                dtype=self.moe_config.in_dtype if is_fp8 else None,
                **self._any_routes(w1, topk_ids),
            )
        self._most_tokens = max(self._most_tokens, tokens)
        return super().moe_problem_size(a1, w1, w2, topk_ids)

    def workspace_shapes(
        self, M: int, N: int, K: int, *rest: Any, **named: Any
    ) -> tuple[_Shape, _Shape, _Shape]:
        """vLLM locks its pool after a run with the most tokens, so no other may ask for more.

        The first workspace is left out, since the output may share its memory.
        """
        return (
            (0,),
            (-(-self._needs[self._most_tokens] // self.moe_config.in_dtype.itemsize),),
            (M, K),
        )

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
        # Fewer tokens seldom need more, and then get it from PyTorch's allocator.
        fits = self._needs[hidden_states.shape[-2]] <= workspace2.nbytes
        experts, total = self._experts(w1, w2), self._total_experts(w1, topk_ids)
        routes: dict[str, Any] = {"ids": topk_ids, "weights": topk_weights, "total_experts": total}
        if self.activation_format().is_batched:
            routes = {"counts": expert_tokens_meta.expert_num_tokens[: len(w1)]}
        elif expert_map is not None:
            routes |= {"expert_map": expert_map, "total_experts": None}
            fits = fits and len(expert_map) == total
        if apply_router_weight_on_input and "weights" in routes:  # vLLM has applied them already.
            routes["weights"] = torch.ones_like(topk_weights)
        moe_layer(
            hidden_states if a1q_scale is None else (hidden_states, a1q_scale),
            experts,
            activation=self._activation(activation),
            biases=split_biases(self.w1_bias, self.w2_bias, experts),
            workspace=workspace2 if fits else None,
            out=output,
            **routes,
        )

    def _experts(self, w1: Tensor, w2: Tensor) -> Experts:
        """Nothing is kept between calls, so vLLM may reload or rearrange the weights."""
        if self._weights is not None:
            return self._weights()
        return fp8_experts((w1, self.w1_scale), (w2, self.w2_scale))

    def _activation(self, kind: Any) -> Activation:
        settings = self.activation_config
        return _activation(kind, settings.clamp_limit, settings.alpha, settings.beta)

    def _any_routes(self, w1: Tensor, ids: Tensor) -> dict[str, Any]:
        """They give the plan that a call's own routes will."""
        if self.activation_format().is_batched:
            return {"counts": ids.new_empty(len(w1))}
        total = self._total_experts(w1, ids)
        return {"ids": ids[:0], "weights": ids[:0].float(), "total_experts": total}

    def _total_experts(self, w1: Tensor, ids: Tensor) -> int:
        return int(max(self.moe_config.num_experts, len(w1), ids.shape[1]))


class MoekitBatchedExperts(MoekitExperts):
    """For the all-to-all backends that leave a matrix of tokens for each expert."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        return True

    @property
    def expects_unquantized_inputs(self) -> bool:
        return False

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, M: int, N: int, K: int, *rest: Any, **named: Any
    ) -> tuple[_Shape, _Shape, _Shape]:
        first, second, out = super().workspace_shapes(M, N, K)
        return first, second, (self.moe_config.num_local_experts, *out)


def experts_for(moe: Any) -> type[MoekitExperts]:
    return MoekitBatchedExperts if moe.activation_format.is_batched else MoekitExperts
