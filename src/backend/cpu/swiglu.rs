//! The gated activations.

use super::Workers;
use super::simd::vectorized;
use crate::Result;
use crate::ops::swiglu::{BoundSwiGlu, Coefficients};
use crate::ops::{GateLayout, SwiGlu};

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn run(op: &SwiGlu, bound: &BoundSwiGlu, workers: &Workers<'_>) -> Result<()> {
    if bound.out.is_empty() {
        return Ok(());
    }
    let task = |matrix, rows| {
        let buffer = &mut vec![0.0; 4 * op.batch.columns];
        for row in rows {
            // SAFETY: the row is within the bound shapes, and is this task's alone.
            vectorized(
                #[inline(always)]
                || unsafe { activate_row(op, bound, matrix, row, buffer) },
            );
        }
    };
    // SAFETY: `bind` checked a count for each matrix.
    unsafe { workers.for_valid_rows(op.batch.shape(), bound.valid_rows.as_ref(), 1, &task) }
}

/// # Safety
/// The row exists, and no other thread uses it in `out`.
#[inline(always)]
unsafe fn activate_row(
    op: &SwiGlu,
    bound: &BoundSwiGlu,
    matrix: usize,
    row: usize,
    buffer: &mut [f32],
) {
    let (width, start) = (op.batch.columns, [matrix, row, 0]);
    let (halves, spare) = buffer.split_at_mut(2 * width);
    let interleaved = op.layout == GateLayout::Interleaved;
    // SAFETY: the caller's promise.
    unsafe { bound.gate_up.load_floats(&start, if interleaved { spare } else { halves }) };
    let (gate, up) = halves.split_at_mut(width);
    if interleaved {
        for ((gate, up), pair) in gate.iter_mut().zip(&mut *up).zip(spare.chunks_exact(2)) {
            (*gate, *up) = (pair[0], pair[1]);
        }
    }
    if let Some([gate_bias, up_bias]) = &bound.biases {
        // SAFETY: `bind` checked an id for each row, or else a bias for each matrix.
        unsafe {
            let expert = bound.row_experts.map_or(Some(matrix), |ids| {
                ids.index_below(matrix * op.batch.rows + row, gate_bias.shape()[0])
            });
            if let Some(expert) = expert {
                gate_bias.add_floats(&[expert, 0], gate);
                up_bias.add_floats(&[expert, 0], up);
            }
        }
    }
    let Coefficients { limit, alpha, up_offset } = op.activation.coefficients();
    // The exponentials are calls, so they have a loop of their own and the other is vectorized.
    let powers = &mut spare[..width];
    let cut = |gate: f32| if gate > limit { limit } else { gate };
    for (power, &gate) in powers.iter_mut().zip(&*gate) {
        *power = (-alpha * cut(gate)).exp();
    }
    for ((gate, up), power) in gate.iter_mut().zip(up).zip(powers) {
        *gate = cut(*gate) / (1.0 + *power) * (up.clamp(-limit, limit) + up_offset);
    }
    // SAFETY: the caller's promise.
    unsafe { bound.out.store_floats(&start, gate) };
}
