//! Copies a stored layer to a device.

use std::ops::Range;

use super::encode::{Band, Encoder};
use super::layout::Expert;
use super::{StoredLayer, TokenTable};
use crate::error::require;
use crate::format::{Fp8, Mx, MxLayout, ScaleBlock};
use crate::ops::layer::Scaling;
use crate::ops::{
    ExpertBiases, ExpertWeights, MoeConfig, MoeWeights, RouterWeights, Weight, WeightFormat,
};
use crate::{Frozen, Result, Stream, Tensor};

/// All that a [`MoeLayer`](crate::ops::MoeLayer) needs, on a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadedLayer {
    /// For [`MoeLayer::new`](crate::ops::MoeLayer::new).
    pub config: MoeConfig,
    /// For [`MoeLayerArgs::new`](crate::ops::MoeLayerArgs::new), on any stream of the device.
    pub weights: MoeWeights,
    /// Present in a hash-routed layer, such as DeepSeek-V4's first three. Each run of such a layer
    /// must be given its tokens' experts with [`MoeLayerArgs::ids`](crate::ops::MoeLayerArgs::ids).
    pub token_table: Option<TokenTable>,
}

impl StoredLayer {
    /// Reads the layer into the memory of the stream's device, and waits for that.
    pub fn load(&self, stream: &Stream) -> Result<LoadedLayer> {
        self.load_experts(stream, 0..self.experts.len())
    }

    /// Loads one shard, for [`MoeLayer::held_experts`](crate::ops::MoeLayer::held_experts). The
    /// shared expert goes with expert 0, so the outputs of all shards add up to the layer's.
    pub fn load_experts(&self, stream: &Stream, experts: Range<usize>) -> Result<LoadedLayer> {
        let mut config = self.config(stream.device())?;
        let MoeConfig { experts: count, hidden, intermediate, format, .. } = config;
        let inside = experts.start <= experts.end && experts.end <= count;
        require!(inside, "load_experts", "experts", "lie within 0..{count}", experts);
        config.shared = config.shared.filter(|_| experts.contains(&0));
        let (routed, shared) = (&self.experts[experts], self.shared.as_ref().zip(config.shared));

        let encoder = self.encoder(stream, routed.iter().chain(shared.map(|(expert, _)| expert)));
        let mut loader =
            Loader { stream, encoder, hidden, ungated: self.model.family.is_ungated() };
        let experts = loader.experts(routed, &[routed.len()], intermediate, format)?;
        let shared = shared.map(|(expert, shared)| {
            loader.experts(std::slice::from_ref(expert), &[], shared.intermediate, shared.format)
        });
        let biases = self.model.family.biases.then(|| loader.biases(routed, intermediate));
        let shared_gate = self.shared_gate.as_ref().filter(|_| config.has_shared_gate());
        let weights = MoeWeights::new(experts)
            .shared(shared.transpose()?)
            .shared_gate(shared_gate.map(|gate| gate.upload(stream)).transpose()?)
            .biases(biases.transpose()?)
            .router(self.load_router(stream)?);
        Ok(LoadedLayer { config, weights, token_table: self.token_table.clone() })
    }

    fn load_router(&self, stream: &Stream) -> Result<RouterWeights> {
        let bias = |bias: &Option<Vec<f32>>| {
            bias.as_ref().map(|bias| stream.freeze(stream.upload(bias, &[bias.len()])?)).transpose()
        };
        Ok(RouterWeights::new(self.router.upload(stream)?)
            .logit_bias(bias(&self.logit_bias)?)
            .correction_bias(bias(&self.correction_bias)?))
    }
}

struct Loader<'a> {
    stream: &'a Stream,
    encoder: Encoder<'a>,
    hidden: usize,
    ungated: bool,
}

impl Loader<'_> {
    fn experts(
        &mut self,
        experts: &[Expert],
        leading: &[usize],
        intermediate: usize,
        format: WeightFormat,
    ) -> Result<ExpertWeights> {
        let (inward, outward) = ([intermediate, self.hidden], [self.hidden, intermediate]);
        let ungated = self.ungated;
        let mut stack = |which, extent| self.stack(experts, which, leading, extent, format);
        let gate = stack(0, inward)?;
        // A clone shares its memory.
        let up = if ungated { gate.clone() } else { stack(1, inward)? };
        Ok(ExpertWeights::new(gate, up, stack(2, outward)?))
    }

    /// Projection `which` of every expert.
    fn stack(
        &mut self,
        experts: &[Expert],
        which: usize,
        leading: &[usize],
        extent: [usize; 2],
        format: WeightFormat,
    ) -> Result<Weight> {
        let (stream, shape) = (self.stream, [leading, &extent].concat());
        let mut fill = |whole: [&mut Tensor; 2], lay_out: &dyn Fn(Band) -> Result<Band>| {
            let [mut codes, mut scales] = whole.map(|tensor| Filling { tensor, done: 0 });
            experts.iter().try_for_each(|expert| {
                self.encoder.encode(&expert[which].weight, format, |band| {
                    let band = lay_out(band)?;
                    codes.append(stream, band.codes)?;
                    scales.append(stream, band.scales)
                })
            })
        };
        Ok(match format.scaling() {
            Scaling::Tile => {
                let mut whole = Fp8::zeros(stream, &shape, ScaleBlock::Tile)?;
                fill([&mut whole.codes, &mut whole.scales], &Ok)?;
                whole.freeze(stream)?.into()
            }
            Scaling::WeightOnly(_) => return Err(super::storage::not_stored(format)),
            Scaling::Mx(_) => {
                let mut whole = Mx::zeros(stream, format.codes(), &shape, MxLayout::ShuffledB)?;
                fill([&mut whole.codes, &mut whole.scales], &|band| {
                    let plain = Mx::new(band.codes.view(), band.scales.view(), MxLayout::RowMajor);
                    let Mx { codes, scales, .. } = plain.shuffled(stream, MxLayout::ShuffledB)?;
                    Ok(Band { codes, scales })
                })?;
                whole.freeze(stream)?.into()
            }
        })
    }

    fn biases(&self, experts: &[Expert], intermediate: usize) -> Result<ExpertBiases> {
        let stack = |which: usize, width| -> Result<Frozen> {
            let rows = experts.iter().filter_map(|expert| expert[which].bias.as_ref());
            let values: Vec<f32> = rows.flatten().copied().collect();
            self.stream.freeze(self.stream.upload(&values, &[experts.len(), width])?)
        };
        let (gate, up) = (stack(0, intermediate)?, stack(1, intermediate)?);
        Ok(ExpertBiases::new(gate, up, stack(2, self.hidden)?))
    }
}

/// A tensor that is written from front to back.
struct Filling<'a> {
    tensor: &'a mut Tensor,
    done: usize,
}

impl Filling<'_> {
    fn append(&mut self, stream: &Stream, mut part: Tensor) -> Result<()> {
        let part = part.whole_bytes()?;
        let place = self.done..self.done + part.view().shape()[0];
        self.done = place.end;
        stream.copy(self.tensor.whole_bytes()?.narrow(0, place)?, part.view())
    }
}
