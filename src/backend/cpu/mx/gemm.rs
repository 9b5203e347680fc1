//! The MX GEMM: each task decodes a panel of `a` and of `b` to `f32` and hands them to `gemm`.

use std::cell::RefCell;
use std::ops::Range;

use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::Row;
use crate::backend::cpu::gemm::add_product;
use crate::backend::cpu::groups::{self, Span};
use crate::format::{MX_BLOCK, Mx};
use crate::ops::MxGemm;
use crate::ops::mx::gemm::BoundMxGemm;
use crate::ops::mx::{MxSpec, Plane};

const TILE_ROWS: usize = 256;
const TILE_COLUMNS: usize = 128;
const PANEL_BLOCKS: usize = 16;

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn run(op: &MxGemm, bound: &BoundMxGemm) {
    if bound.out.is_empty() {
        return;
    }
    let spans = match &bound.rows {
        // SAFETY: the caller's promise.
        Some(rows) => unsafe { groups::spans(rows) },
        None => vec![Span { group: Some(0), rows: 0..op.a.rows }],
    };
    let multiply = |span: &Span| {
        pieces(span.rows.clone(), TILE_ROWS).for_each(|rows| {
            pieces(0..op.b.rows, TILE_COLUMNS).for_each(|columns| {
                // SAFETY: spans are cut to the bound shapes, and the tiles of one are disjoint.
                unsafe { multiply_tile(op, bound, span.group, rows.clone(), columns) }
            });
        });
    };
    // Two threads must not write one row, so spans that share a matrix and may overlap take turns.
    if op.a.matrices.is_some() || spans.is_sorted_by(|one, next| one.rows.end <= next.rows.start) {
        spans.par_iter().for_each(multiply);
    } else {
        spans.iter().for_each(multiply);
    }
}

fn pieces(whole: Range<usize>, size: usize) -> impl ParallelIterator<Item = Range<usize>> {
    let end = whole.end;
    whole.into_par_iter().step_by(size).map(move |start| start..end.min(start + size))
}

/// # Safety
/// The group and the ranges lie within the operands, and no other thread uses this tile of `out`.
unsafe fn multiply_tile(
    op: &MxGemm,
    bound: &BoundMxGemm,
    group: Option<usize>,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    thread_local!(static BUFFERS: RefCell<[Vec<f32>; 3]> = RefCell::default());
    let (group, blocks) = group.map_or((0, 0), |group| (group, op.a.k / MX_BLOCK));
    let matrix = op.a.matrices.map_or(0, |_| group);
    BUFFERS.with_borrow_mut(|[a, b, sums]| {
        sums.clear();
        sums.resize(rows.len() * columns.len(), 0.0);
        for start in (0..blocks).step_by(PANEL_BLOCKS) {
            let panel = start..blocks.min(start + PANEL_BLOCKS);
            // SAFETY: the caller's promise.
            unsafe {
                decode(&op.a, &bound.a, matrix, &rows, &panel, a);
                decode(&op.b, &bound.b, group, &columns, &panel, b);
            }
            add_product(sums, a, b, [rows.len(), columns.len(), panel.len() * MX_BLOCK]);
        }
        for (row, sums) in rows.zip(sums.chunks_exact(columns.len())) {
            let first = bound.out.element::<bf16>(&[matrix, row, columns.start]);
            // SAFETY: the caller's promise; `bind` checked the type and the last stride.
            unsafe { std::slice::from_raw_parts_mut(first, sums.len()) }
                .convert_from_f32_slice(sums);
        }
    });
}

/// # Safety
/// The matrix, the rows and the blocks lie within `of`.
unsafe fn decode(
    spec: &MxSpec,
    of: &Mx<Plane>,
    matrix: usize,
    rows: &Range<usize>,
    blocks: &Range<usize>,
    out: &mut Vec<f32>,
) {
    out.clear();
    for row in rows.clone().map(|row| Row { of, codes: spec.codes, matrix, row }) {
        // SAFETY: the caller's promise.
        blocks.clone().for_each(|block| out.extend_from_slice(&unsafe { row.decode(block) }));
    }
}
