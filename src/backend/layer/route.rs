//! Routing as a step of its own, by the standalone router, and adapting the routes that a caller gives.

use super::parts::{Buffer, Parts};
use super::run::Run;
use super::timeline::Cost;
use crate::ops::layer::{LocalRoutes, LocalRoutesArgs, RouteSource, Routes};
use crate::ops::router::BoundRouter;
use crate::ops::{MoeConfig, MoeLayer, Router, RouterArgs};
use crate::tensor::Operand;
use crate::{DType, Plan, Result, ViewMut};

/// Each slot's expert and its FP32 weight, both contiguous.
pub(crate) struct Routed {
    pub ids: Operand,
    pub weights: Operand,
}

/// Where a layer's router leaves its choices.
pub(crate) struct RouteBuffers {
    ids: Buffer,
    weights: Buffer,
    local: Plan<LocalRoutes>,
}

impl RouteBuffers {
    pub fn router(op: &MoeLayer) -> Router {
        let MoeConfig { experts, top_k, hidden, routing, .. } = op.config;
        Router::new(op.tokens, top_k, experts, hidden).routing(routing).dtype(op.dtype)
    }

    pub fn new(op: &MoeLayer, parts: &mut Parts<'_>) -> Result<Self> {
        let shape = [op.tokens, op.config.top_k];
        Ok(Self {
            ids: parts.buffer(DType::I32, &shape)?,
            weights: parts.buffer(DType::F32, &shape)?,
            local: parts.plan(LocalRoutes(*op))?,
        })
    }

    /// A candidate that routes by itself writes here.
    pub fn outputs(&self, run: &Run<'_>) -> Routed {
        Routed { ids: run.at(&self.ids), weights: run.at(&self.weights) }
    }

    /// Calls `route` with the router's operands, unless the caller gave both ids and weights. With an
    /// expert map, the ids that this returns are not those that `route` wrote.
    pub fn fill(
        &self,
        run: &Run<'_>,
        route: impl FnOnce(&BoundRouter) -> Result<()>,
    ) -> Result<Routed> {
        let (map, plain) = (run.args.expert_map, |of: Operand| of.is_dense());
        let given = match run.args.routes {
            Routes::Given { ids, weights } => {
                if map.is_none() && plain(ids) && plain(weights) && weights.dtype == DType::F32 {
                    return Ok(Routed { ids, weights });
                }
                return self.adapt(run, RouteSource::Ids { ids, weights: Some(weights), map });
            }
            Routes::Counts(counts) => return self.adapt(run, RouteSource::Counts(counts)),
            Routes::Ids(ids) if plain(ids) => Some(ids),
            Routes::Ids(ids) => {
                Some(self.adapt(run, RouteSource::Ids { ids, weights: None, map: None })?.ids)
            }
            Routes::Router => None,
        };
        let router = run.args.weights.router.expect("`bind` requires it for these routes");
        let (hidden_states, Routed { ids, weights }) = (run.args.hidden_states, self.outputs(run));
        let ids = given.unwrap_or(ids);
        route(&BoundRouter { hidden_states, router, ids, ids_given: given.is_some(), weights })?;
        let flops = (2 * hidden_states.shape()[0]).saturating_mul(router.weight.len());
        let bytes = hidden_states.bytes() + router.weight.bytes();
        run.timeline.end("router", None, Cost { flops, bytes, ..Cost::default() })?;
        match map {
            Some(_) => self.adapt(run, RouteSource::Ids { ids, weights: None, map }),
            None => Ok(Routed { ids, weights }),
        }
    }

    fn adapt(&self, run: &Run<'_>, source: RouteSource) -> Result<Routed> {
        let Routed { ids, weights } = self.outputs(run);
        run.part(&self.local, LocalRoutesArgs { source, ids, weights })?;
        let cost = Cost::default().plus_bytes(2 * (ids.bytes() + weights.bytes()));
        run.timeline.end("adapt routes", None, cost).map(|()| Routed { ids, weights })
    }
}

pub(crate) struct RouteStep {
    router: Plan<Router>,
    pub buffers: RouteBuffers,
}

impl RouteStep {
    pub fn plan(op: &MoeLayer, parts: &mut Parts<'_>) -> Result<Self> {
        let router = parts.plan(RouteBuffers::router(op))?;
        Ok(Self { router, buffers: RouteBuffers::new(op, parts)? })
    }

    pub fn run(&self, run: &Run<'_>) -> Result<Routed> {
        self.buffers.fill(run, |bound| {
            let [states, ids, out] =
                [&bound.hidden_states, &bound.ids, &bound.weights].map(|operand| run.view(operand));
            let router = bound.router.map(|operand| run.view(operand));
            let args = match bound.ids_given {
                true => RouterArgs::for_ids(states, router, ids, ViewMut(out)),
                false => RouterArgs::new(states, router, ViewMut(ids), ViewMut(out)),
            };
            run.part(&self.router, args)
        })
    }
}
