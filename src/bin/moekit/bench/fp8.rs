//! `moekit bench fp8`. Its inputs and its reference are those of the conformance cases.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use moekit::conformance::gemm::operands::Quantized;
use moekit::conformance::gemm::{self, Kernels, Spec};
use moekit::conformance::{Outcome, Rig};
use moekit::ops::{Gemm, GemmArgs};
use moekit::{DType, Device, Plan, PlanOptions};
use serde_json::{Value, json};

use super::{ensure_none_failed, parse_shape, print_rows, rotation};
use crate::memory;
use crate::options::{DeviceOption, KernelOptions};

const COLUMNS: [&str; 8] = ["M", "N", "K", "kernel", "us", "TFLOPS", "TB/s", "result"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceOption,
    /// N and K are multiples of 16
    #[arg(
        short, long, value_name = "M,N,K", num_args = 1.., value_parser = parse_shape,
        default_values = ["1,2112,7168", "128,4096,7168", "4096,4096,7168"]
    )]
    shape: Vec<[usize; 3]>,
    #[command(flatten)]
    kernel: KernelOptions,
    /// Print JSON, not Markdown
    #[arg(long)]
    json: bool,
}

/// Of the two inputs and the output.
fn bytes(shape: [usize; 3]) -> f64 {
    let [m, n, k] = shape.map(|size| size as f64);
    (m + n) * k + 4.0 * (m + n / 128.0) * k / 128.0 + 2.0 * m * n
}

pub fn run(args: &Args) -> Result<()> {
    let (device, options) = (args.device.open()?, args.kernel.plan_options());
    // Whatever can be refused is refused before anything is allocated.
    let prepare = |&shape: &[usize; 3]| {
        let [m, n, k] = shape;
        plan(device, shape, &options).with_context(|| format!("shape {m},{n},{k}"))
    };
    let plans = args.shape.iter().map(prepare).collect::<Result<Vec<_>>>()?;
    let rig = Rig::new(device)?;
    let row = |(&shape, plan): (_, &Plan<Gemm>)| {
        let row = measure(&rig, shape, plan, &options).map_err(|error| anyhow!(error))?;
        Ok(args.kernel.explained(row, plan))
    };
    let rows = args.shape.iter().zip(&plans).map(row).collect::<Result<Vec<_>>>()?;
    print_rows(device, &COLUMNS, &rows, args.json)?;
    ensure_none_failed(&rows)
}

fn plan(
    device: Device,
    shape @ [m, n, k]: [usize; 3],
    options: &PlanOptions,
) -> Result<Plan<Gemm>> {
    let (plan, bytes) = (device.plan_with(Gemm::new(m, n, k), options)?, bytes(shape));
    // The host holds the operands as drawn and as laid out, and the reference's sums.
    let on_host = 2.0 * bytes + 8.0 * (m + n) as f64 * (m + n + k) as f64 / 128.0;
    rotation::check_memory(device, bytes * rotation::copies(bytes) as f64, on_host)?;
    Ok(plan)
}

fn measure(
    rig: &Rig,
    shape: [usize; 3],
    plan: &Plan<Gemm>,
    options: &PlanOptions,
) -> Outcome<Value> {
    let [m, n, k] = shape;
    memory::needed_for(format_args!("shape {m},{n},{k}"));
    let spec = Spec::dense(m, n, k);
    let us = time(rig, &spec, plan)?.as_secs_f64() * 1e6;
    let checked = gemm::check(rig, &spec, Kernels::Chosen(options.clone()));
    if let Err(error) = &checked {
        eprintln!("shape {m},{n},{k}: {error}");
    }
    Ok(json!({
        "M": m, "N": n, "K": k,
        "kernel": plan.kernel(),
        "us": us,
        "TFLOPS": 2.0 * m as f64 * n as f64 * k as f64 / us / 1e6,
        "TB/s": bytes(shape) / us / 1e6,
        "result": if checked.is_ok() { "pass" } else { "failed" },
    }))
}

/// The mean of runs that are queued back to back.
fn time(rig: &Rig, spec @ &Spec { m, n, k, .. }: &Spec, plan: &Plan<Gemm>) -> Outcome<Duration> {
    let host = [Quantized::random(1, None, m, k, 1), Quantized::random(2, None, n, k, 128)];
    let upload = |_| Ok([host[0].upload(rig, spec, false)?, host[1].upload(rig, spec, false)?]);
    let copies =
        (0..rotation::copies(bytes([m, n, k]))).map(upload).collect::<Outcome<Vec<_>>>()?;
    let views =
        copies.iter().map(|[a, b]| Ok([a.view()?, b.view()?])).collect::<Outcome<Vec<_>>>()?;
    let (stream, mut turns) = (&rig.stream, views.iter().cycle());
    let mut out = stream.zeros(DType::Bf16, &[m, n])?;
    let mut workspace = stream.workspace(plan.workspace_bytes())?;
    let mut run = |times: u32| {
        stream.time(|| {
            turns.by_ref().take(times as usize).try_for_each(|&[a, b]| {
                plan.run(stream, GemmArgs::new(a, b, out.view_mut()), workspace.view_mut())
            })
        })
    };
    let runs = rotation::runs(run(1)?);
    Ok(run(runs)? / runs)
}
