"""Random experts as each kind of checkpoint stores them, and what a layer has to make of them."""

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

import moekit

EXPERTS, HIDDEN, WIDTH, TOP_K, GROUP = 6, 256, 128, 2, 64
SHARDS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def compressed(format, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}}


def compressed_int(**changes):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
    return compressed("pack-quantized", **weights | {"symmetric": True} | changes)


FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
INT4 = {"bits": 4, "group_size": GROUP}
CONFIGS = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "bf16": None,
    "int4": compressed_int(),
    "int4 with zero points": compressed_int(symmetric=False),
    "nvfp4": compressed("nvfp4-pack-quantized", **FP4),
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": []},
    "gptq": {"quant_method": "gptq", **INT4, "desc_act": False, "sym": True},
    "awq": {"quant_method": "awq", **INT4, "zero_point": True, "version": "gemm"},
}
DECLINED = {
    "8 bits": compressed_int(num_bits=8),
    "settings of their own": CONFIGS["gptq"] | {"dynamic": {"+:.*down.*": {"bits": 8}}},
    "Mxfp4.*cannot take": compressed(
        "mxfp4-pack-quantized", type="float", num_bits=4, strategy="group", group_size=32
    ),
}


def words(nibbles, order=range(8)):
    """Eight columns in each, of which `order` names the lowest first."""
    eights = nibbles.long().unflatten(-1, (-1, 8))
    return sum(eights[..., column] << 4 * at for at, column in enumerate(order)).int()


def projection(kind, rows, k):
    """Its tensors by their names, and its values."""
    if kind in ("fp8", "bf16"):
        values = (torch.randn(rows, k) / 16).bfloat16()
        if kind == "bf16":
            return {"weight": values}, values.float()
        pair = moekit.quantize(values, "tile")
        values = moekit.dequantize(pair, "tile", dtype=torch.float32)
        return dict(zip(("weight", "weight_scale_inv"), pair, strict=True)), values
    codes = torch.randint(16, (rows, k))
    if kind in ("nvfp4", "modelopt"):
        scales, factor = (torch.rand(rows, k // 16) + 1).to(torch.float8_e4m3fn), torch.rand(()) + 1
        values = torch.tensor(E2M1)[codes] * scales.float().repeat_interleave(16, 1) * factor / 128
        packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
        if kind == "nvfp4":
            return {
                "weight_packed": packed,
                "weight_scale": scales,
                "weight_global_scale": (128 / factor)[None],
            }, values
        rest = {"weight_scale_2": factor / 128, "input_scale": torch.rand(())}
        return {"weight": packed, "weight_scale": scales, **rest}, values
    scales = ((torch.rand(rows, k // GROUP) + 1) / 128).bfloat16()
    has_zeros = kind in ("awq", "int4 with zero points")
    zeros = torch.randint(5, 12, scales.shape) if has_zeros else torch.full(scales.shape, 8)
    values = (codes - zeros.repeat_interleave(GROUP, 1)) * scales.float().repeat_interleave(
        GROUP, 1
    )
    if kind == "gptq":
        rest = {"qzeros": words(zeros.T - 1), "g_idx": torch.arange(k).int() // GROUP}
        return {"qweight": words(codes).T, "scales": scales.T.half(), **rest}, values
    if kind == "awq":
        qweight, qzeros = (words(part.T, [0, 2, 4, 6, 1, 3, 5, 7]) for part in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.half()}, values
    tensors = {
        "weight_packed": pack_to_int32((codes - 8).to(torch.int8), 4),
        "weight_scale": scales,
        "weight_shape": torch.tensor([rows, k]),
    }
    if has_zeros:
        tensors["weight_zero_point"] = pack_to_int32((zeros - 8).to(torch.int8), 4, packed_dim=0)
    return tensors, values


def checkpoint(kind, width=WIDTH):
    """The tensors by expert, projection and name, and each expert's three matrices of values."""
    tensors, values = {}, []
    for expert in range(EXPERTS):
        for name in SHARDS:
            shape = (HIDDEN, width) if name == "down_proj" else (width, HIDDEN)
            parts, matrix = projection(kind, *shape)
            tensors |= {(expert, name, part): it.contiguous() for part, it in parts.items()}
            values.append(matrix)
    return tensors, [values[at : at + 3] for at in range(0, len(values), 3)]


def silu(gate, up):
    return torch.nn.functional.silu(gate) * up


def layer(values, x, ids, weights, function=silu):
    out = torch.zeros(x.shape)
    for expert, (gate, up, down) in enumerate(values):
        result = function(x.float() @ gate.T, x.float() @ up.T) @ down.T
        out += result * (weights * (ids == expert)).sum(1, keepdim=True)
    return out


def assert_close(kind, got, expected):
    """FP8 rounds twice to E4M3, the hidden states and the activations. The others round to BF16."""
    errors = (got.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
    assert errors.max() < (0.085 if kind == "fp8" else 2**-6)


def replayed(run, *inputs):
    """The result of a graph that was captured on other values than these."""
    static = [tensor.flip(0) for tensor in inputs]
    run(*static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run(*static)
    for place, tensor in zip(static, inputs, strict=True):
        place.copy_(tensor)
    graph.replay()
    return out
