//! When device memory is given back.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::stream::Handle;
use crate::{Device, DeviceId};

/// Device memory, freed when the last tensor or graph that holds it is dropped.
pub(crate) struct Allocation {
    pub device: Device,
    pub address: usize,
    pub bytes: usize,
    /// The one stream that may use it, or `None` once it is frozen.
    pub stream: Option<Arc<Handle>>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        let mut release =
            Release { address: self.address, bytes: self.bytes, after: self.stream.take() };
        // The CPU has no captures, and a forked child may have inherited the lock while it was held.
        if self.device.id() == DeviceId::CPU {
            return release.run(self.device);
        }
        let mut state = self.device.releases().lock();
        if state.captures > 0 {
            // By then a borrowed stream may be gone, or its handle may mean another thread's.
            release.after.take_if(|stream| !stream.owned);
            state.deferred.push(release);
        } else {
            release.run(self.device);
        }
    }
}

struct Release {
    address: usize,
    bytes: usize,
    after: Option<Arc<Handle>>,
}

impl Release {
    fn run(self, device: Device) {
        let after = self.after.as_ref().map(|stream| stream.raw);
        // SAFETY: the allocation is gone, so no further work can name this memory, and `after`, if
        // given, is the only stream that was allowed to use it.
        unsafe { device.backend().free(after, self.address, self.bytes) }
    }
}

/// Holds frees back while a graph is being captured: a queued free would become part of the graph,
/// and a wait for the device would break the capture.
#[derive(Default)]
pub(crate) struct Releases(Mutex<State>);

#[derive(Default)]
struct State {
    captures: usize,
    deferred: Vec<Release>,
}

impl Releases {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn pause(&self) {
        self.lock().captures += 1;
    }

    pub fn resume(&self, device: Device) {
        let mut state = self.lock();
        state.captures -= 1;
        if state.captures == 0 {
            state.deferred.drain(..).for_each(|release| release.run(device));
        }
    }
}
