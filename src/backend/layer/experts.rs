//! Gate and up, the activation, and down: for the routed experts or the shared one.

use super::Parts;
use super::buffers::{Buffer, Scratch};
use super::projection::{Projection, Shape};
use super::timeline::{Cost, Load, Timeline};
use crate::ops::{
    ExpertBiases, ExpertWeights, MoeLayer, SharedExpert, SwiGlu, SwiGluArgs, WeightFormat,
};
use crate::{DType, Plan, Result, View, ViewMut};

/// What permute found out about the sorted rows.
pub(super) struct RoutedRows<'a> {
    pub first: View<'a>,
    pub counts: View<'a>,
    /// The rows in use, which are the leading ones.
    pub total: View<'a>,
    /// Each row's expert. Written only if there are biases.
    pub experts: View<'a>,
    pub biases: Option<ExpertBiases<View<'a>>>,
}

pub(super) struct Experts {
    inward: Projection,
    activation: Plan<SwiGlu>,
    outward: Projection,
    gate_up: Buffer,
    activated: Buffer,
    /// Of `inward`.
    shape: Shape,
}

impl Experts {
    pub fn routed(op: &MoeLayer, parts: &mut Parts<'_>) -> Result<Self> {
        let (config, groups) = (&op.config, Some(op.held().len()));
        let rows = op.tokens * config.top_k;
        let shape = Shape { groups, rows, inputs: config.hidden, outputs: config.intermediate };
        Self::plan(op, config.format, shape, parts)
    }

    pub fn shared(op: &MoeLayer, shared: SharedExpert, parts: &mut Parts<'_>) -> Result<Self> {
        let (inputs, outputs) = (op.config.hidden, shared.intermediate);
        Self::plan(
            op,
            shared.format,
            Shape { groups: None, rows: op.tokens, inputs, outputs },
            parts,
        )
    }

    fn plan(
        op: &MoeLayer,
        format: WeightFormat,
        shape: Shape,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let Shape { rows, inputs: hidden, outputs: intermediate, .. } = shape;
        let back = Shape { inputs: intermediate, outputs: hidden, ..shape };
        Ok(Self {
            inward: Projection::plan(&op.config, format, shape, op.dtype, parts)?,
            activation: parts
                .plan(SwiGlu::new(rows, intermediate).activation(op.config.activation))?,
            outward: Projection::plan(&op.config, format, back, DType::Bf16, parts)?,
            gate_up: parts.buffer(DType::Bf16, &[rows, 2 * intermediate])?,
            activated: parts.buffer(DType::Bf16, &[rows, intermediate])?,
            shape,
        })
    }

    /// `routed` is given exactly for the routed experts. `out` is BF16, and may be `input`'s memory.
    pub fn run(
        &self,
        input: View<'_>,
        weights: &ExpertWeights<View<'_>>,
        routed: Option<&RoutedRows<'_>>,
        out: ViewMut<'_>,
        scratch: &Scratch<'_>,
        timeline: &mut Timeline,
    ) -> Result<()> {
        let shared = routed.is_none().then_some(Load { rows: self.shape.rows, experts: 1 });
        let mut end = |name, cost| timeline.end_stage(name, shared, cost);
        end("quantize input", self.inward.quantize(input, routed, scratch)?)?;
        let width = self.shape.outputs;
        for (name, weight, start) in [("gate", weights.gate, 0), ("up", weights.up, width)] {
            let half = scratch.write(&self.gate_up).narrow(1, start..start + width)?;
            end(name, self.inward.multiply(weight, routed, half, scratch)?)?;
        }

        let mut args = SwiGluArgs::new(scratch.read(&self.gate_up), scratch.write(&self.activated));
        if let Some(rows) = routed {
            args = args.valid_rows(rows.total);
            if let Some(biases) = rows.biases {
                args = args.biases(biases.gate, biases.up).row_experts(rows.experts);
            }
        }
        scratch.run(&self.activation, args)?;
        let cost = Cost::moving_rows(&self.gate_up).plus_row_bytes(self.activated.row_bytes());
        end("activation", cost)?;

        let activated = scratch.read(&self.activated);
        end("quantize activation", self.outward.quantize(activated, routed, scratch)?)?;
        end("down", self.outward.multiply(weights.down, routed, out, scratch)?)
    }
}
