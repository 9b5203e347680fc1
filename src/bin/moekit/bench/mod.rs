//! `moekit bench`, and what its subcommands share.

mod fp8;
mod mx;
mod rotation;

use anyhow::{Result, ensure};
use moekit::Device;
use serde_json::{Value, json};

use crate::report::{print, significant, table};

#[derive(clap::Subcommand)]
pub enum Bench {
    /// The block-scaled FP8 GEMM, checked against an f64 reference
    Fp8(fp8::Args),
    /// The MXFP8 x MXFP8 and MXFP8 x MXFP4 GEMM, checked against an FP32 reference
    Mx(mx::Args),
}

pub fn run(bench: &Bench) -> Result<()> {
    match bench {
        Bench::Fp8(args) => fp8::run(args),
        Bench::Mx(args) => mx::run(args),
    }
}

fn parse_shape(text: &str) -> Result<[usize; 3], String> {
    let sizes: Result<Vec<usize>, _> = text.split(',').map(|size| size.trim().parse()).collect();
    let sizes = sizes.ok().and_then(|sizes| <[usize; 3]>::try_from(sizes).ok());
    sizes
        .filter(|sizes| !sizes.contains(&0))
        .ok_or_else(|| "expected three positive sizes".to_owned())
}

/// Markdown has the values under `columns`, and then each row's `explanation` if it has one.
fn print_rows(device: Device, columns: &[&str], rows: &[Value], as_json: bool) -> Result<()> {
    let (id, name) = (device.id().to_string(), &device.info().name);
    if as_json {
        return Ok(print(format_args!("{:#}", json!({"device": id, "name": name, "rows": rows})))?);
    }
    let mut table = table(columns);
    table.add_rows(rows.iter().map(|row| columns.iter().map(|&column| cell(&row[column]))));
    print(format_args!("device  {id} ({name})\n\n{table}"))?;
    for (number, row) in (1..).zip(rows) {
        if let Some(explanation) = row["explanation"].as_str() {
            print(format_args!("\nrow {number}: {explanation}"))?;
        }
    }
    Ok(())
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => text.clone(),
        _ => match value.as_f64().filter(|number| value.is_f64() && number.is_normal()) {
            Some(number) => significant(number, 4),
            None => value.to_string(),
        },
    }
}

fn ensure_none_failed(rows: &[Value]) -> Result<()> {
    let failed = rows.iter().filter(|row| row["result"] == "failed").count();
    ensure!(failed == 0, "{failed} of the results differ from the reference");
    Ok(())
}
