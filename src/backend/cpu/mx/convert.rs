//! Quantize, dequantize and shuffle, a row to a task.

use rayon::prelude::*;

use super::{Block, Row};
use crate::backend::cpu::convert::valid_rows;
use crate::format::{MX_BLOCK, Mx, PADDING_SCALE, mx_block};
use crate::ops::mx::quantize::BoundConversion;
use crate::ops::mx::shuffle::BoundShuffle;
use crate::ops::mx::{MxSpec, Plane};
use crate::ops::{MxDequantize, MxQuantize, MxShuffle};
use crate::tensor::Operand;

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn quantize(
    op: &MxQuantize,
    BoundConversion { floats, mx, counts }: &BoundConversion,
) {
    let block = |matrix, row, block| {
        let mut values = [0.0; MX_BLOCK];
        // SAFETY: `fill` keeps to the shape that `bind` checked `x` against.
        unsafe { floats.load_floats(&[matrix, row, block * MX_BLOCK], &mut values) };
        let (codes, scale) = mx_block::quantize(&values, op.out.codes, op.rule);
        Block { codes: bytemuck::cast(codes), scale }
    };
    // SAFETY: the caller's promise.
    unsafe { fill(&op.out, mx, counts.as_ref(), block) }
}

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn shuffle(op: &MxShuffle, BoundShuffle { x, out }: &BoundShuffle) {
    let from = |matrix, row| Row { of: x, codes: op.x.codes, matrix, row };
    // SAFETY: the caller's promise; `fill` keeps to the shape that `bind` checked both against.
    unsafe { fill(&op.x, out, None, |matrix, row, block| from(matrix, row).read(block)) }
}

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn dequantize(
    op: &MxDequantize,
    BoundConversion { floats, mx, .. }: &BoundConversion,
) {
    if floats.is_empty() {
        return;
    }
    (0..op.x.count() * op.x.rows).into_par_iter().for_each(|index| {
        let (matrix, row) = (index / op.x.rows, index % op.x.rows);
        let from = Row { of: mx, codes: op.x.codes, matrix, row };
        for block in 0..op.x.k / MX_BLOCK {
            // SAFETY: `bind` checked both against this shape, and each task has a row of its own.
            unsafe { floats.store_floats(&[matrix, row, block * MX_BLOCK], &from.decode(block)) }
        }
    });
}

/// Writes the valid rows of `out`: `source(matrix, row, block)` within the shape, and padding around it.
///
/// # Safety
/// `out` was bound for writing on the CPU, with the shape and the codes of `spec`, and any
/// `counts` with one for each matrix.
unsafe fn fill(
    spec: &MxSpec,
    out: &Mx<Plane>,
    counts: Option<&Operand>,
    source: impl Fn(usize, usize, usize) -> Block + Sync,
) {
    // Scales have at least as much padding as codes.
    let (rows, blocks) = (out.scales.rows, out.scales.row_bytes);
    if blocks == 0 {
        return;
    }
    (0..spec.count() * rows).into_par_iter().for_each(|index| {
        let to = Row { of: out, codes: spec.codes, matrix: index / rows, row: index % rows };
        // SAFETY: the caller's promise.
        if to.row >= unsafe { valid_rows(counts, to.matrix, rows) } {
            return;
        }
        for block in 0..blocks {
            let Block { codes, scale } = match to.row < spec.rows && block < spec.k / MX_BLOCK {
                true => source(to.matrix, to.row, block),
                false => Block { codes: Default::default(), scale: PADDING_SCALE },
            };
            // SAFETY: each plane is written only within its own rows, and no two tasks share a byte.
            unsafe {
                *to.scale(block) = scale;
                if to.row < out.codes.rows {
                    to.runs(block).zip(codes).for_each(|(run, codes)| *run = codes);
                }
            }
        }
    });
}
