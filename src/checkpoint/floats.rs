//! Stored numbers that are read as floats: unquantized tensors, and scales.

use safetensors::Dtype;

use super::file::StoredTensor;
use crate::format::e4m3;
use crate::format::mx_block::scale_value;
use crate::{DType, Result, bf16, f16};

pub(super) const FLOATS: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];
/// Byte `b` of these means `2^(b - 127)`.
pub(super) const EXPONENTS: [Dtype; 2] = [Dtype::F8_E8M0, Dtype::U8];

/// Each type as it is written, and as the library names it.
const TYPES: [(Dtype, DType); 5] = [
    (Dtype::BF16, DType::Bf16),
    (Dtype::F16, DType::F16),
    (Dtype::F32, DType::F32),
    (Dtype::F8_E4M3, DType::E4M3),
    (Dtype::U8, DType::E8M0),
];

/// `dtype` is one that [`to_floats`] takes.
pub(super) fn dtype_of(dtype: Dtype) -> DType {
    TYPES.iter().find(|row| row.0 == dtype).map_or(DType::E8M0, |row| row.1)
}

/// The reverse. Any other type is written as bytes.
pub(super) fn stored_type(dtype: DType) -> Dtype {
    TYPES.iter().find(|row| row.1 == dtype).map_or(Dtype::U8, |row| row.0)
}

/// Reads a whole float tensor of a known shape, whose values must be finite.
pub(super) fn read_floats(tensor: &StoredTensor, shape: &[usize]) -> Result<Vec<f32>> {
    read_floats_where(tensor, shape, f32::is_finite)
}

/// Likewise for a router's bias, in which minus infinity switches an expert off.
pub(super) fn read_router_bias(tensor: &StoredTensor, experts: usize) -> Result<Vec<f32>> {
    // ERNIE's is a matrix of one row.
    let shape = if tensor.shape.len() == 2 { &[1, experts][..] } else { &[experts] };
    read_floats_where(tensor, shape, |value| value < f32::INFINITY)
}

fn read_floats_where(
    tensor: &StoredTensor,
    shape: &[usize],
    allowed: fn(f32) -> bool,
) -> Result<Vec<f32>> {
    tensor.expect_dtype(&FLOATS)?;
    tensor.expect_shape(shape)?;
    let values = to_floats(tensor.dtype, &tensor.map(0..tensor.bytes)?);
    match values.iter().position(|&value| !allowed(value)) {
        Some(at) => Err(tensor.problem(format!("holds {} in element {at}", values[at]))),
        None => Ok(values),
    }
}

/// `dtype` is E4M3, or one of [`FLOATS`] or [`EXPONENTS`]. A tensor need not be aligned in its file.
pub(super) fn to_floats(dtype: Dtype, bytes: &[u8]) -> Vec<f32> {
    fn each<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
        bytes.as_chunks().0.iter().copied().map(convert).collect()
    }
    match dtype {
        Dtype::F32 => each(bytes, f32::from_le_bytes),
        Dtype::F16 => each(bytes, |bits| f16::from_le_bytes(bits).to_f32()),
        Dtype::BF16 => each(bytes, |bits| bf16::from_le_bytes(bits).to_f32()),
        Dtype::F8_E4M3 => each(bytes, |[code]| e4m3::values()[usize::from(code)]),
        _ => each(bytes, |[byte]| scale_value(byte)),
    }
}

/// The reverse, for values that `dtype` holds exactly.
pub(super) fn from_floats(dtype: DType, values: &[f32]) -> Vec<u8> {
    let values = values.iter().copied();
    match dtype {
        DType::F32 => values.flat_map(f32::to_le_bytes).collect(),
        DType::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
        DType::Bf16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        DType::E4M3 => values.map(e4m3::encode).collect(),
        _ => values.map(|value| (value.to_bits() >> (f32::MANTISSA_DIGITS - 1)) as u8).collect(),
    }
}
