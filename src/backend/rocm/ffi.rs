//! The HIP functions that the backend calls, found at run time.

#![expect(non_snake_case, reason = "the names are HIP's")]

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};

use libloading::Library;

use crate::{Error, Result};

pub(super) use types::*;

#[cfg(feature = "hip-sys")]
mod types {
    pub use hip_runtime_sys::{
        hipEvent_t, hipFunction_t, hipGraph_t, hipGraphExec_t, hipModule_t, hipStream_t,
        hipStreamCaptureMode,
    };
}

#[cfg(not(feature = "hip-sys"))]
#[expect(non_camel_case_types, reason = "the names are HIP's")]
mod types {
    pub type hipStream_t = *mut std::ffi::c_void;
    pub use {
        hipStream_t as hipEvent_t, hipStream_t as hipFunction_t, hipStream_t as hipGraph_t,
        hipStream_t as hipGraphExec_t, hipStream_t as hipModule_t,
    };

    #[repr(u32)]
    pub enum hipStreamCaptureMode {
        hipStreamCaptureModeRelaxed = 2,
    }
}

/// Statuses are plain integers, since a newer runtime has more of them than any enum.
pub(super) const OUT_OF_MEMORY: c_int = 2;
pub(super) const NO_DEVICE: c_int = 100;

pub(super) const STREAM_NON_BLOCKING: c_uint = 1;

/// Declares the function table. With `hip-sys`, each signature before `since_hip_6` must be that
/// crate's, or this does not compile; its bindings are too old to have the rest.
macro_rules! hip_functions {
    (
        $(fn $name:ident($($argument:ty),*);)*
        since_hip_6: $(fn $newer:ident($($newer_argument:ty),*);)*
    ) => {
        pub(super) struct Hip {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)*
            $(pub $newer: unsafe extern "C" fn($($newer_argument),*) -> c_int,)*
            hipGetErrorString: unsafe extern "C" fn(c_int) -> *const c_char,
        }

        impl Hip {
            /// # Safety
            /// `library` is a HIP runtime.
            pub unsafe fn resolve(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: the caller's promise gives each symbol this type, and it stays loaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name))?,)*
                        $($newer: *library.get(stringify!($newer))?,)*
                        hipGetErrorString: *library.get("hipGetErrorString")?,
                    })
                }
            }
        }

        $(
            #[cfg(feature = "hip-sys")]
            const _: unsafe extern "C" fn($($argument),*) -> hip_runtime_sys::hipError_t =
                hip_runtime_sys::$name;
        )*
    };
}

hip_functions! {
    fn hipInit(c_uint);
    fn hipGetLastError();
    fn hipGetDevice(*mut c_int);
    fn hipSetDevice(c_int);
    fn hipMalloc(*mut *mut c_void, usize);
    fn hipFree(*mut c_void);
    fn hipMemcpyHtoDAsync(*mut c_void, *mut c_void, usize, hipStream_t);
    fn hipMemcpyDtoHAsync(*mut c_void, *mut c_void, usize, hipStream_t);
    fn hipMemcpyDtoDAsync(*mut c_void, *mut c_void, usize, hipStream_t);
    fn hipMemsetD8Async(*mut c_void, c_uchar, usize, hipStream_t);
    fn hipStreamCreateWithFlags(*mut hipStream_t, c_uint);
    fn hipStreamDestroy(hipStream_t);
    fn hipStreamSynchronize(hipStream_t);
    fn hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint);
    fn hipEventCreate(*mut hipEvent_t);
    fn hipEventRecord(hipEvent_t, hipStream_t);
    fn hipEventSynchronize(hipEvent_t);
    fn hipEventElapsedTime(*mut f32, hipEvent_t, hipEvent_t);
    fn hipEventDestroy(hipEvent_t);
    fn hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode);
    fn hipStreamEndCapture(hipStream_t, *mut hipGraph_t);
    fn hipGraphInstantiateWithFlags(*mut hipGraphExec_t, hipGraph_t, c_ulonglong);
    fn hipGraphLaunch(hipGraphExec_t, hipStream_t);
    fn hipGraphDestroy(hipGraph_t);
    fn hipGraphExecDestroy(hipGraphExec_t);
    fn hipModuleLoadData(*mut hipModule_t, *const c_void);
    fn hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char);
    fn hipModuleLaunchKernel(
        hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
        *mut *mut c_void, *mut *mut c_void
    );
    since_hip_6:
    fn hipGetDevicePropertiesR0600(*mut DeviceProperties, c_int);
    fn hipDrvLaunchKernelEx(*const LaunchConfig, hipFunction_t, *mut *mut c_void, *mut *mut c_void);
}

/// Calls a function of the table, and names it in the error.
macro_rules! call {
    ($hip:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $hip.check(stringify!($function), ($hip.$function)($($argument),*))
    };
}
pub(super) use call;

impl Hip {
    pub fn check(&self, call: &'static str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: both take any status, and the text is null or outlives this call. HIP keeps the
        // last failure for the thread, where another library would mistake it for its own.
        let message = unsafe {
            (self.hipGetLastError)();
            let text = (self.hipGetErrorString)(code);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Err(Error::Driver { call, code, message: message.to_string_lossy().into_owned() })
    }
}

/// The fields that are read of `hipDeviceProp_tR0600`.
#[repr(C)]
pub(super) struct DeviceProperties {
    pub name: [u8; 256],
    _identifiers: [u8; 32],
    pub memory_bytes: usize,
    _limits: [u8; 92],
    pub compute_units: c_int,
    _features: [u8; 768],
    pub architecture: [u8; 256],
    _rest: [u8; 52],
    /// `asicRevision`, which is 0 for a chip's first stepping, A0.
    pub revision: c_int,
}

/// `HIP_LAUNCH_CONFIG`.
#[repr(C)]
pub(super) struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: hipStream_t,
    pub attributes: *mut ClusterAttribute,
    pub attribute_count: c_uint,
}

/// A `hipLaunchAttribute` that holds the size of a cluster.
#[repr(C, align(8))]
pub(super) struct ClusterAttribute {
    id: [c_uint; 2],
    size: [c_uint; 3],
    _rest: [c_uint; 13],
}

impl ClusterAttribute {
    pub fn new(size: [c_uint; 3]) -> Self {
        const CLUSTER_DIMENSION: c_uint = 4;
        Self { id: [CLUSTER_DIMENSION, 0], size, _rest: [0; 13] }
    }
}

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<DeviceProperties>() == 1472);
    assert!(offset_of!(DeviceProperties, compute_units) == 388);
    assert!(offset_of!(DeviceProperties, architecture) == 1160);
    assert!(offset_of!(DeviceProperties, revision) == 1468);
    assert!(size_of::<LaunchConfig>() == 56 && size_of::<ClusterAttribute>() == 72);
};
