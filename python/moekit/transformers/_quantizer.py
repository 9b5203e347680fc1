"""The quantizer that gives a model FP8 experts while `from_pretrained` reads its checkpoint."""

from __future__ import annotations

import copy
import functools
import re
from typing import Any

import torch
from torch import Tensor
from transformers import FineGrainedFP8Config, modeling_utils
from transformers.core_model_loading import ConversionOps
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.quantizers import auto
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from .._state import check_finite
from .._types import BLOCK
from . import _names
from ._experts import check_computation, check_tensors, has_experts_interface
from ._hooks import has_patched_class, is_customized
from ._implementation import check_scheme, check_stored_width
from ._modules import (
    ALIGNMENT,
    NAME,
    PROJECTIONS,
    SCALES,
    Fp8Experts,
    Fp8Linear,
    aligned,
    float_scales,
)

# Without a GPU, transformers' own quantizer drops the scales of experts that are stored stacked. So
# such a checkpoint names moekit under this key of its `quantization_config`, which others ignore.
_READER = "experts_implementation"


class MoekitConfig(FineGrainedFP8Config):  # type: ignore[misc]
    """A `quantization_config` that converts the routed experts to block FP8 while they load.

    `experts_implementation="moekit"` implies it, so it is needed only to give a setting.

    Args:
        modules_to_not_convert: Patterns of the names of experts that stay in floats, on
            transformers' own implementation. An FP8 checkpoint's own list takes their place.
    """

    def __init__(self, modules_to_not_convert: list[str] | None = None, **stored: Any) -> None:
        if isinstance(modules_to_not_convert, str):
            raise TypeError("MoekitConfig: `modules_to_not_convert` must be a list, but got str")
        super().__init__(modules_to_not_convert=modules_to_not_convert, **stored)
        self.quant_method = NAME


def register() -> None:
    if NAME in auto.AUTO_QUANTIZER_MAPPING:
        return
    auto.register_quantization_config(NAME)(MoekitConfig)
    auto.register_quantizer(NAME)(MoekitQuantizer)
    theirs = modeling_utils.get_hf_quantizer

    # transformers picks a quantizer from the checkpoint alone, and has no hook for doing otherwise.
    @functools.wraps(theirs)
    def get_hf_quantizer(config: Any, given: Any, *rest: Any, **options: Any) -> Any:
        text = config.get_text_config(decoder=True)
        chosen = {config._experts_implementation, text._experts_implementation} - {None}
        if isinstance(given, dict) and given.get("quant_method") == NAME:
            given = MoekitConfig.from_dict(given)
        if isinstance(given, MoekitConfig) and chosen - {NAME}:
            rule = f"be {NAME!r} with a MoekitConfig, but got {sorted(chosen)}"
            raise ValueError(f"from_pretrained: `experts_implementation` must {rule}")
        is_ours = not chosen and given is None and _stored_scheme(config).get(_READER) == NAME
        if isinstance(given, MoekitConfig) or NAME in chosen or is_ours:
            config, given = _ask_for_moekit(config, given)
        return theirs(config, given, *rest, **options)

    modeling_utils.get_hf_quantizer = get_hf_quantizer


def _stored_scheme(config: Any) -> dict[str, Any]:
    holders = config, config.get_text_config(decoder=True)
    schemes = (getattr(holder, "quantization_config", None) for holder in holders)
    return dict(next(filter(None, schemes), {}))


def _ask_for_moekit(config: Any, given: Any) -> tuple[Any, Any]:
    """The model's config and the `quantization_config` with which transformers picks ours."""
    if getattr(given, "dequantize", False) and not isinstance(given, MoekitConfig):
        return config, given
    if given is not None and not isinstance(given, MoekitConfig):
        rule = f"be a MoekitConfig or None for moekit's experts, but got {type(given).__name__}"
        raise ValueError(f"from_pretrained: `quantization_config` must {rule}")
    config = copy.deepcopy(config)
    config._experts_implementation = NAME
    if not (stored := _stored_scheme(config)):
        return config, copy.deepcopy(given) or MoekitConfig()
    if (method := stored.get("quant_method")) not in ("fp8", NAME):
        raise NotImplementedError(
            f"moekit cannot load a checkpoint that is quantized by {method!r}: only floats or 'fp8'"
        )
    config.quantization_config = stored | {"quant_method": NAME}
    return config, None


class MoekitQuantizer(FineGrainedFP8HfQuantizer):  # type: ignore[misc]
    """Leaves the names and the dense layers of an FP8 checkpoint to transformers' own quantizer."""

    def __init__(self, quantization_config: MoekitConfig, **options: Any) -> None:
        # The loaded model describes itself as standard FP8, and so is saved as that.
        standard = FineGrainedFP8Config(**quantization_config.to_dict() | {"quant_method": "fp8"})
        super().__init__(standard, **options)

    @property
    def is_trainable(self) -> bool:
        """Adapters are, since gradients pass through the frozen FP8 weights."""
        return True

    def validate_environment(self, *arguments: Any, **options: Any) -> None:
        config = self.quantization_config
        try:
            is_fp4 = getattr(config, "expert_dtype", None) == "fp4"
            check_scheme(config.weight_block_size, config.activation_scheme, is_fp4)
            if config.dequantize or not (self.pre_quantized or config.scale_fmt == "float"):
                raise NotImplementedError("it has no `dequantize`, and writes only float scales")
        except NotImplementedError as error:
            raise NotImplementedError(f"moekit cannot load this model: {error}") from None

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        parent, _, name = param_name.rpartition(".")
        return (
            not self.pre_quantized
            and name in PROJECTIONS
            and isinstance(model.get_submodule(parent), Fp8Experts)
        )

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize()

    def update_weight_conversions(self, conversions: list[Any], *model: Any) -> list[Any]:
        if self.pre_quantized:
            conversions = super().update_weight_conversions(conversions, *model)
        return _names.for_loading(conversions, self.pre_quantized)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        """`save_pretrained` calls it before it writes anything."""
        for name, module in model.named_modules():
            if isinstance(module, Fp8Experts) and (fault := self._why_not_saved(module)):
                raise NotImplementedError(f"no standard FP8 checkpoint can hold `{name}`: {fault}")
        return None, {}

    def _why_not_saved(self, experts: Fp8Experts) -> str | None:
        if self.pre_quantized:
            return None
        if experts.has_bias or experts.is_transposed or not experts.is_concatenated:
            return "it has biases, or a layout of its own"
        if experts.hidden % BLOCK or experts.intermediate % BLOCK:
            # Without a GPU, transformers would take such blocks to be of equal sizes.
            return f"its widths, {experts.hidden} and {experts.intermediate}, end inside a block"
        return None

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        config = self.quantization_config
        if getattr(model.config, "distributed_config", None) is not None:
            raise NotImplementedError("moekit cannot load a model that transformers shards")
        if getattr(model.config, "expert_dtype", None) == "fp4" and self.pre_quantized:
            self.quantization_config.expert_dtype = "fp4"
            self.validate_environment()
        self._normalize_modules_to_not_convert(model)
        kept = list(config.modules_to_not_convert or [])
        # The list may have been written for the model with a head, and be read for one without.
        if model.base_model is model:
            kept += [name.removeprefix(f"{model.base_model_prefix}.") for name in kept]
        names = self._replace_experts(model, kept)
        if self.pre_quantized:
            self._replace_linears(model, kept, names, options)

        # transformers only warns of what a checkpoint lacks, and codes have no initial values.
        def check_loaded(report: Any) -> None:
            del model._adjust_missing_and_unexpected_keys
            model._adjust_missing_and_unexpected_keys(report)
            if not report.conversion_errors:
                _check_loaded(model, report.missing_keys | {k for k, *_ in report.mismatched_keys})

        model._adjust_missing_and_unexpected_keys = check_loaded

    def _replace_experts(self, model: Any, kept: list[str]) -> list[str]:
        found = {
            name: module
            for name, module in model.named_modules()
            if name.rpartition(".")[2] == "experts" or has_experts_interface(module)
        }
        converted = [name for name in found if should_convert_module(name, kept)]
        if not converted:
            kind = type(model).__name__
            raise ValueError(f"moekit found no experts to run in this {kind}")
        for name, module in found.items():
            if name in converted:
                model.set_submodule(name, self._stand_in(name, module))
            elif has_experts_interface(module):
                module.config = copy.copy(module.config)
                default = model.get_correct_experts_implementation(None)
                module.config._experts_implementation_internal = default
        return list(found)

    def _stand_in(self, name: str, module: Any) -> Fp8Experts:
        try:
            check_computation(module)
            if is_customized(module) or has_patched_class(module):
                raise NotImplementedError("it has hooks or a patched `forward`")
            check_tensors(module, loaded=False)
            experts = Fp8Experts(module, self.quantization_config.scale_fmt == "ue8m0")
            if experts.hidden % ALIGNMENT or experts.intermediate % ALIGNMENT:
                widths = f"{experts.hidden} and {experts.intermediate}"
                raise NotImplementedError(f"its widths, {widths}, must be multiples of {ALIGNMENT}")
            if self.pre_quantized:
                check_stored_width(experts.intermediate)
                if experts.is_transposed or not experts.is_concatenated:
                    raise NotImplementedError("its layout has no standard form in FP8")
                for projection in PROJECTIONS:
                    experts.expect_codes(projection)
        except NotImplementedError as error:
            kind = type(module).__name__
            raise NotImplementedError(f"moekit cannot run `{name}` ({kind}): {error}") from None
        return experts

    def _replace_linears(
        self, model: Any, kept: list[str], experts: list[str], options: dict[str, Any]
    ) -> None:
        config = self.quantization_config
        own_list = config.modules_to_not_convert
        heads = self.get_modules_to_not_convert(model) if own_list is None else []
        any_experts = "(?:{})$".format("|".join(map(re.escape, experts)))
        config.modules_to_not_convert = [*kept, *heads, any_experts]
        super()._process_model_before_weight_loading(model, **options)
        config.modules_to_not_convert = own_list
        for module in model.modules():
            if type(module) is FP8Linear:
                module.__class__ = Fp8Linear
                module.power_of_two = config.scale_fmt == "ue8m0"

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for module in model.modules():
            if isinstance(module, (Fp8Experts, Fp8Linear)):
                for weight in module.parameters():
                    weight.requires_grad_(False)
                    if weight.dtype == torch.float8_e4m3fn:
                        weight.data = aligned(weight.data)
        model._weight_conversions = _names.for_saving(model, self.pre_quantized)
        if _names.saves_stacked(model):
            setattr(self.quantization_config, _READER, NAME)
        if not self.pre_quantized:
            self.quantization_config.modules_to_not_convert = _names.float_modules(model)
        return model


def _check_loaded(model: Any, absent: set[str]) -> None:
    for prefix, module in model.named_modules():
        if not isinstance(module, (Fp8Experts, Fp8Linear)):
            continue
        for name, weight in module.named_parameters():
            key = f"{prefix}.{name}"
            is_misshapen = (
                isinstance(module, Fp8Experts)
                and not name.endswith("_bias")
                and weight.shape != module.shape_of(name)
            )
            if key in absent or is_misshapen:
                raise ValueError(f"moekit: the checkpoint has no `{key}` of the model's shape")
            check_finite(NAME, key, float_scales(weight) if name.endswith(SCALES) else weight)


class _Quantize(ConversionOps):  # type: ignore[misc]
    """Turns one float projection of a layer's experts into its codes and its scales."""

    def convert(self, tensors: dict[str, Any], model: Any, **options: Any) -> dict[str, Tensor]:
        ((key, value),) = tensors.items()
        floats = value[0] if isinstance(value, list) else value
        parent, _, name = key.rpartition(".")
        experts = model.get_submodule(parent)
        if floats.shape != (shape := getattr(experts, name).shape):
            rule = f"have shape {list(shape)}, but got {list(floats.shape)}"
            raise ValueError(f"{NAME}: `{key}` must {rule}")
        check_finite(NAME, key, floats)
        # Not sooner: transformers 5.17 rounds what it reads to the type of the empty parameter.
        experts.expect_codes(name)
        with torch.no_grad():
            codes, scales = experts.quantize(name, floats)
        return {key: codes, key + SCALES: scales}
