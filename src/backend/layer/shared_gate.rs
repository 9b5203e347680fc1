//! The gate of a shared expert, from other ops: it is a router with one expert, and a combine of
//! that expert's results.

use super::parts::{Buffer, Parts};
use super::run::Run;
use super::timeline::Cost;
use crate::ops::{
    Combine, CombineArgs, MoeLayer, Permute, PermuteArgs, Permuted, Router, RouterArgs,
    RouterWeights, Routing, Scoring,
};
use crate::{DType, Plan, Result};

pub(super) struct SharedGate {
    router: Plan<Router>,
    /// The sort is stable and every id is 0, so this numbers the rows for the combine.
    permute: Plan<Permute>,
    combine: Plan<Combine>,
    ids: Buffer,
    weights: [Buffer; 2],
    spans: [Buffer; 2],
    offsets: Buffer,
    slot_rows: Buffer,
    gated: Buffer,
}

impl SharedGate {
    pub fn plan(op: &MoeLayer, parts: &mut Parts<'_>) -> Result<Self> {
        let (tokens, hidden) = (op.tokens, op.config.hidden);
        let sigmoid = Routing::new(Scoring::Sigmoid).renormalize(false);
        Ok(Self {
            router: parts
                .plan(Router::new(tokens, 1, 1, hidden).routing(sigmoid).dtype(op.dtype))?,
            permute: parts.plan(Permute::new(tokens, 1, 1, 1).dtype(DType::F32).block_m(1))?,
            combine: parts.plan(Combine::new(tokens, 1, tokens, hidden))?,
            ids: parts.buffer(DType::I32, &[tokens, 1])?,
            weights: [
                parts.buffer(DType::F32, &[tokens, 1])?,
                parts.buffer(DType::F32, &[tokens, 1])?,
            ],
            spans: [parts.buffer(DType::I32, &[1])?, parts.buffer(DType::I32, &[1])?],
            offsets: parts.buffer(DType::I64, &[2])?,
            slot_rows: parts.buffer(DType::I32, &[tokens])?,
            gated: parts.buffer(DType::Bf16, &[tokens, hidden])?,
        })
    }

    /// Returns the shared expert's `results`, each row times its token's gate.
    pub fn run(&self, run: &Run<'_>, results: &Buffer) -> Result<&Buffer> {
        let gate = run.args.weights.shared_gate.expect("`bind` matched it with the config");
        let (states, [weights, sorted]) = (run.view(&run.args.hidden_states), &self.weights);
        let router = RouterWeights::new(run.view(&gate));
        let (ids, out) = (run.write(&self.ids), run.write(weights));
        run.part(&self.router, RouterArgs::new(states, router, ids, out))?;
        let out = Permuted {
            rows: run.write(sorted),
            padded_offsets: run.write(&self.spans[0]),
            padded_sizes: run.write(&self.spans[1]),
            offsets: run.write(&self.offsets),
            slot_rows: run.write(&self.slot_rows),
        };
        run.part(&self.permute, PermuteArgs::new(run.read(weights), run.read(&self.ids), out))?;
        let [rows, slot_rows, weights] = [results, &self.slot_rows, weights].map(|it| run.read(it));
        run.part(
            &self.combine,
            CombineArgs::new(rows, slot_rows, weights, run.write(&self.gated)),
        )?;

        let bytes = states.operand.bytes() + gate.bytes() + 2 * results.bytes();
        let cost = Cost { flops: 2 * states.operand.len(), bytes, ..Cost::default() };
        run.timeline.end("shared expert's gate", None, cost).map(|()| &self.gated)
    }
}
