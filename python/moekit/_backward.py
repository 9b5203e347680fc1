"""The router and the experts as functional PyTorch ops, whose backward passes are native too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _native
from ._autograd import NO_GRADIENTS, no_gradients, refuse_tangents
from ._training_weights import halves, quantized

# In place of a weight format: `experts` is a float gate and up in one tensor, and a float down.
CONCATENATED, INTERLEAVED = "float", "float_interleaved"

_EXPERTS = (
    "Tensor hidden_states, Tensor ids, Tensor weights, Tensor[] experts, Tensor[] biases, "
    "Tensor[] shared, float? limit, float? alpha, bool power_of_two, str format, "
    "str? shared_format, SymInt first_expert, bool weight_on_input, SymInt? total_experts, "
    "bool keep"
)
_ROUTER = "Tensor hidden_states, Tensor? ids, Tensor weight, Tensor? logit_bias"
_RULE = "str scoring, bool renormalize, float scale"


def _define(name: str, schema: str, run: Callable[..., Any], outputs: Callable[..., Any]) -> None:
    """`outputs` makes empty results, and `run` fills them. Both take the op's arguments last."""

    def call(*arguments: Any) -> Any:
        results = outputs(*arguments)
        run(results, *arguments)
        return results

    # Quantized weights outlive the call, which Inductor's CUDA graphs do not allow.
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None) if "bool keep" in schema else None
    torch.library.define(f"moekit::{name}", schema, tags=() if unsafe is None else (unsafe,))
    torch.library.impl(f"moekit::{name}", "CompositeExplicitAutograd", call)
    torch.library.register_fake(f"moekit::{name}", outputs)


def _like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _refuse(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError(NO_GRADIENTS)


def _codes(experts: list[Tensor], format: str, keep: bool) -> tuple[list[Tensor], str]:
    if format not in (CONCATENATED, INTERLEAVED):
        return experts, format
    gate_up, down = experts
    return quantized(halves(gate_up, format == CONCATENATED), keep) + quantized([down], keep), "fp8"


def _run_experts(out: Tensor, hidden_states: Tensor, *arguments: Any) -> None:
    ids, weights, experts, biases, shared, limit, alpha, power_of_two, *rest = arguments
    format, shared_format, first_expert, weight_on_input, total_experts, keep = rest
    codes, format = _codes(experts, format, keep)
    _native.layer(
        hidden_states.contiguous(), ids.contiguous(), weights.contiguous(), codes, biases, shared,
        None, None, None, out, "softmax", True, 1.0, 1, 1, 0, limit, alpha, power_of_two,
        format, shared_format, first_expert, total_experts, weight_on_input,
    )  # fmt: skip


def _experts_gradients(gradient: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    """Of the states and the weights, and as needed of the experts, biases and shared gate."""
    hidden_states, _, weights, experts, biases, shared, *_ = arguments
    results = [_like(hidden_states), _like(weights)]
    if needs[0]:
        narrow = all(part.dtype == torch.bfloat16 for part in experts)
        results += [_like(part, torch.bfloat16 if narrow else torch.float32) for part in experts]
    return results + [_like(part) for part in biases * needs[1] + shared[-1:] * needs[2]]


def _run_experts_backward(
    to: list[Tensor], gradient: Tensor, needs: list[bool], hidden_states: Tensor, *arguments: Any
) -> None:
    ids, weights, experts, biases, shared, limit, alpha, power_of_two, *rest = arguments
    format, shared_format, first_expert, weight_on_input, _, keep = rest
    to_experts = (*halves(to[2], format == CONCATENATED), to[3]) if needs[0] else None
    to_biases = to[2 + 2 * needs[0] :][:3] if needs[1] else None
    codes, format = _codes(experts, format, keep)
    _native.layer_backward(
        hidden_states.contiguous(), ids.contiguous(), weights.contiguous(), gradient.contiguous(),
        codes, biases, shared, to[0], to[1], to_experts, to_biases, to[-1] if needs[2] else None,
        limit, alpha, power_of_two, format, shared_format, first_expert, weight_on_input,
    )  # fmt: skip


def _save_experts(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    experts, biases, shared = inputs[3:6]
    ctx.save_for_backward(*inputs[:3], *experts, *biases, *shared)
    ctx.counts, ctx.settings = (len(experts), len(biases), len(shared)), inputs[6:]


def _experts_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    saved = iter(ctx.saved_tensors)
    inputs, *lists = ([next(saved) for _ in range(count)] for count in (3, *ctx.counts))
    of_experts, of_biases, of_shared = ctx.needs_input_grad[3:6]
    is_float, is_gated = ctx.settings[3] in (CONCATENATED, INTERLEAVED), len(of_shared) % 3 == 1
    needs = [is_float and any(of_experts), any(of_biases), is_gated and of_shared[-1]]
    results = torch.ops.moekit.experts_backward(gradient, needs, *inputs, *lists, *ctx.settings)

    def stored(parts: list[Tensor], needed: list[bool]) -> list[Any]:
        kinds = [(part.shape, part.dtype) for part in parts]
        return no_gradients(gradient, kinds, needed) if any(needed) else [None] * len(parts)

    (states, weights, *rest), (experts, biases, shared) = results, lists
    codes = len(shared) - is_gated
    to_shared = stored(shared[:codes], of_shared[:codes])
    to_shared += [rest.pop()] if needs[2] else [None] * is_gated
    to_experts = rest[:2] if needs[0] else stored(experts, of_experts)
    to_biases = rest[-3:] if needs[1] else [None] * len(biases)
    return states, None, weights, to_experts, to_biases, to_shared, *[None] * len(ctx.settings)


def _routes(hidden_states: Tensor, ids: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    shape = hidden_states.shape[0], arguments[-1]
    return (
        hidden_states.new_empty(shape, dtype=torch.int32) if ids is None else _like(ids),
        hidden_states.new_empty(shape, dtype=torch.float32),
    )


def _run_router(
    out: tuple[Tensor, Tensor], hidden_states: Tensor, ids: Tensor | None, *arguments: Any
) -> None:
    weight, logit_bias, correction_bias, scoring, renormalize, scale, groups, kept, _ = arguments
    given, chosen = (None, out[0]) if ids is None else (out[0].copy_(ids), None)
    _native.route(
        hidden_states.contiguous(), given, weight, logit_bias, correction_bias, chosen, out[1],
        scoring, renormalize, scale, groups, kept,
    )  # fmt: skip


def _router_gradients(gradient: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    hidden_states, _, weight, logit_bias, *_ = arguments
    each = zip((hidden_states, weight, logit_bias), needs, strict=True)
    return [_like(tensor) for tensor, is_needed in each if is_needed]


def _spread(results: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    return [results[sum(needs[:at])] if needs[at] else None for at in range(len(needs))]


def _run_router_backward(
    to: list[Tensor], gradient: Tensor, needs: list[bool], hidden_states: Tensor, *arguments: Any
) -> None:
    ids, weight, logit_bias, scoring, renormalize, scale = arguments
    to_states, to_weight, to_bias = _spread(to, needs)
    _native.route_backward(
        hidden_states.contiguous(), ids.contiguous(), weight, logit_bias, gradient.contiguous(),
        to_states, to_weight, to_bias, scoring, renormalize, scale,
    )  # fmt: skip


def _save_router(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[0], *inputs[2:4])
    ctx.rule = inputs[5:8]


def _router_backward(ctx: Any, _: None, gradient: Tensor) -> tuple[Tensor | None, ...]:
    needs = [ctx.needs_input_grad[at] for at in (0, 2, 3)]
    results = torch.ops.moekit.routes_backward(gradient, needs, *ctx.saved_tensors, *ctx.rule)
    states, weight, logit_bias = _spread(results, needs)
    return states, None, weight, logit_bias, *[None] * 7


_BACKWARD = "(Tensor gradient, bool[] needs, {}) -> Tensor[]"
_define("experts", f"({_EXPERTS}) -> Tensor", _run_experts, lambda states, *_: _like(states))
_define("experts_backward", _BACKWARD.format(_EXPERTS), _run_experts_backward, _experts_gradients)
_define(
    "routes",
    f"({_ROUTER}, Tensor? correction_bias, {_RULE}, SymInt groups, SymInt kept_groups, "
    "SymInt top_k) -> (Tensor, Tensor)",
    _run_router,
    _routes,
)
_define(
    "routes_backward",
    _BACKWARD.format(f"{_ROUTER}, {_RULE}"),
    _run_router_backward,
    _router_gradients,
)
torch.library.register_autograd("moekit::experts", _experts_backward, setup_context=_save_experts)
torch.library.register_autograd("moekit::routes", _router_backward, setup_context=_save_router)
torch.library.register_autograd("moekit::experts_backward", _refuse)
torch.library.register_autograd("moekit::routes_backward", _refuse)


def _is_differentiated(sources: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether autograd follows any source. Other libraries' tensors are left to the plain op."""
    return (
        any(isinstance(source, Tensor) and source.requires_grad for source in sources)
        and all(tensor is None or isinstance(tensor, Tensor) for tensor in (*sources, *others))
        and forward_ad._current_level < 0
    )


def _route(arguments: Sequence[Any]) -> bool:
    """Does what `_native.route` does, for autograd. Returns False if that is not following it."""
    states, ids, weight, logit_bias, correction_bias, out_ids, out_weights, *rule = arguments
    if not _is_differentiated((states, weight, logit_bias), (ids, correction_bias)):
        return False
    router = weight, logit_bias, correction_bias, *rule, out_weights.shape[1]
    chosen, weights = torch.ops.moekit.routes(states, ids, *router)
    out_weights.copy_(weights)
    if out_ids is not None:
        out_ids.copy_(chosen)
    return True


def _layer(arguments: Sequence[Any]) -> bool:
    """Likewise for `_native.layer`, whose router then runs on its own so that its ids are kept."""
    # The plain op's whole call takes only a few microseconds.
    if not (is_compiling() or _native.any_requires_grad(arguments[:8])):
        return False
    states, ids, weights, experts, biases, shared, *router, out = arguments[:10]
    rule, settings, total_experts = arguments[10:16], arguments[16:22], arguments[22]
    weight_on_input, scales, expert_map, counts = (*arguments[23:], None, None, None)[:4]
    routing = router[:2] if weights is None else [weights]
    sources = states, *routing, *biases, *shared[len(shared) // 3 * 3 :]
    if not _is_differentiated(sources, (ids, expert_map, *experts, *shared, *router, out)):
        return False
    # What is wrong, or is only for inference, is also left to the plain op.
    if (
        (router[0] if weights is None else ids) is None
        or (out.shape, out.dtype, out.device) != (states.shape, states.dtype, states.device)
        or states.dim() == 0
        or scales is not None
        or counts is not None
    ):
        return False
    rows = (states.clone() if out is states else states).reshape(-1, states.shape[-1])
    if router[0] is not None and total_experts is None:
        total_experts = router[0].shape[0]
    if weights is None:
        ids, weights = torch.ops.moekit.routes(rows, ids, *router, *rule)
    elif weights.dtype in (torch.bfloat16, torch.float16):
        weights = weights.float()
    if expert_map is not None:
        # The entry after the last is for the ids of no expert.
        local = torch.nn.functional.pad(expert_map, (0, 1), value=-1)
        ids, total_experts = local[ids.clamp(-1, expert_map.shape[0])], None
        settings = *settings[:-1], 0
    tensors = rows, ids, weights, [*experts], [*biases], [*shared]
    result = torch.ops.moekit.experts(*tensors, *settings, weight_on_input, total_experts, False)
    out.copy_(result.view(out.shape))
    return True


# By the name of the native function.
DIFFERENTIABLE = {"route": _route, "layer": _layer}


def float_experts(
    tensors: tuple[Tensor, Tensor, Tensor],
    projections: Sequence[Tensor],
    biases: Sequence[Tensor],
    activation: tuple[float | None, float | None],
    *,
    is_concatenated: bool = True,
    power_of_two: bool = False,
    first_expert: int = 0,
    weight_on_input: bool = False,
    keep: bool,
) -> Tensor:
    """The experts on hidden states, ids and weights. `keep` is as in `quantized`."""
    hidden_states, ids, weights = tensors
    if forward_ad._current_level >= 0:
        refuse_tangents([*tensors, *projections, *biases])
    format = CONCATENATED if is_concatenated else INTERLEAVED
    out: Tensor = torch.ops.moekit.experts(
        hidden_states, ids, weights.float(), [*projections], [*biases], [], *activation,
        power_of_two, format, None, first_expert, weight_on_input, None, keep,
    )  # fmt: skip
    return out
