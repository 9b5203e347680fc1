//! The whole layer.

use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::{
    ExpertBiases, ExpertWeights, MoeConfig, MoeLayer, MoeLayerArgs, MoeWeights, WeightFormat,
};
use moekit::{DType, View};
use pyo3::prelude::*;

use super::quantize::fp8_scales;
use super::routing::{router_weights, routing};
use super::swiglu::activation;
use crate::call::Call;
use crate::dlpack::Object;
use crate::error::Result;

/// The names of an expert's tensors, in the order of `moekit._types.flatten_experts`.
macro_rules! projections {
    ($owner:literal) => {
        projections!($owner: "gate", "gate.scales", "up", "up.scales", "down", "down.scales")
    };
    ($owner:literal: $($part:literal),*) => { [$(concat!($owner, ".", $part)),*] };
}

#[pyfunction]
pub fn moe_layer(
    hidden_states: &Object<'_>,
    ids: Option<&Object<'_>>,
    weights: Option<&Object<'_>>,
    experts: Vec<Object<'_>>,
    biases: Vec<Object<'_>>,
    shared: Vec<Object<'_>>,
    router_weight: Option<&Object<'_>>,
    logit_bias: Option<&Object<'_>>,
    correction_bias: Option<&Object<'_>>,
    out: &Object<'_>,
    scoring: &str,
    renormalize: bool,
    scale: f32,
    groups: i64,
    kept_groups: i64,
    top_k: i64,
    limit: Option<f32>,
    alpha: Option<f32>,
    power_of_two: bool,
    mx_experts: bool,
    mx_shared: bool,
    first_expert: i64,
    total_experts: i64,
) -> Result {
    let call = Call::new::<MoeLayer>(hidden_states);
    let (hidden_states, out) =
        (call.read("hidden_states", hidden_states)?, call.write("out", out)?);
    let [tokens, hidden] = call.sizes("hidden_states", hidden_states)?;
    let Some((experts, format, gate)) =
        expert_weights(&call, projections!("experts"), &experts, mx_experts)?
    else {
        return Err(call.invalid("experts", "be given", experts));
    };
    let [held, intermediate, _] = call.sizes("experts.gate", gate)?;
    let (total, top_k) = (call.count("total_experts", total_experts)?, call.count("top_k", top_k)?);
    let mut config = MoeConfig::new(total, top_k, hidden, intermediate)
        .routing(routing(&call, scoring, renormalize, scale, groups, kept_groups)?)
        .activation(activation(limit, alpha))
        .format(format)
        .input_scales(fp8_scales(power_of_two));

    let router = |weight| router_weights(&call, weight, logit_bias, correction_bias);
    let biases = call.read_list(["biases.gate", "biases.up", "biases.down"], &biases)?;
    let mut parameters = MoeWeights::new(experts)
        .router(router_weight.map(router).transpose()?)
        .biases(biases.map(|[gate, up, down]| ExpertBiases::new(gate, up, down)));
    if let Some((shared, format, gate)) =
        expert_weights(&call, projections!("shared"), &shared, mx_shared)?
    {
        let [intermediate, _] = call.sizes("shared.gate", gate)?;
        (config, parameters) = (config.shared(intermediate, format), parameters.shared(shared));
    }

    let args = MoeLayerArgs::new(hidden_states, parameters, out);
    let args = match (call.read_optional("ids", ids)?, call.read_optional("weights", weights)?) {
        (None, None) => args,
        (Some(ids), None) => args.ids(ids),
        (Some(ids), Some(weights)) => args.routes(ids, weights),
        (None, Some(_)) => return Err(call.invalid("ids", "be given with `weights`", None::<()>)),
    };
    let first = call.count("first_expert", first_expert)?;
    let op = MoeLayer::new(config, tokens).dtype(hidden_states.dtype());
    call.run(op.held_experts(first..first + held), args)
}

/// Also returns the gate's codes, for their shape. `mx` weights are shuffled.
fn expert_weights<'a>(
    call: &'a Call<'_>,
    names: [&'static str; 6],
    parts: &[Object<'_>],
    mx: bool,
) -> Result<Option<(ExpertWeights<View<'a>>, WeightFormat, View<'a>)>> {
    if mx && parts.len() == names.len() {
        let weight = |at: usize| {
            call.read_mx([names[at], names[at + 1]], &parts[at], &parts[at + 1], "shuffled_b")
        };
        let gate = weight(0)?;
        let fp4 = gate.codes.dtype() == DType::E2M1;
        let format = if fp4 { WeightFormat::Mxfp4 } else { WeightFormat::Mxfp8 };
        return Ok(Some((ExpertWeights::new(gate, weight(2)?, weight(4)?), format, gate.codes)));
    }
    Ok(call.read_list(names, parts)?.map(|parts| {
        let weight = |first: usize| Fp8::new(parts[first], parts[first + 1], ScaleBlock::Tile);
        (ExpertWeights::new(weight(0), weight(2), weight(4)), WeightFormat::Fp8, parts[0])
    }))
}
