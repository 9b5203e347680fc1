//! Estimates the time of a mixed-input GEMM. The constants were fitted to the MX formats' BF16
//! kernels on an H100, and to the folded ones on an H200. The weight-only formats borrow the former.

use super::fp8_cost::{PERMUTE_CLOCKS, PERMUTE_RATE};
use crate::backend::cuda::planners::variants::{Codes, Math, MixedRole, MixedVariant};
use crate::backend::cuda::planners::{CROWDED_CLOCKS, Load, Machine, START_CLOCKS};
use crate::backend::ranking::Estimate;
use crate::format::BLOCK;

/// For [`overlapped`], in all but Hopper's block-FP8 kernel.
const EXPOSED: f64 = 0.12;

/// The tokens that are multiplied in each tile of a group of so many rows.
fn width_for(variant: &MixedVariant, rows: usize) -> usize {
    let each = rows.div_ceil(rows.div_ceil(variant.tile_m()));
    variant.widths.iter().copied().find(|&width| width >= each).unwrap_or(each)
}

fn weight_clocks(variant: &MixedVariant, load: &Load, machine: &Machine) -> f64 {
    let matrices = if variant.role == MixedRole::Gated { 2.0 } else { 1.0 };
    // The scales add about a byte for each 32.
    matrices * load.weight_bytes * (variant.codes.bits() as f64 / 8.0 + 0.03) / machine.memory_rate
}

/// `exposed` is the part of the shorter time that the longer does not hide.
fn overlapped(on_chip: f64, memory: f64, exposed: f64) -> f64 {
    START_CLOCKS + CROWDED_CLOCKS + on_chip.max(memory) + exposed * on_chip.min(memory)
}

/// Groups are taken to be a quarter larger than expected, since some will be.
pub fn through_bf16(variant: &MixedVariant, load: &Load, machine: &Machine) -> Estimate {
    let rows = if load.matrices > 1 { load.rows + load.rows / 4 } else { load.rows };
    let width = width_for(variant, rows);
    let tiles = load.matrices.saturating_mul(variant.tiles(rows, load.n));
    // Decoding and multiplying overlap little. More stages keep more loads in flight.
    let shared = variant.shared();
    let (decoding, multiplying) =
        (if variant.codes == Codes::Bf16 { 200 } else { 800 }, 12 * width);
    let waves = tiles.div_ceil(machine.clusters[1]);
    let step = decoding + multiplying + 1600 / (shared.stages * shared.resident.min(waves.max(1)));
    let limit = if decoding > multiplying { "the weights" } else { "the tensor cores" };
    // The epilogue takes about as long as one step's multiplies.
    let on_chip = waves as f64 * (step * load.k_blocks.max(1) + multiplying) as f64;
    let clocks = overlapped(on_chip, weight_clocks(variant, load, machine), EXPOSED);
    Estimate { clocks, tiles, waves, limit }
}

/// It pays only while memory is the limit, which it then overlaps almost perfectly. Real routing is
/// uneven, and a large group costs far more here than in the FP8 GEMM, so groups are taken to be large.
pub fn block_fp8(variant: &MixedVariant, load: &Load, machine: &Machine) -> Estimate {
    let margin = if variant.role == MixedRole::Gated { load.rows } else { load.rows / 2 };
    let rows = load.rows.saturating_add(if load.rows_vary { margin } else { 0 });
    let rows = rows.saturating_add(rows.isqrt());
    let tiles = load.matrices.saturating_mul(variant.tiles(rows, load.n));
    let (width, waves) = (width_for(variant, rows), tiles.div_ceil(machine.clusters[1]));
    let on_chip = waves as f64 * ((600 + 9 * width) * load.k_blocks + 600 + 20 * width) as f64;
    let memory = weight_clocks(variant, load, machine) + load.row_bytes / machine.memory_rate;
    let limit = if memory > on_chip { "memory" } else { "the tensor cores" };
    Estimate { clocks: overlapped(on_chip, memory, 0.05), tiles, waves, limit }
}

/// From the issue rates of Ampere's instructions. Each step of a tile decodes its weights, multiplies
/// and waits at a barrier, and a tile's first loads overlap nothing.
pub fn by_mma(variant: &MixedVariant, load: &Load, machine: &Machine) -> Estimate {
    let rows = if load.matrices > 1 { load.rows + load.rows / 4 } else { load.rows };
    let tiles = load.matrices.saturating_mul(variant.tiles(rows, load.n));
    let is_decoded = variant.math == Math::Bf16 && variant.codes != Codes::Bf16;
    let per_token = if variant.math == Math::Fp8 { 16 } else { 32 };
    let (decoding, multiplying) =
        (if is_decoded { 900 } else { 200 }, per_token * width_for(variant, rows));
    let step = decoding.max(multiplying) + 400 / variant.shared().resident;
    let waves = tiles.div_ceil(machine.clusters[1]);
    let on_chip = waves as f64 * (4000 + step * load.k_blocks) as f64;
    let limit = if decoding > multiplying { "the weights" } else { "the tensor cores" };
    Estimate {
        clocks: overlapped(on_chip, weight_clocks(variant, load, machine), EXPOSED),
        tiles,
        waves,
        limit,
    }
}

/// Whether a group fits one tile matters much here, so this averages over four sizes of group.
pub fn folded(variant: &MixedVariant, load: &Load, machine: &Machine) -> Estimate {
    let gated = variant.role == MixedRole::Gated;
    let tile_clocks = |width: f64| {
        // A narrow WGMMA ends before its warp has done the rest of the step.
        let slab = (540.0 + 2.8 * width).max(230.0 + 5.9 * width);
        let (step, per_token) = match (gated, variant.slabs) {
            (false, _) => (slab, 12.0),
            (true, 1) => (2.0 * slab, 70.0),
            (true, _) => (800.0 + 11.5 * width, 35.0),
        };
        step * load.k_blocks as f64 + 200.0 + per_token * width
    };
    let deviation = if load.matrices > 1 { (load.rows as f64).sqrt() } else { 0.0 };
    let (mut tiles, mut all_clocks) = (0.0, 0.0);
    for deviations in [-1.3, -0.3, 0.3, 1.3] {
        let rows = ((load.rows as f64 + deviations * deviation) as usize).max(1);
        let count = variant.tiles(rows, load.n) as f64 * load.matrices as f64 / 4.0;
        tiles += count;
        all_clocks += count * tile_clocks(width_for(variant, rows) as f64);
    }
    let waves = (tiles / machine.clusters[1] as f64).ceil();
    let on_chip = waves * all_clocks / tiles.max(1.0);
    // One block to a multiprocessor keeps fewer loads in flight than the two of the short BF16 tile.
    let memory = 1.06 * weight_clocks(variant, load, machine);
    let mut clocks = overlapped(on_chip, memory, EXPOSED);
    if gated && !variant.gathers() && load.rows_vary {
        let bytes = load.matrices as f64 * load.rows as f64 * (load.k_blocks * BLOCK) as f64;
        clocks += PERMUTE_CLOCKS + bytes / PERMUTE_RATE;
    }
    let limit = if memory > on_chip { "memory" } else { "the tensor cores" };
    Estimate { clocks, tiles: tiles as usize, waves: waves as usize, limit }
}
