//! The families of models. Each is a row that says what its block computes, and which keys say so.
//! A default is transformers', and is used only where released models agree with it.

use std::ops::Range;

use super::config::Config;
use crate::Result;
use crate::ops::Scoring;

type Keys = &'static [&'static str];

#[derive(Clone, Copy, Debug)]
pub(super) enum Setting<T> {
    Fixed(T),
    /// The spellings of a key, and its default. With no default, it must be given.
    Key(Keys, Option<T>),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Shared {
    /// A number of experts of the routed ones' width.
    Count(Setting<usize>),
    Width(Keys),
}

/// The [`Activation`](crate::ops::Activation), whose numbers come from the config.
#[derive(Clone, Copy, Debug)]
pub(super) enum Formula {
    SwiGlu,
    Clamped,
    GptOss,
    ReGlu,
    GeGlu,
    Situ,
    /// SwiGLU, with limits after the SiLU in the layers that have any.
    ClampedSilu,
}

/// How gate and up are released. Where a tool has fused separate ones, they are halves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GateUp {
    Separate,
    /// One tensor, with the gate's rows first.
    Halves,
    /// One tensor, whose even rows are the gate's.
    Interleaved,
    /// There is no gate, so up serves as both.
    UpOnly,
}

/// A key whose other values would make the block compute something else: its name, the JSON that it
/// may hold, and what any other value asks for.
pub(super) type Condition = (&'static str, &'static str, &'static str);

/// A block whose router and experts take different inputs, because of parts that are no experts.
#[derive(Debug)]
pub(super) struct Split {
    /// The key that gives the experts a narrower input. Without it, such a block is not split.
    pub latent: Option<&'static str>,
    /// The modules that the caller runs, besides any shared expert.
    pub modules: Keys,
    /// The same, for people.
    pub summary: &'static str,
}

#[derive(Debug)]
pub(super) struct Family {
    pub model_types: Keys,
    /// The width of a routed expert.
    pub width: Keys,
    pub shared: Shared,
    pub shared_gate: bool,
    pub scoring: Scoring,
    pub renormalize: Setting<bool>,
    pub scale: Setting<f32>,
    /// The number of groups, and how many are kept.
    pub groups: [Setting<usize>; 2],
    pub correction_bias: bool,
    pub weight_on_input: bool,
    /// The leading layers that look their experts up by token id.
    pub hashed_layers: Option<Setting<usize>>,
    /// The leading layers that have no experts, unless a key lists the layers.
    pub dense_layers: usize,
    /// What the config may call the activation, and what that means. The first is the default.
    pub activations: &'static [(&'static str, Formula)],
    /// In the router's logits and in every projection.
    pub biases: bool,
    pub gate_up: GateUp,
    pub split: Option<Split>,
    /// Whether the router has a factor for each of its inputs, and one for each expert's weight.
    pub router_scales: bool,
    /// Whether the router and the experts are modules of the decoder layer itself.
    pub bare_block: bool,
    pub conditions: &'static [Condition],
}

const NORM_TOPK_PROB: Keys = &["norm_topk_prob", "moe_renormalize"];
const SCALE: Keys = &["routed_scaling_factor"];
const GROUPS: [Keys; 2] = [&["n_group", "num_expert_group"], &["topk_group"]];
const OPTIONAL_GROUPS: [Setting<usize>; 2] =
    [Setting::Key(GROUPS[0], Some(1)), Setting::Key(GROUPS[1], Some(1))];
const NO_CORRECTION: &str = "this family's router without its bias";
const BIASES: &str = "biases in this family's experts";

const MIXTRAL: Family = Family {
    model_types: &["mixtral"],
    width: &["intermediate_size"],
    shared: Shared::Count(Setting::Key(&["n_shared_experts"], Some(0))),
    shared_gate: false,
    scoring: Scoring::Softmax,
    renormalize: Setting::Fixed(true),
    scale: Setting::Fixed(1.0),
    groups: [Setting::Fixed(1); 2],
    correction_bias: false,
    weight_on_input: false,
    hashed_layers: None,
    dense_layers: 0,
    activations: &[("silu", Formula::SwiGlu), ("swish", Formula::SwiGlu)],
    biases: false,
    gate_up: GateUp::Separate,
    split: None,
    router_scales: false,
    bare_block: false,
    conditions: &[],
};

const QWEN3: Family = Family {
    model_types: &["qwen3_moe"],
    // Here `intermediate_size` is the width of the dense layers.
    width: &["moe_intermediate_size"],
    renormalize: Setting::Key(NORM_TOPK_PROB, Some(false)),
    ..MIXTRAL
};

const QWEN2: Family = Family {
    model_types: &["qwen2_moe"],
    shared: Shared::Width(&["shared_expert_intermediate_size"]),
    shared_gate: true,
    ..QWEN3
};

const DEEPSEEK_V3: Family = Family {
    model_types: &[
        "deepseek_v3",
        "deepseek_v32",
        "kimi_k2",
        "glm4_moe",
        "glm4_moe_lite",
        "glm_moe_dsa",
    ],
    scoring: Scoring::Sigmoid,
    renormalize: Setting::Key(NORM_TOPK_PROB, Some(true)),
    scale: Setting::Key(SCALE, None),
    groups: [Setting::Key(GROUPS[0], None), Setting::Key(GROUPS[1], None)],
    correction_bias: true,
    ..QWEN3
};

const MINIMAX_M2: Family = Family {
    model_types: &["minimax_m2"],
    scoring: Scoring::Sigmoid,
    correction_bias: true,
    conditions: &[
        ("use_routing_bias", "true", NO_CORRECTION),
        ("shared_intermediate_size", "0", "a shared expert in this family"),
    ],
    ..MIXTRAL
};

static FAMILIES: &[Family] = &[
    MIXTRAL,
    QWEN2,
    QWEN3,
    DEEPSEEK_V3,
    MINIMAX_M2,
    Family { model_types: &["granitemoe"], gate_up: GateUp::Halves, ..MIXTRAL },
    Family { model_types: &["olmoe"], width: MIXTRAL.width, ..QWEN3 },
    Family {
        model_types: &["qwen3_vl_moe", "qwen3_vl_moe_text"],
        gate_up: GateUp::Halves,
        renormalize: Setting::Fixed(true),
        ..QWEN3
    },
    Family {
        model_types: &["qwen3_next"],
        renormalize: Setting::Key(NORM_TOPK_PROB, Some(true)),
        ..QWEN2
    },
    Family {
        model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
        renormalize: Setting::Fixed(true),
        gate_up: GateUp::Halves,
        ..QWEN2
    },
    Family {
        model_types: &["deepseek_v4"],
        scoring: Scoring::SqrtSoftplus,
        renormalize: Setting::Fixed(true),
        groups: MIXTRAL.groups,
        hashed_layers: Some(Setting::Key(&["num_hash_layers"], Some(3))),
        activations: &[("silu", Formula::Clamped), ("swish", Formula::Clamped)],
        ..DEEPSEEK_V3
    },
    Family {
        model_types: &["gpt_oss"],
        activations: &[("silu", Formula::GptOss), ("swish", Formula::GptOss)],
        biases: true,
        gate_up: GateUp::Interleaved,
        ..MIXTRAL
    },
    Family {
        model_types: &["kimi_linear", "kimi_k3"],
        shared: Shared::Count(Setting::Key(&["n_shared_experts", "num_shared_experts"], Some(1))),
        groups: OPTIONAL_GROUPS,
        dense_layers: 1,
        activations: &[
            ("silu", Formula::SwiGlu),
            ("swish", Formula::SwiGlu),
            ("situ", Formula::Situ),
        ],
        split: Some(Split {
            latent: Some("routed_expert_hidden_size"),
            modules: &["routed_expert_down_proj", "routed_expert_norm", "routed_expert_up_proj"],
            summary: "the latent projections, their norm and the shared expert",
        }),
        conditions: &[("moe_router_activation_func", r#""sigmoid""#, "another router")],
        ..DEEPSEEK_V3
    },
    Family {
        model_types: &["mimo_v2_flash"],
        scale: Setting::Key(SCALE, Some(1.0)),
        groups: OPTIONAL_GROUPS,
        dense_layers: 1,
        conditions: &[("n_shared_experts", "0", "a shared expert in this family")],
        ..DEEPSEEK_V3
    },
    Family {
        model_types: &["minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text"],
        shared: Shared::Width(&["shared_intermediate_size"]),
        scale: Setting::Key(SCALE, None),
        activations: &[("swigluoai", Formula::GptOss), ("silu", Formula::GptOss)],
        conditions: &[("use_routing_bias", "true", NO_CORRECTION)],
        ..MINIMAX_M2
    },
    Family {
        model_types: &["step3p5", "step3p7"],
        width: QWEN3.width,
        shared: Shared::Width(&["share_expert_dim", "share_expert_dims"]),
        scale: Setting::Key(&["moe_router_scaling_factor"], Some(1.0)),
        dense_layers: 3,
        activations: &[("silu", Formula::ClampedSilu), ("swish", Formula::ClampedSilu)],
        conditions: &[
            ("use_moe_router_bias", "true", NO_CORRECTION),
            ("moe_router_activation", r#""sigmoid""#, "another router"),
            ("norm_expert_weight", "true", "this family's router without renormalization"),
            ("mlp_bias", "false", BIASES),
        ],
        ..MINIMAX_M2
    },
    Family {
        model_types: &["nemotron_h"],
        shared: Shared::Width(&["moe_shared_expert_intermediate_size"]),
        activations: &[("relu2", Formula::ReGlu)],
        gate_up: GateUp::UpOnly,
        split: Some(Split {
            latent: Some("moe_latent_size"),
            modules: &["fc1_latent_proj", "fc2_latent_proj"],
            summary: "the latent projections and the shared expert",
        }),
        conditions: &[("mlp_bias", "false", BIASES)],
        ..DEEPSEEK_V3
    },
    Family {
        model_types: &["gemma4", "gemma4_text"],
        width: QWEN3.width,
        activations: &[("gelu_pytorch_tanh", Formula::GeGlu)],
        gate_up: GateUp::Halves,
        split: Some(Split { latent: None, modules: &[], summary: "the norms and the dense MLP" }),
        router_scales: true,
        bare_block: true,
        ..MIXTRAL
    },
    Family {
        model_types: &["llama4", "llama4_text"],
        shared: Shared::Count(Setting::Fixed(1)),
        scoring: Scoring::Sigmoid,
        renormalize: Setting::Fixed(false),
        weight_on_input: true,
        gate_up: GateUp::Halves,
        ..MIXTRAL
    },
    Family {
        model_types: &["ernie4_5_moe"],
        width: QWEN3.width,
        shared: Shared::Count(Setting::Key(&["moe_num_shared_experts"], Some(2))),
        correction_bias: true,
        dense_layers: 1,
        conditions: &[
            ("use_bias", "false", BIASES),
            ("moe_norm_min", "1e-12", "a floor under the sum of the routing weights"),
        ],
        ..MIXTRAL
    },
    Family {
        model_types: &["hunyuan_v1_moe"],
        // transformers reads the first, and the publisher's own code the second.
        width: &["intermediate_size", "moe_intermediate_size"],
        shared: Shared::Count(Setting::Fixed(1)),
        conditions: &[
            ("num_shared_expert", "1", "another number of shared experts"),
            ("use_mixed_mlp_moe", "true", "this family without its shared expert"),
        ],
        ..MIXTRAL
    },
];

/// Released models that the layer cannot compute, and what it lacks for them.
const UNSUPPORTED: &[(Keys, &str)] = &[(&["phimoe"], "the SparseMixer router")];

impl Family {
    pub fn is_ungated(&self) -> bool {
        self.gate_up == GateUp::UpOnly
    }

    /// Which of gate, up and down have weights of their own.
    pub fn projections(&self) -> Range<usize> {
        usize::from(self.is_ungated())..3
    }

    pub fn of(config: &Config) -> Result<&'static Self> {
        let name = config.text("model_type")?.ok_or_else(|| config.missing(&["model_type"]))?;
        if let Some(family) = FAMILIES.iter().find(|family| family.model_types.contains(&name)) {
            return Ok(family);
        }
        if let Some((_, lack)) = UNSUPPORTED.iter().find(|row| row.0.contains(&name)) {
            return Err(config.unsupported("model_type", format_args!("{name:?}"), lack));
        }
        let mut known: Vec<_> = FAMILIES.iter().flat_map(|family| family.model_types).collect();
        known.sort();
        Err(config.problem(format!("`model_type` must be one of {known:?}, but is {name:?}")))
    }
}

impl<T: Copy> Setting<T> {
    /// `get` is one of [`Config`]'s getters.
    pub fn read(
        self,
        config: &Config,
        get: impl FnOnce(&Config, &[&str]) -> Result<Option<T>>,
    ) -> Result<T> {
        match self {
            Self::Fixed(value) => Ok(value),
            Self::Key(keys, default) => {
                get(config, keys)?.or(default).ok_or_else(|| config.missing(keys))
            }
        }
    }
}
