"""Humming, on the same codes, scales and routing as the others, with its own choice of kernel."""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from cases import WEIGHT_ONLY, Case
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from operands import BLOCK, FP8, NVFP4_TENSOR_SCALE, Rows, Weights
from problems import MASKED_CAPACITY, Builder, Call, Layer, Product
from torch import Tensor

_FORMATS: dict[str, dict[str, object]] = {
    "fp8": {"dtype": "float8e4m3", "group_size": BLOCK, "group_size_n": BLOCK},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {
        "dtype": "float4e2m1",
        "group_size": 16,
        "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
    "int4": {"dtype": "uint4", "group_size": 32},
}


def _loaded(weights: Weights) -> Any:
    if "Humming" not in weights.prepared:
        inputs = {"dtype": "float8e4m3", "group_size": BLOCK}
        with weights.scales.device:
            layer = HummingLayer(
                shape_n=weights.n,
                shape_k=weights.k,
                num_experts=weights.groups if weights.groups > 1 else None,
                weight_config=dict(_FORMATS[weights.format]),
                input_config=None if weights.format in WEIGHT_ONLY else inputs,
                torch_dtype=torch.bfloat16,
            )
        # Before `transform`, its 32-bit words hold the plain codes in order.
        weights.fill(layer.weight.data.view(torch.uint8).view(weights.groups, weights.n, -1))
        layer.weight_scale.data.view(weights.scales.dtype).view_as(weights.scales).copy_(
            weights.scales
        )
        if weights.format == "nvfp4":
            layer.weight_scale_2.data.fill_(NVFP4_TENSOR_SCALE)
        if weights.format == "int4":
            # Its codes are 8 more than their values.
            layer.weight.data.view(torch.uint8).bitwise_xor_(0x88)
        layer.transform()
        weights.prepared["Humming"] = layer
    return weights.prepared["Humming"]


def _tuning(product: Product, mode: str) -> Any:
    config = _loaded(product.b).humming_config
    return get_heuristics_config(config, shape_m=sum(product.counts), gemm_type=mode)


def _call(
    product: Product,
    mode: str,
    a: Rows,
    rows: Tensor | None = None,
    top_k: int = 1,
    pdl: bool = False,
    **routing: object,
) -> Call:
    layer, takes_floats = _loaded(product.b), product.b.format in WEIGHT_ONLY
    codes, scales = (a.values().bfloat16(), None) if takes_floats else (a.codes.view(FP8), a.scales)
    out = codes.new_empty(len(codes) * top_k, product.b.n, dtype=torch.bfloat16)
    tuning = _tuning(product, mode) | ({"use_pdl": True} if pdl else {})
    config = {"compute_config": {"gemm_type": mode}, "tuning_config": tuning}

    def run() -> None:
        layer(codes, outputs=out, input_scale=scales, top_k=top_k, **routing, **config)

    return Call(run, out, lambda: product.expected, rows)


def _dense(product: Product, pdl: bool = False) -> list[Call]:
    return [_call(product, "dense", product.a, pdl=pdl)]


def _contiguous(product: Product) -> list[Call]:
    offsets = product.groups.new_tensor([*accumulate(product.counts, initial=0)])
    return [_call(product, "grouped_contiguous", product.a, expert_layout=offsets)]


def _masked(product: Product) -> list[Call]:
    total = product.b.groups * MASKED_CAPACITY
    places = product.places(range(0, total, MASKED_CAPACITY))
    a, counts = product.a.placed(places, total), places.new_tensor(product.counts).int()
    return [
        _call(product, "grouped_masked", a, places, expert_layout=counts, valid_shape_m=len(places))
    ]


def _indexed(layer: Layer, pdl: bool = False) -> list[Call]:
    """It gathers the first GEMM's rows by token, and keeps every other array in slot order."""

    def gemm(product: Product, a: Rows, top_k: int) -> Call:
        tile_rows = _tuning(product, "indexed")["block_shape"][0]
        *_, slots, experts, padded = generate_moe_tensors(
            layer.ids, product.b.groups, "indexed", tile_rows
        )
        routing = {"sorted_ids": slots, "expert_ids": experts, "num_tokens_padded": padded}
        return _call(product, "indexed", a, layer.slots, top_k, pdl, **routing)

    by_slot = layer.down.a.placed(layer.slots, len(layer.slots))
    return [gemm(layer.up, layer.quantized, layer.ids.shape[1]), gemm(layer.down, by_slot, 1)]


def builders(case: Case) -> dict[str, Builder]:
    """Overlapped launches are kernels of their own, so only short cases, which gain, try them."""
    found: dict[str, Builder] = {}
    plain: dict[str, Builder] = {"dense": _dense, "contiguous": _contiguous, "masked": _masked}
    if case.model and case.model.format not in _FORMATS:
        return found
    if case.kind == "layer":
        found["Humming indexed"] = _indexed
        if case.sizes[0] <= 16:
            found["Humming indexed pdl"] = partial(_indexed, pdl=True)
        if case.sizes[0] >= 1024:
            found["Humming grouped"] = lambda layer: _contiguous(layer.up) + _contiguous(layer.down)
    # Its block-scaled weights have no partial blocks.
    elif case.kind in plain and all(size % BLOCK == 0 for size in case.sizes[-2:]):
        found["Humming"] = plain[case.kind]
        if case.kind == "dense" and case.sizes[0] <= 128:
            found["Humming pdl"] = partial(_dense, pdl=True)
    return found
