//! The steps of the backward passes.

mod activation;
mod gather;
mod logits;
mod sums;
mod transpose;

use super::add;
use crate::backend::Registry;
use crate::format::{BLOCK, Fp8Scales, e4m3};
use crate::ops::backward::steps::Sorted;
use crate::tensor::Operand;

pub(super) fn register(kernels: &mut Registry) {
    add(kernels, activation::run);
    add(kernels, gather::run);
    add(kernels, logits::every_id);
    add(kernels, logits::run);
    add(kernels, sums::products);
    add(kernels, sums::rows);
    add(kernels, transpose::run);
}

/// The values of one scale block of rows and one of columns.
type Square = [[f32; BLOCK]; BLOCK];

fn new_square() -> Box<Square> {
    vec![[0.0; BLOCK]; BLOCK].try_into().expect("of that length")
}

#[inline(always)]
fn column_of(square: &Square, column: usize) -> [f32; BLOCK] {
    std::array::from_fn(|row| square[row][column])
}

#[inline(always)]
fn scale_of(values: &[f32], scales: Fp8Scales) -> f32 {
    // As integers, magnitudes keep their order, and NaN is above infinity.
    scales.for_block(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)))
}

#[inline(always)]
fn encode(values: &[f32], inverse: f32, codes: &mut [u8]) {
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = e4m3::encode(value * inverse));
}

/// Adds up in eight lanes, which the compiler can vectorize.
#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 8];
    for (a, b) in a.chunks(8).zip(b.chunks(8)) {
        sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
    }
    sums.iter().sum()
}

/// An element of a contiguous FP32 operand.
fn float_at(operand: &Operand, position: usize) -> *mut f32 {
    debug_assert!(position < operand.len());
    operand.as_ptr::<f32>().wrapping_add(position)
}

impl Sorted {
    /// The row of the floats that a sorted row is, and its factor.
    ///
    /// # Safety
    /// The operands fit and lie on the CPU, and `row` is one of the order's.
    unsafe fn source(&self, row: usize) -> Option<(usize, f32)> {
        // SAFETY: the caller's promise, and `index_below` bounds the slot.
        unsafe {
            let slot = self.order.row_slots.index_below(row, self.order.slots())?;
            let factor = self.weights.map_or(1.0, |weights| *float_at(&weights, slot));
            Some((if self.by_token { slot / self.order.top_k } else { row }, factor))
        }
    }
}
