//! What this build and this machine can run.

use moekit::{Candidate, Device};
use pyo3::prelude::*;
use pyo3::types::PyDict;

#[pyfunction]
pub fn backends() -> Vec<&'static str> {
    let all = [("cuda", cfg!(feature = "cuda")), ("rocm", cfg!(feature = "rocm")), ("cpu", true)];
    all.into_iter().filter_map(|(name, built)| built.then_some(name)).collect()
}

/// The fields of `moekit.DeviceInfo`, for each device.
#[pyfunction]
pub fn devices(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let describe = |Candidate { id, status, .. }| {
        let fields = PyDict::new(py);
        fields.set_item("id", id.to_string())?;
        match status {
            Ok(info) => {
                fields.set_item("name", info.name)?;
                fields.set_item("architecture", info.architecture)?;
                fields.set_item("compute_units", info.compute_units)?;
                fields.set_item("memory_bytes", info.memory_bytes)?;
            }
            Err(reason) => fields.set_item("problem", reason.to_string())?,
        }
        Ok(fields)
    };
    Device::survey().into_iter().map(describe).collect()
}
