//! Host memory behind the backend trait. Streams have nothing to order, and an event is a time.

use std::alloc::{self, Layout};
use std::ptr::{self, with_exposed_provenance_mut as at};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::{
    ALLOCATION_ALIGNMENT, Backend, RawEvent, RawGraph, RawStream, Registry, Transfer,
};
use crate::format::{e4m3, mx_block};
use crate::{DeviceId, DeviceInfo, Error, Result};

pub(crate) fn info() -> DeviceInfo {
    DeviceInfo {
        id: DeviceId::CPU,
        name: "host processors".to_owned(),
        architecture: std::env::consts::ARCH.to_owned(),
        target: None,
        compute_units: super::pool::threads(),
        memory_bytes: None,
    }
}

pub(crate) struct Cpu {
    opened: Instant,
}

impl Cpu {
    pub fn new() -> Self {
        // A child that was forked while another thread filled a table would wait for it for ever.
        let _ = (e4m3::values(), mx_block::e2m1_pairs(), fearless_simd::Level::new());
        Self { opened: Instant::now() }
    }
}

fn no_graphs<T>() -> Result<T> {
    Err(Error::unsupported("capture", DeviceId::CPU, "it has no launch cost; run the plans again"))
}

impl Backend for Cpu {
    fn register(self: Arc<Self>, kernels: &mut Registry) {
        super::register(kernels);
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream(0))
    }

    unsafe fn destroy_stream(&self, _: RawStream) {}

    fn synchronize(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn allocate(&self, _: RawStream, bytes: usize) -> Result<usize> {
        Layout::from_size_align(bytes, ALLOCATION_ALIGNMENT)
            .ok()
            // SAFETY: callers never ask for 0 bytes.
            .map(|layout| unsafe { alloc::alloc(layout) }.expose_provenance())
            .filter(|&address| address != 0)
            .ok_or(Error::OutOfMemory { device: DeviceId::CPU, bytes })
    }

    unsafe fn free(&self, _: Option<RawStream>, address: usize, bytes: usize) {
        // SAFETY: `allocate` accepted this layout and returned this address.
        unsafe {
            alloc::dealloc(
                at(address),
                Layout::from_size_align_unchecked(bytes, ALLOCATION_ALIGNMENT),
            );
        }
    }

    unsafe fn transfer(&self, _: RawStream, transfer: Transfer<'_>) -> Result<()> {
        // SAFETY: the caller promises allocated ranges that do not overlap.
        unsafe {
            match transfer {
                Transfer::Upload { from, to } => {
                    ptr::copy_nonoverlapping(from.as_ptr(), at(to), from.len())
                }
                Transfer::Download { from, to } => {
                    ptr::copy_nonoverlapping(at(from), to.as_mut_ptr(), to.len())
                }
                Transfer::OnDevice { from, to, bytes } => {
                    ptr::copy_nonoverlapping(at::<u8>(from), at(to), bytes)
                }
                Transfer::Fill { byte, to, bytes } => ptr::write_bytes(at::<u8>(to), byte, bytes),
            }
        }
        Ok(())
    }

    fn record_event(&self, _: RawStream) -> Result<RawEvent> {
        Ok(RawEvent(self.opened.elapsed().as_nanos() as usize))
    }

    fn wait_for_event(&self, _: RawStream, _: RawEvent) -> Result<()> {
        Ok(())
    }

    fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        Ok(Duration::from_nanos(end.0.wrapping_sub(start.0) as u64))
    }

    unsafe fn destroy_event(&self, _: RawEvent) {}

    fn begin_capture(&self, _: RawStream) -> Result<()> {
        no_graphs()
    }

    fn end_capture(&self, _: RawStream) -> Result<RawGraph> {
        no_graphs()
    }

    unsafe fn launch_graph(&self, _: RawStream, _: RawGraph) -> Result<()> {
        no_graphs()
    }

    unsafe fn destroy_graph(&self, _: RawGraph) {}
}
