"""The blocks whose router moekit has too, and the module that stands in for one of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from .._moe import route
from .._state import LoadsWhole
from .._types import Router
from ..nn import MoeLayer
from ._hooks import has_global_hooks, has_own_additions, has_patched_class, is_steered, is_watched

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
    if kind.__name__ not in _RULES or has_own_additions(block) or has_patched_class(block):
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


class MoeBlock(LoadsWhole):
    """Routes with the parameters of the block's own router, which keeps its name and its hooks.

    Once the router is hooked, patched or wrapped, the block uses what that router returns instead.
    """

    def __init__(self, block: Module, experts: MoeLayer) -> None:
        super().__init__()
        self._router_name, self._rule = _router_name(block), _RULES[type(block).__name__]
        self._returns_weights = type(block).__name__ == "GptOssMLP"
        self.add_module(self._router_name, getattr(block, self._router_name))
        self.experts = experts
        self._note_the_router()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_router_type" not in state:  # Release 0.1.0 did not pickle it.
            self._note_the_router()

    def forward(
        self, hidden_states: Tensor, input_ids: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        module, experts = getattr(self, self._router_name), self.experts
        if self._hashed and input_ids is None:
            raise ValueError("a hash-routed block needs `input_ids`, but got None")
        changed = (
            has_global_hooks() or type(module) is not self._router_type or has_patched_class(module)
        )
        if changed or is_watched(module):
            # DeepSeek's blocks give their routers the leading axes, and the others do not.
            given = hidden_states.flatten(0, -2) if self._rule is _softmax else hidden_states
            routes = module(given, input_ids) if self._hashed else module(given)
            if changed or is_steered(module):
                _, weights, ids = routes
                return self._run_experts(hidden_states, ids, weights)

        router, ids = self._rule(module), None
        if self._hashed and input_ids is not None:
            ids = module.tid2eid.index_select(0, input_ids.flatten())
        if self._returns_weights or type(experts) is not MoeLayer or is_watched(experts):
            rows = hidden_states.flatten(0, -2).contiguous()
            return self._run_experts(hidden_states, *route(rows, router, ids=ids))
        # Nobody looks at the routes, so routing and experts can share their launches.
        return experts._run(hidden_states, ids, None, router=router)

    def _run_experts(
        self, hidden_states: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor | tuple[Tensor, Tensor]:
        rows = hidden_states.flatten(0, -2)
        out: Tensor = self.experts(rows, ids, weights).reshape(hidden_states.shape)
        return (out, weights.to(out.dtype)) if self._returns_weights else out

    def _note_the_router(self) -> None:
        module = getattr(self, self._router_name)
        self._router_type, self._hashed = type(module), getattr(module, "tid2eid", None) is not None
