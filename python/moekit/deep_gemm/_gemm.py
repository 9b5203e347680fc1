"""The GEMMs. Each writes into `d`.

`compiled_dims` and `disable_ue8m0_cast` have no effect: nothing is compiled at run time, and scales
are used as they are given, as DeepGEMM does on Hopper. An `epilogue` is refused, as it is there.

`b` of a dense or M-grouped GEMM may be FP4, as `per_token_cast_to_fp4` makes it. Its scales must
be powers of two: any other turns its columns of `d` into NaN.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Literal, Protocol

import torch
from torch import Tensor

from .._gemm import gemm, grouped_gemm, k_grouped_gemm
from .._interop import shape_of
from .._types import BLOCK, Groups, Masked, Pair, PrefixSums, RowIds, unpack
from . import _fp4, _scales
from ._settings import get_compile_mode
from .utils.layout import get_mk_alignment_for_contiguous_layout

__all__ = [
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "fp8_m_grouped_gemm_nt_masked",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
]

Recipe = Sequence[int] | None


def _refuse_given(**arguments: object) -> None:
    """For DeepGEMM's arguments that moekit has nothing for."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"deep_gemm: `{name}` is not supported, but got {value!r}")


def _operand(name: str, pair: Pair, stored_k_first: bool = False) -> Pair:
    codes, scales = unpack("deep_gemm", name, pair)
    shape_of("deep_gemm", name, codes, *((2, 3) if stored_k_first else (1, 2, 3)))
    shape_of("deep_gemm", f"{name}.scales", scales, 2, 3)
    return (codes.mT, scales.mT) if stored_k_first else (codes, scales)


def _recipe_of_b(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> Recipe:
    if recipe_a is None and recipe_b is None:
        if recipe is None:
            return None
        if len(recipe) != 3:
            raise ValueError(f"deep_gemm: `recipe` must have 3 sizes, but got {recipe}")
        recipe_a, recipe_b = (recipe[0], recipe[2]), (recipe[1], recipe[2])
    elif recipe is not None or recipe_a is None or recipe_b is None:
        raise ValueError("deep_gemm: give either `recipe`, or both `recipe_a` and `recipe_b`")
    if tuple(recipe_a) != (1, BLOCK):
        raise NotImplementedError(f"deep_gemm: `a`'s scale blocks are 1x128, but got {recipe_a}")
    return recipe_b


def _check_fp8_recipe(b: Pair, recipe_b: Sequence[int]) -> None:
    """moekit reads the recipe off the scales, so one that is given only has to agree."""
    if tuple(recipe_b) not in ((1, BLOCK), (BLOCK, BLOCK)):
        supported = "the scale blocks of an FP8 `b` are 128x128 or 1x128"
        raise NotImplementedError(f"deep_gemm: {supported}, but got {recipe_b}")
    codes, scales = b
    if codes.dim() > 1 and scales.shape[-2:-1] != (-(-codes.shape[-2] // recipe_b[0]),):
        seen = f"{list(scales.shape)} for {list(codes.shape)}"
        raise ValueError(f"deep_gemm: `b` must have scale blocks of {recipe_b}, but got {seen}")


def _with_float_scales(name: str, pair: Pair) -> Pair:
    """Unpacks the scales of FP8 codes if they are packed."""
    codes, scales = pair
    if scales.dtype != torch.int32 or codes.dim() < 2:
        return pair
    mn, k = codes.shape[-2:]
    shape = _scales.shape_for(scales, mn, k, (1, BLOCK))
    if scales.shape[-2:] != shape:
        rule = f"end in {list(shape)} when they are packed"
        raise ValueError(f"deep_gemm: `{name}`'s scales must {rule}, but got {list(scales.shape)}")
    return codes, _scales.to_floats(scales)[..., : -(-k // BLOCK)]


def _multiply(
    a: Pair,
    b: Pair,
    d: Tensor,
    recipe_b: Recipe,
    c: Tensor | None = None,
    rows: Groups | None = None,
    expected_rows: int | None = None,
    alpha: float | None = None,
) -> None:
    # Given None, moekit's GEMMs would write to a new tensor.
    shape_of("deep_gemm", "d", d, 2, 3)
    if _fp4.is_fp4(a[0]):
        raise NotImplementedError(f"deep_gemm: only `b` may be FP4, but `a` is {a[0].dtype}")
    # A tensor would be broadcast against the scales.
    if alpha is not None and not isinstance(alpha, Real):
        raise TypeError(f"deep_gemm: `alpha` must be a number, but got {type(alpha).__name__}")
    if get_compile_mode():
        return
    a = _with_float_scales("a", a)
    if alpha is not None:
        a = a[0], a[1] * alpha
    if _fp4.is_fp4(b[0]):
        _fp4.multiply(a, b, d, recipe_b, c, rows, expected_rows)
        return
    b = _with_float_scales("b", b)
    if recipe_b is not None:
        _check_fp8_recipe(b, recipe_b)
    if rows is None:
        gemm(a, b, c=c, out=d)
    else:
        grouped_gemm(a, b, rows, expected_rows=expected_rows, out=d)


class _Dense(Protocol):
    def __call__(
        self,
        a: Pair,
        b: Pair,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "",
        disable_ue8m0_cast: bool = False,
        alpha: float | None = None,
        epilogue: object = None,
    ) -> None: ...


def _dense(layout: str) -> _Dense:
    def run(
        a: Pair,
        b: Pair,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "",
        disable_ue8m0_cast: bool = False,
        alpha: float | None = None,
        epilogue: object = None,
    ) -> None:
        _refuse_given(epilogue=epilogue)
        a, b = _operand("a", a, layout[0] == "t"), _operand("b", b, layout[1] == "n")
        _multiply(a, b, d, _recipe_of_b(recipe, recipe_a, recipe_b), c, alpha=alpha)

    run.__name__ = run.__qualname__ = f"fp8_fp4_gemm_{layout}"
    a, b = "a.T" if layout[0] == "t" else "a", "b.T" if layout[1] == "t" else "b"
    run.__doc__ = f"`d = (alpha *) {a} @ {b} (+ c)`."
    return run


fp8_gemm_nt = fp8_fp4_gemm_nt = _dense("nt")
fp8_gemm_nn = fp8_fp4_gemm_nn = _dense("nn")
fp8_gemm_tn = fp8_fp4_gemm_tn = _dense("tn")
fp8_gemm_tt = fp8_fp4_gemm_tt = _dense("tt")


def _ids_of_prefix_sums(ends: Tensor, m: int, alignment: int) -> Tensor:
    rows = torch.arange(m, dtype=torch.int32, device=ends.device)
    # The first group that ends after a row has it, unless the row is padding before its start.
    ids = torch.searchsorted(ends, rows, right=True, out_int32=True)
    starts = (torch.nn.functional.pad(ends, (1, 0)) + alignment - 1) // alignment * alignment
    return torch.where(rows < starts[ids], -1, ids)


def _contiguous_rows(
    b: Tensor, d: Tensor, layout: Tensor, use_psum_layout: bool, ensure_zero_padding: bool
) -> Groups:
    if not use_psum_layout:
        return RowIds(layout)
    alignment = get_mk_alignment_for_contiguous_layout()
    # The op itself refuses a layout of the wrong shape.
    if ensure_zero_padding and layout.shape == b.shape[:1]:
        return RowIds(_ids_of_prefix_sums(layout, shape_of("deep_gemm", "d", d, 2)[0], alignment))
    return PrefixSums(layout, alignment)


def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: object = None,
) -> None:
    """`d[row] = a[row] @ b[group].T`, with each row's group or -1 in `grouped_layout`.

    With `use_psum_layout` it holds each group's end instead. The padding between groups is then
    zeroed only with `ensure_zero_padding`, which costs a few small launches.
    """
    _refuse_given(epilogue=epilogue)
    a, b = _operand("a", a), _operand("b", b)
    recipe_b = _recipe_of_b(recipe, recipe_a, recipe_b)
    rows = _contiguous_rows(b[0], d, grouped_layout, use_psum_layout, ensure_zero_padding)
    _multiply(a, b, d, recipe_b, rows=rows, expected_rows=expected_m_for_psum_layout)


def m_grouped_fp8_fp4_gemm_nn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    epilogue: object = None,
) -> None:
    """Like the NT form, for a `b` of `[groups, k, n]`."""
    m_grouped_fp8_fp4_gemm_nt_contiguous(
        a,
        _operand("b", b, stored_k_first=True),
        d,
        grouped_layout,
        recipe,
        recipe_a,
        recipe_b,
        use_psum_layout=use_psum_layout,
        ensure_zero_padding=ensure_zero_padding,
        epilogue=epilogue,
    )


def m_grouped_fp8_fp4_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    epilogue: object = None,
    *,
    enable_overlap: bool = False,
    max_block_n: int | None = None,
    signal: Tensor | None = None,
) -> None:
    """`d[g] = a[g] @ b[g].T` on the first `masked_m[g]` rows. `expected_m` is only a hint.

    The last three arguments are those of SGLang's fork, and are refused.
    """
    _refuse_given(
        epilogue=epilogue,
        enable_overlap=bool(enable_overlap),
        max_block_n=max_block_n,
        signal=signal,
    )
    a, b = _operand("a", a), _operand("b", b)
    recipe_b = _recipe_of_b(recipe, recipe_a, recipe_b)
    _multiply(a, b, d, recipe_b, rows=Masked(masked_m), expected_rows=expected_m)


m_grouped_fp8_gemm_nt_contiguous = m_grouped_fp8_fp4_gemm_nt_contiguous
m_grouped_fp8_gemm_nn_contiguous = m_grouped_fp8_fp4_gemm_nn_contiguous
m_grouped_fp8_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked


class _KGrouped(Protocol):
    def __call__(
        self,
        a: Pair,
        b: Pair,
        d: Tensor,
        ks_cpu: Sequence[int] | None,
        grouped_layout: Tensor,
        c: Tensor | None = None,
        recipe: Sequence[int] = ...,
        compiled_dims: str = "",
        use_psum_layout: bool = False,
        epilogue: object = None,
    ) -> None: ...


def _as_matrix(name: str, pair: Pair, rows: int) -> Pair:
    """The NT form passes its codes flat."""
    codes, scales = pair
    k = scales.shape[-1] * BLOCK
    if codes.numel() != rows * k or not codes.is_contiguous():
        rule = f"be {rows} x {k} contiguous codes"
        raise ValueError(f"deep_gemm: `{name}` must {rule}, but got {list(codes.shape)}")
    return codes.view(rows, k), scales


def _k_grouped(layout: Literal["tn", "nt"]) -> _KGrouped:
    def run(
        a: Pair,
        b: Pair,
        d: Tensor,
        ks_cpu: Sequence[int] | None,
        grouped_layout: Tensor,
        c: Tensor | None = None,
        recipe: Sequence[int] = (1, 1, BLOCK),
        compiled_dims: str = "",
        use_psum_layout: bool = False,
        epilogue: object = None,
    ) -> None:
        """One product for each part of `k`. `grouped_layout` is `ks_cpu` on the device."""
        _refuse_given(use_psum_layout=bool(use_psum_layout), epilogue=epilogue)
        if tuple(recipe) != (1, 1, BLOCK):
            rule = "the `recipe` of a k-grouped GEMM is (1, 1, 128)"
            raise NotImplementedError(f"deep_gemm: {rule}, but got {recipe}")
        a, b = _operand("a", a), _operand("b", b)
        groups, m, n = shape_of("deep_gemm", "d", d, 3)
        if layout == "nt":
            a, b = _as_matrix("a", a, m), _as_matrix("b", b, n)
        k = a[0].shape[-1 if layout == "nt" else 0]
        if ks_cpu and (
            len(ks_cpu) != groups
            or sum(ks_cpu) != k
            or any(part < 0 or part % BLOCK for part in ks_cpu)
        ):
            rule = f"be {groups} multiples of {BLOCK} that add up to {k}"
            raise ValueError(f"deep_gemm: `ks_cpu` must {rule}, but got {list(ks_cpu)}")
        if not get_compile_mode():
            k_grouped_gemm(a, b, grouped_layout, layout=layout, c=c, out=d)

    run.__name__ = run.__qualname__ = f"k_grouped_fp8_gemm_{layout}_contiguous"
    return run


k_grouped_fp8_gemm_nt_contiguous = _k_grouped("nt")
k_grouped_fp8_gemm_tn_contiguous = _k_grouped("tn")
