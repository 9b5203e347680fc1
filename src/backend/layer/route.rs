//! Routing as a step of its own, by the standalone router.

use super::parts::{Buffer, Parts};
use super::run::Run;
use super::timeline::Cost;
use crate::ops::layer::Routes;
use crate::ops::{MoeConfig, MoeLayer, Router, RouterArgs};
use crate::tensor::Operand;
use crate::{DType, Plan, Result};

/// Each slot's expert and its weight.
pub(crate) struct Routed {
    pub ids: Operand,
    pub weights: Operand,
}

pub(crate) struct RouteStep {
    router: Plan<Router>,
    ids: Buffer,
    weights: Buffer,
}

impl RouteStep {
    pub fn plan(op: &MoeLayer, parts: &mut Parts<'_>) -> Result<Self> {
        let MoeConfig { experts, top_k, hidden, routing, .. } = op.config;
        let router = Router::new(op.tokens, top_k, experts, hidden).routing(routing);
        Ok(Self {
            router: parts.plan(router.dtype(op.dtype))?,
            ids: parts.buffer(DType::I32, &[op.tokens, top_k])?,
            weights: parts.buffer(DType::F32, &[op.tokens, top_k])?,
        })
    }

    /// Where it writes, which a candidate that routes by itself may do in its place.
    pub fn outputs(&self, run: &Run<'_>) -> Routed {
        Routed { ids: run.at(&self.ids), weights: run.at(&self.weights) }
    }

    pub fn run(&self, run: &Run<'_>) -> Result<Routed> {
        let given = match run.args.routes {
            Routes::Given { ids, weights } => return Ok(Routed { ids, weights }),
            Routes::Ids(ids) => Some(ids),
            Routes::Router => None,
        };
        let router = run.args.weights.router.as_ref().expect("`bind` requires it for these routes");
        let (states, out) = (&run.args.hidden_states, run.write(&self.weights));
        let weights = router.map(|operand| run.view(operand));
        let args = match &given {
            Some(ids) => RouterArgs::for_ids(run.view(states), weights, run.view(ids), out),
            None => RouterArgs::new(run.view(states), weights, run.write(&self.ids), out),
        };
        run.part(&self.router, args)?;
        let flops = (2 * states.shape()[0]).saturating_mul(router.weight.len());
        let bytes = states.bytes() + router.weight.bytes();
        run.timeline.end("router", None, Cost { flops, bytes, ..Cost::default() })?;
        let Routed { ids, weights } = self.outputs(run);
        Ok(Routed { ids: given.unwrap_or(ids), weights })
    }
}
