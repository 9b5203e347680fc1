//! Finds the first NaN or infinity among stored numbers. Each function returns its index and value.

use safetensors::Dtype;

use super::floats::to_floats;

/// `dtype` is one of [`FLOATS`](super::floats::FLOATS).
pub(super) fn in_floats(dtype: Dtype, bytes: &[u8]) -> Option<(usize, f32)> {
    let at = match dtype {
        Dtype::BF16 => first(bytes.as_chunks().0, |bits| !u16::from_le_bytes(bits) & 0x7F80 == 0),
        Dtype::F16 => first(bytes.as_chunks().0, |bits| !u16::from_le_bytes(bits) & 0x7C00 == 0),
        _ => first(bytes.as_chunks().0, |bits| !f32::from_le_bytes(bits).is_finite()),
    }?;
    let size = dtype.bitsize() / 8;
    Some((at, to_floats(dtype, &bytes[at * size..][..size])[0]))
}

pub(super) fn in_e4m3(codes: &[u8]) -> Option<(usize, f32)> {
    first(codes, |code| code & 0x7F == 0x7F).map(|at| (at, f32::NAN))
}

pub(super) fn in_values(values: &[f32]) -> Option<(usize, f32)> {
    first(values, |value| !value.is_finite()).map(|at| (at, values[at]))
}

fn first<T: Copy>(items: &[T], is_bad: impl Fn(T) -> bool) -> Option<usize> {
    // Every weight passes through here, and only a loop with no early exit is vectorized.
    let any = items.iter().fold(false, |any, &item| any | is_bad(item));
    any.then(|| items.iter().position(|&item| is_bad(item)))?
}
