//! The `moekit` command. Each subcommand is a file with an `Args` and a `run`.

mod bench;
mod builtin;
mod check;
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
    /// Time a kernel on synthetic inputs
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Run the conformance cases on a device, and print a report
    Check(check::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Devices(args) => devices::run(&args),
        Command::Moe(args) => moe::run(&args),
        Command::Quantize(args) => quantize::run(&args),
        Command::Bench(which) => bench::run(&which),
        Command::Check(args) => check::run(&args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
