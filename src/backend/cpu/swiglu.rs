//! The gated activations.

use super::Workers;
use super::simd::vectorized;
use crate::Result;
use crate::ops::swiglu::{BoundSwiGlu, Coefficients, GELU};
use crate::ops::{Activation, GateLayout, SwiGlu};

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
    activate(op.activation, gate, up, &mut spare[..width]);
    // SAFETY: the caller's promise.
    unsafe { bound.out.store_floats(&start, gate) };
}

/// Leaves the result in `gates`.
#[inline(always)]
fn activate(activation: Activation, gates: &mut [f32], ups: &[f32], powers: &mut [f32]) {
    // Unlike `min`, this lets a NaN through.
    let cut = |value: f32, limit: f32| if value > limit { limit } else { value };
    let soft = |value: f32, limit: f32| limit * (value / limit).tanh();
    let rows = Rows { gates, ups, powers };
    match activation {
        Activation::GeGlu => {
            rows.apply(|g| g * (GELU[0] + GELU[1] * g * g), |g, u, divisor| g / divisor * u);
        }
        Activation::Situ { gate_limit, up_limit } => {
            rows.apply(|g| g, |g, u, divisor| soft(g, gate_limit) / divisor * soft(u, up_limit));
        }
        Activation::ClampedSilu { limit, .. } => {
            rows.apply(|g| g, |g, u, divisor| cut(g / divisor, limit) * u.clamp(-limit, limit));
        }
        Activation::SwiGlu
        | Activation::Clamped { .. }
        | Activation::GptOss { .. }
        | Activation::ReGlu => {
            let Coefficients { limit, alpha, up_offset } = activation.coefficients();
            rows.apply(
                |g| alpha * cut(g, limit),
                |g, u, divisor| cut(g, limit) / divisor * (u.clamp(-limit, limit) + up_offset),
            );
        }
    }
}

struct Rows<'a> {
    gates: &'a mut [f32],
    ups: &'a [f32],
    powers: &'a mut [f32],
}

impl Rows<'_> {
    /// Every activation has a factor `sigmoid(logit(g))`. `finish` gets `g`, `u` and its reciprocal.
    #[inline(always)]
    fn apply(self, logit: impl Fn(f32) -> f32, finish: impl Fn(f32, f32, f32) -> f32) {
        // The exponentials are calls, so they have a loop of their own and the other is vectorized.
        for (power, &gate) in self.powers.iter_mut().zip(&*self.gates) {
            *power = (-logit(gate)).exp();
        }
        for ((gate, &up), power) in self.gates.iter_mut().zip(self.ups).zip(self.powers) {
            *gate = finish(*gate, up, 1.0 + *power);
        }
    }
}
