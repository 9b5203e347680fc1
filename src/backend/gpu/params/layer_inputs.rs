//! The parameters of `layer_inputs.cu`.

use super::rows::{Integers, Matrices};

kernel_params! {
    struct LocalRoutesParams {
        /// These two have the strides below. Without weights, none are written.
        ids: Integers,
        weights: Matrices,
        /// In elements, of a token and of a choice.
        id_strides: [i64; 2],
        weight_strides: [i64; 2],
        map: Integers,
        /// If given, they take the place of the ids and the weights.
        counts: Integers,
        out_ids: *mut i32,
        out_weights: *mut f32,
        slots: i32,
        top_k: i32,
        experts: i32,
        first_expert: i32,
        held: i32,
    }

    /// `CopyFp8Args` describes them. Strides count elements.
    struct CopyFp8Params {
        from_codes: Matrices,
        from_scales: *const f32,
        from_scale_strides: [i64; 3],
        codes: *mut u8,
        scales: *mut f32,
        /// Of a row, and of a block.
        code_strides: [i64; 2],
        scale_strides: [i64; 2],
        /// May be null.
        slot_rows: *const i32,
        slots: i32,
        top_k: i32,
        matrix_rows: i32,
        rows: i32,
        columns: i32,
        written_columns: i32,
        swizzled: i32,
    }
}
