//! Plans and weights that move between threads, and that threads share.

use std::thread;

use super::calls::{self, Call};
use super::{Case, Outcome, Rig};
use crate::Device;

const THREADS: usize = 8;

pub fn cases() -> Vec<Case> {
    vec![
        Case::small("threads::made_used_and_dropped_apart", made_used_and_dropped_apart),
        Case::small("threads::shared_plans", |rig| {
            let shared = SharedCalls::new(rig)?;
            shared.mix(2 * shared.calls.len(), 0)
        }),
    ]
}

fn joined<T>(thread: thread::ScopedJoinHandle<'_, Outcome<T>>) -> Outcome<T> {
    thread.join().map_err(|_| "a thread panicked")?
}

/// On a thread that has not touched the device before.
fn elsewhere<T: Send>(work: impl FnOnce() -> Outcome<T> + Send) -> Outcome<T> {
    thread::scope(|scope| joined(scope.spawn(work)))
}

fn made_used_and_dropped_apart(rig: &Rig) -> Outcome {
    let device = rig.device;
    let (moved, calls) = elsewhere(|| {
        let rig = Rig::new(device)?;
        calls::all(&rig).map(|calls| (rig, calls))
    })?;
    let run_all = |rig: &Rig| calls.iter().map(|call| call.run(rig)).collect::<Outcome<Vec<_>>>();
    let (first, moved) = elsewhere(move || Ok((run_all(&moved)?, moved)))?;
    ensure!(first == run_all(rig)?, "the results differ between threads");
    elsewhere(move || {
        drop((calls, moved));
        Ok(())
    })
}

/// Every call, and the bits that it gave on its own.
pub struct SharedCalls {
    device: Device,
    calls: Vec<(Call, Vec<Vec<u8>>)>,
}

impl SharedCalls {
    pub fn new(rig: &Rig) -> Outcome<Self> {
        let with_result = |call: Call| call.run(rig).map(|result| (call, result));
        let calls = calls::all(rig)?.into_iter().map(with_result).collect::<Outcome<_>>()?;
        Ok(Self { device: rig.device, calls })
    }

    /// Makes `count` calls, from the one at `start` on, dealt out to threads with their own streams.
    pub fn mix(&self, count: usize, start: usize) -> Outcome {
        let share = |first: usize| -> Outcome {
            let rig = Rig::new(self.device)?;
            (first..count).step_by(THREADS).try_for_each(|turn| {
                // Each is made twice in a row, so that two threads are often in one plan at once.
                let (call, alone) = &self.calls[(start + turn) / 2 % self.calls.len()];
                ensure!(call.run(&rig)? == *alone, "{} gave other bits among threads", call.name);
                Ok(())
            })
        };
        thread::scope(|scope| {
            let threads: Vec<_> = (0..THREADS).map(|at| scope.spawn(move || share(at))).collect();
            threads.into_iter().try_for_each(joined)
        })
    }
}
