//! Lists NVIDIA devices without opening any.

use cudarc::driver::result::{self, DriverError, device};
use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUresult};

use super::built::Built;
use super::context::describe;
use crate::backend::Probe;
use crate::{BackendKind, DeviceId, DeviceInfo, DeviceTarget, Unusable};

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// The first driver with every function that is called here, as `cuDriverGetVersion` counts.
const OLDEST_API: i32 = 12_080;

pub(crate) fn probe() -> Probe {
    // cudarc panics when the library or a symbol is missing, so both are ruled out first.
    check_driver()?;
    let count = match result::init().and_then(|()| device::get_count()) {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
        other => other.map_err(failed)?,
    };
    Ok((0..count).map(inspect).collect())
}

fn check_driver() -> Result<(), Unusable> {
    let no_driver = |error: libloading::Error| Unusable::NoDriver {
        detail: std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string),
    };
    let mut found = 0;
    // SAFETY: this is NVIDIA's driver library, whose initializers are sound and whose
    // `cuDriverGetVersion` has this signature and needs no `cuInit`.
    let code = unsafe {
        let library = libloading::Library::new(LIBRARY).map_err(no_driver)?;
        let version = library.get::<unsafe extern "C" fn(*mut i32) -> i32>("cuDriverGetVersion");
        let code = version.map_err(no_driver)?(&raw mut found);
        // The driver does not expect to be unloaded.
        std::mem::forget(library);
        code
    };
    if code != 0 {
        let detail = format!("{LIBRARY} answers cuDriverGetVersion with code {code}");
        return Err(Unusable::NoDriver { detail });
    }
    let needed = OLDEST_API.max(1000 * env!("MOEKIT_NVCC_MAJOR").parse().unwrap_or(0));
    let name = |version: i32| format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    if found < needed {
        let remedy = if found < OLDEST_API { "" } else { " (a build with nvcc 12.9 runs on it)" };
        return Err(Unusable::DriverTooOld { found: name(found) + remedy, needed: name(needed) });
    }
    Ok(())
}

fn inspect(ordinal: i32) -> Result<DeviceInfo, Unusable> {
    let handle = device::get(ordinal).map_err(failed)?;
    // SAFETY: `handle` came from `device::get`.
    let attribute = |which| unsafe { device::get_attribute(handle, which) }.map_err(failed);
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let name = device::get_name(handle).map_err(failed)?;
    let (built, reason) = Built::for_card(&name, (10 * major + minor) as u32)?;
    Ok(DeviceInfo {
        id: DeviceId::new(BackendKind::Cuda, ordinal as usize),
        name,
        architecture: format!("sm_{major}{minor}"),
        target: Some(DeviceTarget { name: built.target().name(), reason }),
        compute_units: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        // SAFETY: `handle` came from `device::get`.
        memory_bytes: Some(unsafe { device::total_mem(handle) }.map_err(failed)?),
    })
}

fn failed(DriverError(code): DriverError) -> Unusable {
    Unusable::NoDriver { detail: describe(code) }
}
