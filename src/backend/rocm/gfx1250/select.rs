//! Ranks the variants for a problem, by an estimate that has not been checked against hardware.

use super::variants::{VARIANTS, Variant};
use crate::backend::ranking::{Estimate, Grounds};
use crate::format::MX_STEP;
use crate::ops::{Grouping, MxGemm};

/// Four SIMDs each take 8 cycles for a WMMA of 16 by 16 outputs.
const OUTPUTS_PER_CYCLE: usize = 4 * 16 * 16 / 8;
/// A guess at what one workgroup processor can load, and at what a step's barrier costs.
const BYTES_PER_CYCLE: usize = 128;
const CYCLES_PER_BARRIER: usize = 16;

/// The variants that can run `op` on this many workgroup processors, the best first.
pub(super) fn rank(op: &MxGemm, units: usize, multicast: bool) -> Vec<(Variant, Grounds)> {
    let fits = |variant: &Variant| match variant.cluster_side {
        1 => true,
        side => multicast && side * side <= units,
    };
    let same_weights = |variant: &Variant| variant.weight_bits == op.b.codes.bits();
    let rate = |variant| (variant, estimate(op, &variant, units));
    let mut rated: Vec<_> =
        VARIANTS.into_iter().filter(same_weights).filter(fits).map(rate).collect();
    rated.sort_by(|(a, of_a), (b, of_b)| {
        a.cluster_side.cmp(&b.cluster_side).then(of_a.clocks.total_cmp(&of_b.clocks))
    });
    let explain = |(variant, estimate): (Variant, _)| match variant.cluster_side {
        1 => (variant, Grounds::Estimate(estimate)),
        _ => (variant, Grounds::Rule("multicast is untested on hardware and in the emulator")),
    };
    rated.into_iter().map(explain).collect()
}

/// The groups that are expected to have rows, and the rows of each.
fn expected_work(op: &MxGemm) -> (usize, usize) {
    let (m, groups) = (op.a.rows, op.b.count().max(1));
    match op.grouping {
        None => (1, m),
        Some(Grouping::Masked) => (groups, op.expected_rows.unwrap_or(m).min(m)),
        Some(_) => {
            let rows = op.expected_rows.unwrap_or(m.div_ceil(groups)).min(m).max(1);
            (groups.min(m.div_ceil(rows)), rows)
        }
    }
}

fn estimate(op: &MxGemm, variant: &Variant, units: usize) -> Estimate {
    let (&Variant { tile_m, tile_n, weight_bits, .. }, n) = (variant, op.b.rows);
    let (groups, rows) = expected_work(op);
    let tiles = groups.saturating_mul(rows.div_ceil(tile_m) * n.div_ceil(tile_n));
    let bytes = (rows.min(tile_m) + n.min(tile_n) * weight_bits / 8) * MX_STEP;
    let (multiplying, loading) = (tile_m * tile_n / OUTPUTS_PER_CYCLE, bytes / BYTES_PER_CYCLE);
    let (step, waves) = (multiplying.max(loading) + CYCLES_PER_BARRIER, tiles.div_ceil(units));
    let limit = if loading > multiplying { "its loads" } else { "the matrix units" };
    Estimate {
        clocks: waves as f64 * (step * (op.a.k / MX_STEP).max(1)) as f64,
        tiles,
        waves,
        limit,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn large_problems_get_the_large_tile_and_decode_the_skinny_one() {
        for weights in [DType::E4M3, DType::E2M1] {
            let best = |op: MxGemm| {
                let Variant { tile_m, tile_n, cluster_side, .. } = rank(&op, 256, true)[0].0;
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
