"""The two GEMMs."""

from contextlib import nullcontext

import torch
from torch import Tensor

from .._mx import mx_gemm
from .._runtime import force_kernel
from .._types import Mx


def gemm_a8w8_mxfp8(
    A: Tensor,
    B: Tensor,
    ScaleA: Tensor,
    ScaleB: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    a_preshuffle: bool = True,
    kernelName: str = "",
) -> Tensor:
    """`A @ B.T` for `float8_e4m3fn` `[M, K]` and `[N, K]`.

    `B` and both scales come from `ops.shuffle`, and so does `A` with `a_preshuffle`. `kernelName`
    is one of moekit's own: see `moekit.last_plan`.
    """
    if B.dtype != torch.float8_e4m3fn:
        raise ValueError(f"gemm_a8w8_mxfp8: `B` must be float8_e4m3fn, but got {B.dtype}")
    return _multiply(A, B, ScaleA, ScaleB, dtype, a_preshuffle, kernelName)


def gemm_a8w4_mxfp8(
    A: Tensor,
    B: Tensor,
    ScaleA: Tensor,
    ScaleB: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    a_preshuffle: bool = True,
    kernelName: str = "",
) -> Tensor:
    """Like `gemm_a8w8_mxfp8`, for a `B` of `[N, K / 2]` bytes that hold two E2M1 codes each."""
    if B.dtype == torch.float8_e4m3fn:
        raise ValueError(f"gemm_a8w4_mxfp8: `B` must hold packed FP4, but got {B.dtype}")
    return _multiply(A, B, ScaleA, ScaleB, dtype, a_preshuffle, kernelName)


def _multiply(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    dtype: torch.dtype,
    a_preshuffle: bool,
    kernel: str,
) -> Tensor:
    if dtype != torch.bfloat16:
        raise NotImplementedError(f"the MX GEMMs write only bfloat16, not {dtype}")
    activations = Mx(a, a_scales, "shuffled_a" if a_preshuffle else "shuffled_scales")
    with force_kernel(kernel) if kernel else nullcontext():
        return mx_gemm(activations, Mx(b, b_scales, "shuffled_b"))
