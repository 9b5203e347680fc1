"""Calls through DeepGEMM's interface, which both it and moekit.deep_gemm have."""

from __future__ import annotations

from itertools import accumulate
from types import ModuleType

import torch
from operands import BLOCK, FP8, Rows, ceil_div
from problems import ADDEND, MASKED_CAPACITY, Builder, Call, Gradient, Layer, Product
from torch import Tensor

from moekit.deep_gemm import get_mn_major_tma_aligned_tensor


def operand(rows: Rows) -> tuple[Tensor, Tensor]:
    """With the scales in the layout that spares DeepGEMM a transposition in every call."""
    return rows.codes.view(FP8), get_mn_major_tma_aligned_tensor(rows.scales)


class Calls:
    def __init__(self, library: ModuleType) -> None:
        self.library = library

    def builder(self, kind: str) -> Builder | None:
        builders: dict[str, Builder] = {
            "dense": self.dense,
            "wgrad": self.wgrad,
            "contiguous": self.contiguous,
            "masked": lambda product: self.masked(
                product, max(MASKED_CAPACITY, product.capacity())
            ),
            "k-grouped": self.k_grouped,
        }
        return builders.get(kind)

    def dense(self, product: Product) -> list[Call]:
        a, b = operand(product.a), (product.b.codes[0].view(FP8), product.b.scales[0])
        d = a[0].new_empty(len(a[0]), product.b.n, dtype=torch.bfloat16)
        gemm = self.library.fp8_gemm_nt
        return [Call(lambda: gemm(a, b, d, compiled_dims="nk"), d, lambda: product.expected)]

    def wgrad(self, gradient: Gradient) -> list[Call]:
        a, b = map(operand, gradient.pairs[0])
        d = a[1].new_zeros(len(a[0]), len(b[0]))

        def run() -> None:
            self.library.fp8_gemm_nt(a, b, d, c=d, recipe=(1, 1, BLOCK), compiled_dims="nk")

        return [Call(run, d, lambda: gradient.expected, initial=ADDEND)]

    def k_grouped(self, gradient: Gradient) -> list[Call]:
        def joined(parts: tuple[Rows, ...]) -> tuple[Tensor, Tensor]:
            codes = torch.cat([part.codes.flatten() for part in parts])
            return operand(Rows(codes, torch.cat([part.scales for part in parts], 1)))

        a, b = map(joined, zip(*gradient.pairs, strict=True))
        ks = [rows.codes.shape[1] for rows, _ in gradient.pairs]
        d, parts = (
            a[1].new_zeros(len(ks), len(a[1]), len(b[1])),
            a[1].new_tensor(ks, dtype=torch.int32),
        )
        gemm = self.library.k_grouped_fp8_gemm_nt_contiguous
        return [
            Call(lambda: gemm(a, b, d, ks, parts, d), d, lambda: gradient.expected, initial=ADDEND)
        ]

    def contiguous(self, product: Product) -> list[Call]:
        padded = (BLOCK * ceil_div(count, BLOCK) for count in product.counts)
        *starts, m = accumulate(padded, initial=0)
        places = product.places(starts)
        a, b = operand(product.a.placed(places, m)), (product.b.codes.view(FP8), product.b.scales)
        ids = places.new_full((m,), -1).index_copy_(0, places, product.groups).int()
        d = a[0].new_empty(m, product.b.n, dtype=torch.bfloat16)
        gemm = self.library.m_grouped_fp8_gemm_nt_contiguous
        return [Call(lambda: gemm(a, b, d, ids), d, lambda: product.expected, places)]

    def masked(self, product: Product, capacity: int) -> list[Call]:
        groups, counts = product.b.groups, product.counts
        places = product.places(range(0, groups * capacity, capacity))
        flat = product.a.placed(places, groups * capacity)
        a = operand(Rows(*(part.view(groups, capacity, -1) for part in flat)))
        b, masks = (product.b.codes.view(FP8), product.b.scales), places.new_tensor(counts).int()
        d = a[0].new_empty(groups, capacity, product.b.n, dtype=torch.bfloat16)
        usual = sum(counts) // sum(count > 0 for count in counts)
        gemm = self.library.m_grouped_fp8_fp4_gemm_nt_masked
        return [Call(lambda: gemm(a, b, d, masks, usual), d, lambda: product.expected, places)]

    def two_gemms(self, tokens: int) -> dict[str, Builder]:
        """A layer's GEMMs in each layout that is of use at this batch size."""

        def contiguous(layer: Layer) -> list[Call]:
            return self.contiguous(layer.up) + self.contiguous(layer.down)

        def masked(layer: Layer) -> list[Call]:
            capacity = layer.up.capacity()
            return self.masked(layer.up, capacity) + self.masked(layer.down, capacity)

        return {"contiguous": contiguous, **({"masked": masked} if tokens <= 1024 else {})}
