//! Memory, streams, events, graphs and launches through the CUDA driver.
//!
//! Failures of the calls that destroy things are dropped: they are either reported again by the
//! next call on the device, or mean that the process is ending.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::result;
use cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUlaunchAttributeID as AttributeId, CUresult,
};

use super::built::Built;
use super::context::{Context, call, check};
use super::targets::Target;
use crate::backend::gpu::{GpuDriver, Launch, Modules};
use crate::backend::{Backend, Raw, RawEvent, RawGraph, RawStream, Registry, Transfer};
use crate::{DeviceId, DeviceInfo, Error, Result};

pub(crate) struct Cuda {
    id: DeviceId,
    pub(super) target: &'static Target,
    context: Context,
    /// Whether it can allocate in stream order. Many virtual GPUs cannot.
    has_pools: bool,
    /// Of its memory, in bytes a second.
    pub(super) peak_bandwidth: f64,
    modules: Modules,
}

impl Cuda {
    pub fn open(info: &DeviceInfo) -> Result<Self> {
        let built = info.target.as_ref().and_then(|target| Built::named(&target.name));
        let (built, id) = (built.expect("`probe` chose one"), info.id);
        let mut device = 0;
        // SAFETY: `probe` initialized the driver, and the call only writes its first argument.
        unsafe { call!(cuDeviceGet(&raw mut device, id.ordinal as i32)) }?;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: likewise.
            unsafe { call!(cuDeviceGetAttribute(&raw mut value, which, device)) }.map(|()| value)
        };
        let has_pools = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        let kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        let bits = attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
        // Each wire moves two bits in a clock. The planner divides by this, so it is never 0.
        let peak_bandwidth = (2e3 * f64::from(kilohertz) * f64::from(bits) / 8.0).max(1e10);
        let (context, modules) = (Context::retain(device)?, Modules::new(built.modules));
        Ok(Self { id, target: built.target(), context, has_pools, peak_bandwidth, modules })
    }

    /// How many clusters of a launch run at once. A cluster cannot span two of the chip's GPCs, so
    /// this may be less than the multiprocessors allow, or none on a small part of a GPU.
    pub fn resident_clusters(&self, function: Raw, launch: &Launch) -> Result<usize> {
        let (mut clusters, mut attributes) = (0, attributes(launch, false));
        let config = config(launch, RawStream(0), &mut attributes);
        // SAFETY: functions are never unloaded, and the call only writes the count.
        self.with(|| unsafe {
            match sys::cuOccupancyMaxActiveClusters(
                &raw mut clusters,
                cast(function),
                &raw const config,
            ) {
                CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE => Ok(0),
                code => check("cuOccupancyMaxActiveClusters", code).map(|()| clusters as usize),
            }
        })
    }

    /// Runs `action` with the context current.
    pub fn with<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let _entered = self.context.enter()?;
        action()
    }

    /// Runs a call that writes a new handle through its argument.
    fn create<T>(&self, action: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<Raw> {
        let mut handle = null_mut();
        self.with(|| action(&raw mut handle))?;
        Ok(Raw(handle.expose_provenance()))
    }
}

fn attributes(launch: &Launch, pdl: bool) -> [sys::CUlaunchAttribute; 2] {
    // SAFETY: these are C structs, for which zero is valid: attribute 0 is "ignore".
    let [mut dependent, mut cluster]: [sys::CUlaunchAttribute; 2] = unsafe { std::mem::zeroed() };
    dependent.id = AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    dependent.value.programmaticStreamSerializationAllowed = pdl.into();
    cluster.id = AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim.x = launch.cluster[0];
    cluster.value.clusterDim.y = launch.cluster[1];
    cluster.value.clusterDim.z = launch.cluster[2];
    [dependent, cluster]
}

/// The result points into `attributes`.
fn config(
    launch: &Launch,
    on: RawStream,
    attributes: &mut [sys::CUlaunchAttribute; 2],
) -> sys::CUlaunchConfig {
    sys::CUlaunchConfig {
        gridDimX: launch.grid[0],
        gridDimY: launch.grid[1],
        gridDimZ: launch.grid[2],
        blockDimX: launch.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: launch.shared_bytes,
        hStream: cast(on),
        attrs: attributes.as_mut_ptr(),
        numAttrs: if launch.cluster == [1; 3] { 1 } else { 2 },
    }
}

fn cast<T>(handle: Raw) -> *mut T {
    handle.as_ptr().cast()
}

impl Backend for Cuda {
    fn register(self: Arc<Self>, kernels: &mut Registry) {
        super::register(self, kernels);
    }

    fn create_stream(&self) -> Result<RawStream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it only writes the handle.
        self.create(|stream| unsafe { call!(cuStreamCreate(stream, flags)) })
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        // SAFETY: the caller's promise.
        let _ = self.with(|| unsafe { call!(cuStreamDestroy_v2(cast(stream))) });
    }

    fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: a `Stream` keeps its handle alive.
        self.with(|| unsafe { call!(cuStreamSynchronize(cast(stream))) })
    }

    fn allocate(&self, on: RawStream, bytes: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: a `Stream` keeps its handle alive, and either call only writes the address.
        let outcome = self.with(|| unsafe {
            match self.has_pools {
                true => call!(cuMemAllocAsync(&raw mut address, bytes, cast(on))),
                false => call!(cuMemAlloc_v2(&raw mut address, bytes)),
            }
        });
        match outcome {
            Err(Error::Driver { code, .. })
                if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as i32 =>
            {
                Err(Error::OutOfMemory { device: self.id, bytes })
            }
            outcome => outcome.map(|()| address as usize),
        }
    }

    unsafe fn free(&self, after: Option<RawStream>, address: usize, _: usize) {
        // SAFETY: the caller's promise. `cuMemFree` need not wait, hence the synchronize.
        let _ = self.with(|| unsafe {
            match after.filter(|_| self.has_pools) {
                Some(stream) => call!(cuMemFreeAsync(address as u64, cast(stream))),
                None => {
                    call!(cuCtxSynchronize()).and_then(|()| call!(cuMemFree_v2(address as u64)))
                }
            }
        });
    }

    unsafe fn transfer(&self, on: RawStream, transfer: Transfer<'_>) -> Result<()> {
        let stream = cast(on);
        // SAFETY: the caller's promise covers the device ranges. Host slices may be pinned, which
        // makes a copy truly asynchronous, so both directions wait before the borrow ends.
        self.with(|| unsafe {
            match transfer {
                Transfer::Upload { from, to } => {
                    let (bytes, from) = (from.len(), from.as_ptr().cast());
                    call!(cuMemcpyHtoDAsync_v2(to as u64, from, bytes, stream))?;
                    call!(cuStreamSynchronize(stream))
                }
                Transfer::Download { from, to } => {
                    let (bytes, to) = (to.len(), to.as_mut_ptr().cast());
                    call!(cuMemcpyDtoHAsync_v2(to, from as u64, bytes, stream))?;
                    call!(cuStreamSynchronize(stream))
                }
                Transfer::OnDevice { from, to, bytes } => {
                    call!(cuMemcpyDtoDAsync_v2(to as u64, from as u64, bytes, stream))
                }
                Transfer::Fill { byte, to, bytes } => {
                    call!(cuMemsetD8Async(to as u64, byte, bytes, stream))
                }
            }
        })
    }

    fn record_event(&self, on: RawStream) -> Result<RawEvent> {
        // SAFETY: a `Stream` keeps its handle alive, and the event is destroyed only on failure.
        self.create(|event| unsafe {
            call!(cuEventCreate(event, 0))?;
            call!(cuEventRecord(*event, cast(on))).inspect_err(|_| {
                sys::cuEventDestroy_v2(*event);
            })
        })
    }

    fn wait_for_event(&self, waiter: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: a `Stream` and an `Event` keep their handles alive.
        self.with(|| unsafe { call!(cuStreamWaitEvent(cast(waiter), cast(event), 0)) })
    }

    fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: an `Event` keeps its handle alive, and has been recorded.
        self.with(|| unsafe {
            call!(cuEventSynchronize(cast(end)))?;
            let outcome = result::event::elapsed(cast(start), cast(end));
            outcome
                .map(|ms| milliseconds = ms)
                .or_else(|error| check("cuEventElapsedTime", error.0))
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    unsafe fn destroy_event(&self, event: RawEvent) {
        // SAFETY: the caller's promise.
        let _ = self.with(|| unsafe { call!(cuEventDestroy_v2(cast(event))) });
    }

    fn begin_capture(&self, on: RawStream) -> Result<()> {
        // Relaxed, so that work on other streams, such as planning, goes on meanwhile.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: a `Stream` keeps its handle alive.
        self.with(|| unsafe { call!(cuStreamBeginCapture_v2(cast(on), mode)) })
    }

    fn end_capture(&self, on: RawStream) -> Result<RawGraph> {
        let mut graph = null_mut();
        // SAFETY: a `Stream` keeps its handle alive; an executable graph does not need its source.
        self.create(|executable| unsafe {
            call!(cuStreamEndCapture(cast(on), &raw mut graph))?;
            let outcome = call!(cuGraphInstantiateWithFlags(executable, graph, 0));
            sys::cuGraphDestroy(graph);
            outcome
        })
    }

    unsafe fn launch_graph(&self, on: RawStream, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with(|| unsafe { call!(cuGraphLaunch(cast(graph), cast(on))) })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) {
        // SAFETY: the caller's promise.
        let _ = self.with(|| unsafe { call!(cuGraphExecDestroy(cast(graph))) });
    }
}

impl GpuDriver for Cuda {
    fn modules(&self) -> &Modules {
        &self.modules
    }

    fn load_module(&self, image: &'static [u8]) -> Result<Raw> {
        // SAFETY: the image is a whole cubin or fatbin from the build script, and `CodeObject` aligns it.
        self.create(|module| unsafe { call!(cuModuleLoadData(module, image.as_ptr().cast())) })
    }

    fn load_function(&self, module: Raw, symbol: &CStr, shared_bytes: u32) -> Result<Raw> {
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: modules are never unloaded. Looking a function up also ends its lazy loading.
        self.create(|function| unsafe {
            call!(cuModuleGetFunction(function, cast(module), symbol.as_ptr()))?;
            call!(cuFuncSetAttribute(*function, limit, shared_bytes as i32))
        })
    }

    unsafe fn launch(
        &self,
        on: RawStream,
        function: Raw,
        launch: &Launch,
        params: *const c_void,
        _: usize,
    ) -> Result<()> {
        let mut attributes = attributes(launch, launch.pdl && self.target.pdl);
        let config = config(launch, on, &mut attributes);
        let mut arguments = [params.cast_mut()];
        // SAFETY: the caller's promise. The driver copies the argument before it returns.
        self.with(|| unsafe {
            call!(cuLaunchKernelEx(
                &raw const config,
                cast(function),
                arguments.as_mut_ptr(),
                null_mut()
            ))
        })
    }
}
