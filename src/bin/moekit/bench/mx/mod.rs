//! `moekit bench mx`, which takes the options of AITER's `test_mxfp8fp4gemm.py`.

mod inputs;
mod measure;
mod reference;

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use inputs::{DataInit, ScaleInit};
use measure::{Measured, Prepared, Problem};
use moekit::DType;
use serde_json::{Value, json};

use super::{ensure_none_failed, parse_shape, print_rows};
use crate::options::{DeviceOption, KernelOptions};

/// Up to this share of mismatched outputs is a warning, and more is a failure.
const WARNING_SHARE: f64 = 0.05;

const COLUMNS: [&str; 13] = [
    "intype",
    "M",
    "N",
    "K",
    "apre",
    "data_init",
    "scale_init",
    "kernel",
    "us",
    "TFLOPS",
    "TB/s",
    "err",
    "result",
];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    /// Check the results
    Func,
    /// Check and time
    Perf,
    /// Check, time and write a trace that Perfetto opens
    Profile,
}

#[derive(Clone, Copy, ValueEnum)]
enum InType {
    /// MXFP8 weights
    A8w8,
    /// MXFP4 weights
    A8w4,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceOption,
    /// What to do with each problem
    #[arg(long, default_value = "perf")]
    mode: Mode,
    /// The types of the weights
    #[arg(long, num_args = 1.., default_values = ["a8w8", "a8w4"])]
    intype: Vec<InType>,
    /// 1 preshuffles A, and 0 leaves it row-major
    #[arg(long, num_args = 1.., default_value = "1", value_parser = clap::value_parser!(u8).range(..=1))]
    apre: Vec<u8>,
    /// Paired in order with --scale-init; a single value goes with all of the other's
    #[arg(long, num_args = 1.., default_values = ["constant", "uniform"])]
    data_init: Vec<DataInit>,
    /// Drawn independently of the data
    #[arg(long, num_args = 1.., default_values = ["constant", "auto"])]
    scale_init: Vec<ScaleInit>,
    /// The same seed gives the same inputs
    #[arg(long, default_value = "0")]
    seed: u64,
    /// N is a multiple of 16, and K of 128
    #[arg(
        short, long, alias = "mnk", value_name = "M,N,K", num_args = 1.., value_parser = parse_shape,
        default_values = ["32768,16384,8192", "16384,16384,16384", "2,1048576,16384", "2,1048576,8192"]
    )]
    shape: Vec<[usize; 3]>,
    #[command(flatten)]
    kernel: KernelOptions,
    /// Print JSON, not Markdown
    #[arg(long)]
    json: bool,
    /// Where the mode `profile` writes [default: moekit_mx_trace.json]
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

impl Args {
    fn problems(&self) -> Result<Vec<Problem>> {
        let (data, scales) = (&self.data_init, &self.scale_init);
        let pairs = data.len().max(scales.len());
        if ![data.len(), scales.len()].iter().all(|count| [1, pairs].contains(count)) {
            bail!("--data-init and --scale-init must have as many values as each other, or one");
        }
        let mut problems = Vec::new();
        for (&data, &scales) in data.iter().cycle().zip(scales.iter().cycle()).take(pairs) {
            for intype in &self.intype {
                let weights = if let InType::A8w4 = intype { DType::E2M1 } else { DType::E4M3 };
                for &shape in &self.shape {
                    let problem = |&apre| Problem { weights, shape, apre: apre == 1, data, scales };
                    problems.extend(self.apre.iter().map(problem));
                }
            }
        }
        Ok(problems)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let traced = args.mode == Mode::Profile;
    ensure!(traced || args.trace.is_none(), "--trace needs --mode profile, which makes the trace");
    let (problems, device) = (args.problems()?, args.device.open()?);
    let options = args.kernel.plan_options();
    // Whatever can be refused is refused before anything is allocated.
    let prepare = |problem: Problem| {
        let [m, n, k] = problem.shape;
        Prepared::new(device, problem, &options).with_context(|| format!("shape {m},{n},{k}"))
    };
    let prepared = problems.into_iter().map(prepare).collect::<Result<Vec<_>>>()?;

    let (began, mut rows, mut events) = (Instant::now(), Vec::new(), Vec::new());
    for prepared in &prepared {
        let measured = prepared.measure(args.seed, args.mode != Mode::Func, traced)?;
        let row = row(prepared, &measured);
        events.extend(measured.launches.iter().map(|(start, time)| {
            let [ts, dur] = [*start - began, *time].map(|time| time.as_secs_f64() * 1e6);
            json!({"name": row["kernel"], "ph": "X", "ts": ts, "dur": dur, "pid": 0, "tid": 0, "args": row})
        }));
        rows.push(args.kernel.explained(row, &prepared.plan));
    }
    print_rows(device, &COLUMNS, &rows, args.json)?;
    if traced {
        let name = format!("{} ({})", device.id(), device.info().name);
        events.push(json!({"name": "process_name", "ph": "M", "pid": 0, "args": {"name": name}}));
        let trace = json!({"traceEvents": events}).to_string();
        let path = args.trace.as_deref().unwrap_or("moekit_mx_trace.json".as_ref());
        fs::write(path, trace).with_context(|| path.display().to_string())?;
        eprintln!("the trace is in {}", path.display());
    }
    ensure_none_failed(&rows)
}

fn row(prepared: &Prepared, measured: &Measured) -> Value {
    let Problem { weights, shape: [m, n, k], apre, data, scales } = prepared.problem;
    let us = measured.time.map(|time| time.as_secs_f64() * 1e6);
    let per_second = |work: f64| us.map(|us| work / us / 1e6);
    json!({
        "intype": format!("a8w{}", weights.bits()),
        "M": m, "N": n, "K": k,
        "apre": u8::from(apre),
        "data_init": data.to_possible_value().map(|value| value.get_name().to_owned()),
        "scale_init": scales.to_possible_value().map(|value| value.get_name().to_owned()),
        "kernel": prepared.plan.kernel(),
        "us": us,
        "TFLOPS": per_second(2.0 * m as f64 * n as f64 * k as f64),
        "TB/s": per_second(prepared.problem.bytes()),
        "err": measured.mismatched,
        "result": verdict(measured.mismatched),
    })
}

fn verdict(mismatched: f64) -> &'static str {
    match mismatched {
        0.0 => "pass",
        ..=WARNING_SHARE => "warning",
        _ => "failed",
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn verdicts_are_aiters() {
        let verdicts = [0.0, 1e-9, 0.05, 0.051, f64::NAN].map(super::verdict);
        assert_eq!(verdicts, ["pass", "warning", "warning", "failed", "failed"]);
    }
}
