//! Runs, times and checks one problem.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use moekit::format::{Mx, MxLayout};
use moekit::ops::{MxGemm, MxGemmArgs};
use moekit::{BackendKind, DType, Device, Plan, PlanOptions, Stream};
use sysinfo::System;

use super::inputs::{BAND_ELEMENTS, DataInit, ScaleInit, Synthetic};
use super::reference::{self, PANEL};

/// A problem is run this many times, or fewer if that takes this long.
const TIMING: (u32, Duration) = (101, Duration::from_secs(2));

/// Runs take turns on copies of small operands, up to this much, so that none is found in a cache.
const ROTATED_BYTES: f64 = 512e6;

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
        ((ROTATED_BYTES / self.bytes()) as usize).clamp(1, TIMING.0 as usize)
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
        let mut on_host = 2.0 * band + 4.0 * (m * k + panels) + 2.0 * m * n;
        if self.device.id().backend == BackendKind::Cpu {
            on_host += on_device;
        }
        let mut system = System::new();
        system.refresh_memory();
        let limit = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
        let host = Some(system.available_memory().min(limit) as usize).filter(|&bytes| bytes > 0);
        let device = (self.device.id().to_string(), on_device, self.device.info().memory_bytes);
        for (place, needed, present) in [device, ("the host".to_owned(), on_host, host)] {
            let [needed, present] =
                [needed, present.unwrap_or(usize::MAX) as f64].map(|bytes| bytes / 1e9);
            ensure!(
                needed <= present,
                "it needs {needed:.1} GB of memory on {place}, which has {present:.1} GB"
            );
        }
        Ok(())
    }

    pub fn measure(&self, seed: u64, timed: bool, traced: bool) -> Result<Measured> {
        let Problem { weights, shape: [m, n, k], data, scales, .. } = self.problem;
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
        let runs = (TIMING.1.div_duration_f64(run(1)?) as u32).clamp(1, TIMING.0);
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
