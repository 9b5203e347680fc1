//! The `moekit` command. Each subcommand is a file with an `Args` and a `run`.

mod devices;
mod report;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Low-precision Mixture-of-Experts kernels for NVIDIA Hopper, AMD gfx1250 and CPUs.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// List the devices in order of preference, and why any cannot be used
    Devices(devices::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Devices(args) => devices::run(&args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
            // A reader such as `head` has seen enough, and needs no message.
            if kind != Some(io::ErrorKind::BrokenPipe) {
                eprintln!("error: {error:#}");
            }
            ExitCode::FAILURE
        }
    }
}
