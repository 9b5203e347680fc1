//! Runs, times and checks one problem.

use std::time::{Duration, Instant};

use anyhow::Result;
use moekit::format::{Mx, MxLayout};
use moekit::ops::{MxGemm, MxGemmArgs};
use moekit::{DType, Device, Plan, PlanOptions, Stream};

use super::inputs::{BAND_ELEMENTS, DataInit, ScaleInit, Synthetic};
use super::reference::{self, PANEL};
use crate::bench::rotation;
use crate::memory;

#[derive(Clone, Copy)]
pub struct Problem {
    pub weights: DType,
    pub shape: [usize; 3],
    pub apre: bool,
    pub data: DataInit,
    pub scales: ScaleInit,
}

impl Problem {
    /// Of the four inputs and the output.
    pub fn bytes(&self) -> f64 {
        let [m, n, k] = self.shape.map(|size| size as f64);
        let with_scales = |bits: usize| (bits as f64 + 0.25) / 8.0;
        m * k * with_scales(8) + n * k * with_scales(self.weights.bits()) + 2.0 * m * n
    }

    fn a_layout(&self) -> MxLayout {
        if self.apre { MxLayout::ShuffledA } else { MxLayout::ShuffledScales }
    }

    fn copies(&self) -> usize {
        rotation::copies(self.bytes())
    }
}

/// A problem that has a kernel and fits in memory.
pub struct Prepared {
    pub problem: Problem,
    pub plan: Plan<MxGemm>,
    device: Device,
}

pub struct Measured {
    /// The mean of runs that were queued back to back.
    pub time: Option<Duration>,
    /// Runs that were timed one by one.
    pub launches: Vec<(Instant, Duration)>,
    pub mismatched: f64,
}

impl Prepared {
    pub fn new(device: Device, problem: Problem, options: &PlanOptions) -> Result<Self> {
        let [m, n, k] = problem.shape;
        let op = MxGemm::new(problem.weights, m, n, k).a_layout(problem.a_layout());
        let prepared = Self { problem, plan: device.plan_with(op, options)?, device };
        prepared.check_memory().map(|()| prepared)
    }

    fn check_memory(&self) -> Result<()> {
        let [m, n, k] = self.problem.shape.map(|size| size as f64);
        let band = (m.max(n) * k).min(BAND_ELEMENTS as f64 + 32.0 * k);
        let operands = self.problem.bytes() * self.problem.copies() as f64;
        let on_device = operands + band + self.plan.workspace_bytes() as f64;
        let panels = (rayon::current_num_threads() * PANEL) as f64 * (m + k);
        let on_host = 2.0 * band + 4.0 * (m * k + panels) + 2.0 * m * n;
        rotation::check_memory(self.device, on_device, on_host)
    }

    pub fn measure(&self, seed: u64, timed: bool, traced: bool) -> Result<Measured> {
        let Problem { weights, shape: [m, n, k], data, scales, .. } = self.problem;
        memory::needed_for(format_args!("shape {m},{n},{k}"));
        let a = Synthetic::new(DType::E4M3, [m, k], data, scales, seed);
        let b = Synthetic::new(weights, [n, k], data, scales, !seed);
        let stream = &self.device.stream()?;
        let mut copies = vec![[
            a.upload(stream, self.problem.a_layout())?,
            b.upload(stream, MxLayout::ShuffledB)?,
        ]];
        while timed && copies.len() < self.problem.copies() {
            copies.push([duplicate(stream, &copies[0][0])?, duplicate(stream, &copies[0][1])?]);
        }
        let mut out = stream.zeros(DType::Bf16, &[m, n])?;
        stream.fill(out.view_mut(), 0xFF)?;
        let mut workspace = stream.workspace(self.plan.workspace_bytes())?;
        let mut turns = copies.iter().cycle();
        let mut run = |times: u32| {
            stream.time(|| {
                turns.by_ref().take(times as usize).try_for_each(|[a, b]| {
                    let args = MxGemmArgs::new(a.view(), b.view(), out.view_mut());
                    self.plan.run(stream, args, workspace.view_mut())
                })
            })
        };
        let runs = rotation::runs(run(1)?);
        let time = timed.then(|| run(runs)).transpose()?.map(|time| time / runs);
        let launch = |_| Ok((Instant::now(), run(1)?));
        let launches = (0..if traced { runs } else { 0 }).map(launch).collect::<Result<_>>()?;
        let mismatched = reference::mismatched(&a, &b, &stream.download(out.view())?);
        Ok(Measured { time, launches, mismatched })
    }
}

fn duplicate(stream: &Stream, of: &Mx) -> Result<Mx> {
    let mut copy = Mx::zeros(stream, of.codes.dtype(), of.codes.shape(), of.layout)?;
    stream.copy(copy.codes.view_mut(), of.codes.view())?;
    stream.copy(copy.scales.view_mut(), of.scales.view())?;
    Ok(copy)
}
