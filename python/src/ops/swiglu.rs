//! The gated activation.

use moekit::ops::{Activation, GateLayout, SwiGlu, SwiGluArgs};
use pyo3::prelude::*;

use super::with;
use crate::call::Call;
use crate::dlpack::Object;
use crate::error::Result;

#[pyfunction]
pub fn swiglu(
    gate_up: &Object<'_>,
    valid_rows: Option<&Object<'_>>,
    biases: Vec<Object<'_>>,
    row_experts: Option<&Object<'_>>,
    out: &Object<'_>,
    interleaved: bool,
    limit: Option<f32>,
    alpha: Option<f32>,
) -> Result {
    let call = Call::new::<SwiGlu>(gate_up);
    let (gate_up, out) = (call.read("gate_up", gate_up)?, call.write("out", out)?);
    let (batch, rows, columns) = call.matrices("gate_up", gate_up)?;
    if !columns.is_multiple_of(2) {
        return Err(call.invalid("gate_up", "have an even number of columns", gate_up.shape()));
    }
    let op = SwiGlu::new(rows, columns / 2)
        .dtype(gate_up.dtype())
        .activation(activation(limit, alpha))
        .layout(if interleaved { GateLayout::Interleaved } else { GateLayout::Split });
    let args = SwiGluArgs::new(gate_up, out);
    let args = with(args, call.read_optional("valid_rows", valid_rows)?, SwiGluArgs::valid_rows);
    let args = with(args, call.read_optional("row_experts", row_experts)?, SwiGluArgs::row_experts);
    let biases = call.read_list(["biases.gate", "biases.up"], &biases)?;
    let args = with(args, biases, |args, [gate, up]| args.biases(gate, up));
    call.run(with(op, batch, SwiGlu::batch), args)
}

/// Reads what `moekit._types.flatten_activation` makes.
pub fn activation(limit: Option<f32>, alpha: Option<f32>) -> Activation {
    match (limit, alpha) {
        (None, None) => Activation::SwiGlu,
        (Some(limit), None) => Activation::Clamped { limit },
        (None, Some(f32::INFINITY)) => Activation::ReGlu,
        (None, Some(f32::NEG_INFINITY)) => Activation::GeGlu,
        (Some(gate), Some(up)) if gate < 0.0 && up < 0.0 => {
            Activation::Situ { gate_limit: -gate, up_limit: -up }
        }
        (Some(limit), Some(shared)) if shared < 0.0 => {
            Activation::ClampedSilu { limit, shared_limit: -shared }
        }
        (limit, Some(alpha)) => Activation::GptOss { limit: limit.unwrap_or(f32::INFINITY), alpha },
    }
}
