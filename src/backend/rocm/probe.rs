//! Finds the HIP runtime, and lists AMD devices without opening any.

use std::env;
use std::ffi::{CStr, c_int};
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;

use super::ffi::{DeviceProperties, Hip, NO_DEVICE, call};
use crate::backend::Probe;
use crate::{BackendKind, DeviceId, DeviceInfo, Unusable};

const OVERRIDE_VARIABLE: &str = "MOEKIT_HIP_LIBRARY";
const ARCHITECTURE: &str = "gfx1250";
/// Some runtimes call A0 silicon this. It is a target of its own, and loads no code object for gfx1250.
const STRICT_ARCHITECTURE: &str = "gfx1250-strict";

/// The first release with every function that is called here.
const OLDEST_RUNTIME: Version = (7, 0);

/// Major and minor.
pub(super) type Version = (c_int, c_int);

/// A runtime that has devices.
pub(super) struct Runtime {
    pub hip: Hip,
    pub version: Version,
    devices: c_int,
}

pub(crate) fn probe() -> Probe {
    let runtime = runtime()?;
    Ok((0..runtime.devices).map(|ordinal| inspect(&runtime.hip, ordinal)).collect())
}

pub(super) fn runtime() -> Result<&'static Runtime, Unusable> {
    static RUNTIME: OnceLock<Result<Runtime, Unusable>> = OnceLock::new();
    RUNTIME.get_or_init(start).as_ref().map_err(Clone::clone)
}

fn start() -> Result<Runtime, Unusable> {
    // The runtime does not expect to be unloaded.
    let library = Box::leak(Box::new(open_library()?));
    // These two come first, since every release has them: a machine with an old runtime and no AMD
    // GPU should not be told to upgrade.
    let devices = query(library, "hipGetDeviceCount")?;
    let encoded = query(library, "hipRuntimeGetVersion")?;
    let version = (encoded / 10_000_000, encoded / 100_000 % 100);
    if version < OLDEST_RUNTIME {
        let name = |(major, minor): Version| format!("HIP {major}.{minor}");
        return Err(Unusable::DriverTooOld { found: name(version), needed: name(OLDEST_RUNTIME) });
    }
    // SAFETY: it has answered as a HIP runtime of this version.
    let hip = unsafe { Hip::resolve(library) }.map_err(|error| no_driver(&error))?;
    // SAFETY: the flags must be 0.
    unsafe { call!(hip, hipInit(0)) }.map_err(|error| no_driver(&error))?;
    Ok(Runtime { hip, version, devices })
}

/// The bare names come first: they match a runtime that the program has loaded already, whose
/// streams it may hand to us.
fn open_library() -> Result<Library, Unusable> {
    // SAFETY: these are the names of AMD's runtime, whose initializers are sound, or the user's word
    // for one.
    let open = |path: PathBuf| unsafe { Library::new(path) };
    if let Some(chosen) = env::var_os(OVERRIDE_VARIABLE).filter(|path| !path.is_empty()) {
        return open(chosen.into()).map_err(|error| no_driver(&error));
    }
    let roots = env::var_os("ROCM_PATH").map(PathBuf::from).into_iter().chain(["/opt/rocm".into()]);
    let installed = roots.map(|root| root.join("lib/libamdhip64.so"));
    let searched = ["7", "6", "5"].map(|major| PathBuf::from(format!("libamdhip64.so.{major}")));
    let [current, older @ ..] = searched;
    let paths = [current, "libamdhip64.so".into()].into_iter().chain(installed).chain(older);
    paths.filter_map(|path| open(path).ok()).next().ok_or_else(|| Unusable::NoDriver {
        detail: format!("libamdhip64.so does not load; install ROCm, or set {OVERRIDE_VARIABLE}"),
    })
}

/// Calls a function that writes one integer.
fn query(library: &Library, name: &str) -> Result<c_int, Unusable> {
    let mut value = 0;
    // SAFETY: both callers name a HIP function of this signature.
    let status = unsafe {
        let function = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name);
        function.map_err(|error| no_driver(&error))?(&raw mut value)
    };
    match status {
        0 => Ok(value),
        NO_DEVICE => Err(Unusable::NoDevice),
        _ => Err(Unusable::NoDriver { detail: format!("{name} failed with code {status}") }),
    }
}

pub(super) fn properties(hip: &Hip, ordinal: c_int) -> crate::Result<DeviceProperties> {
    // SAFETY: zero is valid for these integers, and the struct has the size that HIP writes.
    unsafe {
        let mut properties: DeviceProperties = std::mem::zeroed();
        call!(hip, hipGetDevicePropertiesR0600(&raw mut properties, ordinal)).map(|()| properties)
    }
}

fn inspect(hip: &Hip, ordinal: c_int) -> Result<DeviceInfo, Unusable> {
    let properties = properties(hip, ordinal).map_err(|error| no_driver(&error))?;
    let text = |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy();
    let (name, target) = (text(&properties.name), text(&properties.architecture));
    // Features follow the name, as in `gfx1250:xnack-`. The kernels run with any of them.
    let architecture = target.split(':').next().unwrap_or_default();
    if architecture != ARCHITECTURE {
        let found = format!("{name} is {architecture}");
        let needed = match architecture {
            STRICT_ARCHITECTURE => format!(
                "{ARCHITECTURE}; this is the chip's A0 stepping, on which the runtime loads them \
                 only if HSA_DISABLE_GFX12_STRICT=1 is set"
            ),
            _ => ARCHITECTURE.to_owned(),
        };
        return Err(Unusable::UnsupportedArchitecture { found, needed });
    }
    Ok(DeviceInfo {
        id: DeviceId::new(BackendKind::Rocm, ordinal as usize),
        name: name.into_owned(),
        architecture: architecture.to_owned(),
        target: None,
        compute_units: properties.compute_units.max(1) as usize,
        memory_bytes: Some(properties.memory_bytes),
    })
}

/// The loader's errors keep what `dlerror` said in their source.
fn no_driver(error: &dyn std::error::Error) -> Unusable {
    Unusable::NoDriver { detail: error.source().unwrap_or(error).to_string() }
}
