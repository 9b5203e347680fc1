//! The `moekit` command. Each subcommand is a file with an `Args` and a `run`.

mod bench;
mod builtin;
mod check;
mod devices;
mod inspect;
mod memory;
mod moe;
mod options;
mod quantize;
mod report;
#[cfg(unix)]
mod signals;
mod tensor_files;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

/// Low-precision Mixture-of-Experts kernels for NVIDIA GPUs, AMD gfx1250 and CPUs.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// List the devices in order of preference, and why any cannot be used
    Devices(devices::Args),
    /// Describe a model's MoE layers from its config, or say what is not supported
    Inspect(inspect::Args),
    /// Run and time one MoE layer: a model's, or a built-in one that is checked against a reference
    Moe(moe::Args),
    /// Save one layer of a model, quantized, as a checkpoint that `moe` loads
    Quantize(quantize::Args),
    /// Time a kernel on synthetic inputs
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Run the conformance cases on a device, and print a report
    Check(check::Args),
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    #[cfg(unix)]
    signals::watch().context("cannot start the thread that waits for signals")?;
    // Left to its first use, the pool would panic if a limit on memory or threads refused it.
    rayon::ThreadPoolBuilder::new()
        .build_global()
        .context("cannot start the worker threads; RAYON_NUM_THREADS sets their number")?;
    match command {
        Command::Devices(args) => devices::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Moe(args) => moe::run(&args),
        Command::Quantize(args) => quantize::run(&args),
        Command::Bench(which) => bench::run(&which),
        Command::Check(args) => check::run(&args),
    }
}
