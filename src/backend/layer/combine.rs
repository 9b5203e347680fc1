//! The weighted sum of each token's results as a step of its own, by the standalone op.

use super::experts::ExpertRows;
use super::parts::{Buffer, Parts};
use super::route::Routed;
use super::run::Run;
use super::shared_gate::SharedGate;
use super::timeline::Cost;
use crate::ops::{Combine, CombineArgs, MoeLayer};
use crate::{Plan, Result, ViewMut};

pub(crate) struct CombineStep {
    combine: Plan<Combine>,
    gate: Option<SharedGate>,
}

impl CombineStep {
    pub fn plan(op: &MoeLayer, parts: &mut Parts<'_>) -> Result<Self> {
        let (top_k, hidden) = (op.config.top_k, op.config.hidden);
        let combine = Combine::new(op.tokens, top_k, op.tokens * top_k, hidden);
        Ok(Self {
            combine: parts.plan(combine.output(op.dtype))?,
            gate: SharedGate::plan(op, parts)?,
        })
    }

    /// Writes the layer's output. `shared` is the shared expert's results, before its gate.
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
            let gate = self.gate.as_ref().map(|gate| gate.run(run)).transpose()?;
            args = args.addend(run.read(shared)).addend_weights(gate.map(|gate| run.read(gate)));
            cost = cost.plus_bytes(shared.bytes());
        }
        run.part(&self.combine, args)?;
        run.timeline.end("combine", None, cost)
    }
}
