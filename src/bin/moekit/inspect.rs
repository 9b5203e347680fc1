//! `moekit inspect`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use indicatif::DecimalBytes;
use moekit::Device;
use moekit::checkpoint::inspect::{self, Layer};
use moekit::ops::{MoeConfig, MoeLayer, Routing, WeightFormat};

use crate::options::{DeviceOption, weight_format};
use crate::report::print;

/// A layer is planned for these batches, for which a device may have different kernels.
const TOKENS: [usize; 2] = [1, 4096];

/// How publishers mark a quantized model's name.
const QUANTIZED_NAMES: [&str; 5] = ["-NVFP4", "-MXFP4", "-FP8", "-AWQ", "-GPTQ"];

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face model folder; only config.json and hf_quant_config.json are read
    #[arg(value_name = "DIR")]
    model: PathBuf,
    /// The format that the experts would be converted to [default: as for `moe`]
    #[arg(long, ignore_case = true, value_parser = weight_format())]
    weights: Option<WeightFormat>,
    #[command(flatten)]
    device: DeviceOption,
}

pub fn run(args: &Args) -> Result<()> {
    let device = args.device.open()?;
    let layers = inspect::layers(&args.model, args.weights, device)?;
    let count = layers.len();
    let in_floats = layers.iter().all(|it| it.1.as_ref().is_ok_and(|it| it.stored[0] == "floats"));
    let path = args.model.to_string_lossy();
    let mark = QUANTIZED_NAMES.into_iter().find(|mark| in_floats && path.contains(mark));
    let mut groups: Vec<(Result<Layer, String>, Vec<usize>)> = Vec::new();
    for (index, layer) in layers {
        let layer = layer.map_err(|error| error.to_string().replace("a `format`", "`--weights`"));
        match groups.iter_mut().find(|group| group.0 == layer) {
            Some(group) => group.1.push(index),
            None => groups.push((layer, vec![index])),
        }
    }

    print(format_args!("device  {} ({})", device.id(), device.info().name))?;
    let (mut refusals, mut refused) = (String::new(), 0);
    for (layer, indices) in groups {
        let heading = heading(&indices);
        match layer.and_then(|layer| plan(&layer, device).map(|()| layer)) {
            Ok(layer) => print(format_args!("\n{heading}\n{}", describe(&layer, indices.len())))?,
            Err(reason) => {
                refusals += &format!("\n  {heading}: {reason}");
                refused += indices.len();
            }
        }
    }
    if let Some(mark) = mark {
        print(format_args!(
            "\nwarning: the folder's name says {}, but its config files do not. Is \
             hf_quant_config.json missing? A load goes by the tensors.",
            &mark[1..]
        ))?;
    }
    ensure!(refused == 0, "{refused} of {count} MoE layers would not run:{refusals}");
    Ok(())
}

fn plan(layer: &Layer, device: Device) -> Result<(), String> {
    let plan = |tokens| device.plan(MoeLayer::new(layer.config, tokens)).map(drop);
    TOKENS.into_iter().try_for_each(plan).map_err(|error| error.to_string())
}

/// Such as "layers 0, 3-60".
fn heading(indices: &[usize]) -> String {
    let runs = indices.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if indices.len() == 1 { "layer" } else { "layers" };
    format!("{noun} {}", runs.collect::<Vec<_>>().join(", "))
}

fn describe(layer: &Layer, count: usize) -> String {
    let MoeConfig { experts, top_k, hidden, intermediate, activation, format, shared, .. } =
        layer.config;
    let Routing { renormalize, scale, groups, kept_groups, .. } = layer.config.routing;
    let router = [
        Some(layer.scoring.to_owned()),
        layer.hashed.then(|| "experts by token id".to_owned()),
        layer.biases.then(|| "logit bias".to_owned()),
        layer.correction_bias.then(|| "correction bias".to_owned()),
        (kept_groups < groups).then(|| format!("best {kept_groups} of {groups} groups")),
        renormalize.then(|| "renormalized".to_owned()),
        (scale != 1.0).then(|| format!("times {scale}")),
        layer.split.map(|(hidden, _)| format!("from an input of its own, {hidden} wide")),
        layer.config.weight_on_input.then(|| "applied to the input".to_owned()),
    ];
    let [routed, stored] = &layer.stored;
    let gated = if shared.is_some_and(|it| it.gated) { ", gated" } else { "" };
    let [each, all] =
        [1, count as u64].map(|count| DecimalBytes(layer.bytes.saturating_mul(count)));
    let lines = [
        (
            "shape",
            Some(format!(
                "top {top_k} of {experts} experts, hidden {hidden}, intermediate {intermediate}"
            )),
        ),
        ("router", Some(router.into_iter().flatten().collect::<Vec<_>>().join(", "))),
        ("activation", Some(format!("{activation:?}"))),
        ("format", Some(format!("{format}, from {routed}"))),
        (
            "shared",
            shared.map(|it| {
                format!("{}, from {stored}, intermediate {}{gated}", it.format, it.intermediate)
            }),
        ),
        ("without", layer.split.map(|(_, left)| left.to_owned())),
        ("memory", Some(format!("{each} for each layer, {all} in all"))),
    ];
    let line = |(name, text): (&str, Option<String>)| Some(format!("  {name:<12}{}", text?));
    lines.into_iter().filter_map(line).collect::<Vec<_>>().join("\n")
}
