//! The parameters of `swiglu.cu`.

use super::rows::{Matrices, Tiling};

kernel_params! {
    const SWIGLU_ROWS: i32 = 4;
    const SWIGLU_COLUMNS: i32 = 128;
    const FORMULA_NONE: i32 = 0;
    const FORMULA_GEGLU: i32 = 1;
    const FORMULA_SITU: i32 = 2;
    const FORMULA_CLAMPED_SILU: i32 = 3;

    /// An activation that no coefficients describe.
    struct Formula {
        kind: i32,
        first: f32,
        second: f32,
    }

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
        /// `swiglu_other` reads it in place of the coefficients.
        formula: Formula,
    }
}
