"""How the ranks of an expert-parallel layer agree on their shards while it is built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ._types import ClampedSilu, Router, WeightFormat, flatten_shared, unflatten_experts
from .nn import MoeLayer
from .training import TrainableExperts

_T = TypeVar("_T")

OP = "ExpertParallel"
Shard: TypeAlias = MoeLayer | TrainableExperts


class Description(NamedTuple):
    """What the ranks tell each other of their layers."""

    held: Sequence[int]
    shared: tuple[tuple[torch.Size, torch.dtype], ...]
    """The shape and type of each tensor of the shared expert, if it has one."""
    shared_format: WeightFormat | None
    common: dict[str, object]


def size_of(group: dist.ProcessGroup | None) -> int:
    size = dist.get_world_size(group)
    if size < 1:
        raise ValueError(f"{OP}: `group` must have this process in it")
    return size


def gather(value: _T | Exception, group: dist.ProcessGroup | None) -> list[_T]:
    """Every rank's value. If any has an exception instead, all raise, and none is left waiting."""
    values: list[Any] = [None] * size_of(group)
    failed = isinstance(value, Exception)
    dist.all_gather_object(values, (failed, str(value) if failed else value), group)
    if isinstance(value, Exception):
        raise value
    for rank, (failed, message) in enumerate(values):
        if failed:
            raise RuntimeError(f"{OP}: rank {rank} failed: {message}")
    return [value for _, value in values]


def router_of(shard: Shard) -> Router | None:
    return shard.router if isinstance(shard, MoeLayer) else None


def top_k_of(shard: Shard) -> int | None:
    router = router_of(shard)
    return None if router is None else router.top_k


def describe(shard: Shard, capacity: int | None, top_k: int | None) -> Description | Exception:
    if not isinstance(shard, Shard):
        rule = "be a MoeLayer or TrainableExperts"
        return TypeError(f"{OP}: `shard` must {rule}, but got {type(shard).__name__}")
    if capacity is not None:
        if isinstance(shard, TrainableExperts):
            return ValueError(f"{OP}: `capacity` must be None for training, but got {capacity}")
        top_k = top_k_of(shard) if top_k is None else top_k
        for name, value in ("capacity", capacity), ("top_k", top_k):
            if not isinstance(value, int) or value < 1:
                return ValueError(f"{OP}: `{name}` must be a positive integer, but got {value}")
    elif top_k is not None:
        return ValueError(f"{OP}: `top_k` must come with `capacity`, but got only {top_k}")
    names = "total_experts", "hidden", "activation", "power_of_two", "weight_on_input"
    common = {name: getattr(shard, name) for name in names} | {"capacity": capacity, "top_k": top_k}
    common["kind"] = "MoeLayer" if isinstance(shard, MoeLayer) else "TrainableExperts"
    if not isinstance(shard, MoeLayer):
        return Description(shard.held_experts, (), None, common)
    kinds = tuple((part.shape, part.dtype) for part in _shared_parts(shard))
    return Description(shard.held_experts, kinds, shard._shared_format, common)


def _shared_parts(shard: MoeLayer) -> list[Tensor]:
    return flatten_shared(OP, shard.shared, shard.shared_gate)[0]


def check_shards(shards: Sequence[Description]) -> None:
    for name in shards[0].common:
        values = [shard.common[name] for shard in shards]
        if len(set(values)) > 1:
            raise ValueError(f"{OP}: all ranks must have the same `{name}`, but got {values}")
    if len({(shard.shared, shard.shared_format) for shard in shards if shard.shared}) > 1:
        raise ValueError(f"{OP}: the ranks' shared experts must have one size and format")
    ranges, total = [shard.held for shard in shards], shards[0].common["total_experts"]
    held = sorted(expert for experts in ranges for expert in experts)
    if len(held) != total or held != list(range(len(held))):
        rule = f"hold each of the {total} experts once"
        raise ValueError(f"{OP}: the ranks must {rule}, but got {ranges}")


def routed_layer(shard: MoeLayer) -> MoeLayer:
    """The same tensors, without the shared expert."""
    layer = MoeLayer(
        shard.experts,
        shard.router,
        activation=shard.activation,
        biases=shard.biases,
        weight_on_input=shard.weight_on_input,
        power_of_two=shard.power_of_two,
        held_experts=shard.held_experts,
        total_experts=shard.total_experts,
        token_table=shard.token_table,
    )
    for name, parameter in shard.named_parameters(recurse=False):
        if not name.startswith("shared_"):
            setattr(layer, name, parameter)
    return layer


def shared_layer(
    shard: MoeLayer, shards: Sequence[Description], group: dist.ProcessGroup | None
) -> MoeLayer | None:
    """The shared expert, on every rank, as a layer of one routed expert."""
    holders = [
        (rank, it.shared, it.shared_format) for rank, it in enumerate(shards) if it.shared_format
    ]
    if not holders:
        return None
    holder, kinds, format = holders[0]
    like = shard.experts.down[0]
    parts = _shared_parts(shard) or [like.new_empty(shape, dtype=dtype) for shape, dtype in kinds]
    if len(holders) < len(shards):
        source = dist.get_process_group_ranks(group or dist.group.WORLD)[holder]
        parts = [part.clone(memory_format=torch.contiguous_format) for part in parts]
        for part in parts:
            # Not every backend knows the 8-bit floats.
            dist.broadcast(part.view(torch.uint8), source, group)
    gate = parts.pop() if len(parts) % 3 else None
    # Only a shared expert can have a gate, so with one it stays that, beside no routed expert.
    experts = unflatten_experts([part[None][: int(gate is None)] for part in parts], format)
    activation = shard.activation
    if isinstance(activation, ClampedSilu) and activation.shared_limit is not None:
        activation = ClampedSilu(activation.shared_limit)
    layer = MoeLayer(
        experts,
        activation=activation,
        shared=None if gate is None else unflatten_experts(parts, format),
        shared_gate=gate,
        power_of_two=shard.power_of_two,
        total_experts=1,
    )
    if isinstance(shard.shared_gate, torch.nn.Parameter):
        layer.shared_gate = shard.shared_gate
    return layer
