//! Experts as a sequence of other ops' plans, which any backend can run.

use super::Parts;
use super::buffers::{Buffer, Scratch};
use super::experts::{Experts, ExpertsShape, Routed};
use super::projection::{Projection, Shape};
use super::timeline::{Cost, Timeline};
use crate::ops::{ExpertWeights, Permute, PermuteArgs, Permuted, SwiGlu, SwiGluArgs};
use crate::{DType, Plan, Result, View};

/// What permute found out about the sorted rows.
pub(super) struct SortedRows<'a> {
    pub first: View<'a>,
    pub counts: View<'a>,
    /// The rows in use, which are the leading ones.
    pub total: View<'a>,
}

pub(super) struct Composed {
    shape: ExpertsShape,
    sorting: Option<Sorting>,
    inward: Projection,
    activation: Plan<SwiGlu>,
    outward: Projection,
    gate_up: Buffer,
    activated: Buffer,
    results: Buffer,
}

impl Composed {
    pub fn plan(shape: &ExpertsShape, parts: &mut Parts<'_>) -> Result<Self> {
        let &ExpertsShape { layer, rows, intermediate, .. } = shape;
        let (hidden, activation) = (layer.config.hidden, layer.config.activation);
        let sorting = shape.groups.map(|held| Sorting::plan(shape, held, parts)).transpose()?;
        let project = |inputs, outputs| Shape { experts: *shape, inputs, outputs };
        Ok(Self {
            shape: *shape,
            inward: Projection::plan(project(hidden, intermediate), layer.dtype, parts)?,
            activation: parts.plan(SwiGlu::new(rows, intermediate).activation(activation))?,
            outward: Projection::plan(project(intermediate, hidden), DType::Bf16, parts)?,
            gate_up: parts.buffer(DType::Bf16, &[rows, 2 * intermediate])?,
            activated: parts.buffer(DType::Bf16, &[rows, intermediate])?,
            results: match &sorting {
                // The sorted rows have been quantized before the results are written.
                Some(sorting) => sorting.rows.reused_as(DType::Bf16, &[rows, hidden])?,
                None => parts.buffer(DType::Bf16, &[rows, hidden])?,
            },
            sorting,
        })
    }
}

impl Experts for Composed {
    fn results(&self) -> &Buffer {
        &self.results
    }

    fn run(
        &self,
        hidden_states: View<'_>,
        weights: &ExpertWeights<View<'_>>,
        routed: Option<&Routed<'_>>,
        scratch: &Scratch<'_>,
        timeline: &mut Timeline,
    ) -> Result<()> {
        let mut end = |name, cost| timeline.end_stage(name, self.shape.shared_load(), cost);
        let (mut input, mut sorted) = (hidden_states, None);
        if let Some((sorting, routed)) = self.sorting.as_ref().zip(routed) {
            sorted = Some(sorting.run(hidden_states, routed, scratch)?);
            input = scratch.read(&sorting.rows);
            end(
                "permute",
                Cost::moving_rows(&sorting.rows).plus_bytes(hidden_states.operand.bytes()),
            )?;
        }
        let sorted = sorted.as_ref();
        end("quantize input", self.inward.quantize(input, sorted, scratch)?)?;
        let width = self.shape.intermediate;
        for (name, weight, start) in [("gate", weights.gate, 0), ("up", weights.up, width)] {
            let half = scratch.write(&self.gate_up).narrow(1, start..start + width)?;
            end(name, self.inward.multiply(weight, sorted, half, scratch)?)?;
        }

        let mut args = SwiGluArgs::new(scratch.read(&self.gate_up), scratch.write(&self.activated));
        if let Some((sorted, routed)) = sorted.zip(routed) {
            args = args.valid_rows(sorted.total);
            if let Some(biases) = routed.biases {
                args = args
                    .biases(biases.gate, biases.up)
                    .row_experts(scratch.read(routed.row_experts));
            }
        }
        scratch.run(&self.activation, args)?;
        let cost = Cost::moving_rows(&self.gate_up).plus_row_bytes(self.activated.row_bytes());
        end("activation", cost)?;

        let (activated, results) = (scratch.read(&self.activated), scratch.write(&self.results));
        end("quantize activation", self.outward.quantize(activated, sorted, scratch)?)?;
        end("down", self.outward.multiply(weights.down, sorted, results, scratch)?)
    }
}

/// Permute with no padding, since the GEMMs take spans that start anywhere.
struct Sorting {
    permute: Plan<Permute>,
    rows: Buffer,
    first_rows: Buffer,
    row_counts: Buffer,
    offsets: Buffer,
    held: usize,
}

impl Sorting {
    fn plan(
        &ExpertsShape { layer, rows, .. }: &ExpertsShape,
        held: usize,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let permute = Permute::new(layer.tokens, layer.config.top_k, held, layer.config.hidden);
        Ok(Self {
            permute: parts
                .plan(permute.first_expert(layer.held().start).block_m(1).dtype(layer.dtype))?,
            rows: parts.buffer(layer.dtype, &[rows, layer.config.hidden])?,
            first_rows: parts.buffer(DType::I32, &[held])?,
            row_counts: parts.buffer(DType::I32, &[held])?,
            offsets: parts.buffer(DType::I64, &[held + 1])?,
            held,
        })
    }

    fn run<'a>(
        &self,
        hidden_states: View<'_>,
        routed: &Routed<'_>,
        scratch: &Scratch<'a>,
    ) -> Result<SortedRows<'a>> {
        let out = Permuted {
            rows: scratch.write(&self.rows),
            padded_offsets: scratch.write(&self.first_rows),
            padded_sizes: scratch.write(&self.row_counts),
            offsets: scratch.write(&self.offsets),
            slot_rows: scratch.write(routed.slot_rows),
        };
        let args = PermuteArgs::new(hidden_states, routed.ids, out);
        scratch.run(&self.permute, args.row_experts(scratch.write(routed.row_experts)))?;
        Ok(SortedRows {
            first: scratch.read(&self.first_rows),
            counts: scratch.read(&self.row_counts),
            total: scratch.read(&self.offsets).narrow(0, self.held..self.held + 1)?,
        })
    }
}
