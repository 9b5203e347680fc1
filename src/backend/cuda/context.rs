//! The device's primary context, and the driver's errors.

use std::ptr;

use cudarc::driver::result::DriverError;
use cudarc::driver::sys::{self, CUresult};

use crate::{Error, Result};

/// Calls a driver function and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::backend::cuda::context::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(super) use call;

pub(super) fn check(call: &'static str, code: CUresult) -> Result<()> {
    match code {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::Driver { call, code: code as i32, message: describe(code) }),
    }
}

pub(super) fn describe(code: CUresult) -> String {
    let error = DriverError(code);
    error.error_string().map_or_else(|_| format!("{code:?}"), |text| text.to_string_lossy().into())
}

/// The context that PyTorch and candle use too, so that pointers and streams can be shared.
pub(super) struct Context(usize);

impl Context {
    pub fn retain(device: sys::CUdevice) -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: `probe` initialized the driver, and the call only writes the handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&raw mut context, device)) }?;
        Ok(Self(context as usize))
    }

    /// Makes it current until the guard is dropped. The thread's own context is then put back,
    /// since that is how other libraries remember which device they are on.
    pub fn enter(&self) -> Result<Entered> {
        let (ours, mut current) = (self.0 as sys::CUcontext, ptr::null_mut());
        // SAFETY: the context is retained until the process ends.
        unsafe {
            call!(cuCtxGetCurrent(&raw mut current))?;
            if current != ours {
                call!(cuCtxPushCurrent_v2(ours))?;
            }
        }
        Ok(Entered { pushed: current != ours })
    }
}

#[must_use]
pub(super) struct Entered {
    pushed: bool,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            let mut popped = ptr::null_mut();
            // SAFETY: it undoes the push in `enter`, in the same call.
            unsafe { sys::cuCtxPopCurrent_v2(&raw mut popped) };
        }
    }
}
