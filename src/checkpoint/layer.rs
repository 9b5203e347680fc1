//! One layer of a checkpoint, found and checked but not yet read.

use std::fmt;

use super::TokenTable;
use super::encode::Encoder;
use super::layout::{self, Expert, ExpertReader};
use super::matrix::read_router_bias;
use super::model::Model;
use super::router::FloatRows;
use super::shards::Block;
use super::storage::Storage;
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
        let config @ MoeConfig { experts, shared, .. } = model.layer(index)?;
        let mut reader = ExpertReader { block: &mut block, model, layer: config };
        // First, since its shape proves the number of experts before anything is sized by it.
        let router = reader.float_rows(&layout::ROUTER, experts)?;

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
            logit_bias,
            correction_bias,
            token_table: token_table.transpose()?,
            experts: reader.routed()?,
            shared: shared.map(|it| reader.shared(it.intermediate)).transpose()?,
            shared_gate: config
                .has_shared_gate()
                .then(|| reader.float_rows(&[layout::SHARED_GATE], 1))
                .transpose()?,
            format: None,
            progress: Box::new(|_, _| ()),
        };
        block.finish()?;
        Ok(layer)
    }

    /// Has a load convert every expert to `format`, the shared one too. Without this, quantized
    /// experts are used as stored, and unquantized ones become block FP8, or MXFP8 on ROCm.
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
        let format_of = |experts| format.map_or_else(|| stored_format(experts, device), Ok);
        let mut config = self.layer.format(format_of(&self.experts)?);
        if let Some((shared, expert)) = config.shared.as_mut().zip(self.shared.as_ref()) {
            shared.format = format_of(std::slice::from_ref(expert))?;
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

fn stored_format(experts: &[Expert], device: Device) -> Result<WeightFormat> {
    let all = experts.as_flattened();
    Storage::common_format(all.iter().map(|projection| projection.weight.storage()), device)
        .map_err(|(index, text)| all[index].weight.tensor().problem(text))
}

impl fmt::Debug for StoredLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StoredLayer({} of {:?})", self.index, self.model.family.model_types[0])
    }
}
