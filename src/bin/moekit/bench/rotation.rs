//! Runs take turns on copies of small operands, so that none is found in a cache.

use std::time::Duration;

use anyhow::{Result, ensure};
use moekit::{BackendKind, Device};
use sysinfo::System;

/// A problem is run this many times, or fewer if that takes this long.
const TIMING: (u32, Duration) = (101, Duration::from_secs(2));
const ROTATED_BYTES: f64 = 512e6;

/// How many sets of operands of this size take turns.
pub fn copies(bytes: f64) -> usize {
    ((ROTATED_BYTES / bytes) as usize).clamp(1, TIMING.0 as usize)
}

/// How many runs to time, given the first one's time.
pub fn runs(first: Duration) -> u32 {
    (TIMING.1.div_duration_f64(first) as u32).clamp(1, TIMING.0)
}

/// Refuses a problem that needs more bytes than there are.
pub fn check_memory(device: Device, on_device: f64, mut on_host: f64) -> Result<()> {
    if device.id().backend == BackendKind::Cpu {
        on_host += on_device;
    }
    let mut system = System::new();
    system.refresh_memory();
    let limit = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    let host = Some(system.available_memory().min(limit) as usize).filter(|&bytes| bytes > 0);
    let device = (device.id().to_string(), on_device, device.info().memory_bytes);
    for (place, needed, present) in [device, ("the host".to_owned(), on_host, host)] {
        let [needed, present] =
            [needed, present.unwrap_or(usize::MAX) as f64].map(|bytes| bytes / 1e9);
        ensure!(
            needed <= present,
            "it needs {needed:.1} GB of memory on {place}, which has {present:.1} GB"
        );
    }
    Ok(())
}
