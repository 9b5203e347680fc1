//! What a config says about a model's MoE layers.

use serde_json::Value;

use super::besides;
use super::config::Config;
use super::family::{Family, Formula, Shared, Split};
use super::quantization::Declared;
use crate::format::Fp8Scales;
use crate::ops::{Activation, MoeConfig, Routing, Scoring, WeightFormat};
use crate::{Error, Result};

/// The newest version of what [`StoredLayer::save`](super::StoredLayer::save) writes, and its key.
pub(super) const FORMAT_VERSION: (&str, usize) = ("moekit_format", 2);

const EXPERTS: [&str; 4] =
    ["n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"];
const TOP_K: [&str; 7] = [
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "moe_k",
    "moe_topk",
    "moe_top_k",
    "top_k_experts",
];

#[derive(Clone, Debug)]
pub(super) struct Model {
    pub config: Config,
    pub family: &'static Family,
    pub declared: Declared,
}

impl Model {
    pub fn new(config: Config) -> Result<Self> {
        let (key, newest) = FORMAT_VERSION;
        if let Some(version) = config.count(&[key])?.filter(|&version| version > newest) {
            let text =
                format!("`{key}` is {version}: a newer moekit wrote it; this reads {newest}");
            return Err(config.problem(text));
        }
        let family = Family::of(&config)?;
        let model = Self { declared: Declared::read(&config)?, config, family };
        // A fault of the whole model is reported now, and that of single layers when they are used.
        for index in 0..model.decoder_layers()? {
            if model.dense_by(index)?.is_none() {
                let config = model.config.at(index);
                let conditions = model.check_conditions(&config);
                model.read_layer(&config).map_err(|error| match &conditions {
                    Err(Error::Checkpoint { problem, .. }) => besides(error, problem),
                    _ => error,
                })?;
                break;
            }
        }
        Ok(model)
    }

    /// Whether moekit wrote it.
    pub fn is_saved(&self) -> bool {
        self.config.raw(FORMAT_VERSION.0).is_some()
    }

    /// If the router and the experts take different inputs: why, and the width of the router's.
    pub fn split(&self, layer: usize) -> Result<Option<(&'static Split, usize)>> {
        let config = self.config.at(layer);
        let split = self.family.split.as_ref();
        let split = split.filter(|split| split.latent.is_none_or(|key| config.raw(key).is_some()));
        split.map(|split| Ok((split, config.size(&["hidden_size"])?))).transpose()
    }

    pub fn decoder_layers(&self) -> Result<usize> {
        match self.hybrid_layers()? {
            Some((_, sparse)) => Ok(sparse.len()),
            None => self.config.size(&["num_hidden_layers"]),
        }
    }

    /// Each of Nemotron's layers is attention, Mamba or experts. The key, and which are experts.
    fn hybrid_layers(&self) -> Result<Option<(&'static str, Vec<bool>)>> {
        let [list, pattern] = ["layers_block_type", "hybrid_override_pattern"];
        if let Some(kinds) = self.config.texts(list)? {
            return Ok(Some((list, kinds.iter().map(|&kind| kind == "moe").collect())));
        }
        let kinds = self.config.text(pattern)?;
        Ok(kinds.map(|kinds| (pattern, kinds.chars().map(|kind| kind == 'E').collect())))
    }

    /// Multi-token prediction modules are stored as further layers.
    pub fn layer_count(&self) -> Result<usize> {
        let extra = self.config.count(&["num_nextn_predict_layers"])?.unwrap_or(0);
        Ok(self.decoder_layers()? + extra)
    }

    /// The setting that leaves this layer without experts, if one does.
    pub fn dense_by(&self, layer: usize) -> Result<Option<&'static str>> {
        if let Some((key, sparse)) = self.listed_as_sparse(layer)? {
            return Ok((!sparse).then_some(key));
        }
        let config = &self.config;
        let count = |key, default| Ok::<_, Error>(config.count(&[key])?.unwrap_or(default));
        let first = ["first_k_dense_replace", "moe_layer_start_index"];
        let first_key = first.into_iter().find(|key| config.raw(key).is_some());
        let every = match config.raw("moe_layer_freq") {
            Some(Value::Array(_)) => 1,
            _ => count("moe_layer_freq", 1)?,
        };
        let last = match config.raw("moe_layer_end_index") {
            Some(last) if *last == -1 => usize::MAX,
            _ => count("moe_layer_end_index", usize::MAX)?,
        };
        let step = |key| Ok::<_, crate::Error>((key, !(layer + 1).is_multiple_of(count(key, 1)?)));
        let rules = [
            (
                first_key.unwrap_or("model_type"),
                layer < config.count(&first)?.unwrap_or(self.family.dense_layers),
            ),
            ("enable_moe_block", config.flag(&["enable_moe_block"])? == Some(false)),
            ("moe_layer_end_index", layer > last),
            ("moe_layer_freq", !layer.is_multiple_of(every)),
            step("decoder_sparse_step")?,
            step("moe_layer_interval")?,
            step("interleave_moe_layer_step")?,
            (
                "mlp_only_layers",
                config.counts("mlp_only_layers")?.unwrap_or_default().contains(&layer),
            ),
        ];
        Ok(rules.into_iter().find(|&(_, dense)| dense).map(|(key, _)| key))
    }

    /// The key that says layer by layer which have experts, and what it says of this one.
    fn listed_as_sparse(&self, layer: usize) -> Result<Option<(&'static str, bool)>> {
        let config = &self.config;
        if let Some(kind) = self.layer_type(layer)? {
            return Ok(Some(("mlp_layer_types", kind != "dense")));
        }
        if let Some((key, sparse)) = self.hybrid_layers()? {
            return Ok(Some((key, sparse.get(layer) == Some(&true))));
        }
        for key in ["moe_layers", "moe_layers_enum"] {
            if let Some(sparse) = config.counts(key)? {
                return Ok(Some((key, sparse.contains(&layer))));
            }
        }
        let key = "moe_layer_freq";
        let flags = config.raw(key).filter(|value| value.is_array()).map(|_| config.counts(key));
        Ok(flags.transpose()?.flatten().and_then(|flags| Some((key, *flags.get(layer)? != 0))))
    }

    /// Whether the layer looks its experts up by token id.
    pub fn is_hashed(&self, layer: usize) -> Result<bool> {
        Ok(match (self.family.hashed_layers, self.layer_type(layer)?) {
            (Some(_), Some(kind)) => kind == "hash_moe",
            (Some(count), None) => layer < count.read(&self.config, Config::count)?,
            (None, _) => false,
        })
    }

    fn layer_type(&self, layer: usize) -> Result<Option<&str>> {
        Ok(self.config.texts("mlp_layer_types")?.and_then(|kinds| kinds.get(layer).copied()))
    }

    /// Its weight formats are placeholders: they follow from the layer's tensors.
    pub fn layer(&self, index: usize) -> Result<MoeConfig> {
        let config = self.config.at(index);
        self.check_conditions(&config)?;
        self.read_layer(&config)
    }

    fn check_conditions(&self, config: &Config) -> Result<()> {
        for (key, allowed, otherwise) in self.family.conditions {
            let Some(value) = config.scalar(key)? else { continue };
            let same_number = value.as_f64().is_some_and(|number| allowed.parse() == Ok(number));
            let text = value.to_string();
            if !same_number && text != *allowed {
                return Err(config.unsupported(key, text, otherwise));
            }
        }
        Ok(())
    }

    fn read_layer(&self, config: &Config) -> Result<MoeConfig> {
        let family = self.family;
        let (experts, top_k) = (config.size(&EXPERTS)?, config.size(&TOP_K)?);
        if top_k > experts {
            let key = TOP_K.into_iter().find(|key| config.raw(key).is_some()).unwrap_or_default();
            return Err(
                config.problem(format!("`{key}` is {top_k}, but there are only {experts} experts"))
            );
        }
        let latent = family.split.as_ref().and_then(|split| split.latent);
        let latent = latent.filter(|key| config.raw(key).is_some());
        let (hidden, intermediate) =
            (config.size(&[latent.unwrap_or("hidden_size")])?, config.size(family.width)?);
        let mut layer = MoeConfig::new(experts, top_k, hidden, intermediate)
            .routing(read_routing(config, family)?)
            .weight_on_input(family.weight_on_input)
            .activation(read_activation(config, family)?);
        let shared = match family.shared {
            Shared::Count(count) => count.read(config, Config::count)? * intermediate,
            Shared::Width(keys) => config.size(keys)?,
        };
        // Beside latent experts, the shared one takes another input than theirs.
        if shared > 0 && latent.is_none() {
            let add = if family.shared_gate { MoeConfig::gated_shared } else { MoeConfig::shared };
            layer = add(layer, shared, WeightFormat::default());
        }
        if config.text("quantization_config.scale_fmt")? == Some("ue8m0") {
            layer = layer.input_scales(Fp8Scales::PowerOfTwo);
        }
        layer.validate("the layer").map_err(|error| config.problem(error))?;
        Ok(layer)
    }
}

/// As `scoring_func` has it.
pub(super) fn scoring_name(scoring: Scoring) -> &'static str {
    match scoring {
        Scoring::Softmax => "softmax",
        Scoring::Sigmoid => "sigmoid",
        Scoring::SqrtSoftplus => "sqrtsoftplus",
    }
}

fn read_routing(config: &Config, family: &Family) -> Result<Routing> {
    config.expect_one_of("topk_method", &["noaux_tc"])?;
    config.expect_one_of("scoring_func", &[scoring_name(family.scoring)])?;
    let [groups, kept] = family.groups.map(|count| count.read(config, Config::count));
    Ok(Routing::new(family.scoring)
        .groups(groups?, kept?)
        .renormalize(family.renormalize.read(config, Config::flag)?)
        .scale(family.scale.read(config, Config::positive)?))
}

fn read_activation(config: &Config, family: &Family) -> Result<Activation> {
    let own = ["mlp_hidden_act", "hidden_activation"];
    let key = own.into_iter().find(|key| config.raw(key).is_some()).unwrap_or("hidden_act");
    let names: Vec<_> = family.activations.iter().map(|row| row.0).collect();
    config.expect_one_of(key, &names)?;
    let name = config.text(key)?;
    let named = family.activations.iter().find(|row| Some(row.0) == name);
    let limit = config.positive(&["swiglu_limit"])?;
    let required = |key| config.positive(&[key])?.ok_or_else(|| config.missing(&[key]));
    let unless_zero = |key| match config.scalar(key)?.and_then(Value::as_f64) {
        Some(0.0) => Ok(None),
        _ => config.positive(&[key]),
    };
    Ok(match named.unwrap_or(&family.activations[0]).1 {
        Formula::SwiGlu => Activation::SwiGlu,
        Formula::ReGlu => Activation::ReGlu,
        Formula::GeGlu => Activation::GeGlu,
        Formula::Situ => Activation::Situ {
            gate_limit: required("activation_situ_beta")?,
            up_limit: required("activation_situ_linear_beta")?,
        },
        Formula::ClampedSilu => {
            match (unless_zero("swiglu_limits")?, unless_zero("swiglu_limits_shared")?) {
                (None, None) => Activation::SwiGlu,
                (routed, shared) => Activation::ClampedSilu {
                    limit: routed.unwrap_or(f32::INFINITY),
                    shared_limit: shared.unwrap_or(f32::INFINITY),
                },
            }
        }
        Formula::Clamped => Activation::Clamped { limit: limit.unwrap_or(10.0) },
        Formula::GptOss => {
            let alpha = config.positive(&["swiglu_alpha"])?.unwrap_or(1.702);
            Activation::GptOss { limit: limit.unwrap_or(7.0), alpha }
        }
    })
}
