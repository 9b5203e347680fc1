//! The seeded layer that `moekit moe` runs when it is given no model, and its reference.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result};
use moekit::{DType, bf16};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::memory;
use crate::tensor_files::Input;

// The sizes of Granite 3.1 1B.
const EXPERTS: usize = 32;
const TOP_K: usize = 8;
const HIDDEN: usize = 1024;
const INTERMEDIATE: usize = 512;

/// Seeded inputs repeat after this many tokens, so that a small reference covers any batch.
const DISTINCT_TOKENS: usize = 128;

/// Every weight format holds these exactly, so one tolerance serves them all. INT4 does so only under
/// a scale that quantizing would not choose, so it is stored with [`INT4_STEP`].
const WEIGHT_LEVELS: [f32; 8] = [0.0, 0.0, 1.5, -1.5, 3.0, -3.0, 6.0, -6.0];
const INT4_STEP: f32 = 1.5 / 128.0;

/// Rounding an expert's two inputs to E4M3 costs about 0.045. Losing one expert of one token costs
/// that token about 0.2.
pub const TOLERANCE: Errors = Errors { whole: 0.06, worst_token: 0.08 };

/// Relative L2 errors.
pub struct Errors {
    pub whole: f64,
    pub worst_token: f64,
}

/// SplitMix64 of a position in one of several sequences.
fn random(sequence: u64, position: usize) -> u64 {
    let mut bits = ((sequence << 48) + position as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    for (shift, factor) in [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)] {
        bits = (bits ^ (bits >> shift)).wrapping_mul(factor);
    }
    bits
}

fn seeded(sequence: u64, count: usize, value: impl Fn(u64) -> f32 + Sync) -> Vec<bf16> {
    (0..count).into_par_iter().map(|at| bf16::from_f32(value(random(sequence, at)))).collect()
}

/// Bell-shaped, with mean 0 and variance 1.
fn bell(bits: u64) -> f32 {
    let sum: f32 = bits.to_le_bytes().into_iter().map(f32::from).sum();
    (sum - 1020.0) / 209.0
}

/// BF16 hidden states and token ids, for a layer of any width.
pub fn seeded_input(tokens: usize, hidden: usize, vocabulary: Option<usize>) -> Result<Input> {
    memory::needed_for(format_args!("{tokens} tokens"));
    let distinct = seeded(1, DISTINCT_TOKENS * hidden, bell);
    let mut bytes = Vec::new();
    let size = tokens.saturating_mul(hidden * size_of::<bf16>());
    bytes
        .try_reserve_exact(size)
        .with_context(|| format!("{tokens} tokens do not fit in memory"))?;
    for row in distinct.chunks(hidden).cycle().take(tokens) {
        bytes.extend_from_slice(bytemuck::cast_slice(row));
    }
    let ids = |words| (0..tokens).map(|at| (random(2, at) % words as u64) as i64).collect();
    Ok(Input {
        bytes,
        dtype: DType::Bf16,
        shape: vec![tokens, hidden],
        token_ids: vocabulary.map(ids),
        router_states: None,
    })
}

pub struct Builtin {
    router: Vec<bf16>,
    gate_up: Vec<bf16>,
    down: Vec<bf16>,
}

impl Builtin {
    pub fn new() -> Self {
        let level = |bits| WEIGHT_LEVELS[bits as usize % WEIGHT_LEVELS.len()] / 128.0;
        Self {
            router: seeded(3, EXPERTS * HIDDEN, |bits| bell(bits) / 32.0),
            gate_up: seeded(4, EXPERTS * 2 * INTERMEDIATE * HIDDEN, level),
            down: seeded(5, EXPERTS * HIDDEN * INTERMEDIATE, level),
        }
    }

    /// Writes it as layer 0 of a checkpoint, so that it is loaded the way that a model is.
    pub fn save(&self, folder: &Path, as_int4: bool) -> Result<()> {
        let config = json!({
            "model_type": "granitemoe",
            "num_hidden_layers": 1,
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": TOP_K,
            "hidden_size": HIDDEN,
            "intermediate_size": INTERMEDIATE,
        });
        std::fs::write(folder.join("config.json"), config.to_string())?;
        let mut tensors = Vec::new();
        for (name, values, shape) in [
            ("router.layer", &self.router, vec![EXPERTS, HIDDEN]),
            ("input_linear", &self.gate_up, vec![EXPERTS, 2 * INTERMEDIATE, HIDDEN]),
            ("output_linear", &self.down, vec![EXPERTS, HIDDEN, INTERMEDIATE]),
        ] {
            let name = format!("model.layers.0.block_sparse_moe.{name}.weight");
            let rows = &shape[..shape.len() - 1];
            if as_int4 && rows.len() > 1 {
                let code = |value: bf16| (value.to_f32() / INT4_STEP + 8.0) as u8;
                let pairs =
                    values.as_chunks().0.iter().map(|&[low, high]| code(low) | code(high) << 4);
                let words = [rows, &[shape[2] / 8]].concat();
                tensors.push((format!("{name}_packed"), Dtype::I32, words, pairs.collect()));
                let scales = INT4_STEP.to_le_bytes().repeat(rows.iter().product());
                tensors.push((
                    format!("{name}_scale"),
                    Dtype::F32,
                    [rows, &[1]].concat(),
                    scales.into(),
                ));
            } else {
                tensors.push((name, Dtype::BF16, shape, Cow::from(bytemuck::cast_slice(values))));
            }
        }
        let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
            Ok((name, TensorView::new(*dtype, shape.clone(), bytes)?))
        });
        let tensors = views.collect::<Result<Vec<_>>>()?;
        Ok(safetensors::serialize_to_file(tensors, None, &folder.join("model.safetensors"))?)
    }

    /// Compares every token of the output for a [`seeded_input`] with the reference.
    pub fn errors(&self, input: &Input, output: &[u8]) -> Errors {
        let [input, output] =
            [&input.bytes[..], output].map(bytemuck::pod_collect_to_vec::<u8, bf16>);
        let distinct = input.par_chunks(HIDDEN).take(DISTINCT_TOKENS);
        let expected: Vec<_> = distinct.map(|token| self.reference(token)).collect();
        let (mut all_errors, mut all_norms, mut worst) = (0.0, f64::MIN_POSITIVE, 0.0);
        for (got, expected) in output.chunks(HIDDEN).zip(expected.iter().cycle()) {
            let error: f64 = got.iter().zip(expected).map(|(a, b)| (a.to_f64() - b).powi(2)).sum();
            let norm: f64 = expected.iter().map(|value| value * value).sum();
            (all_errors, all_norms) = (all_errors + error, all_norms + norm);
            worst = f64::max(worst, error / norm);
        }
        // A NaN, which `max` drops, stays in the sum.
        Errors { whole: (all_errors / all_norms).sqrt(), worst_token: worst.sqrt() }
    }

    /// One token in `f64`, with no quantization and none of the library's code.
    fn reference(&self, token: &[bf16]) -> Vec<f64> {
        let token: Vec<_> = token.iter().map(|value| value.to_f64()).collect();
        let mut scores: Vec<_> = product(&self.router, &token).map(f64::exp).enumerate().collect();
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        let total: f64 = scores[..TOP_K].iter().map(|(_, score)| score).sum();
        let mut out = vec![0.0; HIDDEN];
        for &(expert, score) in &scores[..TOP_K] {
            let size = INTERMEDIATE * HIDDEN;
            let (gate, up) = self.gate_up[expert * 2 * size..][..2 * size].split_at(size);
            let swiglu = |(gate, up): (f64, f64)| gate / (1.0 + (-gate).exp()) * up;
            let inner: Vec<_> =
                product(gate, &token).zip(product(up, &token)).map(swiglu).collect();
            let result = product(&self.down[expert * size..][..size], &inner);
            out.iter_mut().zip(result).for_each(|(sum, value)| *sum += score / total * value);
        }
        out
    }
}

fn product<'a>(matrix: &'a [bf16], vector: &'a [f64]) -> impl Iterator<Item = f64> + 'a {
    let widen = |weight: &bf16| f64::from(f32::from_bits(u32::from(weight.to_bits()) << 16));
    let dot = move |row: &[bf16]| row.iter().zip(vector).map(|(w, x)| widen(w) * x).sum();
    matrix.chunks(vector.len()).map(dot)
}
