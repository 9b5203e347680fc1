"""Random cases from the shapes of released models, to test the planner's choice of kernel."""

from __future__ import annotations

import random
from collections.abc import Iterator

from cases import DEEPSEEK_ROUTING, Case, Model, Routing

MOST_TOKENS = 16384
MOST_WEIGHTS = 6_000_000_000
SHARDS = (1, 2, 4, 8, 16)
# A shard's width is a multiple of this, so that no block of scales is split.
WIDTH_STEPS = {"fp8": 128, "mxfp4": 32}

_SIGMOID = Routing("sigmoid")
# Models released in BF16 are listed as FP8, and those in any 4-bit format as MXFP4. A router whose
# rule the reference lacks is listed with the nearest one.
MODELS = [
    Model("dsv3", "fp8", 256, 8, 7168, 2048, 2048, DEEPSEEK_ROUTING),
    Model("gemma-4-26b", "mxfp4", 128, 8, 2816, 704),
    Model("glm-5", "fp8", 256, 8, 6144, 2048, 2048, _SIGMOID),
    Model("gpt-oss-20b", "mxfp4", 32, 4, 2880, 2880),
    Model("gpt-oss-120b", "mxfp4", 128, 4, 2880, 2880),
    Model("kimi-k2", "fp8", 384, 8, 7168, 2048, 2048, _SIGMOID),
    Model("llama-4-scout", "fp8", 16, 1, 5120, 8192, 8192, _SIGMOID),
    Model("mimo-v2-flash", "fp8", 256, 8, 4096, 2048, 0, _SIGMOID),
    Model("minimax-m2.5", "fp8", 256, 8, 3072, 1536, 0, _SIGMOID),
    Model("minimax-m3", "fp8", 128, 4, 6144, 3072, 3072, _SIGMOID),
    Model("mixtral-8x7b", "fp8", 8, 2, 4096, 14336),
    Model("mixtral-8x22b", "fp8", 8, 2, 6144, 16384),
    Model("qwen3-30b", "fp8", 128, 8, 2048, 768),
    Model("qwen3-235b", "fp8", 128, 8, 4096, 1536),
    Model("qwen3-480b", "fp8", 160, 8, 6144, 2560),
    Model("qwen3.5-35b", "fp8", 256, 8, 2048, 512, 512),
    Model("qwen3.5-122b", "fp8", 256, 8, 3072, 1024, 1024),
    Model("qwen3.5-397b", "fp8", 512, 10, 4096, 1024, 1024),
    Model("step-3.7-flash", "fp8", 288, 8, 4096, 1280, 1280, _SIGMOID),
    Model("v4-flash", "mxfp4", 256, 6, 4096, 2048, 2048, _SIGMOID),
    Model("v4-pro", "mxfp4", 384, 6, 7168, 3072, 3072, _SIGMOID),
]
# How often an FP8 model runs in MXFP4 instead, as it does when it is quantized while it loads.
REQUANTIZED = 0.2


def _shard(model: Model, rng: random.Random) -> Model:
    """One GPU's part under tensor parallelism."""
    weights = 3 * model.experts * model.hidden * model.intermediate
    step = WIDTH_STEPS[model.format]
    fitting = [n for n in SHARDS if model.intermediate % (n * step) == 0]
    parts = rng.choice([n for n in fitting if weights <= n * MOST_WEIGHTS])
    return model._replace(
        name=f"{model.name}-tp{parts}" if parts > 1 else model.name,
        intermediate=model.intermediate // parts,
        shared=model.shared // parts,
    )


def sweep(seed: int) -> Iterator[Case]:
    """Distinct cases without end: layers with uniform or skewed routing, and whole blocks."""
    rng, seen = random.Random(seed), set[Case]()
    while True:
        model = rng.choice(MODELS)
        if rng.random() < REQUANTIZED:
            model = model._replace(format="mxfp4")
        kind, skewed = rng.choice([("layer", False), ("layer", True), ("block", False)])
        tokens = round(MOST_TOKENS ** rng.random())
        case = Case(kind, (tokens,), _shard(model, rng), skewed, untuned=True)
        if case not in seen:
            seen.add(case)
            yield case
