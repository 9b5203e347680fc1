//! The NVIDIA backend, on the driver API alone.

mod context;
mod driver;
mod probe;
mod sm90;
mod targets;

use std::sync::Arc;

pub(super) use driver::Cuda;
pub(super) use probe::probe;

use self::targets::TensorCores;
use super::Registry;
use super::gpu::{self, CodeObject, GpuDriver};

/// The modules of each target.
static CUBINS: &[&[(&str, &CodeObject)]] = include!(concat!(env!("OUT_DIR"), "/cuda_modules.rs"));

fn register(cuda: Arc<Cuda>, kernels: &mut Registry) {
    let driver: Arc<dyn GpuDriver> = cuda.clone();
    gpu::register(&driver, kernels);
    match cuda.target.tensor_cores {
        TensorCores::Wgmma => sm90::register(cuda, kernels),
    }
}
