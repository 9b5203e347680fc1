"""The native functions as PyTorch custom ops. `(a!)` marks a tensor that is written."""

from collections.abc import Callable
from typing import Any

from . import _native
from ._interop import custom_op
from ._types import mx_format

_OPERANDS = "Tensor a, Tensor a_scales, Tensor b, Tensor b_scales"
_GROUPING = "str grouping, SymInt alignment, SymInt? expected_rows"
_ROUTER_BIASES = "Tensor? logit_bias, Tensor? correction_bias"
_ROUTING = "str scoring, bool renormalize, float scale, SymInt groups, SymInt kept_groups"
_ACTIVATION = "float? limit, float? alpha"

gemm = custom_op(_native.gemm, f"{_OPERANDS}, Tensor? c, Tensor(a!) out")
grouped_gemm = custom_op(
    _native.grouped_gemm,
    f"{_OPERANDS}, Tensor first, Tensor? second, Tensor(a!) out, {_GROUPING}",
)
k_grouped_gemm = custom_op(
    _native.k_grouped_gemm, f"{_OPERANDS}, Tensor parts, Tensor? c, Tensor(a!) out, bool k_first"
)
fp8_fp4_gemm = custom_op(
    _native.fp8_fp4_gemm,
    f"{_OPERANDS}, Tensor? first, Tensor? second, Tensor(a!) out, {_GROUPING}, str b_layout, "
    "bool fp8_tensor_cores=False",
)
weight_only_gemm = custom_op(
    _native.weight_only_gemm,
    "Tensor a, Tensor b, Tensor b_scales, Tensor? b_extra, Tensor? first, Tensor? second, "
    f"Tensor(a!) out, {_GROUPING}, str format",
)
quantize = custom_op(
    _native.quantize,
    "Tensor x, Tensor? valid_rows, Tensor(a!) codes, Tensor(b!) scales, "
    "str block, bool power_of_two",
)
dequantize = custom_op(
    _native.dequantize, "Tensor codes, Tensor scales, Tensor? valid_rows, Tensor(a!) out, str block"
)
mx_quantize = custom_op(
    _native.mx_quantize,
    "Tensor x, Tensor? valid_rows, Tensor(a!) codes, Tensor(b!) scales, str layout, str rule",
)
mx_dequantize = custom_op(
    _native.mx_dequantize, "Tensor codes, Tensor scales, Tensor(a!) out, str layout"
)
mx_shuffle = custom_op(
    _native.mx_shuffle,
    "Tensor codes, Tensor scales, Tensor(a!) out_codes, Tensor(b!) out_scales, "
    "str layout, str out_layout, SymInt rows, SymInt k",
)
mx_gemm = custom_op(
    _native.mx_gemm,
    f"{_OPERANDS}, Tensor? first, Tensor? second, Tensor(a!) out, str a_layout, str b_layout, "
    f"{_GROUPING}",
)
route = custom_op(
    _native.route,
    f"Tensor hidden_states, Tensor? ids, Tensor weight, {_ROUTER_BIASES}, "
    f"Tensor(a!)? out_ids, Tensor(b!) out_weights, {_ROUTING}",
)
permute = custom_op(
    _native.permute,
    "Tensor hidden_states, Tensor ids, Tensor(a!) rows, Tensor(b!) padded_offsets, "
    "Tensor(c!) padded_sizes, Tensor(d!) offsets, Tensor(e!) slot_rows, Tensor(f!)? row_slots, "
    "Tensor(g!)? row_experts, SymInt experts, SymInt block_m, SymInt first_expert",
)
combine = custom_op(
    _native.combine,
    "Tensor rows, Tensor slot_rows, Tensor weights, Tensor? bias, Tensor? row_experts, "
    "Tensor? addend, Tensor(a!) out",
)
swiglu = custom_op(
    _native.swiglu,
    "Tensor gate_up, Tensor? valid_rows, Tensor[] biases, Tensor? row_experts, Tensor(a!) out, "
    f"bool interleaved, {_ACTIVATION}",
)
write_slice = custom_op(
    _native.write_slice,
    "Tensor source, Tensor? position, Tensor(a!) dest, SymInt[] starts, SymInt axis",
)
_LAYER = (
    "Tensor hidden_states, Tensor? ids, Tensor? weights, Tensor[] experts, Tensor[] biases, "
    f"Tensor[] shared, Tensor? router_weight, {_ROUTER_BIASES}, Tensor(a!) out, "
    f"{_ROUTING}, SymInt top_k, {_ACTIVATION}, bool power_of_two"
)
layer = custom_op(
    _native.layer,
    f"{_LAYER}, str format, str? shared_format, SymInt first_expert, SymInt? total_experts, "
    "bool weight_on_input=False, Tensor? scales=None, Tensor? expert_map=None, "
    "Tensor? counts=None, Tensor(b!)? workspace=None",
)
dispatch = custom_op(
    _native.dispatch,
    "Tensor hidden_states, Tensor ids, Tensor weights, Tensor owners, Tensor(a!) codes, "
    "Tensor(b!) scales, Tensor(c!) row_ids, Tensor(d!) row_weights, Tensor(e!) slot_rows, "
    "Tensor(f!) slot_weights, Tensor(g!) most_rows, SymInt capacity, bool power_of_two",
)


def moe_layer(*arguments: Any) -> None:
    """`layer` as saved `torch.export` programs of release 0.1.0 call it, with a bool for MX."""
    *common, mx_experts, mx_shared, first_expert, total_experts = arguments
    formats = (
        (mx_format("moe_layer", name, parts[0]) if mx else "fp8") if parts else None
        for name, parts, mx in (
            ("experts", common[3], mx_experts),
            ("shared", common[5], mx_shared),
        )
    )
    native: Callable[..., object] = _native.layer
    native(*common, *formats, first_expert, total_experts)


custom_op(
    moe_layer,
    f"{_LAYER}, bool mx_experts, bool mx_shared, SymInt first_expert, SymInt total_experts",
)
