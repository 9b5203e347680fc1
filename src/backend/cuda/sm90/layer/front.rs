//! The router and the shared expert, as launches of their own before the routed experts.

use super::gemv::GemvExperts;
use super::grouped::{GroupedChoice, GroupedExperts};
use crate::backend::cuda::sm90::{Hopper, MEMORY_RATE, Machine, START_CLOCKS};
use crate::backend::layer::{Buffer, ExpertsArgs, ExpertsShape, Parts, RouteStep, Routed, Run};
use crate::ops::MoeLayer;
use crate::{DType, Result};

/// The router's multiply-adds in a clock.
const ROUTER_RATE: f64 = 33_000.0;

pub struct Front {
    route: RouteStep,
    grouped: Option<GroupedExperts>,
    /// Otherwise the shared expert runs on these, and leaves its results there.
    gemv: Option<(GemvExperts, Buffer)>,
}

/// The clocks of the shared expert, and its grouped GEMMs unless the GEMV kernels are faster.
fn fastest(shape: &ExpertsShape, machine: &Machine) -> (f64, Option<GroupedChoice>) {
    let gemv = GemvExperts::estimate(shape, machine).map_or(f64::INFINITY, |of| of.clocks);
    let grouped = GroupedChoice::all(shape, machine).into_iter();
    let all = grouped.map(|choice| (choice.estimate.clocks, Some(choice)));
    all.fold((gemv, None), |best, next| if next.0 < best.0 { next } else { best })
}

impl Front {
    pub fn clocks(op: &MoeLayer, machine: &Machine) -> f64 {
        let weights = op.config.experts as f64 * op.config.hidden as f64;
        let router = weights * (2.0 / MEMORY_RATE + op.tokens as f64 / ROUTER_RATE);
        let shared = ExpertsShape::shared(op).map_or(0.0, |shape| fastest(&shape, machine).0);
        4.0 * START_CLOCKS + router + shared
    }

    pub fn plan(hopper: &Hopper, op: &MoeLayer, parts: &mut Parts<'_>) -> Result<Self> {
        let mut front = Self { route: RouteStep::plan(op, parts)?, grouped: None, gemv: None };
        let Some(shape) = ExpertsShape::shared(op) else { return Ok(front) };
        if let (_, Some(choice)) = fastest(&shape, &hopper.machine(parts.planning)?) {
            front.grouped = Some(choice.plan(hopper, parts)?);
        } else {
            let results = parts.buffer(DType::Bf16, &[op.tokens, op.config.hidden])?;
            front.gemv = Some((GemvExperts::plan(hopper, &shape, parts)?, results));
        }
        Ok(front)
    }

    /// Returns the routing, and the shared expert's results.
    pub fn run(&self, run: &Run<'_>) -> Result<(Routed, Option<&Buffer>)> {
        let (routed, args) = (self.route.run(run)?, || ExpertsArgs::shared(run.args));
        if let Some((gemv, results)) = &self.gemv {
            gemv.run(run, args(), None, None, &run.at(results))?;
            return Ok((routed, Some(results)));
        }
        let rows = self.grouped.as_ref().map(|grouped| grouped.run(run, args())).transpose()?;
        Ok((routed, rows.map(|rows| &rows.results)))
    }
}
