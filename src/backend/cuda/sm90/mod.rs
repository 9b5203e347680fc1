//! Planners of the kernels in `kernels-cuda/sm90`.

mod cost;
mod describe;
mod direct_experts;
mod direct_gemm;
mod fp8_experts;
mod fused;
mod gemm;
mod launcher;
mod mx_experts;
mod mx_gemm;
mod mx_launcher;
mod params;
mod preparation;
mod prepare;
mod select;
mod tensor_map;
mod variants;

use std::sync::{Arc, OnceLock};

use self::params::GemmParams;
use self::select::Machine;
use self::variants::{MAX_CLUSTER, SharedMemory, THREADS, VARIANTS};
use super::Cuda;
use crate::backend::gpu::params::groups::GroupTable;
use crate::backend::gpu::params::mx_convert::MxPlane;
use crate::backend::gpu::params::rows::{Integers, Matrices, Tiling};
use crate::backend::gpu::{Entry, GpuDriver, Launch};
use crate::backend::layer::Layer;
use crate::backend::{Planning, Registry};
use crate::ops::gemm::GemmOp;
use crate::{Result, ops};

pub(super) fn register(cuda: Arc<Cuda>, kernels: &mut Registry) {
    let hopper = Arc::new(Hopper { driver: cuda.clone(), cuda, clusters: OnceLock::new() });
    hopper.add_gemm::<ops::Gemm>(kernels);
    hopper.add_gemm::<ops::GroupedGemm>(kernels);
    hopper.add_gemm::<ops::KGroupedGemm>(kernels);
    mx_gemm::register(&hopper, kernels);
    kernels.add(move |op, planning| Layer::plan(op, planning, Some(&hopper)));
}

/// What the planners of one device share.
struct Hopper {
    cuda: Arc<Cuda>,
    driver: Arc<dyn GpuDriver>,
    /// How many clusters of each size run at once.
    clusters: OnceLock<[usize; MAX_CLUSTER + 1]>,
}

impl Hopper {
    fn add_gemm<O: GemmOp>(self: &Arc<Self>, kernels: &mut Registry) {
        let hopper = Arc::clone(self);
        kernels.add(move |op: &O, planning| {
            gemm::GemmKernel::plan::<O>(&hopper, op.problem(), planning)
        });
    }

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
            clusters: std::array::from_fn(|size| clusters[size].min(units / size.max(1))),
            is_whole: units == all,
            may_split_k: !planning.options.batch_invariant,
        })
    }

    /// Every variant that forms clusters fills a multiprocessor, so any can stand for all.
    fn count_clusters(&self, units: usize) -> Result<[usize; MAX_CLUSTER + 1]> {
        let entry = self.load::<GemmParams>(&VARIANTS[0].symbol(), VARIANTS[0].shared())?;
        let mut clusters = [units; MAX_CLUSTER + 1];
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
