//! What the host pays: the wait for a first result, and the time to queue a run. Then how a layer's
//! time and workspace grow with its tokens.

#[expect(dead_code, reason = "it times the host too, and has no use for a copy's bandwidth")]
mod support;

use std::time::{Duration, Instant};

use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::*;
use moekit::{DType, Result, Stream};
use support::{Bench, normal, normal_fp8};

/// Few enough that the driver's queue never fills, which would time the device.
const QUEUED_RUNS: u32 = 100;

fn main() -> Result<()> {
    let Some(mut bench) = Bench::open()? else { return Ok(()) };
    // Before anything else has loaded a kernel.
    let first = first_result(&bench.stream)?;
    let queueing = [queueing(&bench.stream, 1)?, queueing(&bench.stream, 4096)?];
    let growth = [4096, 40_960].map(|tokens| layer(&mut bench, tokens));

    println!("from an open device to a layer's first result: {first:.1?}");
    println!("the host's time to queue a GEMM of 1 and of 4096 rows: {queueing:.2?}");
    let [few, many] = growth;
    if let ((Some(few_seconds), few_bytes), (Some(many_seconds), many_bytes)) = (few?, many?) {
        let (time, workspace) = (many_seconds / few_seconds, many_bytes as f64 / few_bytes as f64);
        println!("10 times the tokens: {time:.1} times the time, {workspace:.1} the workspace");
    }
    Ok(())
}

/// Qwen3-30B-A3B.
fn config() -> MoeConfig {
    MoeConfig::new(128, 8, 2048, 768)
}

/// Allocating, planning, loading the kernels, running and downloading.
fn first_result(stream: &Stream) -> Result<Duration> {
    let (began, MoeConfig { experts, hidden, intermediate, .. }) = (Instant::now(), config());
    let weight = |rows, columns| Fp8::zeros(stream, &[experts, rows, columns], ScaleBlock::Tile);
    let (inward, down) = (weight(intermediate, hidden)?, weight(hidden, intermediate)?);
    let floats = |rows| stream.zeros(DType::Bf16, &[rows, hidden]);
    let (router, states, mut out) = (floats(experts)?, floats(1)?, floats(1)?);
    let weights = MoeWeights::new(ExpertWeights::new(inward.view(), inward.view(), down.view()));
    let weights = weights.router(RouterWeights::new(router.view()));
    let plan = stream.device().plan(MoeLayer::new(config(), 1))?;
    let args = MoeLayerArgs::new(states.view(), weights, out.view_mut());
    plan.run(stream, args, stream.workspace(plan.workspace_bytes())?.view_mut())?;
    stream.download_bytes(out.view())?;
    Ok(began.elapsed())
}

/// The median, over batches of runs, of the host's time for one.
fn queueing(stream: &Stream, m: usize) -> Result<Duration> {
    let (n, k) = (4096, 7168);
    let a = normal_fp8(stream, &[m, k], ScaleBlock::Row)?;
    let b = normal_fp8(stream, &[n, k], ScaleBlock::Tile)?;
    let (plan, mut out) =
        (stream.device().plan(Gemm::new(m, n, k))?, stream.zeros(DType::Bf16, &[m, n])?);
    let batch = |_| {
        stream.synchronize()?;
        let began = Instant::now();
        for _ in 0..QUEUED_RUNS {
            plan.run(stream, GemmArgs::new(a.view(), b.view(), out.view_mut()), None)?;
        }
        Ok(began.elapsed() / QUEUED_RUNS)
    };
    let mut times = (0..15).map(batch).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[times.len() / 2])
}

/// The device's seconds, unless the filter leaves the case out, and the workspace's bytes.
fn layer(bench: &mut Bench, tokens: usize) -> Result<(Option<f64>, usize)> {
    let (stream, MoeConfig { experts, hidden, intermediate, .. }) = (&bench.stream, config());
    let weight = |rows, columns| normal_fp8(stream, &[experts, rows, columns], ScaleBlock::Tile);
    let (gate, up) = (weight(intermediate, hidden)?, weight(intermediate, hidden)?);
    let (down, router) = (weight(hidden, intermediate)?, normal(stream, &[experts, hidden])?);
    let weights = MoeWeights::new(ExpertWeights::new(gate.view(), up.view(), down.view()));
    let weights = weights.router(RouterWeights::new(router.view()));
    let (states, mut out) =
        (normal(stream, &[tokens, hidden])?, stream.zeros(DType::Bf16, &[tokens, hidden])?);
    let plan = stream.device().plan(MoeLayer::new(config(), tokens))?;
    let mut workspace = stream.workspace(plan.workspace_bytes())?;
    let args = MoeLayerArgs::new(states.view(), weights, out.view_mut());
    let queue = |stream: &Stream| plan.run(stream, args, workspace.view_mut());
    Ok((bench.time(&format!("layer {tokens}"), 1, queue)?, plan.workspace_bytes()))
}
