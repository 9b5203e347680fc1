//! The descriptors, and the operands that each one runs on.
//!
//! Descriptors and operands are built with `new` and adjusted with builder methods. Each size is at
//! most 2^30; offsets are 64-bit, so tensors may be as large as memory. Ids, counts and offsets in
//! device memory are bounded by the kernels: no value there can cause an access out of bounds.

pub(crate) mod gemm;
pub(crate) mod grouping;
pub(crate) mod mx;
pub(crate) mod write_slice;

pub use gemm::dense::{Gemm, GemmArgs};
pub use gemm::k_grouped::{KGroupedGemm, KGroupedGemmArgs};
pub use gemm::m_grouped::{GroupedGemm, GroupedGemmArgs};
pub use gemm::{GemmLayout, ScaleRecipe};
pub use grouping::{GroupRows, Grouping};
pub use mx::gemm::{MxGemm, MxGemmArgs};
pub use mx::quantize::{MxDequantize, MxDequantizeArgs, MxQuantize, MxQuantizeArgs};
pub use mx::shuffle::{MxShuffle, MxShuffleArgs};
pub use write_slice::{WriteSlice, WriteSliceArgs};

use crate::error::require;
use crate::{DType, Result};

/// Leaves kernels room to round a size up, or add two, in 32 bits.
pub(crate) const MAX_SIZE: usize = 1 << 30;

/// Checks that each named size is at most [`MAX_SIZE`].
pub(crate) fn check_sizes(op: &'static str, sizes: &[(&'static str, usize)]) -> Result<()> {
    for &(name, size) in sizes {
        require!(size <= MAX_SIZE, op, name, "be at most {MAX_SIZE}", size);
    }
    Ok(())
}

pub(crate) fn check_dtype(
    op: &'static str,
    name: &'static str,
    dtype: DType,
    allowed: &[DType],
) -> Result<()> {
    require!(allowed.contains(&dtype), op, name, "be one of {allowed:?}", dtype);
    Ok(())
}
