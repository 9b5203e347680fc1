//! Quantize, dequantize and shuffle, a row to a task.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;

use super::{Block, RUN, Row};
use crate::DType;
use crate::format::minifloat::Minifloat;
use crate::format::{MX_BLOCK, Mx, PADDING_SCALE};
use crate::ops::mx::quantize::BoundConversion;
use crate::ops::mx::shuffle::BoundShuffle;
use crate::ops::mx::{MxSpec, Plane};
use crate::ops::{MxDequantize, MxQuantize, MxShuffle};
use crate::tensor::Operand;

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn quantize(op: &MxQuantize, BoundConversion { floats, mx }: &BoundConversion) {
    let format = Minifloat::of(op.out.codes);
    let block = |matrix, row, block| {
        // SAFETY: `fill` keeps to the shape that `bind` checked `x` against.
        let values = unsafe { load(floats, &[matrix, row, block * MX_BLOCK]) };
        let mut codes = [0; MX_BLOCK];
        let scale = format.quantize(op.rule, &values, &mut codes);
        if op.out.codes == DType::E2M1 {
            (0..RUN).for_each(|byte| codes[byte] = codes[2 * byte] | codes[2 * byte + 1] << 4);
        }
        Block { codes: bytemuck::cast(codes), scale }
    };
    // SAFETY: the caller's promise.
    unsafe { fill(&op.out, mx, block) }
}

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn shuffle(op: &MxShuffle, BoundShuffle { x, out }: &BoundShuffle) {
    let from = |matrix, row| Row { of: x, codes: op.x.codes, matrix, row };
    // SAFETY: the caller's promise; `fill` keeps to the shape that `bind` checked both against.
    unsafe { fill(&op.x, out, |matrix, row, block| from(matrix, row).read(block)) }
}

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn dequantize(
    op: &MxDequantize,
    BoundConversion { floats, mx }: &BoundConversion,
) {
    if floats.is_empty() {
        return;
    }
    (0..op.x.count() * op.x.rows).into_par_iter().for_each(|index| {
        let (matrix, row) = (index / op.x.rows, index % op.x.rows);
        let from = Row { of: mx, codes: op.x.codes, matrix, row };
        for block in 0..op.x.k / MX_BLOCK {
            // SAFETY: `bind` checked both against this shape, and each task has a row of its own.
            unsafe { store(floats, &[matrix, row, block * MX_BLOCK], &from.decode(block)) }
        }
    });
}

/// Writes all of `out`: `source(matrix, row, block)` within the shape, and padding around it.
///
/// # Safety
/// `out` was bound for writing on the CPU, with the shape and the codes of `spec`.
unsafe fn fill(
    spec: &MxSpec,
    out: &Mx<Plane>,
    source: impl Fn(usize, usize, usize) -> Block + Sync,
) {
    // Scales have at least as much padding as codes.
    let (rows, blocks) = (out.scales.rows, out.scales.row_bytes);
    if blocks == 0 {
        return;
    }
    (0..spec.count() * rows).into_par_iter().for_each(|index| {
        let to = Row { of: out, codes: spec.codes, matrix: index / rows, row: index % rows };
        for block in 0..blocks {
            let Block { codes, scale } = match to.row < spec.rows && block < spec.k / MX_BLOCK {
                true => source(to.matrix, to.row, block),
                false => Block { codes: Default::default(), scale: PADDING_SCALE },
            };
            // SAFETY: each plane is written only within its own rows, and no two tasks share a byte.
            unsafe {
                *to.scale(block) = scale;
                if to.row < out.codes.rows {
                    to.runs(block).zip(codes).for_each(|(run, codes)| *run = codes);
                }
            }
        }
    });
}

/// # Safety
/// `floats` has a block of adjacent elements at `index`.
unsafe fn load(floats: &Operand, index: &[usize]) -> [f32; MX_BLOCK] {
    let mut values = [0.0; MX_BLOCK];
    // SAFETY: the caller's promise.
    unsafe {
        match floats.dtype {
            DType::Bf16 => (*block_at::<bf16>(floats, index)).convert_to_f32_slice(&mut values),
            DType::F16 => (*block_at::<f16>(floats, index)).convert_to_f32_slice(&mut values),
            _ => values = *block_at(floats, index),
        }
    }
    values
}

/// # Safety
/// As for [`load`], and nothing else uses that block.
unsafe fn store(floats: &Operand, index: &[usize], values: &[f32; MX_BLOCK]) {
    // SAFETY: the caller's promise.
    unsafe {
        match floats.dtype {
            DType::Bf16 => (*block_at::<bf16>(floats, index)).convert_from_f32_slice(values),
            DType::F16 => (*block_at::<f16>(floats, index)).convert_from_f32_slice(values),
            _ => *block_at(floats, index) = *values,
        }
    }
}

fn block_at<T>(floats: &Operand, index: &[usize]) -> *mut [T; MX_BLOCK] {
    floats.element::<T>(index).cast()
}
