//! The parameters of `dispatch.cu`.

use super::rows::{Integers, Matrices};

kernel_params! {
    /// `DispatchArgs` and `Dispatched` describe them.
    struct DispatchParams {
        hidden_states: Matrices,
        ids: Integers,
        weights: *const f32,
        owners: *const i32,
        codes: Matrices,
        scales: *mut f32,
        /// In elements, of a row and of a block.
        scale_strides: [i64; 2],
        row_ids: Matrices,
        row_weights: Matrices,
        slot_rows: *mut i32,
        slot_weights: *mut f32,
        most_rows: *mut i32,
        tokens: i32,
        top_k: i32,
        experts: i32,
        hidden: i32,
        ranks: i32,
        capacity: i32,
        power_of_two: i32,
    }
}
