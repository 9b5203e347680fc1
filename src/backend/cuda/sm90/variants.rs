//! Every compiled form of the Hopper GEMM. The build script makes an entry point of each row, and
//! the planner scores them. It compiles this file too, so it uses nothing of the crate.

/// Two warpgroups of 64 rows each.
pub const TILE_M: usize = 128;
/// Those two, and one that schedules and loads.
pub const THREADS: u32 = 384;

const TILE_K: usize = 128;
const SHARED_LIMIT: usize = 227 * 1024;
const MAX_STAGES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub tile_n: usize,
    /// The columns of one WGMMA. A tile's chunks take turns in one set of partial sums.
    pub chunk_n: usize,
    /// Whether `b` has a scale for each row, and not for each 128.
    pub row_scales: bool,
    /// Whether the blocks of a cluster divide `k` and add up their sums.
    pub split_k: bool,
}

const fn tile(tile_n: usize, chunk_n: usize) -> Variant {
    Variant { tile_n, chunk_n, row_scales: false, split_k: false }
}

pub const VARIANTS: &[Variant] = &[
    tile(256, 128),
    tile(192, 192),
    tile(128, 128),
    tile(64, 64),
    Variant { split_k: true, ..tile(128, 128) },
    Variant { split_k: true, ..tile(64, 64) },
    Variant { row_scales: true, ..tile(192, 192) },
    Variant { row_scales: true, ..tile(128, 128) },
];

impl Variant {
    pub fn symbol(&self) -> String {
        let scales = if self.row_scales { "_rows" } else { "" };
        let split = if self.split_k { "_split" } else { "" };
        format!("sm90_{TILE_M}x{}{scales}{split}", self.tile_n)
    }

    /// Codes, scales and two barriers.
    const fn stage_bytes(&self) -> usize {
        let b_scales = if self.row_scales { self.tile_n } else { 4 };
        (TILE_M + self.tile_n) * TILE_K + (TILE_M + b_scales) * 4 + 16
    }

    /// The staging of the output, and the queue of tiles.
    const fn fixed_bytes(&self) -> usize {
        (if self.split_k { 0 } else { 32 * 1024 }) + 512
    }

    pub const fn stages(&self) -> usize {
        let fit = (SHARED_LIMIT - self.fixed_bytes()) / self.stage_bytes();
        if fit < MAX_STAGES { fit } else { MAX_STAGES }
    }

    /// The kernel asserts that its shared memory fits in this.
    pub const fn shared_bytes(&self) -> usize {
        self.fixed_bytes() + self.stages() * self.stage_bytes()
    }
}
