//! One way to store a matrix, as each quantizer's config describes it.

use serde_json::Value;

use crate::DType;
use crate::checkpoint::quantization::is_act_order;
use crate::checkpoint::storage::{MX_RUN, NVFP4_RUN, ROW, Scales, TILE, WHOLE};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Scheme {
    Floats,
    Scaled(DType, Scales),
    /// With its name.
    Unsupported(String),
}

impl Scheme {
    pub const MXFP4: Self = Self::Scaled(DType::E2M1, Scales::new(MX_RUN, DType::E8M0));
    pub const MXFP8: Self = Self::Scaled(DType::E4M3, Scales::new(MX_RUN, DType::E8M0));
    pub const NVFP4: Self = Self::Scaled(DType::E2M1, Scales::new(NVFP4_RUN, DType::E4M3));
    pub const FP8_BY_TENSOR: Self = Self::fp8([WHOLE; 2]);
    const FP8_BY_ROW: Self = Self::fp8(ROW);

    const fn fp8(block: [usize; 2]) -> Self {
        Self::Scaled(DType::E4M3, Scales::new(block, DType::F32))
    }

    /// A `group_size` that is not positive is a whole row. Scales are taken to have 16 bits.
    fn int4(group_size: &Value, zero_points: bool) -> Self {
        let group = group_size.as_u64().filter(|&size| size > 0).map_or(WHOLE, |it| it as usize);
        Self::Scaled(DType::I4, Scales { block: [1, group], dtype: DType::Bf16, zero_points })
    }

    fn act_order() -> Self {
        Self::Unsupported("INT4 with act-order".into())
    }

    /// From the settings of AWQ or GPTQ, whose packing has been checked.
    pub fn of_awq_or_gptq(settings: &Value) -> Self {
        let group = settings.get("group_size").unwrap_or(&Value::Null);
        if is_act_order(settings) {
            Self::act_order()
        } else if !group.is_i64() {
            Self::Unsupported(format!("INT4 with the `group_size` {group}"))
        } else {
            Self::int4(group, true)
        }
    }

    /// From ModelOpt's `quant_algo`, and the `group_size` beside it.
    pub fn of_modelopt(settings: &Value) -> Self {
        let size = &settings["group_size"];
        let sized = |usual: usize| size.is_null() || *size == usual;
        let algorithm = &settings["quant_algo"];
        match algorithm.as_str() {
            Some("FP8") => Self::FP8_BY_TENSOR,
            Some("FP8_PER_CHANNEL_PER_TOKEN") => Self::FP8_BY_ROW,
            Some("FP8_PB_WO") if sized(TILE[0]) => Self::fp8(TILE),
            Some("MXFP8") if sized(MX_RUN[1]) => Self::MXFP8,
            Some("MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8") if sized(MX_RUN[1]) => Self::MXFP4,
            Some("NVFP4" | "W4A16_NVFP4") if sized(NVFP4_RUN[1]) => Self::NVFP4,
            _ if size.is_null() => Self::Unsupported(format!("ModelOpt's {algorithm}")),
            _ => Self::Unsupported(format!("ModelOpt's {algorithm} with the `group_size` {size}")),
        }
    }

    /// From the `weights` of one of compressed-tensors' `config_groups`.
    pub fn of_compressed_tensors(weights: &Value) -> Self {
        if weights.is_null() {
            return Self::Floats;
        }
        let (bits, group) = (weights["num_bits"].as_u64(), weights["group_size"].as_u64());
        let (kind, strategy) = (weights["type"].as_str(), weights["strategy"].as_str());
        let exponents = weights["scale_dtype"].is_null() || weights["scale_dtype"] == "torch.uint8";
        match (kind.unwrap_or("int"), bits.unwrap_or(8), strategy, group) {
            ("int", 4, ..) if is_act_order(weights) => Self::act_order(),
            ("int", 4, Some("group") | None, Some(_)) | ("int", 4, Some("channel"), _) => {
                Self::int4(&weights["group_size"], weights["symmetric"] == false)
            }
            ("int", 4, ..) => Self::Unsupported(format!("the scheme {weights}")),
            ("int", bits, ..) => Self::Unsupported(format!("INT{bits}")),
            _ if weights["symmetric"] == false => Self::Unsupported("zero points".into()),
            ("float", 4, Some("tensor_group") | None, Some(16)) => Self::NVFP4,
            ("float", 4, Some("group") | None, Some(32)) if exponents => Self::MXFP4,
            ("float", 8, Some("group") | None, Some(32)) if exponents => Self::MXFP8,
            ("float", 8, Some("tensor") | None, None) => Self::FP8_BY_TENSOR,
            ("float", 8, Some("channel"), _) => Self::FP8_BY_ROW,
            // `Declared::read` refused other blocks.
            ("float", 8, Some("block"), _) => Self::fp8(TILE),
            _ => Self::Unsupported(format!("the scheme {weights}")),
        }
    }

    /// From the `weight` of one of Quark's configs.
    pub fn of_quark(weight: &Value) -> Self {
        let mx = weight["group_size"] == MX_RUN[1] && weight["scale_format"] == "e8m0";
        match (weight["dtype"].as_str(), weight["qscheme"].as_str()) {
            _ if weight.is_null() => Self::Floats,
            (Some("fp4"), Some("per_group")) if mx => Self::MXFP4,
            (Some("fp8_e4m3"), Some("per_tensor")) => Self::FP8_BY_TENSOR,
            (Some("fp8_e4m3"), Some("per_channel")) if weight["ch_axis"] == 0 => Self::FP8_BY_ROW,
            _ => Self::Unsupported(format!("the scheme {weight}")),
        }
    }
}
