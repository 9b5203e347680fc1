//! The GEMMs on MX weights: each task decodes a panel of `a` and of `b` to `f32` and hands them to
//! `gemm`.

use std::cell::RefCell;
use std::ops::Range;

use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::Row;
use crate::DType;
use crate::backend::cpu::gemm::{Source, add_product};
use crate::backend::cpu::groups::{self, Span};
use crate::format::{BLOCK, Fp8Operand, MX_BLOCK, Mx};
use crate::ops::batch::Batch;
use crate::ops::grouping::BoundGroups;
use crate::ops::mx::Plane;
use crate::ops::mx::fp8_fp4::BoundFp8Fp4Gemm;
use crate::ops::mx::gemm::BoundMxGemm;
use crate::ops::{Fp8Fp4Gemm, MxGemm};
use crate::tensor::Operand;

const TILE_ROWS: usize = 256;
const TILE_COLUMNS: usize = 128;
const PANEL_DEPTH: usize = 4 * BLOCK;

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn mx(op: &MxGemm, bound: &BoundMxGemm) {
    let (a, b) = (Factor::Mx(&bound.a, op.a.codes), Factor::Mx(&bound.b, op.b.codes));
    let product = Product { a, b, a_shape: op.a.batch(), out: &bound.out };
    // SAFETY: the caller's promise.
    unsafe { product.run(bound.rows.as_ref()) }
}

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn fp8_fp4(op: &Fp8Fp4Gemm, bound: &BoundFp8Fp4Gemm) {
    let (a, b) = (Factor::Fp8(&bound.a), Factor::Mx(&bound.b, op.b.codes));
    let product = Product { a, b, a_shape: op.a(), out: &bound.out };
    // SAFETY: the caller's promise.
    unsafe { product.run(bound.rows.as_ref()) }
}

struct Product<'a> {
    a: Factor<'a>,
    b: Factor<'a>,
    a_shape: Batch,
    out: &'a Operand,
}

impl Product<'_> {
    /// # Safety
    /// The operands and `groups` were bound together, on the CPU.
    unsafe fn run(&self, groups: Option<&BoundGroups>) {
        if self.out.is_empty() {
            return;
        }
        let spans = match groups {
            // SAFETY: the caller's promise.
            Some(rows) => unsafe { groups::spans(rows) },
            None => vec![Span { group: Some(0), rows: 0..self.a_shape.rows }],
        };
        let multiply = |span: &Span| {
            pieces(span.rows.clone(), TILE_ROWS).for_each(|rows| {
                pieces(0..self.out.shape()[2], TILE_COLUMNS).for_each(|columns| {
                    // SAFETY: spans are cut to the bound shapes, and the tiles of one are disjoint.
                    unsafe { self.multiply_tile(span.group, rows.clone(), columns) }
                });
            });
        };
        // Two threads must not write one row, so spans that share a matrix and may overlap take turns.
        let own_matrices = self.a_shape.matrices.is_some();
        if own_matrices || spans.is_sorted_by(|one, next| one.rows.end <= next.rows.start) {
            spans.par_iter().for_each(multiply);
        } else {
            spans.iter().for_each(multiply);
        }
    }

    /// # Safety
    /// The group and the ranges lie within the operands, and no other thread uses this tile of `out`.
    unsafe fn multiply_tile(
        &self,
        group: Option<usize>,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        thread_local!(static BUFFERS: RefCell<[Vec<f32>; 3]> = RefCell::default());
        let (group, k) = group.map_or((0, 0), |group| (group, self.a_shape.columns));
        let matrix = self.a_shape.matrices.map_or(0, |_| group);
        BUFFERS.with_borrow_mut(|[a, b, sums]| {
            sums.clear();
            sums.resize(rows.len() * columns.len(), 0.0);
            for start in (0..k).step_by(PANEL_DEPTH) {
                let depth = start..k.min(start + PANEL_DEPTH);
                // SAFETY: the caller's promise; `validate` checked that `k` is whole scale blocks.
                unsafe {
                    self.a.decode(matrix, &rows, &depth, a);
                    self.b.decode(group, &columns, &depth, b);
                }
                add_product(sums, a, b, [rows.len(), columns.len(), depth.len()]);
            }
            for (row, sums) in rows.zip(sums.chunks_exact(columns.len())) {
                let first = self.out.element::<bf16>(&[matrix, row, columns.start]);
                // SAFETY: the caller's promise; `bind` checked the type and the last stride.
                unsafe { std::slice::from_raw_parts_mut(first, sums.len()) }
                    .convert_from_f32_slice(sums);
            }
        });
    }
}

fn pieces(whole: Range<usize>, size: usize) -> impl ParallelIterator<Item = Range<usize>> {
    let end = whole.end;
    whole.into_par_iter().step_by(size).map(move |start| start..end.min(start + size))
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
