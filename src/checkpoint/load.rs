//! Copies a stored layer to a device.

use std::ops::Range;

use super::encode::{Band, Encoder};
use super::layer::target;
use super::layout::Expert;
use super::storage::grid;
use super::target::Target;
use super::{SeparateRouter, StoredLayer, TokenTable};
use crate::error::require;
use crate::format::{Fp8, Mx, MxLayout, ScaleBlock, WeightOnly};
use crate::ops::layer::Scaling;
use crate::ops::{ExpertBiases, ExpertWeights, MoeConfig, MoeWeights, RouterWeights, Weight};
use crate::{DType, Frozen, Result, Stream, Tensor};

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
    /// Present if the router takes another input than the experts. Then `weights` has no router, and
    /// each run must be given ids and weights. See [`StoredLayer::left_to_caller`].
    pub separate_router: Option<SeparateRouter>,
}

impl StoredLayer {
    /// Reads the layer into the memory of the stream's device, and waits for that.
    pub fn load(&self, stream: &Stream) -> Result<LoadedLayer> {
        self.load_experts(stream, 0..self.experts.len())
    }

    /// Loads one shard, for [`MoeLayer::held_experts`](crate::ops::MoeLayer::held_experts). The
    /// shared expert goes with expert 0, so the outputs of all shards add up to the layer's.
    pub fn load_experts(&self, stream: &Stream, experts: Range<usize>) -> Result<LoadedLayer> {
        let count = self.experts.len();
        let inside = experts.start <= experts.end && experts.end <= count;
        require!(inside, "load_experts", "experts", "lie within 0..{count}", experts);
        self.load_listed_experts(stream, &experts.collect::<Vec<_>>())
    }

    /// Likewise for any set of experts, which are held in this order. The layer finds them by an
    /// expert map.
    pub fn load_listed_experts(&self, stream: &Stream, experts: &[usize]) -> Result<LoadedLayer> {
        let mut config = self.config(stream.device())?;
        let MoeConfig { experts: count, hidden, intermediate, format, .. } = config;
        let mut seen = vec![false; count];
        for &id in experts {
            let is_new = id < count && !std::mem::replace(&mut seen[id], true);
            require!(is_new, "load_experts", "experts", "be distinct and in 0..{count}", id);
        }
        config.shared = config.shared.filter(|_| experts.contains(&0));
        let routed: Vec<_> = experts.iter().map(|&id| &self.experts[id]).collect();
        let (routed, shared) = (&routed[..], self.shared.as_ref().zip(config.shared));

        let all = routed.iter().copied().chain(shared.map(|(expert, _)| expert));
        let encoder = self.encoder(stream, all);
        let mut loader =
            Loader { stream, encoder, hidden, ungated: self.model.family.is_ungated() };
        // Every shard gets the same parts, whichever experts it holds.
        let routed_target = target(format, &self.experts);
        let experts = loader.experts(routed, &[routed.len()], intermediate, routed_target)?;
        let shared = shared.map(|(expert, shared)| {
            let own = target(shared.format, [expert]);
            loader.experts(&[expert], &[], shared.intermediate, own)
        });
        let biases = self.model.family.biases.then(|| loader.biases(routed, intermediate));
        let shared_gate = self.shared_gate.as_ref().filter(|_| config.has_shared_gate());
        let weights = MoeWeights::new(experts)
            .shared(shared.transpose()?)
            .shared_gate(shared_gate.map(|gate| gate.upload(stream)).transpose()?)
            .biases(biases.transpose()?);
        let (router, token_table) = (self.load_router(stream)?, self.token_table.clone());
        let Some(hidden) = self.separate_router_hidden() else {
            let weights = weights.router(router);
            return Ok(LoadedLayer { config, weights, token_table, separate_router: None });
        };
        let expert_scales = self.router_scales.as_ref().map(|it| vector(stream, &it.experts));
        let router =
            SeparateRouter { hidden, weights: router, expert_scales: expert_scales.transpose()? };
        Ok(LoadedLayer { config, weights, token_table, separate_router: Some(router) })
    }

    fn load_router(&self, stream: &Stream) -> Result<RouterWeights> {
        let bias = |bias: &Option<Vec<f32>>| bias.as_ref().map(|it| vector(stream, it)).transpose();
        let scaled = self.router_scales.as_ref().map(|scales| self.router.including(scales));
        Ok(RouterWeights::new(scaled.as_ref().unwrap_or(&self.router).upload(stream)?)
            .logit_bias(bias(&self.logit_bias)?)
            .correction_bias(bias(&self.correction_bias)?))
    }
}

fn vector(stream: &Stream, values: &[f32]) -> Result<Frozen> {
    stream.freeze(stream.upload(values, &[values.len()])?)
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
        experts: &[&Expert],
        leading: &[usize],
        intermediate: usize,
        target: Target,
    ) -> Result<ExpertWeights> {
        let (inward, outward) = ([intermediate, self.hidden], [self.hidden, intermediate]);
        let ungated = self.ungated;
        let mut stack = |which, extent| self.stack(experts, which, leading, extent, target);
        let gate = stack(0, inward)?;
        // A clone shares its memory.
        let up = if ungated { gate.clone() } else { stack(1, inward)? };
        Ok(ExpertWeights::new(gate, up, stack(2, outward)?))
    }

    /// Projection `which` of every expert.
    fn stack(
        &mut self,
        experts: &[&Expert],
        which: usize,
        leading: &[usize],
        extent: [usize; 2],
        target: Target,
    ) -> Result<Weight> {
        let (stream, shape, codes) =
            (self.stream, [leading, &extent].concat(), target.format.codes());
        // Returns each expert's tensor scale.
        let mut fill = |whole: [Option<&mut Tensor>; 3], lay_out: &dyn Fn(Band) -> Result<Band>| {
            let mut whole = whole.map(|part| part.map(|tensor| Filling { tensor, done: 0 }));
            let mut append = |band| {
                let Band { codes, scales, zero_points } = lay_out(band)?;
                let parts = whole.iter_mut().zip([Some(codes), scales, zero_points]);
                let mut parts = parts.filter_map(|(whole, part)| whole.as_mut().zip(part));
                parts.try_for_each(|(whole, part)| whole.append(stream, part))
            };
            let encode = |it: &&Expert| self.encoder.encode(&it[which].weight, target, &mut append);
            experts.iter().map(encode).collect::<Result<Vec<f32>>>()
        };
        Ok(match target.format.scaling() {
            Scaling::Tile => {
                let mut whole = Fp8::zeros(stream, &shape, ScaleBlock::Tile)?;
                fill([Some(&mut whole.codes), Some(&mut whole.scales), None], &Ok)?;
                whole.freeze(stream)?.into()
            }
            Scaling::Mx(_) => {
                let mut whole = Mx::zeros(stream, codes, &shape, MxLayout::ShuffledB)?;
                fill([Some(&mut whole.codes), Some(&mut whole.scales), None], &|band| {
                    let Some(scales) = &band.scales else { return Ok(band) };
                    let plain = Mx::new(band.codes.view(), scales.view(), MxLayout::RowMajor);
                    let Mx { codes, scales, .. } = plain.shuffled(stream, MxLayout::ShuffledB)?;
                    Ok(Band::scaled(codes, scales))
                })?;
                whole.freeze(stream)?.into()
            }
            Scaling::WeightOnly(_) => {
                let mut whole = WeightOnly::bf16(stream.zeros(codes, &shape)?);
                if let Some(scales) = target.scales {
                    let zeros =
                        |it| stream.zeros(it, &[leading, &grid(extent, scales.block)].concat());
                    whole.scales = Some(zeros(scales.dtype)?);
                    whole.zero_points = scales.zero_points.then(|| zeros(DType::I8)).transpose()?;
                    whole.group = target.group();
                }
                let WeightOnly { codes, scales, zero_points, .. } = &mut whole;
                let factors = fill([Some(codes), scales.as_mut(), zero_points.as_mut()], &Ok)?;
                if target.has_tensor_scale() {
                    whole.tensor_scales = Some(stream.upload(&factors, &[factors.len()])?);
                }
                whole.freeze(stream)?.into()
            }
        })
    }

    fn biases(&self, experts: &[&Expert], intermediate: usize) -> Result<ExpertBiases> {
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
