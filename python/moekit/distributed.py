"""Expert parallelism on `torch.distributed`: each rank holds some experts, and its own tokens."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import _library
from ._autograd import refuse_backward
from ._moe import combine, permute, permute_capacity, route
from ._packets import Packets
from ._state import LoadsWhole
from ._types import Permuted, Routes, WeightFormat, flatten_shared, unflatten_experts
from .nn import _FLOATS, MoeLayer, _rows

__all__ = ["ExpertParallel"]

_T = TypeVar("_T")

_OP = "ExpertParallel"
# In place of a count of rows: the sender's arguments were wrong.
_REFUSED = -1


class _Shard(NamedTuple):
    """What the ranks tell each other of their layers."""

    held: Sequence[int]
    shared: tuple[tuple[torch.Size, torch.dtype], ...]
    """The shape and type of each tensor of the shared expert, if it has one."""
    shared_format: WeightFormat | None
    common: dict[str, object]


class _Outgoing(NamedTuple):
    """A rank's tokens, with a copy for each rank that holds any of their experts."""

    tokens: Tensor
    sorted: Permuted
    routes: Tensor
    """Each sorted row's ids, then the bits of its weights: `int32 [capacity, 2 * top_k]`."""


class ExpertParallel(LoadsWhole):
    """A layer whose experts are spread over the ranks of a process group, for inference.

    Building it and calling it are collective: every rank does so, in the same order. A rank may
    have any number of tokens and of experts, none included. If one rank's arguments are wrong,
    every rank raises, or with a capacity only that one. The layer can still be used.

    Args:
        shard: This rank's experts, with the whole router. The ranks' shards must hold every expert
            once, in any order. If any has the shared expert, those without get a copy of it.
        group: By default all processes. Its backend must serve the shard's device.
        capacity: The most tokens that one rank sends to another in a call. With it the host never
            waits, so a call can be captured in a graph, and the tokens travel as FP8. A token that
            does not fit gets an output of NaN, and `check_capacity` raises. With at most `capacity`
            tokens on each rank, that cannot happen.
        top_k: With `capacity`, the experts of each token. By default the router's.

    Attributes:
        shard: This rank's routed experts and the router, without the shared expert.
    """

    _owners: Tensor
    _most_rows: Tensor
    # Release 0.1.0 pickled none.
    _packets: Packets | None = None

    def __init__(
        self,
        shard: MoeLayer,
        *,
        group: dist.ProcessGroup | None = None,
        capacity: int | None = None,
        top_k: int | None = None,
    ) -> None:
        super().__init__()
        self._group, self._ranks = group, _size_of(group)
        shards = _gather(_describe(shard, capacity, top_k), group)
        _check_shards(shards)
        self.shard = MoeLayer(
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
        self._shared = _shared_layer(shard, shards, group)
        # The entry after the last expert's is for the ids of no expert.
        owners = shard.experts.down[0].new_full((shard.total_experts + 1,), -1, dtype=torch.int32)
        for rank, other in enumerate(shards):
            owners[list(other.held)] = rank
        self.register_buffer("_owners", owners, persistent=False)
        if capacity is not None:
            top_k = _top_k(shard) if top_k is None else top_k
            self._packets = Packets(self._ranks, capacity, shard.hidden, top_k or 0)
            with torch.inference_mode(False):
                self.register_buffer("_most_rows", owners.new_zeros(self._ranks), persistent=False)

    @classmethod
    def from_checkpoint(
        cls,
        folder: str | os.PathLike[str],
        layer: int,
        format: WeightFormat | None = None,
        *,
        device: torch.device | str | None = None,
        experts: Sequence[int] | None = None,
        group: dist.ProcessGroup | None = None,
        capacity: int | None = None,
    ) -> ExpertParallel:
        """Has each rank read only its own experts, as `MoeLayer.from_checkpoint` does.

        Without `experts`, they are divided among the ranks in order, as evenly as possible.
        """
        ranks, rank = _size_of(group), dist.get_rank(group)

        def load(held: Sequence[int]) -> MoeLayer:
            return MoeLayer.from_checkpoint(folder, layer, format, device=device, experts=held)

        failure = None
        try:
            if experts is None:
                total = load(range(0)).total_experts
                experts = range(total * rank // ranks, total * (rank + 1) // ranks)
            shard = load(experts)
        except Exception as error:  # noqa: BLE001  `_gather` raises it.
            failure = error
        _gather(failure, group)
        return cls(shard, group=group, capacity=capacity)

    def forward(
        self,
        hidden_states: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        """The whole layer's output for this rank's tokens. The arguments are `MoeLayer`'s.

        Without a capacity the host waits once, for the numbers of rows.
        """
        with torch.no_grad():
            if self._packets is not None:
                out = self._run_fixed(self._packets, hidden_states, ids, weights, input_ids)
            else:
                try:
                    outgoing = self._sort_by_rank(hidden_states, ids, weights, input_ids)
                except Exception:
                    self._exchange(self._owners.new_full((self._ranks, 3), _REFUSED))
                    raise
                out = self._run(outgoing)
        refuse_backward([out], [hidden_states, weights])
        return out.view(hidden_states.shape)

    def check_capacity(self) -> int:
        """Raises RuntimeError if any of this rank's tokens did not fit since the last check.

        Otherwise it returns the most tokens that a call or a replay sent to one rank. It waits for
        the device, and is not collective.
        """
        if self._packets is None:
            raise ValueError(f"{_OP}: `check_capacity` must have a `capacity`, but got None")
        most, capacity = self._most_rows.tolist(), self._packets.capacity
        self._most_rows.zero_()
        if full := {rank: rows for rank, rows in enumerate(most) if rows > capacity}:
            raise RuntimeError(
                f"{_OP}: `capacity` is {capacity}, but these ranks were due more tokens: {full}. "
                "The outputs of those that did not fit are NaN"
            )
        return int(max(most))

    def _run_fixed(
        self,
        packets: Packets,
        hidden_states: Tensor,
        ids: Tensor | None,
        weights: Tensor | None,
        input_ids: Tensor | None,
    ) -> Tensor:
        sent, shard, owners = packets.new(self._most_rows), self.shard, self._owners
        try:
            tokens = _rows("hidden_states", shard._checked_tokens(hidden_states))
            ids, weights = self._route(tokens, *shard._routes(ids, weights, input_ids))
            if ids.shape[1] != packets.top_k:
                rule = f"have {packets.top_k} experts for each token"
                raise ValueError(f"{_OP}: `ids` must {rule}, but got {ids.shape[1]}")
            slot_rows, ones = owners.new_empty(ids.numel()), torch.empty_like(weights)
            # MXFP8 keeps codes whose scales are powers of two, so they are not rounded twice.
            power_of_two = shard.power_of_two or shard.format in ("mxfp8", "mxfp4")
            _library.dispatch(
                tokens, ids, weights, owners, *packets.fields(sent), slot_rows, ones,
                self._most_rows, packets.capacity, power_of_two,
            )  # fmt: skip
        except Exception:
            # Telling the others would need a wait. So this rank sends nothing, and serves them.
            self._serve(packets, self._exchange(packets.empty(sent)))
            raise
        if self._shared is None:
            returned, shared = self._serve(packets, self._exchange(sent)), None
        else:
            received = torch.empty_like(sent)
            work = dist.all_to_all_single(received, sent, group=self._group, async_op=True)
            shared = self._run_shared(self._shared, tokens).bfloat16()
            work.wait()
            returned = self._serve(packets, received)
        return combine(returned, slot_rows, ones, addend=shared, dtype=tokens.dtype)

    def _serve(self, packets: Packets, received: Tensor) -> Tensor:
        """Runs the other ranks' tokens, and returns the BF16 sums that they made of this one's."""
        codes, scales, ids, weights = packets.fields(received)
        return self._exchange(self.shard._run(codes, ids, weights, scales=scales))

    def _run_shared(self, shared: MoeLayer, tokens: Tensor) -> Tensor:
        ids = self._owners.new_zeros(len(tokens), 1)
        return shared._run(tokens, ids, tokens.new_ones(len(tokens), 1, dtype=torch.float32))

    def _route(self, tokens: Tensor, ids: Tensor | None, weights: Tensor | None) -> Routes:
        """Checks all that the experts' ranks would, while a refusal can still reach every rank."""
        if tokens.dtype not in _FLOATS or tokens.device != self._owners.device:
            rule = f"be one of {_FLOATS} on {self._owners.device}"
            seen = f"{tokens.dtype} on {tokens.device}"
            raise ValueError(f"{_OP}: `hidden_states` must {rule}, but got {seen}")
        if weights is None:
            router = self.shard.router
            if router is None:
                raise ValueError(f"{_OP}: `weights` must be given without a router, but got None")
            return route(tokens, router, ids=ids)
        if ids is None or ids.dtype not in (torch.int32, torch.int64):
            seen = str(None if ids is None else ids.dtype)
            raise ValueError(f"{_OP}: `ids` must be int32 or int64 with `weights`, but got {seen}")
        if ids.shape != weights.shape or len(ids) != len(tokens):
            rule = f"have one shape, with {len(tokens)} tokens"
            seen = f"{list(ids.shape)} and {list(weights.shape)}"
            raise ValueError(f"{_OP}: `ids` and `weights` must {rule}, but got {seen}")
        return Routes(ids, weights)

    def _sort_by_rank(
        self,
        hidden_states: Tensor,
        ids: Tensor | None,
        weights: Tensor | None,
        input_ids: Tensor | None,
    ) -> _Outgoing:
        tokens = _rows("hidden_states", self.shard._checked_tokens(hidden_states))
        ids, weights = self._route(tokens, *self.shard._routes(ids, weights, input_ids))
        ids, top_k = ids.clamp(-1, self.shard.total_experts).int(), ids.shape[1]
        ranks = self._owners[ids].sort(dim=1).values
        ranks[:, 1:].masked_fill_(ranks[:, 1:] == ranks[:, :-1], -1)
        row_slots = ids.new_empty(permute_capacity(len(tokens), top_k, self._ranks, block_m=1))
        rows = permute(tokens, ranks, self._ranks, block_m=1, row_slots=row_slots)
        routes = torch.cat((ids, weights.view(torch.int32)), dim=1)
        # The rows that are not in use have the slot -1, and so the last token's routes.
        return _Outgoing(tokens, rows, routes[row_slots // top_k])

    def _run(self, outgoing: _Outgoing) -> Tensor:
        tokens, top_k = outgoing.tokens, outgoing.routes.shape[1] // 2
        sent, received = self._exchange_counts(outgoing.sorted.padded_sizes, tokens.dtype, top_k)
        rows, rows_work = self._start_exchange(outgoing.sorted.rows, sent, received)
        routes, routes_work = self._start_exchange(outgoing.routes, sent, received)
        # Each token's shared expert runs at home, while its copies travel.
        ones, shared = tokens.new_ones(len(tokens), top_k, dtype=torch.float32), None
        if self._shared is not None:
            shared = self._run_shared(self._shared, tokens)
        rows_work.wait()
        routes_work.wait()

        sums = self.shard(rows, routes[:, :top_k], routes[:, top_k:].view(torch.float32))
        returned, work = self._start_exchange(sums, received, sent)
        work.wait()
        return combine(returned, outgoing.sorted.slot_rows, ones, addend=shared)

    def _exchange_counts(
        self, counts: Tensor, dtype: torch.dtype, top_k: int
    ) -> tuple[list[int], list[int]]:
        """Returns the rows for each rank and those from each, if all ranks can go on."""
        header = counts.new_full((self._ranks, 3), top_k)
        header[:, 0], header[:, 1] = counts, _FLOATS.index(dtype)
        ours, theirs = torch.stack((header, self._exchange(header))).tolist()
        refusing = [rank for rank, (count, *_) in enumerate(theirs) if count == _REFUSED]
        if refusing:
            raise RuntimeError(f"{_OP}: the call failed on ranks {refusing}")
        kinds = [(_FLOATS[code], width) for _, code, width in theirs]
        if len(set(kinds)) > 1:
            raise ValueError(f"{_OP}: all ranks must have one type and top-k, but got {kinds}")
        return [row[0] for row in ours], [row[0] for row in theirs]

    def _exchange(self, ours: Tensor) -> Tensor:
        """Sends each rank an equal share of the rows."""
        theirs = torch.empty_like(ours)
        dist.all_to_all_single(theirs, ours, group=self._group)
        return theirs

    def _start_exchange(
        self, rows: Tensor, sent: list[int], received: list[int]
    ) -> tuple[Tensor, dist.Work]:
        out = rows.new_empty(sum(received), rows.shape[1])
        work = dist.all_to_all_single(
            out, rows[: sum(sent)], received, sent, group=self._group, async_op=True
        )
        return out, work


def _size_of(group: dist.ProcessGroup | None) -> int:
    size = dist.get_world_size(group)
    if size < 1:
        raise ValueError(f"{_OP}: `group` must have this process in it")
    return size


def _gather(value: _T | Exception, group: dist.ProcessGroup | None) -> list[_T]:
    """Every rank's value. If any has an exception instead, all raise, and none is left waiting."""
    values: list[Any] = [None] * _size_of(group)
    failed = isinstance(value, Exception)
    dist.all_gather_object(values, (failed, str(value) if failed else value), group)
    if isinstance(value, Exception):
        raise value
    for rank, (failed, message) in enumerate(values):
        if failed:
            raise RuntimeError(f"{_OP}: rank {rank} failed: {message}")
    return [value for _, value in values]


def _top_k(shard: MoeLayer) -> int | None:
    router = shard.router
    return None if router is None else router.top_k


def _describe(shard: MoeLayer, capacity: int | None, top_k: int | None) -> _Shard | Exception:
    if not isinstance(shard, MoeLayer):
        return TypeError(f"{_OP}: `shard` must be a MoeLayer, but got {type(shard).__name__}")
    if capacity is not None:
        top_k = _top_k(shard) if top_k is None else top_k
        for name, value in ("capacity", capacity), ("top_k", top_k):
            if not isinstance(value, int) or value < 1:
                return ValueError(f"{_OP}: `{name}` must be a positive integer, but got {value}")
    elif top_k is not None:
        return ValueError(f"{_OP}: `top_k` must come with `capacity`, but got only {top_k}")
    names = "total_experts", "hidden", "activation", "power_of_two", "weight_on_input"
    common = {name: getattr(shard, name) for name in names} | {"capacity": capacity, "top_k": top_k}
    kinds = tuple((part.shape, part.dtype) for part in _shared_parts(shard))
    return _Shard(shard.held_experts, kinds, shard._shared_format, common)


def _shared_parts(shard: MoeLayer) -> list[Tensor]:
    return flatten_shared(_OP, shard.shared, shard.shared_gate)[0]


def _check_shards(shards: Sequence[_Shard]) -> None:
    for name in shards[0].common:
        values = [shard.common[name] for shard in shards]
        if len(set(values)) > 1:
            raise ValueError(f"{_OP}: all ranks must have the same `{name}`, but got {values}")
    if len({(shard.shared, shard.shared_format) for shard in shards if shard.shared}) > 1:
        raise ValueError(f"{_OP}: the ranks' shared experts must have one size and format")
    ranges, total = [shard.held for shard in shards], shards[0].common["total_experts"]
    held = sorted(expert for experts in ranges for expert in experts)
    if len(held) != total or held != list(range(len(held))):
        rule = f"hold each of the {total} experts once"
        raise ValueError(f"{_OP}: the ranks must {rule}, but got {ranges}")


def _shared_layer(
    shard: MoeLayer, shards: Sequence[_Shard], group: dist.ProcessGroup | None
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
    return MoeLayer(
        experts,
        activation=shard.activation,
        shared=None if gate is None else unflatten_experts(parts, format),
        shared_gate=gate,
        power_of_two=shard.power_of_two,
        total_experts=1,
    )
