//! The rayon pool that helps a calling thread. `fork` copies a pool but none of its threads, so a
//! child process gets a new one.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use rayon::{ThreadPool, ThreadPoolBuilder};

// There is no lock here, since a child would inherit it from a thread that it does not have.
static FORKED: AtomicBool = AtomicBool::new(false);
static CHILD_POOL: AtomicPtr<ThreadPool> = AtomicPtr::new(ptr::null_mut());

/// The number of threads that share an op, the calling one included. The first call starts rayon's
/// global pool, so from then on forks are watched for.
pub(super) fn threads() -> usize {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    static FIRST_SIZE: AtomicUsize = AtomicUsize::new(1);
    if FORKED.load(Relaxed) {
        return FIRST_SIZE.load(Relaxed);
    }
    // Threads that race here register the handler twice, which does no harm.
    if !WATCHING.load(Acquire) {
        WATCHING.fetch_or(watch_forks(), AcqRel);
        FIRST_SIZE.store(rayon::current_num_threads(), Relaxed);
    }
    rayon::current_num_threads()
}

/// Runs `job` on a thread of the pool, or never if the process cannot start threads.
pub(super) fn spawn(job: impl FnOnce() + Send + 'static) {
    if !FORKED.load(Relaxed) {
        rayon::spawn(job);
    } else if let Some(pool) = child_pool() {
        pool.spawn(job);
    }
}

fn child_pool() -> Option<&'static ThreadPool> {
    if CHILD_POOL.load(Acquire).is_null() {
        let pool = ThreadPoolBuilder::new().num_threads(threads()).build().ok()?;
        let pool = Box::into_raw(Box::new(pool));
        if CHILD_POOL.compare_exchange(ptr::null_mut(), pool, AcqRel, Acquire).is_err() {
            // SAFETY: another thread's pool was published instead, so nothing else has this one.
            drop(unsafe { Box::from_raw(pool) });
        }
    }
    // SAFETY: a published pool is never freed.
    unsafe { CHILD_POOL.load(Acquire).as_ref() }
}

/// Returns whether it succeeded.
#[cfg(unix)]
fn watch_forks() -> bool {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
        CHILD_POOL.store(ptr::null_mut(), Relaxed);
    }
    // SAFETY: the handler only stores to atomics, which is allowed between `fork` and its return.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) == 0 }
}

#[cfg(not(unix))]
fn watch_forks() -> bool {
    true
}
