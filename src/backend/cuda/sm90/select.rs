//! Lists the ways to run an FP8 GEMM and ranks them by an estimate of their time.

use super::variants::{MAX_CLUSTER, VARIANTS, Variant};
use crate::backend::ranking::{Estimate, Grounds, Ranked};
use crate::format::BLOCK;
use crate::ops::gemm::{Problem, Split};
use crate::ops::{Grouping, ScaleRecipe};

// The model is in clocks of 1.75 GHz. Its constants were fitted to the times of every kernel on an H100.

/// Bytes per clock out of L2, and out of memory, for all multiprocessors together.
const L2_RATE: f64 = 5050.0;
pub(super) const MEMORY_RATE: f64 = 1750.0;
/// From the end of the kernel before to the first load.
pub(super) const START_CLOCKS: f64 = 3300.0;
/// More, where the next kernel finds too few idle multiprocessors to set itself up early.
const CROWDED_CLOCKS: f64 = 1600.0;
/// Copying the tokens to their sorted rows: the sort's own launches, and the bytes per clock.
const PERMUTE_CLOCKS: f64 = 8000.0;
const PERMUTE_RATE: f64 = 1250.0;

/// The rows of one warpgroup.
const GROUP_ROWS: usize = 64;

/// What a plan may use of the device.
pub(super) struct Machine {
    /// How many clusters of each size run at once.
    pub clusters: [usize; MAX_CLUSTER + 1],
    /// Splitting `k` changes the order of a sum. All other choices give the same bits.
    pub may_split_k: bool,
    /// Whether it has all of the multiprocessors.
    pub is_whole: bool,
}

impl Machine {
    /// The direct kernels divide `k` among warps, and have a block for every tile.
    pub fn may_go_direct(&self) -> bool {
        self.may_split_k && self.is_whole
    }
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
        let Variant { tile_m, tile_n, gated, .. } = *self.variant;
        let tiles = rows.div_ceil(tile_m) * n.div_ceil(tile_n >> usize::from(gated));
        tiles.div_ceil(if self.teamwork == Teamwork::Paired { 2 } else { 1 })
    }

    /// The clocks that one tile takes for each 128 of `k`, if its loads keep up. What sets them is
    /// shared memory, which moves one row of 128 bytes in a clock.
    fn multiply_clocks(&self, rows: usize) -> f64 {
        let Variant { tile_m, tile_n, chunk_n, row_scales, gathers, .. } = *self.variant;
        let (groups, chunks) = (rows.div_ceil(GROUP_ROWS), tile_n / chunk_n);
        let operands = groups * chunks * (GROUP_ROWS + chunk_n);
        let filling = tile_n + rows * if gathers { 3 } else { 1 };
        let column_scales = if row_scales { 2 * tile_n / chunks } else { 0 };
        // Nothing fills the gaps between the WGMMAs of a lone warpgroup that has no bursts.
        let gaps = if groups == 1 && tile_m > GROUP_ROWS { 50.0 } else { 0.0 };
        1.19 * (operands + filling + column_scales) as f64 + gaps
    }

    fn estimate(&self, load: &Load, machine: &Machine) -> Estimate {
        let Variant { tile_m, tile_n, gated, gathers, .. } = *self.variant;
        // Groups vary, and one row over a multiple of the tile costs another tile.
        let all_rows = load.rows.saturating_add(if load.rows_vary { load.rows.isqrt() } else { 0 });
        let (size, rows, down) =
            (self.cluster_size(), all_rows.min(tile_m), all_rows.div_ceil(tile_m));
        let units = load.matrices.saturating_mul(self.units(all_rows, load.n));
        let (k_blocks, finish) = match self.teamwork {
            Teamwork::SplitK(parts) => {
                (load.k_blocks.div_ceil(parts), 460 + 220 * parts + rows * tile_n / 3)
            }
            _ => (load.k_blocks, 460),
        };
        let paired = self.teamwork == Teamwork::Paired;
        let shared = if paired { (down / 2 * 2) as f64 / down as f64 } else { 0.0 };
        let loaded = (rows as f64 + tile_n as f64 * (1.0 - shared / 2.0)) * (BLOCK * size) as f64;
        // Memory is faster when more of each row is asked for at a time.
        let depth = 1.0 + 0.26 / self.variant.shared().stages as f64;
        let weights = load.weight_bytes * if gated { 2.0 } else { 1.0 };
        let from_memory = (load.row_bytes + weights) * depth / units.max(1) as f64;
        let limits = |active: usize| {
            [
                (k_blocks as f64 * self.multiply_clocks(rows), "the tensor cores"),
                (k_blocks as f64 * loaded * active as f64 / L2_RATE, "L2"),
                (from_memory * active as f64 / MEMORY_RATE, "memory"),
            ]
        };
        let wave = |active| {
            let [cores, l2, memory] = limits(active).map(|(clocks, _)| clocks);
            // The two overlap, though never perfectly.
            let on_chip = cores.max(l2);
            if active == 0 {
                0.0
            } else {
                on_chip.max(memory) + 0.12 * on_chip.min(memory) + finish as f64
            }
        };
        let at_once = machine.clusters[size].min(units).max(1);
        let waves = (units / at_once) as f64 * wave(at_once) + wave(units % at_once);
        // Keeping a pair in step costs a little, and sharing saves power even when L2 keeps up.
        let mut clocks = START_CLOCKS + waves * if paired { 1.005 - 0.02 * shared } else { 1.0 };
        if 2 * at_once * size > machine.clusters[1] {
            clocks += CROWDED_CLOCKS;
        }
        // Clusters that divide `k` take their tiles in turn, which uneven groups unbalance.
        if self.variant.split_k && load.rows_vary && units > at_once {
            clocks *= 1.08;
        }
        if gated && !gathers && load.rows_vary {
            clocks += PERMUTE_CLOCKS
                + load.matrices as f64 * load.rows as f64 * (load.k_blocks * BLOCK) as f64
                    / PERMUTE_RATE;
        }
        let slowest = limits(at_once).into_iter().max_by(|(a, _), (b, _)| a.total_cmp(b));
        Estimate {
            clocks,
            tiles: units.saturating_mul(1 + usize::from(paired)),
            waves: units.div_ceil(at_once),
            limit: slowest.map_or("", |(_, limit)| limit),
        }
    }
}

/// The work that is expected: this many products of equal size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    pub matrices: usize,
    pub rows: usize,
    pub n: usize,
    pub k_blocks: usize,
    /// Whether `rows` is only a guess at the mean.
    rows_vary: bool,
    /// Of all matrices: `a` and the output, and `b`.
    row_bytes: f64,
    weight_bytes: f64,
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
        let (all, out) = (matrices as f64, problem.output.bytes(n) as f64);
        Self {
            matrices,
            rows,
            n,
            k_blocks: k.div_ceil(BLOCK),
            rows_vary: matches!(problem.split, Split::Rows(_)),
            row_bytes: all * rows as f64 * (k as f64 + out),
            weight_bytes: all * n as f64 * k as f64,
        }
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
        Machine {
            clusters: std::array::from_fn(|size| 132 / size.max(1)),
            may_split_k,
            is_whole: true,
        }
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
