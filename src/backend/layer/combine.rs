//! The weighted sum of each token's results as a step of its own, by the standalone op.

use super::experts::ExpertRows;
use super::parts::{Buffer, Parts};
use super::route::Routed;
use super::run::Run;
use super::timeline::Cost;
use crate::ops::{Combine, CombineArgs, MoeLayer};
use crate::{Plan, Result, ViewMut};

pub(crate) struct CombineStep(Plan<Combine>);

impl CombineStep {
    pub fn plan(op: &MoeLayer, parts: &mut Parts<'_>) -> Result<Self> {
        let (top_k, hidden) = (op.config.top_k, op.config.hidden);
        let combine = Combine::new(op.tokens, top_k, op.tokens * top_k, hidden);
        parts.plan(combine.output(op.dtype)).map(Self)
    }

    /// Writes the layer's output. `shared` is the shared expert's results.
    pub fn run(
        &self,
        run: &Run<'_>,
        routed: &Routed,
        rows: &ExpertRows,
        shared: Option<&Buffer>,
    ) -> Result<()> {
        let [results, slot_rows] = [&rows.results, &rows.slot_rows].map(|buffer| run.read(buffer));
        let out = ViewMut(run.view(&run.args.out));
        let mut args = CombineArgs::new(results, slot_rows, run.view(&routed.weights), out);
        let mut cost = Cost::moving_rows(&rows.results).plus_bytes(run.args.out.bytes());
        if let Some(biases) = &run.args.weights.biases {
            args = args.bias(run.view(&biases.down), run.read(&rows.row_experts));
        }
        if let Some(shared) = shared {
            (args, cost) = (args.addend(run.read(shared)), cost.plus_bytes(shared.bytes()));
        }
        run.part(&self.0, args)?;
        run.timeline.end("combine", None, cost)
    }
}
