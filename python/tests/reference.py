"""The ops in plain PyTorch, and inputs for them. Nothing here calls a moekit kernel."""

import torch
from torch.nn.functional import pad, silu

import moekit

EXTENTS = {"row": (1, 128), "column": (128, 1), "tile": (128, 128)}


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def poisoned(*shape, dtype=torch.bfloat16):
    return torch.full(shape, float("nan"), dtype=dtype)


def block_maxima(x, extent):
    rows, columns = extent
    sizes = pad(x.abs(), (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows))
    return sizes.unflatten(-1, (-1, columns)).amax(-1).unflatten(-2, (-1, rows)).amax(-2)


def per_element(scales, shape, extent):
    rows, columns = extent
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return spread[..., : shape[-2], : shape[-1]]


def quantize(x, block="row", power_of_two=False):
    extent = EXTENTS[block]
    # A GPU would multiply by the reciprocal of a Python number.
    scales = (block_maxima(x, extent).float() / torch.tensor(448.0)).clamp(min=2.0**-126)
    if power_of_two:
        scales = scales.double().log2().ceil().exp2().float()
    codes = (x.float() * per_element(1 / scales, x.shape, extent)).to(torch.float8_e4m3fn)
    return codes.contiguous(), scales.contiguous()


def dequantize(pair, block="row"):
    codes, scales = pair
    return codes.float() * per_element(scales, codes.shape, EXTENTS[block])


def quantize_fp4(x, block=(1, 32)):
    """`int8` pairs of the nearest codes, power-of-two `float32` scales, and their values."""
    scales = (block_maxima(x, block).double() / 6).log2().ceil().exp2().float()
    spread = per_element(scales, x.shape, block)
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    steps = torch.bucketize(x.abs() / spread, (grid[1:] + grid[:-1]) / 2, out_int32=True)
    codes = (steps + 8 * ((x < 0) & (steps > 0))).to(torch.uint8)
    packed = (codes[..., ::2] + 16 * codes[..., 1::2]).view(torch.int8)
    return (packed, scales), grid[steps] * spread * x.sign()


def exponents(scales):
    return (scales.log2().round() + 127).to(torch.uint8)


def same_bits(x, y):
    return x.shape == y.shape and torch.equal(*(t.contiguous().view(torch.uint8) for t in (x, y)))


def assert_rounds_to(got, exact, roundings=1, noise=4e-3):
    """Checks every element. `noise`, relative to the RMS, is for Hopper's short FP8 sums."""
    exact = exact.float()
    assert got.shape == exact.shape
    rounding = roundings * torch.finfo(got.dtype).eps / 2
    allowed = rounding * exact.abs() + noise * exact.square().mean().sqrt()
    wrong = ~((got.float() - exact).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} wrong, first at {wrong.nonzero()[0].tolist()}"


def activate(gate, up, activation=None):
    if activation is None:
        return silu(gate) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    if isinstance(activation, moekit.Clamped):
        return silu(gate) * up
    return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)


def random_experts(*batch, hidden=256, intermediate=128):
    def weight(outputs, inputs):
        return quantize(randn(*batch, outputs, inputs) / inputs**0.5, "tile")

    inward = intermediate, hidden
    return moekit.Experts(weight(*inward), weight(*inward), weight(hidden, intermediate))


def expert(x, gate, up, down, activation=None, biases=(0, 0, 0)):
    """With the quantization of the first GEMMs' input, and none of the activation."""
    x = dequantize(quantize(x))
    inner = activate(x @ gate.T + biases[0], x @ up.T + biases[1], activation)
    return inner @ down.T + biases[2]


def layer(x, experts, ids, weights, activation=None, biases=None, shared=None):
    projections = [dequantize(pair, "tile") for pair in experts]
    out = torch.zeros(x.shape)
    for index in range(len(projections[0])):
        own = [bias[index] for bias in biases] if biases else (0, 0, 0)
        result = expert(x, *(weight[index] for weight in projections), activation, own)
        out += (weights * (ids == index)).sum(1, keepdim=True) * result
    if shared:
        out += expert(x, *(dequantize(pair, "tile") for pair in shared), activation)
    return out


def assert_same_tokens(got, expected):
    """Allows each token one rounding to E4M3: that of the activation, which `layer` leaves out."""
    errors = (got.float() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2**-4
