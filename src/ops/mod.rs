//! The descriptors, and the operands that each one runs on.
//!
//! Descriptors and operands are built with `new` and adjusted with builder methods. Each size is at
//! most 2^30; offsets are 64-bit, so tensors may be as large as memory. Ids, counts and offsets in
//! device memory are bounded by the kernels: no value there can cause an access out of bounds.
//!
//! # Workspaces
//!
//! These never need a workspace, on any device or in any release, so they can be run with `None`:
//! [`Quantize`], [`Dequantize`], [`MxQuantize`], [`MxDequantize`], [`MxShuffle`], [`SwiGlu`],
//! [`Combine`] and [`WriteSlice`]. Give every other op what
//! [`Plan::workspace_bytes`](crate::Plan::workspace_bytes) asks for, even where that is now 0.

pub(crate) mod backward;
pub(crate) mod batch;
pub(crate) mod combine;
pub(crate) mod dispatch;
pub(crate) mod gemm;
pub(crate) mod grouping;
pub(crate) mod layer;
pub(crate) mod mx;
pub(crate) mod permute;
pub(crate) mod quantize;
pub(crate) mod router;
pub(crate) mod swiglu;
pub(crate) mod weight_only;
pub(crate) mod write_slice;

pub use backward::layer::{MoeGradients, MoeLayerBackward, MoeLayerBackwardArgs};
pub use backward::router::{RouterBackward, RouterBackwardArgs};
pub use combine::{Combine, CombineArgs};
pub use dispatch::{Dispatch, DispatchArgs, Dispatched};
pub use gemm::dense::{Gemm, GemmArgs};
pub use gemm::k_grouped::{KGroupedGemm, KGroupedGemmArgs};
pub use gemm::m_grouped::{GroupedGemm, GroupedGemmArgs};
pub use gemm::{GemmLayout, ScaleRecipe};
pub use grouping::{GroupRows, Grouping};
pub use layer::{
    ExpertBiases, ExpertWeights, MoeConfig, MoeLayer, MoeLayerArgs, MoeWeights, SharedExpert,
    Stage, Weight, WeightFormat,
};
pub use mx::fp8_fp4::{Fp8Fp4Gemm, Fp8Fp4GemmArgs};
pub use mx::gemm::{MxGemm, MxGemmArgs};
pub use mx::quantize::{MxDequantize, MxDequantizeArgs, MxQuantize, MxQuantizeArgs};
pub use mx::shuffle::{MxShuffle, MxShuffleArgs};
pub use permute::{Permute, PermuteArgs, Permuted};
pub use quantize::{Dequantize, DequantizeArgs, Quantize, QuantizeArgs};
pub use router::{Router, RouterArgs, RouterWeights, Routing, Scoring};
pub use swiglu::{Activation, GateLayout, SwiGlu, SwiGluArgs};
pub use weight_only::gemm::{WeightOnlyGemm, WeightOnlyGemmArgs};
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

pub(crate) fn check_slots(op: &'static str, tokens: usize, top_k: usize) -> Result<()> {
    let slots = tokens.saturating_mul(top_k);
    check_sizes(op, &[("tokens", tokens), ("top_k", top_k), ("tokens * top_k", slots)])
}

pub(crate) fn check_dtype(
    op: &'static str,
    name: impl std::fmt::Display,
    dtype: DType,
    allowed: &[DType],
) -> Result<()> {
    require!(allowed.contains(&dtype), op, name, "be one of {allowed:?}", dtype);
    Ok(())
}
