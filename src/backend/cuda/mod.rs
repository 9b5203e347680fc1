//! The NVIDIA backend, on the driver API alone.

mod built;
mod context;
mod driver;
mod planners;
mod probe;
mod targets;

use std::sync::Arc;

pub(super) use driver::Cuda;
pub(super) use probe::probe;

use super::Registry;
use super::gpu::{self, GpuDriver};

fn register(cuda: Arc<Cuda>, kernels: &mut Registry) {
    let driver: Arc<dyn GpuDriver> = cuda.clone();
    gpu::register(&driver, kernels);
    planners::register(cuda, kernels);
}
