//! NVIDIA's candidates for the whole layer.

mod decode;
mod decode_grids;
mod fp8_gemms;
mod front;
mod gemv;
mod grouped;
mod mixed_gemms;
mod shape;
mod sort_quantize;

use self::front::{Front, Fronted};
use self::{decode::Decode, decode_grids::DecodeGrids, gemv::GemvExperts, grouped::GroupedChoice};
use super::params::decode::DECODE_WIDTHS;
use super::{Hopper, MEMORY_RATE, START_CLOCKS};
use crate::backend::Planning;
use crate::backend::layer::{Builder, CombineStep, ExpertsArgs, ExpertsShape, Layer};
use crate::backend::ranking::{Estimate, Grounds};
use crate::ops::MoeLayer;
use crate::{DType, Result};

pub(super) fn plan(hopper: &Hopper, op: &MoeLayer, planning: &Planning<'_>) -> Result<Layer> {
    let (machine, shape) = (hopper.machine(planning)?, ExpertsShape::routed(op));
    let front = Front::clocks(&shape, &machine);
    let plus = |of: Estimate, more| Grounds::Estimate(Estimate { clocks: of.clocks + more, ..of });
    let mut candidates = Vec::new();
    if let Some(estimate) = GemvExperts::estimate(&shape, &machine) {
        candidates.push((
            GemvExperts::name(&shape, &machine),
            plus(estimate, front),
            gemv(hopper, op),
        ));
    }
    for width in DECODE_WIDTHS.into_iter().filter(|_| machine.is_hopper()) {
        let offer = |grids: DecodeGrids| {
            (grids.name(), Grounds::Estimate(grids.estimate), decode(hopper, op, grids))
        };
        candidates.extend(DecodeGrids::new(op, width as usize, &machine).map(offer));
    }
    let shape = if machine.is_hopper() { shape.with_shared_expert() } else { shape };
    let front = Front::clocks(&shape, &machine);
    let rows = shape.expected_use()[0] + op.tokens as f64;
    let combine = START_CLOCKS + rows * DType::Bf16.bytes(op.config.hidden) as f64 / MEMORY_RATE;
    for choice in GroupedChoice::all(&shape, &machine) {
        let grounds = plus(choice.estimate, front + combine);
        candidates.push((choice.name(), grounds, grouped(hopper, op, choice)));
    }
    Layer::plan(op, planning, candidates)
}

fn decode<'a>(hopper: &'a Hopper, op: &'a MoeLayer, grids: DecodeGrids) -> Builder<'a> {
    Box::new(move |parts| {
        let layer = Decode::plan(hopper, op, grids, parts)?;
        Ok(Box::new(move |run| layer.run(run)))
    })
}

/// For a few tokens: it sorts nothing, and its down kernel combines.
fn gemv<'a>(hopper: &'a Hopper, op: &'a MoeLayer) -> Builder<'a> {
    Box::new(move |parts| {
        let front = Front::plan(hopper, op, None, parts)?;
        let experts = GemvExperts::plan(hopper, &ExpertsShape::routed(op), parts)?;
        Ok(Box::new(move |run| {
            let Fronted { routed, shared, .. } = front.run(run, None)?;
            let args = ExpertsArgs::routed(run.args, &routed.ids);
            experts.run(run, args, Some(&routed.weights), shared, &run.args.out)?;
            Ok(routed.ids)
        }))
    })
}

fn grouped<'a>(hopper: &'a Hopper, op: &'a MoeLayer, choice: GroupedChoice) -> Builder<'a> {
    Box::new(move |parts| {
        let (experts, combine) = (choice.plan(hopper, parts)?, CombineStep::plan(op, parts)?);
        let front = Front::plan(hopper, op, Some(&experts), parts)?;
        Ok(Box::new(move |run| {
            let Fronted { routed, prepared, shared } = front.run(run, Some(&experts))?;
            let rows = experts.run(run, ExpertsArgs::routed(run.args, &routed.ids), prepared)?;
            let shared = shared.or(experts.shared_results.as_ref());
            combine.run(run, &routed, rows, shared).map(|()| routed.ids)
        }))
    })
}
