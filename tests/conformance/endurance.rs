//! Cases that watch the memory of the whole process and device, and so run with no other beside them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use moekit::conformance::threads::SharedCalls;
use moekit::conformance::{Case, Outcome, Rig};
use moekit::{BackendKind, Error, Tensor};

const ROUNDS: usize = 4;
const CALLS_IN_A_ROUND: usize = 2500;

pub fn cases() -> Vec<Case> {
    vec![
        Case::model_sized("endurance::no_growth", no_growth),
        Case::model_sized("endurance::full_device", full_device)
            .skipped_on(BackendKind::Cpu, "the operating system ends a process that fills it"),
    ]
}

static HEAP_BYTES: AtomicIsize = AtomicIsize::new(0);

struct CountingHeap;

#[global_allocator]
static HEAP: CountingHeap = CountingHeap;

// SAFETY: `System` does all of the work.
unsafe impl GlobalAlloc for CountingHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        counted(unsafe { System.alloc(layout) }, layout)
    }

    /// Unlike the default, this leaves a large allocation's pages untouched.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        counted(unsafe { System.alloc_zeroed(layout) }, layout)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn counted(memory: *mut u8, layout: Layout) -> *mut u8 {
    if !memory.is_null() {
        HEAP_BYTES.fetch_add(layout.size() as isize, Relaxed);
    }
    memory
}

/// Allocates until not even a MiB is left.
fn exhaust(rig: &Rig) -> Outcome<Vec<Tensor>> {
    let (mut held, mut bytes) = (Vec::new(), 1usize << 32);
    rig.stream.synchronize()?;
    while bytes >= 1 << 20 {
        match rig.stream.workspace(bytes) {
            Ok(tensor) => held.push(tensor),
            Err(Error::OutOfMemory { .. }) => bytes /= 2,
            Err(other) => return Err(other.into()),
        }
    }
    Ok(held)
}

/// The bytes in use on the heap, and minus those that are free on a GPU.
fn memory_in_use(rig: &Rig) -> Outcome<[isize; 2]> {
    let free = match rig.device.id().backend {
        BackendKind::Cpu => 0,
        _ => exhaust(rig)?.iter().map(|tensor| tensor.shape()[0] as isize).sum(),
    };
    rig.stream.synchronize()?;
    Ok([HEAP_BYTES.load(Relaxed), -free])
}

/// A cache may grow in some rounds, but a leak grows in every one.
fn no_growth(rig: &Rig) -> Outcome {
    let shared = SharedCalls::new(rig)?;
    let mut levels = Vec::with_capacity(ROUNDS + 1);
    levels.push(memory_in_use(rig)?);
    for round in 0..ROUNDS {
        shared.mix(CALLS_IN_A_ROUND, round * CALLS_IN_A_ROUND)?;
        levels.push(memory_in_use(rig)?);
    }
    for (index, place) in ["the heap", "the device"].into_iter().enumerate() {
        let growth: Vec<_> = levels.windows(2).map(|two| two[1][index] - two[0][index]).collect();
        if growth.iter().all(|&bytes| bytes > 0) {
            return Err(format!("{place} grew in every round, by {growth:?} bytes").into());
        }
    }
    Ok(())
}

fn full_device(rig: &Rig) -> Outcome {
    let shared = SharedCalls::new(rig)?;
    drop(exhaust(rig)?);
    rig.stream.synchronize()?;
    shared.mix(CALLS_IN_A_ROUND, 0)
}
