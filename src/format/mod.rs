//! Quantized formats. Codes, scales and their layout travel as one value.

pub(crate) mod e4m3;
mod fp8;
mod mx;
pub(crate) mod mx_block;
mod weight_only;

pub(crate) use fp8::{BLOCK, Fp8Operand};
pub use fp8::{Fp8, Fp8Scales, ScaleBlock};
pub(crate) use mx::{MX_BLOCK, MX_STEP, PADDING_SCALE, Tile};
pub use mx::{Mx, MxLayout, MxScaleRule};
pub use weight_only::WeightOnly;
pub(crate) use weight_only::{INT4_GROUP, NVFP4_GROUP};
