//! Borrowing a Python tensor through DLPack, without a copy and without a wait.

use std::ffi::c_void;

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType, DLTensor};
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::tensor::TensorRef;
use moekit::{BackendKind, DType, DeviceId};
use pyo3::exceptions::{PyAttributeError, PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::error::{Error, Result};
use crate::footprint::{Footprint, MAX_RANK};

pub type Object<'py> = Bound<'py, PyAny>;

pub struct Borrowed {
    owner: Owner,
    pub device: DeviceId,
    /// The producer's current stream on that device.
    pub stream: usize,
    pub element: DLDataType,
    pub footprint: Footprint,
}

/// Keeps the memory allocated.
enum Owner {
    Export(ImportedDlpack),
    /// The tensor itself, if it only lent its description. That has no flags, so it is only read.
    Tensor(#[expect(dead_code, reason = "only held")] Py<PyAny>),
}

/// What a producer says of a tensor.
pub struct Description {
    pub device: DeviceId,
    element: DLDataType,
    pub footprint: Footprint,
}

impl Borrowed {
    /// For reading and writing.
    pub fn new(op: &str, name: &str, object: &Object<'_>) -> Result<Self> {
        let (export, stream, true_code) = import(op, name, object).map_err(|error| {
            let refuse = |(rule, seen)| Error::invalid(op, name, rule, format_args!("{seen}"));
            why_not_exported(object).map_or_else(|| error.into(), refuse)
        })?;
        let tensor = export.validate().map_err(|error| malformed(op, name, error))?;
        let mut described = Description::new(op, name, &tensor)?;
        described.element.code = true_code.unwrap_or(described.element.code);
        Self::checked(op, name, object, Owner::Export(export), stream, described)
    }

    /// For reading only. Where the producer can lend a description, this allocates nothing.
    pub fn to_read(
        op: &str,
        name: &str,
        object: &Object<'_>,
        api: Option<&ExchangeApi>,
    ) -> Result<Self> {
        // Lending is optional in DLPack, and `new` says what is wrong with a tensor that has neither.
        let Some((described, stream)) = lend(api, object, |it| Description::new(op, name, it))
        else {
            return Self::new(op, name, object);
        };
        Self::checked(op, name, object, Owner::Tensor(object.clone().unbind()), stream, described?)
    }

    fn checked(
        op: &str,
        name: &str,
        object: &Object<'_>,
        owner: Owner,
        stream: usize,
        Description { device, element, footprint }: Description,
    ) -> Result<Self> {
        if has_pending_sign(object, element.code)? {
            let seen = format_args!("a lazy view: call resolve_neg() and resolve_conj()");
            return Err(Error::invalid(op, name, "hold its values in memory", seen));
        }
        if lacks_memory(object, &footprint)? {
            let seen = format_args!("a tensor without storage");
            return Err(Error::invalid(op, name, "hold its values in memory", seen));
        }
        Ok(Self { owner, device, stream, element, footprint })
    }

    /// A write to a copy that the producer made would be lost.
    pub fn is_writable(&self) -> bool {
        let forbidding = DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED;
        matches!(&self.owner, Owner::Export(export) if !export.flags().intersects(forbidding))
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

impl Description {
    /// Of a tensor whose producer lends descriptions.
    pub fn lent(object: &Object<'_>, api: Option<&ExchangeApi>) -> Option<Self> {
        lend(api, object, |tensor| Self::new("", "", tensor))?.0.ok()
    }

    /// The tensor's current stream, if this describes it and its memory holds its values.
    pub fn confirm(&self, object: &Object<'_>, api: Option<&ExchangeApi>) -> Option<usize> {
        let at = &self.footprint;
        let same = |ours: &[usize], theirs: &[i64]| {
            theirs.iter().map(|&value| value as usize).eq(ours[..at.rank].iter().copied())
        };
        let (unchanged, stream) = lend(api, object, |tensor| {
            address(tensor) == at.address
                && tensor.dtype() == self.element
                && device_id(tensor.device()) == Some(self.device)
                && same(&at.shape, tensor.shape())
                && tensor.strides().is_some_and(|strides| same(&at.strides, strides))
        })?;
        let usable = unchanged
            && !has_pending_sign(object, self.element.code).ok()?
            && !lacks_memory(object, at).ok()?;
        usable.then_some(stream)
    }

    fn new(op: &str, name: &str, tensor: &TensorRef<'_>) -> Result<Self> {
        let strides = tensor.strides_or_compact().map_err(|error| malformed(op, name, error))?;
        let shape = tensor.shape();
        if shape.len() > MAX_RANK {
            return Err(Error::invalid(op, name, format!("have at most {MAX_RANK} axes"), shape));
        }
        if strides.iter().any(|&stride| stride < 0) {
            return Err(Error::invalid(op, name, "have no negative stride", strides));
        }
        let element = tensor.dtype();
        let listed =
            |values: &[i64]| std::array::from_fn(|i| *values.get(i).unwrap_or(&0) as usize);
        let footprint = Footprint {
            address: address(tensor),
            element_bytes: usize::from(element.bits) * usize::from(element.lanes) / 8,
            rank: shape.len(),
            shape: listed(shape),
            strides: listed(&strides),
        };
        let device = device_id(tensor.device())
            .ok_or_else(|| Error::invalid(op, name, "be on a CPU or a GPU", tensor.device()))?;
        Ok(Self { device, element, footprint })
    }
}

/// What `read` makes of the tensor's description, and its stream, if the producer lends that.
fn lend<T>(
    api: Option<&ExchangeApi>,
    object: &Object<'_>,
    read: impl FnOnce(&TensorRef<'_>) -> T,
) -> Option<(T, usize)> {
    let with_tensor = |tensor: &DLTensor, stream: *mut c_void| {
        // SAFETY: the producer keeps the description as it is until this closure returns.
        let tensor = unsafe { TensorRef::from_raw(tensor) }.ok()?;
        Some((read(&tensor), stream.expose_provenance()))
    };
    api?.with_tensor_view_no_sync(object.as_borrowed(), with_tensor).ok()?
}

fn address(tensor: &TensorRef<'_>) -> usize {
    tensor.data_ptr().expose_provenance() + tensor.byte_offset() as usize
}

fn malformed(op: &str, name: &str, error: dlpark::tensor::Error) -> PyErr {
    PyBufferError::new_err(format!("{op}: `{name}`: {error}"))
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

/// The rule that a tensor of PyTorch breaks, and how. Asked only after a failure, to cost no time.
fn why_not_exported(object: &Object<'_>) -> Option<(&'static str, String)> {
    let text = |name| object.getattr(name).ok().map(|value| value.to_string());
    let (layout, device) = (text("layout")?, text("device")?);
    if layout != "torch.strided" || device == "meta" {
        return Some(("be a dense tensor on a CPU or a GPU", format!("{layout} on {device}")));
    }
    // Newer releases export such a tensor, and `lacks_memory` then finds it.
    let storage = object.call_method0("untyped_storage").ok()?;
    let freed = !storage.call_method0("data_ptr").and_then(|at| at.is_truthy()).unwrap_or(false);
    freed.then(|| ("hold its values in memory", "a tensor without storage".to_owned()))
}

/// PyTorch conjugates and negates by flags that DLPack leaves out.
fn has_pending_sign(object: &Object<'_>, code: Code) -> PyResult<bool> {
    let is_set = |flag| match object.call_method0(flag) {
        Err(error) if error.is_instance_of::<PyAttributeError>(object.py()) => Ok(false),
        answer => answer?.is_truthy(),
    };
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

/// Whether autograd follows any tensor among `items`, or in a list or a tuple among them. It takes
/// a third of the time of PyTorch's own search.
#[pyfunction]
pub fn any_requires_grad(items: Vec<Object<'_>>) -> PyResult<bool> {
    for item in items.iter().filter(|item| !item.is_none()) {
        let found = if item.is_instance_of::<PyList>() || item.is_instance_of::<PyTuple>() {
            any_requires_grad(item.extract()?)?
        } else {
            let flag = item.getattr_opt(intern!(item.py(), "requires_grad"))?;
            flag.map_or(Ok(false), |flag| flag.is_truthy())?
        };
        if found {
            return Ok(true);
        }
    }
    Ok(false)
}
