//! Options that several subcommands take.

use std::path::Path;

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use moekit::checkpoint::{Checkpoint, StoredLayer};
use moekit::ops::WeightFormat;
use moekit::{Device, Op, Plan, PlanOptions};
use serde_json::Value;

use crate::memory;

/// Less than this loads before a bar could be read.
const LONG_LOAD_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct DeviceOption {
    /// auto, cpu, cuda[:N] or rocm[:N]; auto is $MOEKIT_DEVICE, or else the best usable device
    #[arg(long, default_value = "auto")]
    device: String,
}

impl DeviceOption {
    pub fn open(&self) -> moekit::Result<Device> {
        match self.device.as_str() {
            "auto" => Device::auto(),
            name => Device::open(name.parse()?),
        }
    }
}

#[derive(clap::Args)]
pub struct KernelOptions {
    /// Run this kernel, not the planner's choice
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,
    /// Use only kernels that give a row the same bits in any batch
    #[arg(long)]
    batch_invariant: bool,
    /// Say why the kernel was chosen, with the planner's estimate for each alternative
    #[arg(long)]
    explain: bool,
}

impl KernelOptions {
    pub fn plan_options(&self) -> PlanOptions {
        let options = PlanOptions::new().batch_invariant(self.batch_invariant);
        self.kernel.iter().fold(options, PlanOptions::kernel)
    }

    pub fn explanation<O: Op>(&self, plan: &Plan<O>) -> Option<String> {
        self.explain.then(|| plan.explanation())
    }

    /// Adds the explanation to a JSON object, if it was asked for.
    pub fn explained<O: Op>(&self, mut row: Value, plan: &Plan<O>) -> Value {
        if let Some(explanation) = self.explanation(plan) {
            row["explanation"] = explanation.into();
        }
        row
    }
}

/// Parses the name of any format that the library has, and lists them in the help.
pub fn weight_format() -> impl TypedValueParser<Value = WeightFormat> {
    let value = |format: WeightFormat| {
        // clap wants names that live for ever.
        PossibleValue::new(&*format.to_string().leak()).help(format!("{format:#}"))
    };
    PossibleValuesParser::new(WeightFormat::all().map(value))
        .try_map(|name| name.to_ascii_lowercase().parse::<WeightFormat>())
}

/// Finds a layer, which shows a progress bar on a terminal when it is read.
pub fn open_layer(model: &Path, layer: usize) -> Result<StoredLayer> {
    memory::needed_for(format_args!("the index and the router of layer {layer}"));
    let layer = Checkpoint::open(model)?.layer(layer)?;
    let style =
        ProgressStyle::with_template("reading {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    Ok(layer.progress(move |done, total| {
        if total >= LONG_LOAD_BYTES {
            bar.set_length(total);
            bar.set_position(done);
        }
    }))
}
