//! Which devices exist, and why some cannot be used.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// A family of devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// NVIDIA GPUs of compute capability 8.0 or later, behind the feature `cuda`.
    Cuda,
    /// AMD gfx1250, behind the feature `rocm`.
    Rocm,
    /// The host's processors. Always present.
    Cpu,
}

impl BackendKind {
    /// In order of preference.
    pub(crate) const ALL: [Self; 3] = [Self::Cuda, Self::Rocm, Self::Cpu];

    fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Rocm => "rocm",
            Self::Cpu => "cpu",
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Names one device. Parsed from and printed as `cpu`, `cuda:0`, `rocm:1` and so on; `cuda` alone
/// means `cuda:0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeviceId {
    /// The family that it belongs to.
    pub backend: BackendKind,
    /// Its index, as the vendor's runtime counts.
    pub ordinal: usize,
}

impl DeviceId {
    /// The host's processors.
    pub const CPU: Self = Self::new(BackendKind::Cpu, 0);

    /// Device `ordinal` of `backend`.
    pub const fn new(backend: BackendKind, ordinal: usize) -> Self {
        Self { backend, ordinal }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::CPU => self.backend.fmt(f),
            _ => f.pad(&format!("{}:{}", self.backend, self.ordinal)),
        }
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, ordinal) = text.trim().split_once(':').unwrap_or((text.trim(), "0"));
        let backend = BackendKind::ALL.into_iter().find(|b| b.name().eq_ignore_ascii_case(name));
        match (backend, ordinal.parse()) {
            (Some(backend), Ok(ordinal)) => Ok(Self::new(backend, ordinal)),
            _ => Err(Error::invalid("open", "device", "be cpu, cuda[:N] or rocm[:N]", text)),
        }
    }
}

/// What a usable device is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name to open it by.
    pub id: DeviceId,
    /// The product name.
    pub name: String,
    /// The instruction set, such as `sm_90`, `gfx1250` or `x86_64`.
    pub architecture: String,
    /// The set of kernels that it runs, if its backend has several.
    pub target: Option<DeviceTarget>,
    /// Its multiprocessors, workgroup processors or threads.
    pub compute_units: usize,
    /// Its memory, where that is known.
    pub memory_bytes: Option<usize>,
}

/// Which of a backend's sets of kernels a device runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceTarget {
    /// `sm80`, `sm89` or `sm90`. The variable `MOEKIT_CUDA_TARGET` takes the same names.
    pub name: String,
    /// Why it was chosen, in words.
    pub reason: String,
}

/// Why a device cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unusable {
    /// This build leaves the backend out.
    #[error("moekit was built without this backend's feature")]
    FeatureOff,
    /// The vendor's runtime is missing or does not start.
    #[error("no driver: {detail}")]
    #[non_exhaustive]
    NoDriver {
        /// What the loader or the runtime said.
        detail: String,
    },
    /// The vendor's runtime cannot load the embedded kernels.
    #[error("driver too old: it supports version {found}, and this build needs {needed}")]
    #[non_exhaustive]
    DriverTooOld {
        /// The version that is installed.
        found: String,
        /// The oldest version that works.
        needed: String,
    },
    /// The runtime works, but has no such device.
    #[error("the driver reports no such device")]
    NoDevice,
    /// There are no kernels for this chip.
    #[error("unsupported architecture: {found}, and the kernels need {needed}")]
    #[non_exhaustive]
    UnsupportedArchitecture {
        /// The chip that is installed.
        found: String,
        /// The chip that the kernels are written for.
        needed: String,
    },
}

/// One row of [`Device::survey`](crate::Device::survey).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// The device. A backend that cannot list its devices has one row, with ordinal 0.
    pub id: DeviceId,
    /// What it is, or why it is passed over.
    pub status: Result<DeviceInfo, Unusable>,
}
