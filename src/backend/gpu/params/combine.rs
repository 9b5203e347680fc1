//! The parameters of `combine.cu`.

use super::rows::{Matrices, Tiling};

kernel_params! {
    const COMBINE_COLUMNS: i32 = 512;

    struct CombineParams {
        /// Of `out`.
        tiling: Tiling,
        rows: Matrices,
        addend: Matrices,
        bias: Matrices,
        out: Matrices,
        slot_rows: *const i32,
        weights: *const f32,
        row_experts: *const i32,
        /// Null, or one for each token.
        addend_weights: *const f32,
        top_k: i32,
        capacity: i32,
        experts: i32,
    }
}
