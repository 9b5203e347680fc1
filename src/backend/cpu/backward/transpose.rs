//! Weights of any format, transposed into block FP8.

use std::ops::Range;

use super::{Square, column_of, encode, new_square, scale_of};
use crate::backend::cpu::Workers;
use crate::backend::cpu::simd::vectorized;
use crate::backend::cpu::workers::{piece, pieces};
use crate::format::{BLOCK, Fp8Operand, Fp8Scales, MX_BLOCK, Tile, e4m3, mx_block};
use crate::ops::Weight;
use crate::ops::backward::steps::{Step, TransposeWeight};
use crate::ops::mx::Plane;
use crate::tensor::Operand;
use crate::{DType, Result};

/// One scale block of the weights.
struct Block {
    expert: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn run(
    _: &Step<TransposeWeight>,
    step: &TransposeWeight,
    workers: &Workers<'_>,
) -> Result<()> {
    let [experts, outputs, inputs] = step.shape;
    let across = inputs.div_ceil(BLOCK);
    // Each task writes whole rows.
    workers.for_ranges(experts * across, BLOCK * outputs, &|indices| {
        let square = &mut *new_square();
        for index in indices {
            for rows in pieces(0..outputs, BLOCK) {
                let columns = piece(0..inputs, BLOCK, index % across);
                let block = Block { expert: index / across, rows, columns };
                // SAFETY: the layer bound weights of this shape, and `fit` checked the output's.
                vectorized(
                    #[inline(always)]
                    || unsafe { transpose(step, &block, square) },
                );
            }
        }
    })
}

/// # Safety
/// The block is one of the weights', and no other thread writes its columns.
#[inline(always)]
unsafe fn transpose(step: &TransposeWeight, block: &Block, square: &mut Square) {
    let Block { expert, ref rows, ref columns } = *block;
    let [down, along] = [rows.start / BLOCK, columns.start / BLOCK];
    // SAFETY: the caller's promise.
    unsafe {
        let scale = step.out.scales.element::<f32>(&[expert, along, down]);
        match &step.weight {
            Weight::Fp8(weight) => {
                *scale = *weight.scales.element(&[expert, down, along]);
                return move_codes(&weight.codes, &step.out, block);
            }
            Weight::Mx(weight) => {
                let codes = Plane::of(&weight.codes, weight.layout.code_tile());
                let scales = Plane::of(&weight.scales, weight.layout.scale_tile());
                decode(&codes, weight.codes.dtype, block, square, MX_BLOCK, |row, k| {
                    [0.0, mx_block::scale_value(*scales.locate(expert, row, k / MX_BLOCK))]
                });
            }
            Weight::WeightOnly(weight) => {
                let codes = Plane::of(&weight.codes, Tile::NONE);
                let factor = weight.tensor_scales.map_or(1.0, |all| *all.element(&[expert]));
                decode(&codes, weight.codes.dtype, block, square, weight.group, |row, k| {
                    let at = [expert, row, k / weight.group];
                    let mut scale = [1.0];
                    match &weight.scales {
                        Some(scales) if scales.dtype == DType::E4M3 => {
                            scale[0] = e4m3::values()[usize::from(*scales.element::<u8>(&at))];
                        }
                        Some(scales) => scales.load_floats(&at, &mut scale),
                        None => {}
                    }
                    let zero = weight.zero_points.map_or(0, |all| *all.element::<i8>(&at));
                    [zero.into(), scale[0] * factor]
                });
            }
        }
        *scale = scale_of(square.as_flattened(), Fp8Scales::PowerOfTwo);
        for column in columns.clone() {
            let codes = &mut step.out.codes.row_mut(&[expert, column])[rows.start..];
            encode(&column_of(square, column - columns.start), 1.0 / *scale, codes);
        }
    }
}

/// # Safety
/// As for [`transpose`].
#[inline(always)]
unsafe fn move_codes(from: &Operand, to: &Fp8Operand, Block { expert, rows, columns }: &Block) {
    let mut square = [[0u8; BLOCK]; BLOCK];
    // SAFETY: the caller's promise.
    unsafe {
        for (row, codes) in rows.clone().zip(&mut square) {
            codes[..columns.len()].copy_from_slice(&from.row(&[*expert, row])[columns.clone()]);
        }
        for (at, column) in columns.clone().enumerate() {
            let codes = &mut to.codes.row_mut::<u8>(&[*expert, column])[rows.start..];
            codes.iter_mut().zip(&square).for_each(|(code, row)| *code = row[at]);
        }
    }
}

/// `scaling` gives the zero point and the scale of a row at one `k`, which `group` codes share.
///
/// # Safety
/// The block lies within the codes.
#[inline(always)]
unsafe fn decode(
    codes: &Plane,
    dtype: DType,
    block: &Block,
    square: &mut Square,
    group: usize,
    scaling: impl Fn(usize, usize) -> [f32; 2],
) {
    const RUN: usize = 16;
    let (fp8, fp4) = (e4m3::values(), mx_block::e2m1_pairs());
    square.as_flattened_mut().fill(0.0);
    for (row, values) in block.rows.clone().zip(square) {
        let mut shared = [0.0; 2];
        for (k, values) in block.columns.clone().step_by(RUN).zip(values.as_chunks_mut::<RUN>().0) {
            if k == block.columns.start || k.is_multiple_of(group) {
                shared = scaling(row, k);
            }
            let first = codes.locate(block.expert, row, dtype.bytes(k));
            // SAFETY: widths are whole runs, whose bytes are adjacent in every layout.
            let bytes = unsafe { std::slice::from_raw_parts(first, dtype.bytes(RUN)) };
            *values = match dtype {
                DType::Bf16 => std::array::from_fn(|i| {
                    f32::from_le_bytes([0, 0, bytes[2 * i], bytes[2 * i + 1]])
                }),
                DType::E2M1 => std::array::from_fn(|i| fp4[usize::from(bytes[i / 2])][i % 2]),
                DType::I4 => std::array::from_fn(|i| {
                    f32::from(((bytes[i / 2] << (4 - i % 2 * 4)) as i8) >> 4)
                }),
                _ => std::array::from_fn(|i| fp8[usize::from(bytes[i])]),
            };
            values.iter_mut().for_each(|value| *value = (*value - shared[0]) * shared[1]);
        }
    }
}
