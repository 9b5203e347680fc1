//! The compiled forms of the GEMM. The build script reads this file too, so it imports nothing.

/// The weights, which decide the format of the rows too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weights {
    Mxfp8,
    Mxfp4,
    BlockFp8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub weights: Weights,
    /// Whether it gathers its rows, multiplies by gate and up, and quantizes their activation.
    pub gated: bool,
    /// Of the output, like `tile_n`.
    pub tile_m: usize,
    pub tile_n: usize,
    /// How many of the four waves lie along `m`.
    pub waves_m: usize,
    /// The pipeline stages in LDS, each of which holds one K step.
    pub stages: usize,
    /// Above 1, a square of workgroups of this side forms a cluster that shares loads by multicast.
    pub cluster_side: usize,
}

const fn plain(weights: Weights, [tile_m, tile_n]: [usize; 2], stages: usize) -> Variant {
    // A wave needs two fragments of 16 rows.
    let waves_m = if tile_m >= 64 { 2 } else { 1 };
    Variant { weights, gated: false, tile_m, tile_n, waves_m, stages, cluster_side: 1 }
}

/// Its 128 columns are one K step of the down GEMM.
const fn gated(weights: Weights, tile_m: usize, stages: usize) -> Variant {
    Variant { gated: true, ..plain(weights, [tile_m, 128], stages) }
}

pub const VARIANTS: [Variant; 17] = [
    plain(Weights::Mxfp8, [256, 256], 4),
    plain(Weights::Mxfp4, [256, 256], 5),
    plain(Weights::BlockFp8, [256, 256], 4),
    plain(Weights::Mxfp8, [128, 128], 6),
    plain(Weights::Mxfp4, [128, 128], 6),
    plain(Weights::BlockFp8, [128, 128], 6),
    plain(Weights::Mxfp8, [32, 256], 6),
    plain(Weights::Mxfp4, [32, 256], 8),
    plain(Weights::BlockFp8, [32, 256], 6),
    Variant { cluster_side: 2, ..plain(Weights::Mxfp8, [256, 256], 4) },
    Variant { cluster_side: 2, ..plain(Weights::Mxfp4, [256, 256], 5) },
    gated(Weights::Mxfp8, 128, 5),
    gated(Weights::Mxfp4, 128, 6),
    gated(Weights::BlockFp8, 128, 5),
    gated(Weights::Mxfp8, 32, 6),
    gated(Weights::Mxfp4, 32, 8),
    gated(Weights::BlockFp8, 32, 6),
];

impl Weights {
    pub fn bits(self) -> usize {
        if self == Self::Mxfp4 { 4 } else { 8 }
    }
}

impl Variant {
    pub fn symbol(&self) -> String {
        let Self { tile_m, tile_n, .. } = self;
        let role = if self.gated { "gated_gemm" } else { "gemm" };
        let multicast = if self.cluster_side > 1 { "_multicast" } else { "" };
        match self.weights {
            Weights::BlockFp8 => format!("fp8_{role}_{tile_m}x{tile_n}{multicast}"),
            mx => format!("mx_{role}_a8w{}_{tile_m}x{tile_n}{multicast}", mx.bits()),
        }
    }
}
