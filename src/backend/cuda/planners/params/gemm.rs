//! The parameters of the GEMMs, and of the passes before them.

use super::{GroupTable, Matrices, MxPlane, Tiling};

kernel_params! {
    /// A `CUtensorMap`, whose alignment differs between versions of the bindings.
    #[repr(align(128))]
    struct TmaDescriptor {
        opaque: [u64; 16],
    }

    /// FP32 scales with strides in elements. A stride of 0 shares one matrix among all groups.
    struct Scales {
        first: *const f32,
        group_stride: i64,
        row_stride: i64,
        block_stride: i64,
    }

    /// Rows with strides in bytes.
    struct Rows {
        first: *mut u8,
        group_stride: i64,
        row_stride: i64,
    }

    const PREFETCH_PIECE: u32 = 4096;

    /// The leading pieces of some weights, one matrix after another: see `prefetch.cuh`.
    struct Prefetch {
        codes: Rows,
        matrix_pieces: u32,
        pieces: u32,
    }

    const SPLIT_NONE: i32 = 0;
    const SPLIT_ROWS: i32 = 1;
    const SPLIT_DEPTH: i32 = 2;

    /// What a GEMM may read while the kernel before it is still running. Each includes those before it.
    const EARLY_NOTHING: i32 = 0;
    const EARLY_GROUPS: i32 = 1;
    const EARLY_WEIGHTS: i32 = 2;

    /// What the tile scheduler divides among the blocks.
    struct Work {
        /// For `SPLIT_DEPTH`, `first` is each group's part of `k`.
        groups: GroupTable,
        split: i32,
        m: i32,
        n: i32,
        k_blocks: i32,
        /// Whether each cluster is two blocks that multicast their loads of `b`.
        multicast: i32,
        /// The tiles, or pairs of them, down one band of rows.
        band: i32,
        early: i32,
        /// Null to deal the tiles in turn, or a counter that starts at 0.
        tile_counter: *mut u32,
        /// Null, or a count that starts at 0, which a gated GEMM writes and the next reads: see `pdl_handover.cuh`.
        finished_rows: *mut u32,
        /// The gate and up weights that a gated GEMM prefetches before it has a tile.
        prefetches: [Prefetch; 2],
    }

    /// Dense rows, one for each token, and which of them each sorted row is.
    struct Gather {
        rows: *const u8,
        /// Null if the rows are in the order of the tokens.
        row_slots: *const i32,
        row_bytes: u32,
        top_k: u32,
        tokens: u32,
    }

    struct Activation {
        limit: f32,
        alpha: f32,
        up_offset: f32,
    }

    /// What a gated GEMM has besides. Its `b` is the gate, and its `a_scales` are dense.
    struct Gating {
        up: TmaDescriptor,
        up_scales: Scales,
        gather: Gather,
        activation: Activation,
        /// Of the gate and up: `[groups, n]`.
        biases: [Matrices; 2],
        /// Column-major.
        out_scales: *mut f32,
        out_scale_stride: i64,
        power_of_two: i32,
    }

    /// The weights of a shared expert that runs as one more group. It has no biases.
    struct SharedWeights {
        /// These two stand in for those of `b`, and then for those of `gating.up`.
        codes: [TmaDescriptor; 2],
        scales: [Scales; 2],
        /// -1 if there is no such group.
        group: i32,
    }

    /// The scales in 16 bytes, which is what TMA's boxes start on a multiple of.
    const SCALE_SLACK: i32 = 4;

    struct GemmParams {
        a: TmaDescriptor,
        b: TmaDescriptor,
        out_descriptor: TmaDescriptor,
        gating: Gating,
        /// If `scales_use_tma`: those of `a`, and of `b` if it has one for each row.
        scale_descriptors: [TmaDescriptor; 2],
        a_scales: Scales,
        b_scales: Scales,
        out: Rows,
        /// Null, or what to add to the product.
        c: Rows,
        work: Work,
        /// Null, or descriptors of `a` and `b` for each group, in place of the two above.
        group_descriptors: *const TmaDescriptor,
        /// 1 where each group has a matrix of its own, or else 0.
        a_per_group: i32,
        b_per_group: i32,
        out_per_group: i32,
        /// The height of one load of `a`.
        a_box_rows: i32,
        out_is_f32: i32,
        /// Whether `b` is read only once, so that it should not displace other data from L2.
        b_is_streamed: i32,
        scales_use_tma: i32,
        shared_weights: SharedWeights,
    }

    struct GroupDescriptorsParams {
        /// Descriptors of all of `a` and `b`, to copy and narrow.
        whole: [TmaDescriptor; 2],
        codes: [*const u8; 2],
        rows: [i32; 2],
        work: Work,
        descriptors: *mut TmaDescriptor,
    }

    /// The orders of `k` that the weights' decoders have: see `decoded_place`.
    const ORDER_FP8: i32 = 0;
    const ORDER_FP4: i32 = 1;
    const ORDER_LANES: i32 = 2;
    const ORDER_PLAIN: i32 = 3;

    /// Turns activations into the rows that the mixed-input GEMM reads.
    struct ExpandParams {
        tiling: Tiling,
        codes: MxPlane,
        mx_scales: MxPlane,
        /// Null, or the 1x128 scales that stand in for `mx_scales`.
        block_scales: Scales,
        /// Dense: BF16, or for a folded variant the same codes in another order.
        out: *mut u8,
        /// With `block_scales`: `MixedGemmParams::a_factors`, as `[matrices, k / 128, m]`.
        ratios: *mut f32,
        order: i32,
        /// Null, or what stands in for all of the codes and scales.
        floats: Matrices,
    }

    /// Of weight-only weights. What the format lacks is null.
    struct GroupScales {
        scales: Matrices,
        zero_points: Matrices,
        tensor_scales: *const f32,
        /// A row's `i`th 32 codes have scale `min(i >> shift, last)`.
        shift: i32,
        last: i32,
    }

    /// Rows that are copied without TMA, and the bytes that each has.
    struct CopiedRows {
        rows: Rows,
        bytes: u32,
    }

    /// Each array is of the two halves of a tile: the same weights, or gate and up.
    struct MixedWeights {
        descriptors: [TmaDescriptor; 2],
        /// If `scales_use_tma`.
        scale_descriptors: [TmaDescriptor; 2],
        mx_scales: [MxPlane; 2],
        group_scales: [GroupScales; 2],
        biases: [Matrices; 2],
        /// Block FP8's, of which row `i` has those of row `i >> block_scale_shift`.
        block_scales: [Scales; 2],
        /// Only for `mma.sync`, in place of the descriptors.
        rows: [CopiedRows; 2],
    }

    struct MixedGemmParams {
        a: TmaDescriptor,
        /// The second are those of a shared expert that runs as group `shared_group`, which is otherwise -1.
        b: [MixedWeights; 2],
        shared_group: i32,
        /// One for each row and each 128 of `k`. They are the scales of `a`, except that a
        /// rescaled variant on Hopper multiplies the row's sums by them after that part of `k`.
        a_factors: Scales,
        out: Rows,
        /// As in `Gating`, if a gated variant's `out` is FP8.
        out_scales: *mut f32,
        out_scale_stride: i64,
        power_of_two: i32,
        work: Work,
        gather: Gather,
        activation: Activation,
        /// As in `GemmParams`.
        a_per_group: i32,
        a_box_rows: i32,
        b_is_streamed: i32,
        b_is_shuffled: i32,
        scales_use_tma: i32,
        /// Whether all group scales are BF16, and have no zero points.
        scales_are_plain: i32,
        /// It is not for MX weights.
        out_is_f32: i32,
        /// The rest is only for `mma.sync`. This stands in for the descriptor.
        a_rows: CopiedRows,
        block_scale_shift: i32,
        /// Whether each group's part of `k` is stored as a matrix of its own.
        parts_in_turn: i32,
        /// Null, or what to add to the product.
        c: Rows,
    }

    const GEMV_THREADS: u32 = 256;
    /// The blocks that share a multiprocessor.
    const GEMV_RESIDENT: i32 = 2;
    /// The outputs of one block of a GEMV kernel. Those of the layer have a single row.
    const GEMV_ROWS: i32 = 8;
    const GEMV_COLUMNS: i32 = 16;

    struct GemvParams {
        a: Rows,
        b: Rows,
        a_scales: Scales,
        b_scales: Scales,
        /// As in `GemmParams`.
        out: Rows,
        c: Rows,
        out_is_f32: i32,
        m: i32,
        k: i32,
    }

    const TRANSPOSE_TILE: i32 = 128;
    const TRANSPOSE_THREADS: u32 = 256;

    /// From `[matrices, k, rows]` to a dense `[matrices, rows, k]`.
    struct TransposeParams {
        from: *const u8,
        to: *mut u8,
        matrix_stride: i64,
        k_stride: i64,
        rows: i32,
        k: i32,
    }
}
