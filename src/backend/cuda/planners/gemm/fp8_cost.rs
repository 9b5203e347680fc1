//! Estimates the time of a tiled FP8 GEMM. The constants were fitted to every kernel on an H100.

use super::fp8_select::{Choice, Cluster};
use crate::backend::cuda::planners::variants::Variant;
use crate::backend::cuda::planners::{CROWDED_CLOCKS, L2_RATE, Load, Machine, START_CLOCKS};
use crate::backend::ranking::Estimate;
use crate::format::BLOCK;

/// An H100's bytes per clock.
pub const FITTED_MEMORY_RATE: f64 = 1750.0;
/// Drawing and finding a group's next tile, which a shorter one has to wait for.
const GROUPED_TILE_CLOCKS: f64 = 2000.0;
/// Starting and ending the two blocks of a multicast pair together.
const PAIR_CLOCKS: f64 = 500.0;
/// Copying the tokens to their sorted rows: the sort's own launches, and the bytes per clock.
pub const PERMUTE_CLOCKS: f64 = 8000.0;
pub const PERMUTE_RATE: f64 = 1250.0;

/// The rows of one warpgroup.
const GROUP_ROWS: usize = 64;

impl Choice {
    /// The clocks that one tile takes for each 128 of `k`, if its loads keep up. What sets them is
    /// shared memory, which moves one row of 128 bytes in a clock.
    fn multiply_clocks(&self, rows: usize, rows_vary: bool) -> f64 {
        let Variant { tile_m, tile_n, chunk_n, row_scales, gated, gathers, .. } = *self.variant;
        let (groups, chunks) = (rows.div_ceil(GROUP_ROWS), tile_n / chunk_n);
        let operands = groups * chunks * (GROUP_ROWS + chunk_n);
        let filling = tile_n + rows * if gathers { 3 } else { 1 };
        let column_scales = if row_scales { 2 * tile_n / chunks } else { 0 };
        // Nothing fills the gaps between the WGMMAs of a lone warpgroup that has no bursts.
        let gaps = if groups == 1 && tile_m > GROUP_ROWS { 50.0 } else { 0.0 };
        let rate = match (groups, tile_n) {
            // The widest plain tile has a tighter loop.
            (_, 256) if !gated => 1.14,
            // Two warpgroups hide each other's short promotions, and a lone one cannot hide its long ones.
            (2, 64) => 1.12,
            (1, 128) if rows == GROUP_ROWS && !rows_vary && !self.variant.split_k => 1.37,
            _ => 1.19,
        };
        rate * (operands + filling + column_scales) as f64 + gaps
    }

    pub fn estimate(&self, load: &Load, machine: &Machine) -> Estimate {
        let Variant { tile_m, tile_n, gated, gathers, .. } = *self.variant;
        // Groups vary, and one row over a multiple of the tile costs another tile.
        let all_rows = load.rows.saturating_add(if load.rows_vary { load.rows.isqrt() } else { 0 });
        let (size, rows, down) =
            (self.cluster_size(), all_rows.min(tile_m), all_rows.div_ceil(tile_m));
        let units = load.matrices.saturating_mul(self.units(all_rows, load.n));
        let (k_blocks, finish) = match self.cluster {
            Cluster::SplitK(parts) => {
                (load.k_blocks.div_ceil(parts), 460 + 220 * parts + rows * tile_n / 3)
            }
            _ => (load.k_blocks, if self.variant.is_aligned() { 460 } else { 800 }),
        };
        let multicast = self.cluster == Cluster::Multicast;
        let shared = if multicast { (down / 2 * 2) as f64 / down as f64 } else { 0.0 };
        let loaded = (rows as f64 + tile_n as f64 * (1.0 - shared / 2.0)) * (BLOCK * size) as f64;
        // Memory is faster when more of each row is asked for at a time.
        let depth = 1.0 + 0.26 / self.variant.shared().stages as f64;
        let weights = load.weight_bytes * if gated { 2.0 } else { 1.0 };
        let from_memory = (load.row_bytes + weights) * depth / units.max(1) as f64;
        let limits = |active: usize| {
            [
                (k_blocks as f64 * self.multiply_clocks(rows, load.rows_vary), "the tensor cores"),
                (k_blocks as f64 * loaded * active as f64 / L2_RATE, "L2"),
                (from_memory * active as f64 / machine.memory_rate, "memory"),
            ]
        };
        let least = if load.rows_vary { GROUPED_TILE_CLOCKS } else { 0.0 };
        let wave = |active| {
            let [cores, l2, memory] = limits(active).map(|(clocks, _)| clocks);
            // The two overlap, though never perfectly. Loads go on while a tile is finished.
            let on_chip = (cores.max(l2) + finish as f64).max(least);
            if active == 0 { 0.0 } else { on_chip.max(memory) + 0.12 * on_chip.min(memory) }
        };
        let at_once = machine.clusters[size].min(units).max(1);
        let waves = (units / at_once) as f64 * wave(at_once) + wave(units % at_once);
        let [cores, l2, memory] = limits(at_once).map(|(clocks, _)| clocks);
        let last_finish = (memory - cores.max(l2)).clamp(0.0, finish as f64);
        // Keeping a pair in step costs a little, and sharing saves power even when L2 keeps up.
        let mut clocks = START_CLOCKS
            + last_finish
            + waves * if multicast { 1.005 - 0.02 * shared } else { 1.0 };
        if multicast {
            clocks += PAIR_CLOCKS;
        }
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
            tiles: units.saturating_mul(1 + usize::from(multicast)),
            waves: units.div_ceil(at_once),
            limit: slowest.map_or("", |(_, limit)| limit),
        }
    }
}
