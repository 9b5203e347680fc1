//! Weighted sums of rows, and products of pairs of them.

use super::{dot, float_at};
use crate::Result;
use crate::backend::cpu::Workers;
use crate::backend::cpu::simd::vectorized;
use crate::ops::backward::steps::{SlotProducts, Step, SumRows, Terms};

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn rows(_: &Step<SumRows>, step: &SumRows, workers: &Workers<'_>) -> Result<()> {
    if step.out.is_empty() {
        return Ok(());
    }
    let [count, width] = [0, 1].map(|axis| step.out.shape()[axis]);
    let terms = match &step.terms {
        Terms::Product { rows, .. } => rows.shape()[0],
        Terms::ByExpert(rows) => rows.order.rows() / count,
    };
    workers.for_ranges(count, terms.saturating_mul(width), &|indices| {
        let buffers = &mut [(); 2].map(|()| vec![0.0; width]);
        for index in indices {
            // SAFETY: `fit` checked the sizes, and the row is this task's alone.
            vectorized(
                #[inline(always)]
                || unsafe { sum(step, index, buffers) },
            );
        }
    })
}

/// # Safety
/// The row exists in `out`, and no other thread uses it.
#[inline(always)]
unsafe fn sum(step: &SumRows, index: usize, [sums, values]: &mut [Vec<f32>; 2]) {
    sums.fill(0.0);
    // SAFETY: the caller's promise, and spans are cut to the rows.
    unsafe {
        let (floats, terms) = match &step.terms {
            Terms::Product { rows, .. } => (rows, 0..rows.shape()[0]),
            Terms::ByExpert(rows) => {
                let [first, count] = rows.order.spans.map(|it| it.integer(index));
                let cut = |row: i64| row.clamp(0, rows.order.rows() as i64) as usize;
                (&rows.floats, cut(first)..cut(first + count))
            }
        };
        for term in terms {
            let source = match &step.terms {
                Terms::Product { factors, .. } => {
                    Some((term, factors.as_ref().map_or(1.0, |all| *all.element(&[index, term]))))
                }
                Terms::ByExpert(rows) => rows.source(term),
            };
            if let Some((row, factor)) = source.filter(|&(_, factor)| factor != 0.0) {
                floats.load_floats(&[row, 0], values);
                sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += factor * value);
            }
        }
        if step.accumulates {
            step.out.add_floats(&[index, 0], sums);
        }
        step.out.store_floats(&[index, 0], sums);
    }
}

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn products(
    _: &Step<SlotProducts>,
    step: &SlotProducts,
    workers: &Workers<'_>,
) -> Result<()> {
    let (order, width) = (&step.order, step.tokens.shape()[1]);
    workers.for_ranges(order.slots(), width, &|slots| {
        let [token, other] = &mut [(); 2].map(|()| vec![0.0; width]);
        for slot in slots {
            // SAFETY: `fit` checked the sizes, `index_below` bounds the rest, and the slot is this
            // task's alone. A layer's widths are not 0.
            unsafe {
                let mut index = order.slot_rows.index_below(slot, order.rows());
                if step.by_expert {
                    index =
                        index.and_then(|row| order.row_experts.index_below(row, order.experts()));
                }
                let product = index.map_or(0.0, |index| {
                    step.tokens.load_floats(&[slot / order.top_k, 0], token);
                    step.others.load_floats(&[index, 0], other);
                    dot(token, other)
                });
                let out = float_at(&step.out, slot);
                *out = if step.by_expert { *out + product } else { product };
            }
        }
    })
}
