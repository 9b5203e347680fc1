//! Sorted rows as floats, with 1x128 scales, and transposed with 128x1 scales.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use half::{bf16, f16};

use super::{Square, column_of, encode, new_square, scale_of};
use crate::backend::cpu::Workers;
use crate::backend::cpu::simd::vectorized;
use crate::backend::cpu::workers::{piece, pieces};
use crate::format::BLOCK;
use crate::ops::backward::steps::{Gather, Order, Step};
use crate::{DType, Result};

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn run(_: &Step<Gather>, step: &Gather, workers: &Workers<'_>) -> Result<()> {
    let (rows, width) = (step.source.order.rows(), step.source.columns());
    workers.for_ranges(rows.div_ceil(BLOCK), BLOCK * width, &|blocks| {
        let square = &mut *new_square();
        for rows in blocks.map(|block| piece(0..rows, BLOCK, block)) {
            // SAFETY: `fit` checked the sizes, and these rows are this task's alone.
            vectorized(
                #[inline(always)]
                || unsafe {
                    if step.source.source(rows.start).is_some() {
                        for columns in pieces(0..width, BLOCK) {
                            load(step, &rows, &columns, square);
                            store(step, &rows, &columns, square);
                        }
                    }
                },
            );
        }
    })
}

/// # Safety
/// The rows and columns are the source's.
#[inline(always)]
unsafe fn load(step: &Gather, rows: &Range<usize>, columns: &Range<usize>, square: &mut Square) {
    let floats = &step.source.floats;
    for (row, values) in rows.clone().zip(square) {
        values.fill(0.0);
        // SAFETY: the caller's promise.
        let Some((from, factor)) = (unsafe { step.source.source(row) }) else { continue };
        let values = &mut values[..columns.len()];
        // SAFETY: `fit` checked a row for each token, or for each sorted row.
        unsafe { floats.load_floats(&[from, columns.start], values) };
        if step.source.weights.is_some() {
            let round = |value| match floats.dtype {
                DType::Bf16 => bf16::from_f32(value).to_f32(),
                DType::F16 => f16::from_f32(value).to_f32(),
                _ => value,
            };
            values.iter_mut().for_each(|value| *value = round(*value * factor));
        }
    }
}

/// # Safety
/// As for [`load`], and no other thread writes these rows.
#[inline(always)]
unsafe fn store(step: &Gather, rows: &Range<usize>, columns: &Range<usize>, square: &Square) {
    // SAFETY: `fit` checked each output's shape, and `span_of` keeps a span within the rows.
    unsafe {
        for (row, values) in rows.clone().zip(square) {
            if let Some(out) = &step.floats {
                out.store_floats(&[row, columns.start], &values[..columns.len()]);
            }
            if let Some(out) = &step.rows {
                let scale = scale_of(values, step.scales);
                *out.scales.element(&[row, columns.start / BLOCK]) = scale;
                encode(values, 1.0 / scale, &mut out.codes.row_mut(&[row])[columns.start..]);
            }
        }
        let Some(out) = &step.columns else { return };
        let Some(span) = span_of(&step.source.order, rows) else { return };
        let first = step.source.columns() * span.start + rows.start - span.start;
        for column in columns.clone() {
            let values = column_of(square, column - columns.start);
            let scale = scale_of(&values, step.scales);
            *out.scales.element(&[column, rows.start / BLOCK]) = scale;
            let codes = out.codes.as_ptr::<u8>().add(first + column * span.len());
            encode(&values, 1.0 / scale, from_raw_parts_mut(codes, BLOCK));
        }
    }
}

/// The rows of the expert that a block of rows belongs to.
///
/// # Safety
/// The order fits and lies on the CPU, and the block is one of its.
unsafe fn span_of(order: &Order, block: &Range<usize>) -> Option<Range<usize>> {
    // SAFETY: the caller's promise, and `index_below` bounds the expert.
    let [first, count] = unsafe {
        let expert = order.row_experts.index_below(block.start, order.experts())?;
        order.spans.map(|it| it.index_below(expert, order.rows() + 1))
    };
    let span = first?..first? + count?;
    (span.start <= block.start && block.end <= span.end && span.end <= order.rows()).then_some(span)
}
