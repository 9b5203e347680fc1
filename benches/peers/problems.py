"""A case's inputs and right results, in no library's layout."""

from __future__ import annotations

import math
import random
import statistics
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from cases import Case, Model
from operands import BLOCK, BYTES_EACH, Rows, Weights, ceil_div, exact_in_fp8
from routing import choose, is_clear, routing_weights
from torch import Tensor

# Several times any L2 cache, so that a set of inputs has left it before its turn comes again.
ROTATED_BYTES = 300_000_000
MOST_SETS = 64

# The most that each card has been seen to read, and that either multiplies in block FP8.
PEAK_BYTES_PER_US = {"H100": 3.09e6, "H200": 4.48e6}
PEAK_FLOPS_PER_US = 1450e6

MASKED_CAPACITY = 4096
ADDEND = 64.0


@dataclass
class Product:
    """Rows sorted by group, times their groups' weights. A dense GEMM has one group."""

    a: Rows
    b: Weights
    counts: list[int]

    @cached_property
    def groups(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.counts, device=self.a.codes.device))

    @cached_property
    def expected(self) -> Tensor:
        return self.b.multiply(self.a.values(), self.groups)

    def places(self, starts: Sequence[int]) -> Tensor:
        """Where each row lies if the groups begin at `starts`."""
        counts, first = self.groups.new_tensor(self.counts), self.groups.new_tensor(starts)
        index = torch.arange(len(self.groups), device=counts.device)
        return index + (first - counts.cumsum(0) + counts)[self.groups]

    def capacity(self) -> int:
        return BLOCK * ceil_div(max(self.counts), BLOCK)


@dataclass
class Gradient:
    """One product for each pair, added to an FP32 output."""

    pairs: list[tuple[Rows, Rows]]

    @cached_property
    def expected(self) -> Tensor:
        return torch.cat([a.values() @ b.values().T for a, b in self.pairs]).add_(ADDEND)


@dataclass
class Layer:
    """The GEMM libraries run `up` and `down` alone, the latter on random rows."""

    hidden_states: Tensor
    quantized: Rows
    ids: Tensor
    weights: Tensor
    slots: Tensor
    """The slot, `token * top_k + j`, of each sorted row."""
    up: Product
    down: Product

    @cached_property
    def expected(self) -> Tensor:
        gate, up = self.up.expected.chunk(2, 1)
        rows = self.down.b.multiply(torch.nn.functional.silu(gate) * up, self.down.groups)
        rows *= self.weights.flatten()[self.slots, None]
        tokens = self.slots // self.ids.shape[1]
        return rows.new_zeros(self.hidden_states.shape).index_add_(0, tokens, rows)


@dataclass
class Block:
    """A router, the layer that follows from its choices, and perhaps a shared expert."""

    model: Model
    router: Tensor
    correction_bias: Tensor | None
    routed: Layer
    shared: Layer | None
    with_common_shared: Block | None = None
    """The same with the shared expert that all sets have in some engines."""

    @cached_property
    def expected(self) -> Tensor:
        return self.routed.expected + self.shared.expected if self.shared else self.routed.expected


Inputs = Product | Gradient | Layer | Block | Tensor


class Problem(NamedTuple):
    sets: list[Inputs]
    flops: int
    bytes: int

    def limit_us(self, device_name: str) -> float:
        """Any other device is set against an H100."""
        rate = PEAK_BYTES_PER_US["H200" if "H200" in device_name else "H100"]
        return max(self.bytes / rate, self.flops / PEAK_FLOPS_PER_US)


@dataclass
class Call:
    """One library call, and how to check it."""

    run: Callable[[], object]
    out: Tensor | Callable[[Any], Tensor]
    """The output, or how to get it from what `run` returns."""
    expected: Callable[[], Tensor]
    rows: Tensor | None = None
    """Where the expected rows lie in `out`, if not in order."""
    initial: float = math.nan
    tolerance: float = 0.01
    """For the relative L2 error of the worst row. Rounding to BF16 alone gives 0.002."""
    _returned: object = field(default=None, init=False)

    def __call__(self) -> None:
        self._returned = self.run()

    @property
    def accumulates(self) -> bool:
        return not math.isnan(self.initial)

    def error(self, run: Callable[[], object]) -> float:
        """Of the output after `run`, which makes this call or replays a graph that holds it."""
        if isinstance(self.out, Tensor):
            self.out.fill_(self.initial)
        run()
        out = self.out if isinstance(self.out, Tensor) else self.out(self._returned)
        got, expected = out.view(-1, out.shape[-1]), self.expected()
        got = got if self.rows is None else got[self.rows]
        return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).max())


# A layer's expected result leaves out one rounding to E4M3: that of the activation.
LAYER_TOLERANCE = 2**-4

Builder = Callable[..., list[Call]]
"""Lays one set of inputs out for a library."""

_loaded: dict[Model, tuple[Weights, Weights]] = {}


def _popularity(groups: int) -> list[float]:
    """Zipf's law in a random order, with a mean of 1."""
    weights = [1 / rank for rank in random.sample(range(1, groups + 1), groups)]
    return [weight / statistics.mean(weights) for weight in weights]


def _expert_weights(
    model: Model, experts: int, width: int, device: torch.device
) -> tuple[Weights, Weights]:
    shapes = (2 * width, model.hidden), (model.hidden, width)
    up, down = (Weights(experts, n, k, device, model.format) for n, k in shapes)
    return up, down


def _hidden_states(model: Model, tokens: int, device: torch.device) -> Tensor:
    x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device)
    return x if model.format == "fp8" else exact_in_fp8(x)


def _routed(
    x: Tensor, ids: Tensor, weights: Tensor, up: Weights, down: Weights
) -> tuple[Layer, int, int]:
    """With its FLOPs, and the bytes of the experts that it touches."""
    counts = ids.flatten().bincount(minlength=up.groups).tolist()
    slots, quantized = ids.flatten().argsort(stable=True), Rows.quantized(x)
    first = Product(quantized.take(slots // ids.shape[1]), up, counts)
    second = Product(Rows.random(len(slots), down.k, x.device), down, counts)
    each = 3 * down.n * down.k
    stored = int(each * BYTES_EACH[up.format])
    layer = Layer(x, quantized, ids.int(), weights, slots, first, second)
    return layer, 2 * each * len(slots), stored * sum(count > 0 for count in counts)


def _layer(model: Model, tokens: int, skewed: bool, device: torch.device) -> tuple[Layer, int, int]:
    x = _hidden_states(model, tokens, device)
    draws = torch.rand(tokens, model.experts, device=device)
    if skewed:
        # The largest of these powers are a weighted sample without replacement.
        draws **= 1 / draws.new_tensor(_popularity(model.experts))
    scores, ids = draws.topk(model.top_k)
    layer, flops, touched = _routed(x, ids, scores.softmax(1), *_loaded[model])
    return layer, flops, touched + 2 * x.nbytes


def _block(model: Model, tokens: int, device: torch.device) -> tuple[Block, int, int]:
    """Each set has a router and a shared expert of its own, as each of a model's layers does."""
    router = torch.randn(model.experts, model.hidden, dtype=torch.bfloat16, device=device) / 64
    x = router.new_empty(0, model.hidden)
    while len(x) < tokens:
        drawn = _hidden_states(model, tokens + 8, device)
        x = torch.cat([x, drawn[is_clear(drawn.float() @ router.float().T, model)]])
    x = x[:tokens].clone()
    logits = x.float() @ router.float().T
    ids, _ = choose(logits, model)
    routed, flops, moved = _routed(x, ids, routing_weights(logits, ids, model), *_loaded[model])
    shared = None
    if model.shared:
        weights = _expert_weights(model, 1, model.shared, device)
        routes = ids.new_zeros(tokens, 1), logits.new_ones(tokens, 1)
        shared, shared_flops, shared_bytes = _routed(x, *routes, *weights)
        flops, moved = flops + shared_flops, moved + shared_bytes
    bias = logits.new_zeros(model.experts) if model.routing.scoring == "sigmoid" else None
    return Block(model, router, bias, routed, shared), flops, moved + router.nbytes + 2 * x.nbytes


def _one_set(case: Case, device: torch.device) -> tuple[Inputs, int, int]:
    """With its FLOPs and the bytes that have to move."""
    if case.model and case.kind == "block":
        return _block(case.model, case.sizes[0], device)
    if case.model:
        return _layer(case.model, case.sizes[0], case.skewed, device)
    if case.kind in ("copy", "read"):
        data = torch.rand(case.sizes[0] * 256, 1024, device=device)
        return data, 0, data.nbytes * (2 if case.kind == "copy" else 1)
    groups, m, n, k = (1, *case.sizes)[-4:]
    spreads = [1.0] if len(case.sizes) == 3 else [random.uniform(0.7, 1.3) for _ in range(groups)]
    if case.skewed:
        spreads = _popularity(groups)
    if case.kind in ("wgrad", "k-grouped"):
        ks = [BLOCK * ceil_div(int(k * spread), BLOCK) for spread in spreads]
        pairs = [(Rows.random(m, part, device), Rows.random(n, part, device)) for part in ks]
        return Gradient(pairs), 2 * m * n * sum(ks), (m + n) * sum(ks) + 8 * groups * m * n
    counts = [int(m * spread) for spread in spreads]
    m = sum(counts)
    product = Product(Rows.random(m, k, device), Weights(groups, n, k, device), counts)
    return product, 2 * m * n * k, (m + groups * n) * k + 2 * m * n


def _set_count(case: Case, moved: int) -> int:
    if case.kind == "block":
        return 24 if case.sizes[0] <= 4 else 4
    return min(MOST_SETS, 1 + ROTATED_BYTES // moved)


def make_problem(case: Case, device: torch.device, rotated: bool = True) -> Problem:
    """The same for a case in every process, whichever other cases run."""
    model = case.model
    if model not in _loaded:
        _loaded.clear()
        if model:
            torch.manual_seed(0)
            _loaded[model] = _expert_weights(model, model.experts, model.intermediate, device)
    random.seed(case.name)
    torch.manual_seed(zlib.crc32(case.name.encode()))
    made = [_one_set(case, device)]
    if rotated:
        made += [_one_set(case, device) for _ in range(_set_count(case, made[0][2]) - 1)]
    sets, flops, moved = zip(*made, strict=True)
    return Problem(list(sets), sum(flops) // len(made), sum(moved) // len(made))
