//! The dense FP8 GEMM for a few rows, whose warps read the weights straight into registers.

use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::cuda::planners::{Machine, Nvidia, START_CLOCKS};
use crate::backend::gpu::{Entry, Launch};
use crate::backend::ranking::Estimate;
use crate::ops::ScaleRecipe;
use crate::ops::gemm::{BoundGemm, Problem, Split};
use crate::{DType, Result, Stream};

/// Beyond this it is never the fastest.
pub const MAX_ROWS: usize = 64;
/// Bytes per clock that one multiprocessor loads and widens.
const UNIT_RATE: f64 = 24.0;

pub struct Gemv {
    problem: Problem,
    entry: Entry<GemvParams>,
}

impl Gemv {
    pub fn name(machine: &Machine) -> String {
        format!("{}_direct", machine.family())
    }

    /// `None` if it cannot run the problem.
    pub fn estimate(problem: &Problem, machine: &Machine) -> Option<Estimate> {
        let &Problem { split, recipe, m, n, k, .. } = problem;
        let suits = split == Split::None && recipe == ScaleRecipe::RowByTile && m <= MAX_ROWS;
        (suits && machine.may_use_gemv()).then(|| {
            let tiles = blocks(problem);
            let waves = tiles.div_ceil(machine.clusters[1]);
            let rows = GEMV_COLUMNS as usize + m.min(GEMV_ROWS as usize);
            let loading = (waves * rows) as f64 * k as f64 / UNIT_RATE;
            let memory = n as f64 * k as f64 / machine.memory_rate;
            let limit = if memory > loading { "memory" } else { "L2" };
            Estimate { clocks: START_CLOCKS + memory.max(loading), tiles, waves, limit }
        })
    }

    pub fn new(nvidia: &Nvidia, problem: &Problem) -> Result<Self> {
        Ok(Self { problem: *problem, entry: Entry::load(&nvidia.driver, "gemv", "nv_direct")? })
    }

    /// # Safety
    /// `args` were bound for the planned problem, have `k` last, and may be used on `stream`.
    pub unsafe fn launch(&self, stream: &Stream, args: &BoundGemm) -> Result<()> {
        let params = GemvParams {
            a: Rows::of(&args.a.codes),
            b: Rows::of(&args.b.codes),
            a_scales: Scales::of(&args.a.scales),
            b_scales: Scales::of(&args.b.scales),
            out: Rows::of(&args.out),
            c: args.c.as_ref().map_or(Rows::NONE, Rows::of),
            m: self.problem.m as i32,
            k: self.problem.k as i32,
            out_is_f32: (args.out.dtype == DType::F32).into(),
        };
        let launch = Launch::new(blocks(&self.problem) as u32, GEMV_THREADS);
        // SAFETY: the caller's promise; `n` is a whole number of tiles.
        unsafe { self.entry.launch(stream, &launch, &params) }
    }
}

fn blocks(&Problem { m, n, .. }: &Problem) -> usize {
    m.div_ceil(GEMV_ROWS as usize) * (n / GEMV_COLUMNS as usize)
}
