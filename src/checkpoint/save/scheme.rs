//! The `quantization_config` of a saved layer.

use serde_json::{Value, json};

use crate::checkpoint::storage::{MX_RUN, ROW, TILE};
use crate::checkpoint::target::Target;
use crate::format::{MX_BLOCK, NVFP4_GROUP};
use crate::ops::WeightFormat;

/// Each format is described as the tool that is best known for it would. BF16 needs no description.
pub(super) fn quantization_config(target: Target) -> Option<Value> {
    let gates = ["*.mlp.gate", "*.shared_expert_gate"];
    let compressed_tensors = |format: &str, weights: Value| {
        json!({
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": gates.map(|name| format!("re:.*{}$", name[1..].replace('.', r"\."))),
        })
    };
    Some(match target.format {
        WeightFormat::Bf16 => return None,
        WeightFormat::Mxfp4 => json!({
            "quant_method": "quark",
            "global_quant_config": {"weight": {
                "dtype": "fp4",
                "qscheme": "per_group",
                "ch_axis": -1,
                "group_size": MX_BLOCK,
                "is_dynamic": false,
                "scale_format": "e8m0",
            }},
            "layer_quant_config": {},
            "exclude": gates[..1],
        }),
        format @ (WeightFormat::Fp8 | WeightFormat::Mxfp8) => json!({
            "quant_method": format.to_string(),
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": if format == WeightFormat::Fp8 { TILE } else { MX_RUN },
        }),
        WeightFormat::Nvfp4 => json!({
            "quant_method": "modelopt",
            "quant_algo": "W4A16_NVFP4",
            "group_size": NVFP4_GROUP,
            "ignore": gates,
        }),
        WeightFormat::Fp8Row => compressed_tensors(
            "float-quantized",
            json!({"type": "float", "num_bits": 8, "symmetric": true, "strategy": "channel"}),
        ),
        WeightFormat::Int4 => {
            let group = Some(target.group()).filter(|&group| group != ROW[1]);
            let weights = json!({
                "type": "int",
                "num_bits": 4,
                "symmetric": !target.scales?.zero_points,
                "strategy": if group.is_some() { "group" } else { "channel" },
                "group_size": group,
            });
            compressed_tensors("pack-quantized", weights)
        }
    })
}
