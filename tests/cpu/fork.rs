use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use moekit::Result;
use moekit::ops::WeightFormat;

use crate::layer::{FORMATS, Layer, stream};

const SECONDS_FOR_A_CHILD: u32 = 60;

/// Whether `check` holds in a forked child. One that hangs is ended by its alarm.
fn holds_in_child(check: impl FnOnce() -> Result<bool>) -> bool {
    let mut status = 0;
    // SAFETY: the child never returns to the test harness, and the parent waits for it.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(SECONDS_FOR_A_CHILD);
                let held = matches!(panic::catch_unwind(AssertUnwindSafe(check)), Ok(Ok(true)));
                libc::_exit((!held).into())
            }
            child => child > 0 && libc::waitpid(child, &mut status, 0) == child && status == 0,
        }
    }
}

#[test]
fn children_and_theirs_get_the_parents_bits() -> Result<()> {
    for format in FORMATS {
        let layer = Layer::new(format)?;
        let wanted = layer.run(&stream()?)?;
        let inherited = || Ok(layer.run(&stream()?)? == wanted);
        let made_anew = || Ok(Layer::new(format)?.run(&stream()?)? == wanted);
        assert!(holds_in_child(|| Ok(inherited()? && holds_in_child(made_anew))), "{format:?}");
        assert!(inherited()?);
    }
    Ok(())
}

/// A child would find any lock that the other threads were holding taken for ever.
#[test]
fn other_threads_may_be_at_work() -> Result<()> {
    let layer = Layer::new(WeightFormat::Fp8)?;
    let (wanted, done) = (layer.run(&stream()?)?, AtomicBool::new(false));
    let repeat = |work: &dyn Fn() -> Result<()>| {
        while !done.load(Relaxed) {
            work().unwrap();
        }
    };
    let held = thread::scope(|scope| {
        scope.spawn(|| repeat(&|| layer.run(&stream()?).map(drop)));
        scope.spawn(|| repeat(&|| stream()?.workspace(1).map(drop)));
        let held = (0..30).all(|_| holds_in_child(|| Ok(layer.run(&stream()?)? == wanted)));
        done.store(true, Relaxed);
        held
    });
    assert!(held);
    Ok(())
}
