//! The GEMM of BF16 activations and weight-only weights, dense and M-grouped.

use super::{ALIGNMENT, Encoding};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::format::WeightOnly;
use crate::ops::batch::{Batch, FLOATS};
use crate::ops::grouping::BoundGroups;
use crate::ops::layer::Scaling;
use crate::ops::{GroupRows, Grouping, WeightFormat, check_dtype, check_sizes};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Error, Op, Result, View, ViewMut};

/// `out = a * b^T` for BF16 `a` and [`WeightOnly`] weights `b`, summed in FP32 and rounded to BF16.
///
/// `a` is `[m, k]`, `b` is `[n, k]` and `out` is `[m, n]`. `n` is a multiple of 16, and `k` a positive
/// multiple of 16, or of 32 for 4-bit codes. Rows of `out` are aligned to 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightOnlyGemm {
    pub(crate) format: WeightFormat,
    pub(crate) m: usize,
    pub(crate) b: Batch,
    pub(crate) input: DType,
    pub(crate) grouping: Option<Grouping>,
    pub(crate) expected_rows: Option<usize>,
    pub(crate) output: DType,
}

impl WeightOnlyGemm {
    /// `format` is [`Bf16`](WeightFormat::Bf16), [`Fp8Row`](WeightFormat::Fp8Row),
    /// [`Nvfp4`](WeightFormat::Nvfp4) or [`Int4`](WeightFormat::Int4).
    pub fn new(format: WeightFormat, m: usize, n: usize, k: usize) -> Self {
        let (b, input, output) = (Batch::new(n, k), DType::Bf16, DType::Bf16);
        Self { format, m, b, input, grouping: None, expected_rows: None, output }
    }

    /// The type of `a`: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`]. Its values are rounded to
    /// BF16 before they are multiplied.
    #[must_use]
    pub fn input(self, input: DType) -> Self {
        Self { input, ..self }
    }

    /// The type of `out`: [`DType::Bf16`] or [`DType::F32`].
    #[must_use]
    pub fn output(self, output: DType) -> Self {
        Self { output, ..self }
    }

    /// Multiplies each row of `a` by its own group's matrix of `b`, which is then
    /// `[groups, n, k]`. With [`Grouping::Masked`], `a` and `out` have that leading axis too. Rows
    /// of no group cost no time, and may hold anything.
    #[must_use]
    pub fn grouped(mut self, grouping: Grouping, groups: usize) -> Self {
        self.b.matrices = Some(groups);
        Self { grouping: Some(grouping), ..self }
    }

    /// The usual number of rows in a group that has any. It only guides the choice of kernel.
    /// Without it, all `m` rows are taken to be in use.
    #[must_use]
    pub fn expected_rows(self, rows: usize) -> Self {
        Self { expected_rows: Some(rows), ..self }
    }

    pub(crate) fn a(&self) -> Batch {
        let matrices = self.b.matrices.filter(|_| self.grouping == Some(Grouping::Masked));
        Batch { matrices, rows: self.m, columns: self.b.columns }
    }

    pub(crate) fn encoding(&self) -> Result<Encoding> {
        match self.format.scaling() {
            Scaling::WeightOnly(encoding) => Ok(encoding),
            Scaling::Tile | Scaling::Mx(_) => {
                Err(Error::invalid(Self::NAME, "format", "be a weight-only format", self.format))
            }
        }
    }
}

/// The operands of a [`WeightOnlyGemm`].
#[derive(Debug)]
pub struct WeightOnlyGemmArgs<'a> {
    a: View<'a>,
    b: WeightOnly<View<'a>>,
    out: ViewMut<'a>,
    rows: Option<GroupRows<'a>>,
}

impl<'a> WeightOnlyGemmArgs<'a> {
    /// A grouped GEMM needs [`WeightOnlyGemmArgs::rows`] as well.
    pub fn new(a: View<'a>, b: WeightOnly<View<'a>>, out: ViewMut<'a>) -> Self {
        Self { a, b, out, rows: None }
    }

    /// The rows of each group, in the form of the planned [`Grouping`].
    #[must_use]
    pub fn rows(self, rows: GroupRows<'a>) -> Self {
        Self { rows: Some(rows), ..self }
    }
}

/// Every tensor has three axes. For `a` and `out`, the first has one index unless each group has its
/// own matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BoundWeightOnlyGemm {
    pub a: Operand,
    pub b: WeightOnly<Operand>,
    pub out: Operand,
    pub rows: Option<BoundGroups>,
}

impl Op for WeightOnlyGemm {
    const NAME: &'static str = "weight_only_gemm";
    type Args<'a> = WeightOnlyGemmArgs<'a>;
}

impl Checked for WeightOnlyGemm {
    type Bound = BoundWeightOnlyGemm;

    fn validate(&self) -> Result<()> {
        const OP: &str = WeightOnlyGemm::NAME;
        let (n, k, multiple) = (self.b.rows, self.b.columns, self.encoding()?.k_multiple());
        check_sizes(OP, &[("m", self.m), ("n", n), ("k", k)])?;
        require!(n.is_multiple_of(16), OP, "n", "be a multiple of 16", n);
        let whole = k > 0 && k.is_multiple_of(multiple);
        require!(whole, OP, "k", "be a positive multiple of {multiple}", k);
        check_dtype(OP, "input", self.input, FLOATS)?;
        check_dtype(OP, "output", self.output, &[DType::Bf16, DType::F32])?;
        self.grouping.map_or(Ok(()), |grouping| grouping.validate(OP, self.b.count(), self.m))
    }

    fn bind(&self, args: WeightOnlyGemmArgs<'_>, binder: &mut Binder<'_>) -> Result<Self::Bound> {
        let (a, groups) = (self.a(), self.b.count());
        let shape = [a.count(), a.rows, self.b.rows];
        let out = Expected::rows(self.output, a.given(&shape), ALIGNMENT);
        Ok(BoundWeightOnlyGemm {
            rows: Grouping::bind_optional(self.grouping, args.rows, groups, a.rows, binder)?,
            out: binder.write("out", args.out, out)?.with_rank(3),
            a: a.bind("a", args.a, self.input, binder)?,
            b: self.encoding()?.bind("b", args.b, self.b, binder)?.map(|part| part.with_rank(3)),
        })
    }
}
