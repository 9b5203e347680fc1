"""Finds a model's blocks, checks all of them, and then replaces one after another."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

from torch.nn import Module

from .._moe import quantize_experts
from .._state import check_finite
from .._types import WeightFormat, check_format
from ..nn import MoeLayer
from . import _blocks
from ._experts import FloatExperts, Projections, has_experts_interface, read_routed, read_shared
from ._modules import Fp8Experts

_OP = "replace_moe_blocks"


class _Source(NamedTuple):
    """What one replacement is made from."""

    routed: FloatExperts
    shared: Projections | None
    is_whole_block: bool


def replace_moe_blocks(model: Module, format: WeightFormat = "fp8") -> list[str]:
    """Quantizes every MoE block of a model in place, on its device, to run on moekit's layer.

    Where moekit has the block's router too, the whole block is replaced. Elsewhere only its routed
    experts are. Their float weights are freed block by block. The experts are then frozen,
    though gradients pass through them, and `save_pretrained` refuses the model.

    Args:
        model: A transformers model, loaded in `bfloat16`, `float16` or `float32`.
        format: gfx1250 runs only FP8 and the MX formats.

    Returns:
        The names of the modules that were replaced.

    Raises:
        NotImplementedError: moekit cannot run some block. The model is unchanged.
        ValueError: There is no block left to replace, some have another format, or a weight is
            NaN or infinite. Likewise.
    """
    check_format(_OP, "format", format)
    if not isinstance(model, Module):
        raise TypeError(f"{_OP}: `model` must be a torch.nn.Module, but got {type(model).__name__}")
    places = _find_experts(model, format)
    for name, *_ in places:
        _check(model, name, format)

    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            module.save_pretrained = _refuse_to_save  # type: ignore[assignment]
    return [name for names in places for name in _replace(model, names, format)]


def _find_experts(model: Module, format: WeightFormat) -> list[list[str]]:
    """The names of each module of experts. One that several layers use has several."""
    places: dict[int, list[str]] = {}
    done = set()
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Fp8Experts):
            raise NotImplementedError(f"{_OP}: `{name}` was loaded as FP8, and runs on moekit")
        if isinstance(module, MoeLayer):
            done.add(module.format)
        elif name and (name.rpartition(".")[2] == "experts" or has_experts_interface(module)):
            places.setdefault(id(module), []).append(name)
    if done - {format} or (done and not places):
        raise ValueError(f"{_OP}: `model` must have float experts, but got {sorted(done)} ones")
    if not places:
        kind = type(model).__name__
        raise ValueError(f"{_OP}: `model` must have a module named `experts`, but {kind} has none")
    return list(places.values())


def _check(model: Module, name: str, format: WeightFormat) -> None:
    """Builds the layer from one expert, so that the op itself judges the widths and the device."""
    try:
        source = _read(model, name)
        gate, up, down = (projection[:1] for projection in source.routed.projections)
        # A width that `quantize_experts` fills out no longer fits the biases.
        biases = source.routed.biases
        biases = biases and (biases[0][:1], biases[1][:1], biases[2][:1])
        routed = source.routed._replace(projections=(gate, up, down), biases=biases)
        _build(source._replace(routed=routed), format)
    except (NotImplementedError, ValueError) as error:
        kind = type(model.get_submodule(name)).__name__
        raise NotImplementedError(f"{_OP}: cannot run `{name}` ({kind}): {error}") from None
    replaced = name.rpartition(".")[0] if source.is_whole_block else name
    for key, weight in model.get_submodule(replaced).state_dict(prefix=f"{replaced}.").items():
        check_finite(_OP, key, weight)


def _read(model: Module, name: str) -> _Source:
    routed, block_name = read_routed(model.get_submodule(name)), name.rpartition(".")[0]
    block = model.get_submodule(block_name)
    # The model itself cannot be replaced in place.
    if not (block_name and _blocks.is_known(block) and _blocks.can_route(block)):
        return _Source(routed, None, is_whole_block=False)
    if not hasattr(block, _blocks.SHARED):
        return _Source(routed, None, is_whole_block=True)
    shared = read_shared(block.get_submodule(_blocks.SHARED), routed.activation)
    return _Source(routed, shared, is_whole_block=shared is not None)


def _build(source: _Source, format: WeightFormat) -> MoeLayer:
    projections, biases, activation = source.routed
    return MoeLayer(
        quantize_experts(*projections, format),
        activation=activation,
        biases=biases,
        shared=source.shared and quantize_experts(*source.shared, format),
    )


def _replace(model: Module, names: list[str], format: WeightFormat) -> list[str]:
    source = _read(model, names[0])
    blocks = [name.rpartition(".")[0] for name in names]
    block = model.get_submodule(blocks[0])
    new: Module
    if source.is_whole_block and all(model.get_submodule(name) is block for name in blocks):
        names, new = blocks, _blocks.MoeBlock(block, _build(source, format))
    else:
        new = _build(source._replace(shared=None), format)
    for name in names:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, new.train(block.training))
    return names


def _refuse_to_save(*arguments: object, **options: object) -> NoReturn:
    raise NotImplementedError(
        "`from_pretrained` cannot read moekit's experts, and would put random ones in their place: "
        "save the model before `replace_moe_blocks`, or save its `state_dict()`. For an FP8 "
        'checkpoint, load the model with `experts_implementation="moekit"` instead'
    )
