//! Routing weights that apply to the experts' input, from other ops. Each slot is treated as a token
//! with one choice: a combine weights its row, and a permute sorts the rows again.

use super::experts::{ExpertRows, ExpertsShape};
use super::parts::{Buffer, Parts};
use super::route::Routed;
use super::run::Run;
use super::sorting::Sorting;
use super::timeline::Cost;
use crate::ops::{Combine, CombineArgs, MoeLayer, Permute, Router, RouterArgs, RouterWeights};
use crate::tensor::Operand;
use crate::{DType, Op, Plan, Result};

pub(super) struct InputWeights {
    combine: Plan<Combine>,
    permute: Plan<Permute>,
    weighted: Buffer,
    /// A softmax over one expert is 1, which is what the results are then weighted by.
    router: Plan<Router>,
    no_states: Buffer,
    no_weight: Buffer,
    zeros: Buffer,
    ones: Buffer,
}

impl InputWeights {
    pub fn plan(shape: &ExpertsShape, parts: &mut Parts<'_>) -> Result<Self> {
        let (slots, hidden, dtype) = (shape.rows, shape.layer.config.hidden, shape.layer.dtype);
        Ok(Self {
            combine: parts.plan(Combine::new(slots, 1, slots, hidden).dtype(dtype))?,
            permute: parts.plan(Sorting::permute(shape, [slots, 1]))?,
            weighted: parts.buffer(dtype, &[slots, hidden])?,
            router: parts.plan(Router::new(slots, 1, 1, 0))?,
            no_states: parts.buffer(DType::Bf16, &[slots, 0])?,
            no_weight: parts.buffer(DType::Bf16, &[1, 0])?,
            zeros: parts.buffer(DType::I32, &[slots, 1])?,
            ones: parts.buffer(DType::F32, &[slots, 1])?,
        })
    }

    /// Weights the rows that `sorting` holds. Returns the routes for the layer's combine.
    pub fn run(
        &self,
        run: &Run<'_>,
        routed: &Routed,
        sorting: &Sorting,
        rows: &ExpertRows,
    ) -> Result<Routed> {
        // Both are contiguous.
        let by_slot =
            |it: &Operand| Operand::dense(MoeLayer::NAME, it.address, it.dtype, &[it.len(), 1]);
        let (ids, weights) = (by_slot(&routed.ids)?, run.view(&by_slot(&routed.weights)?));
        let [sorted, slot_rows] = [&sorting.rows, &rows.slot_rows].map(|it| run.read(it));
        let args = CombineArgs::new(sorted, slot_rows, weights, run.write(&self.weighted));
        run.part(&self.combine, args)?;
        sorting.sort(run, &self.permute, run.read(&self.weighted), &ids, rows)?;

        let router = RouterWeights::new(run.read(&self.no_weight));
        let (zeros, ones) = (run.write(&self.zeros), run.write(&self.ones));
        run.part(&self.router, RouterArgs::new(run.read(&self.no_states), router, zeros, ones))?;
        let cost = Cost::default().plus_row_bytes(4 * self.weighted.row_bytes());
        run.timeline.end("weight input", None, cost)?;
        let ones = run.at(&self.ones).address;
        let weights = Operand::dense(MoeLayer::NAME, ones, DType::F32, routed.weights.shape())?;
        Ok(Routed { ids: routed.ids, weights })
    }
}
