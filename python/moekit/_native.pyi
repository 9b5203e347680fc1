from collections.abc import Sequence
from typing import Any

from torch import Tensor

VERSION: str

def any_requires_grad(items: Sequence[object]) -> bool: ...
def backends() -> list[str]: ...
def devices() -> list[dict[str, Any]]: ...
def last_plan() -> tuple[str, str, list[str], int, str] | None: ...
def swap_forced_kernel(name: str | None) -> str | None: ...
def batch_invariant() -> bool: ...
def set_batch_invariant(invariant: bool) -> None: ...
def pdl() -> bool: ...
def set_pdl(allowed: bool) -> None: ...
def max_compute_units() -> int | None: ...
def set_max_compute_units(units: int) -> None: ...
def layer_backward(*arguments: Any) -> None: ...
def route_backward(*arguments: Any) -> None: ...
def load_layer(
    like: Tensor,
    folder: str,
    index: int,
    format: str | None,
    held: tuple[int, int] | None,
    listed: Sequence[int] | None = None,
) -> dict[str, Any]: ...
def gemm(
    a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, c: Tensor | None, out: Tensor
) -> None: ...
def grouped_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    first: Tensor,
    second: Tensor | None,
    out: Tensor,
    grouping: str,
    alignment: int,
    expected_rows: int | None,
) -> None: ...
def k_grouped_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    parts: Tensor,
    c: Tensor | None,
    out: Tensor,
    k_first: bool,
) -> None: ...
def fp8_fp4_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    out: Tensor,
    grouping: str,
    alignment: int,
    expected_rows: int | None,
    b_layout: str,
    fp8_tensor_cores: bool = False,
) -> None: ...
def weight_only_gemm(
    a: Tensor,
    b: Tensor,
    b_scales: Tensor,
    b_extra: Tensor | None,
    first: Tensor | None,
    second: Tensor | None,
    out: Tensor,
    grouping: str,
    alignment: int,
    expected_rows: int | None,
    format: str,
) -> None: ...
def quantize_weight(x: Tensor, format: str) -> tuple[list[Tensor], Tensor | None]: ...
def quantize(
    x: Tensor,
    valid_rows: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    block: str,
    power_of_two: bool,
) -> None: ...
def dequantize(
    codes: Tensor, scales: Tensor, valid_rows: Tensor | None, out: Tensor, block: str
) -> None: ...
def mx_quantize(
    x: Tensor, valid_rows: Tensor | None, codes: Tensor, scales: Tensor, layout: str, rule: str
) -> None: ...
def mx_dequantize(codes: Tensor, scales: Tensor, out: Tensor, layout: str) -> None: ...
def mx_shuffle(
    codes: Tensor,
    scales: Tensor,
    out_codes: Tensor,
    out_scales: Tensor,
    layout: str,
    out_layout: str,
    rows: int,
    k: int,
) -> None: ...
def mx_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    out: Tensor,
    a_layout: str,
    b_layout: str,
    grouping: str,
    alignment: int,
    expected_rows: int | None,
) -> None: ...
def route(
    hidden_states: Tensor,
    ids: Tensor | None,
    weight: Tensor,
    logit_bias: Tensor | None,
    correction_bias: Tensor | None,
    out_ids: Tensor | None,
    out_weights: Tensor,
    scoring: str,
    renormalize: bool,
    scale: float,
    groups: int,
    kept_groups: int,
) -> None: ...
def permute(
    hidden_states: Tensor,
    ids: Tensor,
    rows: Tensor,
    padded_offsets: Tensor,
    padded_sizes: Tensor,
    offsets: Tensor,
    slot_rows: Tensor,
    row_slots: Tensor | None,
    row_experts: Tensor | None,
    experts: int,
    block_m: int,
    first_expert: int,
) -> None: ...
def combine(
    rows: Tensor,
    slot_rows: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    row_experts: Tensor | None,
    addend: Tensor | None,
    out: Tensor,
) -> None: ...
def swiglu(
    gate_up: Tensor,
    valid_rows: Tensor | None,
    biases: Sequence[Tensor],
    row_experts: Tensor | None,
    out: Tensor,
    interleaved: bool,
    limit: float | None,
    alpha: float | None,
) -> None: ...
def write_slice(
    source: Tensor, position: Tensor | None, dest: Tensor, starts: Sequence[int], axis: int
) -> None: ...
def layer(
    hidden_states: Tensor,
    ids: Tensor | None,
    weights: Tensor | None,
    experts: Sequence[Tensor],
    biases: Sequence[Tensor],
    shared: Sequence[Tensor],
    router_weight: Tensor | None,
    logit_bias: Tensor | None,
    correction_bias: Tensor | None,
    out: Tensor,
    scoring: str,
    renormalize: bool,
    scale: float,
    groups: int,
    kept_groups: int,
    top_k: int,
    limit: float | None,
    alpha: float | None,
    power_of_two: bool,
    format: str,
    shared_format: str | None,
    first_expert: int,
    total_experts: int | None,
    weight_on_input: bool = False,
    scales: Tensor | None = None,
    expert_map: Tensor | None = None,
    counts: Tensor | None = None,
    workspace: Tensor | None = None,
    planned_tokens: int | None = None,
) -> int | None: ...
def dispatch(
    hidden_states: Tensor,
    ids: Tensor,
    weights: Tensor,
    owners: Tensor,
    codes: Tensor,
    scales: Tensor,
    row_ids: Tensor,
    row_weights: Tensor,
    slot_rows: Tensor,
    slot_weights: Tensor,
    most_rows: Tensor,
    capacity: int,
    power_of_two: bool,
) -> None: ...
