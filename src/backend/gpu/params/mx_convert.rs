//! The parameters of `mx_convert.cu`.

use super::rows::{Matrices, Tiling};

kernel_params! {
    /// A wave's tile.
    const MX_TILE_ROWS: i32 = 8;
    const MX_TILE_COLUMNS: i32 = 128;

    /// The codes or the scales of an MX tensor.
    struct MxPlane {
        address: *mut u8,
        /// In bytes, like `row_stride`.
        matrix_stride: i64,
        row_stride: i64,
        /// Padding included.
        rows: i32,
        /// Of the layout's tiles: powers of two.
        tile_rows: i32,
        tile_bytes: i32,
    }

    struct MxConvertParams {
        /// Of the output, padding included.
        tiling: Tiling,
        /// Without padding.
        rows: i32,
        columns: i32,
        fp4: i32,
        /// See `mx_block::scale_offset`.
        scale_offset: u32,
        floats: Matrices,
        from_codes: MxPlane,
        from_scales: MxPlane,
        to_codes: MxPlane,
        to_scales: MxPlane,
    }
}
