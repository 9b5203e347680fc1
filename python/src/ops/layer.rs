//! The whole layer.

use moekit::ops::{MoeConfig, MoeLayer, MoeLayerArgs};
use moekit::{View, ViewMut};
use pyo3::prelude::*;

use super::layer_weights::{Parameters, Tensors};
use super::quantize::fp8_scales;
use super::routing::routing;
use super::swiglu::activation;
use crate::call::Call;
use crate::dlpack::Object;
use crate::error::Result;

/// Without a router, `ids` gives the top-k. `total_experts` defaults as in `moekit.moe_layer`.
/// A seventh tensor in `shared` is the shared expert's gate.
#[pyfunction]
#[pyo3(signature = (
    hidden_states, ids, weights, experts, biases, shared, router_weight, logit_bias,
    correction_bias, out, scoring, renormalize, scale, groups, kept_groups, top_k, limit, alpha,
    power_of_two, format, shared_format, first_expert, total_experts, weight_on_input = false,
))]
pub fn layer(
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
    format: &str,
    shared_format: Option<&str>,
    first_expert: i64,
    total_experts: Option<i64>,
    weight_on_input: bool,
) -> Result {
    let call = Call::new::<MoeLayer>(hidden_states);
    let (hidden_states, out) =
        token_rows(&call, call.read("hidden_states", hidden_states)?, call.write("out", out)?)?;
    let [tokens, hidden] = call.sizes("hidden_states", hidden_states)?;
    let (ids, weights) = (call.read_optional("ids", ids)?, call.read_optional("weights", weights)?);
    let format = call.weight_format("format", format)?;
    let shared_format = shared_format.map(|name| call.weight_format("shared_format", name));
    let shared_format = shared_format.transpose()?;
    let router = [router_weight, logit_bias, correction_bias];
    let tensors = Tensors {
        experts: &experts,
        biases: &biases,
        shared: &shared,
        router,
        format,
        shared_format,
    };
    let parameters = tensors.read(&call)?;
    let Parameters { held, intermediate, .. } = *parameters;

    let first = call.count("first_expert", first_expert)?;
    let (top_k, known_experts) = match (parameters.routed_experts, ids, weights) {
        (Some(experts), ..) => (call.count("top_k", top_k)?, experts),
        (None, Some(ids), Some(_)) => {
            let [_, top_k] = call.sizes("ids", ids)?;
            (top_k, top_k.max(first + held))
        }
        _ => return Err(call.invalid("router", "be given unless ids and weights are", None::<()>)),
    };
    let total = call.optional_count("total_experts", total_experts)?.unwrap_or(known_experts);
    let mut config = MoeConfig::new(total, top_k, hidden, intermediate)
        .routing(routing(&call, scoring, renormalize, scale, groups, kept_groups)?)
        .activation(activation(limit, alpha))
        .format(format)
        .weight_on_input(weight_on_input)
        .input_scales(fp8_scales(power_of_two));
    if let Some((intermediate, format)) = parameters.shared {
        config = match parameters.weights.shared_gate {
            Some(_) => config.gated_shared(intermediate, format),
            None => config.shared(intermediate, format),
        };
    }

    let args = MoeLayerArgs::new(hidden_states, parameters.weights, out);
    let args = match (ids, weights) {
        (None, None) => args,
        (Some(ids), None) => args.ids(ids),
        (Some(ids), Some(weights)) => args.routes(ids, weights),
        (None, Some(_)) => return Err(call.invalid("ids", "be given with `weights`", None::<()>)),
    };
    let op = MoeLayer::new(config, tokens).dtype(hidden_states.dtype());
    call.run(op.held_experts(first..first + held), args)
}

/// Merges the leading axes of both, which costs PyTorch a microsecond or two for each tensor.
fn token_rows<'a>(
    call: &Call<'_>,
    input: View<'a>,
    out: ViewMut<'a>,
) -> Result<(View<'a>, ViewMut<'a>)> {
    let rows = match input.shape() {
        [] | [_, _] => return Ok((input, out)),
        [leading @ .., hidden] => [leading.iter().product(), *hidden],
    };
    let (seen, dtype) = (out.view(), out.view().dtype());
    if seen.shape() != input.shape() {
        return Err(call.invalid(
            "out",
            format_args!("have shape {:?}", input.shape()),
            seen.shape(),
        ));
    }
    let refuse = |name| {
        call.invalid(name, "be contiguous unless it has 2 axes", format_args!("other strides"))
    };
    let input = input.reinterpret(input.dtype(), &rows).map_err(|_| refuse("hidden_states"))?;
    Ok((input, out.reinterpret(dtype, &rows).map_err(|_| refuse("out"))?))
}
