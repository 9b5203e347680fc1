"""The forms and shapes of DeepGEMM's FP8 tests: at full size on a GPU, and shrunk on the CPU."""

import random
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from reference import dequantize, ints, poisoned, quantize, quantize_fp4, randn


class Part(NamedTuple):
    """Some of the output, from the inputs before and after they were quantized."""

    where: tuple | int | slice
    unquantized: torch.Tensor
    exact: torch.Tensor


class Problem(NamedTuple):
    run: Callable
    """Takes a module with DeepGEMM's names, and returns a new output."""
    parts: list[Part]


def sized(size, multiple=16):
    if torch.get_default_device().type != "cpu" or size < 128:
        return size
    return max(128, size // 16 // multiple * multiple)


def jitter(groups, mean):
    return [int(mean * random.uniform(0.7, 1.3)) for _ in range(groups)]


def padded(size):
    return size + -size % 128


def stored(pair, k_first):
    if not k_first:
        return pair
    codes, scales = pair
    if codes.dtype != torch.int8:
        return codes.mT.contiguous(), scales.mT.contiguous()
    # FP4 is packed along whichever axis is stored last.
    even, odd = codes.view(torch.uint8)[..., ::2, :], codes.view(torch.uint8)[..., 1::2, :]
    pairs = torch.stack([even % 16 + odd % 16 * 16, even // 16 + odd // 16 * 16], -1)
    return pairs.flatten(-2).mT.contiguous().view(torch.int8), scales.mT.contiguous()


def stacked(pairs):
    codes, scales = zip(*pairs, strict=True)
    return torch.stack([part.view(torch.uint8) for part in codes]).view(
        codes[0].dtype
    ), torch.stack(scales)


def product(where, m, n, k, b_block="tile", c=0):
    x, w = randn(m, k), randn(n, k)
    a = quantize(x)
    if b_block == "fp4":
        b, values = quantize_fp4(w)
    else:
        b = quantize(w, b_block)
        values = dequantize(b, b_block)
    return a, b, Part(where, x.float() @ w.float().T + c, dequantize(a) @ values.T + c)


def recipes(fp4):
    return {"recipe_a": (1, 128), "recipe_b": (1, 32)} if fp4 else {}


def padded_rows(pair, rows):
    codes, scales = pair
    gap = (0, 0, 0, rows - len(codes))
    pad = torch.nn.functional.pad
    return pad(codes.view(torch.uint8), gap).view(codes.dtype), pad(scales, gap, value=1)


def dense(m, n, k, layout="nt", accumulate=False, fp4=False):
    m, n, k = sized(m), sized(n), sized(k)
    c = 32 * randn(m, n, dtype=torch.float32) if accumulate else 0
    a, b, part = product(..., m, n, k, "fp4" if fp4 else "row" if accumulate else "tile", c)
    a, b = stored(a, layout[0] == "t"), stored(b, layout[1] == "n")

    def run(module):
        d = c.clone() if accumulate else poisoned(m, n)
        options = {"c": d, "recipe": (1, 1, 128)} if accumulate else {"c": None, "recipe": None}
        options |= {"recipe_a": None, "recipe_b": None} | recipes(fp4)
        function = getattr(module, f"fp8_fp4_gemm_{layout}")
        function(a, b, d, disable_ue8m0_cast=True, **options)
        return d

    return Problem(run, [part])


def contiguous(groups, mean, n, k, layout="nt", prefix_sums=False, fp4=False):
    counts, n, k = jitter(groups, sized(mean)), sized(n), sized(k)
    *starts, m = accumulate(map(padded, counts), initial=0)
    ids, rows, weights, parts = torch.full((m,), -1, dtype=torch.int32), [], [], []
    for group, (start, count) in enumerate(zip(starts, counts, strict=True)):
        a, b, part = product(slice(start, start + count), count, n, k, "fp4" if fp4 else "tile")
        ids[part.where] = group
        rows.append(padded_rows(a, padded(count)))
        weights.append(b)
        zeros = torch.zeros(padded(count) - count, n)
        parts += [part, Part(slice(start + count, start + padded(count)), zeros, zeros)]
    codes, scales = zip(*rows, strict=True)
    a = (
        torch.cat([part.view(torch.uint8) for part in codes]).view(codes[0].dtype),
        torch.cat(scales),
    )
    b = stored(stacked(weights), layout == "nn")
    grouping = ints(starts) + ints(counts) if prefix_sums else ids

    def run(module):
        d, function = poisoned(m, n), getattr(module, f"m_grouped_fp8_fp4_gemm_{layout}_contiguous")
        function(
            a, b, d, grouping, disable_ue8m0_cast=True, use_psum_layout=prefix_sums, **recipes(fp4)
        )
        return d

    return Problem(run, parts)


def masked(groups, capacity, mean, n, k, fp4=False):
    capacity, mean, n, k = sized(capacity), sized(mean), sized(n), sized(k)
    counts = jitter(groups, mean)
    block = "fp4" if fp4 else "tile"
    made = [
        product((group, slice(count)), count, n, k, block) for group, count in enumerate(counts)
    ]
    a = stacked(padded_rows(rows, capacity) for rows, _, _ in made)
    b, masked_m = stacked(weight for _, weight, _ in made), ints(counts)

    def run(module):
        d = poisoned(groups, capacity, n)
        module.m_grouped_fp8_fp4_gemm_nt_masked(
            a, b, d, masked_m, mean, disable_ue8m0_cast=True, **recipes(fp4)
        )
        return d

    return Problem(run, [part for _, _, part in made])


def k_grouped(groups, m, n, mean, layout, empty_group=False):
    m, n, ks = sized(m), sized(n), [padded(k) for k in jitter(groups, sized(mean))]
    if empty_group:
        ks[random.randrange(groups)] = 0
    c = 32 * randn(groups, m, n, dtype=torch.float32)
    x, y = randn(sum(ks), m), randn(sum(ks), n)
    a, b = quantize(x, "column"), quantize(y, "column")
    splits = (t.split(ks) for t in (x, y, dequantize(a, "column"), dequantize(b, "column")))
    parts = [
        Part(group, xs.float().T @ ys.float() + c[group], qx.T @ qy + c[group])
        for group, (xs, ys, qx, qy) in enumerate(zip(*splits, strict=True))
    ]

    def group_by_group(codes, scales):
        pieces = [piece.T.flatten() for piece in codes.view(torch.uint8).split(ks)]
        return torch.cat(pieces).view(codes.dtype), scales.T

    if layout == "nt":
        a, b = group_by_group(*a), group_by_group(*b)

    def run(module):
        d = poisoned(*c.shape, dtype=c.dtype) if empty_group else c.clone()
        function = getattr(module, f"k_grouped_fp8_gemm_{layout}_contiguous")
        function(a, b, d, ks, ints(ks), c if empty_group else d)
        return d

    return Problem(run, parts)


DENSE = [
    (1, 2112, 7168),
    (128, 576, 7168),
    (4096, 4096, 7168),
    (4096, 7168, 2048),
    (128, 7168, 16384),
    (4096, 7168, 2112),
    (2112, 4096, 7168),
]
CONTIGUOUS = [(4, 8192, 6144, 7168), (8, 4096, 7168, 3072), (4, 8192, 4096, 4096)]
MASKED = [(6, 4096, 1024, 6144, 7168), (32, 4096, 192, 7168, 3072), (32, 4096, 50, 4096, 4096)]
K_GROUPED = [(4, 4096, 7168, 8192), (8, 4096, 7168, 4096), (16, 4096, 7168, 2048)]


def k_grouped_problems(layout):
    empty = partial(k_grouped, *K_GROUPED[0], layout, empty_group=True)
    return [*(partial(k_grouped, *shape, layout) for shape in K_GROUPED), empty]


# The forms that DeepGEMM runs on Hopper, then those that it refuses there.
K_MAJOR = [
    *(partial(dense, *shape) for shape in DENSE),
    partial(dense, 2112, 4096, 7168, accumulate=True),
    *(partial(contiguous, *shape) for shape in CONTIGUOUS),
    partial(contiguous, *CONTIGUOUS[2], prefix_sums=True),
    *(partial(masked, *shape) for shape in MASKED),
    *k_grouped_problems("nt"),
]
MN_MAJOR = [
    *(partial(dense, 128, 4096, 7168, layout) for layout in ("nn", "tn", "tt")),
    *(partial(dense, *shape, "nn") for shape in DENSE[-2:]),
    *(partial(contiguous, *shape, "nn") for shape in CONTIGUOUS[:2]),
    *k_grouped_problems("tn"),
]
FP4 = [
    *(partial(dense, *shape, fp4=True) for shape in DENSE),
    *(partial(dense, 128, 4096, 7168, layout, fp4=True) for layout in ("nn", "tn", "tt")),
    *(partial(contiguous, *shape, fp4=True) for shape in CONTIGUOUS),
    *(partial(contiguous, *shape, "nn", fp4=True) for shape in CONTIGUOUS[:2]),
    partial(contiguous, *CONTIGUOUS[2], prefix_sums=True, fp4=True),
    *(partial(masked, *shape, fp4=True) for shape in MASKED),
]


def name(make):
    return "-".join(map(str, [make.func.__name__, *make.args, *make.keywords]))
