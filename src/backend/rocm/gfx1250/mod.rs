//! Plans and launches the GEMM of `kernels-hip/gfx1250`, for the GEMM ops and for the layer.

mod gemm;
mod launcher;
mod layer;
mod params;
mod select;
mod variants;

use std::sync::Arc;

use crate::backend::gpu::GpuDriver;
use crate::backend::gpu::params::rows::Matrices;
use crate::backend::{Planning, Registry};
use crate::ops::{Gemm, GroupedGemm, KGroupedGemm};

#[derive(Clone)]
pub(super) struct Gfx1250 {
    pub driver: Arc<dyn GpuDriver>,
    /// Whether the device can run the variants that use multicast.
    pub multicast: bool,
}

impl Gfx1250 {
    pub fn register(&self, kernels: &mut Registry) {
        kernels.add_with(self, gemm::plan_mx);
        kernels.add_with(self, gemm::plan_block_fp8::<Gemm>);
        kernels.add_with(self, gemm::plan_block_fp8::<GroupedGemm>);
        kernels.add_with(self, gemm::plan_block_fp8::<KGroupedGemm>);
        kernels.add_with(self, layer::plan);
    }
}

/// The workgroup processors that a plan may use.
fn units(planning: &Planning<'_>) -> usize {
    let present = planning.device.info().compute_units;
    present.min(planning.options.max_compute_units.unwrap_or(present))
}
