"""Low-precision Mixture-of-Experts kernels for NVIDIA GPUs, AMD gfx1250 and CPUs.

An op runs on the device of its tensors, on the current stream, without copying them. It returns a
new tensor unless it is given `out`, which may not overlap its inputs. Wrong arguments raise
ValueError or TypeError, and a problem that the device has no kernel for NotImplementedError.

The modules `nn`, `training`, `distributed` and `transformers` need PyTorch. Import them by name.
"""

from ._gemm import gemm, grouped_gemm, k_grouped_gemm
from ._moe import (
    combine,
    layer_workspace_bytes,
    moe_layer,
    permute,
    permute_capacity,
    quantize_experts,
    route,
    swiglu,
)
from ._mx import fp8_fp4_gemm, mx_dequantize, mx_gemm, mx_quantize, mx_shuffle
from ._native import VERSION as __version__
from ._quantize import dequantize, quantize
from ._runtime import (
    DeviceInfo,
    PlanInfo,
    backends,
    batch_invariant,
    devices,
    force_kernel,
    last_plan,
    max_compute_units,
    set_batch_invariant,
    set_max_compute_units,
)
from ._types import (
    Clamped,
    ClampedSilu,
    Experts,
    Fp8,
    GeGlu,
    GptOss,
    Masked,
    Mx,
    Permuted,
    PrefixSums,
    ReGlu,
    Router,
    Routes,
    RowIds,
    Situ,
    Spans,
    WeightOnly,
)
from ._weight_only import weight_only_gemm
from ._write_slice import write_slice

__all__ = [
    "Clamped",
    "ClampedSilu",
    "DeviceInfo",
    "Experts",
    "Fp8",
    "GeGlu",
    "GptOss",
    "Masked",
    "Mx",
    "Permuted",
    "PlanInfo",
    "PrefixSums",
    "ReGlu",
    "Router",
    "Routes",
    "RowIds",
    "Situ",
    "Spans",
    "WeightOnly",
    "__version__",
    "backends",
    "batch_invariant",
    "combine",
    "dequantize",
    "devices",
    "force_kernel",
    "fp8_fp4_gemm",
    "gemm",
    "grouped_gemm",
    "k_grouped_gemm",
    "last_plan",
    "layer_workspace_bytes",
    "max_compute_units",
    "moe_layer",
    "mx_dequantize",
    "mx_gemm",
    "mx_quantize",
    "mx_shuffle",
    "permute",
    "permute_capacity",
    "quantize",
    "quantize_experts",
    "route",
    "set_batch_invariant",
    "set_max_compute_units",
    "swiglu",
    "weight_only_gemm",
    "write_slice",
]
