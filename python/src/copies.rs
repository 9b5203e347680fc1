//! Handing weights that the library made to PyTorch.

use moekit::format::WeightOnly;
use moekit::ops::{ExpertWeights, Weight};
use moekit::{DType, Frozen};
use pyo3::prelude::*;

use crate::call::Call;
use crate::dlpack::Object;
use crate::error::{Error, Result};

/// Makes each copy on the device of `like`, which `call` has read. A copy belongs to PyTorch's
/// allocator, and may be written, moved and saved like any tensor.
pub struct Copier<'a, 'py> {
    pub call: &'a Call<'py>,
    pub like: &'a Object<'py>,
}

impl<'py> Copier<'_, 'py> {
    /// In the order of `moekit._types.flatten_experts`. Each part is freed as soon as it is copied.
    pub fn experts(&self, experts: ExpertWeights) -> Result<Vec<Object<'py>>> {
        let (mut flat, mut extras) = (Vec::new(), Vec::new());
        for weight in [experts.gate, experts.up, experts.down] {
            let (pair, extra) = self.weight(weight)?;
            flat.extend(pair);
            extras.extend(extra);
        }
        flat.extend(extras);
        Ok(flat)
    }

    /// The codes and the scales, then any zero points or tensor scales.
    pub fn weight(&self, weight: Weight) -> Result<([Object<'py>; 2], Option<Object<'py>>)> {
        let (codes, scales, extra) = match weight {
            Weight::Fp8(fp8) => (fp8.codes, Some(fp8.scales), None),
            Weight::Mx(mx) => (mx.codes, Some(mx.scales), None),
            Weight::WeightOnly(WeightOnly {
                codes, scales, zero_points, tensor_scales, ..
            }) => (codes, scales, zero_points.or(tensor_scales)),
            other => return Err(Error::not_bound(self.call.op, other)),
        };
        let scales = match scales {
            Some(scales) => self.tensor(scales)?,
            None => {
                let shape = codes.view().shape().to_vec();
                self.empty([&shape[..shape.len() - 1], &[0]].concat(), "bfloat16")?
            }
        };
        Ok(([self.tensor(codes)?, scales], extra.map(|extra| self.tensor(extra)).transpose()?))
    }

    pub fn tensor(&self, from: Frozen) -> Result<Object<'py>> {
        let (call, dtype, mut shape) =
            (self.call, from.view().dtype(), from.view().shape().to_vec());
        let name = match dtype {
            DType::F32 => "float32",
            DType::F16 => "float16",
            DType::Bf16 => "bfloat16",
            DType::E4M3 => "float8_e4m3fn",
            DType::I8 => "int8",
            DType::E8M0 | DType::E2M1 | DType::I4 => "uint8",
            other => return Err(Error::not_bound(call.op, other)),
        };
        if let (4, Some(codes)) = (dtype.bits(), shape.last_mut()) {
            *codes /= 2;
        }
        let tensor = self.empty(shape, name)?;
        let to = call.write_as("out", Some(dtype), call.borrow_mut("out", &tensor)?)?;
        // Dropping `from` waits for the device, and so for the copy.
        call.on_stream(move |stream| stream.copy(to, from.view()))?;
        Ok(tensor)
    }

    fn empty(&self, shape: Vec<usize>, dtype: &str) -> Result<Object<'py>> {
        let module = self.like.py().import("moekit._interop")?;
        Ok(module.call_method1("empty", (self.like, shape, dtype))?)
    }
}
