"""Expert parallelism on `torch.distributed`: each rank holds some experts, and its own tokens."""

from __future__ import annotations

import os
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from . import _library
from ._autograd import linked, refuse_backward
from ._moe import combine, permute, permute_capacity, route
from ._packets import Packets
from ._shards import (
    OP,
    Shard,
    check_shards,
    describe,
    gather,
    routed_layer,
    router_of,
    shared_layer,
    size_of,
    top_k_of,
)
from ._state import LoadsWhole
from ._types import Permuted, Routes, WeightFormat
from .nn import _FLOATS, MoeLayer, _checked_tokens, _route_rows, _rows

__all__ = ["ExpertParallel"]

# In place of a count of rows: the sender's arguments were wrong.
_REFUSED = -1
# A count of rows, the type, the top-k, and what requires gradients.
_HEADER = 4


class _Tracked(IntEnum):
    """How far back a call's backward pass goes, and so which exchanges it makes."""

    NOTHING = 0
    PARAMETERS = 1
    INPUTS = 2


class _Outgoing(NamedTuple):
    """A rank's tokens, with a copy for each rank that holds any of their experts."""

    tokens: Tensor
    weights: Tensor
    sorted: Permuted
    row_tokens: Tensor
    routes: Tensor
    """Each sorted row's ids, then the bits of its weights: `int32 [capacity, 2 * top_k]`."""


class ExpertParallel(LoadsWhole):
    """A layer whose experts are spread over the ranks of a process group.

    Building it and calling it are collective: every rank does so, in the same order. A rank may
    have any number of tokens and of experts, none included. If one rank's arguments are wrong,
    every rank raises, or with a capacity only that one. The layer can still be used. A backward
    pass is collective too, and a layer with a capacity has none.

    Args:
        shard: This rank's experts: a `MoeLayer` with the whole router, or `TrainableExperts`. The
            ranks' shards must hold every expert once, in any order. If any has the shared expert,
            those without get a copy of it.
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
        shard: Shard,
        *,
        group: dist.ProcessGroup | None = None,
        capacity: int | None = None,
        top_k: int | None = None,
    ) -> None:
        super().__init__()
        self._group, self._ranks = group, size_of(group)
        shards = gather(describe(shard, capacity, top_k), group)
        check_shards(shards)
        self.shard: Shard
        if isinstance(shard, MoeLayer):
            self.shard, self._shared = routed_layer(shard), shared_layer(shard, shards, group)
            like = shard.experts.down[0]
        else:
            self.shard, self._shared, like = shard, None, shard.down_proj
        # The entry after the last expert's is for the ids of no expert.
        owners = like.new_full((shard.total_experts + 1,), -1, dtype=torch.int32)
        for rank, other in enumerate(shards):
            owners[list(other.held)] = rank
        self.register_buffer("_owners", owners, persistent=False)
        if capacity is not None:
            top_k = top_k_of(shard) if top_k is None else top_k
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
        ranks, rank = size_of(group), dist.get_rank(group)

        def load(held: Sequence[int]) -> MoeLayer:
            return MoeLayer.from_checkpoint(folder, layer, format, device=device, experts=held)

        failure = None
        try:
            if experts is None:
                total = load(range(0)).total_experts
                experts = range(total * rank // ranks, total * (rank + 1) // ranks)
            shard = load(experts)
        except Exception as error:  # noqa: BLE001  `gather` raises it.
            failure = error
        gather(failure, group)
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
        if self._packets is not None:
            with torch.no_grad():
                out = self._run_fixed(self._packets, hidden_states, ids, weights, input_ids)
            refuse_backward([out], [hidden_states, weights, *self.parameters()])
        else:
            try:
                outgoing = self._sort_by_rank(*self._route(hidden_states, ids, weights, input_ids))
            except Exception:
                self._exchange(self._owners.new_full((self._ranks, _HEADER), _REFUSED))
                raise
            out = self._run(outgoing)
        return out.view(hidden_states.shape)

    def check_capacity(self) -> int:
        """Raises RuntimeError if any of this rank's tokens did not fit since the last check.

        Otherwise it returns the most tokens that a call or a replay sent to one rank. It waits for
        the device, and is not collective.
        """
        if self._packets is None:
            raise ValueError(f"{OP}: `check_capacity` must have a `capacity`, but got None")
        most, capacity = self._most_rows.tolist(), self._packets.capacity
        self._most_rows.zero_()
        if full := {rank: rows for rank, rows in enumerate(most) if rows > capacity}:
            raise RuntimeError(
                f"{OP}: `capacity` is {capacity}, but these ranks were due more tokens: {full}. "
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
        sent, shard, owners = packets.new(self._most_rows), cast(MoeLayer, self.shard), self._owners
        try:
            tokens, (ids, weights) = self._route(hidden_states, ids, weights, input_ids)
            if ids.shape[1] != packets.top_k:
                rule = f"have {packets.top_k} experts for each token"
                raise ValueError(f"{OP}: `ids` must {rule}, but got {ids.shape[1]}")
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
        return self._exchange(cast(MoeLayer, self.shard)._run(codes, ids, weights, scales=scales))

    def _run_shared(self, shared: MoeLayer, tokens: Tensor) -> Tensor:
        ids = self._owners.new_zeros(len(tokens), 1)
        return shared._run(tokens, ids, tokens.new_ones(len(tokens), 1, dtype=torch.float32))

    def _route(
        self,
        hidden_states: Tensor,
        ids: Tensor | None,
        weights: Tensor | None,
        input_ids: Tensor | None,
    ) -> tuple[Tensor, Routes]:
        """Checks all that the experts' ranks would, while a refusal can still reach every rank."""
        tokens = _rows("hidden_states", _checked_tokens(OP, hidden_states, self.shard.hidden))
        if isinstance(self.shard, MoeLayer):
            ids, weights = self.shard._routes(ids, weights, input_ids)
        else:
            ids, weights = _route_rows(ids, weights)
        if tokens.dtype not in _FLOATS or tokens.device != self._owners.device:
            rule = f"be one of {_FLOATS} on {self._owners.device}"
            seen = f"{tokens.dtype} on {tokens.device}"
            raise ValueError(f"{OP}: `hidden_states` must {rule}, but got {seen}")
        if weights is None:
            router = router_of(self.shard)
            if router is None:
                raise ValueError(f"{OP}: `weights` must be given without a router, but got None")
            return tokens, route(tokens, router, ids=ids)
        if ids is None or ids.dtype not in (torch.int32, torch.int64):
            seen = str(None if ids is None else ids.dtype)
            raise ValueError(f"{OP}: `ids` must be int32 or int64 with `weights`, but got {seen}")
        if ids.shape != weights.shape or len(ids) != len(tokens):
            rule = f"have one shape, with {len(tokens)} tokens"
            seen = f"{list(ids.shape)} and {list(weights.shape)}"
            raise ValueError(f"{OP}: `ids` and `weights` must {rule}, but got {seen}")
        return tokens, Routes(ids, weights)

    @torch.no_grad()
    def _sort_by_rank(self, tokens: Tensor, routes: Routes) -> _Outgoing:
        ids, top_k = routes.ids.clamp(-1, self.shard.total_experts).int(), routes.ids.shape[1]
        ranks = self._owners[ids].sort(dim=1).values
        ranks[:, 1:].masked_fill_(ranks[:, 1:] == ranks[:, :-1], -1)
        row_slots = ids.new_empty(permute_capacity(len(tokens), top_k, self._ranks, block_m=1))
        rows = permute(tokens, ranks, self._ranks, block_m=1, row_slots=row_slots)
        packed = torch.cat((ids, routes.weights.view(torch.int32)), dim=1)
        # The rows that are not in use have the slot -1, and so the last token's routes.
        row_tokens = row_slots // top_k
        return _Outgoing(tokens, routes.weights, rows, row_tokens, packed[row_tokens])

    def _run(self, outgoing: _Outgoing) -> Tensor:
        tokens, weights, row_tokens = outgoing.tokens, outgoing.weights, outgoing.row_tokens
        slot_rows, top_k = outgoing.sorted.slot_rows, weights.shape[1]
        tracked = self._tracked(tokens, weights)
        sent, received, agree = self._exchange_counts(outgoing, tracked)
        rows, rows_work = self._start_exchange(outgoing.sorted.rows, sent, received)
        routes, routes_work = self._start_exchange(outgoing.routes, sent, received)
        # Each token's shared expert runs at home, while its copies travel.
        ones, shared, has_shared = torch.ones_like(weights), None, self._shared is not None
        if self._shared is not None:
            shared = self._run_shared(self._shared, tokens)
        rows_work.wait()
        routes_work.wait()

        def sum_at_home(parts: Tensor, addend: Tensor | None = None) -> Tensor:
            with torch.no_grad():
                returned, work = self._start_exchange(parts.contiguous(), received, sent)
                work.wait()
                return combine(returned, slot_rows, ones, addend=addend)

        def send_gradient(gradient: Tensor) -> tuple[Tensor, Tensor | None]:
            # Some rank would leave out an exchange that the others wait for.
            if not agree:
                raise RuntimeError(f"{OP}: the same tensors must require gradients on all ranks")
            copies, work = self._start_exchange(gradient[row_tokens[: sum(sent)]], sent, received)
            work.wait()
            return copies, gradient if has_shared else None

        # The gradient of sending copies is a sum at home, and the other way round.
        row_weights = routes[:, top_k:].view(torch.float32)
        if tracked == _Tracked.INPUTS:
            rows, row_weights = linked(
                [rows, row_weights], [tokens, weights], lambda *each: [*map(sum_at_home, each)]
            )
        sums = self.shard(rows, routes[:, :top_k], row_weights)
        out = sum_at_home(sums, shared)
        return linked([out], [sums, shared], send_gradient)[0] if tracked else out

    def _tracked(self, tokens: Tensor, weights: Tensor) -> _Tracked:
        if not torch.is_grad_enabled():
            return _Tracked.NOTHING
        if tokens.requires_grad or weights.requires_grad:
            return _Tracked.INPUTS
        trains = any(parameter.requires_grad for parameter in self.parameters())
        return _Tracked.PARAMETERS if trains else _Tracked.NOTHING

    def _exchange_counts(
        self, outgoing: _Outgoing, tracked: _Tracked
    ) -> tuple[list[int], list[int], bool]:
        """Returns the rows for each rank, those from each, and whether all track the same."""
        counts = outgoing.sorted.padded_sizes
        header = counts.new_full((self._ranks, _HEADER), outgoing.weights.shape[1])
        header[:, 0], header[:, 1] = counts, _FLOATS.index(outgoing.tokens.dtype)
        header[:, 3] = int(tracked)
        ours, theirs = torch.stack((header, self._exchange(header))).tolist()
        refusing = [rank for rank, (count, *_) in enumerate(theirs) if count == _REFUSED]
        if refusing:
            raise RuntimeError(f"{OP}: the call failed on ranks {refusing}")
        kinds = [(_FLOATS[code], width) for _, code, width, _ in theirs]
        if len(set(kinds)) > 1:
            raise ValueError(f"{OP}: all ranks must have one type and top-k, but got {kinds}")
        agree = all(row[3] == tracked for row in theirs)
        return [row[0] for row in ours], [row[0] for row in theirs], agree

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
