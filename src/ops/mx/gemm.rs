//! The MX GEMM, dense and M-grouped.

use super::{ALIGNMENT, MxSpec, Plane, STEP_SCALES};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::format::{MX_STEP, Mx, MxLayout};
use crate::ops::batch::Batch;
use crate::ops::grouping::BoundGroups;
use crate::ops::{GroupRows, Grouping, check_dtype, check_sizes};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result, View, ViewMut};

/// `out = a * b^T` for MXFP8 `a` and MXFP8 or MXFP4 `b`, summed in FP32 and rounded to BF16.
///
/// `a` is `[m, k]`, `b` is `[n, k]` in [`MxLayout::ShuffledB`], and `out` is `[m, n]` with rows
/// aligned to 16 bytes. `n` is a multiple of 16, and `k` a positive multiple of 128: shuffled
/// layouts pad any other `k` to that. Rows of plain scales are aligned to 4 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MxGemm {
    pub(crate) a: MxSpec,
    pub(crate) b: MxSpec,
    pub(crate) grouping: Option<Grouping>,
    pub(crate) expected_rows: Option<usize>,
}

impl MxGemm {
    /// `weights` is the type of `b`'s codes: E4M3 for a8w8, or E2M1 for a8w4. `a` is in
    /// [`MxLayout::ShuffledScales`].
    pub fn new(weights: DType, m: usize, n: usize, k: usize) -> Self {
        let a = MxSpec::new(DType::E4M3, m, k, MxLayout::ShuffledScales);
        let b = MxSpec::new(weights, n, k, MxLayout::ShuffledB);
        Self { a, b, grouping: None, expected_rows: None }
    }

    /// The layout of `a`: any but [`MxLayout::ShuffledB`]. A GPU reads the plain scales of
    /// [`MxLayout::RowMajor`] four bytes at a time, so prefer another.
    #[must_use]
    pub fn a_layout(mut self, layout: MxLayout) -> Self {
        self.a.layout = layout;
        self
    }

    /// Multiplies each row of `a` by its own group's matrix of `b`, which is then
    /// `[groups, n, k]`. With [`Grouping::Masked`], `a` and `out` have that leading axis too. Groups
    /// may start at any row in every layout. Rows of no group cost no time, and may hold anything.
    #[must_use]
    pub fn grouped(mut self, grouping: Grouping, groups: usize) -> Self {
        self.a.matrices = (grouping == Grouping::Masked).then_some(groups);
        self.b.matrices = Some(groups);
        self.grouping = Some(grouping);
        self
    }

    /// The usual number of rows in a group that has any. It only guides the choice of kernel.
    /// Without it, all `m` rows are taken to be in use.
    #[must_use]
    pub fn expected_rows(mut self, rows: usize) -> Self {
        self.expected_rows = Some(rows);
        self
    }
}

/// The operands of an [`MxGemm`].
#[derive(Debug)]
pub struct MxGemmArgs<'a> {
    a: Mx<View<'a>>,
    b: Mx<View<'a>>,
    out: ViewMut<'a>,
    rows: Option<GroupRows<'a>>,
}

impl<'a> MxGemmArgs<'a> {
    /// A grouped GEMM needs [`MxGemmArgs::rows`] as well.
    pub fn new(a: Mx<View<'a>>, b: Mx<View<'a>>, out: ViewMut<'a>) -> Self {
        Self { a, b, out, rows: None }
    }

    /// The rows of each group, in the form of the planned [`Grouping`].
    #[must_use]
    pub fn rows(mut self, rows: GroupRows<'a>) -> Self {
        self.rows = Some(rows);
        self
    }
}

/// `out` has three axes, like `a`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BoundMxGemm {
    pub a: Mx<Plane>,
    pub b: Mx<Plane>,
    pub out: Operand,
    pub rows: Option<BoundGroups>,
}

impl Op for MxGemm {
    const NAME: &'static str = "mx_gemm";
    type Args<'a> = MxGemmArgs<'a>;
}

impl Checked for MxGemm {
    type Bound = BoundMxGemm;

    fn validate(&self) -> Result<()> {
        const OP: &str = MxGemm::NAME;
        validate_product(OP, self.a.rows, &self.b, self.grouping)?;
        check_dtype(OP, "weights", self.b.codes, &[DType::E4M3, DType::E2M1])?;
        let layout = self.a.layout;
        require!(layout != MxLayout::ShuffledB, OP, "a_layout", "not be that of weights", layout);
        Ok(())
    }

    fn bind(&self, args: MxGemmArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundMxGemm> {
        let (out, rows) =
            bind_output(self.a.batch(), &self.b, self.grouping, args.out, args.rows, binder)?;
        Ok(BoundMxGemm {
            a: self.a.read_aligned("a", args.a, STEP_SCALES, binder)?,
            b: self.b.read("b", args.b, binder)?,
            out,
            rows,
        })
    }
}

/// Checks the sizes of a product of `m` rows with the MX weights `b`.
pub(super) fn validate_product(
    op: &'static str,
    m: usize,
    b: &MxSpec,
    grouping: Option<Grouping>,
) -> Result<()> {
    let (n, k) = (b.rows, b.k);
    check_sizes(op, &[("m", m), ("n", n), ("k", k)])?;
    let tile = MxLayout::ShuffledB.code_tile().rows;
    require!(n.is_multiple_of(tile), op, "n", "be a multiple of {tile}", n);
    let steps = k > 0 && k.is_multiple_of(MX_STEP);
    require!(steps, op, "k", "be a positive multiple of {MX_STEP}, to which shuffling pads it", k);
    grouping.map_or(Ok(()), |grouping| grouping.validate(op, b.count(), m))
}

/// Checks the output of `a * b^T`, which gets three axes, and the groups of its rows.
pub(super) fn bind_output(
    a: Batch,
    b: &MxSpec,
    grouping: Option<Grouping>,
    out: ViewMut<'_>,
    rows: Option<GroupRows<'_>>,
    binder: &mut Binder<'_>,
) -> Result<(Operand, Option<BoundGroups>)> {
    let rows = Grouping::bind_optional(grouping, rows, b.count(), a.rows, binder)?;
    let shape = [a.count(), a.rows, b.rows];
    let expected = Expected::rows(DType::Bf16, a.given(&shape), ALIGNMENT);
    Ok((binder.write("out", out, expected)?.with_rank(3), rows))
}
