//! Quantize, dequantize and shuffle.

use super::{Block, Row};
use crate::Result;
use crate::backend::cpu::Workers;
use crate::backend::cpu::simd::vectorized;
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
    workers: &Workers<'_>,
) -> Result<()> {
    let block = |matrix, row, block| {
        vectorized(
            #[inline(always)]
            || {
                let mut values = [0.0; MX_BLOCK];
                // SAFETY: `fill` keeps to the shape that `bind` checked `x` against.
                unsafe { floats.load_floats(&[matrix, row, block * MX_BLOCK], &mut values) };
                let (codes, scale) = mx_block::quantize(&values, op.out.codes, op.rule);
                Block { codes: bytemuck::cast(codes), scale }
            },
        )
    };
    // SAFETY: the caller's promise.
    unsafe { fill(&op.out, mx, counts.as_ref(), workers, block) }
}

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn shuffle(
    op: &MxShuffle,
    BoundShuffle { x, out }: &BoundShuffle,
    workers: &Workers<'_>,
) -> Result<()> {
    let from = |matrix, row| Row { of: x, codes: op.x.codes, matrix, row };
    // SAFETY: the caller's promise; `fill` keeps to the shape that `bind` checked both against.
    unsafe { fill(&op.x, out, None, workers, |matrix, row, block| from(matrix, row).read(block)) }
}

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn dequantize(
    op: &MxDequantize,
    BoundConversion { floats, mx, .. }: &BoundConversion,
    workers: &Workers<'_>,
) -> Result<()> {
    if floats.is_empty() {
        return Ok(());
    }
    workers.for_ranges(op.x.count() * op.x.rows, op.x.k, &|indices| {
        for (matrix, row) in indices.map(|index| (index / op.x.rows, index % op.x.rows)) {
            let from = Row { of: mx, codes: op.x.codes, matrix, row };
            for block in 0..op.x.k / MX_BLOCK {
                let start = [matrix, row, block * MX_BLOCK];
                // SAFETY: `bind` checked both against this shape, and each row is one task's.
                unsafe { floats.store_floats(&start, &from.decode(block)) }
            }
        }
    })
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
    workers: &Workers<'_>,
    source: impl Fn(usize, usize, usize) -> Block + Sync,
) -> Result<()> {
    // Scales have at least as much padding as codes.
    let (rows, blocks) = (out.scales.rows, out.scales.row_bytes);
    if blocks == 0 {
        return Ok(());
    }
    let fill_row = |to: Row<'_>| {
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
    };
    let task = |matrix, rows| {
        for row in rows {
            fill_row(Row { of: out, codes: spec.codes, matrix, row });
        }
    };
    // SAFETY: the caller's promise.
    unsafe { workers.for_valid_rows([spec.count(), rows, blocks * MX_BLOCK], counts, 1, &task) }
}
