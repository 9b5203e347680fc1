"""Brings each of SGLang's layers to the runner, or declines it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner, register_moe_runner_core
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.layers.quantization.modelopt_quant import ModelOptNvFp4FusedMoEMethod

from .. import _engine_weights as schemes
from .._engines import NAME, fp8_experts, fp8_probe, why_not
from .._types import BLOCK
from ._runner import MoekitRunnerCore, Weights, check_settings

_BIAS = "weight_bias"


@functools.cache
def register_runner() -> None:
    """Each method builds runners only from a fixed list, so registering one is not enough."""
    _wrap(Fp8MoEMethod, "create_moe_runner", _create_fp8_runner)
    _wrap(Fp8MoEMethod, "apply", _apply_fp8)
    _wrap(ModelOptNvFp4FusedMoEMethod, "__init__", _only_remember)
    _wrap(FusedMoE, "__init__", _build_layer)
    register_moe_runner_core(NAME, MoekitRunnerCore)


def _wrap(kind: type, name: str, around: Callable[..., Any]) -> None:
    """SGLang's own registry would only log a hook that it cannot place, and go on without it."""
    theirs = getattr(kind, name)

    @functools.wraps(theirs)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return around(theirs, *arguments, **options)

    setattr(kind, name, wrapped)


def _is_asked() -> bool:
    return bool(get_moe_runner_backend().value == NAME)


def _is_ours(method: Any) -> bool:
    core = getattr(getattr(method, "runner", None), "runner_core", None)
    return isinstance(core, MoekitRunnerCore)


class MoekitMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """For BF16 and 4-bit experts, whose own methods would rearrange them for other kernels."""

    def __init__(self, scheme: schemes.Scheme) -> None:
        super().__init__()
        self.scheme = scheme

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        with_bias: bool = False,
        **attributes: Any,
    ) -> None:
        sizes = num_experts, hidden_size, intermediate_size_per_partition
        bias = _BIAS if with_bias else None
        self.scheme.create(layer, sizes, params_dtype, attributes["weight_loader"], bias)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        check_settings(moe_runner_config)
        self.moe_runner_config = moe_runner_config
        self.runner = MoeRunner(get_moe_runner_backend(), moe_runner_config)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        held = layer._parameters
        biases = held.get(f"w13_{_BIAS}"), held.get(f"w2_{_BIAS}")
        return self.runner.run(dispatch_output, Weights(self.scheme.experts(held), *biases))


def _scheme_of(method: Any, stored: Any) -> schemes.Scheme | None:
    """Of SGLang's method and its scheme, which know what the checkpoint holds for this layer."""
    match type(method).__name__, type(stored).__name__:
        case "NoneType" | "UnquantizedFusedMoEMethod", _:
            return schemes.BF16
        case "ModelOptNvFp4FusedMoEMethod", _ if method.quant_config.is_checkpoint_nvfp4_serialized:
            return schemes.MODELOPT_NVFP4
        case "GPTQMarlinMoEMethod" | "AWQMoEMethod" | "MoeWNA16Method", _:
            return schemes.gptq_or_awq(method.quant_config.full_config)
        case _, "CompressedTensorsW4A16Nvfp4MoE" | "CompressedTensorsW4A4Nvfp4MoE":
            return schemes.COMPRESSED_NVFP4
        case _, "CompressedTensorsWNA16MoE" | "CompressedTensorsWNA16TritonMoE":
            return schemes.compressed_int4(
                stored.num_bits, stored.group_size, stored.sym, stored.actorder
            )
    return None


def _replaced(method: Any, layer: Any) -> Any:
    if type(method) is Fp8MoEMethod:
        return method
    # SGLang's loader would treat the tensors as that scheme's.
    stored = vars(layer).pop("scheme", None)
    if (scheme := _scheme_of(method, stored)) is None:
        name = type(stored or method).__name__
        raise NotImplementedError(f"it has {name}, whose weights the plug-in cannot take")
    return MoekitMethod(scheme)


def _only_remember(theirs: Callable[..., None], method: Any, quant_config: Any) -> None:
    """On Hopper it would refuse every runner but Marlin, before it could be replaced."""
    if _is_asked():
        method.quant_config = quant_config
    else:
        theirs(method, quant_config)


def _build_layer(theirs: Callable[..., None], layer: Any, *arguments: Any, **options: Any) -> None:
    if not _is_asked():
        theirs(layer, *arguments, **options)
        return
    given = inspect.signature(theirs).bind(layer, *arguments, **options)
    method, config = given.arguments.get("quant_method"), given.arguments.get("quant_config")
    try:
        if method is not None or config is None:
            given.arguments["quant_method"] = _replaced(method, layer)
            theirs(*given.args, **given.kwargs)
        else:
            # The config needs a layer that is partly built, so it is asked when SGLang asks it.
            choose = config.get_quant_method
            with patch.object(
                config, "get_quant_method", lambda *of: _replaced(choose(*of), layer)
            ):
                theirs(*given.args, **given.kwargs)
        # A wrapper round the method might fall back to Triton without a word.
        if type(method := layer.quant_method) not in (Fp8MoEMethod, MoekitMethod):
            raise NotImplementedError(f"its method is wrapped in {type(method).__name__}")
    except NotImplementedError as error:
        raise NotImplementedError(f"moekit cannot run this MoE layer: {error}") from None


def _create_fp8_runner(
    theirs: Callable[..., None], method: Any, layer: Any, moe_runner_config: Any
) -> None:
    theirs(method, layer, moe_runner_config)
    if not _is_asked():
        return
    blocks = method.weight_block_size, method.w2_weight_block_size or method.weight_block_size
    is_tiled = all(list(block or ()) == [BLOCK, BLOCK] for block in blocks)
    if method.is_fp4_expert or method.use_mxfp8 or not is_tiled:
        raise NotImplementedError("its weights are not FP8 with 128x128 scales")
    if layer.w2_weight.shape[-1] % BLOCK:
        raise NotImplementedError(f"its width on this rank is no multiple of {BLOCK}")
    check_settings(moe_runner_config)
    probe = fp8_probe(layer.w2_weight.device, moe_runner_config.hidden_size)
    if reason := why_not(probe, moe_runner_config.params_dtype or torch.get_default_dtype()):
        raise NotImplementedError(reason)
    method.runner = MoeRunner(get_moe_runner_backend(), moe_runner_config)


def _apply_fp8(theirs: Callable[..., Any], method: Any, layer: Any, dispatch_output: Any) -> Any:
    if not _is_ours(method):
        return theirs(method, layer, dispatch_output)
    held = method.get_triton_quant_info(layer)
    experts = fp8_experts((held.w13_weight, held.w13_scale), (held.w2_weight, held.w2_scale))
    return method.runner.run(dispatch_output, Weights(experts, held.b13, held.b2))
