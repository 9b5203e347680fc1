//! `moekit check`.

use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

use anyhow::{Result, ensure};
use moekit::conformance::{self, Case, Verdict};
use moekit::{BackendKind, DeviceInfo};

use crate::memory;
use crate::options::DeviceOption;
use crate::report::print;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceOption,
    /// Run only the cases whose names contain this
    filter: Option<String>,
    /// Leave out the cases of model size, as is always done on the CPU
    #[arg(long)]
    small: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let device = args.device.open()?;
    let filter = args.filter.as_deref().unwrap_or_default();
    let mut cases = conformance::cases();
    cases.retain(|case| case.name.contains(filter));
    ensure!(!cases.is_empty(), "no case has {filter:?} in its name");

    let DeviceInfo { id, name, architecture, compute_units, .. } = device.info();
    print(format_args!("moekit  {}", env!("CARGO_PKG_VERSION")))?;
    print(format_args!("device  {id} ({name}), {architecture}, {compute_units} compute units\n"))?;
    let small = args.small || id.backend == BackendKind::Cpu;
    let judge = |case: &Case| match case.model_sized && small {
        true => Verdict::Skipped("it is of model size".to_owned()),
        false => panic::catch_unwind(AssertUnwindSafe(|| case.run(device)))
            .unwrap_or_else(|_| Verdict::Failed("it panicked".to_owned())),
    };
    let width = cases.iter().map(|case| case.name.len()).max().unwrap_or(0);
    let (mut passed, mut skipped, mut failures) = (0, 0, Vec::new());
    let began = Instant::now();
    for case in &cases {
        // The name goes out first, so that the report shows which case hung or crashed. If that
        // fails, so does the next `print`.
        let _ = write!(io::stdout(), "{:width$}  ", case.name).and_then(|()| io::stdout().flush());
        memory::needed_for(&case.name);
        match judge(case) {
            Verdict::Passed => print("ok").map(|()| passed += 1),
            Verdict::Skipped(why) => print(format_args!("skipped: {why}")).map(|()| skipped += 1),
            Verdict::Failed(why) => print("FAILED").map(|()| failures.push((&case.name, why))),
        }?;
    }
    failures.iter().try_for_each(|(name, why)| print(format_args!("\n{name}: {why}")))?;
    let (failed, seconds) = (failures.len(), began.elapsed().as_secs());
    print(format_args!(
        "\n{passed} passed, {failed} failed, {skipped} skipped on {id}, in {seconds} s"
    ))?;
    ensure!(failed == 0, "{failed} of the cases failed");
    ensure!(passed > 0, "every case was skipped");
    Ok(())
}
