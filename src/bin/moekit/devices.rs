//! `moekit devices`.

use anyhow::Result;
use moekit::{Candidate, Device, DeviceId};
use serde_json::{Value, json};

use crate::report::{print, table};

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON array with one object for each device
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let survey = Device::survey();
    // The list is what explains a bad MOEKIT_DEVICE, so it is printed before that is reported.
    let automatic = Device::auto();
    let default = automatic.as_ref().ok().map(Device::id);
    if args.json {
        let rows: Value = survey.iter().map(|candidate| object(candidate, default)).collect();
        print(format_args!("{rows:#}"))?;
    } else {
        let mut table = table(&["device", "status", "details"]);
        print(table.add_rows(survey.iter().map(|candidate| row(candidate, default))))?;
    }
    automatic?;
    Ok(())
}

fn object(candidate: &Candidate, default: Option<DeviceId>) -> Value {
    let info = candidate.status.as_ref().ok();
    let target = info.and_then(|info| info.target.as_ref());
    json!({
        "id": candidate.id.to_string(),
        "backend": candidate.id.backend.to_string(),
        "usable": info.is_some(),
        "default": default == Some(candidate.id),
        "reason": candidate.status.as_ref().err().map(ToString::to_string),
        "name": info.map(|info| &info.name),
        "architecture": info.map(|info| &info.architecture),
        "target": target.map(|target| &target.name),
        "target_reason": target.map(|target| &target.reason),
        "compute_units": info.map(|info| info.compute_units),
        "memory_bytes": info.and_then(|info| info.memory_bytes),
    })
}

fn row(candidate: &Candidate, default: Option<DeviceId>) -> [String; 3] {
    let (status, details) = match &candidate.status {
        Ok(info) => {
            let (name, architecture, units) = (&info.name, &info.architecture, info.compute_units);
            let memory = info.memory_bytes.map(|bytes| format!(", {} GiB", bytes >> 30));
            let memory = memory.unwrap_or_default();
            let status = if default == Some(candidate.id) { "default" } else { "usable" };
            let target =
                info.target.as_ref().map(|it| format!("\nkernels for {}, {}", it.name, it.reason));
            let target = target.unwrap_or_default();
            (status, format!("{name}, {architecture}, {units} compute units{memory}{target}"))
        }
        Err(reason) => ("unusable", reason.to_string()),
    };
    [candidate.id.to_string(), status.into(), details]
}
