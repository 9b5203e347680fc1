//! Loading a layer of a Hugging Face folder into PyTorch's tensors.

use std::path::PathBuf;

use moekit::checkpoint::{Checkpoint, LoadedLayer};
use moekit::format::Fp8Scales;
use moekit::ops::{
    Activation, ExpertBiases, ExpertWeights, MoeConfig, Routing, Weight, WeightFormat,
};
use moekit::{DType, Frozen};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::Call;
use crate::dlpack::Object;
use crate::error::{Error, Result};
use crate::ops::routing::SCORINGS;

const OP: &str = "from_checkpoint";

/// Returns what `moekit.nn.MoeLayer.from_checkpoint` reads, on the device of `like`.
#[pyfunction]
pub fn load_layer<'py>(
    like: &Object<'py>,
    folder: PathBuf,
    index: i64,
    format: Option<&str>,
    held: Option<(i64, i64)>,
) -> Result<Bound<'py, PyDict>> {
    let call = Call::named(OP, like);
    call.read("device", like)?;
    let index = call.count("layer", index)?;
    let format = format.map(|name| call.weight_format("format", name)).transpose()?;
    let held = match held {
        Some((first, end)) => Some(call.count("experts", first)?..call.count("experts", end)?),
        None => None,
    };
    let LoadedLayer { config, weights, token_table, .. } = call.on_stream(|stream| {
        let stored = Checkpoint::open(folder)?.layer(index)?.format(format);
        held.map_or_else(|| stored.load(stream), |held| stored.load_experts(stream, held))
    })?;

    // Each part is freed as soon as it is copied.
    let copy = |tensor| copy_to_torch(&call, like, tensor);
    let copy_experts = |ExpertWeights { gate, up, down, .. }, format: WeightFormat| -> Result<_> {
        let mut flat = Vec::new();
        for weight in [gate, up, down] {
            flat.extend(match weight {
                Weight::Fp8(fp8) => [copy(fp8.codes)?, copy(fp8.scales)?],
                Weight::Mx(mx) => [copy(mx.codes)?, copy(mx.scales)?],
                other => return Err(unknown(other)),
            });
        }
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
    let router = weights.router.ok_or_else(|| unknown("a layer without a router"))?;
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
        other => return Err(unknown(other)),
    };
    let parts = PyDict::new(py);
    parts.set_item("rule", (config.top_k, scoring, renormalize, scale, groups, kept_groups))?;
    parts.set_item("activation", activation)?;
    parts.set_item("weight_on_input", config.weight_on_input)?;
    parts.set_item("power_of_two", config.input_scales == Fp8Scales::PowerOfTwo)?;
    Ok(parts)
}

/// A copy belongs to PyTorch's allocator, and may be written, moved and saved like any tensor.
fn copy_to_torch<'py>(call: &Call<'py>, like: &Object<'py>, from: Frozen) -> Result<Object<'py>> {
    let (dtype, mut shape) = (from.view().dtype(), from.view().shape().to_vec());
    let name = match dtype {
        DType::F32 => "float32",
        DType::F16 => "float16",
        DType::Bf16 => "bfloat16",
        DType::E4M3 => "float8_e4m3fn",
        DType::E8M0 | DType::E2M1 => "uint8",
        other => return Err(unknown(other)),
    };
    if let (DType::E2M1, Some(codes)) = (dtype, shape.last_mut()) {
        *codes /= 2;
    }
    let tensor = like.py().import("moekit._interop")?.call_method1("empty", (like, shape, name))?;
    let to = call.write_as("out", Some(dtype), call.borrow_mut("out", &tensor)?)?;
    // Dropping `from` waits for the device, and so for the copy.
    call.on_stream(move |stream| stream.copy(to, from.view()))?;
    Ok(tensor)
}

fn unknown(value: impl std::fmt::Debug) -> Error {
    Error::not_bound(OP, value)
}
