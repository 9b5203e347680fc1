//! The GEMM whose inner axis is divided among experts.

use super::{
    Addend, BoundGemm, BoundSplit, GemmLayout, GemmOp, Matrices, Problem, ScaleRecipe, Split,
};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::format::{BLOCK, Fp8};
use crate::plan::Checked;
use crate::{DType, Op, Result, View, ViewMut};

/// The experts' weight gradients: one [`Gemm`](crate::ops::Gemm) with [`ScaleRecipe::RowByRow`] for
/// each group, over consecutive parts of `k`. `out` is `[groups, m, n]`.
///
/// `k` and each group's part are multiples of 128. A part that is not is rounded down, and parts are
/// cut off where they add up to `k`. The product of an empty group is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KGroupedGemm(Problem);

impl KGroupedGemm {
    /// `k` is the total. The layout is [`GemmLayout::Tn`] and the output FP32.
    pub fn new(groups: usize, m: usize, n: usize, k: usize) -> Self {
        let (layout, recipe, output) = (GemmLayout::Tn, ScaleRecipe::RowByRow, DType::F32);
        Self(Problem { layout, recipe, output, ..Problem::new(Split::Depth, groups, m, n, k) })
    }

    /// [`GemmLayout::Tn`] or [`GemmLayout::Nt`]. With the latter, the scales are those of one
    /// `[m, k]` matrix, but the memory of the contiguous `[m, k]` codes holds each group's
    /// `[m, part]` matrix in turn, as in DeepGEMM; and likewise for `b`.
    #[must_use]
    pub fn layout(self, layout: GemmLayout) -> Self {
        Self(Problem { layout, ..self.0 })
    }

    /// The type of `out` and `c`: [`DType::Bf16`] or [`DType::F32`].
    #[must_use]
    pub fn output(self, output: DType) -> Self {
        Self(Problem { output, ..self.0 })
    }
}

/// The operands of a [`KGroupedGemm`].
#[derive(Debug)]
pub struct KGroupedGemmArgs<'a> {
    matrices: Matrices<'a>,
    parts: View<'a>,
}

impl<'a> KGroupedGemmArgs<'a> {
    /// Overwrites `out`. `parts` is each group's share of `k`: [`DType::I32`], `[groups]`.
    pub fn new(a: Fp8<View<'a>>, b: Fp8<View<'a>>, parts: View<'a>, out: ViewMut<'a>) -> Self {
        Self { matrices: Matrices { a, b, out, addend: Addend::None }, parts }
    }

    /// Adds the products to what `out` holds.
    #[must_use]
    pub fn accumulate(mut self) -> Self {
        self.matrices.addend = Addend::Output;
        self
    }

    /// Adds the products to `c`, which has the type and shape of `out`.
    #[must_use]
    pub fn addend(mut self, c: View<'a>) -> Self {
        self.matrices.addend = Addend::Other(c);
        self
    }
}

impl Op for KGroupedGemm {
    const NAME: &'static str = "k_grouped_gemm";
    type Args<'a> = KGroupedGemmArgs<'a>;
}

impl Checked for KGroupedGemm {
    type Bound = BoundGemm;

    fn validate(&self) -> Result<()> {
        let Problem { k, layout, .. } = self.0;
        let known = matches!(layout, GemmLayout::Tn | GemmLayout::Nt);
        require!(known, Self::NAME, "layout", "be Tn or Nt", layout);
        require!(k.is_multiple_of(BLOCK), Self::NAME, "k", "be a multiple of {BLOCK}", k);
        self.0.validate(Self::NAME)
    }

    fn bind(&self, mut args: KGroupedGemmArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundGemm> {
        let parts =
            binder.read("parts", args.parts, Expected::dense(DType::I32, &[self.0.groups]))?;
        self.0.bind(&mut args.matrices, BoundSplit::Depth(parts), binder)
    }
}

impl GemmOp for KGroupedGemm {
    fn problem(&self) -> &Problem {
        &self.0
    }
}
