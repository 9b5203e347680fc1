//! The GEMM whose rows are divided among experts.

use super::{Addend, BoundGemm, BoundSplit, GemmLayout, GemmOp, Matrices, Problem, Split};
use crate::bind::Binder;
use crate::error::require;
use crate::format::Fp8;
use crate::ops::{GroupRows, Grouping};
use crate::plan::Checked;
use crate::{DType, Op, Result, View, ViewMut};

/// A [`Gemm`](crate::ops::Gemm) in which each row of `a` is multiplied by its own group's `b`.
///
/// `b` is `[groups, n, k]` with 128x128 scales. `a` is `[m, k]` with 1x128 scales and `out` is
/// `[m, n]`; with [`Grouping::Masked`] both have a leading axis of `groups`. Rows of no group cost
/// no time, and may hold anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupedGemm {
    problem: Problem,
    grouping: Grouping,
}

impl GroupedGemm {
    /// The layout is [`GemmLayout::Nt`] and the output BF16.
    pub fn new(grouping: Grouping, groups: usize, m: usize, n: usize, k: usize) -> Self {
        Self { problem: Problem::new(Split::Rows(grouping), groups, m, n, k), grouping }
    }

    /// [`GemmLayout::Nt`], or [`GemmLayout::Nn`] for a `b` of `[groups, k, n]`.
    #[must_use]
    pub fn layout(mut self, layout: GemmLayout) -> Self {
        self.problem.layout = layout;
        self
    }

    /// The type of `out`: [`DType::Bf16`] or [`DType::F32`].
    #[must_use]
    pub fn output(mut self, output: DType) -> Self {
        self.problem.output = output;
        self
    }

    /// The usual number of rows in a group that has any. It only guides the choice of kernel.
    /// Without it, all `m` rows are taken to be in use.
    #[must_use]
    pub fn expected_rows(mut self, rows: usize) -> Self {
        self.problem.expected_rows = Some(rows);
        self
    }
}

/// The operands of a [`GroupedGemm`].
#[derive(Debug)]
pub struct GroupedGemmArgs<'a> {
    matrices: Matrices<'a>,
    rows: GroupRows<'a>,
}

impl<'a> GroupedGemmArgs<'a> {
    /// `rows` must be of the planned [`Grouping`].
    pub fn new(a: Fp8<View<'a>>, b: Fp8<View<'a>>, rows: GroupRows<'a>, out: ViewMut<'a>) -> Self {
        Self { matrices: Matrices { a, b, out, addend: Addend::None }, rows }
    }
}

impl Op for GroupedGemm {
    const NAME: &'static str = "grouped_gemm";
    type Args<'a> = GroupedGemmArgs<'a>;
}

impl Checked for GroupedGemm {
    type Bound = BoundGemm;

    fn validate(&self) -> Result<()> {
        let Problem { groups, m, layout, .. } = self.problem;
        require!(!layout.a_is_k_first(), Self::NAME, "layout", "be Nt or Nn", layout);
        self.grouping.validate(Self::NAME, groups, m)?;
        self.problem.validate(Self::NAME)
    }

    fn bind(&self, mut args: GroupedGemmArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundGemm> {
        let rows = self.grouping.bind(args.rows, self.problem.groups, self.problem.m, binder)?;
        self.problem.bind(&mut args.matrices, BoundSplit::Rows(rows), binder)
    }
}

impl GemmOp for GroupedGemm {
    fn problem(&self) -> &Problem {
        &self.problem
    }
}
