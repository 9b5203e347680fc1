//! The parameters of `sort.cu` and `permute.cu`.

use super::rows::{Integers, Matrices, Tiling};

kernel_params! {
    const SORT_THREADS: u32 = 256;

    struct SortParams {
        ids: Integers,
        padded_offsets: *mut i32,
        padded_sizes: *mut i32,
        offsets: *mut i64,
        slot_rows: *mut i32,
        /// May be null, like `row_experts`.
        row_slots: *mut i32,
        row_experts: *mut i32,
        /// `[blocks, experts]`, unless there is one block.
        block_counts: *mut i32,
        slots: i32,
        /// The slots of each thread.
        rounds: i32,
        experts: i32,
        first_expert: i32,
        block_m: i32,
        capacity: i32,
    }

    const PERMUTE_COLUMNS: i32 = 1024;

    struct PermuteParams {
        /// Its rows are the tokens, and then `padders` for each expert.
        tiling: Tiling,
        hidden_states: Matrices,
        rows: Matrices,
        slot_rows: *const i32,
        padded_offsets: *const i32,
        padded_sizes: *const i32,
        offsets: *const i64,
        tokens: i32,
        top_k: i32,
        padders: i32,
        capacity: i32,
    }
}
