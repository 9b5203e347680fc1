//! candle's CUDA stream, and the memory that is used on it.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;

use candle_core::Storage;
use candle_core::cuda::CudaStorageSlice;
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop};

use super::locks::Guard;
use super::memory::{Memory, with_buffer};
use crate::{DeviceId, Error, Result};

pub(super) type Use<'a> = SyncOnDrop<'a>;

/// By default it is the per-thread handle, which means another stream on each thread.
pub(super) struct CandleStream(Arc<CudaStream>);

impl CandleStream {
    pub fn of(device: &candle_core::Device) -> Option<Self> {
        match device {
            candle_core::Device::Cuda(device) => Some(Self(device.cuda_stream())),
            _ => None,
        }
    }

    pub fn handle(&self) -> *mut c_void {
        self.0.cu_stream().cast()
    }

    /// `None` if the storage is on another device.
    pub fn memory<'a>(&'a self, guard: &'a mut Guard<'_>) -> Option<Memory<'a>> {
        match guard {
            Guard::Read(storage) => {
                let Storage::Cuda(storage) = &**storage else { return None };
                with_buffer!(CudaStorageSlice, &storage.slice, |slice| {
                    self.owns(slice).then(|| self.read(slice))
                })
            }
            Guard::Write(storage) => {
                let Storage::Cuda(storage) = &mut **storage else { return None };
                with_buffer!(CudaStorageSlice, &mut storage.slice, |slice| {
                    self.owns(slice).then(|| self.write(slice))
                })
            }
        }
    }

    /// Lends uninitialized memory, which is allocated and freed in stream order like a tensor's.
    pub fn with_scratch(
        &self,
        device: DeviceId,
        bytes: usize,
        action: impl FnOnce(&Memory<'_>) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the host never reads it, and a workspace may hold anything.
        let mut scratch = unsafe { self.0.alloc::<u8>(bytes) }.map_err(|error| match error {
            DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => Error::OutOfMemory { device, bytes },
            DriverError(code) => Error::Driver {
                call: "cuMemAllocAsync",
                code: code as i32,
                message: error.to_string(),
            },
        })?;
        action(&self.write(&mut scratch))
    }

    fn owns<T>(&self, slice: &CudaSlice<T>) -> bool {
        slice.context().cu_ctx() == self.0.context().cu_ctx()
    }

    fn read<'a, T>(&'a self, slice: &'a CudaSlice<T>) -> Memory<'a> {
        memory(slice.num_bytes(), slice.device_ptr(&self.0))
    }

    fn write<'a, T>(&'a self, slice: &'a mut CudaSlice<T>) -> Memory<'a> {
        memory(slice.num_bytes(), slice.device_ptr_mut(&self.0))
    }
}

fn memory(bytes: usize, (address, using): (u64, Use<'_>)) -> Memory<'_> {
    Memory { address: address as usize, bytes, lock: PhantomData, _use: Some(using) }
}
