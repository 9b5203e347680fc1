//! The weighted sum of each token's rows.

use super::Workers;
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
        let buffers = &mut [(); 3].map(|()| vec![0.0; op.hidden]);
        // SAFETY: the token is within the bound shapes, and is this task's alone.
        tokens.for_each(|token| unsafe { combine_token(op, bound, token, buffers) });
    })
}

/// # Safety
/// The token exists, and no other thread uses its row of `out`.
unsafe fn combine_token(
    op: &Combine,
    bound: &BoundCombine,
    token: usize,
    [sums, values, spare]: &mut [Vec<f32>; 3],
) {
    sums.fill(0.0);
    // SAFETY: `bind` checked a row and a weight for each slot and an expert for each row, and
    // `index_below` bounds what they hold.
    unsafe {
        for slot in token * op.top_k..(token + 1) * op.top_k {
            let Some(row) = bound.slot_rows.index_below(slot, op.capacity) else { continue };
            bound.rows.load_floats(&[row, 0], values);
            if let Some([bias, experts]) = &bound.bias {
                bias.add_row(experts.index_below(row, bias.shape()[0]), values, spare);
            }
            let weight = *bound.weights.as_ptr::<f32>().add(slot);
            sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += weight * value);
        }
        if let Some(addend) = &bound.addend {
            addend.add_row(Some(token), sums, spare);
        }
        bound.out.store_floats(&[token, 0], sums);
    }
}
