//! Opening a device, and planning ops on it.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::backend::{self, Backend, Registry};
use crate::tensor::Releases;
use crate::{
    BackendKind, Candidate, DeviceId, DeviceInfo, Error, Op, Plan, PlanOptions, Result, Stream,
    Unusable,
};

const OVERRIDE_VARIABLE: &str = "MOEKIT_DEVICE";

/// A handle to an open device. Cheap to copy, and usable from any thread.
///
/// A device stays open until the process ends, so a graph never outlives its kernels, whoever
/// captured it.
#[derive(Clone, Copy)]
pub struct Device(&'static Opened);

struct Opened {
    info: DeviceInfo,
    backend: Arc<dyn Backend>,
    kernels: Registry,
    releases: Releases,
}

impl Device {
    /// Opens the device named by the environment variable `MOEKIT_DEVICE`, or else the first
    /// usable one of [`Device::survey`].
    pub fn auto() -> Result<Self> {
        let named = std::env::var_os(OVERRIDE_VARIABLE).unwrap_or_default();
        match named.to_string_lossy().trim() {
            "" | "auto" => {
                let usable = Self::survey().into_iter().find(|row| row.status.is_ok());
                Self::open(usable.map_or(DeviceId::CPU, |row| row.id))
            }
            name => Self::open(name.parse().map_err(|_| {
                let rule = "be auto, cpu, cuda[:N] or rocm[:N]";
                Error::invalid("open", OVERRIDE_VARIABLE, rule, name)
            })?),
        }
    }

    /// Lists every device in order of preference, with the reason for each that cannot be used.
    /// It opens none of them.
    pub fn survey() -> Vec<Candidate> {
        BackendKind::ALL.into_iter().flat_map(candidates).collect()
    }

    /// Opens one device, or says why it cannot be used.
    pub fn open(id: DeviceId) -> Result<Self> {
        static OPEN: Mutex<Vec<Device>> = Mutex::new(Vec::new());
        // Found without the lock, which a forked child may have inherited while it was held.
        static CPU: OnceLock<Device> = OnceLock::new();
        if let Some(cpu) = CPU.get().filter(|_| id == DeviceId::CPU) {
            return Ok(*cpu);
        }
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.iter().find(|device| device.id() == id) {
            return Ok(*device);
        }
        let info = backend::probe(id.backend)
            .and_then(|found| found.into_iter().nth(id.ordinal).unwrap_or(Err(Unusable::NoDevice)))
            .map_err(|reason| Error::Unavailable { device: id, reason })?;
        let backend = backend::open(&info)?;
        let mut kernels = Registry::default();
        backend::layer::register(&mut kernels);
        Arc::clone(&backend).register(&mut kernels);
        let opened = Opened { info, backend, kernels, releases: Releases::default() };
        let device = Self(Box::leak(Box::new(opened)));
        open.push(device);
        if id == DeviceId::CPU {
            CPU.get_or_init(|| device);
        }
        Ok(device)
    }

    /// The name that opens this device.
    pub fn id(&self) -> DeviceId {
        self.0.info.id
    }

    /// What this device is.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Creates a stream.
    pub fn stream(&self) -> Result<Stream> {
        Stream::create(*self)
    }

    /// Checks a descriptor and picks the kernel that runs it. This is also the support query: a
    /// valid problem that this device cannot run gives [`Error::Unsupported`].
    pub fn plan<O: Op>(&self, op: O) -> Result<Plan<O>> {
        self.plan_with(op, &PlanOptions::new())
    }

    /// Like [`Device::plan`], with control over the choice.
    pub fn plan_with<O: Op>(&self, op: O, options: &PlanOptions) -> Result<Plan<O>> {
        Plan::new(*self, op, options)
    }

    pub(crate) fn backend(&self) -> &'static dyn Backend {
        &*self.0.backend
    }

    pub(crate) fn kernels(&self) -> &'static Registry {
        &self.0.kernels
    }

    pub(crate) fn releases(&self) -> &'static Releases {
        &self.0.releases
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.id())
    }
}

fn candidates(backend: BackendKind) -> Vec<Candidate> {
    let statuses = match backend::probe(backend) {
        Ok(found) if found.is_empty() => vec![Err(Unusable::NoDevice)],
        Ok(found) => found,
        Err(reason) => vec![Err(reason)],
    };
    let row = |(ordinal, status)| Candidate { id: DeviceId::new(backend, ordinal), status };
    statuses.into_iter().enumerate().map(row).collect()
}
