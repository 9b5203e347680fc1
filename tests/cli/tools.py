"""The quantizers' own libraries, one matrix at a time.

Each returns a module's tensors by name, and the values that the library reads back from them.
"""

import sys
from unittest.mock import MagicMock

import torch


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def read_compressed_tensors(parts, config):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig.model_validate(config)
    (scheme,) = config.config_groups.values()
    return BaseCompressor.get_value_from_registry(config.format).decompress(parts, scheme)["weight"]


def compressed_tensors(preset, **changes):
    """Returns the packer, and a function that writes the `quantization_config` to a folder."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme})

    def pack(weight):
        nonlocal compressor
        root = torch.nn.Sequential(linear := linear_of(weight.bfloat16()))
        quantization.apply_quantization_config(root, config)
        rows, columns = weight.shape
        grid = linear.weight_scale.shape if linear.weight_scale.dim() == 2 else (1, 1)
        tiles = linear.weight.data.view(grid[0], rows // grid[0], grid[1], columns // grid[1])
        low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
        whole = None
        if hasattr(linear, "weight_global_scale"):
            whole = linear.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scales, zero_points = calculate_qparams(low, high, scheme.weights, whole)
        linear.weight_scale.data.copy_(scales.view(linear.weight_scale.shape))
        if not scheme.weights.symmetric:
            linear.weight_zero_point.data.copy_(zero_points)
        for name in ["input_scale", "input_global_scale"]:
            if hasattr(linear, name):
                getattr(linear, name).data.fill_(1)
        compressor = ModelCompressor.from_pretrained_model(root)
        compressor.compress_model(root)
        parts = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
        ModelCompressor.from_pretrained_model(root).decompress_model(root)
        return parts, linear.weight.data

    compressor = None
    return pack, lambda folder: compressor.update_config(str(folder))


def read_nvfp4(codes, scales, factor):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
    return packed.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, factor = NVFP4QTensor.quantize(weight, 16)
    parts = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    return parts, read_nvfp4(*parts.values())


def auto_round(method, group):
    """Intel's AutoRound writes both AWQ and GPTQ, and its modules run them."""
    # It imports this package for its calibration data, which packing does not need.
    sys.modules.setdefault("datasets", MagicMock(__spec__=None))
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def pack(weight):
        (rows, columns), runs = weight.shape, weight.unflatten(1, (-1, group))
        scales = ((runs.amax(2) - runs.amin(2)) / 15).half().float()
        zeros = (-runs.amin(2) / scales).round()
        if method == "awq":
            it = WQLinear_GEMM.from_linear(linear_of(weight), 4, group, False, scales.T, zeros.T)
            return it.state_dict(), dequantize_gemm(it.qweight, it.qzeros, it.scales, 4, group).T
        it = QuantLinear(4, group, columns, rows, bias=False, g_idx=True)
        it.pack(linear_of(weight), scales, zeros)
        parts = it.state_dict()
        # With this, its own forward pass fails on a matrix that has more rows than columns.
        del it.g_idx
        return parts, it(torch.eye(columns)).T

    return pack
