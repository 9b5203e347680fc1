//! The memory-bound ops on inputs of 256 MB or more, as shares of a plain copy's bandwidth; then the
//! sort, the router and the whole layer on the shapes of real models.

mod support;

use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::*;
use moekit::{DType, Op, Plan, Result, Stream, Tensor, ViewMut};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use support::{Bench, copies, normal, normal_fp8};

/// A BF16 matrix of this shape has 294 MB.
const ROWS: usize = 20_480;
const HIDDEN: usize = 7168;
const EXPERTS: usize = 256;

fn main() -> Result<()> {
    let Some(mut bench) = Bench::open()? else { return Ok(()) };
    let bandwidth = bench.copy_bandwidth()?;
    let report = &mut Report { bench, bandwidth, lines: Vec::new() };
    for block in [ScaleBlock::Row, ScaleBlock::Tile, ScaleBlock::Column] {
        conversions(report, block)?;
    }
    activations(report)?;
    for (tokens, top_k) in [(ROWS, 8), (ROWS, 2)] {
        permute_and_combine(report, tokens, top_k, HIDDEN)?;
    }
    // With rows of 16 bytes, the time is the sort's.
    for tokens in [1, 256, 8192] {
        permute_and_combine(report, tokens, 8, 8)?;
    }
    let v3 = Routing::new(Scoring::Sigmoid).groups(8, 4).scale(2.5);
    let v3 = MoeConfig::new(EXPERTS, 8, HIDDEN, 2048).routing(v3);
    model(report, "qwen3-30b", MoeConfig::new(128, 8, 2048, 768))?;
    model(report, "deepseek-v3", v3)?;
    println!("{:44}{:>10}{:>7}{:>9}", "case", "us", "TB/s", "of copy");
    report.lines.iter().for_each(|line| println!("{line}"));
    Ok(())
}

struct Report {
    bench: Bench,
    bandwidth: Option<f64>,
    lines: Vec<String>,
}

impl Report {
    /// `bytes` is what one call has to read and write. `run` is given the number of the call.
    fn add<O: Op>(
        &mut self,
        name: &str,
        op: O,
        (calls, bytes): (usize, Option<usize>),
        mut run: impl FnMut(&Stream, &Plan<O>, usize, ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let plan = self.bench.stream.device().plan(op)?;
        let mut workspace = self.bench.stream.workspace(plan.workspace_bytes())?;
        let mut queue = |stream: &Stream| {
            (0..calls).try_for_each(|call| run(stream, &plan, call, workspace.view_mut()))
        };
        // A later case may need this one's results, even if the filter leaves this one out.
        queue(&self.bench.stream)?;
        let Some(seconds) = self.bench.time(name, calls, queue)? else { return Ok(()) };
        let mut line = format!("{name:44}{:10.1}", seconds * 1e6);
        if let Some(rate) = bytes.map(|bytes| bytes as f64 / seconds) {
            line += &format!("{:7.2}", rate / 1e12);
            line.extend(self.bandwidth.map(|copy| format!("{:8.0}%", 100.0 * rate / copy)));
        }
        self.lines.push(line);
        Ok(())
    }
}

/// Several calls in a row, so that each pays for writing back what the one before left in L2.
fn moving(bytes: usize) -> (usize, Option<usize>) {
    (4, Some(bytes))
}

fn conversions(report: &mut Report, block: ScaleBlock) -> Result<()> {
    let (stream, shape) = (&report.bench.stream, [2 * ROWS, HIDDEN]);
    let (mut floats, mut fp8) = (normal(stream, &shape)?, Fp8::zeros(stream, &shape, block)?);
    let work = moving(3 * shape[0] * HIDDEN + 4 * fp8.scales.shape().iter().product::<usize>());
    let op = Quantize::new(shape[0], HIDDEN, block);
    report.add(&format!("quantize {block:?}"), op, work, |stream, plan, _, _| {
        plan.run(stream, QuantizeArgs::new(floats.view(), fp8.view_mut()), None)
    })?;
    let op = Dequantize::new(shape[0], HIDDEN, block);
    report.add(&format!("dequantize {block:?}"), op, work, |stream, plan, _, _| {
        plan.run(stream, DequantizeArgs::new(fp8.view(), floats.view_mut()), None)
    })
}

fn activations(report: &mut Report) -> Result<()> {
    let (stream, [groups, capacity, width]) = (&report.bench.stream, [64, 4096, 2048]);
    let input = normal(stream, &[groups, capacity, 2 * width])?;
    let mut out = stream.zeros(DType::Bf16, &[groups, capacity, width])?;
    let mut fp8 = Fp8::zeros(stream, input.shape(), ScaleBlock::Row)?;
    let plain = SwiGlu::new(capacity, width).batch(groups);
    let gpt_oss = plain.activation(Activation::GptOss { limit: 7.0, alpha: 1.702 });
    for (name, op) in
        [("swiglu", plain), ("swiglu gpt-oss", gpt_oss.layout(GateLayout::Interleaved))]
    {
        report.add(name, op, moving(6 * groups * capacity * width), |stream, plan, _, _| {
            plan.run(stream, SwiGluArgs::new(input.view(), out.view_mut()), None)
        })?;
    }
    let skewed = (0..groups).map(|group| if group % 8 == 0 { capacity } else { group }).collect();
    for (name, counts) in [("an eighth, skewed", skewed), ("no rows", vec![0; groups])] {
        let elements = counts.iter().sum::<usize>() * width;
        let counts: Vec<_> = counts.into_iter().map(|count| count as i32).collect();
        let counts = report.bench.stream.upload(&counts, &[groups])?;
        report.add(
            &format!("masked swiglu, {name}"),
            plain,
            moving(6 * elements),
            |stream, plan, _, _| {
                let args = SwiGluArgs::new(input.view(), out.view_mut());
                plan.run(stream, args.valid_rows(counts.view()), None)
            },
        )?;
        let op = Quantize::new(capacity, 2 * width, ScaleBlock::Row).batch(groups);
        let work = moving(6 * elements + elements / 16);
        report.add(&format!("masked quantize, {name}"), op, work, |stream, plan, _, _| {
            let args = QuantizeArgs::new(input.view(), fp8.view_mut());
            plan.run(stream, args.valid_rows(counts.view()), None)
        })?;
    }
    Ok(())
}

fn permute_and_combine(
    report: &mut Report,
    tokens: usize,
    top_k: usize,
    hidden: usize,
) -> Result<()> {
    let (stream, slots, mut rng) =
        (&report.bench.stream, tokens * top_k, SmallRng::seed_from_u64(0));
    let op = Permute::new(tokens, top_k, EXPERTS, hidden);
    let ids: Vec<_> = (0..slots).map(|_| rng.random_range(0..EXPERTS as i32)).collect();
    let padded = |expert| ids.iter().filter(|&&id| id == expert).count().next_multiple_of(64);
    let written: usize = (0..EXPERTS as i32).map(padded).sum();
    let (ids, weights) = (
        stream.upload(&ids, &[tokens, top_k])?,
        stream.upload(&vec![0.3f32; slots], &[tokens, top_k])?,
    );
    let (mut states, mut rows) =
        (normal(stream, &[tokens, hidden])?, stream.zeros(DType::Bf16, &[op.capacity(), hidden])?);
    let index = |len| stream.zeros(DType::I32, &[len]);
    let mut indices = [
        index(EXPERTS)?,
        index(EXPERTS)?,
        stream.zeros(DType::I64, &[EXPERTS + 1])?,
        index(slots)?,
    ];

    let (shape, work) =
        (format!("{tokens}x{top_k}x{hidden}"), moving(2 * hidden * (tokens + written)));
    report.add(&format!("permute {shape}"), op, work, |stream, plan, _, workspace| {
        let [padded_offsets, padded_sizes, offsets, slot_rows] =
            indices.each_mut().map(Tensor::view_mut);
        let out =
            Permuted { rows: rows.view_mut(), padded_offsets, padded_sizes, offsets, slot_rows };
        plan.run(stream, PermuteArgs::new(states.view(), ids.view(), out), workspace)
    })?;
    let (op, work) =
        (Combine::new(tokens, top_k, op.capacity(), hidden), moving(2 * hidden * (tokens + slots)));
    report.add(&format!("combine {shape}"), op, work, |stream, plan, _, _| {
        let args =
            CombineArgs::new(rows.view(), indices[3].view(), weights.view(), states.view_mut());
        plan.run(stream, args, None)
    })
}

/// Each call has other tokens and another router, and so other experts, which defeats L2 for those.
fn model(report: &mut Report, name: &str, config: MoeConfig) -> Result<()> {
    let (stream, MoeConfig { experts, top_k, hidden, intermediate, .. }) =
        (&report.bench.stream, config);
    let weight =
        |outputs, inputs| normal_fp8(stream, &[experts, outputs, inputs], ScaleBlock::Tile);
    let (gate, up, down) = (
        weight(intermediate, hidden)?,
        weight(intermediate, hidden)?,
        weight(hidden, intermediate)?,
    );
    let weights = MoeWeights::new(ExpertWeights::new(gate.view(), up.view(), down.view()));
    for tokens in [1, 128, 8192] {
        let (stream, calls) =
            (&report.bench.stream, copies(tokens * top_k * hidden * intermediate));
        let (states, routers) = (
            normal(stream, &[calls * tokens, hidden])?,
            normal(stream, &[calls * experts, hidden])?,
        );
        let inputs = |call: usize| -> Result<_> {
            let router = routers.view().narrow(0, call * experts..(call + 1) * experts)?;
            Ok((
                states.view().narrow(0, call * tokens..(call + 1) * tokens)?,
                RouterWeights::new(router),
            ))
        };
        let mut ids = stream.zeros(DType::I32, &[tokens, top_k])?;
        let mut scores = stream.zeros(DType::F32, &[tokens, top_k])?;
        let mut out = stream.zeros(DType::Bf16, &[tokens, hidden])?;
        let op = Router::new(tokens, top_k, experts, hidden).routing(config.routing);
        report.add(
            &format!("router {name} {tokens}"),
            op,
            (calls, None),
            |stream, plan, call, workspace| {
                let (states, router) = inputs(call)?;
                plan.run(
                    stream,
                    RouterArgs::new(states, router, ids.view_mut(), scores.view_mut()),
                    workspace,
                )
            },
        )?;
        let op = MoeLayer::new(config, tokens);
        report.add(
            &format!("layer {name} {tokens}"),
            op,
            (calls, None),
            |stream, plan, call, workspace| {
                let (states, router) = inputs(call)?;
                plan.run(
                    stream,
                    MoeLayerArgs::new(states, weights.router(router), out.view_mut()),
                    workspace,
                )
            },
        )?;
    }
    Ok(())
}
