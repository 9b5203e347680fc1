"""The blocks whose router moekit has too, and the module that stands in for one of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from .._moe import route
from .._types import Router
from ..nn import MoeLayer
from ._experts import has_hooks

SHARED = "shared_experts"


def _softmax(router: Any) -> Router:
    renormalize = bool(getattr(router, "norm_topk_prob", True))
    bias = getattr(router, "bias", None)
    return Router(router.weight, router.top_k, renormalize=renormalize, logit_bias=bias)


def _deepseek_v3(router: Any) -> Router:
    return Router(
        router.weight,
        router.top_k,
        "sigmoid",
        bool(router.norm_topk_prob),
        router.routed_scaling_factor,
        router.num_group,
        router.topk_group,
        correction_bias=router.e_score_correction_bias,
    )


def _deepseek_v4(router: Any) -> Router:
    return Router(
        router.weight,
        router.top_k,
        "sqrt_softplus",
        scale=router.routed_scaling_factor,
        correction_bias=getattr(router, "e_score_correction_bias", None),
    )


# Each of these adds its routed experts' weighted sum to its shared expert's output, and no more.
_RULES: dict[str, Callable[[Any], Router]] = {
    "AriaTextMoELayer": _softmax,
    "BailingHybridMoE": _deepseek_v3,
    "DeepseekV3MoE": _deepseek_v3,
    "DeepseekV32MoE": _deepseek_v3,
    "DeepseekV4SparseMoeBlock": _deepseek_v4,
    "Dots1MoE": _deepseek_v3,
    "ExaoneMoeSparseMoEBlock": _deepseek_v3,
    "FlexOlmoSparseMoeBlock": _softmax,
    "Glm4MoeLiteMoE": _deepseek_v3,
    "Glm4MoeMoE": _deepseek_v3,
    "Glm4vMoeTextMoE": _deepseek_v3,
    "Glm5NextTextMoE": _deepseek_v3,
    "GlmMoeDsaMoE": _deepseek_v3,
    "GptOssMLP": _softmax,
    "GraniteMoeHybridMoE": _softmax,
    "GraniteMoeMoE": _softmax,
    "GraniteMoeSharedMoE": _softmax,
    "GraniteMoeSWAMoE": _softmax,
    "KimiLinearMoE": _deepseek_v3,
    "MellumSparseMoeBlock": _softmax,
    "MiMoV2FlashMoE": _deepseek_v3,
    "MiniMaxSparseMoeBlock": _softmax,
    "MixtralSparseMoeBlock": _softmax,
    "OlmoeSparseMoeBlock": _softmax,
    "Qwen3MoeSparseMoeBlock": _softmax,
    "Qwen3OmniMoeThinkerTextSparseMoeBlock": _softmax,
    "Qwen3VLMoeTextSparseMoeBlock": _softmax,
    "SolarOpenMoE": _deepseek_v3,
}


def _router_name(block: Module) -> str:
    return "gate" if hasattr(block, "gate") else "router"


def is_known(block: Module) -> bool:
    """Whether `MoeBlock` can stand in for it, given its experts and its shared expert."""
    name, kind = _router_name(block), type(block)
    if kind.__name__ not in _RULES or block._forward_hooks or block._forward_pre_hooks:
        return False
    if not {child for child, _ in block.named_children()} <= {name, "experts", SHARED}:
        return False
    router: Any = getattr(block, name)
    # A subclass, a model's own code or an adapter round the router may compute anything.
    if (
        not kind.__module__.startswith("transformers.")
        or type(router).__module__ != kind.__module__
    ):
        return False
    if _RULES[kind.__name__] is _deepseek_v4:
        return type(router.score_fn).__name__ == "SqrtSoftplusActivation"
    return True


def can_route(block: Module) -> bool:
    """Whether the router's device has a kernel for the rule, with these sizes."""
    router = _RULES[type(block).__name__](getattr(block, _router_name(block)))
    try:
        route(router.weight.new_empty(0, router.weight.shape[1]), router)
    except (ValueError, NotImplementedError):
        return False
    return True


class MoeBlock(Module):
    """Routes with the parameters of the block's own router, which keeps its name and its hooks."""

    def __init__(self, block: Module, experts: MoeLayer) -> None:
        super().__init__()
        self._router_name, self._rule = _router_name(block), _RULES[type(block).__name__]
        self._returns_weights = type(block).__name__ == "GptOssMLP"
        self.add_module(self._router_name, getattr(block, self._router_name))
        self.experts = experts

    def forward(
        self, hidden_states: Tensor, input_ids: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        module = getattr(self, self._router_name)
        rows, ids = hidden_states.flatten(0, -2).contiguous(), None
        token_table = getattr(module, "tid2eid", None)
        if token_table is not None:
            if input_ids is None:
                raise ValueError("a hash-routed block needs `input_ids`, but got None")
            ids = token_table.index_select(0, input_ids.flatten())
        if has_hooks(module):
            # A hook on the router is how `output_router_logits` gets them.
            module(rows) if token_table is None else module(rows, input_ids)
        router = self._rule(module)
        ids, weights = route(rows, router, ids=ids)
        out: Tensor = self.experts(hidden_states, ids, weights)
        return (out, weights.to(out.dtype)) if self._returns_weights else out
