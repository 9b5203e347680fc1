//! The parameters of the kernels that only a layer launches.

use super::gemm::{Activation, GroupScales, Rows, Scales};
use super::{Formula, Integers, Matrices};

kernel_params! {
    const SORT_QUANTIZE_THREADS: u32 = 256;

    /// A stable sort of the slots by expert.
    struct SortingParams {
        ids: Integers,
        /// These two have an entry for each expert, and the other three for each slot.
        first_rows: *mut i32,
        row_counts: *mut i32,
        slot_rows: *mut i32,
        row_slots: *mut i32,
        row_experts: *mut i32,
        /// They are zeroed.
        counters: *mut u32,
        slots: i32,
        top_k: i32,
        first_expert: i32,
        experts: i32,
        /// 0, or the rows of a shared expert, which has one more entry in `first_rows` and
        /// `row_counts`, and this many more in `row_slots`.
        shared_rows: i32,
    }

    /// The tile counters of the two GEMMs, and the finished rows.
    const LAYER_COUNTERS: i32 = 3;

    /// Sorts slots with a block for each expert, and quantizes tokens with a warp for each 256 columns.
    struct SortQuantizeParams {
        sorting: SortingParams,
        /// 0, or one more than there are experts.
        sorting_blocks: i32,
        /// 0 to write a row for each token, or 1 to write the sorted rows that an earlier launch found.
        copies: i32,
        hidden_states: Matrices,
        /// Dense: E4M3, or BF16. For a mixed-input GEMM, rows are padded to a multiple of 128.
        out: *mut u8,
        scales: *mut f32,
        /// Of a row, and of a block.
        scale_strides: [i64; 2],
        tokens: i32,
        columns: i32,
        /// For E4M3, whether scales are powers of two. For BF16, the offset of the MX scale rule.
        scale_rule: u32,
        /// Of BF16 rows.
        order: i32,
    }

    /// Block FP8 with `scales`, shuffled MX with `mx_scales`, or the codes of a weight-only format.
    struct WeightPlanes {
        codes: Rows,
        mx_scales: Rows,
        scales: Scales,
    }

    /// Either half of the routed experts, or of the shared one. The second has one projection.
    struct GemvHalf {
        weights: [WeightPlanes; 2],
        biases: [Matrices; 2],
        /// The activations, which one half writes and the other reads, are dense FP32.
        input: Matrices,
        out: Matrices,
        /// Null for the shared expert.
        ids: Integers,
        /// Null if all are 1.
        routing_weights: *const f32,
        activation: Activation,
        tokens: i32,
        top_k: i32,
        first_expert: i32,
        experts: i32,
        k: i32,
        /// As in `SortQuantizeParams`.
        scale_rule: u32,
        /// Whether the first half applies the routing weights, to its input.
        weights_input: i32,
        formula: Formula,
        group_scales: [GroupScales; 2],
    }

    struct GemvExpertsParams {
        own: GemvHalf,
        /// The first half's blocks for `own`. Any later ones are for `joined`.
        own_blocks: i32,
        /// Null, or the results of a shared expert that had launches of its own.
        addend: Matrices,
        /// Null, or one for each row of `addend`.
        addend_weights: *const f32,
        /// A shared expert in the same launches. Without one, it has no tokens.
        joined: GemvHalf,
    }
}
