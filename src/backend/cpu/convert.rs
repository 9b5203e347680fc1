//! Reading and writing operands whose element type is known only at run time.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::DType;
use crate::tensor::Operand;

impl Operand {
    /// Widens the elements from `index` on into `out`.
    ///
    /// # Safety
    /// The operand holds floats and was bound on the CPU with a last stride of 1. It has `out.len()`
    /// elements, at least one, from `index` on in that row, and nothing writes them meanwhile.
    pub(super) unsafe fn load_floats(&self, index: &[usize], out: &mut [f32]) {
        let len = out.len();
        // SAFETY: the caller's promise.
        unsafe {
            match self.dtype {
                DType::F32 => out.copy_from_slice(from_raw_parts(self.element(index), len)),
                DType::F16 => {
                    from_raw_parts::<f16>(self.element(index), len).convert_to_f32_slice(out)
                }
                _ => {
                    // `half` tests each value for NaN, which keeps this loop from being vectorized.
                    for (out, &bits) in
                        out.iter_mut().zip(from_raw_parts::<u16>(self.element(index), len))
                    {
                        *out = f32::from_bits(u32::from(bits) << 16);
                    }
                }
            }
        }
    }

    /// Rounds `values` into the elements from `index` on.
    ///
    /// # Safety
    /// As for [`Operand::load_floats`]; it was bound for writing, and nothing else uses them.
    pub(super) unsafe fn store_floats(&self, index: &[usize], values: &[f32]) {
        let len = values.len();
        // SAFETY: the caller's promise.
        unsafe {
            match self.dtype {
                DType::F32 => from_raw_parts_mut(self.element(index), len).copy_from_slice(values),
                DType::F16 => from_raw_parts_mut::<f16>(self.element(index), len)
                    .convert_from_f32_slice(values),
                _ => from_raw_parts_mut::<bf16>(self.element(index), len)
                    .convert_from_f32_slice(values),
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

    /// Adds a row, if one is named, by way of `buffer`.
    ///
    /// # Safety
    /// This is a float matrix bound on the CPU that has the row, and is as wide as the two slices.
    pub(super) unsafe fn add_row(&self, row: Option<usize>, to: &mut [f32], buffer: &mut [f32]) {
        let Some(row) = row else { return };
        // SAFETY: the caller's promise.
        unsafe { self.load_floats(&[row, 0], buffer) };
        to.iter_mut().zip(buffer).for_each(|(value, bias)| *value += *bias);
    }
}

/// How many of a matrix's `rows` are in use.
///
/// # Safety
/// `counts` was bound on the CPU with an entry for `matrix`.
pub(super) unsafe fn valid_rows(counts: Option<&Operand>, matrix: usize, rows: usize) -> usize {
    // SAFETY: the caller's promise.
    counts.map_or(rows, |counts| unsafe { counts.integer(matrix) }.clamp(0, rows as i64) as usize)
}
