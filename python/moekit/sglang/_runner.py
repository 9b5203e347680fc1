"""moekit's layer as a runner of SGLang's FP8 method, on SGLang's own tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner, register_moe_runner_core
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import (
    get_moe_a2a_backend,
    get_moe_runner_backend,
    resolve_moe_runner_backend,
)
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.runtime_context import get_lora
from sglang.srt.utils import is_cpu

from .._engines import NAME, run_fused, why_not_on
from .._types import BLOCK, Activation, Clamped, GptOss


@functools.cache
def register_runner() -> None:
    """The FP8 method builds runners only from a fixed list, so registering one is not enough."""
    _wrap(Fp8MoEMethod, "create_moe_runner", _create_moe_runner)
    _wrap(Fp8MoEMethod, "apply", _apply)
    _wrap(FusedMoE, "__init__", _build_layer)
    register_moe_runner_core(NAME, MoekitRunnerCore)


def _wrap(kind: type, name: str, around: Callable[..., Any]) -> None:
    """SGLang's own registry would only log a hook that it cannot place, and go on without it."""
    theirs = getattr(kind, name)

    @functools.wraps(theirs)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return around(theirs, *arguments, **options)

    setattr(kind, name, wrapped)


class MoekitRunnerCore(DispatchMoeRunnerCore):  # type: ignore[misc]
    """Computes what SGLang's Triton runner does, into a new tensor."""

    @property
    def runner_backend(self) -> Any:
        return resolve_moe_runner_backend(NAME)

    def run_from_dispatch(
        self, dispatch_output: Any, quant_info: Any, runner_config: Any, hooks: Any = None
    ) -> Any:
        routes = dispatch_output.topk_output
        weights = routes.topk_weights.float()
        if runner_config.routed_scaling_factor not in (None, 1):
            weights = weights * runner_config.routed_scaling_factor
        out = run_fused(
            dispatch_output.hidden_states,
            (quant_info.w13_weight, quant_info.w13_scale),
            (quant_info.w2_weight, quant_info.w2_scale),
            routes.topk_ids,
            weights,
            _activation(runner_config),
            (quant_info.b13, quant_info.b2),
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


def _check(method: Any, layer: Any, config: Any) -> None:
    blocks = method.weight_block_size, method.w2_weight_block_size or method.weight_block_size
    faults = {
        "its weights are not FP8 with 128x128 scales": method.is_fp4_expert
        or method.use_mxfp8
        or any(list(block or ()) != [BLOCK, BLOCK] for block in blocks),
        f"its width on this rank is no multiple of {BLOCK}": layer.w2_weight.shape[-1] % BLOCK,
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
    dtype = config.params_dtype or torch.get_default_dtype()
    if reason := why_not_on(layer.w2_weight.device, config.hidden_size, dtype):
        raise NotImplementedError(reason)


def _is_asked() -> bool:
    return bool(get_moe_runner_backend().value == NAME)


def _is_ours(method: Any) -> bool:
    core = getattr(getattr(method, "runner", None), "runner_core", None)
    return isinstance(core, MoekitRunnerCore)


def _create_moe_runner(
    theirs: Callable[..., None], method: Any, layer: Any, moe_runner_config: Any
) -> None:
    theirs(method, layer, moe_runner_config)
    if _is_asked():
        try:
            _check(method, layer, moe_runner_config)
        except NotImplementedError as error:
            raise NotImplementedError(f"moekit cannot run this MoE layer: {error}") from None
        method.runner = MoeRunner(get_moe_runner_backend(), moe_runner_config)


def _apply(theirs: Callable[..., Any], method: Any, layer: Any, dispatch_output: Any) -> Any:
    if not _is_ours(method):
        return theirs(method, layer, dispatch_output)
    return method.runner.run(dispatch_output, method.get_triton_quant_info(layer))


def _build_layer(theirs: Callable[..., None], layer: Any, *arguments: Any, **options: Any) -> None:
    """Any other method would fall back to Triton without a word."""
    theirs(layer, *arguments, **options)
    method = layer.quant_method
    if _is_asked() and not (type(method) is Fp8MoEMethod and _is_ours(method)):
        raise NotImplementedError(
            f"moekit cannot run this MoE layer: it has {type(method).__name__}, not Fp8MoEMethod"
        )
