"""The layer as a `torch.nn.Module`, which can load itself from a Hugging Face folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from . import _library, _native
from ._autograd import is_recording
from ._interop import is_traced, shape_of
from ._router import SeparateRouter
from ._state import LoadsWhole, keeping_type
from ._types import (
    NO_ROUTER,
    Activation,
    Experts,
    ReGlu,
    Router,
    WeightFormat,
    check_router,
    flatten_activation,
    flatten_biases,
    flatten_experts,
    flatten_routing,
    flatten_shared,
    mx_format,
    unflatten_activation,
    unflatten_experts,
)

__all__ = ["MoeLayer"]

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_OP = "MoeLayer"
_EXPERTS = ("gate_codes", "gate_scales", "up_codes", "up_scales", "down_codes", "down_scales")
_SHARED = tuple(f"shared_{name}" for name in _EXPERTS)
_BIASES = ("gate_bias", "up_bias", "down_bias")
_ROUTER = ("router_weight", "router_logit_bias", "router_correction_bias")
_TENSORS = *_EXPERTS, *_SHARED, *_BIASES, *_ROUTER, "token_table", "shared_gate", "expert_map"
_ALL_BUFFERS = itemgetter(*_TENSORS)
# It starts an extra state that lists the experts, which is otherwise the two ends of their range.
_LISTED = -1
# No model comes near, and a map has an entry for each expert.
_MAX_MAPPED = 1 << 24


class MoeLayer(LoadsWhole):
    """`moekit.moe_layer` with its weights, or a shard of them.

    The weights are buffers, and are not copied. `to` moves them and never changes their types.
    Gradients pass through the frozen experts, and reach a router or a bias that is a parameter.

    Args:
        experts: The routed experts that are held here, as `moekit.quantize_experts` makes them.
        router: Without it, every call has to give `ids` and `weights`.
        activation: As in `moe_layer`, and so are the others but the last two.
        held_experts: The ids of `experts`, in place of `first_expert`. They may be any set.
        token_table: Each token id's experts, in a hash-routed layer: `[vocabulary, top_k]`.
    """

    token_table: Tensor | None
    shared_gate: Tensor | None
    expert_map: Tensor | None
    held_experts: Sequence[int]
    separate_router: SeparateRouter | None
    """In a loaded block whose router takes another input than its experts, such as Gemma 4's."""
    _format: WeightFormat
    _shared_format: WeightFormat | None
    # The buffers of tensor scales or zero points, which most formats lack.
    _extras: tuple[str, ...] = ()
    _shared_extras: tuple[str, ...] = ()

    def __init__(
        self,
        experts: Experts,
        router: Router | None = None,
        *,
        activation: Activation = None,
        biases: tuple[Tensor, Tensor, Tensor] | None = None,
        shared: Experts | None = None,
        shared_gate: Tensor | None = None,
        weight_on_input: bool = False,
        power_of_two: bool = False,
        first_expert: int = 0,
        total_experts: int | None = None,
        held_experts: Sequence[int] | None = None,
        token_table: Tensor | None = None,
    ) -> None:
        super().__init__()
        routed, self._format = flatten_experts(_OP, "experts", experts)
        shared_parts, self._shared_format = flatten_shared(_OP, shared, shared_gate)
        shared_parts = shared_parts[: len(shared_parts) // 3 * 3]
        if router is not None:
            check_router(_OP, router)
        held, self.hidden, _ = shape_of(_OP, "experts.down", routed[4], 3)
        self.held_experts = range(first_expert, first_expert + held)
        if held_experts is not None:
            self.held_experts = _held_ids(_OP, "held_experts", held_experts)
            if first_expert or len(held_experts) != held:
                rule = f"name {held} experts, and come without `first_expert`"
                raise ValueError(f"{_OP}: `held_experts` must {rule}, but got {held_experts}")
        self._knows_total = total_experts is not None or router is not None
        if total_experts is None:
            ids = self.held_experts
            end = ids.stop if isinstance(ids, range) else max(ids) + 1
            total_experts = end if router is None else len(router.weight)
        self.total_experts = total_experts
        self.activation, self.power_of_two = activation, power_of_two
        self.weight_on_input, self.separate_router = weight_on_input, None
        self._rule = None if router is None else (router.top_k, *flatten_routing(router))

        self._extras = _extra_names("", self._format, routed)
        self._shared_extras = _extra_names("shared_", self._shared_format, shared_parts)
        self._hold(_EXPERTS + self._extras, routed)
        self._hold(_SHARED + self._shared_extras, shared_parts)
        self._hold(_BIASES, flatten_biases(_OP, biases, len(_BIASES)))
        self._hold(_ROUTER, router and (router.weight, router.logit_bias, router.correction_bias))
        expert_map = _expert_map(self.held_experts, total_experts, routed[0])
        self._hold(
            ["token_table", "shared_gate", "expert_map"], [token_table, shared_gate, expert_map]
        )
        # torch.export miscounts the buffers if one that is None comes before one that is not.
        self._buffers = dict(sorted(self._buffers.items(), key=lambda item: item[1] is None))
        self._run_without_tokens()

    @classmethod
    def from_checkpoint(
        cls,
        folder: str | os.PathLike[str],
        layer: int,
        format: WeightFormat | None = None,
        *,
        device: torch.device | str | None = None,
        experts: Sequence[int] | None = None,
    ) -> MoeLayer:
        """Loads one MoE layer. Whatever is wrong with the files raises ValueError.

        Args:
            folder: It holds `config.json` and safetensors files.
            layer: The index of the decoder layer.
            format: Converts the experts. By default quantized ones are used as they are stored, and
                others become "fp8", or "mxfp8" on ROCm.
            device: By default PyTorch's.
            experts: Reads and holds only these, which may be any set. The shared expert goes with
                expert 0, so the outputs of such shards add up to the layer's.
        """
        ids = None if experts is None else _held_ids("from_checkpoint", "experts", experts)
        like = torch.empty(1, device=device)
        if like.device.type not in ("cpu", "cuda"):
            rule = "be a CPU or a GPU"
            raise ValueError(f"from_checkpoint: `device` must {rule}, but got {like.device}")
        held, listed = ((ids.start, ids.stop), None) if isinstance(ids, range) else (None, ids)
        parts = _native.load_layer(like, os.fspath(folder), layer, format, held, listed)
        router_biases = parts["logit_bias"], parts["correction_bias"]
        router = Router._make((parts["router_weight"], *parts["rule"], *router_biases))
        table = parts["token_table"]
        separate = parts["separate_router"]
        loaded = cls(
            unflatten_experts(*parts["experts"]),
            None if separate else router,
            total_experts=len(router.weight),
            activation=unflatten_activation(*parts["activation"]),
            biases=parts["biases"],
            shared=parts["shared"] and unflatten_experts(*parts["shared"]),
            shared_gate=parts["shared_gate"],
            weight_on_input=parts["weight_on_input"],
            power_of_two=parts["power_of_two"],
            held_experts=ids,
            token_table=table and like.new_tensor(table, dtype=torch.int32).view(-1, router.top_k),
        )
        if separate:
            loaded.separate_router = SeparateRouter(router, parts["expert_scales"])
        return loaded

    @property
    def experts(self) -> Experts:
        """The routed experts that are held here."""
        return unflatten_experts(self._named(_EXPERTS + self._extras), self._format)

    @property
    def shared(self) -> Experts | None:
        """The expert that every token passes through."""
        parts, format = self._named(_SHARED + self._shared_extras), self._shared_format
        return None if parts[0] is None or format is None else unflatten_experts(parts, format)

    @property
    def biases(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """Of the gate, the up and the down projection."""
        gate, up, down = self._named(_BIASES)
        return None if gate is None else (gate, up, down)

    @property
    def router(self) -> Router | None:
        """The router's parameters and its rule."""
        weight, logit_bias, correction_bias = self._named(_ROUTER)
        if self._rule is None:
            return None
        return Router(weight, *self._rule, logit_bias, correction_bias)

    @property
    def format(self) -> WeightFormat:
        """That of the routed experts."""
        return self._format

    def forward(
        self,
        hidden_states: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        """Returns a new tensor like `hidden_states`.

        Args:
            hidden_states: `[..., hidden]`: `bfloat16`, `float16` or `float32`.
            ids: Each token's experts, in place of the router's choice: `[..., top_k]`.
            weights: Their weights, in place of the router's scores, of any float type.
            input_ids: Each token's id. Only a hash-routed layer reads them, unless it has `ids`.
        """
        return self._run(hidden_states, ids, weights, input_ids)

    def extra_repr(self) -> str:
        ids = self.held_experts
        held = (
            f"experts {ids.start}..{ids.stop}" if isinstance(ids, range) else f"{len(ids)} experts"
        )
        shared = "" if self.shared is None else ", shared"
        return f"{self.format}, {held} of {self.total_experts}{shared}, hidden={self.hidden}"

    def get_extra_state(self) -> Tensor:
        """Shards of one size differ in nothing else that `load_state_dict` would check."""
        ids = self.held_experts
        numbers = [ids.start, ids.stop] if isinstance(ids, range) else [_LISTED, *ids]
        return torch.tensor(numbers, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        first, *rest = state.tolist()
        if (
            theirs := tuple(rest) if first == _LISTED else range(first, *rest)
        ) != self.held_experts:
            rule = f"be of the experts in {self.held_experts}"
            raise ValueError(f"{_OP}: the state must {rule}, but got {theirs}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Release 0.1.0 had none of these.
        self._buffers.setdefault("expert_map", None)
        self._buffers.setdefault("shared_gate", None)
        vars(self).setdefault("weight_on_input", False)
        if "separate_router" not in self._modules:
            self.separate_router = None
        # It pickled only whether the routed and the shared experts are MX.
        for name, codes, mx in zip(
            ("_format", "_shared_format"),
            (self.gate_codes, self.shared_gate_codes),
            vars(self).pop("_mx", ()),
            strict=False,
        ):
            if isinstance(codes, Tensor):
                setattr(self, name, mx_format(_OP, name, codes) if mx else "fp8")
            else:
                setattr(self, name, None)

    def _check_extra_state(self, state: Tensor | None) -> None:
        if state is not None:
            self.set_extra_state(state)

    def _run(
        self,
        hidden_states: Tensor,
        ids: Tensor | None,
        weights: Tensor | None,
        input_ids: Tensor | None = None,
        router: Router | None = None,
        scales: Tensor | None = None,
    ) -> Tensor:
        """`forward`, with `router` in place of the layer's own if it is given. With `scales`, the
        hidden states are FP8, the result is BF16, and all inputs go to the op as they are.

        This runs between a GPU's kernels, so it builds no named tuple and no view. It keeps nothing
        from one call to the next either, so no change to the layer can go unseen.
        """
        tokens = (
            _checked_tokens(_OP, hidden_states, self.hidden) if scales is None else hidden_states
        )
        traced, ids_held = is_traced(), self.held_experts
        # `Module.__getattr__` takes most of a microsecond for each buffer. One that has been made a
        # parameter, or given a parametrization, is no longer among them.
        try:
            held = self._named(_TENSORS) if traced else _ALL_BUFFERS(self._buffers)
        except KeyError:
            held = self._named(_TENSORS)
        weight, logit_bias, correction_bias, token_table, shared_gate, expert_map = held[15:]
        if scales is None and (ids is not None or weights is not None or token_table is not None):
            ids, weights = self._routes(ids, weights, input_ids)
        rule: tuple[int, str, bool, float, int, int] | None = self._rule
        if router is not None:
            weight, rule = router.weight, (router.top_k, *flatten_routing(router))
            logit_bias, correction_bias = router.logit_bias, router.correction_bias
        if rule is None or (ids is not None and weights is not None):
            rule, weight, logit_bias, correction_bias = NO_ROUTER, None, None, None
        top_k, scoring, renormalize, scale, groups, kept_groups = rule
        limit, alpha = flatten_activation(_OP, self.activation)
        shared, shared_format = ([], None) if held[6] is None else (held[6:12], self._shared_format)
        routed = [*held[:6], *self._named(self._extras)] if self._extras else held[:6]
        if self._shared_extras:
            shared = [*shared, *self._named(self._shared_extras)]
        if shared_gate is not None:
            shared = [*shared, shared_gate]
        biases = [] if held[12] is None else held[12:15]
        if scales is None:
            out = torch.empty_like(tokens, memory_format=torch.contiguous_format)
        else:
            out = tokens.new_empty(tokens.shape, dtype=torch.bfloat16)
        # The wrapper only serves tracers and autograd, and no backward pass has saved a new `out`.
        layer = (
            _library.layer
            if traced or is_recording((tokens, weights, held, weight, logit_bias))
            else _native.layer
        )
        layer(
            tokens, ids, weights, routed, biases, shared,
            weight, logit_bias, correction_bias, out,
            scoring, renormalize, scale, groups, kept_groups, top_k,
            limit, alpha, self.power_of_two, self._format, shared_format,
            ids_held.start if isinstance(ids_held, range) else 0,
            self.total_experts if self._knows_total else None,
            self.weight_on_input, scales, expert_map,
        )  # fmt: skip
        return out

    def _named(self, names: Sequence[str]) -> list[Any]:
        return [getattr(self, name) for name in names]

    def _routes(
        self, ids: Tensor | None, weights: Tensor | None, input_ids: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Brings these arguments of `forward` to the matrices that the ops take."""
        if ids is None and (token_table := self.token_table) is not None:
            if input_ids is None:
                rule = "be given to a hash-routed layer"
                raise ValueError(f"{_OP}: `input_ids` must {rule}, but got None")
            _check_tensor("input_ids", input_ids)
            ids = token_table.index_select(0, input_ids.flatten())
        return _route_rows(ids, weights)

    def _hold(self, names: Sequence[str], tensors: Sequence[Tensor | None] | None) -> None:
        # A tensor that is given twice stays one.
        detach = cache(torch.detach)
        for name, tensor in zip(names, tensors or [None] * len(names), strict=True):
            self.register_buffer(name, None if tensor is None else detach(tensor))

    def _run_without_tokens(self) -> None:
        """Has the op check the weights, and that their device can run them."""
        like = self.experts.down[0]
        hidden_states = like.new_empty(0, self.hidden, dtype=torch.bfloat16)
        top_k = 1 if self._rule is None else max(self._rule[0], 0)
        ids = like.new_empty(0, top_k, dtype=torch.int32) if self.token_table is None else None
        weights = like.new_empty(0, top_k, dtype=torch.float32) if self._rule is None else None
        self.forward(hidden_states, ids, weights, input_ids=like.new_empty(0, dtype=torch.int64))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoeLayer:
        """`model.half()` would turn codes into floats, and round scales and the router's bias."""
        move = keeping_type(fn)
        # An ungated expert's gate is its up, which would otherwise be moved twice.
        once = cache(move) if isinstance(self.activation, ReGlu) else move
        super()._apply(once, recurse)  # type: ignore[no-untyped-call]
        return self


def _held_ids(op: str, name: str, ids: Sequence[int]) -> range | tuple[int, ...]:
    """A range with a step of 1 if they are one, since that needs no map."""
    if isinstance(ids, range) and ids.step == 1:
        return ids
    rule = f"be a sequence of distinct ids in 0..{_MAX_MAPPED}"
    if not (
        isinstance(ids, Sequence)
        and all(isinstance(id, int) and 0 <= id < _MAX_MAPPED for id in ids)
        and len(set(ids)) == len(ids)
    ):
        raise ValueError(f"{op}: `{name}` must {rule}, but got {ids!r}")
    run = range(ids[0], ids[0] + len(ids)) if ids else range(0)
    return run if tuple(run) == tuple(ids) else tuple(ids)


def _expert_map(held: Sequence[int], total: int, like: Tensor) -> Tensor | None:
    if isinstance(held, range):
        return None
    if not max(held) < total <= _MAX_MAPPED:
        raise ValueError(f"{_OP}: `held_experts` must lie within 0..{total}, but got {held}")
    places = {id: place for place, id in enumerate(held)}
    return like.new_tensor([places.get(id, -1) for id in range(total)], dtype=torch.int32)


def _extra_names(prefix: str, format: str | None, parts: Sequence[Tensor]) -> tuple[str, ...]:
    kind = "tensor_scales" if format == "nvfp4" else "zero_points"
    names = tuple(f"{prefix}{projection}_{kind}" for projection in ("gate", "up", "down"))
    return names[: max(len(parts) - len(_EXPERTS), 0)]


def _check_tensor(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{_OP}: `{name}` must be a torch.Tensor, but got {type(tensor).__name__}")


def _checked_tokens(op: str, hidden_states: Tensor, hidden: int) -> Tensor:
    shape = hidden_states.shape if isinstance(hidden_states, Tensor) else ()
    if not shape or shape[-1] != hidden:
        _check_tensor("hidden_states", hidden_states)
        rule = f"have a last axis of {hidden}"
        raise ValueError(f"{op}: `hidden_states` must {rule}, but got {list(shape)}")
    return hidden_states.contiguous()


def _route_rows(ids: Tensor | None, weights: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return (
        None if ids is None else _rows("ids", ids),
        None if weights is None else _rows("weights", weights).float(),
    )


def _rows(name: str, tensor: Tensor) -> Tensor:
    _check_tensor(name, tensor)
    if tensor.dim() != 2:
        tensor = tensor.flatten(0, -2) if tensor.dim() > 2 else tensor.reshape(1, -1)
    return tensor.contiguous()
