//! What the loader needs of `quantization_config`. The tensors themselves say which format they are
//! in, so this is only what their types and shapes cannot show.

use serde_json::{Value, json};

use super::config::Config;
use super::storage::TILE;
use crate::Result;

const METHODS: [&str; 6] = ["fp8", "mxfp8", "mxfp4", "quark", "compressed-tensors", "modelopt"];
const INTEGER_METHODS: [&str; 2] = ["awq", "gptq"];

pub(super) fn check_method(config: &Config) -> Result<()> {
    let key = "quantization_config.quant_method";
    if let Some(method) = config.text(key)?.filter(|method| INTEGER_METHODS.contains(method)) {
        return Err(config.unsupported(key, format_args!("{method:?}"), "INT4 or INT8 weights"));
    }
    config.expect_one_of(key, &METHODS)?;
    // Quark stores other 4-bit types in tensors that look the same.
    let quark_type = "quantization_config.global_quant_config.weight.dtype";
    config.expect_one_of(quark_type, &["fp4", "fp8_e4m3"])?;

    // Blocks of another size can have a grid of the same shape.
    let key = "quantization_config.config_groups";
    let groups = config.raw(key).and_then(Value::as_object).into_iter().flatten();
    let blocks = groups.map(|(_, group)| ("block_structure", &group["weights"]["block_structure"]));
    let quark = config.raw("quantization_config.global_quant_config.weight.block_size");
    for (key, block) in blocks.chain(quark.map(|block| ("block_size", block))) {
        if !block.is_null() && *block != json!(TILE) && *block != "128x128" {
            return Err(config.unsupported(key, block, "blocks other than 128x128 from this tool"));
        }
    }
    Ok(())
}

/// The rows and columns under every FP8 scale, if the config declares them.
pub(super) fn scale_block(config: &Config) -> Result<Option<[usize; 2]>> {
    let key = "quantization_config.weight_block_size";
    match config.counts(key)?.as_deref() {
        None => Ok(None),
        Some(&[rows, columns]) if rows > 0 && columns > 0 => Ok(Some([rows, columns])),
        Some(other) => Err(config.problem(format!("`{key}` must be two sizes, but is {other:?}"))),
    }
}
