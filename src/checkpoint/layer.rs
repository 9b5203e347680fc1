//! One layer of a checkpoint, found and checked but not yet read.

use std::fmt;

use super::TokenTable;
use super::encode::Encoder;
use super::floats::{read_floats, read_router_bias};
use super::layout::{self, Expert, ExpertReader};
use super::model::Model;
use super::router::{FloatRows, RouterScales};
use super::shards::Block;
use super::storage::{Storage, is_weight_only};
use super::target::Target;
use crate::ops::{MoeConfig, WeightFormat};
use crate::{Device, Result, Stream};

type Progress = Box<dyn Fn(u64, u64) + Send + Sync>;

/// One MoE layer of a [`Checkpoint`](super::Checkpoint), whose expert weights are still in its files.
pub struct StoredLayer {
    pub(super) model: Model,
    pub(super) index: usize,
    /// Its weight formats are placeholders.
    layer: MoeConfig,
    pub(super) router: FloatRows,
    pub(super) router_scales: Option<RouterScales>,
    /// Set if the router takes another input than the experts.
    left_to_caller: Option<&'static str>,
    pub(super) logit_bias: Option<Vec<f32>>,
    pub(super) correction_bias: Option<Vec<f32>>,
    pub(super) token_table: Option<TokenTable>,
    pub(super) experts: Vec<Expert>,
    pub(super) shared: Option<Expert>,
    pub(super) shared_gate: Option<FloatRows>,
    format: Option<WeightFormat>,
    progress: Progress,
}

impl StoredLayer {
    pub(super) fn read(model: &Model, index: usize, mut block: Block<'_>) -> Result<Self> {
        let config @ MoeConfig { experts, hidden, shared, .. } = model.layer(index)?;
        let split = model.split(index)?;
        if let Some((split, _)) = split {
            split.modules.iter().chain(&layout::SHARED).for_each(|module| block.leave(module));
        }
        let router_hidden = split.map_or(hidden, |(_, hidden)| hidden);
        let mut reader = ExpertReader { block: &mut block, model, layer: config };
        // First, since its shape proves the number of experts before anything is sized by it.
        let router = reader.float_rows(&layout::ROUTER, [experts, router_hidden])?;
        let router_scales = model.family.router_scales.then(|| -> Result<_> {
            let mut read = |name, size| read_floats(&reader.block.take(&[name])?, &[size]);
            let [inputs, weights] = layout::ROUTER_SCALES;
            Ok(RouterScales {
                inputs: read(inputs, router_hidden)?,
                experts: read(weights, experts)?,
            })
        });

        let hashed = model.is_hashed(index)?;
        let token_table = hashed.then(|| {
            let vocabulary = model.config.size(&["vocab_size"])?;
            TokenTable::read(&reader.block.take(&[layout::TOKEN_TABLE])?, vocabulary, &config)
        });
        // A hash-routed layer ranks nothing, so it may lack the bias.
        let corrected = model.family.correction_bias
            && (!hashed || layout::CORRECTION_BIAS.iter().any(|name| reader.block.has(name)));
        let mut bias = |present: bool, names| {
            present.then(|| read_router_bias(&reader.block.take(names)?, experts)).transpose()
        };
        let logit_bias = bias(model.family.biases, &layout::LOGIT_BIAS)?;
        let correction_bias = bias(corrected, &layout::CORRECTION_BIAS)?;

        let layer = Self {
            model: model.clone(),
            index,
            layer: config,
            router,
            router_scales: router_scales.transpose()?,
            left_to_caller: split.map(|(split, _)| split.summary),
            logit_bias,
            correction_bias,
            token_table: token_table.transpose()?,
            experts: reader.routed()?,
            shared: shared.map(|it| reader.shared(it.intermediate)).transpose()?,
            shared_gate: config
                .has_shared_gate()
                .then(|| reader.float_rows(&[layout::SHARED_GATE], [1, hidden]))
                .transpose()?,
            format: None,
            progress: Box::new(|_, _| ()),
        };
        block.finish()?;
        Ok(layer)
    }

    /// Has a load convert every expert to `format`, the shared one too. Without this, quantized
    /// experts are used as stored, and unquantized ones become block FP8, or MXFP8 on ROCm.
    /// Beside experts that multiply BF16 activations, an unquantized shared expert stays so.
    #[must_use]
    pub fn format(self, format: impl Into<Option<WeightFormat>>) -> Self {
        Self { format: format.into(), ..self }
    }

    /// Calls `report` as the weights are read, with the bytes that are done and their total.
    #[must_use]
    pub fn progress(self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Box::new(report), ..self }
    }

    /// See [`LoadedLayer::token_table`](super::LoadedLayer::token_table).
    pub fn token_table(&self) -> Option<&TokenTable> {
        self.token_table.as_ref()
    }

    /// The width of the router's input, if the layer has a
    /// [`separate_router`](super::LoadedLayer::separate_router).
    pub fn separate_router_hidden(&self) -> Option<usize> {
        self.left_to_caller.map(|_| self.router.shape[1])
    }

    /// In words, the parts of such a layer's block that are no experts, and so are not loaded.
    pub fn left_to_caller(&self) -> Option<&'static str> {
        self.left_to_caller
    }

    /// The layer's description, with the formats that it has when loaded on `device`. Planning a
    /// [`MoeLayer`](crate::ops::MoeLayer) with it shows whether the device can run it.
    pub fn config(&self, device: Device) -> Result<MoeConfig> {
        self.config_in(self.format, device)
    }

    pub(super) fn config_in(
        &self,
        format: Option<WeightFormat>,
        device: Device,
    ) -> Result<MoeConfig> {
        let format_of = |experts, keep_floats| {
            format.map_or_else(|| stored_format(experts, keep_floats, device), Ok)
        };
        let mut config = self.layer.format(format_of(&self.experts, self.model.is_saved())?);
        if let Some((shared, expert)) = config.shared.as_mut().zip(self.shared.as_ref()) {
            shared.format = format_of(std::slice::from_ref(expert), is_weight_only(config.format))?;
        }
        config.validate("the layer").map_err(|error| self.model.config.problem(error))?;
        Ok(config)
    }

    pub(super) fn encoder<'a>(
        &'a self,
        stream: &'a Stream,
        experts: impl Iterator<Item = &'a Expert>,
    ) -> Encoder<'a> {
        let total = experts
            .flat_map(|expert| &expert[self.model.family.projections()])
            .map(|projection| projection.weight.stored_bytes())
            .sum();
        Encoder::new(stream, self.layer.input_scales, total, &*self.progress)
    }
}

fn storages<'a>(experts: impl IntoIterator<Item = &'a Expert>) -> impl Iterator<Item = Storage> {
    experts.into_iter().flatten().map(|projection| projection.weight.storage())
}

/// What all of these experts become in `format`.
pub(super) fn target<'a>(
    format: WeightFormat,
    all: impl IntoIterator<Item = &'a Expert>,
) -> Target {
    Target::of(format, storages(all))
}

fn stored_format(experts: &[Expert], keep_floats: bool, device: Device) -> Result<WeightFormat> {
    let all = experts.as_flattened();
    Storage::common_format(&storages(experts).collect::<Vec<_>>(), keep_floats, device)
        .map_err(|(index, text)| all[index].weight.tensor().problem(text))
}

impl fmt::Debug for StoredLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StoredLayer({} of {:?})", self.index, self.model.family.model_types[0])
    }
}
