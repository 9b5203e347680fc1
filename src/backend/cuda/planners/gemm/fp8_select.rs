//! Lists the ways to run an FP8 GEMM and ranks them by an estimate of their time.

use crate::backend::cuda::planners::variants::{MAX_CLUSTER, VARIANTS, Variant};
use crate::backend::cuda::planners::{Load, Machine};
use crate::backend::ranking::Estimate;
use crate::ops::ScaleRecipe;
use crate::ops::gemm::{Problem, Split};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Plain,
    /// The first half of an expert, whose `n` is the width of the activation.
    Gated,
}

/// What the blocks of a cluster do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cluster {
    Solo,
    /// Two tiles, one above the other, share their loads of `b`.
    Multicast,
    /// This many blocks divide one tile's `k`.
    SplitK(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub variant: &'static Variant,
    pub cluster: Cluster,
}

/// A choice with its estimate.
pub type Rated = (Choice, Estimate);

impl Choice {
    pub fn name(&self) -> String {
        match self.cluster {
            Cluster::Solo => self.variant.symbol(),
            Cluster::Multicast => format!("{}_paired", self.variant.symbol()),
            Cluster::SplitK(parts) => format!("{}{parts}", self.variant.symbol()),
        }
    }

    pub fn cluster_size(&self) -> usize {
        match self.cluster {
            Cluster::Solo => 1,
            Cluster::Multicast => 2,
            Cluster::SplitK(parts) => parts,
        }
    }

    /// The tiles, or pairs of tiles, in one matrix of this many rows and columns.
    pub fn units(&self, rows: usize, n: usize) -> usize {
        let Variant { tile_m, tile_n, gated, .. } = *self.variant;
        let tiles = rows.div_ceil(tile_m) * n.div_ceil(tile_n >> usize::from(gated));
        tiles.div_ceil(if self.cluster == Cluster::Multicast { 2 } else { 1 })
    }
}

/// Every choice that can run the problem on this machine, the fastest first. A block on its own
/// always can.
pub fn rank(problem: &Problem, form: Form, machine: &Machine) -> Vec<Rated> {
    let wanted = (problem.recipe == ScaleRecipe::RowByRow, form == Form::Gated);
    let load = Load::expected(problem);
    // The widths in between only serve to fill one wave with tall tiles.
    let fills_dense_tiles = problem.split == Split::None && problem.m > 64;
    let clusters = |variant: &Variant| match variant.split_k {
        true => [2, 3, 4, 6, MAX_CLUSTER].map(Cluster::SplitK).to_vec(),
        false => vec![Cluster::Solo, Cluster::Multicast],
    };
    let mut choices: Vec<_> = VARIANTS
        .iter()
        .filter(|variant| (variant.row_scales, variant.gated) == wanted)
        .filter(|variant| variant.is_aligned() || fills_dense_tiles)
        .filter(|variant| machine.may_split_k || !variant.split_k)
        .flat_map(|variant| {
            clusters(variant).into_iter().map(move |cluster| Choice { variant, cluster })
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
    use crate::backend::cuda::targets::TensorCores;
    use crate::ops::Grouping;

    fn h100(may_split_k: bool) -> Machine {
        Machine {
            tensor_cores: TensorCores::Wgmma,
            clusters: std::array::from_fn(|size| 132 / size.max(1)),
            memory_rate: super::super::fp8_cost::FITTED_MEMORY_RATE,
            may_split_k,
            is_whole: true,
        }
    }

    fn dense(m: usize, n: usize, machine: &Machine) -> Vec<Rated> {
        rank(&Problem::new(Split::None, 1, m, n, 7168), Form::Plain, machine)
    }

    #[test]
    fn few_rows_split_k_unless_that_is_ruled_out() {
        let splits = |(choice, _): &Rated| matches!(choice.cluster, Cluster::SplitK(_));
        assert!(splits(&dense(1, 2112, &h100(true))[0]));
        assert!(!splits(&dense(4096, 4096, &h100(true))[0]));
        for form in [Form::Plain, Form::Gated] {
            let choices = rank(&Problem::new(Split::None, 1, 1, 2112, 7168), form, &h100(false));
            assert!(!choices.is_empty() && !choices.iter().any(splits));
        }
    }

    #[test]
    fn only_many_rows_of_wide_experts_are_permuted() {
        let gathers = |rows: usize, width| {
            let problem = Problem::new(Split::Rows(Grouping::Spans), 256, 256 * rows, width, 7168);
            rank(&problem, Form::Gated, &h100(true))[0].0.variant.gathers
        };
        assert_eq!([gathers(256, 2048), gathers(256, 256), gathers(4, 2048)], [false, true, true]);
    }

    #[test]
    fn an_estimate_counts_tiles_and_waves() {
        let choices = dense(4096, 4096, &h100(true));
        let widest = choices.iter().find(|(choice, _)| choice.name() == "sm90_128x256_paired");
        let Estimate { tiles, waves, limit, .. } = widest.unwrap().1;
        assert_eq!((tiles, waves, limit), (512, 4, "the tensor cores"));
    }
}
