"""The Mixture-of-Experts layer, and the steps round its GEMMs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _library, _native
from ._interop import empty, empty_like, shape_of
from ._mx import mx_quantize
from ._quantize import quantize
from ._types import (
    NO_ROUTER,
    Activation,
    Experts,
    Fp8,
    Mx,
    Pair,
    Permuted,
    Router,
    Routes,
    WeightFormat,
    WeightOnly,
    check_format,
    check_router,
    flatten_activation,
    flatten_biases,
    flatten_experts,
    flatten_routing,
    flatten_shared,
    unhandled_format,
    unpack,
    width_multiple,
)
from ._weight_only import quantize_weight

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def route(hidden_states: Tensor, router: Router, *, ids: Tensor | None = None) -> Routes:
    """Picks each token's experts from FP32 logits, the best first. Ties go to the lower id.

    Args:
        hidden_states: `[tokens, hidden]`.
        router: The parameters and the rule.
        ids: Scores these experts instead of choosing, as a hash-routed layer does.
    """
    check_router("router", router)
    if router.top_k < 0:
        raise ValueError(f"router: `top_k` must not be negative, but got {router.top_k}")
    shape = shape_of("router", "hidden_states", hidden_states, 2)[0], router.top_k
    weights = empty(hidden_states, shape, "float32")
    chosen = empty(hidden_states, shape, "int32") if ids is None else ids
    out_ids = chosen if ids is None else None
    _library.route(
        hidden_states,
        ids,
        router.weight,
        router.logit_bias,
        router.correction_bias,
        out_ids,
        weights,
        *flatten_routing(router),
    )
    return Routes(chosen, weights)


def permute_capacity(tokens: int, top_k: int, experts: int, *, block_m: int = 64) -> int:
    """The rows of `permute`'s output: the most that any routing can need."""
    counts = ("tokens", tokens, 0), ("top_k", top_k, 0), ("experts", experts, 0)
    for name, value, least in (*counts, ("block_m", block_m, 1)):
        if value < least:
            raise ValueError(f"permute: `{name}` must be at least {least}, but got {value}")
    used = min(experts, tokens * top_k)
    return (used + (tokens * top_k - used) // block_m) * block_m


def permute(
    hidden_states: Tensor,
    ids: Tensor,
    experts: int,
    *,
    block_m: int = 64,
    first_expert: int = 0,
    row_slots: Tensor | None = None,
    row_experts: Tensor | None = None,
    out: Permuted | None = None,
) -> Permuted:
    """Copies each token's row once for each of its experts, sorted by expert and then by token.

    Each expert's rows are padded with zeros. Rows after the last expert's are left untouched.

    Args:
        hidden_states: `[tokens, hidden]`.
        ids: `int32` or `int64 [tokens, top_k]`. Those of no expert here are dropped.
        experts: How many there are here.
        block_m: The multiple that each expert's rows are padded to.
        first_expert: The id of the first of them.
        row_slots: Receives each row's slot, or -1: `int32 [permute_capacity(...)]`.
        row_experts: Receives each row's expert, or -1: `int32 [permute_capacity(...)]`.
        out: The five outputs.
    """
    if out is None:
        tokens, hidden = shape_of("permute", "hidden_states", hidden_states, 2)
        top_k = shape_of("permute", "ids", ids, 2)[1]
        capacity = permute_capacity(tokens, top_k, experts, block_m=block_m)
        out = Permuted(
            empty(hidden_states, (capacity, hidden), hidden_states.dtype),
            empty(hidden_states, (experts,), "int32"),
            empty(hidden_states, (experts,), "int32"),
            empty(hidden_states, (experts + 1,), "int64"),
            empty(hidden_states, (tokens * top_k,), "int32"),
        )
    settings = experts, block_m, first_expert
    _library.permute(hidden_states, ids, *out, row_slots, row_experts, *settings)
    return out


def combine(
    rows: Tensor,
    slot_rows: Tensor,
    weights: Tensor,
    *,
    bias: Tensor | None = None,
    row_experts: Tensor | None = None,
    addend: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `permute`: each token's weighted sum of its rows, in FP32, rounded once.

    Args:
        rows: `[capacity, hidden]`.
        slot_rows: From `permute`. A slot whose row is out of range is left out.
        weights: `float32 [tokens, top_k]`.
        bias: `[experts, hidden]`, added to each row before its weight is applied.
        row_experts: From `permute`; it goes with `bias`.
        addend: `[tokens, hidden]`, added last: a shared expert's output.
        dtype: For a new result. By default that of `rows`.
        out: `[tokens, hidden]`.
    """
    if out is None:
        tokens = shape_of("combine", "weights", weights, 2)[0]
        out = empty(rows, (tokens, shape_of("combine", "rows", rows, 2)[1]), dtype or rows.dtype)
    _library.combine(rows, slot_rows, weights, bias, row_experts, addend, out)
    return out


def swiglu(
    gate_up: Tensor,
    valid_rows: Tensor | None = None,
    *,
    activation: Activation = None,
    interleaved: bool = False,
    biases: tuple[Tensor, Tensor] | None = None,
    row_experts: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`silu(gate) * up`, or another activation, in FP32 and rounded once.

    Args:
        gate_up: `[rows, 2 * intermediate]`, or a batch of such matrices.
        valid_rows: Reads and writes only this many leading rows of each matrix: `int32` or
            `int64 [batch]`.
        activation: `Clamped`, `GptOss`, `ReGlu`, `GeGlu`, `Situ` or `ClampedSilu`.
        interleaved: The gate is the even columns, instead of the first half.
        biases: For the gate and the up, `[experts, intermediate]` each. Matrix `i` is expert `i`'s.
        row_experts: The expert whose biases each row gets instead: `int32`.
        out: `gate_up`'s shape with half of its columns.
    """
    if out is None:
        *outer, columns = shape_of("swiglu", "gate_up", gate_up, 2, 3)
        out = empty(gate_up, (*outer, columns // 2), gate_up.dtype)
    settings = interleaved, *flatten_activation("swiglu", activation)
    flat_biases = flatten_biases("swiglu", biases, 2)
    _library.swiglu(gate_up, valid_rows, flat_biases, row_experts, out, *settings)
    return out


def quantize_experts(
    gate: Tensor, up: Tensor, down: Tensor, format: WeightFormat = "fp8"
) -> Experts:
    """Converts float projections to a layer's weights, as loading them from a checkpoint would.

    The experts may have any width, as tensor-parallel shards do. It is filled out with zeros to a
    multiple of 16, or of 32 for MX and 4-bit formats, which changes no result. Biases of the gate
    and the up then need that width too.

    Args:
        gate: `[experts, intermediate, hidden]`, without the first axis for a shared expert.
            It may have any strides.
        up: Like `gate`.
        down: `[experts, hidden, intermediate]`, or likewise without the first axis.
        format: gfx1250 runs only "fp8" and the MX formats.
    """
    op = "quantize_experts"
    check_format(op, "format", format)
    *batch, intermediate, hidden = shape_of(op, "gate", gate, 2, 3)
    for name, weight, shape in (
        ("up", up, [*batch, intermediate, hidden]),
        ("down", down, [*batch, hidden, intermediate]),
    ):
        if list(shape_of(op, name, weight, 2, 3)) != shape:
            raise ValueError(f"{op}: `{name}` must have shape {shape}, but got {[*weight.shape]}")

    def convert(weight: Tensor, axis: int) -> Fp8 | Mx | WeightOnly:
        if missing := -intermediate % width_multiple(format):
            shape = [*weight.shape]
            shape[axis] += missing
            narrow, weight = weight, weight.new_zeros(shape)
            weight.narrow(axis, 0, intermediate).copy_(narrow)
        rows = weight if weight.stride(-1) == 1 else weight.contiguous()
        match format:
            case "fp8":
                return quantize(rows, "tile")
            case "mxfp8":
                return mx_quantize(rows, format, "shuffled_b", rule="round_up")
            case "mxfp4":
                return mx_quantize(rows, format, "shuffled_b", rule="even")
            case "bf16" | "fp8_row" | "nvfp4" | "int4":
                return quantize_weight(rows, format)
            case _:
                return unhandled_format(format)

    return Experts(convert(gate, -2), convert(up, -2), convert(down, -1))


def moe_layer(
    hidden_states: Tensor | Pair,
    experts: Experts,
    router: Router | None = None,
    *,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    activation: Activation = None,
    biases: tuple[Tensor, Tensor, Tensor] | None = None,
    shared: Experts | None = None,
    shared_gate: Tensor | None = None,
    weight_on_input: bool = False,
    power_of_two: bool = False,
    first_expert: int = 0,
    total_experts: int | None = None,
    expert_map: Tensor | None = None,
    counts: Tensor | None = None,
    workspace: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A whole layer: routing, each token's experts, and their weighted sum.

    Args:
        hidden_states: `[tokens, hidden]`, or contiguous `[..., hidden]`: `bfloat16`, `float16` or
            `float32`. Or FP8 with 1x128 scales, whose codes block-FP8 experts multiply as they are.
        experts: The routed experts that are held here.
        router: Needed unless both `ids` and `weights` are given.
        ids: Each token's experts, in place of the router's choice: `int32` or
            `int64 [tokens, top_k]`, with any strides. Those of no expert here are dropped.
        weights: Their weights, in place of the router's scores, with any strides: `bfloat16`,
            `float16` or `float32 [tokens, top_k]`.
        activation: As in `swiglu`.
        biases: Of the gate, the up and the down projection, each with a leading axis of experts.
        shared: An expert that every token passes through.
        shared_gate: `[1, hidden]`. The shared expert's weight is then the sigmoid of a token's
            product with this, and not 1.
        weight_on_input: A routing weight multiplies its expert's input, and not its result.
        power_of_two: Quantizes the experts' inputs with such scales.
        first_expert: The id of the first expert held. The outputs of such shards add up to the
            layer's, if just one of them has `shared`.
        total_experts: The experts of all shards. By default the router's, the map's, or those up to
            the last one held.
        expert_map: For a shard with any set of experts: each expert's index among those held, or
            -1. `int32` or `int64 [total_experts]`.
        counts: In place of routes, for `[experts, capacity, hidden]` tokens that are sorted: each
            expert's leading rows in use, `int32` or `int64 [experts]`. The others give zeros.
        workspace: Contiguous scratch memory of any type, with at least `layer_workspace_bytes`. By
            default it comes from PyTorch's allocator.
        dtype: For a new result from FP8 hidden states. By default `bfloat16`.
        out: Like `hidden_states`. It may be that very tensor, but may not overlap it otherwise.
    """
    op = "moe_layer"
    routed, format = flatten_experts(op, "experts", experts)
    shared_parts, shared_format = flatten_shared(op, shared, shared_gate)
    weight = logit_bias = correction_bias = scales = None
    rule: tuple[int, str, bool, float, int, int] = NO_ROUTER
    if router is not None:
        check_router(op, router)
        weight, rule = router.weight, (router.top_k, *flatten_routing(router))
        logit_bias, correction_bias = router.logit_bias, router.correction_bias
    top_k, scoring, renormalize, scale, groups, kept_groups = rule
    limit, alpha = flatten_activation(op, activation)
    if isinstance(hidden_states, tuple):
        hidden_states, scales = unpack(op, "hidden_states", hidden_states)
    if out is None:
        new_type = None if scales is None else dtype or "bfloat16"
        out = empty_like(op, "hidden_states", hidden_states, new_type)
    if dtype is not None and dtype != out.dtype:
        raise ValueError(f"{op}: `dtype` must be that of the result, {out.dtype}, but got {dtype}")
    arguments: tuple[Any, ...] = (
        hidden_states, ids, weights, routed, flatten_biases(op, biases, 3), shared_parts,
        weight, logit_bias, correction_bias, out,
        scoring, renormalize, scale, groups, kept_groups, top_k,
        limit, alpha, power_of_two, format, shared_format, first_expert, total_experts,
        weight_on_input, scales, expert_map, counts, workspace,
    )  # fmt: skip
    if isinstance(workspace, _WorkspaceQuery):
        arguments = *arguments[:-1], None, workspace.tokens
        workspace.bytes = _native.layer(*arguments) or 0
    else:
        _library.layer(*arguments)
    return out


@dataclass
class _WorkspaceQuery:
    """In place of a workspace, it has `moe_layer` run nothing and give the size that it needs."""

    tokens: int
    bytes: int = 0


def layer_workspace_bytes(tokens: int, *arguments: Any, **options: Any) -> int:
    """The workspace that `moe_layer(*arguments, **options)` would need for this many tokens.

    The hidden states and the routes may have any number of rows, such as none. With `counts`,
    `tokens` is the capacity. Fewer tokens usually need less, but not always.
    """
    options["workspace"] = query = _WorkspaceQuery(tokens)
    moe_layer(*arguments, **options)
    return query.bytes
