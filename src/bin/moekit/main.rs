//! The `moekit` command. Each subcommand is a file with an `Args` and a `run`.

mod builtin;
mod devices;
mod moe;
mod options;
mod quantize;
mod report;
mod tensor_files;

use std::process::ExitCode;

use clap::Parser;

/// Low-precision Mixture-of-Experts kernels for NVIDIA Hopper, AMD gfx1250 and CPUs.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// List the devices in order of preference, and why any cannot be used
    Devices(devices::Args),
    /// Run and time one MoE layer: a model's, or a built-in one that is checked against a reference
    Moe(moe::Args),
    /// Save one layer of a model, quantized, as a checkpoint that `moe` loads
    Quantize(quantize::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Devices(args) => devices::run(&args),
        Command::Moe(args) => moe::run(&args),
        Command::Quantize(args) => quantize::run(&args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
