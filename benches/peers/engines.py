"""What the calls of the serving engines share: their operands, and the configs that are tried."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cases import Case
from operands import BLOCK, FP8
from problems import LAYER_TOLERANCE, Block, Call, Layer
from torch import Tensor

Config = dict[str, Any]
"""The tiles of a Triton GEMM, as both vLLM and SGLang write them."""


class Experts(NamedTuple):
    gate_up: Tensor
    gate_up_scales: Tensor
    down: Tensor
    down_scales: Tensor

    @staticmethod
    def of(layer: Layer) -> Experts:
        up, down = layer.up.b, layer.down.b
        return Experts(up.codes.view(FP8), up.scales, down.codes.view(FP8), down.scales)


def routed_layer(inputs: Layer | Block) -> Layer:
    return inputs.routed if isinstance(inputs, Block) else inputs


def with_shared_expert_last(inputs: Layer | Block) -> tuple[Experts, Layer | Block]:
    """The experts in one array, as SGLang keeps them, and the inputs that this makes.

    That array is too large to rotate, so all sets get the same shared expert. It may then stay in
    L2, which can only help the peer.
    """
    if not (isinstance(inputs, Block) and inputs.shared):
        return Experts.of(routed_layer(inputs)), inputs
    shared, prepared = inputs.shared, inputs.routed.up.b.prepared
    if "shared last" not in prepared:
        pairs = zip(Experts.of(inputs.routed), Experts.of(shared), strict=True)
        prepared["shared last"] = Experts(*map(torch.cat, pairs)), shared.up.b, shared.down.b
    experts, up, down = prepared["shared last"]
    # Each set keeps its changed copy, so that its expected result is computed once.
    if inputs.with_common_shared is None:
        common = replace(shared, up=replace(shared.up, b=up), down=replace(shared.down, b=down))
        inputs.with_common_shared = replace(inputs, shared=common)
    return experts, inputs.with_common_shared


def whole_call(run: Callable[[], Tensor], inputs: Layer | Block) -> list[Call]:
    return [Call(run, lambda out: out, lambda: inputs.expected, tolerance=LAYER_TOLERANCE)]


def rows_per_expert(case: Case) -> float:
    assert case.model
    return case.sizes[0] * case.model.top_k / case.model.experts


def _shipped(case: Case, folder: Path) -> list[tuple[Config, Config | None]]:
    """What the engine was tuned to for this shape on any card with an H100's cores."""
    assert case.model
    experts, width = case.model.experts, case.model.intermediate
    wanted = re.compile(
        rf"E=({experts}|{experts + 1}),N={width},device_name=NVIDIA_H[128]00[^,]*,"
        rf"dtype=fp8_w8a8,block_shape=\[{BLOCK}, ?{BLOCK}\]\.json"
    )

    def nearest(path: Path) -> Config:
        table = json.loads(path.read_text())
        sizes = filter(str.isdigit, table)
        return dict(table[min(sizes, key=lambda size: abs(int(size) - case.sizes[0]))])

    paths = sorted(path for path in folder.rglob("*.json") if wanted.fullmatch(path.name))
    downs = (path.with_stem(f"{path.stem}_down") for path in paths)
    return [
        (nearest(path), nearest(down) if down.exists() else None)
        for path, down in zip(paths, downs, strict=True)
    ]


def _searched(case: Case) -> list[Config]:
    """Tiles that suit an expert's rows, since few shapes have been tuned for the H100."""
    rows = rows_per_expert(case)
    if rows < 64:
        m = 16 if rows <= 8 else 32 if rows <= 24 else 64
        tiles = [(m, 64, 4, 4), (m, 128, 4, 3)]
    else:
        tiles = [(64, 128, 4, 3), (128, 128, 8, 3)]
    common = {"BLOCK_SIZE_K": BLOCK, "GROUP_SIZE_M": 1 if rows < 64 else 16}
    names = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "num_warps", "num_stages"
    return [
        dict(zip(names, tile, strict=True)) | common | {"USE_TMA": tma}
        for tile in tiles
        for tma in (False, True)
    ]


def triton_configs(case: Case, folder: Path) -> dict[str, tuple[Config | None, Config | None]]:
    """Named configs for the two GEMMs. With None the engine chooses, as it does for its users."""
    named: dict[str, tuple[Config | None, Config | None]] = {"default": (None, None)}
    for index, pair in enumerate(_shipped(case, folder), 1):
        if pair not in named.values():
            named[f"shipped {index}"] = pair
    for config in _searched(case):
        tile = f"{config['BLOCK_SIZE_M']}x{config['BLOCK_SIZE_N']}"
        named[f"{tile} tma" if config["USE_TMA"] else tile] = config, config
    return named
