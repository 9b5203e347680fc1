//! What can be shown of the ROCm backend without an AMD GPU, apart from the conformance cases.
//!
//! It leaves the stand-in HIP library at `target/tmp/wave_model/libhip_stand_in.so`. With
//! `MOEKIT_HIP_LIBRARY` set to that, any other test runs the real backend on the wave model.

mod client;
mod code_object;
mod discovery;
mod inspection;
mod mutants;
mod stand_in;

use std::process::Command;

use libtest_mimic::{Arguments, Failed};

type Outcome<T = ()> = Result<T, Failed>;

fn main() {
    client::run_if_asked();
    let trials = [inspection::trials(), discovery::trials(), mutants::trials()];
    libtest_mimic::run(&Arguments::from_args(), trials.into_iter().flatten().collect()).exit();
}

fn ensure(holds: bool, complaint: impl FnOnce() -> String) -> Outcome {
    if holds { Ok(()) } else { Err(complaint().into()) }
}

/// What a command prints, if it succeeds.
fn output_of(command: &mut Command) -> Outcome<String> {
    let output = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure(output.status.success(), || format!("{command:?}: {}\n{errors}", output.status))?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
