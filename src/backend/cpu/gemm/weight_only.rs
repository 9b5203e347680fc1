//! The scales of a panel of weight-only weights.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::codes::Values;
use super::panel::{LANES, PanelScales};
use crate::DType;
use crate::format::{INT4_GROUP, NVFP4_GROUP, WeightOnly};
use crate::tensor::Operand;

/// # Safety
/// The weights were bound on the CPU, with three axes. They have [`LANES`] rows of this matrix from
/// `row` on, and `depth` is one of their steps.
#[inline(always)]
pub(super) unsafe fn scales<S: Simd>(
    simd: S,
    weights: &WeightOnly<Operand>,
    [matrix, row]: [usize; 2],
    depth: &Range<usize>,
) -> PanelScales<S> {
    let mut panel = PanelScales::new([f32x16::splat(simd, 1.0); 8]);
    let Some(scales) = &weights.scales else { return panel };
    if let Some(factors) = &weights.tensor_scales {
        // SAFETY: the caller's promise; `bind` checked a factor for each matrix, and a pair of
        // scales for each 32 of `k`.
        let factor = unsafe { *factors.as_ptr::<f32>().add(matrix) };
        let groups = depth.len() / NVFP4_GROUP;
        for first in (0..groups.min(8)).step_by(4) {
            let index = [matrix, row, depth.start / NVFP4_GROUP + first];
            // SAFETY: likewise.
            let words = unsafe {
                match groups - first {
                    2 => {
                        column::<[u8; 2]>(scales, index).map(|pair| u16::from_le_bytes(pair).into())
                    }
                    _ => column(scales, index).map(u32::from_le_bytes),
                }
            };
            let values = Values::of_e4m3(u32x16::simd_from(simd, words).bitcast());
            for byte in 0..4 {
                panel.factors[first + byte] = values.every_fourth(byte) * factor;
            }
        }
        return panel;
    }
    let (mut scale, mut offset, mut current) = (panel.factors[0], panel.offsets[0], None);
    for part in 0..depth.len().div_ceil(INT4_GROUP).min(4) {
        let group = (depth.start + part * INT4_GROUP) / weights.group;
        if current.replace(group) != Some(group) {
            // SAFETY: the caller's promise; `bind` checked both for each group of each row.
            unsafe {
                scale = f32x16::simd_from(simd, floats(scales, [matrix, row, group]));
                if let Some(zero_points) = &weights.zero_points {
                    let zero_points = column::<i8>(zero_points, [matrix, row, group]);
                    offset = -f32x16::simd_from(simd, zero_points.map(f32::from)) * scale;
                }
            }
        }
        (panel.factors[2 * part], panel.factors[2 * part + 1]) = (scale, scale);
        panel.offsets[part] = offset;
    }
    panel
}

/// # Safety
/// As for [`column`], and the operand holds floats.
#[inline(always)]
unsafe fn floats(operand: &Operand, index: [usize; 3]) -> [f32; LANES] {
    // SAFETY: the caller's promise.
    unsafe {
        match operand.dtype {
            DType::F32 => column(operand, index),
            DType::F16 => {
                let mut values = [0.0; LANES];
                column::<f16>(operand, index).convert_to_f32_slice(&mut values);
                values
            }
            _ => column::<u16>(operand, index).map(|bits| f32::from_bits(u32::from(bits) << 16)),
        }
    }
}

/// What starts at one column of [`LANES`] rows.
///
/// # Safety
/// Each of those rows has an aligned `T` there.
#[inline(always)]
unsafe fn column<T: Copy>(operand: &Operand, index: [usize; 3]) -> [T; LANES] {
    let (strides, size) = (operand.strides(), operand.dtype.bytes(1));
    let first = operand
        .as_ptr::<u8>()
        .wrapping_add(size * (index[0] * strides[0] + index[1] * strides[1] + index[2]));
    // SAFETY: the caller's promise.
    std::array::from_fn(|lane| unsafe { *first.add(lane * size * strides[1]).cast() })
}
