//! The whole layer.

use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::{MoeConfig, MoeLayer, MoeLayerArgs};
use moekit::{View, ViewMut};
use pyo3::prelude::*;

use super::layer_weights::{Parameters, Tensors};
use super::quantize::fp8_scales;
use super::routing::routing;
use super::swiglu::activation;
use super::with;
use crate::call::Call;
use crate::dlpack::Object;
use crate::error::Result;

/// Without a router, `ids` gives the top-k. `total_experts` defaults as in `moekit.moe_layer`.
/// A seventh tensor in `shared` is the shared expert's gate. With `scales`, the hidden states are FP8.
///
/// With `planned_tokens` it runs nothing, and returns the size of a workspace for that many tokens.
#[pyfunction]
#[pyo3(signature = (
    hidden_states, ids, weights, experts, biases, shared, router_weight, logit_bias,
    correction_bias, out, scoring, renormalize, scale, groups, kept_groups, top_k, limit, alpha,
    power_of_two, format, shared_format, first_expert, total_experts, weight_on_input = false,
    scales = None, expert_map = None, counts = None, workspace = None, planned_tokens = None,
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
    scales: Option<&Object<'_>>,
    expert_map: Option<&Object<'_>>,
    counts: Option<&Object<'_>>,
    workspace: Option<&Object<'_>>,
    planned_tokens: Option<i64>,
) -> Result<Option<usize>> {
    let call = Call::new::<MoeLayer>(hidden_states);
    let (mut input, mut out) =
        call.read_and_write(("hidden_states", hidden_states), ("out", out))?;
    let mut scales = call.read_optional("hidden_states.scales", scales)?;
    let (tokens, hidden) = if counts.is_some() {
        let [_, capacity, hidden] = call.sizes("hidden_states", input.unwrap_or(out.view()))?;
        (capacity, hidden)
    } else {
        (input, scales, out) = token_rows(&call, input, scales, out)?;
        call.sizes("hidden_states", input.unwrap_or(out.view()))?.into()
    };
    let map = call.read_optional("expert_map", expert_map)?;
    let counts = call.read_optional("counts", counts)?;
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
        (None, None, None) if counts.is_some() && first == 0 && total_experts.is_none() => {
            (0, held)
        }
        _ if counts.is_some() => {
            let rule = "come with no router, `ids`, `weights`, `first_expert` or `total_experts`";
            return Err(call.invalid("counts", rule, format_args!("both")));
        }
        (Some(experts), ..) => (call.count("top_k", top_k)?, experts),
        (None, Some(ids), Some(_)) => {
            let [_, top_k] = call.sizes("ids", ids)?;
            (
                top_k,
                map.and_then(|map| map.shape().first().copied()).unwrap_or(top_k.max(first + held)),
            )
        }
        _ => return Err(call.invalid("router", "be given unless ids and weights are", None::<()>)),
    };
    let total = call.optional_count("total_experts", total_experts)?.unwrap_or(known_experts);
    let config = MoeConfig::new(total, top_k, hidden, intermediate)
        .routing(routing(&call, scoring, renormalize, scale, groups, kept_groups)?)
        .activation(activation(limit, alpha))
        .format(format)
        .weight_on_input(weight_on_input)
        .input_scales(fp8_scales(power_of_two));
    let config = parameters.with_shared(config);

    let dtype = input.filter(|_| scales.is_none()).unwrap_or(out.view()).dtype();
    let layer = |tokens| {
        let make = if counts.is_some() { MoeLayer::batched } else { MoeLayer::new };
        let op = make(config, tokens).dtype(dtype).fp8_input(scales.is_some());
        op.expect_routes(weights.is_some() || counts.is_some()).held_experts(first..first + held)
    };
    if let Some(tokens) = call.optional_count("tokens", planned_tokens)? {
        return call.workspace_bytes(layer(tokens)).map(Some);
    }
    let args = match (input, scales) {
        (Some(input), None) => MoeLayerArgs::new(input, parameters.weights, out),
        (None, None) => MoeLayerArgs::in_place(out, parameters.weights),
        (Some(codes), Some(scales)) => MoeLayerArgs::from_fp8(
            Fp8::new(codes, scales, ScaleBlock::Row),
            parameters.weights,
            out,
        ),
        (None, Some(_)) => {
            return Err(call.invalid("out", "not be the codes", format_args!("the same memory")));
        }
    };
    let args = with(with(args, map, MoeLayerArgs::expert_map), counts, MoeLayerArgs::counts);
    let args = match (ids, weights) {
        (None, None) => args,
        (Some(ids), None) => args.ids(ids),
        (Some(ids), Some(weights)) => args.routes(ids, weights),
        (None, Some(_)) => return Err(call.invalid("ids", "be given with `weights`", None::<()>)),
    };
    call.run_in(layer(tokens), args, workspace).map(|()| None)
}

/// Merges the leading axes of each, which costs PyTorch a microsecond or two for a tensor.
fn token_rows<'a>(
    call: &Call<'_>,
    input: Option<View<'a>>,
    scales: Option<View<'a>>,
    out: ViewMut<'a>,
) -> Result<(Option<View<'a>>, Option<View<'a>>, ViewMut<'a>)> {
    let (seen, given) = (out.view(), input.unwrap_or(out.view()));
    let (leading, hidden) = match given.shape() {
        [] | [_, _] => return Ok((input, scales, out)),
        [leading @ .., hidden] => (leading, *hidden),
    };
    let expect = |name, seen: &[usize], shape: &[usize]| match seen == shape {
        true => Ok(()),
        false => Err(call.invalid(name, format_args!("have shape {shape:?}"), seen)),
    };
    expect("out", seen.shape(), given.shape())?;
    let refuse = |name| {
        call.invalid(name, "be contiguous unless it has 2 axes", format_args!("other strides"))
    };
    let (tokens, dtype) = (leading.iter().product(), seen.dtype());
    let merge = |name, view: View<'a>, columns| {
        view.reinterpret(view.dtype(), &[tokens, columns]).map_err(|_| refuse(name))
    };
    let merge_scales = |scales: View<'a>| {
        let (name, shape) = ("hidden_states.scales", ScaleBlock::Row.scale_shape(given.shape()));
        expect(name, scales.shape(), &shape)?;
        merge(name, scales, shape[leading.len()])
    };
    let scales = scales.map(merge_scales).transpose()?;
    let name = if input.is_some() { "out" } else { "hidden_states" };
    let input = input.map(|input| merge("hidden_states", input, hidden)).transpose()?;
    Ok((input, scales, out.reinterpret(dtype, &[tokens, hidden]).map_err(|_| refuse(name))?))
}
