//! The parameters of the Hopper kernels: the header `params/sm90.h`. The build script compiles this
//! file too.

use super::GroupTable;

kernel_params! {
    /// A `CUtensorMap`, whose alignment differs between versions of the bindings.
    #[repr(align(128))]
    struct TensorMap {
        opaque: [u64; 16],
    }

    /// FP32 scales with strides in elements. A stride of 0 shares one matrix among all groups.
    struct Scales {
        first: *const f32,
        group_stride: i64,
        row_stride: i64,
        block_stride: i64,
    }

    /// BF16 or FP32 rows with strides in bytes.
    struct Rows {
        first: *mut u8,
        group_stride: i64,
        row_stride: i64,
    }

    const SPLIT_NONE: i32 = 0;
    const SPLIT_ROWS: i32 = 1;
    const SPLIT_DEPTH: i32 = 2;

    /// What the tile scheduler divides among the blocks.
    struct Work {
        /// For `SPLIT_DEPTH`, `first` is each group's part of `k`.
        groups: GroupTable,
        split: i32,
        m: i32,
        n: i32,
        k_blocks: i32,
        /// Whether each cluster is two blocks that share their loads of `b`.
        paired: i32,
        /// The tiles, or pairs of them, down one band of rows.
        band: i32,
    }

    struct GemmParams {
        a: TensorMap,
        b: TensorMap,
        out_map: TensorMap,
        a_scales: Scales,
        b_scales: Scales,
        out: Rows,
        /// Null, or what to add to the product.
        c: Rows,
        work: Work,
        /// Null, or maps of `a` and `b` for each group, in place of the two above.
        part_maps: *const TensorMap,
        /// 1 where each group has a matrix of its own, or else 0.
        a_per_group: i32,
        b_per_group: i32,
        out_per_group: i32,
        /// The height of one load of `a`.
        a_box_rows: i32,
        out_is_f32: i32,
        /// Whether `b` is read only once, so that it should not displace other data from L2.
        b_is_streamed: i32,
    }

    struct PartMapsParams {
        /// Maps of all of `a` and `b`, to copy and narrow.
        whole: [TensorMap; 2],
        codes: [*const u8; 2],
        rows: [i32; 2],
        work: Work,
        maps: *mut TensorMap,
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
