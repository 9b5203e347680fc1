"""Quantizers that share nothing with moekit. Each returns codes, scales and their values, or else
a module's tensors by name and their values.
"""

import torch
import torch.nn.functional as F

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def block_maxima(weight, block):
    return F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]


def spread(scales, block, shape):
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    wide = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return wide[: shape[0], : shape[1]]


def exponents(scales, dtype):
    return (scales.log2().ceil() + 127).to(torch.uint8).view(dtype)


def decode(codes, scales, block):
    if codes.dtype == torch.float8_e4m3fn:
        values = codes.float()
    else:
        pairs = codes.view(torch.uint8).long()
        values = E2M1.to(pairs.device)[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)]
    return values * spread(scales, block, values.shape)


def fp8(weight, block=(128, 128), scale_dtype=torch.float32):
    # Slack that varies by block, so that a scale from the wrong block gives a wrong result.
    scales = block_maxima(weight, block) / 448
    scales = scales * 2 ** (3 * torch.rand(scales.shape))
    scales = exponents(scales, scale_dtype) if scale_dtype.itemsize == 1 else scales.to(scale_dtype)
    codes = (weight / spread(scales, block, weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, decode(codes, scales, block)


def mxfp4(weight, code_dtype=torch.uint8, scale_dtype=torch.uint8):
    scales = exponents(block_maxima(weight, (1, 32)) / 6, scale_dtype)
    scaled = weight / spread(scales, (1, 32), weight.shape)
    midpoints = ((E2M1[:7] + E2M1[1:8]) / 2).to(scaled.device)
    nibbles = torch.bucketize(scaled.abs(), midpoints) + 8 * (scaled < 0)
    codes = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).to(torch.uint8).view(code_dtype)
    return codes, scales, decode(codes, scales, (1, 32))


def nvfp4(weight, divides=False):
    """Random codes and scales under ModelOpt's names, or under those of compressed-tensors."""
    rows, columns = weight.shape
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    scales = (16 * 2 ** (3 * torch.rand(rows, columns // 16))).to(torch.float8_e4m3fn)
    values = decode(codes, scales, (1, 16))
    factor = weight.std() / values.std() * (0.5 + torch.rand(()))
    parts = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.ones(())}
    if divides:
        parts = {"weight_packed": codes, "weight_global_scale": 1 / factor[None]}
        factor = 1 / parts["weight_global_scale"]
    return parts | {"weight_scale": scales}, values * factor


def words(nibbles, order=range(8)):
    """Packs each row, with the value `order[i]` of every eight in nibble `i`."""
    runs = nibbles.unflatten(1, (-1, 8))[..., list(order)]
    return (runs << 4 * torch.arange(8)).sum(-1).int()


def int4(weight, packing="rows", group=32, symmetric=False, dtype=torch.float16):
    """Random codes, scales and zero points."""
    rows, columns = weight.shape
    grid = rows, -(-columns // group)
    codes = torch.randint(16, weight.shape)
    zeros = torch.full(grid, 8) if symmetric else torch.randint(16, grid)
    scales = (weight.std() / 12 * 2 ** (2 * torch.rand(grid))).to(dtype)
    values = codes - spread(zeros, (1, group), codes.shape)
    values *= spread(scales, (1, group), codes.shape)
    if packing == "rows":
        parts = {"weight_packed": words(codes), "weight_scale": scales}
        parts["weight_shape"] = torch.tensor(weight.shape)
        parts |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
    elif packing == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        parts = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order)}
    else:
        offset = 0x11111111 if packing == "gptq" else 0
        parts = {"qweight": words(codes).T, "qzeros": words(zeros.T) - offset}
        parts |= {"g_idx": torch.arange(columns).int() // group, "bias": torch.zeros(rows)}
    parts |= {} if packing == "rows" else {"scales": scales.T}
    return {name: part.contiguous() for name, part in parts.items()}, values
