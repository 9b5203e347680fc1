"""What each library runs for a case, by the name that it has in the results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
from cases import BF16_LAYER, WEIGHT_ONLY, Case
from deep_gemm_calls import Calls, operand
from operands import FP8, NVFP4_TENSOR_SCALE
from problems import LAYER_TOLERANCE, Block, Builder, Call, Layer, Product
from results import ROUTER
from torch import Tensor

import moekit
import moekit.deep_gemm


def _weight_only(form: str, codes: Tensor, scales: Tensor) -> moekit.WeightOnly:
    factors = torch.full(codes.shape[:-2], NVFP4_TENSOR_SCALE, device=codes.device)
    return {
        "bf16": moekit.WeightOnly(codes),
        "fp8_row": moekit.WeightOnly(codes.view(FP8), scales, "fp8_row"),
        "nvfp4": moekit.WeightOnly(codes, scales, "nvfp4", factors),
        "int4": moekit.WeightOnly(codes, scales, "int4", group=32),
    }[form]


def _our_experts(layer: Layer, which: int | slice = slice(None)) -> moekit.Experts:
    """`which` is 0 for a shared expert, which has no axis of experts."""
    gate_up, down = layer.up.b, layer.down.b
    fused, back = ((b.codes[which], b.scales[which]) for b in (gate_up, down))
    if gate_up.format == "fp8":
        pairs = ((codes.view(FP8), scales) for codes, scales in (fused, back))
        return moekit.Experts.from_fused(*pairs)
    halves = zip(*(part.chunk(2, -2) for part in fused), strict=True)
    if gate_up.format in WEIGHT_ONLY:
        return moekit.Experts(*(_weight_only(gate_up.format, *pair) for pair in (*halves, back)))
    if "moekit" not in gate_up.prepared:
        plain = [moekit.Mx(codes, scales) for codes, scales in (*halves, back)]
        gate_up.prepared["moekit"] = [moekit.mx_shuffle(b, "shuffled_b") for b in plain]
    return moekit.Experts(*gate_up.prepared["moekit"])


def _our_layer(layer: Layer) -> list[Call]:
    x, experts = layer.hidden_states, _our_experts(layer)
    out = torch.empty_like(x)
    run = partial(moekit.moe_layer, x, experts, ids=layer.ids, weights=layer.weights, out=out)
    return [Call(run, out, lambda: layer.expected, tolerance=LAYER_TOLERANCE)]


def _our_router(block: Block) -> moekit.Router:
    rule = block.model.routing._asdict()
    return moekit.Router(
        block.router, block.model.top_k, correction_bias=block.correction_bias, **rule
    )


def _our_block(block: Block) -> list[Call]:
    x, experts = block.routed.hidden_states, _our_experts(block.routed)
    shared, out = _our_experts(block.shared, 0) if block.shared else None, torch.empty_like(x)
    run = partial(moekit.moe_layer, x, experts, _our_router(block), shared=shared, out=out)
    return [Call(run, out, lambda: block.expected, tolerance=LAYER_TOLERANCE)]


def _our_routes(block: Block) -> list[Call]:
    def by_expert(routes: moekit.Routes | Layer) -> Tensor:
        zeros = routes.weights.new_zeros(len(routes.ids), block.model.experts)
        return zeros.scatter_(1, routes.ids.long(), routes.weights)

    run = partial(moekit.route, block.routed.hidden_states, _our_router(block))
    return [Call(run, by_expert, lambda: by_expert(block.routed), tolerance=1e-3)]


def _our_copy(data: Tensor) -> list[Call]:
    """Into a window with gaps, so that it is the kernel that runs and not a plain copy."""
    cache = data.new_empty(len(data), data.shape[1] + 64)
    window = cache[:, : data.shape[1]]
    return [Call(lambda: moekit.write_slice(cache, data), window, lambda: data, tolerance=0)]


def _moekit(case: Case) -> dict[str, Builder]:
    if case.kind == "block":
        return {"moekit": _our_block, ROUTER: _our_routes}
    others: dict[str, Builder] = {"layer": _our_layer, "copy": _our_copy}
    builder = Calls(moekit.deep_gemm).builder(case.kind) or others.get(case.kind)
    return {"moekit": builder} if builder else {}


def _deep_gemm(case: Case) -> dict[str, Builder]:
    library = import_module("deep_gemm")
    calls, builders = Calls(library), {}
    if case.kind == "layer" and case.model and case.model.format == "fp8":
        modes = calls.two_gemms(case.sizes[0])
        builders = {f"DeepGEMM {mode}": builder for mode, builder in modes.items()}
    elif builder := calls.builder(case.kind):
        builders = {"DeepGEMM": builder}

    def overlapped(call: Call) -> Call:
        def run() -> None:
            library.set_pdl(True)
            try:
                call.run()
            finally:
                library.set_pdl(False)

        return replace(call, run=run)

    # moekit's launches overlap their predecessors, so DeepGEMM's may too.
    return builders | {
        f"{name} pdl": lambda inputs, build=build: [*map(overlapped, build(inputs))]
        for name, build in builders.items()
    }


def _humming(case: Case) -> dict[str, Builder]:
    from humming_calls import builders

    return builders(case)


def _engine(module: str, case: Case) -> dict[str, Builder]:
    if not case.has_engines:
        return {}
    builders: dict[str, Builder] = import_module(module).builders(case)
    return builders


def _cublas_block(product: Product) -> list[Call]:
    (a, a_scales), b, scales = operand(product.a), product.b.codes[0].view(FP8), product.b.scales[0]
    # cuBLASLt reads rows of these scales padded to 4, but PyTorch wants to see them unpadded.
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4))
    b_scales = padded.flatten()[: scales.numel()].view_as(scales)
    out = a.new_empty(len(a), len(b), dtype=torch.bfloat16)

    def run() -> None:
        torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=out.dtype, out=out)

    return [Call(run, out, lambda: product.expected)]


def _cublas_tensor(product: Product) -> list[Call]:
    a, b = product.a.codes.view(FP8), product.b.codes[0].view(FP8)
    one, out = product.a.scales.new_ones(()), a.new_empty(len(a), len(b), dtype=torch.bfloat16)

    def run() -> None:
        torch._scaled_mm(a, b.T, one, one, out_dtype=out.dtype, use_fast_accum=True, out=out)

    # It has no block scales, and never promotes its sums to FP32.
    return [Call(run, out, lambda: a.float() @ b.float().T, tolerance=0.05)]


def _cublas(case: Case) -> dict[str, Builder]:
    if case.kind != "dense":
        return {}
    block: dict[str, Builder] = {"cuBLASLt block": _cublas_block} if case.sizes[0] % 4 == 0 else {}
    return {"cuBLASLt tensor": _cublas_tensor, **block}


def _by_grouped_mm(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """It weights the narrow activations and not the results, which is faster."""
    experts, slots = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True).int()
    gate, up = torch._grouped_mm(x[slots // ids.shape[1]], gate_up.mT, ends).chunk(2, 1)
    activated = torch.nn.functional.silu(gate) * up * weights.flatten()[slots, None].to(x.dtype)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=x.device))
    results: Tensor = torch._grouped_mm(activated, down.mT, ends)
    return results[rows].view(*ids.shape, -1).sum(1)


def _torch_layer(function: Callable[..., Tensor], layer: Layer) -> list[Call]:
    inputs = layer.hidden_states, layer.ids, layer.weights, layer.up.b.codes, layer.down.b.codes
    return [
        Call(partial(function, *inputs), lambda out: out, lambda: layer.expected, tolerance=0.02)
    ]


def _torch(case: Case) -> dict[str, Builder]:
    if BF16_LAYER in case.targets:
        forms = {"torch": _by_grouped_mm}
        if torch.cuda.is_available():
            forms["torch compiled"] = torch.compile(_by_grouped_mm, dynamic=False)
        return {name: partial(_torch_layer, function) for name, function in forms.items()}

    def copy(data: Tensor) -> list[Call]:
        out = torch.empty_like(data)
        return [Call(lambda: torch.neg(data, out=out), out, lambda: -data)]

    def read(data: Tensor) -> list[Call]:
        out = data.new_empty(1)

        def run() -> None:
            torch.sum(data.view(-1), 0, keepdim=True, out=out)

        return [Call(run, out, lambda: data.sum(1).double().sum().view(1, 1))]

    builder = {"copy": copy, "read": read}.get(case.kind)
    return {"torch": builder} if builder else {}


LIBRARIES: dict[str, Callable[[Case], dict[str, Builder]]] = {
    "moekit": _moekit,
    "DeepGEMM": _deep_gemm,
    "Humming": _humming,
    "vLLM": partial(_engine, "vllm_calls"),
    "SGLang": partial(_engine, "sglang_calls"),
    "Alpha-MoE": partial(_engine, "alpha_moe_calls"),
    "cuBLASLt": _cublas,
    "torch": _torch,
}
