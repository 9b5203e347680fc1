//! NVIDIA's candidates for the whole layer.

mod decode;
mod decode_grids;
mod fp8_gemms;
mod front;
mod gemv;
mod grouped;
mod mixed_gemms;
mod mixed_pair;
mod prefetch;
mod shape;
mod sort_quantize;
mod tiled_pair;

use self::front::{Front, Fronted};
use self::gemv::{Addend, GemvExperts};
use self::{decode::Decode, decode_grids::DecodeGrids, grouped::GroupedChoice};
use super::params::decode::DECODE_WIDTHS;
use super::{Nvidia, START_CLOCKS};
use crate::backend::Planning;
use crate::backend::layer::{Builder, CombineStep, ExpertsArgs, ExpertsShape, Layer, SharedGate};
use crate::backend::ranking::{Estimate, Grounds};
use crate::ops::MoeLayer;
use crate::{DType, Result};

/// About how many more launches the composed layer takes than the grouped one.
const COMPOSED_LAUNCHES: f64 = 8.0;

pub(super) fn plan(nvidia: &Nvidia, op: &MoeLayer, planning: &Planning<'_>) -> Result<Layer> {
    let (machine, shape) = (nvidia.machine(planning)?, ExpertsShape::routed(op));
    let plus = |of: Estimate, more| Estimate { clocks: of.clocks + more, ..of };
    let mut candidates = Vec::new();
    let by_gemv = [ExpertsShape::shared(op), None].into_iter().filter_map(|joined| {
        let experts = GemvExperts::estimate(&shape, joined.as_ref(), &machine)?;
        Some((plus(experts, Front::clocks(op, joined.is_some(), &machine)), joined))
    });
    if let Some((estimate, joined)) = by_gemv.min_by(|a, b| a.0.clocks.total_cmp(&b.0.clocks)) {
        candidates.push((GemvExperts::name(&shape, &machine), estimate, gemv(nvidia, op, joined)));
    }
    for width in DECODE_WIDTHS.into_iter().filter(|_| machine.is_hopper()) {
        let offer = |grids: DecodeGrids| (grids.name(), grids.estimate, decode(nvidia, op, grids));
        candidates.extend(DecodeGrids::new(op, width as usize, &machine).map(offer));
    }
    let shape = shape.with_shared_expert();
    let front = Front::clocks(op, shape.shared_rows > 0, &machine);
    let rows = shape.expected_use()[0] + op.tokens as f64;
    let combine =
        START_CLOCKS + rows * DType::Bf16.bytes(op.config.hidden) as f64 / machine.memory_rate;
    let mut worst = f64::INFINITY;
    for choice in GroupedChoice::all(&shape, &machine) {
        let estimate = plus(choice.estimate, front + combine);
        match shape.suits_gated_gemm() {
            true => candidates.push((choice.name(), estimate, grouped(nvidia, op, choice))),
            // The composed layer ranks last, so nothing that is slower than it may be offered.
            false => worst = worst.min(estimate.clocks + COMPOSED_LAUNCHES * START_CLOCKS),
        }
    }
    let offered = candidates.into_iter().filter(|(_, estimate, _)| estimate.clocks < worst);
    let offered = offered.map(|(name, estimate, build)| (name, Grounds::Estimate(estimate), build));
    Layer::plan(op, planning, offered.collect())
}

fn decode<'a>(nvidia: &'a Nvidia, op: &'a MoeLayer, grids: DecodeGrids) -> Builder<'a> {
    Box::new(move |parts| {
        let layer = Decode::plan(nvidia, op, grids, parts)?;
        Ok(Box::new(move |run| layer.run(run)))
    })
}

/// For a few tokens: it sorts nothing, and its down kernel combines.
fn gemv<'a>(nvidia: &'a Nvidia, op: &'a MoeLayer, joined: Option<ExpertsShape>) -> Builder<'a> {
    Box::new(move |parts| {
        let front = Front::plan(nvidia, op, None, joined.is_some(), parts)?;
        let experts = GemvExperts::plan(nvidia, &ExpertsShape::routed(op), joined.as_ref(), parts)?;
        let gate = SharedGate::plan(op, parts)?;
        Ok(Box::new(move |run| {
            let weights = gate.as_ref().map(|gate| gate.run(run)).transpose()?;
            let Fronted { routed, shared, .. } = front.run(run, None)?;
            let shared = Addend { rows: shared, weights };
            let args = ExpertsArgs::routed(run.args, &routed.ids);
            experts.run(run, args, Some(&routed.weights), shared, &run.args.out)?;
            Ok(routed.ids)
        }))
    })
}

fn grouped<'a>(nvidia: &'a Nvidia, op: &'a MoeLayer, choice: GroupedChoice) -> Builder<'a> {
    Box::new(move |parts| {
        let (experts, combine) = (choice.plan(nvidia, parts)?, CombineStep::plan(op, parts)?);
        let is_joined = experts.shared_results.is_some();
        let front = Front::plan(nvidia, op, Some(&experts), is_joined, parts)?;
        Ok(Box::new(move |run| {
            let Fronted { routed, prepared, shared } = front.run(run, Some(&experts))?;
            let rows = experts.run(run, ExpertsArgs::routed(run.args, &routed.ids), prepared)?;
            let shared = shared.or(experts.shared_results.as_ref());
            combine.run(run, &routed, rows, shared).map(|()| routed.ids)
        }))
    })
}
