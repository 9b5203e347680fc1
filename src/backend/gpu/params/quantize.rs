//! The parameters of `quantize.cu`.

use super::rows::{Matrices, Tiling};

kernel_params! {
    const SCALE_BLOCK: i32 = 128;
    /// The rows of a wave's tile, where rows have scales of their own or are dequantized.
    const CONVERSION_ROWS: i32 = 8;

    struct ConversionParams {
        tiling: Tiling,
        floats: Matrices,
        codes: Matrices,
        scales: *mut f32,
        /// In elements.
        scale_strides: [i64; 3],
        /// The logarithms of a scale block's rows and columns.
        block_shifts: [i32; 2],
        power_of_two: i32,
    }
}
