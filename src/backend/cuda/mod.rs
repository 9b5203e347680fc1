//! The NVIDIA backend, on the driver API alone.

mod context;
mod driver;
mod probe;
mod sm90;

use std::sync::Arc;

pub(super) use driver::Cuda;
pub(super) use probe::probe;

use super::Registry;
use super::gpu::{self, CodeObject, GpuDriver};

static CUBINS: &[(&str, &CodeObject)] = include!(concat!(env!("OUT_DIR"), "/cuda_modules.rs"));

fn register(cuda: Arc<Cuda>, kernels: &mut Registry) {
    let driver: Arc<dyn GpuDriver> = cuda.clone();
    gpu::register(&driver, kernels);
    sm90::register(cuda, kernels);
}
