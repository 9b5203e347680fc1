//! Ranks the variants for a problem, by an estimate that has not been checked against hardware.

use super::variants::{VARIANTS, Variant, Weights};
use crate::DType;
use crate::backend::ranking::{Estimate, Grounds};
use crate::format::MX_STEP;
use crate::ops::{Grouping, MxGemm};

/// Four SIMDs each take 8 cycles for a WMMA of 16 by 16 outputs.
const OUTPUTS_PER_CYCLE: usize = 4 * 16 * 16 / 8;
/// A guess at what one workgroup processor can load, and at what a step's barrier costs.
const BYTES_PER_CYCLE: usize = 128;
const CYCLES_PER_BARRIER: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub weights: Weights,
    pub gated: bool,
    pub grouping: Option<Grouping>,
    pub groups: usize,
    pub m: usize,
    pub n: usize,
    /// Padding included.
    pub k: usize,
    pub expected_rows: Option<usize>,
}

impl Shape {
    pub fn of_mx(&MxGemm { a, b, grouping, expected_rows }: &MxGemm) -> Self {
        let weights = if b.codes == DType::E2M1 { Weights::Mxfp4 } else { Weights::Mxfp8 };
        let (groups, m, n, k) = (b.count(), a.rows, b.rows, a.k);
        Self { weights, gated: false, grouping, groups, m, n, k, expected_rows }
    }

    fn variants(&self) -> impl Iterator<Item = Variant> {
        VARIANTS.into_iter().filter(|it| (it.weights, it.gated) == (self.weights, self.gated))
    }
}

/// The variants without multicast, on this many workgroup processors, the best first.
pub(super) fn estimates(op: &Shape, units: usize) -> Vec<(Variant, Estimate)> {
    let alone = op.variants().filter(|variant| variant.cluster_side == 1);
    let mut rated: Vec<_> = alone.map(|variant| (variant, estimate(op, &variant, units))).collect();
    rated.sort_by(|(_, a), (_, b)| a.clocks.total_cmp(&b.clocks));
    rated
}

/// Those, and then the variants with multicast if the device can run them.
pub(super) fn rank(op: &Shape, units: usize, multicast: bool) -> Vec<(Variant, Grounds)> {
    let fits = |it: &Variant| multicast && (2..=units).contains(&it.cluster_side.pow(2));
    let untested = Grounds::Rule("multicast is untested on hardware and in the emulator");
    let rated = estimates(op, units).into_iter().map(|(it, of)| (it, Grounds::Estimate(of)));
    rated.chain(op.variants().filter(fits).map(|variant| (variant, untested))).collect()
}

/// The groups that are expected to have rows, and the rows of each.
fn expected_work(op: &Shape) -> (usize, usize) {
    let (m, groups) = (op.m, op.groups.max(1));
    match op.grouping {
        None => (1, m),
        Some(Grouping::Masked) => (groups, op.expected_rows.unwrap_or(m).min(m)),
        Some(_) => {
            let rows = op.expected_rows.unwrap_or(m.div_ceil(groups)).min(m).max(1);
            (groups.min(m.div_ceil(rows)), rows)
        }
    }
}

fn estimate(op: &Shape, variant: &Variant, units: usize) -> Estimate {
    let (&Variant { tile_m, tile_n, weights, .. }, n) = (variant, op.n);
    let matrices = if op.gated { 2 } else { 1 };
    let (groups, rows) = expected_work(op);
    let tiles = groups.saturating_mul(rows.div_ceil(tile_m) * n.div_ceil(tile_n));
    let bytes = (rows.min(tile_m) + matrices * n.min(tile_n) * weights.bits() / 8) * MX_STEP;
    let (multiplying, loading) =
        (matrices * tile_m * tile_n / OUTPUTS_PER_CYCLE, bytes / BYTES_PER_CYCLE);
    let (step, waves) = (multiplying.max(loading) + CYCLES_PER_BARRIER, tiles.div_ceil(units));
    let limit = if loading > multiplying { "its loads" } else { "the matrix units" };
    Estimate {
        clocks: waves as f64 * (step * op.k.div_ceil(MX_STEP).max(1)) as f64,
        tiles,
        waves,
        limit,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_problems_get_the_large_tile_and_decode_the_skinny_one() {
        for weights in [DType::E4M3, DType::E2M1] {
            let best = |op: MxGemm| {
                let Variant { tile_m, tile_n, cluster_side, .. } =
                    rank(&Shape::of_mx(&op), 256, true)[0].0;
                (tile_m, tile_n, cluster_side)
            };
            assert_eq!(best(MxGemm::new(weights, 32768, 16384, 8192)), (256, 256, 1));
            assert_eq!(best(MxGemm::new(weights, 2, 1 << 20, 8192)), (32, 256, 1));
            let masked = MxGemm::new(weights, 4096, 4096, 7168).grouped(Grouping::Masked, 32);
            assert_eq!(best(masked), (256, 256, 1));
            assert_eq!(best(masked.expected_rows(100)), (128, 128, 1));
            assert_eq!(best(masked.expected_rows(8)), (32, 256, 1));
        }
    }
}
