//! What a load would make of each layer, worked out from the config files alone. This serves
//! `moekit inspect`, and is not part of the stable API.

mod names;
mod patterns;
mod rules;
mod scheme;

use std::path::Path;

use self::{names::Names, rules::Rules, scheme::Scheme};
use super::besides;
use super::config::Config;
use super::family::GateUp;
use super::model::{Model, scoring_name};
use super::storage::{Storage, check_int4_group, is_weight_only};
use super::target::Target;
use crate::ops::{MoeConfig, WeightFormat};
use crate::{DType, Device, Result};

/// Each expert is looked up by name. The largest released model has 83,000 in all.
const MAX_EXPERTS: usize = 1 << 20;

/// A layer that would load.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    /// With the formats that it has once it is loaded.
    pub config: MoeConfig,
    /// The name of the router's scores.
    pub scoring: &'static str,
    /// Whether the router ranks by score plus bias.
    pub correction_bias: bool,
    /// Whether the router's logits and every projection have biases.
    pub biases: bool,
    /// Whether experts are looked up by token id.
    pub hashed: bool,
    /// If the router takes another input than the experts: its width, and what is not loaded.
    pub split: Option<(usize, &'static str)>,
    /// How the routed experts are stored, and how the shared one is.
    pub stored: [String; 2],
    /// The codes and scales of all experts, on the device.
    pub bytes: u64,
}

/// Each MoE layer's index, with what it is or why it would not load. `format` is as for
/// [`StoredLayer::format`](super::StoredLayer::format).
pub fn layers(
    folder: &Path,
    format: Option<WeightFormat>,
    device: Device,
) -> Result<Vec<(usize, Result<Layer>)>> {
    let config = Config::open(folder)?;
    let rules = Rules::read(folder, &config);
    let lacking = rules.as_ref().ok().and_then(Rules::unsupported).map(str::to_owned);
    // What stops a layer before its format is known should not hide that this would too.
    let with_format = |error| match &lacking {
        Some(name) => {
            besides(error, format_args!("it has weights in {name}, which is not supported"))
        }
        None => error,
    };
    let model = Model::new(config).map_err(with_format)?;
    let rules = rules?;
    let names = Names::new(&rules.texts, model.family.bare_block && !model.is_saved());
    let survey = Survey { names, model, rules, format, device };
    let (model, mut layers, mut experts) = (&survey.model, Vec::new(), 0);
    for index in 0..model.decoder_layers()? {
        if model.dense_by(index)?.is_none() {
            let config = model.layer(index).map_err(with_format);
            experts += config.as_ref().map_or(1, |config| config.experts);
            if experts > MAX_EXPERTS {
                let text =
                    format!("more than {MAX_EXPERTS} experts in all are too many to inspect");
                return Err(model.config.problem(text));
            }
            layers.push((index, config.and_then(|config| survey.layer(index, config))));
        }
    }
    if layers.is_empty() {
        return Err(model.config.problem("the model has no MoE layer"));
    }
    // A layer that is refused has not had all its modules looked up.
    match survey.rules.unmatched().filter(|_| layers.iter().all(|(_, layer)| layer.is_ok())) {
        Some(target) => Err(model.config.problem(format!(
            "the target {target:?} matches no expert that moekit knows, so their format is unknown"
        ))),
        None => Ok(layers),
    }
}

struct Survey {
    model: Model,
    rules: Rules,
    names: Names,
    format: Option<WeightFormat>,
    device: Device,
}

impl Survey {
    fn layer(&self, index: usize, config: MoeConfig) -> Result<Layer> {
        let Self { model, rules, names, .. } = self;
        let MoeConfig { experts, hidden, intermediate, .. } = config;
        let hashed = model.is_hashed(index)?;
        if hashed {
            model.config.size(&["vocab_size"])?;
        }

        let is_saved = model.is_saved();
        let gate_up = if is_saved { GateUp::Separate } else { model.family.gate_up };
        let parents = [0, 1, 2].map(|which| names.parents(index, which));
        let own = || model.family.projections();
        let routed = (0..experts).flat_map(|expert| own().map(move |which| (expert, which)));
        let routed = routed.map(|(expert, which)| {
            (which, rules.scheme(&names.routed(index, expert, which), &parents[which]))
        });
        let expert_bytes = |target: Target, [width, hidden]: [usize; 2]| {
            let inward = (own().len() - 1) * target.bytes([width, hidden]);
            (inward + target.bytes([hidden, width])) as u64
        };
        let extent = [intermediate, hidden];
        let (target, routed) = self.choose("the experts", routed, extent, gate_up, is_saved)?;
        let (mut config, mut stored) = (config.format(target.format), [routed, String::new()]);
        let mut bytes = experts as u64 * expert_bytes(target, extent);
        if let Some(shared) = &mut config.shared {
            let schemes =
                own().map(|which| (which, rules.scheme(&names.shared(index, which), &[])));
            let (extent, keep) = ([shared.intermediate, hidden], is_weight_only(target.format));
            let chosen =
                self.choose("the shared expert", schemes, extent, GateUp::Separate, keep)?;
            shared.format = chosen.0.format;
            (bytes, stored[1]) = (bytes + expert_bytes(chosen.0, extent), chosen.1);
        } else {
            // A shared expert that is left to the caller may still be a rule's target.
            own().for_each(|which| _ = rules.scheme(&names.shared(index, which), &[]));
        }
        config.validate("the layer").map_err(|error| model.config.problem(error))?;
        Ok(Layer {
            config,
            scoring: scoring_name(config.routing.scoring),
            correction_bias: model.family.correction_bias && !hashed,
            biases: model.family.biases,
            hashed,
            split: model.split(index)?.map(|(split, hidden)| (hidden, split.summary)),
            stored,
            bytes,
        })
    }

    /// The format that projections in these schemes are loaded in, and how they are stored. Each
    /// comes with its number: gate, up or down. `extent` is the gate's.
    fn choose<'a>(
        &self,
        owner: &str,
        schemes: impl Iterator<Item = (usize, &'a Scheme)>,
        extent @ [width, hidden]: [usize; 2],
        gate_up: GateUp,
        keep_floats: bool,
    ) -> Result<(Target, String)> {
        let config = &self.model.config;
        let mut all = Vec::new();
        for (which, scheme) in schemes {
            let (codes, scales) = match scheme {
                Scheme::Floats => (DType::Bf16, None),
                Scheme::Scaled(codes, scales) => (*codes, Some(*scales)),
                Scheme::Unsupported(name) => {
                    let text = format!("moekit does not support {name}, the format of {owner}");
                    return Err(config.problem(text));
                }
            };
            let (extent, first, step) = match (which, gate_up) {
                (2, _) => ([hidden, width], 0, 1),
                (_, GateUp::Separate | GateUp::UpOnly) => (extent, 0, 1),
                (_, GateUp::Halves) => ([2 * width, hidden], which * width, 1),
                (_, GateUp::Interleaved) => ([2 * width, hidden], which, 2),
            };
            let storage = Storage { codes, scales, extent, first, step };
            if !all.contains(&storage) {
                self.check(storage).map_err(|text| config.problem(format!("{owner}: {text}")))?;
                all.push(storage);
            }
        }
        let format = match self.format {
            Some(format) => format,
            None => Storage::common_format(&all, keep_floats, self.device)
                .map_err(|(_, text)| config.problem(format!("a matrix of {owner} {text}")))?,
        };
        let mut names: Vec<_> = all.iter().map(Storage::to_string).collect();
        names.sort();
        names.dedup();
        Ok((Target::of(format, all), names.join(" and ")))
    }

    /// The rules that the loader has for quantized tensors, whatever they are converted to.
    fn check(&self, storage: Storage) -> Result<(), String> {
        let (Some(scales), columns) = (storage.scales, storage.extent[1]) else { return Ok(()) };
        match (storage.codes, self.model.declared.block) {
            (DType::E2M1 | DType::I4, _) if !columns.is_multiple_of(32) => {
                Err(format!("{columns} columns of {storage} are no multiple of 32"))
            }
            (DType::I4, _) => check_int4_group(scales.block[1], columns),
            (DType::E4M3, Some(block)) if block != scales.block => {
                Err(format!("{storage} contradicts `weight_block_size`, which is {block:?}"))
            }
            _ => Ok(()),
        }
    }
}
