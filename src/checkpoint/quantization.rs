//! What the loader needs of `quantization_config`. The tensors themselves say which format they are
//! in, so this is only what their types and shapes cannot show.

use serde_json::{Value, json};

use super::config::Config;
use super::int4::Packing;
use super::storage::{TILE, WHOLE};
use crate::Result;

const METHODS: [&str; 8] =
    ["fp8", "mxfp8", "mxfp4", "quark", "compressed-tensors", "modelopt", "awq", "gptq"];

#[derive(Clone, Debug)]
pub(super) struct Declared {
    /// The rows and columns under every FP8 scale.
    pub block: Option<[usize; 2]>,
    /// The sizes that a group of INT4 codes may have. A partial group can make two fit one shape.
    pub groups: Vec<usize>,
    /// Whether all INT4 has zero points, so that their absence is a fault.
    pub asymmetric: bool,
    /// Whether some INT4 may be in act-order, so that all needs its `g_idx` to show that it is not.
    pub act_order: bool,
    /// That of a `qweight`.
    pub packing: Option<Packing>,
}

impl Declared {
    pub fn read(config: &Config) -> Result<Self> {
        config.expect_one_of("quantization_config.quant_method", &METHODS)?;
        check_lookalikes(config)?;
        let mut groups = Vec::new();
        config.raw("quantization_config").inspect(|all| group_sizes(all, &mut groups));
        let mut integers = weight_schemes(config).filter(|it| it["type"] == "int").peekable();
        let asymmetric = integers.peek().is_some() && integers.all(|it| it["symmetric"] == false);
        let mut schemes = weight_schemes(config).chain(config.raw("quantization_config"));
        let (act_order, packing) = (schemes.any(is_act_order), packing(config)?);
        Ok(Self { block: scale_block(config)?, groups, asymmetric, act_order, packing })
    }
}

/// Whether GPTQ's settings, or the `weights` of a group of compressed-tensors, scatter each group's columns.
pub(super) fn is_act_order(settings: &Value) -> bool {
    let order = &settings["actorder"];
    let is_grouped = settings["static_groups"] != true && settings["group_size"] != -1;
    (settings["desc_act"] == true && is_grouped)
        || *order == true
        || ["group", "dynamic"].iter().any(|name| order == name)
}

/// The `weights` of each of compressed-tensors' groups.
fn weight_schemes(config: &Config) -> impl Iterator<Item = &Value> {
    let groups = config.raw("quantization_config.config_groups").and_then(Value::as_object);
    groups.into_iter().flatten().map(|(_, group)| &group["weights"])
}

/// Every `group_size` of weights, at any depth. A null or -1 is a whole row.
fn group_sizes(settings: &Value, found: &mut Vec<usize>) {
    for (key, value) in settings.as_object().into_iter().flatten() {
        let size = value.as_u64().filter(|&size| size > 0).map_or(WHOLE, |size| size as usize);
        if key == "group_size" && !found.contains(&size) {
            found.push(size);
        } else if !key.ends_with("activations") {
            group_sizes(value, found);
        }
    }
}

fn packing(config: &Config) -> Result<Option<Packing>> {
    let lower_case = |name: &str| {
        let text = config.text(&format!("quantization_config.{name}"));
        text.map(|text| text.map(str::to_lowercase))
    };
    let (key, layout) = match config.text("quantization_config.quant_method")? {
        Some("awq") => ("version", lower_case("version")?.or(Some("gemm".into()))),
        Some("gptq") => match lower_case("checkpoint_format")? {
            None => ("format", lower_case("format")?.or(Some("gptq".into()))),
            given => ("checkpoint_format", given),
        },
        _ => return Ok(None),
    };
    if let Some(bits) = config.count(&["quantization_config.bits"])?.filter(|&bits| bits != 4) {
        return Err(config.unsupported("bits", bits, format_args!("INT{bits}")));
    }
    Ok(Some(match (key, layout.unwrap_or_default().as_str()) {
        ("version", "gemm") => Packing::Awq,
        ("format" | "checkpoint_format", "gptq") => Packing::Gptq { less_one: true },
        ("format" | "checkpoint_format", "gptq_v2") => Packing::Gptq { less_one: false },
        (_, other) => {
            return Err(config.unsupported(key, format_args!("{other:?}"), "that packing of INT4"));
        }
    }))
}

/// Refuses formats whose tensors look like those of one that is supported.
fn check_lookalikes(config: &Config) -> Result<()> {
    // Quark stores other 4-bit types in tensors that look the same.
    let quark_type = "quantization_config.global_quant_config.weight.dtype";
    config.expect_one_of(quark_type, &["fp4", "fp8_e4m3"])?;

    // Blocks of another size can have a grid of the same shape.
    let blocks = weight_schemes(config).map(|it| ("block_structure", &it["block_structure"]));
    let quark = config.raw("quantization_config.global_quant_config.weight.block_size");
    for (key, block) in blocks.chain(quark.map(|block| ("block_size", block))) {
        if !block.is_null() && *block != json!(TILE) && *block != "128x128" {
            return Err(config.unsupported(key, block, "blocks other than 128x128 from this tool"));
        }
    }
    Ok(())
}

fn scale_block(config: &Config) -> Result<Option<[usize; 2]>> {
    let key = "quantization_config.weight_block_size";
    match config.counts(key)?.as_deref() {
        None => Ok(None),
        Some(&[rows, columns]) if rows > 0 && columns > 0 => Ok(Some([rows, columns])),
        Some(other) => Err(config.problem(format!("`{key}` must be two sizes, but is {other:?}"))),
    }
}
