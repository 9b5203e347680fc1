//! Choosing the processor's vector instructions at run time.

use fearless_simd::{Level, dispatch};

/// Runs a copy of `work` that was compiled for this processor, so that the compiler can vectorize its
/// loops for it. That reaches only code which is inlined, so `work` and whatever it calls in its
/// loops are marked `#[inline(always)]`.
#[inline(always)]
pub(super) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    dispatch!(Level::new(), _ => work())
}
