//! The gate of a shared expert, which is a router with one expert.

use super::parts::{Buffer, Parts};
use super::run::Run;
use super::timeline::Cost;
use crate::ops::{MoeLayer, Router, RouterArgs, RouterWeights, Routing, Scoring};
use crate::{DType, Plan, Result};

pub(crate) struct SharedGate {
    router: Plan<Router>,
    ids: Buffer,
    weights: Buffer,
}

impl SharedGate {
    pub fn plan(op: &MoeLayer, parts: &mut Parts<'_>) -> Result<Option<Self>> {
        if !op.config.has_shared_gate() {
            return Ok(None);
        }
        let sigmoid = Routing::new(Scoring::Sigmoid).renormalize(false);
        let router = Router::new(op.tokens, 1, 1, op.config.hidden);
        Ok(Some(Self {
            router: parts.plan(router.routing(sigmoid).dtype(op.dtype))?,
            ids: parts.buffer(DType::I32, &[op.tokens, 1])?,
            weights: parts.buffer(DType::F32, &[op.tokens, 1])?,
        }))
    }

    /// Returns each token's weight for the shared expert.
    pub fn run(&self, run: &Run<'_>) -> Result<&Buffer> {
        let gate = run.args.weights.shared_gate.expect("`bind` matched it with the config");
        let (states, router) = (&run.args.hidden_states, RouterWeights::new(run.view(&gate)));
        let (ids, out) = (run.write(&self.ids), run.write(&self.weights));
        run.part(&self.router, RouterArgs::new(run.view(states), router, ids, out))?;
        let bytes = states.bytes() + gate.bytes();
        let cost = Cost { flops: 2 * states.len(), bytes, ..Cost::default() };
        run.timeline.end("shared expert's gate", None, cost).map(|()| &self.weights)
    }
}
