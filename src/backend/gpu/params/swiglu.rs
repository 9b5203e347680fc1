//! The parameters of `swiglu.cu`.

use super::rows::{Matrices, Tiling};

kernel_params! {
    const SWIGLU_ROWS: i32 = 4;
    const SWIGLU_COLUMNS: i32 = 128;

    struct SwiGluParams {
        /// Of `out`.
        tiling: Tiling,
        gate_up: Matrices,
        out: Matrices,
        gate_bias: Matrices,
        up_bias: Matrices,
        /// Null if each matrix is one expert's.
        row_experts: *const i32,
        experts: i32,
        interleaved: i32,
        limit: f32,
        alpha: f32,
        up_offset: f32,
    }
}
