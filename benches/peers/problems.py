"""A case's inputs and right results, in no library's layout."""

from __future__ import annotations

import random
import statistics
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from cases import Case, Model
from operands import BLOCK, Rows, Weights, ceil_div, exact_in_fp8
from torch import Tensor

# Several times any L2 cache, so that a set of inputs has left it before its turn comes again.
ROTATED_BYTES = 300_000_000
MOST_SETS = 64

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
    """The peers run `up` and `down` alone, the latter on random rows."""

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


Inputs = Product | Gradient | Layer | Tensor


class Problem(NamedTuple):
    sets: list[Inputs]
    flops: int
    bytes: int


@dataclass
class Call:
    """One library call, and how to check it."""

    run: Callable[[], object]
    out: Tensor
    expected: Callable[[], Tensor]
    rows: Tensor | None = None
    """Where the expected rows lie in `out`, if not in order."""
    initial: float = float("nan")
    tolerance: float = 0.01
    """For the relative L2 error of the worst row. Rounding to BF16 alone gives 0.002."""

    def error(self) -> float:
        self.out.fill_(self.initial)
        self.run()
        got, expected = self.out.view(-1, self.out.shape[-1]), self.expected()
        got = got if self.rows is None else got[self.rows]
        return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).max())


Builder = Callable[..., list[Call]]
"""Lays one set of inputs out for a library."""

_loaded: dict[Model, tuple[Weights, Weights]] = {}


def _popularity(groups: int) -> list[float]:
    """Zipf's law in a random order, with a mean of 1."""
    weights = [1 / rank for rank in random.sample(range(1, groups + 1), groups)]
    return [weight / statistics.mean(weights) for weight in weights]


def _layer(model: Model, tokens: int, skewed: bool, device: torch.device) -> tuple[Layer, int, int]:
    up, down = _loaded[model]
    x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device)
    if model.format != "fp8":
        x = exact_in_fp8(x)
    draws = torch.rand(tokens, model.experts, device=device)
    if skewed:
        # The largest of these powers are a weighted sample without replacement.
        draws **= 1 / draws.new_tensor(_popularity(model.experts))
    scores, ids = draws.topk(model.top_k)
    counts = ids.flatten().bincount(minlength=model.experts).tolist()
    slots, quantized = ids.flatten().argsort(stable=True), Rows.quantized(x)
    first = Product(quantized.take(slots // model.top_k), up, counts)
    second = Product(Rows.random(len(slots), model.intermediate, device), down, counts)
    each = 3 * model.hidden * model.intermediate
    stored = each if model.format == "fp8" else each * 17 // 32
    moved = stored * sum(count > 0 for count in counts) + 2 * x.nbytes
    layer = Layer(x, quantized, ids.int(), scores.softmax(1), slots, first, second)
    return layer, 2 * each * len(slots), moved


def _one_set(case: Case, device: torch.device) -> tuple[Inputs, int, int]:
    """With its FLOPs and the bytes that have to move."""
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


def make_problem(case: Case, device: torch.device) -> Problem:
    """The same for a case in every process, whichever other cases run."""
    model = case.model
    if model not in _loaded:
        _loaded.clear()
        if model:
            torch.manual_seed(0)
            shapes = (2 * model.intermediate, model.hidden), (model.hidden, model.intermediate)
            up, down = (Weights(model.experts, n, k, device, model.format) for n, k in shapes)
            _loaded[model] = up, down
    random.seed(case.name)
    torch.manual_seed(zlib.crc32(case.name.encode()))
    made = [_one_set(case, device)]
    if device.type != "cpu":
        made += [
            _one_set(case, device) for _ in range(min(MOST_SETS - 1, ROTATED_BYTES // made[0][2]))
        ]
    sets, flops, moved = zip(*made, strict=True)
    return Problem(list(sets), sum(flops) // len(made), sum(moved) // len(made))
