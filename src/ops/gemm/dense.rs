//! The dense GEMM.

use super::{
    Addend, BoundGemm, BoundSplit, GemmLayout, GemmOp, Matrices, Problem, ScaleRecipe, Split,
};
use crate::bind::Binder;
use crate::format::Fp8;
use crate::plan::Checked;
use crate::{DType, Op, Result, View, ViewMut};

/// `out[m, n] = a[m, k] * b[n, k]^T (+ c)`, on block-scaled FP8.
///
/// Each 128 of `k` is summed on its own, scaled and added in FP32, and the total is rounded once.
/// `m` is any size; `n` and `k` are multiples of 16. Rows of `out`, of `c`, and of an operand stored
/// with `k` last may have any stride that keeps them aligned to 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gemm(Problem);

impl Gemm {
    /// The layout is [`GemmLayout::Nt`], the recipe [`ScaleRecipe::RowByTile`], the output BF16.
    pub fn new(m: usize, n: usize, k: usize) -> Self {
        Self(Problem::new(Split::None, 1, m, n, k))
    }

    /// How `a` and `b` are stored.
    #[must_use]
    pub fn layout(self, layout: GemmLayout) -> Self {
        Self(Problem { layout, ..self.0 })
    }

    /// Their scale blocks.
    #[must_use]
    pub fn recipe(self, recipe: ScaleRecipe) -> Self {
        Self(Problem { recipe, ..self.0 })
    }

    /// The type of `out` and `c`: [`DType::Bf16`] or [`DType::F32`].
    #[must_use]
    pub fn output(self, output: DType) -> Self {
        Self(Problem { output, ..self.0 })
    }
}

/// The operands of a [`Gemm`].
#[derive(Debug)]
pub struct GemmArgs<'a>(Matrices<'a>);

impl<'a> GemmArgs<'a> {
    /// Overwrites `out` with the product.
    pub fn new(a: Fp8<View<'a>>, b: Fp8<View<'a>>, out: ViewMut<'a>) -> Self {
        Self(Matrices { a, b, out, addend: Addend::None })
    }

    /// Adds the product to what `out` holds.
    #[must_use]
    pub fn accumulate(self) -> Self {
        Self(Matrices { addend: Addend::Output, ..self.0 })
    }

    /// Adds the product to `c`, which has the type and shape of `out`.
    #[must_use]
    pub fn addend(self, c: View<'a>) -> Self {
        Self(Matrices { addend: Addend::Other(c), ..self.0 })
    }
}

impl Op for Gemm {
    const NAME: &'static str = "gemm";
    type Args<'a> = GemmArgs<'a>;
}

impl Checked for Gemm {
    type Bound = BoundGemm;

    fn validate(&self) -> Result<()> {
        self.0.validate(Self::NAME)
    }

    fn bind(&self, mut args: GemmArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundGemm> {
        self.0.bind(&mut args.0, BoundSplit::None, binder)
    }
}

impl GemmOp for Gemm {
    fn problem(&self) -> &Problem {
        &self.0
    }
}
