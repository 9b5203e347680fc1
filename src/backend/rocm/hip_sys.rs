//! Streams of programs that use `hip-runtime-sys`. Its `hipDeviceptr_t` is the pointer that
//! [`View::from_raw`](crate::View::from_raw) takes, so memory needs nothing here.

use hip_runtime_sys::hipStream_t;

use crate::error::require;
use crate::{BackendKind, Device, Result, Stream};

impl Stream {
    /// Queues work on a stream that the program made with `hip-runtime-sys`.
    ///
    /// # Safety
    /// As for [`Stream::from_raw`].
    pub unsafe fn from_hip(device: Device, stream: hipStream_t) -> Result<Self> {
        let id = device.id();
        require!(id.backend == BackendKind::Rocm, "from_hip", "device", "be a ROCm device", device);
        // SAFETY: the caller's promise.
        Ok(unsafe { Self::from_raw(device, stream.cast()) })
    }

    /// The handle as `hip-runtime-sys` takes it, if this is a stream of a ROCm device.
    pub fn as_hip(&self) -> Option<hipStream_t> {
        (self.device().id().backend == BackendKind::Rocm).then(|| self.as_raw().cast())
    }
}
