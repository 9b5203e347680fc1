//! One way to store a matrix, as each quantizer's config describes it.

use serde_json::Value;

use crate::DType;
use crate::checkpoint::storage::{MX_RUN, Scales, TILE};

/// As a side of a block: all of the matrix's.
const WHOLE: usize = usize::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Scheme {
    Floats,
    Scaled(DType, Scales),
    /// With its name.
    Unsupported(String),
}

impl Scheme {
    pub const MXFP4: Self = Self::Scaled(DType::E2M1, Scales { block: MX_RUN, exponents: true });
    pub const MXFP8: Self = Self::Scaled(DType::E4M3, Scales { block: MX_RUN, exponents: true });
    pub const FP8_BY_TENSOR: Self = Self::fp8([WHOLE; 2]);
    const FP8_BY_ROW: Self = Self::fp8([1, WHOLE]);

    const fn fp8(block: [usize; 2]) -> Self {
        Self::Scaled(DType::E4M3, Scales { block, exponents: false })
    }

    /// From ModelOpt's `quant_algo`, and the `group_size` beside it.
    pub fn of_modelopt(settings: &Value) -> Self {
        let size = &settings["group_size"];
        let sized = |usual: usize| size.is_null() || *size == usual;
        match settings["quant_algo"].as_str() {
            Some("FP8") => Self::FP8_BY_TENSOR,
            Some("FP8_PER_CHANNEL_PER_TOKEN") => Self::FP8_BY_ROW,
            Some("FP8_PB_WO") if sized(TILE[0]) => Self::fp8(TILE),
            Some("MXFP8") if sized(MX_RUN[1]) => Self::MXFP8,
            Some("MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8") if sized(MX_RUN[1]) => Self::MXFP4,
            Some(name) if name.contains("NVFP4") => Self::Unsupported("NVFP4".into()),
            _ => Self::Unsupported(format!("ModelOpt's {}", settings["quant_algo"])),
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
            ("int", bits, ..) => Self::Unsupported(format!("INT{bits}")),
            _ if weights["symmetric"] == false => Self::Unsupported("zero points".into()),
            ("float", 4, _, Some(16)) => Self::Unsupported("NVFP4".into()),
            ("float", 4, Some("group") | None, Some(32)) if exponents => Self::MXFP4,
            ("float", 8, Some("group") | None, Some(32)) if exponents => Self::MXFP8,
            ("float", 8, Some("tensor") | None, None) => Self::FP8_BY_TENSOR,
            ("float", 8, Some("channel"), _) => Self::FP8_BY_ROW,
            // `check_method` refused other blocks.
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
