//! FP8 quantization, one scale block at a time.

use std::ops::Range;

use super::simd::vectorized;
use super::workers::{Workers, pieces};
use crate::Result;
use crate::format::{BLOCK, ScaleBlock, e4m3};
use crate::ops::quantize::BoundConversion;
use crate::ops::{Dequantize, Quantize};

/// At most [`BLOCK`] columns of the valid rows that share scales.
struct Piece {
    matrix: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Piece {
    /// The scale of its `column`th column.
    fn scale(&self, bound: &BoundConversion, column: usize) -> *mut f32 {
        let [height, width] = bound.fp8.block.extent();
        let index = [self.matrix, self.rows.start / height, (self.columns.start + column) / width];
        bound.fp8.scales.element(&index)
    }

    fn scale_count(&self, bound: &BoundConversion) -> usize {
        if bound.fp8.block == ScaleBlock::Column { self.columns.len() } else { 1 }
    }
}

/// # Safety
/// The operands were bound on the CPU.
unsafe fn for_each_piece(
    bound: &BoundConversion,
    workers: &Workers<'_>,
    visit: impl Fn(Piece) + Sync,
) -> Result<()> {
    if bound.floats.is_empty() {
        return Ok(());
    }
    let (shape, height) =
        ([0, 1, 2].map(|axis| bound.floats.shape()[axis]), bound.fp8.block.extent()[0]);
    let task = |matrix, rows| {
        for rows in pieces(rows, height) {
            for columns in pieces(0..shape[2], BLOCK) {
                visit(Piece { matrix, rows: rows.clone(), columns });
            }
        }
    };
    // SAFETY: `bind` checked a count for each matrix.
    unsafe { workers.for_valid_rows(shape, bound.valid_rows.as_ref(), height, &task) }
}

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn quantize(
    op: &Quantize,
    bound: &BoundConversion,
    workers: &Workers<'_>,
) -> Result<()> {
    // SAFETY: pieces lie within the shapes that `bind` checked, and share no code or scale.
    unsafe {
        for_each_piece(bound, workers, |piece| {
            vectorized(
                #[inline(always)]
                || quantize_piece(op, bound, &piece),
            )
        })
    }
}

/// # Safety
/// The piece lies within the bound operands, and no other thread uses its codes or scales.
#[inline(always)]
unsafe fn quantize_piece(op: &Quantize, bound: &BoundConversion, piece: &Piece) {
    let (width, scales) = (piece.columns.len(), piece.scale_count(bound));
    let values = &mut [0.0; BLOCK][..width];
    let start_of = |row| [piece.matrix, row, piece.columns.start];
    // As integers, magnitudes keep their order, and NaN is above infinity.
    let largest = &mut [0i32; BLOCK][..width];
    for row in piece.rows.clone() {
        // SAFETY: the caller's promise.
        unsafe { bound.floats.load_floats(&start_of(row), values) };
        for (largest, value) in largest.iter_mut().zip(&*values) {
            *largest = (*largest).max(value.abs().to_bits() as i32);
        }
    }
    let inverses = &mut [0.0; BLOCK][..width];
    let blocks = largest.chunks(width / scales).zip(inverses.chunks_mut(width / scales));
    for (column, (largest, inverses)) in blocks.enumerate() {
        let scale = op.scales.for_block(largest.iter().copied().fold(0, i32::max) as u32);
        // SAFETY: the caller's promise.
        unsafe { *piece.scale(bound, column) = scale };
        inverses.fill(1.0 / scale);
    }
    for row in piece.rows.clone() {
        // SAFETY: the caller's promise.
        let codes = unsafe {
            if piece.rows.len() > 1 {
                bound.floats.load_floats(&start_of(row), values);
            }
            &mut bound.fp8.codes.row_mut::<u8>(&[piece.matrix, row])[piece.columns.clone()]
        };
        for ((code, value), inverse) in codes.iter_mut().zip(&*values).zip(&*inverses) {
            *code = e4m3::encode(value * inverse);
        }
    }
}

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn dequantize(
    _: &Dequantize,
    bound: &BoundConversion,
    workers: &Workers<'_>,
) -> Result<()> {
    // SAFETY: pieces lie within the shapes that `bind` checked, and are disjoint.
    unsafe { for_each_piece(bound, workers, |piece| dequantize_piece(bound, &piece)) }
}

/// # Safety
/// The piece lies within the bound operands, and no other thread uses its floats.
unsafe fn dequantize_piece(bound: &BoundConversion, piece: &Piece) {
    let (width, decoded) = (piece.columns.len(), e4m3::values());
    let (scales, values) = (&mut [0.0; BLOCK][..width], &mut [0.0; BLOCK][..width]);
    for (column, scales) in scales.chunks_mut(width / piece.scale_count(bound)).enumerate() {
        // SAFETY: the caller's promise.
        scales.fill(unsafe { *piece.scale(bound, column) });
    }
    for row in piece.rows.clone() {
        // SAFETY: the caller's promise.
        let codes =
            unsafe { &bound.fp8.codes.row::<u8>(&[piece.matrix, row])[piece.columns.clone()] };
        for ((value, &code), scale) in values.iter_mut().zip(codes).zip(&*scales) {
            *value = decoded[usize::from(code)] * scale;
        }
        // SAFETY: the caller's promise.
        unsafe { bound.floats.store_floats(&[piece.matrix, row, piece.columns.start], values) };
    }
}
