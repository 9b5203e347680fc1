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
use crate::{Op, ops};

static CODE_OBJECTS: &[(&str, &CodeObject)] = include!(concat!(env!("OUT_DIR"), "/hip_modules.rs"));

fn register(rocm: Arc<Rocm>, kernels: &mut Registry) {
    let multicast = rocm.has_multicast;
    let driver: Arc<dyn GpuDriver> = rocm;
    gpu::register(&driver, kernels);
    kernels.add(move |op, planning| gfx1250::MxGemmKernel::plan(&driver, multicast, op, planning));
    refuse_block_fp8::<ops::Gemm>(kernels);
    refuse_block_fp8::<ops::GroupedGemm>(kernels);
    refuse_block_fp8::<ops::KGroupedGemm>(kernels);
    kernels.refuse::<ops::WeightOnlyGemm>(
        "gfx1250 has no GEMM for bf16, fp8_row, nvfp4 or int4 weights; use mxfp8 or mxfp4",
    );
    kernels.refuse::<ops::Fp8Fp4Gemm>(
        "gfx1250 has no GEMM with 1x128 scales; `MxGemm` takes MXFP4 weights and MXFP8 activations",
    );
}

fn refuse_block_fp8<O: Op>(kernels: &mut Registry) {
    let reason = "gfx1250 has no block-FP8 GEMM; use MXFP8 or MXFP4 weights, which `MxGemm` takes";
    kernels.refuse::<O>(reason);
}
