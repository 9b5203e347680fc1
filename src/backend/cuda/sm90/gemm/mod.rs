//! The GEMM ops. The layer launches the same kernels.

pub mod fp8;
mod fp8_cost;
pub mod fp8_launcher;
pub mod fp8_select;
pub mod gemv;
pub mod mx;
mod mx_cost;
pub mod mx_launcher;
mod repack;
