//! Plans `swiglu.cu`.

use std::sync::Arc;

use super::GpuDriver;
use super::params::rows::Matrices;
use super::params::swiglu::*;
use super::rows::{TileShape, TiledKernel, pointer};
use crate::backend::{Kernel, Planning};
use crate::ops::swiglu::{BoundSwiGlu, Coefficients, GELU};
use crate::ops::{Activation, GateLayout, SwiGlu};
use crate::{Result, Stream};

pub(super) struct SwiGluKernel {
    op: SwiGlu,
    plain: TiledKernel<SwiGluParams>,
    /// For biases, interleaved columns and every other activation.
    general: TiledKernel<SwiGluParams>,
}

pub(super) fn plan(
    driver: &Arc<dyn GpuDriver>,
    op: &SwiGlu,
    planning: &Planning<'_>,
) -> Result<SwiGluKernel> {
    let shape = TileShape::Wave(SWIGLU_ROWS, SWIGLU_COLUMNS);
    let load = |name| {
        TiledKernel::new::<SwiGlu>(driver, planning, ["swiglu", name], op.dtype, op.batch, shape)
    };
    let general = if op.activation.has_coefficients() { "swiglu_general" } else { "swiglu_other" };
    Ok(SwiGluKernel { op: *op, plain: load("swiglu_plain")?, general: load(general)? })
}

impl Formula {
    pub fn of(activation: Activation) -> Self {
        let (kind, [first, second]) = match activation {
            Activation::GeGlu => (FORMULA_GEGLU, GELU),
            Activation::Situ { .. } => (FORMULA_SITU, activation.numbers()),
            Activation::ClampedSilu { .. } => (FORMULA_CLAMPED_SILU, activation.numbers()),
            Activation::SwiGlu
            | Activation::Clamped { .. }
            | Activation::GptOss { .. }
            | Activation::ReGlu => (FORMULA_NONE, [0.0; 2]),
        };
        Self { kind, first, second }
    }
}

impl Kernel<SwiGlu> for SwiGluKernel {
    unsafe fn enqueue(&self, stream: &Stream, args: &BoundSwiGlu, _: usize) -> Result<()> {
        let (gate_up, out) = (Matrices::of(&args.gate_up), Matrices::of(&args.out));
        let bias = |index: usize| args.biases.as_ref().map(|both| &both[index]);
        let Coefficients { limit, alpha, up_offset } = self.op.activation.coefficients();
        let interleaved = self.op.layout == GateLayout::Interleaved;
        let params = |tiling| SwiGluParams {
            tiling,
            gate_up,
            out,
            gate_bias: Matrices::optional(bias(0)),
            up_bias: Matrices::optional(bias(1)),
            row_experts: pointer(args.row_experts.as_ref()),
            experts: bias(0).map_or(0, |bias| bias.shape()[0] as i32),
            interleaved: interleaved.into(),
            limit,
            alpha,
            up_offset,
            formula: Formula::of(self.op.activation),
        };
        let plain =
            self.op.activation == Activation::SwiGlu && !interleaved && args.biases.is_none();
        let kernel = if plain { &self.plain } else { &self.general };
        // SAFETY: `bind` checked every operand against the planned batch, and the kernel bounds ids.
        unsafe { kernel.launch(stream, args.valid_rows.as_ref(), &[gate_up, out], params) }
    }
}
