"""A weight format travels as its name, and what release 0.1.0 stored without one still opens."""

import io
from typing import get_args

import pytest
import torch
from reference import randn, same_bits

import moekit
from moekit._types import WeightFormat, flatten_experts, unflatten_experts
from moekit.nn import MoeLayer

FORMATS = get_args(WeightFormat)


def experts(format, *count):
    return moekit.quantize_experts(*randn(3, *count, 128, 128) / 12, format)


def layer(format, shared_format):
    shared = shared_format and experts(shared_format)
    return MoeLayer(experts(format, 4), moekit.Router(randn(4, 128), 2), shared=shared)


@pytest.mark.parametrize("format", FORMATS)
def test_weights_keep_the_name_of_their_format(format):
    parts, name = flatten_experts("test", "experts", experts(format, 2))
    assert name == MoeLayer(unflatten_experts(parts, name)).format == format


def test_no_unknown_format_is_taken_for_mx():
    module = layer("mxfp8", None)
    module._format = "fp6"
    with pytest.raises(ValueError, match="`format` must be one of fp8, mxfp8, mxfp4"):
        module(randn(1, 128))
    with pytest.raises(NotImplementedError, match="fp6"):
        _ = module.experts
    other = [it._replace(codes=it.codes.view(torch.float8_e5m2)) for it in experts("mxfp8", 2)]
    with pytest.raises(
        ValueError, match=r"`experts` must have codes of .* but got torch.float8_e5m2"
    ):
        MoeLayer(moekit.Experts(*other))


@pytest.mark.parametrize("shared_format", [None, "fp8", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("format", ["fp8", "mxfp8", "mxfp4"])
def test_a_pickle_and_an_op_call_that_only_say_whether_weights_are_mx(format, shared_format):
    module, x = layer(format, shared_format), randn(3, 128)
    expected, out = module(x), torch.empty_like(x)
    mx = format != "fp8", shared_format not in (None, "fp8")
    buffers = list(module.buffers())
    tensors = x, None, None, buffers[:6], [], buffers[6:-1], buffers[-1], None, None, out
    torch.ops.moekit.moe_layer(
        *tensors, "softmax", True, 1.0, 1, 1, 2, None, None, False, *mx, 0, 4
    )
    assert same_bits(out, expected)

    del module._format, module._shared_format
    module._mx = mx
    torch.save(module, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert (loaded.format, loaded._shared_format) == (format, shared_format)
    assert same_bits(loaded(x), expected)
