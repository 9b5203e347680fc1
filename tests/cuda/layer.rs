//! A layer of zeros.

use moekit::format::{Fp8, Mx, MxLayout, ScaleBlock, WeightOnly};
use moekit::ops::*;
use moekit::{DType, Result, Stream, Tensor};

use crate::rig::{Rig, stacked};

/// `None` unless the format is weight-only.
pub fn weight_only(
    stream: &Stream,
    format: WeightFormat,
    shape: &[usize],
) -> Result<Option<WeightOnly>> {
    let (&k, rows) = shape.split_last().unwrap();
    let part = |dtype, columns| stream.zeros(dtype, &[rows, &[columns]].concat());
    Ok(Some(match format {
        WeightFormat::Bf16 => WeightOnly::bf16(part(DType::Bf16, k)?),
        WeightFormat::Fp8Row => WeightOnly::fp8_row(part(DType::E4M3, k)?, part(DType::F32, 1)?),
        WeightFormat::Nvfp4 => {
            let factors = stream.zeros(DType::F32, &[rows.iter().rev().skip(1).product()])?;
            WeightOnly::nvfp4(part(DType::E2M1, k)?, part(DType::E4M3, k / 16)?, factors)
        }
        WeightFormat::Int4 => {
            WeightOnly::int4(part(DType::I4, k)?, part(DType::F16, k.div_ceil(128))?, 128)
        }
        _ => return Ok(None),
    }))
}

pub fn weights(stream: &Stream, config: &MoeConfig) -> Result<MoeWeights> {
    let MoeConfig { experts: count, hidden, intermediate, format, shared, .. } = *config;
    let projection = |format, shape: Vec<usize>| -> Result<Weight> {
        if let Some(weight) = weight_only(stream, format, &shape)? {
            return Ok(weight.freeze(stream)?.into());
        }
        let mx = |codes| Mx::zeros(stream, codes, &shape, MxLayout::ShuffledB)?.freeze(stream);
        Ok(match format {
            WeightFormat::Mxfp8 => mx(DType::E4M3)?.into(),
            WeightFormat::Mxfp4 => mx(DType::E2M1)?.into(),
            _ => Fp8::zeros(stream, &shape, ScaleBlock::Tile)?.freeze(stream)?.into(),
        })
    };
    let experts = |count, width, format| -> Result<_> {
        let inward = || projection(format, stacked(count, [width, hidden]));
        let down = projection(format, stacked(count, [hidden, width]))?;
        Ok(ExpertWeights::new(inward()?, inward()?, down))
    };
    let router = stream.freeze(stream.zeros(DType::Bf16, &[count, hidden])?)?;
    let shared = shared.map(|shared| experts(None, shared.intermediate, shared.format));
    let gate = config.shared.filter(|shared| shared.gated);
    let gate = gate.map(|_| stream.freeze(stream.zeros(DType::Bf16, &[1, hidden])?));
    Ok(MoeWeights::new(experts(Some(count), intermediate, format)?)
        .router(RouterWeights::new(router))
        .shared_gate(gate.transpose()?)
        .shared(shared.transpose()?))
}

/// The input and the output of a layer.
pub struct States(pub Tensor, pub Tensor);

impl States {
    pub fn new(stream: &Stream, config: &MoeConfig, tokens: usize) -> Result<Self> {
        let zeros = || stream.zeros(DType::Bf16, &[tokens, config.hidden]);
        Ok(Self(zeros()?, zeros()?))
    }

    pub fn args<'a>(&'a mut self, weights: &'a MoeWeights) -> MoeLayerArgs<'a> {
        MoeLayerArgs::new(self.0.view(), weights.view(), self.1.view_mut())
    }
}

impl Rig<'_> {
    pub fn layer(&self, config: MoeConfig, tokens: usize) -> Result<()> {
        let stream = &self.stream;
        let (weights, mut states) =
            (weights(stream, &config)?, States::new(stream, &config, tokens)?);
        self.each_kernel(MoeLayer::new(config, tokens), tokens > 0, |plan, workspace| {
            plan.run(stream, states.args(&weights), workspace)
        })
    }
}
