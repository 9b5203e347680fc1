//! The GEMM of block-scaled FP8 activations and MXFP4 weights, dense and M-grouped.

use super::gemm::{bind_output, validate_product};
use super::{ALIGNMENT, MxSpec, Plane, STEP_SCALES};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::format::{Fp8, Fp8Operand, Mx, MxLayout, ScaleBlock};
use crate::ops::batch::Batch;
use crate::ops::grouping::BoundGroups;
use crate::ops::{GroupRows, Grouping};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result, View, ViewMut};

/// `out = a * b^T` for FP8 `a` with 1x128 scales and MXFP4 `b`, summed in FP32 and rounded to BF16.
///
/// `a` is `[m, k]` with [`ScaleBlock::Row`] scales of any value, `b` is `[n, k]` and `out` is
/// `[m, n]`. `n` is a multiple of 16, and `k` a positive multiple of 128. Rows of codes and of `out`
/// are aligned to 16 bytes, and rows of `b`'s plain scales to 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fp8Fp4Gemm {
    pub(crate) m: usize,
    pub(crate) b: MxSpec,
    pub(crate) grouping: Option<Grouping>,
    pub(crate) expected_rows: Option<usize>,
    pub(crate) fp8_tensor_cores: bool,
}

impl Fp8Fp4Gemm {
    /// `b` is in [`MxLayout::RowMajor`], as checkpoints store it.
    pub fn new(m: usize, n: usize, k: usize) -> Self {
        let b = MxSpec::new(DType::E2M1, n, k, MxLayout::RowMajor);
        Self { m, b, grouping: None, expected_rows: None, fp8_tensor_cores: false }
    }

    /// The layout of `b`: [`MxLayout::RowMajor`] or [`MxLayout::ShuffledB`].
    #[must_use]
    pub fn b_layout(mut self, layout: MxLayout) -> Self {
        self.b.layout = layout;
        self
    }

    /// Multiplies each row of `a` by its own group's matrix of `b`, which is then
    /// `[groups, n, k]`. With [`Grouping::Masked`], `a` and `out` have that leading axis too. Rows
    /// of no group cost no time, and may hold anything.
    #[must_use]
    pub fn grouped(mut self, grouping: Grouping, groups: usize) -> Self {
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

    /// Whether Hopper multiplies on its FP8 tensor cores, which is faster. Other devices ignore it.
    ///
    /// It is off by default, and then every sum has the precision of FP32. With it on, no value is
    /// rounded either, but each 128 of `k` is summed with about 14 bits, as in
    /// [`Gemm`](crate::ops::Gemm). A result may then be off by 2^-8 of the root of the sum of its
    /// squared products.
    #[must_use]
    pub fn fp8_tensor_cores(mut self, enabled: bool) -> Self {
        self.fp8_tensor_cores = enabled;
        self
    }

    pub(crate) fn a(&self) -> Batch {
        let matrices = self.b.matrices.filter(|_| self.grouping == Some(Grouping::Masked));
        Batch { matrices, rows: self.m, columns: self.b.k }
    }
}

/// The operands of an [`Fp8Fp4Gemm`].
#[derive(Debug)]
pub struct Fp8Fp4GemmArgs<'a> {
    a: Fp8<View<'a>>,
    b: Mx<View<'a>>,
    out: ViewMut<'a>,
    rows: Option<GroupRows<'a>>,
}

impl<'a> Fp8Fp4GemmArgs<'a> {
    /// A grouped GEMM needs [`Fp8Fp4GemmArgs::rows`] as well.
    pub fn new(a: Fp8<View<'a>>, b: Mx<View<'a>>, out: ViewMut<'a>) -> Self {
        Self { a, b, out, rows: None }
    }

    /// The rows of each group, in the form of the planned [`Grouping`].
    #[must_use]
    pub fn rows(mut self, rows: GroupRows<'a>) -> Self {
        self.rows = Some(rows);
        self
    }
}

/// `a` and `out` have three axes, the first of one index unless each group has its own matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BoundFp8Fp4Gemm {
    pub a: Fp8Operand,
    pub b: Mx<Plane>,
    pub out: Operand,
    pub rows: Option<BoundGroups>,
}

impl Op for Fp8Fp4Gemm {
    const NAME: &'static str = "fp8_fp4_gemm";
    type Args<'a> = Fp8Fp4GemmArgs<'a>;
}

impl Checked for Fp8Fp4Gemm {
    type Bound = BoundFp8Fp4Gemm;

    fn validate(&self) -> Result<()> {
        let layout = self.b.layout;
        let known = matches!(layout, MxLayout::RowMajor | MxLayout::ShuffledB);
        require!(known, Self::NAME, "b_layout", "be RowMajor or ShuffledB", layout);
        validate_product(Self::NAME, self.m, &self.b, self.grouping)
    }

    fn bind(&self, args: Fp8Fp4GemmArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundFp8Fp4Gemm> {
        let batch = self.a();
        let (out, rows) = bind_output(batch, &self.b, self.grouping, args.out, args.rows, binder)?;
        let shape = batch.shape();
        let codes = Expected::rows(DType::E4M3, batch.given(&shape), ALIGNMENT);
        let a = binder.read_fp8("a", args.a, ScaleBlock::Row, codes)?;
        Ok(BoundFp8Fp4Gemm {
            a: Fp8::new(a.codes.with_rank(3), a.scales.with_rank(3), a.block),
            b: self.b.read_aligned("b", args.b, STEP_SCALES, binder)?,
            out,
            rows,
        })
    }
}
