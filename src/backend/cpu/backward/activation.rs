//! The derivatives of the gated activations.

use super::{dot, float_at};
use crate::Result;
use crate::backend::cpu::Workers;
use crate::ops::Activation;
use crate::ops::backward::steps::{ActivationGradient, Step};
use crate::ops::swiglu::{Coefficients, GELU};

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn run(
    _: &Step<ActivationGradient>,
    step: &ActivationGradient,
    workers: &Workers<'_>,
) -> Result<()> {
    let (order, width) = (&step.order, step.incoming.shape()[1]);
    workers.for_ranges(order.slots(), 4 * width, &|slots| {
        let buffers = &mut [(); 4].map(|()| vec![0.0; width]);
        for slot in slots {
            // SAFETY: `fit` checked the sizes, and `index_below` bounds the row. The sort gave it to
            // this slot alone.
            unsafe {
                let row = order.slot_rows.index_below(slot, order.rows());
                let product = row.map_or(0.0, |row| through_row(step, slot, row, buffers));
                step.weights_gradient.inspect(|out| *float_at(out, slot) = product);
                step.ones.inspect(|out| *float_at(out, slot) = 1.0);
            }
        }
    })
}

/// Returns the routing weight's gradient.
///
/// # Safety
/// The slot and the row exist, and no other thread uses the row.
unsafe fn through_row(
    step: &ActivationGradient,
    slot: usize,
    row: usize,
    [gates, ups, incoming, activations]: &mut [Vec<f32>; 4],
) -> f32 {
    let (width, order) = (gates.len(), &step.order);
    // SAFETY: the caller's promise, and `index_below` bounds the expert.
    let weight = unsafe {
        step.gate_up.load_floats(&[row, 0], gates);
        step.gate_up.load_floats(&[row, width], ups);
        step.incoming.load_floats(&[row, 0], incoming);
        let expert = order.row_experts.index_below(row, order.experts());
        if let Some(([gate_bias, up_bias], expert)) = step.biases.zip(expert) {
            gate_bias.add_floats(&[expert, 0], gates);
            up_bias.add_floats(&[expert, 0], ups);
        }
        step.weights.map_or(1.0, |weights| *float_at(&weights, slot))
    };
    for at in 0..width {
        let [gate, up] = factors(step.activation, gates[at], ups[at]);
        let gradient = weight * incoming[at];
        gates[at] = gradient * gate.slope * up.value;
        ups[at] = gradient * gate.value * up.slope;
        activations[at] = gate.value * up.value;
    }
    let product = dot(incoming, activations);
    // SAFETY: the caller's promise.
    unsafe {
        step.gate_up.store_floats(&[row, 0], gates);
        step.gate_up.store_floats(&[row, width], ups);
        if step.keeps_activations {
            activations.iter_mut().for_each(|value| *value *= weight);
            step.incoming.store_floats(&[row, 0], activations);
        }
    }
    product
}

/// A function's value and its derivative.
#[derive(Clone, Copy)]
struct Dual {
    value: f32,
    slope: f32,
}

impl Dual {
    fn of(value: f32) -> Self {
        Self { value, slope: 1.0 }
    }

    /// The slope at a limit is kept, as in PyTorch. A NaN passes through.
    fn clamp(self, low: f32, high: f32) -> Self {
        let is_cut = self.value < low || self.value > high;
        Self { value: self.value.clamp(low, high), slope: if is_cut { 0.0 } else { self.slope } }
    }

    /// `limit * tanh(value / limit)`.
    fn soft(value: f32, limit: f32) -> Self {
        let tanh = (value / limit).tanh();
        Self { value: limit * tanh, slope: 1.0 - tanh * tanh }
    }

    fn times_sigmoid(self, logit: Self) -> Self {
        let small = (-logit.value.abs()).exp();
        let larger = 1.0 / (1.0 + small);
        let sigmoid = if logit.value < 0.0 { small * larger } else { larger };
        // Where the sigmoid is flat, the logit's slope may have overflowed.
        let steepness = if small == 0.0 { 0.0 } else { small * larger * larger * logit.slope };
        Self { value: self.value * sigmoid, slope: self.slope * sigmoid + self.value * steepness }
    }
}

/// Every activation is a function of the gate times a function of the up value.
fn factors(activation: Activation, g: f32, u: f32) -> [Dual; 2] {
    let (gate, up) = (Dual::of(g), Dual::of(u));
    match activation {
        Activation::GeGlu => {
            let cubic = GELU[1] * g * g;
            let logit = Dual { value: g * (GELU[0] + cubic), slope: GELU[0] + 3.0 * cubic };
            [gate.times_sigmoid(logit), up]
        }
        Activation::Situ { gate_limit, up_limit } => {
            [Dual::soft(g, gate_limit).times_sigmoid(gate), Dual::soft(u, up_limit)]
        }
        Activation::ClampedSilu { limit, .. } => {
            [gate.times_sigmoid(gate).clamp(f32::NEG_INFINITY, limit), up.clamp(-limit, limit)]
        }
        Activation::ReGlu => {
            [Dual { value: g.clamp(0.0, f32::INFINITY), slope: f32::from(g > 0.0) }, up]
        }
        Activation::SwiGlu | Activation::Clamped { .. } | Activation::GptOss { .. } => {
            let Coefficients { limit, alpha, up_offset } = activation.coefficients();
            let (gate, up) = (gate.clamp(f32::NEG_INFINITY, limit), up.clamp(-limit, limit));
            let logit = Dual { value: alpha * gate.value, slope: alpha * gate.slope };
            [gate.times_sigmoid(logit), Dual { value: up.value + up_offset, ..up }]
        }
    }
}
