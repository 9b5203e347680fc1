//! The layer as a sequence of other ops' plans, which any backend can run.

use super::combine::CombineStep;
use super::experts::{ExpertRows, ExpertsArgs, ExpertsShape};
use super::fp8_input::CodeCopy;
use super::input_weights::InputWeights;
use super::parts::{Buffer, Parts};
use super::projection::{Projection, Shape};
use super::route::{RouteStep, Routed};
use super::run::{LayerKernel, Run};
use super::sorting::Sorting;
use super::timeline::Cost;
use crate::ops::{MoeLayer, SwiGlu, SwiGluArgs};
use crate::{DType, Plan, Result};

pub(super) fn plan(op: &MoeLayer, parts: &mut Parts<'_>) -> Result<LayerKernel> {
    let (route, combine) = (RouteStep::plan(op, parts)?, CombineStep::plan(op, parts)?);
    let mut plan_experts = |shape| ComposedExperts::plan(&shape, parts);
    let experts = plan_experts(ExpertsShape::routed(op))?;
    let shared = ExpertsShape::shared(op).map(plan_experts).transpose()?;
    Ok(Box::new(move |run| {
        let mut routed = route.run(run)?;
        shared
            .iter()
            .try_for_each(|shared| shared.run(run, ExpertsArgs::shared(run.args), None))?;
        let ids = routed.ids;
        experts.run(run, ExpertsArgs::routed(run.args, &ids), Some(&mut routed))?;
        let addend = shared.as_ref().map(|shared| &shared.rows.results);
        combine.run(run, &routed, &experts.rows, addend).map(|()| routed.ids)
    }))
}

struct ComposedExperts {
    shape: ExpertsShape,
    sorting: Option<Sorting>,
    input_weights: Option<InputWeights>,
    copy: Option<CodeCopy>,
    inward: Projection,
    activation: Plan<SwiGlu>,
    outward: Projection,
    gate_up: Buffer,
    activated: Buffer,
    rows: ExpertRows,
}

impl ComposedExperts {
    fn plan(shape: &ExpertsShape, parts: &mut Parts<'_>) -> Result<Self> {
        let &ExpertsShape { layer, rows, intermediate, .. } = shape;
        let (hidden, activation) = (layer.config.hidden, shape.activation());
        let sorting = shape.groups.map(|held| Sorting::plan(shape, held, parts)).transpose()?;
        let weights_input = shape.weights_input();
        let project = |inputs, outputs| Shape { experts: *shape, inputs, outputs };
        let results = match &sorting {
            // The sorted rows have been multiplied before the results are written.
            Some(sorting) => sorting.rows.reused_as(0, DType::Bf16, &[rows, hidden])?,
            None => parts.buffer(DType::Bf16, &[rows, hidden])?,
        };
        Ok(Self {
            shape: *shape,
            input_weights: weights_input.then(|| InputWeights::plan(shape, parts)).transpose()?,
            copy: CodeCopy::plan(shape, parts)?,
            inward: Projection::plan(project(hidden, intermediate), layer.dtype, parts)?,
            activation: parts.plan(SwiGlu::new(rows, intermediate).activation(activation))?,
            outward: Projection::plan(project(intermediate, hidden), DType::Bf16, parts)?,
            gate_up: parts.buffer(DType::Bf16, &[rows, 2 * intermediate])?,
            activated: parts.buffer(DType::Bf16, &[rows, intermediate])?,
            rows: ExpertRows::new(shape, results, parts)?,
            sorting,
        })
    }

    /// Leaves in `routed` the weights that its results are still to be multiplied by.
    fn run(
        &self,
        run: &Run<'_>,
        experts: ExpertsArgs<'_>,
        routed: Option<&mut Routed>,
    ) -> Result<()> {
        let end = |name, cost| run.timeline.end(name, self.shape.shared_load(), cost);
        let (mut input, mut sorted) = (run.view(&run.args.hidden_states), None);
        if let Some((sorting, ids)) = self.sorting.as_ref().zip(experts.ids) {
            sorted = Some(sorting.run(run, ids, &self.rows)?);
            end("permute", Cost::moving_rows(&sorting.rows).plus_bytes(input.operand.bytes()))?;
            if let Some((weights, routed)) = self.input_weights.as_ref().zip(routed) {
                *routed = weights.run(run, routed, sorting, &self.rows)?;
            }
            input = run.read(&sorting.rows);
        }
        let (sorted, weights) = (sorted.as_ref(), experts.weights);
        let quantize = |name, projection: &Projection, rows| {
            projection.quantize(run, rows, sorted)?.map_or(Ok(()), |cost| end(name, cost))
        };
        if let Some(copy) = &self.copy
            && let Some(to) = self.inward.fp8_rows(run)
        {
            copy.to_rows(run, to, sorted.map(|_| run.at(&self.rows.slot_rows)))?;
            end("copy codes", Cost::default().plus_row_bytes(2 * self.shape.layer.config.hidden))?;
        } else {
            quantize("quantize input", &self.inward, input)?;
        }
        let width = self.shape.intermediate;
        for (name, weight, start) in [("gate", &weights.gate, 0), ("up", &weights.up, width)] {
            let half = run.write(&self.gate_up).narrow(1, start..start + width)?;
            end(name, self.inward.multiply(run, input, weight, sorted, half)?)?;
        }

        let mut args = SwiGluArgs::new(run.read(&self.gate_up), run.write(&self.activated));
        if let Some(sorted) = sorted {
            args = args.valid_rows(sorted.total);
        }
        if let Some(biases) = experts.biases {
            args = args.biases(run.view(&biases.gate), run.view(&biases.up));
            args = args.row_experts(run.read(&self.rows.row_experts));
        }
        run.part(&self.activation, args)?;
        let cost = Cost::moving_rows(&self.gate_up).plus_row_bytes(self.activated.row_bytes());
        end("activation", cost)?;

        let (activated, results) = (run.read(&self.activated), run.write(&self.rows.results));
        quantize("quantize activation", &self.outward, activated)?;
        end("down", self.outward.multiply(run, activated, &weights.down, sorted, results)?)
    }
}
