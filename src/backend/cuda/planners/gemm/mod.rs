//! The GEMM ops. The layer launches the same kernels.

pub mod fp8;
mod fp8_cost;
pub mod fp8_launcher;
pub mod fp8_select;
pub mod gemv;
pub mod mixed;
mod mixed_cost;
pub mod mixed_launcher;
mod mixed_product;
mod repack;
