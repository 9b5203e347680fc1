//! The compiled forms of the MX GEMM. The build script reads this file too, so it imports nothing.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub weight_bits: usize,
    pub tile_m: usize,
    pub tile_n: usize,
    /// How many of the four waves lie along `m`.
    pub waves_m: usize,
    /// The pipeline stages in LDS, each of which holds one K step.
    pub stages: usize,
    /// Above 1, a square of workgroups of this side forms a cluster that shares loads by multicast.
    pub cluster_side: usize,
}

const fn variant(weight_bits: usize, tile: [usize; 2], waves_m: usize, stages: usize) -> Variant {
    Variant { weight_bits, tile_m: tile[0], tile_n: tile[1], waves_m, stages, cluster_side: 1 }
}

pub const VARIANTS: [Variant; 8] = [
    variant(8, [256, 256], 2, 4),
    variant(4, [256, 256], 2, 5),
    variant(8, [128, 128], 2, 6),
    variant(4, [128, 128], 2, 6),
    variant(8, [32, 256], 1, 6),
    variant(4, [32, 256], 1, 8),
    Variant { cluster_side: 2, ..variant(8, [256, 256], 2, 4) },
    Variant { cluster_side: 2, ..variant(4, [256, 256], 2, 5) },
];

impl Variant {
    pub fn symbol(&self) -> String {
        let multicast = if self.cluster_side > 1 { "_multicast" } else { "" };
        format!("mx_gemm_a8w{}_{}x{}{multicast}", self.weight_bits, self.tile_m, self.tile_n)
    }
}
