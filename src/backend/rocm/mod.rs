//! The AMD backend, on the HIP runtime's module API.

mod driver;
mod ffi;
mod gfx1250;
#[cfg(feature = "hip-sys")]
mod hip_sys;
mod probe;

use std::sync::Arc;

pub(super) use driver::Rocm;
pub(super) use probe::probe;

use super::Registry;
use super::gpu::{self, CodeObject, GpuDriver};
use crate::ops;

static CODE_OBJECTS: &[(&str, &CodeObject)] = include!(concat!(env!("OUT_DIR"), "/hip_modules.rs"));

fn register(rocm: Arc<Rocm>, kernels: &mut Registry) {
    let multicast = rocm.has_multicast;
    let driver: Arc<dyn GpuDriver> = rocm;
    gpu::register(&driver, kernels);
    gfx1250::Gfx1250 { driver, multicast }.register(kernels);
    kernels.refuse::<ops::WeightOnlyGemm>(
        "gfx1250 has no GEMM for bf16, fp8_row, nvfp4 or int4 weights; use fp8, mxfp8 or mxfp4",
    );
    kernels.refuse::<ops::Fp8Fp4Gemm>(
        "gfx1250 has no GEMM that mixes 1x128 scales with MXFP4; `MxGemm` takes MXFP4 weights and MXFP8 activations",
    );
}
