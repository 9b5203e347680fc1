//! The parameters of `packs.cuh` and `tiles.cuh`, which the row-wise kernels share.

kernel_params! {
    const ROW_THREADS: u32 = 256;
    /// The adjacent elements that a thread accesses at once.
    const PACK: i32 = 8;

    const KIND_BF16: i32 = 0;
    const KIND_F16: i32 = 1;
    const KIND_F32: i32 = 2;

    /// Rows of adjacent elements.
    struct Matrices {
        /// Null for an operand that was not given.
        address: *mut u8,
        /// In bytes, like `row_stride`.
        matrix_stride: i64,
        row_stride: i64,
        kind: i32,
        /// Whether every row is made of whole, aligned packs.
        wide: i32,
    }

    /// Contiguous ids or counts.
    struct Integers {
        /// Null for an operand that was not given.
        address: *const u8,
        bytes_each: i32,
    }

    /// A batch of matrices, cut into tiles.
    struct Tiling {
        /// The valid rows of each matrix.
        counts: Integers,
        matrices: i32,
        rows: i32,
        columns: i32,
        /// Of all rows, valid or not. At most 2^31.
        tiles: u32,
    }
}
