//! Memory, streams, events, graphs and launches through the HIP runtime.
//!
//! Failures of the calls that destroy things are dropped: they are either reported again by the
//! next call on the device, or mean that the process is ending.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::time::Duration;

use super::ffi::{self, ClusterAttribute, Hip, LaunchConfig, call, hipStreamCaptureMode};
use super::probe::{Runtime, Version, properties, runtime};
use crate::backend::gpu::{GpuDriver, Launch, Modules};
use crate::backend::{Backend, Raw, RawEvent, RawGraph, RawStream, Registry, Transfer};
use crate::{DeviceId, Error, Result};

/// The oldest release that is known to have the launch attribute for clusters.
const CLUSTERS_SINCE: Version = (7, 14);

pub(crate) struct Rocm {
    id: DeviceId,
    runtime: &'static Runtime,
    modules: Modules,
    /// Whether the runtime launches clusters, and the chip is not the A0 stepping, whose multicast
    /// is faulty.
    pub(super) has_multicast: bool,
}

impl Rocm {
    pub fn open(id: DeviceId) -> Result<Self> {
        let runtime = runtime().map_err(|reason| Error::Unavailable { device: id, reason })?;
        let is_a0 = properties(&runtime.hip, id.ordinal as c_int)?.revision == 0;
        let has_multicast = runtime.version >= CLUSTERS_SINCE && !is_a0;
        Ok(Self { id, runtime, modules: Modules::new(super::CODE_OBJECTS), has_multicast })
    }

    /// Runs `action` with this device current. The thread's own device is then put back, since that
    /// is how other libraries remember which one they are on.
    fn with<T>(&self, action: impl FnOnce(&Hip) -> Result<T>) -> Result<T> {
        let (hip, ours, mut theirs) = (&self.runtime.hip, self.id.ordinal as c_int, 0);
        // SAFETY: it only writes the ordinal.
        unsafe { call!(hip, hipGetDevice(&raw mut theirs)) }?;
        let select = |device| match ours == theirs {
            true => Ok(()),
            // SAFETY: it checks the ordinal itself.
            false => unsafe { call!(hip, hipSetDevice(device)) },
        };
        select(ours)?;
        let outcome = action(hip);
        select(theirs).and(outcome)
    }

    /// Runs a call that writes a new handle through its argument.
    fn create<T>(&self, action: impl FnOnce(&Hip, *mut *mut T) -> Result<()>) -> Result<Raw> {
        let mut handle = null_mut();
        self.with(|hip| action(hip, &raw mut handle))?;
        Ok(Raw(handle.expose_provenance()))
    }
}

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

impl Backend for Rocm {
    fn register(self: Arc<Self>, kernels: &mut Registry) {
        super::register(self, kernels);
    }

    fn create_stream(&self) -> Result<RawStream> {
        // SAFETY: it only writes the handle.
        self.create(|hip, stream| unsafe {
            call!(hip, hipStreamCreateWithFlags(stream, ffi::STREAM_NON_BLOCKING))
        })
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        // SAFETY: the caller's promise. Waiting first does not depend on what HIP does with work
        // that is still queued.
        let _ = self.with(|hip| unsafe {
            call!(hip, hipStreamSynchronize(stream.as_ptr().cast()))
                .and(call!(hip, hipStreamDestroy(stream.as_ptr().cast())))
        });
    }

    fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: a `Stream` keeps its handle alive.
        self.with(|hip| unsafe { call!(hip, hipStreamSynchronize(stream.as_ptr().cast())) })
    }

    fn allocate(&self, _: RawStream, bytes: usize) -> Result<usize> {
        // SAFETY: it only writes the address.
        match self.create(|hip, address| unsafe { call!(hip, hipMalloc(address, bytes)) }) {
            Err(Error::Driver { code: ffi::OUT_OF_MEMORY, .. }) => {
                Err(Error::OutOfMemory { device: self.id, bytes })
            }
            outcome => outcome.map(|address| address.0),
        }
    }

    unsafe fn free(&self, _: Option<RawStream>, address: usize, _: usize) {
        // SAFETY: the caller's promise. `hipFree` first waits for every stream of the device.
        let _ = self.with(|hip| unsafe { call!(hip, hipFree(pointer(address))) });
    }

    unsafe fn transfer(&self, on: RawStream, transfer: Transfer<'_>) -> Result<()> {
        let on = on.as_ptr().cast();
        // SAFETY: the caller's promise covers the device ranges, and a source is only read. Copies
        // of host slices are waited for before the borrow ends.
        self.with(|hip| unsafe {
            match transfer {
                Transfer::Upload { from, to } => {
                    let source = from.as_ptr().cast_mut().cast();
                    call!(hip, hipMemcpyHtoDAsync(pointer(to), source, from.len(), on))?;
                    call!(hip, hipStreamSynchronize(on))
                }
                Transfer::Download { from, to } => {
                    call!(
                        hip,
                        hipMemcpyDtoHAsync(to.as_mut_ptr().cast(), pointer(from), to.len(), on)
                    )?;
                    call!(hip, hipStreamSynchronize(on))
                }
                Transfer::OnDevice { from, to, bytes } => {
                    call!(hip, hipMemcpyDtoDAsync(pointer(to), pointer(from), bytes, on))
                }
                Transfer::Fill { byte, to, bytes } => {
                    call!(hip, hipMemsetD8Async(pointer(to), byte, bytes, on))
                }
            }
        })
    }

    fn record_event(&self, on: RawStream) -> Result<RawEvent> {
        // SAFETY: a `Stream` keeps its handle alive, and the event is destroyed only on failure.
        self.create(|hip, event| unsafe {
            call!(hip, hipEventCreate(event))?;
            call!(hip, hipEventRecord(*event, on.as_ptr().cast())).inspect_err(|_| {
                (hip.hipEventDestroy)(*event);
            })
        })
    }

    fn wait_for_event(&self, waiter: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: a `Stream` and an `Event` keep their handles alive.
        self.with(|hip| unsafe {
            call!(hip, hipStreamWaitEvent(waiter.as_ptr().cast(), event.as_ptr().cast(), 0))
        })
    }

    fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: an `Event` keeps its handle alive, and has been recorded.
        self.with(|hip| unsafe {
            call!(hip, hipEventSynchronize(end.as_ptr().cast()))?;
            call!(
                hip,
                hipEventElapsedTime(
                    &raw mut milliseconds,
                    start.as_ptr().cast(),
                    end.as_ptr().cast()
                )
            )
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    unsafe fn destroy_event(&self, event: RawEvent) {
        // SAFETY: the caller's promise.
        let _ = self.with(|hip| unsafe { call!(hip, hipEventDestroy(event.as_ptr().cast())) });
    }

    fn begin_capture(&self, on: RawStream) -> Result<()> {
        // Relaxed, so that work on other streams, such as planning, goes on meanwhile.
        let mode = hipStreamCaptureMode::hipStreamCaptureModeRelaxed;
        // SAFETY: a `Stream` keeps its handle alive.
        self.with(|hip| unsafe { call!(hip, hipStreamBeginCapture(on.as_ptr().cast(), mode)) })
    }

    fn end_capture(&self, on: RawStream) -> Result<RawGraph> {
        let mut graph = null_mut();
        // SAFETY: a `Stream` keeps its handle alive; an executable graph does not need its source.
        self.create(|hip, executable| unsafe {
            call!(hip, hipStreamEndCapture(on.as_ptr().cast(), &raw mut graph))?;
            let outcome = call!(hip, hipGraphInstantiateWithFlags(executable, graph, 0));
            (hip.hipGraphDestroy)(graph);
            outcome
        })
    }

    unsafe fn launch_graph(&self, on: RawStream, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with(|hip| unsafe {
            call!(hip, hipGraphLaunch(graph.as_ptr().cast(), on.as_ptr().cast()))
        })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) {
        // SAFETY: the caller's promise.
        let _ = self.with(|hip| unsafe { call!(hip, hipGraphExecDestroy(graph.as_ptr().cast())) });
    }
}

impl GpuDriver for Rocm {
    fn modules(&self) -> &Modules {
        &self.modules
    }

    fn load_module(&self, image: &'static [u8]) -> Result<Raw> {
        // SAFETY: the image is a whole code object from the build script, and is never freed.
        self.create(|hip, module| unsafe {
            call!(hip, hipModuleLoadData(module, image.as_ptr().cast()))
        })
    }

    /// HIP lets any kernel have all the LDS that there is.
    fn load_function(&self, module: Raw, symbol: &CStr, _: u32) -> Result<Raw> {
        // SAFETY: modules are never unloaded.
        self.create(|hip, function| unsafe {
            call!(hip, hipModuleGetFunction(function, module.as_ptr().cast(), symbol.as_ptr()))
        })
    }

    unsafe fn launch(
        &self,
        on: RawStream,
        function: Raw,
        launch: &Launch,
        params: *const c_void,
        mut size: usize,
    ) -> Result<()> {
        // One packed buffer suits both a kernel that takes the struct and one that takes its fields.
        let [buffer_follows, size_follows, end] = [1, 2, 3].map(ptr::without_provenance_mut);
        let mut packed =
            [buffer_follows, params.cast_mut(), size_follows, (&raw mut size).cast(), end];
        let (function, stream, packed) =
            (function.as_ptr().cast(), on.as_ptr().cast(), packed.as_mut_ptr());
        let &Launch { grid, threads, cluster, shared_bytes, .. } = launch;
        // SAFETY: the caller's promise. The runtime copies the arguments before it returns.
        self.with(|hip| unsafe {
            if cluster == [1; 3] {
                let [x, y, z] = grid;
                return call!(
                    hip,
                    hipModuleLaunchKernel(
                        function,
                        x,
                        y,
                        z,
                        threads,
                        1,
                        1,
                        shared_bytes,
                        stream,
                        null_mut(),
                        packed
                    )
                );
            }
            let (block, mut attribute) = ([threads, 1, 1], ClusterAttribute::new(cluster));
            let attributes = &raw mut attribute;
            let config =
                LaunchConfig { grid, block, shared_bytes, stream, attributes, attribute_count: 1 };
            call!(hip, hipDrvLaunchKernelEx(&raw const config, function, null_mut(), packed))
        })
    }
}
