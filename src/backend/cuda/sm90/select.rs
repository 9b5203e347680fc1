//! Lists the ways to run an FP8 GEMM and ranks them by an estimate of their time.

use super::variants::{MAX_CLUSTER, VARIANTS, Variant};
use crate::backend::ranking::{Estimate, Grounds, Ranked};
use crate::format::BLOCK;
use crate::ops::gemm::{Problem, Split};
use crate::ops::{Grouping, ScaleRecipe};

/// Bytes per clock out of L2, and out of an H100's memory, for all multiprocessors together.
const L2_RATE: f64 = 4400.0;
pub(super) const MEMORY_RATE: f64 = 1550.0;

/// The rows of one warpgroup.
const GROUP_ROWS: usize = 64;

/// What a plan may use of the device.
pub(super) struct Machine {
    /// How many clusters of each size run at once.
    pub clusters: [usize; MAX_CLUSTER + 1],
    /// Splitting `k` changes the order of a sum. All other choices give the same bits.
    pub may_split_k: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Plain,
    /// The first half of an expert, whose `n` is the width of the activation.
    Gated,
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

/// A choice with its estimate.
pub(super) type Rated = (Choice, Estimate);

pub(super) fn ranked(&(choice, estimate): &Rated) -> Ranked {
    (choice.name(), Grounds::Estimate(estimate))
}

impl Choice {
    fn name(&self) -> String {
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
        let Variant { tile_m, tile_n, gated, .. } = *self.variant;
        let tiles = rows.div_ceil(tile_m) * n.div_ceil(tile_n >> usize::from(gated));
        tiles.div_ceil(if self.teamwork == Teamwork::Paired { 2 } else { 1 })
    }

    /// The clocks that one tile takes for each 128 of `k`, if its loads keep up.
    fn multiply_clocks(&self, rows: usize) -> f64 {
        let Variant { tile_n, chunk_n, row_scales, .. } = *self.variant;
        // One warpgroup is bound by the latency of its WGMMAs and its promotion; two share the cores.
        let alone = (tile_n / chunk_n * (260 + 9 * chunk_n / 4)) as f64;
        let both = (4 * tile_n + 280) as f64;
        let clocks = if rows > GROUP_ROWS { both } else { alone };
        clocks * if row_scales { 1.3 } else { 1.0 }
    }

    fn estimate(&self, load: &Load, machine: &Machine) -> Estimate {
        let Variant { tile_m, tile_n, gated, .. } = *self.variant;
        let (size, rows) = (self.cluster_size(), load.rows.min(tile_m));
        let units = load.matrices.saturating_mul(self.units(load.rows, load.n));
        let at_once = machine.clusters[size].min(units).max(1);
        let (k_blocks, finish) = match self.teamwork {
            Teamwork::SplitK(parts) => {
                (load.k_blocks.div_ceil(parts), 4500.0 + (rows * tile_n) as f64 / 2.5)
            }
            _ => (load.k_blocks, 500.0),
        };
        let shared = match self.teamwork {
            Teamwork::Paired => {
                (load.rows.div_ceil(tile_m) / 2 * 2) as f64 / load.rows.div_ceil(tile_m) as f64
            }
            _ => 0.0,
        };
        let loaded_rows = rows as f64 + tile_n as f64 * (1.0 - shared / 2.0);
        let from_l2 = loaded_rows * (BLOCK * at_once * size) as f64 / L2_RATE;
        let (step, waves) = (self.multiply_clocks(rows).max(from_l2), units.div_ceil(at_once));
        // Keeping a pair in step costs a little, and sharing saves power even when L2 keeps up.
        let pairing = if self.teamwork == Teamwork::Paired { 1.01 - 0.05 * shared } else { 1.0 };
        let on_chip = waves as f64 * (k_blocks as f64 * step + finish) * pairing;
        let memory = load.bytes * if gated { 2.0 } else { 1.0 } / MEMORY_RATE;
        let limit = match (memory > on_chip, step == from_l2) {
            (true, _) => "memory",
            (_, true) => "L2",
            _ => "the tensor cores",
        };
        // The two overlap, though never perfectly.
        let clocks = on_chip.max(memory) + 0.1 * on_chip.min(memory);
        let tiles = units.saturating_mul(if self.teamwork == Teamwork::Paired { 2 } else { 1 });
        Estimate { clocks, tiles, waves, limit }
    }
}

/// The work that is expected: this many products of equal size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    pub matrices: usize,
    pub rows: usize,
    pub n: usize,
    pub k_blocks: usize,
    bytes: f64,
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
        let each = (rows + n) as f64 * k as f64 + problem.output.bytes(rows) as f64 * n as f64;
        Self { matrices, rows, n, k_blocks: k.div_ceil(BLOCK), bytes: matrices as f64 * each }
    }
}

/// Every choice that can run the problem on this machine, the fastest first. A block on its own
/// always can.
pub(super) fn rank(problem: &Problem, form: Form, machine: &Machine) -> Vec<Rated> {
    let wanted = (problem.recipe == ScaleRecipe::RowByRow, form == Form::Gated);
    let load = Load::expected(problem);
    let teams = |variant: &Variant| match variant.split_k {
        true => [2, 3, 4, 6, MAX_CLUSTER].map(Teamwork::SplitK).to_vec(),
        false => vec![Teamwork::Solo, Teamwork::Paired],
    };
    let mut choices: Vec<_> = VARIANTS
        .iter()
        .filter(|variant| (variant.row_scales, variant.gated) == wanted)
        .filter(|variant| machine.may_split_k || !variant.split_k)
        .flat_map(|variant| {
            teams(variant).into_iter().map(move |teamwork| Choice { variant, teamwork })
        })
        .filter(|choice| machine.clusters[choice.cluster_size()] > 0)
        .map(|choice| (choice, choice.estimate(&load, machine)))
        .collect();
    choices.sort_by(|(_, a), (_, b)| a.clocks.total_cmp(&b.clocks));
    choices
}

#[cfg(test)]
mod tests {
    use super::*;

    fn h100(may_split_k: bool) -> Machine {
        Machine { clusters: std::array::from_fn(|size| 132 / size.max(1)), may_split_k }
    }

    fn dense(m: usize, n: usize, machine: &Machine) -> Vec<Rated> {
        rank(&Problem::new(Split::None, 1, m, n, 7168), Form::Plain, machine)
    }

    #[test]
    fn few_rows_split_k_unless_that_is_ruled_out() {
        let splits = |(choice, _): &Rated| matches!(choice.teamwork, Teamwork::SplitK(_));
        assert!(splits(&dense(1, 2112, &h100(true))[0]));
        assert!(!splits(&dense(4096, 4096, &h100(true))[0]));
        for form in [Form::Plain, Form::Gated] {
            let choices = rank(&Problem::new(Split::None, 1, 1, 2112, 7168), form, &h100(false));
            assert!(!choices.is_empty() && !choices.iter().any(splits));
        }
    }

    #[test]
    fn an_estimate_counts_tiles_and_waves() {
        let choices = dense(4096, 4096, &h100(true));
        let widest = choices.iter().find(|(choice, _)| choice.name() == "sm90_128x256_paired");
        let Estimate { tiles, waves, limit, .. } = widest.unwrap().1;
        assert_eq!((tiles, waves, limit), (512, 4, "the tensor cores"));
    }
}
