//! What every cost model knows of the device and of the work. Times are in clocks of 1.75 GHz.

use crate::backend::cuda::planners::variants::MAX_CLUSTER;
use crate::backend::cuda::targets::TensorCores;
use crate::format::BLOCK;
use crate::ops::Grouping;
use crate::ops::gemm::{Problem, Split};

/// Bytes per clock out of L2, for all multiprocessors together.
pub const L2_RATE: f64 = 5050.0;
/// The bytes per clock that kernels read for each byte per second of the memory's peak. They reach 91%.
pub const MEMORY_SHARE: f64 = 0.9135 / 1.75e9;
/// From the end of the kernel before to the first load.
pub const START_CLOCKS: f64 = 3300.0;
/// More, where the next kernel finds too few idle multiprocessors to set itself up early.
pub const CROWDED_CLOCKS: f64 = 1600.0;

/// What a plan may use of the device.
pub struct Machine {
    pub tensor_cores: TensorCores,
    /// How many clusters of each size run at once.
    pub clusters: [usize; MAX_CLUSTER + 1],
    /// Bytes per clock out of memory.
    pub memory_rate: f64,
    /// Splitting `k` changes the order of a sum. All other choices give the same bits.
    pub may_split_k: bool,
    /// Whether it has all of the multiprocessors.
    pub is_whole: bool,
}

impl Machine {
    /// Whether it runs the kernels in `kernels-cuda/sm90`.
    pub fn is_hopper(&self) -> bool {
        self.tensor_cores == TensorCores::Wgmma
    }

    /// What the names of its kernels start with.
    pub fn family(&self) -> &'static str {
        if self.is_hopper() { "sm90" } else { "sm80" }
    }

    /// The GEMV kernels divide `k` among warps, and have a block for every tile.
    pub fn may_use_gemv(&self) -> bool {
        self.may_split_k && self.is_whole
    }
}

/// The work that is expected: this many products of equal size.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub matrices: usize,
    pub rows: usize,
    pub n: usize,
    pub k_blocks: usize,
    /// Whether `rows` is only a guess at the mean.
    pub rows_vary: bool,
    /// Of all matrices: `a` and the output, and `b`.
    pub row_bytes: f64,
    pub weight_bytes: f64,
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
