//! Block-scaled FP8 GEMMs. The three descriptors reduce to one [`Problem`], so a backend implements
//! them once.

pub(super) mod dense;
pub(super) mod k_grouped;
pub(super) mod m_grouped;

use super::grouping::BoundGroups;
use super::{Grouping, check_dtype, check_sizes};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::format::{Fp8, Fp8Operand, ScaleBlock};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result, View, ViewMut};

/// The multiple that `n` and `k` are of, and the bytes that rows along them are aligned to.
const ALIGNMENT: usize = 16;

/// How the operands of a GEMM are stored. Tensor cores read [`GemmLayout::Nt`]; for the others, a
/// GPU first transposes into the workspace.
///
/// Scale blocks run along `k`, so an operand that is stored with `k` first has
/// [`ScaleBlock::Column`] where it would otherwise have [`ScaleBlock::Row`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GemmLayout {
    /// `a` is `[m, k]` and `b` is `[n, k]`.
    #[default]
    Nt,
    /// `a` is `[m, k]` and `b` is `[k, n]`.
    Nn,
    /// `a` is `[k, m]` and `b` is `[k, n]`.
    Tn,
    /// `a` is `[k, m]` and `b` is `[n, k]`.
    Tt,
}

impl GemmLayout {
    pub(crate) fn a_is_k_first(self) -> bool {
        matches!(self, Self::Tn | Self::Tt)
    }

    pub(crate) fn b_is_k_first(self) -> bool {
        matches!(self, Self::Nn | Self::Tn)
    }
}

/// The scale blocks of a GEMM's operands, as 1 or 128 rows of `m` or `n` by 128 of `k`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleRecipe {
    /// 1x128 by 128x128: activations by weights.
    #[default]
    RowByTile,
    /// 1x128 by 1x128: weight gradients.
    RowByRow,
}

/// Which axis the groups divide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Split {
    None,
    Rows(Grouping),
    Depth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub split: Split,
    pub groups: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub layout: GemmLayout,
    pub recipe: ScaleRecipe,
    pub output: DType,
    /// The caller's guess at the rows of one group.
    pub expected_rows: Option<usize>,
}

pub(crate) trait GemmOp: Op + Checked<Bound = BoundGemm> {
    fn problem(&self) -> &Problem;
}

/// Operands with three axes each, the first of one index unless each group has its own matrix.
/// `a` is `[_, m, k]` and `b` is `[_, n, k]` however they are stored; `out` and `c` are `[_, m, n]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BoundGemm {
    pub a: Fp8Operand,
    pub b: Fp8Operand,
    pub out: Operand,
    /// Equal to `out` when accumulating in place.
    pub c: Option<Operand>,
    pub split: BoundSplit,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum BoundSplit {
    None,
    Rows(BoundGroups),
    /// Each group's share of `k`.
    Depth(Operand),
}

/// What the product is added to.
#[derive(Debug)]
enum Addend<'a> {
    None,
    Output,
    Other(View<'a>),
}

/// The operands that every GEMM has.
#[derive(Debug)]
struct Matrices<'a> {
    a: Fp8<View<'a>>,
    b: Fp8<View<'a>>,
    out: ViewMut<'a>,
    addend: Addend<'a>,
}

impl Problem {
    pub fn new(split: Split, groups: usize, m: usize, n: usize, k: usize) -> Self {
        let (layout, recipe) = Default::default();
        Self { split, groups, m, n, k, layout, recipe, output: DType::Bf16, expected_rows: None }
    }

    fn validate(&self, op: &'static str) -> Result<()> {
        check_sizes(op, &[("groups", self.groups), ("m", self.m), ("n", self.n), ("k", self.k)])?;
        for (name, size) in [("n", self.n), ("k", self.k)] {
            require!(
                size.is_multiple_of(ALIGNMENT),
                op,
                name,
                "be a multiple of {ALIGNMENT}",
                size
            );
        }
        check_dtype(op, "output", self.output, &[DType::Bf16, DType::F32])
    }

    /// The number of matrices in `a`, `b` and `out`, for those that have a group axis.
    pub fn matrices(&self) -> [Option<usize>; 3] {
        let each = Some(self.groups);
        match self.split {
            Split::None => [None; 3],
            Split::Rows(Grouping::Masked) => [each; 3],
            Split::Rows(_) => [None, each, None],
            Split::Depth => [None, None, each],
        }
    }

    fn bind(
        &self,
        given: &mut Matrices<'_>,
        split: BoundSplit,
        binder: &mut Binder<'_>,
    ) -> Result<BoundGemm> {
        let [in_a, in_b, in_out] = self.matrices();
        let b_block = match self.recipe {
            ScaleRecipe::RowByTile => ScaleBlock::Tile,
            ScaleRecipe::RowByRow => ScaleBlock::Row,
        };
        let (a_k_first, b_k_first) = (self.layout.a_is_k_first(), self.layout.b_is_k_first());
        let a = Input { name: "a", matrices: in_a, rows: self.m, block: ScaleBlock::Row };
        let b = Input { name: "b", matrices: in_b, rows: self.n, block: b_block };
        self.check_input(a, &mut given.a, a_k_first, binder)?;
        self.check_input(b, &mut given.b, b_k_first, binder)?;

        let shape = [in_out.unwrap_or(1), self.m, self.n];
        let expected =
            Expected::rows(self.output, &shape[usize::from(in_out.is_none())..], ALIGNMENT);
        binder.check("out", &mut given.out.0, expected)?;
        let c = match &mut given.addend {
            Addend::None => None,
            Addend::Output => Some(&given.out.0.operand),
            Addend::Other(c) => {
                binder.check("c", c, expected)?;
                Some(&c.operand)
            }
        };
        let k_last = |Fp8 { codes, scales, .. }: &Fp8<View<'_>>, k_first, block| {
            Fp8::new(codes.operand.matrices(k_first), scales.operand.matrices(k_first), block)
        };
        Ok(BoundGemm {
            a: k_last(&given.a, a_k_first, ScaleBlock::Row),
            b: k_last(&given.b, b_k_first, b_block),
            out: given.out.0.operand.matrices(false),
            c: c.map(|c| c.matrices(false)),
            split,
        })
    }

    fn check_input(
        &self,
        Input { name, matrices, rows, block }: Input,
        given: &mut Fp8<View<'_>>,
        k_first: bool,
        binder: &mut Binder<'_>,
    ) -> Result<()> {
        let (count, skip) = (matrices.unwrap_or(1), usize::from(matrices.is_none()));
        let (shape, stored_block) = match k_first {
            false => ([count, rows, self.k], block),
            true => ([count, self.k, rows], block.transposed()),
        };
        let expected =
            Expected::rows(DType::E4M3, &shape[skip..], if k_first { 1 } else { ALIGNMENT });
        binder.check_fp8(name, given, stored_block, expected)?;
        if self.split == Split::Depth && !k_first {
            require!(given.codes.operand.is_dense(), binder.op, name, "be contiguous", given.codes);
        }
        Ok(())
    }
}

/// What is expected of `a` or `b`, were it stored with `k` last.
struct Input {
    name: &'static str,
    matrices: Option<usize>,
    rows: usize,
    block: ScaleBlock,
}
