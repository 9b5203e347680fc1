//! Crosses every conformance case with every device, as `<device>::<op>::<case>`.
//!
//! - `MOEKIT_REQUIRE=cuda,rocm` fails the run unless those backends have a usable device.
//! - `MOEKIT_CASES=small` leaves out the cases of model size; `all` runs them on the CPU too.

mod endurance;
mod properties;

use std::env;
use std::sync::{Arc, RwLock};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use moekit::conformance::{self, Case, Verdict};
use moekit::{BackendKind, Candidate, Device, DeviceId};

fn main() {
    let sharing =
        conformance::cases().into_iter().chain(properties::cases()).map(|case| (case, false));
    let alone = endurance::cases().into_iter().map(|case| (case, true));
    let cases: Vec<_> = sharing.chain(alone).map(|(case, alone)| (Arc::new(case), alone)).collect();
    let survey = Device::survey();
    let mut trials = Vec::new();
    for Candidate { id, status, .. } in survey.iter().cloned() {
        match status {
            Ok(_) => {
                trials.extend(cases.iter().map(|(case, alone)| trial(id, Arc::clone(case), *alone)))
            }
            Err(reason) => {
                let skip = move || Ok(Completion::ignored_with(reason));
                trials.push(Trial::ignorable_test(format!("{id}::all"), skip));
            }
        }
    }
    let required = env::var("MOEKIT_REQUIRE").unwrap_or_default();
    for name in required.split(',').filter(|name| !name.is_empty()) {
        // Checked here and not in a trial, so that no filter can hide it.
        if let Err(error) = name.parse().and_then(Device::open) {
            eprintln!("MOEKIT_REQUIRE is not met: {error}");
            std::process::exit(1);
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn trial(id: DeviceId, case: Arc<Case>, alone: bool) -> Trial {
    static RUNNING: RwLock<()> = RwLock::new(());
    Trial::ignorable_test(format!("{id}::{}", case.name), move || {
        let model_sized = match env::var("MOEKIT_CASES").as_deref() {
            Ok("all") => true,
            Ok("small") => false,
            // Those that run alone are long only under a sanitizer or an emulator.
            Ok("") | Err(_) => id.backend != BackendKind::Cpu || alone,
            Ok(other) => return Err(format!("MOEKIT_CASES is {other}, not small or all").into()),
        };
        if case.model_sized && !model_sized {
            return Ok(Completion::ignored_with("model-sized; MOEKIT_CASES=all runs it"));
        }
        // A poisoned lock is held all the same.
        let _turn = (alone.then(|| RUNNING.write()), (!alone).then(|| RUNNING.read()));
        match case.run(Device::open(id)?) {
            Verdict::Passed => Ok(Completion::Completed),
            Verdict::Skipped(reason) => Ok(Completion::ignored_with(reason)),
            Verdict::Failed(reason) => Err(Failed::from(reason)),
        }
    })
}
