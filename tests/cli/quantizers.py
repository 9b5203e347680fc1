"""Quantizers that share nothing with moekit. Each returns codes, scales and their values."""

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
