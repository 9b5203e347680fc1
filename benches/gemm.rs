//! The FP8 GEMMs on the shapes of real models. `MOEKIT_KERNELS=all` times every kernel that can run
//! each shape, and not only the planner's choice.

mod support;

use std::iter::repeat_n;

use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::*;
use moekit::{DType, Op, Plan, PlanOptions, Result, Stream, ViewMut};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use support::{Bench, copies, normal_fp8};

const MASKED_CAPACITY: usize = 4096;

fn main() -> Result<()> {
    let Some(mut bench) = Bench::open()? else { return Ok(()) };
    let bandwidth = bench.copy_bandwidth()?;
    let mut table = Table { bench, bandwidth, lines: Vec::new() };
    for (m, n, k) in [(1, 2112, 7168), (128, 576, 7168), (128, 4096, 7168), (128, 7168, 16384)] {
        dense(&mut table, m, n, k, ScaleRecipe::RowByTile)?;
    }
    for (m, n, k) in
        [(4096, 4096, 7168), (4096, 7168, 2048), (4096, 7168, 2112), (2112, 4096, 7168)]
    {
        dense(&mut table, m, n, k, ScaleRecipe::RowByTile)?;
    }
    dense(&mut table, 2112, 4096, 7168, ScaleRecipe::RowByRow)?;
    for shape in [[4, 8192, 6144, 7168], [8, 4096, 7168, 3072], [4, 8192, 4096, 4096]] {
        m_grouped(&mut table, Grouping::RowIds, shape)?;
    }
    for shape in [[6, 1024, 6144, 7168], [32, 192, 7168, 3072], [32, 50, 4096, 4096]] {
        m_grouped(&mut table, Grouping::Masked, shape)?;
    }
    for shape in [[4, 4096, 7168, 8192], [8, 4096, 7168, 4096], [16, 4096, 7168, 2048]] {
        k_grouped(&mut table, shape)?;
    }
    println!("{:30}{:28}{:>9}{:>8}{:>7}{:>9}", "case", "kernel", "us", "TFLOPS", "TB/s", "of copy");
    table.lines.iter().for_each(|line| println!("{line}"));
    Ok(())
}

struct Table {
    bench: Bench,
    bandwidth: Option<f64>,
    lines: Vec<String>,
}

/// The useful work of one call.
struct Work {
    name: String,
    flops: usize,
    bytes: usize,
    calls: usize,
}

impl Table {
    /// `run` is given the number of the call.
    fn add<O: Op>(
        &mut self,
        op: O,
        Work { name, flops, bytes, calls }: Work,
        mut run: impl FnMut(&Stream, &Plan<O>, usize, ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let device = self.bench.stream.device();
        let all = std::env::var("MOEKIT_KERNELS").is_ok_and(|value| value == "all");
        for kernel in device.plan(op.clone())?.alternatives().into_iter().take(if all {
            usize::MAX
        } else {
            1
        }) {
            let plan = device.plan_with(op.clone(), &PlanOptions::new().kernel(&kernel))?;
            let mut workspace = self.bench.stream.workspace(plan.workspace_bytes())?;
            let queue = |stream: &Stream| {
                (0..calls).try_for_each(|call| run(stream, &plan, call, workspace.view_mut()))
            };
            let Some(seconds) = self.bench.time(&format!("{name} {kernel}"), calls, queue)? else {
                continue;
            };
            let (us, tflops, rate) =
                (seconds * 1e6, flops as f64 / seconds / 1e12, bytes as f64 / seconds);
            let share =
                self.bandwidth.map_or(String::new(), |copy| format!("{:.0}%", 100.0 * rate / copy));
            self.lines.push(format!(
                "{name:30}{kernel:28}{us:9.1}{tflops:8.0}{:7.2}{share:>9}",
                rate / 1e12
            ));
        }
        Ok(())
    }
}

/// Counts within 30% of `mean`.
fn jitter(groups: usize, mean: usize) -> Vec<usize> {
    let mut rng = SmallRng::seed_from_u64(mean as u64);
    (0..groups).map(|_| (mean as f64 * rng.random_range(0.7..1.3)) as usize).collect()
}

fn dense(table: &mut Table, m: usize, n: usize, k: usize, recipe: ScaleRecipe) -> Result<()> {
    let (kind, block, output, out_bytes) = match recipe {
        ScaleRecipe::RowByRow => ("wgrad", ScaleBlock::Row, DType::F32, 8),
        _ => ("dense", ScaleBlock::Tile, DType::Bf16, 2),
    };
    let (stream, bytes) = (&table.bench.stream, (m + n) * k + out_bytes * m * n);
    let set = |_| -> Result<(Fp8, Fp8, _)> {
        Ok((
            normal_fp8(stream, &[m, k], ScaleBlock::Row)?,
            normal_fp8(stream, &[n, k], block)?,
            stream.zeros(output, &[m, n])?,
        ))
    };
    let mut sets = (0..copies(bytes)).map(set).collect::<Result<Vec<_>>>()?;
    let work = Work {
        name: format!("{kind} {m}x{n}x{k}"),
        flops: 2 * m * n * k,
        bytes,
        calls: sets.len(),
    };
    table.add(
        Gemm::new(m, n, k).recipe(recipe).output(output),
        work,
        |stream, plan, call, workspace| {
            let (a, b, out) = &mut sets[call];
            let args = GemmArgs::new(a.view(), b.view(), out.view_mut());
            plan.run(stream, if output == DType::F32 { args.accumulate() } else { args }, workspace)
        },
    )
}

fn m_grouped(
    table: &mut Table,
    grouping: Grouping,
    [groups, mean, n, k]: [usize; 4],
) -> Result<()> {
    let (stream, counts, masked) =
        (&table.bench.stream, jitter(groups, mean), grouping == Grouping::Masked);
    let padded = |(group, &count): (usize, &usize)| {
        repeat_n(group as i32, count).chain(repeat_n(-1, count.next_multiple_of(128) - count))
    };
    let (kind, rows): (_, Vec<i32>) = match masked {
        true => ("masked", counts.iter().map(|&count| count as i32).collect()),
        false => ("contiguous", counts.iter().enumerate().flat_map(padded).collect()),
    };
    let m = if masked { MASKED_CAPACITY } else { rows.len() };
    let shape = |columns| if masked { vec![groups, m, columns] } else { vec![m, columns] };
    let (a, b) = (
        normal_fp8(stream, &shape(k), ScaleBlock::Row)?,
        normal_fp8(stream, &[groups, n, k], ScaleBlock::Tile)?,
    );
    let (rows, mut out) =
        (stream.upload(&rows, &[rows.len()])?, stream.zeros(DType::Bf16, &shape(n))?);
    let rows = if masked { GroupRows::Masked(rows.view()) } else { GroupRows::RowIds(rows.view()) };
    let used: usize = counts.iter().sum();
    let (name, bytes) =
        (format!("{kind} {groups}x{mean}x{n}x{k}"), used * (k + 2 * n) + groups * n * k);
    let op = GroupedGemm::new(grouping, groups, m, n, k).expected_rows(mean);
    table.add(
        op,
        Work { name, flops: 2 * used * n * k, bytes, calls: 1 },
        |stream, plan, _, workspace| {
            plan.run(
                stream,
                GroupedGemmArgs::new(a.view(), b.view(), rows, out.view_mut()),
                workspace,
            )
        },
    )
}

fn k_grouped(table: &mut Table, [groups, m, n, mean]: [usize; 4]) -> Result<()> {
    let stream = &table.bench.stream;
    let parts: Vec<i32> =
        jitter(groups, mean).iter().map(|part| part.next_multiple_of(128) as i32).collect();
    let k = parts.iter().sum::<i32>() as usize;
    let (a, b) = (
        normal_fp8(stream, &[m, k], ScaleBlock::Row)?,
        normal_fp8(stream, &[n, k], ScaleBlock::Row)?,
    );
    let (parts, mut out) =
        (stream.upload(&parts, &[groups])?, stream.zeros(DType::F32, &[groups, m, n])?);
    let (name, bytes) =
        (format!("k-grouped {groups}x{m}x{n}x{mean}"), (m + n) * k + 8 * groups * m * n);
    let op = KGroupedGemm::new(groups, m, n, k).layout(GemmLayout::Nt);
    table.add(
        op,
        Work { name, flops: 2 * m * n * k, bytes, calls: 1 },
        |stream, plan, _, workspace| {
            let args = KGroupedGemmArgs::new(a.view(), b.view(), parts.view(), out.view_mut());
            plan.run(stream, args.accumulate(), workspace)
        },
    )
}
