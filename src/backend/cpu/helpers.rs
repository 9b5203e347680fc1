//! Offering work to the pool. A rayon scope waits until every job has had a thread, which on a busy
//! machine takes longer than a small op does. This waits only for the helpers that have begun.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};
use std::{hint, mem};

use super::pool;

/// How long the calling thread stays awake for its helpers' last tasks. Being woken takes longer than
/// a small task does.
const PATIENCE: Duration = Duration::from_micros(200);

type Help<'a> = dyn Fn() + Sync + 'a;

struct Offer {
    /// A helper holds a read lock while it works.
    help: RwLock<Option<&'static Help<'static>>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// Runs `lead` on this thread. Up to `helpers` other threads run `help` meanwhile, and none is still
/// running it when this returns.
pub(super) fn with_help<R>(helpers: usize, help: &Help<'_>, lead: impl FnOnce() -> R) -> R {
    // SAFETY: only `take_up` uses it, under the lock. `withdraw` takes it away under the same lock
    // before this function ends, even after a panic.
    let help = unsafe { mem::transmute::<&Help<'_>, &'static Help<'static>>(help) };
    let offer = Arc::new(Offer { help: RwLock::new(Some(help)), panic: Mutex::new(None) });
    let result = catch_unwind(AssertUnwindSafe(|| {
        for _ in 0..helpers {
            let offer = Arc::clone(&offer);
            pool::spawn(move || offer.take_up());
        }
        lead()
    }));
    offer.withdraw();
    let panic = offer.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
    panic.map_or(result, Err).unwrap_or_else(|panic| resume_unwind(panic))
}

impl Offer {
    fn take_up(&self) {
        if let Ok(offered) = self.help.try_read()
            && let Some(help) = *offered
            && let Err(panic) = catch_unwind(AssertUnwindSafe(help))
        {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }

    fn withdraw(&self) {
        let began = Instant::now();
        while self.help.try_write().is_err() && began.elapsed() < PATIENCE {
            hint::spin_loop();
        }
        *self.help.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;
    use std::thread;

    use super::*;

    #[test]
    fn a_helper_that_has_not_begun_never_does() {
        let helped = AtomicBool::new(false);
        // This pool's only thread is the caller, so it finds the job afterwards.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        pool.install(|| {
            with_help(1, &|| helped.store(true, Relaxed), || ());
            assert_eq!(rayon::yield_now(), Some(rayon::Yield::Executed));
        });
        assert!(!helped.load(Relaxed));
    }

    #[test]
    fn a_helper_that_has_begun_is_waited_for_whoever_panics() {
        for (lead_panics, helper_panics) in [(false, false), (true, false), (false, true)] {
            let (begun, finished) = (Barrier::new(2), AtomicBool::new(false));
            let help = || {
                begun.wait();
                thread::sleep(100 * PATIENCE);
                finished.store(true, Relaxed);
                assert!(!helper_panics);
            };
            let lead = || {
                begun.wait();
                assert!(!lead_panics);
            };
            let result = catch_unwind(|| with_help(1, &help, lead));
            assert!(finished.load(Relaxed));
            assert_eq!(result.is_err(), lead_panics || helper_panics);
        }
    }
}
