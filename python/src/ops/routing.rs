//! The router, and moving rows to their experts and back.

use moekit::View;
use moekit::ops::{
    Combine, CombineArgs, Permute, PermuteArgs, Permuted, Router, RouterArgs, RouterWeights,
    Routing, Scoring,
};
use pyo3::prelude::*;

use super::with;
use crate::call::Call;
use crate::dlpack::Object;
use crate::error::Result;

pub const SCORINGS: [(&str, Scoring); 3] = [
    ("softmax", Scoring::Softmax),
    ("sigmoid", Scoring::Sigmoid),
    ("sqrt_softplus", Scoring::SqrtSoftplus),
];

/// Either `ids` is given, or `out_ids` is.
#[pyfunction]
pub fn route(
    hidden_states: &Object<'_>,
    ids: Option<&Object<'_>>,
    weight: &Object<'_>,
    logit_bias: Option<&Object<'_>>,
    correction_bias: Option<&Object<'_>>,
    out_ids: Option<&Object<'_>>,
    out_weights: &Object<'_>,
    scoring: &str,
    renormalize: bool,
    scale: f32,
    groups: i64,
    kept_groups: i64,
) -> Result {
    let call = Call::new::<Router>(hidden_states);
    let hidden_states = call.read("hidden_states", hidden_states)?;
    let router = router_weights(&call, weight, logit_bias, correction_bias)?;
    let weights = call.write("weights", out_weights)?;
    let [tokens, hidden] = call.sizes("hidden_states", hidden_states)?;
    let [experts, _] = call.sizes("router.weight", router.weight)?;
    let [_, top_k] = call.sizes("weights", weights.view())?;
    let routing = routing(&call, scoring, renormalize, scale, groups, kept_groups)?;
    let op = Router::new(tokens, top_k, experts, hidden).routing(routing);
    let args = match (ids, out_ids) {
        (Some(ids), None) => {
            RouterArgs::for_ids(hidden_states, router, call.read("ids", ids)?, weights)
        }
        (None, Some(ids)) => {
            RouterArgs::new(hidden_states, router, call.write("ids", ids)?, weights)
        }
        both => return Err(call.invalid("ids", "be either an input or an output", both)),
    };
    call.run(op.dtype(hidden_states.dtype()), args)
}

#[pyfunction]
pub fn permute(
    hidden_states: &Object<'_>,
    ids: &Object<'_>,
    rows: &Object<'_>,
    padded_offsets: &Object<'_>,
    padded_sizes: &Object<'_>,
    offsets: &Object<'_>,
    slot_rows: &Object<'_>,
    row_slots: Option<&Object<'_>>,
    row_experts: Option<&Object<'_>>,
    experts: i64,
    block_m: i64,
    first_expert: i64,
) -> Result {
    let call = Call::new::<Permute>(hidden_states);
    let (hidden_states, ids) = (call.read("hidden_states", hidden_states)?, call.read("ids", ids)?);
    let out = Permuted {
        rows: call.write("rows", rows)?,
        padded_offsets: call.write("padded_offsets", padded_offsets)?,
        padded_sizes: call.write("padded_sizes", padded_sizes)?,
        offsets: call.write("offsets", offsets)?,
        slot_rows: call.write("slot_rows", slot_rows)?,
    };
    let [tokens, hidden] = call.sizes("hidden_states", hidden_states)?;
    let [_, top_k] = call.sizes("ids", ids)?;
    let op = Permute::new(tokens, top_k, call.count("experts", experts)?, hidden)
        .dtype(hidden_states.dtype())
        .block_m(call.count("block_m", block_m)?)
        .first_expert(call.count("first_expert", first_expert)?);
    let write = |name, out: Option<_>| out.map(|out| call.write(name, out)).transpose();
    let args = PermuteArgs::new(hidden_states, ids, out);
    let args = with(args, write("row_slots", row_slots)?, PermuteArgs::row_slots);
    call.run(op, with(args, write("row_experts", row_experts)?, PermuteArgs::row_experts))
}

#[pyfunction]
pub fn combine(
    rows: &Object<'_>,
    slot_rows: &Object<'_>,
    weights: &Object<'_>,
    bias: Option<&Object<'_>>,
    row_experts: Option<&Object<'_>>,
    addend: Option<&Object<'_>>,
    out: &Object<'_>,
) -> Result {
    let call = Call::new::<Combine>(rows);
    let (rows, slot_rows) = (call.read("rows", rows)?, call.read("slot_rows", slot_rows)?);
    let (weights, out) = (call.read("weights", weights)?, call.write("out", out)?);
    let [capacity, hidden] = call.sizes("rows", rows)?;
    let [tokens, top_k] = call.sizes("weights", weights)?;
    let op = Combine::new(tokens, top_k, capacity, hidden).dtype(rows.dtype());
    let op = op.output(out.view().dtype());
    let args = CombineArgs::new(rows, slot_rows, weights, out);
    let args = with(args, call.read_optional("addend", addend)?, CombineArgs::addend);
    match (call.read_optional("bias", bias)?, call.read_optional("row_experts", row_experts)?) {
        (None, None) => call.run(op, args),
        (Some(bias), Some(row_experts)) => call.run(op, args.bias(bias, row_experts)),
        (_, seen) => Err(call.invalid("row_experts", "be given exactly when `bias` is", seen)),
    }
}

pub fn router_weights<'a>(
    call: &'a Call<'_>,
    weight: &Object<'_>,
    logit_bias: Option<&Object<'_>>,
    correction_bias: Option<&Object<'_>>,
) -> Result<RouterWeights<View<'a>>> {
    Ok(RouterWeights::new(call.read("router.weight", weight)?)
        .logit_bias(call.read_optional("router.logit_bias", logit_bias)?)
        .correction_bias(call.read_optional("router.correction_bias", correction_bias)?))
}

pub fn routing(
    call: &Call<'_>,
    scoring: &str,
    renormalize: bool,
    scale: f32,
    groups: i64,
    kept_groups: i64,
) -> Result<Routing> {
    Ok(Routing::new(call.choice("router.scoring", scoring, SCORINGS)?)
        .renormalize(renormalize)
        .scale(scale)
        .groups(
            call.count("router.groups", groups)?,
            call.count("router.kept_groups", kept_groups)?,
        ))
}
