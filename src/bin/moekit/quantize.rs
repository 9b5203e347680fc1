//! `moekit quantize`.

use std::path::PathBuf;

use anyhow::Result;
use moekit::ops::WeightFormat;

use crate::memory;
use crate::options::{DeviceOption, open_layer, weight_format};

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face model folder
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// The index of the layer, from 0
    #[arg(long, value_name = "N")]
    layer: usize,
    /// The format of the saved experts
    #[arg(long, ignore_case = true, value_parser = weight_format())]
    weights: WeightFormat,
    /// A new or empty folder, for config.json and model.safetensors
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    device: DeviceOption,
}

pub fn run(args: &Args) -> Result<()> {
    let layer = open_layer(&args.model, args.layer)?;
    memory::needed_for("the weights that are being converted");
    Ok(layer.save(&args.device.open()?.stream()?, args.weights, &args.output)?)
}
