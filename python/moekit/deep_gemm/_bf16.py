"""The BF16 GEMMs. Each writes into `d`. An operand that is stored with `k` first is copied."""

from typing import Protocol

import torch
from torch import Tensor

from .._interop import shape_of
from .._types import Groups, Masked
from .._weight_only import weight_only_gemm
from ._gemm import _contiguous_rows, _refuse_given
from ._settings import get_compile_mode

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "bf16_m_grouped_gemm_nt_masked",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
]


def _operand(name: str, tensor: Tensor, stored_k_first: bool = False) -> Tensor:
    shape_of("deep_gemm", name, tensor, 2, 3)
    if tensor.dtype != torch.bfloat16:
        raise ValueError(f"deep_gemm: `{name}` must be bfloat16, but got {tensor.dtype}")
    tensor = tensor.mT if stored_k_first else tensor
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _multiply(
    a: Tensor, b: Tensor, d: Tensor, rows: Groups | None = None, expected_rows: int | None = None
) -> None:
    # Given None, moekit's GEMM would write to a new tensor.
    shape_of("deep_gemm", "d", d, 2, 3)
    if not get_compile_mode():
        weight_only_gemm(a, b, rows, expected_rows=expected_rows, out=d)


def _accumulate(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> None:
    if shape_of("deep_gemm", "c", c, 2) != shape_of("deep_gemm", "d", d, 2) or c.dtype != d.dtype:
        seen = f"{c.dtype} {list(c.shape)} for {d.dtype} {list(d.shape)}"
        raise ValueError(f"deep_gemm: `c` must have the type and shape of `d`, but got {seen}")
    if not get_compile_mode():
        # In FP32, so that the sum is rounded once.
        product = d.new_empty(d.shape, dtype=torch.float32)
        d.copy_(weight_only_gemm(a, b, out=product).add_(c))


class _Dense(Protocol):
    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        d: Tensor,
        c: Tensor | None = None,
        compiled_dims: str = "",
        alpha: float | None = None,
        epilogue: object = None,
    ) -> None: ...


def _dense(layout: str) -> _Dense:
    def run(
        a: Tensor,
        b: Tensor,
        d: Tensor,
        c: Tensor | None = None,
        compiled_dims: str = "",
        alpha: float | None = None,
        epilogue: object = None,
    ) -> None:
        _refuse_given(alpha=alpha, epilogue=epilogue)
        a, b = _operand("a", a, layout[0] == "t"), _operand("b", b, layout[1] == "n")
        if c is None:
            _multiply(a, b, d)
        else:
            _accumulate(a, b, c, d)

    run.__name__ = run.__qualname__ = f"bf16_gemm_{layout}"
    a, b = "a.T" if layout[0] == "t" else "a", "b.T" if layout[1] == "t" else "b"
    run.__doc__ = f"`d = {a} @ {b} (+ c)`."
    return run


bf16_gemm_nt = _dense("nt")
bf16_gemm_nn = _dense("nn")
bf16_gemm_tn = _dense("tn")
bf16_gemm_tt = _dense("tt")


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: object = None,
) -> None:
    """As `m_grouped_fp8_gemm_nt_contiguous`."""
    _refuse_given(epilogue=epilogue)
    a, b = _operand("a", a), _operand("b", b)
    rows = _contiguous_rows(b, d, grouped_layout, use_psum_layout, ensure_zero_padding)
    _multiply(a, b, d, rows, expected_m_for_psum_layout)


def m_grouped_bf16_gemm_nn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    epilogue: object = None,
) -> None:
    """Like the NT form, for a `b` of `[groups, k, n]`."""
    b = _operand("b", b, stored_k_first=True)
    m_grouped_bf16_gemm_nt_contiguous(
        a, b, d, grouped_layout, "", use_psum_layout, ensure_zero_padding, epilogue=epilogue
    )


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    compiled_dims: str = "",
    epilogue: object = None,
) -> None:
    """`d[g] = a[g] @ b[g].T` on the first `masked_m[g]` rows. `expected_m` is only a hint."""
    _refuse_given(epilogue=epilogue)
    _multiply(_operand("a", a), _operand("b", b), d, Masked(masked_m), expected_m)


bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
