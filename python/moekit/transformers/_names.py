"""Extends transformers' conversions between a checkpoint's names and a model's to FP8 experts."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Embedding
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    MergeModulelist,
    SplitModulelist,
    WeightConverter,
    WeightRenaming,
    revert_weight_conversion,
)

from ._experts import has_experts_interface
from ._modules import PROJECTIONS, SCALES, Fp8Experts


class _Unchanged(ConversionOps):  # type: ignore[misc]
    def convert(self, tensors: dict[str, Any], full_layer_name: str, **options: Any) -> Any:
        (value,) = tensors.values()
        return {full_layer_name: value}


class _Stack(MergeModulelist):  # type: ignore[misc]
    @property
    def reverse_op(self) -> _Unstack:
        return _Unstack(self.dim)


class _Unstack(SplitModulelist):  # type: ignore[misc]
    """transformers 5.17 drops every axis of length 1, as the scales of a single block have."""

    def convert(self, tensors: dict[str, Any], **options: Any) -> Any:
        first = next(iter(tensors.values()))
        shape = (first[0] if isinstance(first, list) else first).select(self.dim, 0).shape
        return {
            key: part.reshape(shape) if part.dim() < len(shape) else part
            for key, part in super().convert(tensors, **options).items()
        }


def for_loading(conversions: list[Any], is_fp8: bool) -> list[Any]:
    if is_fp8:
        return [*_of_scales(conversions, WeightRenaming), *conversions]
    # Offloading to disk would point at the float file, for a weight that has no converter.
    return conversions + [
        WeightConverter(rf"\.{name}$", f".{name}", [_Unchanged()]) for name in PROJECTIONS
    ]


def for_saving(model: Any, is_fp8: bool) -> list[Any]:
    """The conversions that `save_pretrained` undoes, so that scales are named after their codes."""
    used = [c for c in model._weight_conversions if not _has(c, _Unchanged)]
    if not is_fp8:
        # Engines read a tensor for each expert, even if the float checkpoint had them stacked.
        merges = [c for c in get_model_conversion_mapping(model) if _has(c, MergeModulelist)]
        known = [(c.source_patterns, c.scope_prefix) for c in used]
        used += [c for c in merges if (c.source_patterns, c.scope_prefix) not in known]
        # They are undone from last to first, and the first whose pattern matches a name takes it.
        used += [*_of_scales(used, WeightRenaming), *_of_scales(used, WeightConverter)]
    for conversion in used:
        if _has(conversion, MergeModulelist):
            conversion.operations = [
                _Stack(step.dim) if type(step) is MergeModulelist else step
                for step in conversion.operations
            ]
    return used


def saves_stacked(model: Any) -> bool:
    return not any(_has(conversion, MergeModulelist) for conversion in model._weight_conversions)


def float_modules(model: Any) -> list[str]:
    """The names of all that a reader might expect in FP8, in the model and in its checkpoint."""
    names = [
        name
        for name, module in model.named_modules()
        if has_experts_interface(module)
        or (
            not isinstance(module, (Embedding, Fp8Experts))
            and getattr(getattr(module, "weight", None), "ndim", 0) == 2
        )
    ]
    weights = {
        f"{name}.{key}": torch.empty_like(weight, device="meta")
        for name in names
        for key, weight in model.get_submodule(name).named_parameters(recurse=False)
    }
    stored = {key.rpartition(".")[0] for key in revert_weight_conversion(model, weights)}
    return sorted({*names, *stored})


def _has(conversion: Any, operation: type) -> bool:
    return any(isinstance(step, operation) for step in getattr(conversion, "operations", ()))


def _of_scales(conversions: list[Any], kind: Any) -> list[Any]:
    """For each conversion of this kind that gives a projection, the same for its scales."""
    copies = []
    for conversion in conversions:
        sources, targets = (
            [pattern.removesuffix("$") for pattern in patterns]
            for patterns in (
                conversion._original_source_patterns,
                conversion._original_target_patterns,
            )
        )
        if type(conversion) is kind and all(name.endswith(PROJECTIONS) for name in targets):
            steps = [conversion.operations] if kind is WeightConverter else []
            twin = kind([s + SCALES for s in sources], [t + SCALES for t in targets], *steps)
            twin.scope_prefix = conversion.scope_prefix
            twin.base_model_prefix = conversion.base_model_prefix
            copies.append(twin)
    return copies
