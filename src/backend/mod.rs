//! The one trait that a device implements, and the list of implementations.

#[cfg(any(feature = "cuda", feature = "rocm"))]
#[macro_use]
mod gpu;

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod layer;
mod ranking;
mod registry;
#[cfg(feature = "rocm")]
mod rocm;

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use ranking::Ranking;
use registry::WorkspaceLayout;
pub(crate) use registry::{Kernel, Planning, Registry};

use crate::{BackendKind, DeviceInfo, Result, Unusable};

/// The alignment of every allocation and every workspace.
pub(crate) const ALLOCATION_ALIGNMENT: usize = 256;

/// One device's memory, streams and kernels. It names no op: those are in its [`Registry`].
pub(crate) trait Backend: Send + Sync {
    /// Adds a planner for each op that this device runs.
    fn register(self: Arc<Self>, kernels: &mut Registry);

    fn create_stream(&self) -> Result<RawStream>;

    /// # Safety
    /// The stream is not used again. Work that is still queued runs to its end.
    unsafe fn destroy_stream(&self, stream: RawStream);

    fn synchronize(&self, stream: RawStream) -> Result<()>;

    /// Returns the address of `bytes` (not 0) uninitialized bytes, usable in stream order.
    fn allocate(&self, on: RawStream, bytes: usize) -> Result<usize>;

    /// Frees after the work queued on one stream, or on every stream if none is given.
    ///
    /// # Safety
    /// The memory came from `allocate` with this size, and is not used again.
    unsafe fn free(&self, after: Option<RawStream>, address: usize, bytes: usize);

    /// # Safety
    /// Each device range is allocated and not empty, and the destination overlaps nothing in use.
    unsafe fn transfer(&self, on: RawStream, transfer: Transfer<'_>) -> Result<()>;

    fn record_event(&self, on: RawStream) -> Result<RawEvent>;

    fn wait_for_event(&self, waiter: RawStream, event: RawEvent) -> Result<()>;

    /// Waits for `end`.
    fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration>;

    /// # Safety
    /// The event is not used again.
    unsafe fn destroy_event(&self, event: RawEvent);

    fn begin_capture(&self, on: RawStream) -> Result<()>;

    fn end_capture(&self, on: RawStream) -> Result<RawGraph>;

    /// # Safety
    /// All memory that the graph uses is still allocated, and usable on this stream.
    unsafe fn launch_graph(&self, on: RawStream, graph: RawGraph) -> Result<()>;

    /// # Safety
    /// The graph is not launched again. A launch in flight runs to its end.
    unsafe fn destroy_graph(&self, graph: RawGraph);
}

/// A copy or a fill. Those with a host slice are done with it on return.
pub(crate) enum Transfer<'a> {
    Upload { from: &'a [u8], to: usize },
    Download { from: usize, to: &'a mut [u8] },
    OnDevice { from: usize, to: usize, bytes: usize },
    Fill { byte: u8, to: usize, bytes: usize },
}

/// A vendor's opaque handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Raw(pub usize);

pub(crate) use {Raw as RawEvent, Raw as RawGraph, Raw as RawStream};

impl Raw {
    pub fn as_ptr(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// A backend's devices by ordinal, or the reason that it cannot list them.
pub(crate) type Probe = Result<Vec<Result<DeviceInfo, Unusable>>, Unusable>;

pub(crate) fn probe(kind: BackendKind) -> Probe {
    match kind {
        BackendKind::Cpu => Ok(vec![Ok(cpu::info())]),
        #[cfg(feature = "cuda")]
        BackendKind::Cuda => cuda::probe(),
        #[cfg(feature = "rocm")]
        BackendKind::Rocm => rocm::probe(),
        #[cfg(not(all(feature = "cuda", feature = "rocm")))]
        _ => Err(Unusable::FeatureOff),
    }
}

/// Opens a device that [`probe`] found usable.
pub(crate) fn open(info: &DeviceInfo) -> Result<Arc<dyn Backend>> {
    let id = info.id;
    match id.backend {
        BackendKind::Cpu => Ok(Arc::new(cpu::Cpu::new())),
        #[cfg(feature = "cuda")]
        BackendKind::Cuda => Ok(Arc::new(cuda::Cuda::open(info)?)),
        #[cfg(feature = "rocm")]
        BackendKind::Rocm => Ok(Arc::new(rocm::Rocm::open(id)?)),
        #[cfg(not(all(feature = "cuda", feature = "rocm")))]
        _ => Err(crate::Error::Unavailable { device: id, reason: Unusable::FeatureOff }),
    }
}
