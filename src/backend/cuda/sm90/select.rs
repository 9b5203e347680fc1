//! Lists the ways to run a GEMM and ranks them by an estimate of their time.

use super::variants::{TILE_M, VARIANTS, Variant};
use crate::format::BLOCK;
use crate::ops::gemm::{Problem, Split};
use crate::ops::{Grouping, ScaleRecipe};

/// The largest cluster that every Hopper chip runs.
pub(super) const MAX_CLUSTER: usize = 8;

/// Bytes per clock into one multiprocessor, out of L2 for all of them, and out of an H100's memory.
const INGEST_RATE: f64 = 52.0;
const L2_RATE: f64 = 4400.0;
const MEMORY_RATE: f64 = 1750.0;

/// How many clusters of each size run at once.
pub(super) struct Machine {
    pub clusters: [usize; MAX_CLUSTER + 1],
}

/// What the blocks of a cluster do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Teamwork {
    Solo,
    /// Two tiles, one above the other, share their loads of `b`.
    Paired,
    /// This many blocks divide one tile's `k`.
    SplitK(usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub variant: &'static Variant,
    pub teamwork: Teamwork,
}

impl Choice {
    pub fn name(&self) -> String {
        match self.teamwork {
            Teamwork::Solo => self.variant.symbol(),
            Teamwork::Paired => format!("{}_paired", self.variant.symbol()),
            Teamwork::SplitK(parts) => format!("{}{parts}", self.variant.symbol()),
        }
    }

    pub fn cluster_size(&self) -> usize {
        match self.teamwork {
            Teamwork::Solo => 1,
            Teamwork::Paired => 2,
            Teamwork::SplitK(parts) => parts,
        }
    }

    /// The tiles, or pairs of tiles, in one matrix of this many rows and columns.
    pub fn units(&self, rows: usize, n: usize) -> usize {
        let tiles = rows.div_ceil(TILE_M) * n.div_ceil(self.variant.tile_n);
        tiles.div_ceil(if self.teamwork == Teamwork::Paired { 2 } else { 1 })
    }

    fn clocks(&self, load: &Load, machine: &Machine) -> f64 {
        let Variant { tile_n, row_scales, .. } = *self.variant;
        let size = self.cluster_size();
        let units = load.matrices.saturating_mul(self.units(load.rows, load.n));
        let at_once = machine.clusters[size].min(units).max(1);
        let (k_blocks, finish) = match self.teamwork {
            Teamwork::SplitK(parts) => {
                let partial_bytes = (load.rows.min(TILE_M) * tile_n * size_of::<f32>()) as f64;
                (load.k_blocks.div_ceil(parts), 2500.0 + partial_bytes / 24.0)
            }
            _ => (load.k_blocks, 300.0),
        };
        // The tensor cores take 4 clocks a column; narrow tiles cannot hide the promotion behind that.
        let promotion = if row_scales { 1.25 } else { 1.0 };
        let multiply =
            (4 * tile_n + 90) as f64 * promotion * if load.rows > 64 { 1.0 } else { 0.8 };
        let shared_rows = load.rows / (2 * TILE_M) * 2 * TILE_M;
        let shared = match self.teamwork {
            Teamwork::Paired => shared_rows as f64 / load.rows.max(1) as f64,
            _ => 0.0,
        };
        let (a_bytes, b_bytes) = ((load.rows.min(TILE_M) * BLOCK) as f64, (tile_n * BLOCK) as f64);
        let from_l2 =
            (a_bytes + b_bytes * (1.0 - shared / 2.0)) * (at_once * size) as f64 / L2_RATE;
        let step = multiply.max((a_bytes + b_bytes) / INGEST_RATE).max(from_l2);
        // Keeping a pair in step costs a little, and sharing saves power even when L2 keeps up.
        let pairing = if self.teamwork == Teamwork::Paired { 1.01 - 0.03 * shared } else { 1.0 };
        let on_chip = units.div_ceil(at_once) as f64 * (k_blocks as f64 * step + finish) * pairing;
        // The two overlap, though never perfectly.
        on_chip.max(load.memory_clocks) + 0.1 * on_chip.min(load.memory_clocks)
    }
}

/// The work that is expected: this many products of equal size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    pub matrices: usize,
    pub rows: usize,
    n: usize,
    k_blocks: usize,
    memory_clocks: f64,
}

impl Load {
    pub fn expected(problem: &Problem) -> Self {
        let &Problem { groups, m, n, k, expected_rows, .. } = problem;
        let (matrices, rows, k) = match problem.split {
            Split::None => (1, m, k),
            Split::Depth => (groups, m, k / groups.max(1)),
            Split::Rows(Grouping::Masked) => {
                (groups, expected_rows.map_or(m, |rows| rows.min(m)), k)
            }
            Split::Rows(_) => {
                let rows = expected_rows.unwrap_or(m.div_ceil(groups.max(1))).clamp(1, m.max(1));
                (groups.min(m.div_ceil(rows)), rows, k)
            }
        };
        let rows = rows.max(1);
        let bytes = (rows + n) as f64 * k as f64 + problem.output.bytes(rows) as f64 * n as f64;
        let memory_clocks = matrices as f64 * bytes / MEMORY_RATE;
        Self { matrices, rows, n, k_blocks: k.div_ceil(BLOCK), memory_clocks }
    }
}

/// Every choice that can run the problem on this machine, the fastest first.
pub(super) fn rank(problem: &Problem, machine: &Machine) -> Vec<Choice> {
    let row_scales = problem.recipe == ScaleRecipe::RowByRow;
    let teams = |variant: &Variant| match variant.split_k {
        true => [2, 3, 4, 6, MAX_CLUSTER].map(Teamwork::SplitK).to_vec(),
        false => vec![Teamwork::Solo, Teamwork::Paired],
    };
    let mut choices: Vec<_> = VARIANTS
        .iter()
        .filter(|variant| variant.row_scales == row_scales)
        .flat_map(|variant| {
            teams(variant).into_iter().map(move |teamwork| Choice { variant, teamwork })
        })
        .filter(|choice| machine.clusters[choice.cluster_size()] > 0)
        .collect();
    let load = Load::expected(problem);
    choices.sort_by(|a, b| a.clocks(&load, machine).total_cmp(&b.clocks(&load, machine)));
    choices
}
