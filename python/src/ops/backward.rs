//! The backward passes of the layer and the router.

use moekit::ViewMut;
use moekit::ops::{
    ExpertBiases, MoeConfig, MoeGradients, MoeLayerBackward, MoeLayerBackwardArgs, Router,
    RouterBackward, RouterBackwardArgs,
};
use pyo3::prelude::*;

use super::layer_weights::Tensors;
use super::quantize::fp8_scales;
use super::routing::{router_weights, routing};
use super::swiglu::activation;
use super::with;
use crate::call::Call;
use crate::dlpack::Object;
use crate::error::Result;

type Three<'py> = Option<[Object<'py>; 3]>;

/// The weights are as in `layer`. Each gradient of theirs is that of the gate, the up and the down.
#[pyfunction]
pub fn layer_backward(
    hidden_states: &Object<'_>,
    ids: &Object<'_>,
    weights: &Object<'_>,
    out_gradient: &Object<'_>,
    experts: Vec<Object<'_>>,
    biases: Vec<Object<'_>>,
    shared: Vec<Object<'_>>,
    to_hidden_states: &Object<'_>,
    to_weights: &Object<'_>,
    to_experts: Three<'_>,
    to_biases: Three<'_>,
    to_shared_gate: Option<&Object<'_>>,
    limit: Option<f32>,
    alpha: Option<f32>,
    power_of_two: bool,
    format: &str,
    shared_format: Option<&str>,
    first_expert: i64,
    weight_on_input: bool,
) -> Result {
    let call = Call::new::<MoeLayerBackward>(hidden_states);
    let hidden_states = call.read("hidden_states", hidden_states)?;
    let (ids, weights) = (call.read("ids", ids)?, call.read("weights", weights)?);
    let out_gradient = call.read("out_gradient", out_gradient)?;
    let to_states = call.write("gradients.hidden_states", to_hidden_states)?;
    let mut to = MoeGradients::new(to_states, call.write("gradients.weights", to_weights)?);
    let mut trainable = None;
    if let Some([gate, up, down]) = write_three(&call, "gradients.experts", &to_experts)? {
        trainable = Some(gate.view().dtype());
        to = to.experts(gate, up, down);
    }
    if let Some([gate, up, down]) = write_three(&call, "gradients.biases", &to_biases)? {
        to = to.biases(ExpertBiases::new(gate, up, down));
    }
    if let Some(gate) = to_shared_gate {
        to = to.shared_gate(call.write("gradients.shared_gate", gate)?);
    }

    let format = call.weight_format("format", format)?;
    let shared_format = shared_format.map(|name| call.weight_format("shared_format", name));
    let (shared_format, router) = (shared_format.transpose()?, [None; 3]);
    let (experts, biases, shared) = (&experts, &biases, &shared);
    let tensors = Tensors { experts, biases, shared, router, format, shared_format };
    let parameters = tensors.read(&call)?;
    let ([tokens, hidden], [_, top_k]) =
        (call.sizes("hidden_states", hidden_states)?, call.sizes("ids", ids)?);
    let first = call.count("first_expert", first_expert)?;
    let held = first..first + parameters.held;
    let config = MoeConfig::new(top_k.max(held.end), top_k, hidden, parameters.intermediate)
        .activation(activation(limit, alpha))
        .format(format)
        .weight_on_input(weight_on_input)
        .input_scales(fp8_scales(power_of_two));
    let config = parameters.with_shared(config);
    let op = MoeLayerBackward::new(config, tokens).dtype(hidden_states.dtype()).held_experts(held);
    let all = parameters.weights;
    let args = MoeLayerBackwardArgs::new(hidden_states, all, ids, weights, out_gradient, to);
    call.run(with(op, trainable, MoeLayerBackward::trainable), args)
}

fn write_three<'a>(
    call: &'a Call<'_>,
    name: &'static str,
    given: &Three<'_>,
) -> Result<Option<[ViewMut<'a>; 3]>> {
    let Some([gate, up, down]) = given else { return Ok(None) };
    Ok(Some([call.write(name, gate)?, call.write(name, up)?, call.write(name, down)?]))
}

#[pyfunction]
pub fn route_backward(
    hidden_states: &Object<'_>,
    ids: &Object<'_>,
    weight: &Object<'_>,
    logit_bias: Option<&Object<'_>>,
    weights_gradient: &Object<'_>,
    to_hidden_states: Option<&Object<'_>>,
    to_weight: Option<&Object<'_>>,
    to_logit_bias: Option<&Object<'_>>,
    scoring: &str,
    renormalize: bool,
    scale: f32,
) -> Result {
    let call = Call::new::<RouterBackward>(hidden_states);
    let hidden_states = call.read("hidden_states", hidden_states)?;
    let (ids, router) = (call.read("ids", ids)?, router_weights(&call, weight, logit_bias, None)?);
    let gradient = call.read("weights_gradient", weights_gradient)?;
    let [tokens, hidden] = call.sizes("hidden_states", hidden_states)?;
    let ([experts, _], [_, top_k]) =
        (call.sizes("router.weight", router.weight)?, call.sizes("ids", ids)?);
    let routing = routing(&call, scoring, renormalize, scale, 1, 1)?;
    let forward = Router::new(tokens, top_k, experts, hidden).routing(routing);

    let write = |name, to: Option<&Object<'_>>| to.map(|to| call.write(name, to)).transpose();
    let mut args = RouterBackwardArgs::new(hidden_states, router, ids, gradient);
    let to_states = write("hidden_states_gradient", to_hidden_states)?;
    args = with(args, to_states, RouterBackwardArgs::hidden_states_gradient);
    args = with(args, write("weight_gradient", to_weight)?, RouterBackwardArgs::weight_gradient);
    let to_bias = write("logit_bias_gradient", to_logit_bias)?;
    args = with(args, to_bias, RouterBackwardArgs::logit_bias_gradient);
    call.run(RouterBackward::new(forward.dtype(hidden_states.dtype())), args)
}
