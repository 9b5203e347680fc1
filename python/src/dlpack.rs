//! Borrowing a Python tensor through DLPack, without a copy and without a wait.

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType};
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::{ImportedDlpack, from_dlpack};
use moekit::{BackendKind, DType, DeviceId};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::footprint::{Footprint, MAX_RANK};

pub type Object<'py> = Bound<'py, PyAny>;

pub struct Borrowed {
    /// Keeps the memory allocated.
    owner: ImportedDlpack,
    pub device: DeviceId,
    /// The producer's current stream on that device.
    pub stream: usize,
    pub element: DLDataType,
    pub footprint: Footprint,
}

impl Borrowed {
    pub fn new(op: &str, name: &str, object: &Object<'_>) -> Result<Self> {
        let (owner, stream, true_code) = import(op, name, object).map_err(|error| {
            let rule = "be a dense tensor on a CPU or a GPU";
            let refuse = |seen| Error::invalid(op, name, rule, format_args!("{seen}"));
            meta_or_sparse(object).map_or_else(|| error.into(), refuse)
        })?;
        let malformed = |error| PyBufferError::new_err(format!("{op}: `{name}`: {error}"));
        let tensor = owner.validate().map_err(malformed)?;
        let (shape, strides) = (tensor.shape(), tensor.strides_or_compact().map_err(malformed)?);
        if shape.len() > MAX_RANK {
            return Err(Error::invalid(op, name, format!("have at most {MAX_RANK} axes"), shape));
        }
        if strides.iter().any(|&stride| stride < 0) {
            return Err(Error::invalid(op, name, "have no negative stride", strides));
        }
        let mut element = tensor.dtype();
        element.code = true_code.unwrap_or(element.code);
        if has_pending_sign(object, element.code)? {
            let seen = format_args!("a lazy view: call resolve_neg() and resolve_conj()");
            return Err(Error::invalid(op, name, "hold its values in memory", seen));
        }
        let listed =
            |values: &[i64]| std::array::from_fn(|i| *values.get(i).unwrap_or(&0) as usize);
        let footprint = Footprint {
            address: tensor.data_ptr().expose_provenance() + tensor.byte_offset() as usize,
            element_bytes: usize::from(element.bits) * usize::from(element.lanes) / 8,
            rank: shape.len(),
            shape: listed(shape),
            strides: listed(&strides),
        };
        if lacks_memory(object, &footprint)? {
            let seen = format_args!("a tensor without storage");
            return Err(Error::invalid(op, name, "hold its values in memory", seen));
        }
        let device = device_id(tensor.device())
            .ok_or_else(|| Error::invalid(op, name, "be on a CPU or a GPU", tensor.device()))?;
        Ok(Self { owner, device, stream, element, footprint })
    }

    /// A write to a copy that the producer made would be lost.
    pub fn is_writable(&self) -> bool {
        !self.owner.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED)
    }

    pub fn dtype(&self) -> Option<DType> {
        Some(match (self.element.code, self.element.bits, self.element.lanes) {
            (Code::FLOAT, 64, 1) => DType::F64,
            (Code::FLOAT, 32, 1) => DType::F32,
            (Code::FLOAT, 16, 1) => DType::F16,
            (Code::BFLOAT, 16, 1) => DType::Bf16,
            (Code::FLOAT8_E4M3FN, 8, 1) => DType::E4M3,
            (Code::FLOAT8_E8M0FNU, 8, 1) => DType::E8M0,
            (Code::FLOAT4_E2M1FN, 4, 2) | (Code::FLOAT4_E2M1FN, 8, 1) => DType::E2M1,
            (Code::INT, 64, 1) => DType::I64,
            (Code::INT, 32, 1) => DType::I32,
            (Code::INT, 16, 1) => DType::I16,
            (Code::INT, 8, 1) => DType::I8,
            (Code::UINT, 8, 1) => DType::U8,
            _ => return None,
        })
    }

    pub fn type_name(&self) -> String {
        let DLDataType { code: Code(code), bits, .. } = self.element;
        let unknown = || format!("DLPack type {code} of {bits} bits");
        self.dtype().map_or_else(unknown, |dtype| format!("{dtype:?}"))
    }

    /// For ops that only move elements.
    pub fn same_size_integer(&self) -> Option<DType> {
        let bits = 8 * self.footprint.element_bytes;
        [DType::U8, DType::I16, DType::I32, DType::I64]
            .into_iter()
            .find(|dtype| dtype.bits() == bits)
    }
}

/// Returns the tensor, the stream, and its real type code if it had to cross as bytes.
fn import(
    op: &str,
    name: &str,
    object: &Object<'_>,
) -> PyResult<(ImportedDlpack, usize, Option<Code>)> {
    if let Some(api) = ExchangeApi::from_object(object.as_borrowed())? {
        let (tensor, stream) = api.import_managed_no_sync(object.as_borrowed())?.into_parts();
        return Ok((ImportedDlpack::Versioned(tensor), stream.expose_provenance(), None));
    }
    if !object.hasattr("__dlpack__")? {
        let kind = object.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "{op}: `{name}` must be a tensor, but got {kind}"
        )));
    }
    let exported = object.py().import("moekit._interop")?.call_method1("export", (object,))?;
    let (producer, stream, true_code): (Object<'_>, usize, Option<u8>) = exported.extract()?;
    Ok((from_dlpack(producer.as_borrowed(), None, None)?, stream, true_code.map(Code)))
}

/// Describes a tensor that PyTorch cannot export. Asked only after a failure, to cost no time.
fn meta_or_sparse(object: &Object<'_>) -> Option<String> {
    let text = |name| object.getattr(name).ok().map(|value| value.to_string());
    let (layout, device) = (text("layout")?, text("device")?);
    (layout != "torch.strided" || device == "meta").then(|| format!("{layout} on {device}"))
}

/// PyTorch conjugates and negates by flags that DLPack leaves out.
fn has_pending_sign(object: &Object<'_>, code: Code) -> PyResult<bool> {
    let is_set = |flag| object.getattr_opt(flag)?.map_or(Ok(false), |it| it.call0()?.is_truthy());
    let signed = matches!(code, Code::FLOAT | Code::BFLOAT | Code::INT | Code::COMPLEX);
    Ok(signed && is_set(intern!(object.py(), "is_neg"))?
        || code == Code::COMPLEX && is_set(intern!(object.py(), "is_conj"))?)
}

/// PyTorch exports a fake tensor, a wrapper or one whose storage was freed as null plus its offset.
fn lacks_memory(object: &Object<'_>, at: &Footprint) -> PyResult<bool> {
    // No offset is a terabyte, so most tensors are spared the call.
    if at.address as u64 >= 1 << 40 || at.shape[..at.rank].contains(&0) {
        return Ok(false);
    }
    let Some(offset) = object.getattr_opt(intern!(object.py(), "storage_offset"))? else {
        return Ok(false);
    };
    Ok(offset.call0()?.extract::<usize>()?.checked_mul(at.element_bytes) == Some(at.address))
}

fn device_id(device: DLDevice) -> Option<DeviceId> {
    let backend = match device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => {
            return Some(DeviceId::CPU);
        }
        DLDeviceType::CUDA => BackendKind::Cuda,
        DLDeviceType::ROCM => BackendKind::Rocm,
        _ => return None,
    };
    Some(DeviceId::new(backend, device.device_id.try_into().ok()?))
}
