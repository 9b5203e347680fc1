//! The GEMMs on MX weights.

use std::ops::Range;

use super::Row;
use crate::backend::cpu::Workers;
use crate::backend::cpu::gemm::Source;
use crate::backend::cpu::tiles::{self, Product};
use crate::format::{Fp8Operand, MX_BLOCK, Mx};
use crate::ops::batch::Batch;
use crate::ops::grouping::BoundGroups;
use crate::ops::mx::Plane;
use crate::ops::mx::fp8_fp4::BoundFp8Fp4Gemm;
use crate::ops::mx::gemm::BoundMxGemm;
use crate::ops::{Fp8Fp4Gemm, MxGemm};
use crate::tensor::Operand;
use crate::{DType, Result};

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn mx(op: &MxGemm, bound: &BoundMxGemm, workers: &Workers<'_>) -> Result<()> {
    let (a, b) = (Factor::Mx(&bound.a, op.a.codes), Factor::Mx(&bound.b, op.b.codes));
    // SAFETY: the caller's promise.
    unsafe { multiply([a, b], op.a.batch(), &bound.out, bound.rows.as_ref(), workers) }
}

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn fp8_fp4(
    op: &Fp8Fp4Gemm,
    bound: &BoundFp8Fp4Gemm,
    workers: &Workers<'_>,
) -> Result<()> {
    let (a, b) = (Factor::Fp8(&bound.a), Factor::Mx(&bound.b, op.b.codes));
    // SAFETY: the caller's promise.
    unsafe { multiply([a, b], op.a(), &bound.out, bound.rows.as_ref(), workers) }
}

/// # Safety
/// The operands and `groups` were bound together on the CPU, and `shape` is that of `a`.
unsafe fn multiply(
    [a, b]: [Factor<'_>; 2],
    shape: Batch,
    out: &Operand,
    groups: Option<&BoundGroups>,
    workers: &Workers<'_>,
) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    let matrix = |product: &Product| shape.matrices.map_or(0, |_| product.group);
    tiles::multiply(
        workers,
        // SAFETY: the caller's promise.
        &unsafe { Product::by_rows(groups, shape.rows, shape.columns) },
        out.shape()[2],
        shape.matrices.is_some(),
        // SAFETY: spans are cut to the bound shapes; `validate` checked that `k` is whole blocks.
        |product, [rows, columns, depth], a_panel, b_panel| unsafe {
            a.decode(matrix(product), rows, depth, a_panel);
            b.decode(product.group, columns, depth, b_panel);
        },
        // SAFETY: as above, and tiles are disjoint; `bind` checked the type and the last stride.
        |product, row, column, sums| unsafe {
            out.store_floats(&[matrix(product), row, column], sums)
        },
    )
}

#[derive(Clone, Copy)]
enum Factor<'a> {
    /// With the type of its codes.
    Mx(&'a Mx<Plane>, DType),
    Fp8(&'a Fp8Operand),
}

impl Factor<'_> {
    /// # Safety
    /// The matrix and the ranges lie within the operand, and `depth` is whole scale blocks.
    unsafe fn decode(
        self,
        matrix: usize,
        rows: &Range<usize>,
        depth: &Range<usize>,
        out: &mut Vec<f32>,
    ) {
        match self {
            // SAFETY: the caller's promise.
            Self::Fp8(operand) => unsafe {
                Source { operand, matrix, part: None }.decode(rows, depth, out);
            },
            Self::Mx(of, codes) => {
                out.clear();
                for row in rows.clone().map(|row| Row { of, codes, matrix, row }) {
                    for block in depth.start / MX_BLOCK..depth.end / MX_BLOCK {
                        // SAFETY: the caller's promise.
                        out.extend_from_slice(&unsafe { row.decode(block) });
                    }
                }
            }
        }
    }
}
