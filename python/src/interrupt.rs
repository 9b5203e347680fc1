//! Running Python's signal handlers during a long call on the CPU, so that Ctrl-C stops it.

use std::cell::Cell;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use moekit::Stream;
use pyo3::prelude::*;

use crate::error::{Error, Result};

/// Each look at the signals takes the GIL, which another thread may be slow to give up.
const INTERVAL: Duration = Duration::from_millis(50);

/// Stops `work` if a handler raises, and returns that exception. Call it without the GIL.
pub fn interruptibly<T>(
    stream: Stream,
    work: impl FnOnce(&Stream) -> moekit::Result<T>,
) -> Result<T> {
    let (raise, raised) = mpsc::channel();
    let last_look = Cell::new(Instant::now());
    let result = work(&stream.interruptible(move || {
        if last_look.get().elapsed() < INTERVAL {
            return false;
        }
        let handled = Python::try_attach(|py| py.check_signals());
        last_look.set(Instant::now());
        matches!(handled.map(|it| it.map_err(|error| raise.send(error))), Some(Err(_)))
    }));
    raised.try_recv().map_or_else(|_| Ok(result?), |error| Err(Error::from(error)))
}
