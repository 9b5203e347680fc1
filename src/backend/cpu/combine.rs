//! The weighted sum of each token's rows.

use super::Workers;
use super::simd::vectorized;
use crate::Result;
use crate::ops::Combine;
use crate::ops::combine::BoundCombine;

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn run(op: &Combine, bound: &BoundCombine, workers: &Workers<'_>) -> Result<()> {
    if bound.out.is_empty() {
        return Ok(());
    }
    workers.for_ranges(op.tokens, op.top_k.saturating_mul(op.hidden), &|tokens| {
        let buffers = &mut [(); 2].map(|()| vec![0.0; op.hidden]);
        for token in tokens {
            // SAFETY: the token is within the bound shapes, and is this task's alone.
            vectorized(
                #[inline(always)]
                || unsafe { combine_token(op, bound, token, buffers) },
            );
        }
    })
}

/// # Safety
/// The token exists, and no other thread uses its row of `out`.
#[inline(always)]
unsafe fn combine_token(
    op: &Combine,
    bound: &BoundCombine,
    token: usize,
    [sums, values]: &mut [Vec<f32>; 2],
) {
    sums.fill(0.0);
    // SAFETY: `bind` checked a row and a weight for each slot, an expert for each row and a weight for
    // each token's addend, and `index_below` bounds what they hold.
    unsafe {
        for slot in token * op.top_k..(token + 1) * op.top_k {
            let Some(row) = bound.slot_rows.index_below(slot, op.capacity) else { continue };
            bound.rows.load_floats(&[row, 0], values);
            if let Some([bias, experts]) = &bound.bias
                && let Some(expert) = experts.index_below(row, bias.shape()[0])
            {
                bias.add_floats(&[expert, 0], values);
            }
            let weight = *bound.weights.as_ptr::<f32>().add(slot);
            sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += weight * value);
        }
        if let Some(addend) = &bound.addend {
            addend.load_floats(&[token, 0], values);
            let weight = bound.addend_weights.map_or(1.0, |all| *all.as_ptr::<f32>().add(token));
            sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += weight * value);
        }
        bound.out.store_floats(&[token, 0], sums);
    }
}
