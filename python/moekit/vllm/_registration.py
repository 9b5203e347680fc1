"""The two names by which a user asks for moekit. The experts are imported only then."""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.platforms import current_platform

from .._engines import NAME

# The settings of the layer whose method is being chosen, which vLLM does not tell the platform.
_LAYER: ContextVar[Any] = ContextVar("layer", default=None)


def register_backend() -> None:
    """vLLM takes more backends only from the platform, which a plug-in cannot extend."""
    platform = current_platform
    # Older releases have no such method, and so refuse the name.
    theirs = getattr(platform, "get_moe_backends", dict)

    def get_moe_backends() -> dict[str, Any]:
        backends = dict(theirs())
        if _may_be_offered():
            from ._experts import MoekitExperts, experts_for

            moe = _LAYER.get()
            backends[NAME] = MoekitExperts if moe is None else experts_for(moe)
        return backends

    type(platform).get_moe_backends = staticmethod(get_moe_backends)


def register_methods() -> None:
    """Only vLLM's FP8 methods ask the platform, so the others are replaced as a layer is built."""
    try:
        from vllm.model_executor.layers.fused_moe import RoutedExperts

        theirs = RoutedExperts._get_quant_method
    except (ImportError, AttributeError):  # An older release has to go on working without moekit.
        return

    @wraps(theirs)
    def get_quant_method(layer: Any, *arguments: Any, **options: Any) -> Any:
        make, moe = partial(theirs, layer, *arguments, **options), layer.moe_config
        before = _LAYER.set(moe)
        try:
            if moe.moe_backend != NAME:
                return make()
            from ._method import choose_method

            return choose_method(make, moe)
        finally:
            _LAYER.reset(before)

    RoutedExperts._get_quant_method = get_quant_method


def _may_be_offered() -> bool:
    """Under `auto`, vLLM would prefer any backend that a platform offers to its own."""
    config = get_current_vllm_config_or_none()
    if config is None:  # The arguments are being checked.
        return True
    return NAME in (
        config.kernel_config.moe_backend,
        getattr(config.model_config, "quantization", None),
    )


def register_quantization() -> None:
    register_quantization_config(NAME)(MoekitConfig)


class MoekitConfig(QuantizationConfig):  # type: ignore[misc]
    """Converts a float checkpoint's routed experts to block FP8 as they load, and nothing else."""

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 90

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> MoekitConfig:
        raise ValueError(
            f"`--quantization {NAME}` is for float checkpoints: use `--moe-backend {NAME}`"
        )

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerBlockOnlineMoEMethod

        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod()
        if not isinstance(layer, RoutedExperts):
            return None
        moe = layer.moe_config
        if moe.moe_backend not in ("auto", NAME):
            raise ValueError(
                f"`--quantization {NAME}` cannot go with `--moe-backend {moe.moe_backend}`"
            )
        moe.moe_backend = NAME
        return Fp8PerBlockOnlineMoEMethod(moe=moe)
