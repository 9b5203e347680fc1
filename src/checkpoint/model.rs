//! What a config says about a model's MoE layers.

use super::config::Config;
use crate::Result;
use crate::format::Fp8Scales;
use crate::ops::{Activation, MoeConfig, Routing, Scoring, WeightFormat};

/// The version of what [`StoredLayer::save`](super::StoredLayer::save) writes, and its key.
pub(super) const FORMAT_VERSION: (&str, usize) = ("moekit_format", 1);

const EXPERTS: [&str; 3] = ["n_routed_experts", "num_experts", "num_local_experts"];
const TOP_K: [&str; 3] = ["num_experts_per_tok", "num_experts_per_token", "experts_per_token"];
/// The tensors themselves say which of these methods' formats they are in.
const QUANT_METHODS: [&str; 5] = ["fp8", "mxfp8", "mxfp4", "quark", "compressed-tensors"];

/// Models whose layers compute the same function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Mixtral,
    Qwen3,
    DeepSeekV3,
    DeepSeekV4,
    GptOss,
}

const MODEL_TYPES: [(&str, Family); 11] = [
    ("granitemoe", Family::Mixtral),
    ("mixtral", Family::Mixtral),
    ("qwen3_moe", Family::Qwen3),
    ("deepseek_v3", Family::DeepSeekV3),
    ("deepseek_v32", Family::DeepSeekV3),
    ("kimi_k2", Family::DeepSeekV3),
    ("glm4_moe", Family::DeepSeekV3),
    ("glm4_moe_lite", Family::DeepSeekV3),
    ("glm_moe_dsa", Family::DeepSeekV3),
    ("deepseek_v4", Family::DeepSeekV4),
    ("gpt_oss", Family::GptOss),
];

impl Family {
    fn of(config: &Config) -> Result<Self> {
        let known = MODEL_TYPES.map(|(name, _)| name);
        config.expect_one_of("model_type", &known)?;
        let name = config.text("model_type")?;
        let row = MODEL_TYPES.iter().find(|row| Some(row.0) == name);
        row.map(|row| row.1).ok_or_else(|| config.missing(&["model_type"]))
    }

    /// Whether a fused tensor alternates rows of gate and up, or has the gate's rows first.
    pub fn interleaves(self) -> bool {
        self == Self::GptOss
    }

    /// In the router's logits and in every projection.
    pub fn has_biases(self) -> bool {
        self == Self::GptOss
    }

    pub fn has_correction_bias(self) -> bool {
        matches!(self, Self::DeepSeekV3 | Self::DeepSeekV4)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Model {
    pub config: Config,
    pub family: Family,
    /// Its weight formats are placeholders: they follow from each layer's tensors.
    pub layer: MoeConfig,
    /// The rows and columns under one FP8 scale, if the config declares them.
    pub scale_block: Option<[usize; 2]>,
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
        config.expect_one_of("quantization_config.quant_method", &QUANT_METHODS)?;
        // Quark stores other 4-bit types in tensors that look the same.
        let quark_type = "quantization_config.global_quant_config.weight.dtype";
        config.expect_one_of(quark_type, &["fp4", "fp8_e4m3"])?;
        let (layer, scale_block) = (read_layer(&config, family)?, read_scale_block(&config)?);
        Ok(Self { config, family, layer, scale_block })
    }

    /// Multi-token prediction modules are stored as further layers.
    pub fn layer_count(&self) -> Result<usize> {
        let extra = self.config.count(&["num_nextn_predict_layers"])?.unwrap_or(0);
        Ok(self.config.size(&["num_hidden_layers"])? + extra)
    }

    /// The setting that leaves this layer without experts, if one does.
    pub fn dense_by(&self, layer: usize) -> Result<Option<&'static str>> {
        let config = &self.config;
        if let Some(kind) = self.layer_type(layer)? {
            return Ok((kind == "dense").then_some("mlp_layer_types"));
        }
        let count = |key, default| Ok::<_, crate::Error>(config.count(&[key])?.unwrap_or(default));
        let rules = [
            ("first_k_dense_replace", layer < count("first_k_dense_replace", 0)?),
            ("moe_layer_freq", !layer.is_multiple_of(count("moe_layer_freq", 1)?)),
            ("decoder_sparse_step", !(layer + 1).is_multiple_of(count("decoder_sparse_step", 1)?)),
            (
                "mlp_only_layers",
                config.counts("mlp_only_layers")?.unwrap_or_default().contains(&layer),
            ),
        ];
        Ok(rules.into_iter().find(|&(_, dense)| dense).map(|(key, _)| key))
    }

    /// Whether the layer looks its experts up by token id.
    pub fn is_hashed(&self, layer: usize) -> Result<bool> {
        Ok(match (self.family, self.layer_type(layer)?) {
            (Family::DeepSeekV4, Some(kind)) => kind == "hash_moe",
            (Family::DeepSeekV4, None) => {
                layer < self.config.count(&["num_hash_layers"])?.unwrap_or(3)
            }
            _ => false,
        })
    }

    fn layer_type(&self, layer: usize) -> Result<Option<&str>> {
        Ok(self.config.texts("mlp_layer_types")?.and_then(|kinds| kinds.get(layer).copied()))
    }
}

fn read_layer(config: &Config, family: Family) -> Result<MoeConfig> {
    let (experts, top_k) = (config.size(&EXPERTS)?, config.size(&TOP_K)?);
    if top_k > experts {
        let text = format!("`{}` is {top_k}, but there are only {experts} experts", TOP_K[0]);
        return Err(config.problem(text));
    }
    // In the other families, `intermediate_size` is the width of the dense layers.
    let intermediate = match family {
        Family::Mixtral | Family::GptOss => config.size(&["intermediate_size"])?,
        _ => config.size(&["moe_intermediate_size"])?,
    };
    let mut layer = MoeConfig::new(experts, top_k, config.size(&["hidden_size"])?, intermediate)
        .routing(read_routing(config, family)?)
        .activation(read_activation(config, family)?);
    if let Some(count @ 1..) = config.count(&["n_shared_experts"])? {
        layer = layer.shared(count * intermediate, WeightFormat::default());
    }
    if config.text("quantization_config.scale_fmt")? == Some("ue8m0") {
        layer = layer.input_scales(Fp8Scales::PowerOfTwo);
    }
    layer.validate("the layer").map_err(|error| config.problem(error))?;
    Ok(layer)
}

/// A default is transformers', and is used only where released models agree with it.
fn read_routing(config: &Config, family: Family) -> Result<Routing> {
    let scale = || {
        let key = "routed_scaling_factor";
        config.positive(key)?.ok_or_else(|| config.missing(&[key]))
    };
    let renormalize =
        |default| Ok::<_, crate::Error>(config.flag("norm_topk_prob")?.unwrap_or(default));
    config.expect_one_of("topk_method", &["noaux_tc"])?;
    let (name, routing) = match family {
        Family::Mixtral | Family::GptOss => ("softmax", Routing::default()),
        Family::Qwen3 => ("softmax", Routing::default().renormalize(renormalize(false)?)),
        Family::DeepSeekV3 => {
            let (groups, kept) = (config.size(&["n_group"])?, config.size(&["topk_group"])?);
            let routing = Routing::new(Scoring::Sigmoid).groups(groups, kept);
            ("sigmoid", routing.renormalize(renormalize(true)?).scale(scale()?))
        }
        Family::DeepSeekV4 => ("sqrtsoftplus", Routing::new(Scoring::SqrtSoftplus).scale(scale()?)),
    };
    config.expect_one_of("scoring_func", &[name])?;
    Ok(routing)
}

fn read_activation(config: &Config, family: Family) -> Result<Activation> {
    config.expect_one_of("hidden_act", &["silu", "swish"])?;
    let limit = config.positive("swiglu_limit")?;
    Ok(match family {
        Family::DeepSeekV4 => Activation::Clamped { limit: limit.unwrap_or(10.0) },
        Family::GptOss => {
            let alpha = config.positive("swiglu_alpha")?.unwrap_or(1.702);
            Activation::GptOss { limit: limit.unwrap_or(7.0), alpha }
        }
        _ => Activation::SwiGlu,
    })
}

fn read_scale_block(config: &Config) -> Result<Option<[usize; 2]>> {
    let key = "quantization_config.weight_block_size";
    match config.counts(key)?.as_deref() {
        None => Ok(None),
        Some(&[rows, columns]) if rows > 0 && columns > 0 => Ok(Some([rows, columns])),
        Some(other) => Err(config.problem(format!("`{key}` must be two sizes, but is {other:?}"))),
    }
}
