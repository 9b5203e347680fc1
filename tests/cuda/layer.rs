//! A layer of zeros.

use moekit::format::{Fp8, Mx, MxLayout, ScaleBlock};
use moekit::ops::*;
use moekit::{DType, Result, Stream, Tensor};

use crate::rig::{Rig, stacked};

pub const FORMATS: [WeightFormat; 3] =
    [WeightFormat::Fp8, WeightFormat::Mxfp8, WeightFormat::Mxfp4];

pub fn weights(stream: &Stream, config: &MoeConfig) -> Result<MoeWeights> {
    let MoeConfig { experts: count, hidden, intermediate, format, shared, .. } = *config;
    let projection = |format, shape: Vec<usize>| -> Result<Weight> {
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
