//! Chooses the weights that are brought into L2 while the routing is not yet known.

use super::shape::codes_of;
use crate::backend::cuda::planners::params::gemm::{PREFETCH_PIECE, Prefetch, Rows};
use crate::backend::cuda::planners::variants::Codes;
use crate::backend::layer::ExpertsShape;
use crate::ops::{ExpertWeights, Weight};
use crate::tensor::Operand;

/// An expert that is less likely than this to be chosen is not worth a guess.
const LEAST_CHANCE: f64 = 0.3;

impl Prefetch {
    pub const NONE: Self = Self { codes: Rows::NONE, matrix_pieces: 0, pieces: 0 };

    /// At most this many bytes.
    pub(super) fn of(weight: &Weight<Operand>, bytes: usize) -> Self {
        let codes = codes_of(weight);
        let (matrices, rows, first) = (codes.shape()[0], codes.shape()[1], Rows::of(&codes));
        // The last row may be shorter than the stride.
        let span = rows.saturating_sub(1) * first.row_stride as usize;
        let [each, all] = [span.min(bytes), bytes].map(|bytes| bytes / PREFETCH_PIECE as usize);
        Self { codes: first, matrix_pieces: each as u32, pieces: all.min(matrices * each) as u32 }
    }
}

impl ExpertsShape {
    /// The gate and up of the first experts, which are multiplied first if any token chooses them.
    pub(super) fn prefetches(&self, of: &ExpertWeights<Operand>, bytes: usize) -> [Prefetch; 2] {
        let is_likely = self.expected_use()[1] >= LEAST_CHANCE * self.groups.unwrap_or(1) as f64;
        // With 4 bits, decoding takes longer than loading, so a head start gains nothing.
        let bytes = if is_likely && Codes::of(self.format).bits() > 4 { bytes } else { 0 };
        [&of.gate, &of.up].map(|weight| Prefetch::of(weight, bytes))
    }
}
