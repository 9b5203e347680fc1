//! Planners of the kernels in `kernels-cuda`. Each offers what the device's target has.

mod backward;
mod gemm;
mod layer;
mod params;
mod pipeline;
mod router;
mod variants;

use std::sync::{Arc, OnceLock};

use self::backward::GatherKernel;
use self::gemm::{fp8::GemmKernel, mixed::MixedKernel};
use self::params::gemm::GemmParams;
use self::pipeline::cost::{CROWDED_CLOCKS, L2_RATE, Load, MEMORY_SHARE, Machine, START_CLOCKS};
use self::pipeline::tma::Boxes;
use self::router::RouterKernel;
use self::variants::{MAX_CLUSTER, SharedMemory, THREADS, VARIANTS};
use super::Cuda;
use super::targets::TensorCores;
use crate::backend::gpu::params::groups::GroupTable;
use crate::backend::gpu::params::mx_convert::MxPlane;
use crate::backend::gpu::params::router::ChoiceParams;
use crate::backend::gpu::params::rows::{Integers, Matrices, Tiling};
use crate::backend::gpu::params::swiglu::Formula;
use crate::backend::gpu::{Entry, GpuDriver, Launch};
use crate::backend::{Planning, Registry};
use crate::{Result, ops};

pub(super) fn register(cuda: Arc<Cuda>, kernels: &mut Registry) {
    let nvidia = Arc::new(Nvidia { driver: cuda.clone(), cuda, clusters: OnceLock::new() });
    kernels.add_with(&nvidia, GemmKernel::plan::<ops::Gemm>);
    kernels.add_with(&nvidia, GemmKernel::plan::<ops::GroupedGemm>);
    kernels.add_with(&nvidia, GemmKernel::plan::<ops::KGroupedGemm>);
    kernels.add_with(&nvidia, MixedKernel::plan::<ops::MxGemm>);
    kernels.add_with(&nvidia, MixedKernel::plan::<ops::Fp8Fp4Gemm>);
    kernels.add_with(&nvidia, MixedKernel::plan::<ops::WeightOnlyGemm>);
    kernels.add_with(&nvidia, |nvidia, op, planning| RouterKernel::plan(nvidia, op, planning));
    kernels.add_with(&nvidia, |nvidia, op, planning| GatherKernel::plan(nvidia, op, planning));
    kernels.add(move |op, planning| layer::plan(&nvidia, op, planning));
}

/// What the planners of one device share.
pub struct Nvidia {
    cuda: Arc<Cuda>,
    driver: Arc<dyn GpuDriver>,
    /// How many clusters of each size run at once.
    clusters: OnceLock<[usize; MAX_CLUSTER + 1]>,
}

impl Nvidia {
    /// Each variant has a module of its own.
    fn load<P>(&self, symbol: &str, shared: SharedMemory) -> Result<Entry<P>> {
        Entry::load_with_shared(&self.driver, symbol, symbol, shared.bytes as u32)
    }

    /// The part of the device that a plan may use.
    fn machine(&self, planning: &Planning<'_>) -> Result<Machine> {
        let all = planning.device.info().compute_units;
        let clusters = match self.clusters.get() {
            Some(known) => known,
            None => {
                let measured = self.count_clusters(all)?;
                self.clusters.get_or_init(|| measured)
            }
        };
        let units = planning.options.max_compute_units.map_or(all, |limit| limit.min(all));
        Ok(Machine {
            tensor_cores: self.cuda.target.tensor_cores,
            clusters: std::array::from_fn(|size| clusters[size].min(units / size.max(1))),
            memory_rate: MEMORY_SHARE * self.cuda.peak_bandwidth,
            is_whole: units == all,
            may_split_k: !planning.options.batch_invariant,
        })
    }

    /// Every variant that forms clusters fills a multiprocessor, so any can stand for all.
    fn count_clusters(&self, units: usize) -> Result<[usize; MAX_CLUSTER + 1]> {
        let mut clusters = [units; MAX_CLUSTER + 1];
        if self.cuda.target.tensor_cores != TensorCores::Wgmma {
            return Ok(clusters);
        }
        let entry = self.load::<GemmParams>(&VARIANTS[0].symbol(), VARIANTS[0].shared())?;
        for (size, count) in clusters.iter_mut().enumerate().skip(2) {
            *count = self
                .cuda
                .resident_clusters(entry.function(), &launch(VARIANTS[0].shared(), 1, size))?;
        }
        Ok(clusters)
    }
}

fn launch(shared: SharedMemory, clusters: usize, cluster_size: usize) -> Launch {
    Launch {
        cluster: [cluster_size as u32, 1, 1],
        shared_bytes: shared.bytes as u32,
        ..Launch::new((clusters * cluster_size) as u32, THREADS)
    }
}
