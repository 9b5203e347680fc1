//! Ordered queues of work, and the memory that belongs to them.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{ALLOCATION_ALIGNMENT, RawEvent, RawStream, Transfer};
use crate::bind::Binder;
use crate::error::require;
use crate::tensor::{Allocation, Operand};
use crate::{DType, Device, Element, Error, Frozen, Result, Tensor, View, ViewMut};

/// A queue of work on one device. On a GPU, calls return before their work is done unless they say
/// otherwise; on the CPU, work is done when the call returns.
///
/// A stream can move to another thread but cannot be shared: give each thread its own.
///
/// ```compile_fail,E0277
/// fn shared<T: Sync>() {}
/// shared::<moekit::Stream>();
/// ```
pub struct Stream {
    pub(crate) handle: Arc<Handle>,
    /// While a graph is being captured, the memory that it has to keep alive.
    pub(crate) captured: RefCell<Option<Vec<Arc<Allocation>>>>,
    /// Whether the plan that is queueing its kernels allows programmatic dependent launch.
    pub(crate) pdl: Cell<bool>,
    should_stop: Option<Box<dyn Fn() -> bool + Send>>,
}

/// The vendor's stream, which lives as long as any memory that will be freed on it.
pub(crate) struct Handle {
    pub device: Device,
    pub raw: RawStream,
    pub owned: bool,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: `Stream::create` made it, and this was its last holder.
            unsafe { self.device.backend().destroy_stream(self.raw) }
        }
    }
}

impl Stream {
    pub(crate) fn create(device: Device) -> Result<Self> {
        Ok(Self::wrap(Handle { device, raw: device.backend().create_stream()?, owned: true }))
    }

    /// Queues work on another library's `CUstream` or `hipStream_t`. Null is the default stream.
    ///
    /// # Safety
    /// `handle` must be a stream of `device` (for CUDA, in its primary context), and must outlive
    /// the result and every tensor and graph made with it. If it is the per-thread handle, all of
    /// those must stay on this thread.
    ///
    /// moekit does not see a capture that another library begins. During one, only run plans, copy
    /// and fill on the stream, make or drop no tensor of the device, and keep what the graph uses
    /// alive for as long as it is replayed.
    pub unsafe fn from_raw(device: Device, handle: *mut c_void) -> Self {
        Self::wrap(Handle { device, raw: RawStream(handle.expose_provenance()), owned: false })
    }

    fn wrap(handle: Handle) -> Self {
        Self {
            handle: Arc::new(handle),
            captured: RefCell::new(None),
            pdl: Cell::new(true),
            should_stop: None,
        }
    }

    /// Lets `should_stop` end the ops that run on this stream on the CPU. Once it returns true, the
    /// op returns [`Error::Interrupted`]. A GPU never calls it, because its ops are only queued.
    ///
    /// It is called on the thread that called [`Plan::run`](crate::Plan::run), before each piece of
    /// work that this thread takes. A piece lasts from microseconds to tens of milliseconds, so a
    /// check that is slow should keep a clock and skip most calls.
    ///
    /// ```
    /// use std::time::{Duration, Instant};
    /// use moekit::{Device, DeviceId};
    ///
    /// let deadline = Instant::now() + Duration::from_secs(10);
    /// let stream = Device::open(DeviceId::CPU)?.stream()?;
    /// let stream = stream.interruptible(move || Instant::now() > deadline);
    /// # Ok::<(), moekit::Error>(())
    /// ```
    #[must_use]
    pub fn interruptible(mut self, should_stop: impl Fn() -> bool + Send + 'static) -> Self {
        self.should_stop = Some(Box::new(should_stop));
        self
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.should_stop.as_ref().is_some_and(|should_stop| should_stop())
    }

    /// The vendor's handle, for queueing another library's work in order with this one's.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().as_ptr()
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.handle.device
    }

    pub(crate) fn raw(&self) -> RawStream {
        self.handle.raw
    }

    /// Allocates a tensor of zero bytes.
    pub fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let mut tensor = self.allocate("zeros", dtype, shape)?;
        self.fill(tensor.whole_bytes()?, 0)?;
        Ok(tensor)
    }

    /// Allocates scratch memory for plans that need up to `bytes` of it. What it holds is
    /// unspecified.
    pub fn workspace(&self, bytes: usize) -> Result<Tensor> {
        self.zeros(DType::U8, &[bytes])
    }

    /// Copies `values` into a new tensor. It is done with the slice when it returns.
    pub fn upload<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<Tensor> {
        self.upload_bytes(bytemuck::cast_slice(values), T::DTYPE, shape)
    }

    /// Like [`Stream::upload`], for any element type.
    pub fn upload_bytes(&self, bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        const OP: &str = "upload";
        let needed = Operand::dense(OP, 0, dtype, shape)?.bytes();
        let fills = bytes.len() == needed;
        require!(fills, OP, "data", "be the {needed} bytes of {dtype:?} {shape:?}", bytes.len());
        let mut tensor = self.allocate(OP, dtype, shape)?;
        self.write_bytes(tensor.whole_bytes()?, bytes)?;
        Ok(tensor)
    }

    /// Overwrites a contiguous view. It is done with the slice when it returns.
    pub fn write<T: Element>(&self, to: ViewMut<'_>, values: &[T]) -> Result<()> {
        let dtype = T::DTYPE;
        require!(to.0.dtype() == dtype, "write", "to", "be {dtype:?}", to.0.dtype());
        self.write_bytes(to, bytemuck::cast_slice(values))
    }

    /// Like [`Stream::write`], for any element type.
    pub fn write_bytes(&self, to: ViewMut<'_>, bytes: &[u8]) -> Result<()> {
        const OP: &str = "write";
        self.refuse_capture(OP)?;
        let to = Binder::new(OP, self).whole_bytes("to", to.0)?;
        let needed = to.bytes();
        require!(bytes.len() == needed, OP, "data", "be {needed} bytes", bytes.len());
        // SAFETY: `whole_bytes` checked the exclusive view, and the sizes are equal.
        unsafe { self.transfer(needed, Transfer::Upload { from: bytes, to: to.address }) }
    }

    /// Waits for the stream and copies a contiguous view to the host.
    pub fn download<T: Element>(&self, from: View<'_>) -> Result<Vec<T>> {
        let dtype = T::DTYPE;
        require!(from.dtype() == dtype, "download", "from", "be {dtype:?}", from.dtype());
        self.download_as(from)
    }

    /// Like [`Stream::download`], for any element type.
    pub fn download_bytes(&self, from: View<'_>) -> Result<Vec<u8>> {
        self.download_as(from)
    }

    fn download_as<T: Element>(&self, from: View<'_>) -> Result<Vec<T>> {
        const OP: &str = "download";
        self.refuse_capture(OP)?;
        let from = Binder::new(OP, self).whole_bytes("from", from)?;
        let bytes = from.bytes();
        let mut values = bytemuck::try_zeroed_vec::<T>(bytes / size_of::<T>())
            .map_err(|()| Error::OutOfMemory { device: crate::DeviceId::CPU, bytes })?;
        let to = bytemuck::cast_slice_mut(&mut values);
        // SAFETY: `whole_bytes` checked the view, and `to` is no longer than it.
        unsafe { self.transfer(bytes, Transfer::Download { from: from.address, to }) }?;
        Ok(values)
    }

    /// Copies between two contiguous views of the same type and shape.
    pub fn copy(&self, to: ViewMut<'_>, from: View<'_>) -> Result<()> {
        const OP: &str = "copy";
        let (dtype, shape) = (from.dtype(), from.shape());
        let alike = to.0.dtype() == dtype && to.0.shape() == shape;
        require!(alike, OP, "to", "be {dtype:?} {shape:?}", to.0);
        let mut binder = Binder::new(OP, self);
        let (to, from) = (binder.whole_bytes("to", to.0)?, binder.whole_bytes("from", from)?);
        let bytes = to.bytes();
        let transfer = Transfer::OnDevice { from: from.address, to: to.address, bytes };
        // SAFETY: `whole_bytes` checked both views, which are of one size; `to` is exclusive.
        unsafe { self.transfer(bytes, transfer) }
    }

    /// Sets every byte of a contiguous view.
    pub fn fill(&self, to: ViewMut<'_>, byte: u8) -> Result<()> {
        let to = Binder::new("fill", self).whole_bytes("to", to.0)?;
        let bytes = to.bytes();
        // SAFETY: `whole_bytes` checked the exclusive view.
        unsafe { self.transfer(bytes, Transfer::Fill { byte, to: to.address, bytes }) }
    }

    /// Waits until all queued work is done, and reports a failure of any of it.
    pub fn synchronize(&self) -> Result<()> {
        self.refuse_capture("synchronize")?;
        self.device().backend().synchronize(self.raw())
    }

    /// Measures, on the device's clock, the work that `queue` puts on this stream, and waits for it.
    pub fn time(&self, queue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        self.refuse_capture("time")?;
        let start = Event::record(self)?;
        queue()?;
        Event::record(self)?.since(&start)
    }

    /// Makes a tensor read-only and usable on every stream of the device. Waits for this stream.
    pub fn freeze(&self, mut tensor: Tensor) -> Result<Frozen> {
        let allocation = self.sole_owner("freeze", &mut tensor)?;
        self.synchronize()?;
        allocation.stream = None;
        Ok(Frozen(Arc::new(tensor)))
    }

    /// Gives a tensor to another stream of the device, whose later work waits for the work queued
    /// here so far. The host does not wait.
    pub fn hand_over(&self, tensor: &mut Tensor, to: &Stream) -> Result<()> {
        const OP: &str = "hand_over";
        let device = self.device().id();
        require!(to.device().id() == device, OP, "to", "be a stream of {device}", to);
        to.refuse_capture(OP)?;
        let allocation = self.sole_owner(OP, tensor)?;
        let done = Event::record(self)?;
        self.device().backend().wait_for_event(to.raw(), done.raw)?;
        allocation.stream = Some(Arc::clone(&to.handle));
        Ok(())
    }

    fn sole_owner<'t>(
        &self,
        op: &'static str,
        tensor: &'t mut Tensor,
    ) -> Result<&'t mut Allocation> {
        self.refuse_capture(op)?;
        Binder::new(op, self).admit("tensor", &tensor.view())?;
        Arc::get_mut(&mut tensor.allocation).ok_or_else(|| {
            Error::invalid(op, "tensor", "not be used by a graph", format_args!("one that is"))
        })
    }

    pub(crate) fn refuse_capture(&self, op: &'static str) -> Result<()> {
        let idle = self.captured.borrow().is_none();
        require!(idle, op, "stream", "not be capturing a graph", format_args!("one that is"));
        Ok(())
    }

    /// The caller initializes the memory before anyone else sees it.
    fn allocate(&self, op: &'static str, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.refuse_capture(op)?;
        let mut operand = Operand::dense(op, ALLOCATION_ALIGNMENT, dtype, shape)?;
        let (device, bytes) = (self.device(), operand.bytes());
        if bytes > 0 {
            operand.address = device.backend().allocate(self.raw(), bytes)?;
        }
        let stream = Some(Arc::clone(&self.handle));
        let allocation = Arc::new(Allocation { device, address: operand.address, bytes, stream });
        Ok(Tensor { allocation, operand })
    }

    /// # Safety
    /// As for [`Backend::transfer`](crate::backend::Backend::transfer), unless `bytes` is 0.
    unsafe fn transfer(&self, bytes: usize, transfer: Transfer<'_>) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.device().backend().transfer(self.raw(), transfer) }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:?} on {})", self.as_raw(), self.device().id())
    }
}

pub(crate) struct Event {
    device: Device,
    raw: RawEvent,
}

impl Event {
    /// Waits for this event.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        self.device.backend().elapsed(start.raw, self.raw)
    }

    pub fn record(stream: &Stream) -> Result<Self> {
        let device = stream.device();
        Ok(Self { device, raw: device.backend().record_event(stream.raw())? })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `record` made it, and nothing else holds it.
        unsafe { self.device.backend().destroy_event(self.raw) }
    }
}
