//! Loading a layer of a Hugging Face folder into PyTorch's tensors.

use std::path::PathBuf;

use moekit::checkpoint::{Checkpoint, LoadedLayer};
use moekit::format::Fp8Scales;
use moekit::ops::{Activation, ExpertBiases, ExpertWeights, MoeConfig, Routing, WeightFormat};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::Call;
use crate::copies::Copier;
use crate::dlpack::Object;
use crate::error::{Error, Result};
use crate::ops::routing::SCORINGS;

const OP: &str = "from_checkpoint";

/// Returns what `moekit.nn.MoeLayer.from_checkpoint` reads, on the device of `like`.
/// `listed` names the experts one by one, in place of the range `held`.
#[pyfunction]
#[pyo3(signature = (like, folder, index, format, held, listed = None))]
pub fn load_layer<'py>(
    like: &Object<'py>,
    folder: PathBuf,
    index: i64,
    format: Option<&str>,
    held: Option<(i64, i64)>,
    listed: Option<Vec<usize>>,
) -> Result<Bound<'py, PyDict>> {
    let call = Call::named(OP, like);
    call.read("device", like)?;
    let index = call.count("layer", index)?;
    let format = format.map(|name| call.weight_format("format", name)).transpose()?;
    let held = match held {
        Some((first, end)) => Some(call.count("experts", first)?..call.count("experts", end)?),
        None => None,
    };
    let LoadedLayer { config, weights, token_table, separate_router, .. } =
        call.on_stream(|stream| {
            let stored = Checkpoint::open(folder)?.layer(index)?.format(format);
            match (listed, held) {
                (Some(listed), _) => stored.load_listed_experts(stream, &listed),
                (None, Some(held)) => stored.load_experts(stream, held),
                (None, None) => stored.load(stream),
            }
        })?;

    let copier = Copier { call: &call, like };
    let copy = |tensor| copier.tensor(tensor);
    let copy_experts = |experts: ExpertWeights, format: WeightFormat| -> Result<_> {
        if config.activation != Activation::ReGlu {
            return Ok((copier.experts(experts)?, format.to_string()));
        }
        // Only ungated experts load so. Their gate is their up, and is copied once.
        let [(up, up_extra), (down, down_extra)] =
            [copier.weight(experts.up)?, copier.weight(experts.down)?];
        let extras = [up_extra.clone(), up_extra, down_extra].into_iter().flatten();
        let flat = [up.clone(), up, down].into_iter().flatten().chain(extras).collect();
        Ok((flat, format.to_string()))
    };
    let parts = settings(like.py(), &config)?;
    parts.set_item("experts", copy_experts(weights.experts, config.format)?)?;
    let shared = weights.shared.zip(config.shared);
    let shared = shared.map(|(weights, expert)| copy_experts(weights, expert.format));
    parts.set_item("shared", shared.transpose()?)?;
    parts.set_item("shared_gate", weights.shared_gate.map(copy).transpose()?)?;
    let copy_biases = |ExpertBiases { gate, up, down, .. }| -> Result<_> {
        Ok((copy(gate)?, copy(up)?, copy(down)?))
    };
    parts.set_item("biases", weights.biases.map(copy_biases).transpose()?)?;
    parts.set_item("separate_router", separate_router.is_some())?;
    let (router, expert_scales) =
        separate_router.map_or((weights.router, None), |it| (Some(it.weights), it.expert_scales));
    parts.set_item("expert_scales", expert_scales.map(copy).transpose()?)?;
    let router = router.ok_or_else(|| unknown("a layer without a router"))?;
    parts.set_item("router_weight", copy(router.weight)?)?;
    parts.set_item("logit_bias", router.logit_bias.map(copy).transpose()?)?;
    parts.set_item("correction_bias", router.correction_bias.map(copy).transpose()?)?;
    parts.set_item("token_table", token_table.as_ref().map(|table| table.as_slice()))?;
    Ok(parts)
}

fn settings<'py>(py: Python<'py>, config: &MoeConfig) -> Result<Bound<'py, PyDict>> {
    let Routing { scoring, renormalize, scale, groups, kept_groups, .. } = config.routing;
    let (scoring, _) = SCORINGS.iter().find(|row| row.1 == scoring).ok_or(unknown(scoring))?;
    let activation = match config.activation {
        Activation::SwiGlu => (None, None),
        Activation::Clamped { limit } => (Some(limit), None),
        Activation::GptOss { limit, alpha } => (Some(limit), Some(alpha)),
        Activation::ReGlu => (None, Some(f32::INFINITY)),
        Activation::GeGlu => (None, Some(f32::NEG_INFINITY)),
        Activation::Situ { gate_limit, up_limit } => (Some(-gate_limit), Some(-up_limit)),
        Activation::ClampedSilu { limit, shared_limit } => (Some(limit), Some(-shared_limit)),
        other => return Err(unknown(other)),
    };
    let parts = PyDict::new(py);
    parts.set_item("rule", (config.top_k, scoring, renormalize, scale, groups, kept_groups))?;
    parts.set_item("activation", activation)?;
    parts.set_item("weight_on_input", config.weight_on_input)?;
    parts.set_item("power_of_two", config.input_scales == Fp8Scales::PowerOfTwo)?;
    Ok(parts)
}

fn unknown(value: impl std::fmt::Debug) -> Error {
    Error::not_bound(OP, value)
}
