//! Quantized formats. Codes, scales and their layout travel as one value.

pub(crate) mod e4m3;
mod fp8;

pub(crate) use fp8::{BLOCK, Fp8Operand};
pub use fp8::{Fp8, ScaleBlock};
