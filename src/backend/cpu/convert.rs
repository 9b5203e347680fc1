//! Reading and writing operands whose element type is known only at run time.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::DType;
use crate::tensor::Operand;

impl Operand {
    /// Widens the elements from `index` on into `out`.
    ///
    /// # Safety
    /// The operand holds floats and was bound on the CPU with a last stride of 1. It has `out.len()`
    /// elements, at least one, from `index` on in that row, and nothing writes them meanwhile.
    #[inline(always)]
    pub(super) unsafe fn load_floats(&self, index: &[usize], out: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe { self.merge_floats(index, out, |_, value| value) }
    }

    /// Replaces each of `out` with `merge` of it and an element.
    ///
    /// # Safety
    /// As for [`Operand::load_floats`].
    #[inline(always)]
    unsafe fn merge_floats(
        &self,
        index: &[usize],
        out: &mut [f32],
        merge: impl Fn(f32, f32) -> f32,
    ) {
        let len = out.len();
        // SAFETY: the caller's promise.
        unsafe {
            match self.dtype {
                DType::F32 => {
                    for (out, &value) in
                        out.iter_mut().zip(from_raw_parts(self.element(index), len))
                    {
                        *out = merge(*out, value);
                    }
                }
                DType::F16 => {
                    let (halves, mut values) =
                        (from_raw_parts::<f16>(self.element(index), len), [0.0; 128]);
                    for (out, halves) in
                        out.chunks_mut(values.len()).zip(halves.chunks(values.len()))
                    {
                        halves.convert_to_f32_slice(&mut values[..halves.len()]);
                        out.iter_mut()
                            .zip(&values)
                            .for_each(|(out, &value)| *out = merge(*out, value));
                    }
                }
                _ => {
                    // `half` tests each value for NaN, which keeps this loop from being vectorized.
                    for (out, &bits) in
                        out.iter_mut().zip(from_raw_parts::<u16>(self.element(index), len))
                    {
                        *out = merge(*out, f32::from_bits(u32::from(bits) << 16));
                    }
                }
            }
        }
    }

    /// Rounds `values` into the elements from `index` on.
    ///
    /// # Safety
    /// As for [`Operand::load_floats`]; it was bound for writing, and nothing else uses them.
    #[inline(always)]
    pub(super) unsafe fn store_floats(&self, index: &[usize], values: &[f32]) {
        let len = values.len();
        // SAFETY: the caller's promise.
        unsafe {
            match self.dtype {
                DType::F32 => from_raw_parts_mut(self.element(index), len).copy_from_slice(values),
                DType::F16 => from_raw_parts_mut::<f16>(self.element(index), len)
                    .convert_from_f32_slice(values),
                _ => {
                    for (out, &value) in
                        from_raw_parts_mut(self.element(index), len).iter_mut().zip(values)
                    {
                        *out = bf16_bits(value);
                    }
                }
            }
        }
    }

    /// # Safety
    /// The operand is contiguous `I32` or `I64`, bound on the CPU, with more than `position` elements.
    pub(super) unsafe fn integer(&self, position: usize) -> i64 {
        // SAFETY: the caller's promise.
        unsafe {
            match self.dtype {
                DType::I64 => *self.as_ptr::<i64>().add(position),
                _ => (*self.as_ptr::<i32>().add(position)).into(),
            }
        }
    }

    /// The integer at `position`, if it is in `0..bound`.
    ///
    /// # Safety
    /// As for [`Operand::integer`].
    pub(super) unsafe fn index_below(&self, position: usize, bound: usize) -> Option<usize> {
        // SAFETY: the caller's promise.
        usize::try_from(unsafe { self.integer(position) }).ok().filter(|&index| index < bound)
    }

    /// Adds the elements from `index` on to `sums`.
    ///
    /// # Safety
    /// As for [`Operand::load_floats`].
    #[inline(always)]
    pub(super) unsafe fn add_floats(&self, index: &[usize], sums: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe { self.merge_floats(index, sums, |sum, value| sum + value) }
    }
}

/// Rounds to nearest even. It gives the bits of `bf16::from_f32`, without that function's branches.
#[inline(always)]
fn bf16_bits(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
    ((if value.is_nan() { bits | 0x40_0000 } else { rounded }) >> 16) as u16
}

/// How many of a matrix's `rows` are in use.
///
/// # Safety
/// `counts` was bound on the CPU with an entry for `matrix`.
pub(super) unsafe fn valid_rows(counts: Option<&Operand>, matrix: usize, rows: usize) -> usize {
    // SAFETY: the caller's promise.
    counts.map_or(rows, |counts| unsafe { counts.integer(matrix) }.clamp(0, rows as i64) as usize)
}

#[cfg(test)]
mod tests {
    /// Rounding looks at the leading 17 bits, and at whether any other is set.
    #[test]
    fn rounds_to_bf16_like_half_around_every_boundary() {
        for high in 0..=0xFFFF {
            for low in [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF] {
                let value = f32::from_bits(high << 16 | low);
                assert_eq!(
                    super::bf16_bits(value),
                    half::bf16::from_f32(value).to_bits(),
                    "{value:e}"
                );
            }
        }
    }
}
