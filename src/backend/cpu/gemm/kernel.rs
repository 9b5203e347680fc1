//! The sums of one tile of the output.
//!
//! Every element is summed in one order. The products of a step are added to zero by rising `k`,
//! and the steps' sums are then added in turn. Lanes hold different columns, so neither the tile
//! nor the width of a vector changes a bit of the result.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};

use super::factor::{Factor, STEP};
use super::panel::LANES;
use crate::backend::cpu::workers::pieces;

/// The rows whose sums are in registers at once: 12 of AVX2's 16, or 24 of NEON's 32.
pub(super) const STRIP_ROWS: usize = 6;

/// The columns of the widest strip. Tiles are best cut at multiples of it.
pub(super) const STRIP_COLUMNS: usize = 2 * LANES;

/// The decoded rows of `a` that are kept at once. Every panel reads them, so they should stay in L2.
const DECODED_BYTES: usize = 192 << 10;

/// `a[rows, depth] * b[columns, depth]^T`.
pub(super) struct Tile<'a> {
    pub a: Factor<'a>,
    pub b: Factor<'a>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub depth: Range<usize>,
}

/// Memory that a thread reuses from tile to tile.
#[derive(Default)]
pub(super) struct Buffers {
    /// By step, then by row.
    decoded: Vec<[f32; STEP]>,
    /// By row, then by panel.
    sums: Vec<[f32; LANES]>,
}

impl Tile<'_> {
    /// Returns the sums of each row.
    ///
    /// # Safety
    /// The factors were bound together on the CPU, and have these ranges. `rows` is not empty,
    /// `columns` is whole panels, and `depth` starts on a step and ends on one or at `k`.
    pub unsafe fn multiply<'b>(
        &self,
        level: Level,
        buffers: &'b mut Buffers,
    ) -> impl Iterator<Item = &'b mut [f32]> + use<'b> {
        buffers.sums.clear();
        buffers.sums.resize(self.rows.len() * self.sums_stride(), [0.0; LANES]);
        // SAFETY: the caller's promise.
        dispatch!(level, simd => unsafe { self.add_with(simd, buffers) });
        let columns = self.columns.len();
        buffers
            .sums
            .chunks_mut(self.sums_stride())
            .map(move |sums| &mut sums.as_flattened_mut()[..columns])
    }

    /// It is odd, so that the rows of a panel do not share sets of the cache.
    fn sums_stride(&self) -> usize {
        (self.columns.len().next_multiple_of(STRIP_COLUMNS) / LANES) | 1
    }

    /// # Safety
    /// As for [`Tile::multiply`].
    #[inline(always)]
    unsafe fn add_with<S: Simd>(&self, simd: S, buffers: &mut Buffers) {
        // SAFETY: the caller's promise.
        unsafe {
            // A panel is one register of AVX-512, so it takes two to fill as many as the others do.
            if const { S::f32s::LEN == LANES } {
                self.add_products::<S, 2>(simd, buffers);
            } else {
                self.add_products::<S, 1>(simd, buffers);
            }
        }
    }

    /// # Safety
    /// As for [`Tile::multiply`].
    #[inline(always)]
    unsafe fn add_products<S: Simd, const PANELS: usize>(
        &self,
        simd: S,
        Buffers { decoded, sums }: &mut Buffers,
    ) {
        let rows = self.rows.len();
        let steps = (DECODED_BYTES / size_of::<[f32; STEP]>() / rows).max(1);
        for depth in pieces(self.depth.clone(), steps * STEP) {
            decoded.resize(decoded.len().max(rows * depth.len().div_ceil(STEP)), [0.0; STEP]);
            // `vectorize` gives each part a frame of its own. Unoptimized, one frame takes a megabyte.
            // SAFETY: the caller's promise.
            unsafe {
                simd.vectorize(
                    #[inline(always)]
                    || self.decode_rows(simd, &depth, decoded),
                );
                if rows == 1 {
                    simd.vectorize(
                        #[inline(always)]
                        || self.add_to_one_row(simd, depth, decoded, sums),
                    );
                } else {
                    simd.vectorize(
                        #[inline(always)]
                        || self.add_to_strips::<S, PANELS>(simd, depth, decoded, sums),
                    );
                }
            }
        }
    }

    /// # Safety
    /// As for [`Tile::multiply`], and `depth` is some of the tile's steps.
    #[inline(always)]
    unsafe fn decode_rows<S: Simd>(
        &self,
        simd: S,
        depth: &Range<usize>,
        decoded: &mut [[f32; STEP]],
    ) {
        for (step, decoded) in pieces(depth.clone(), STEP).zip(decoded.chunks_mut(self.rows.len()))
        {
            for (row, out) in self.rows.clone().zip(decoded) {
                // SAFETY: the caller's promise.
                unsafe { self.a.decode_row(simd, row, &step, out) };
            }
        }
    }

    /// Multiplies each vector of `b` as soon as it is decoded, since no other row needs it.
    ///
    /// # Safety
    /// As for [`Tile::decode_rows`].
    #[inline(always)]
    unsafe fn add_to_one_row<S: Simd>(
        &self,
        simd: S,
        depth: Range<usize>,
        decoded: &[[f32; STEP]],
        sums: &mut [[f32; LANES]],
    ) {
        let spare = &mut [[0; STEP]; LANES];
        for (column, total) in self.columns.clone().step_by(LANES).zip(sums) {
            for (step, a) in pieces(depth.clone(), STEP).zip(decoded) {
                let mut sum = f32x16::splat(simd, 0.0);
                // SAFETY: the caller's promise.
                unsafe {
                    self.b.panel(simd, column, &step, &depth, spare).decode(
                        #[inline(always)]
                        |k, b| sum = b.mul_add(a[k], sum),
                    )
                };
                (sum + f32x16::simd_from(simd, *total)).store_array(total);
            }
        }
    }

    /// Decodes `PANELS` panels into L1, and multiplies each strip of rows by them.
    ///
    /// # Safety
    /// As for [`Tile::decode_rows`].
    #[inline(always)]
    unsafe fn add_to_strips<S: Simd, const PANELS: usize>(
        &self,
        simd: S,
        depth: Range<usize>,
        decoded: &[[f32; STEP]],
        sums: &mut [[f32; LANES]],
    ) {
        let (spare, stride) = (&mut [[0; STEP]; LANES], self.sums_stride());
        let panels = &mut [[f32x16::splat(simd, 0.0); PANELS]; STEP];
        for columns in pieces(self.columns.clone(), PANELS * LANES) {
            let sums = &mut sums[(columns.start - self.columns.start) / LANES..];
            for (step, a) in pieces(depth.clone(), STEP).zip(decoded.chunks(self.rows.len())) {
                // A last panel that is missing keeps old values, and its sums are never read.
                for (index, column) in columns.clone().step_by(LANES).enumerate().take(PANELS) {
                    // SAFETY: the caller's promise.
                    unsafe {
                        self.b.panel(simd, column, &step, &depth, spare).decode(
                            #[inline(always)]
                            |k, b| panels[k][index] = b,
                        )
                    };
                }
                let b = &panels[..step.len()];
                for (a, sums) in a.chunks(STRIP_ROWS).zip(sums.chunks_mut(STRIP_ROWS * stride)) {
                    match a.len() {
                        1 => add_to_strip::<S, 1, PANELS>(simd, a, b, sums, stride),
                        2 => add_to_strip::<S, 2, PANELS>(simd, a, b, sums, stride),
                        3 => add_to_strip::<S, 3, PANELS>(simd, a, b, sums, stride),
                        4 => add_to_strip::<S, 4, PANELS>(simd, a, b, sums, stride),
                        5 => add_to_strip::<S, 5, PANELS>(simd, a, b, sums, stride),
                        _ => add_to_strip::<S, STRIP_ROWS, PANELS>(simd, a, b, sums, stride),
                    }
                }
            }
        }
    }
}

/// The microkernel: one step of `ROWS` rows by `PANELS` panels, summed in registers.
#[inline(always)]
fn add_to_strip<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    a: &[[f32; STEP]],
    b: &[[f32x16<S>; PANELS]],
    totals: &mut [[f32; LANES]],
    stride: usize,
) {
    let (a, mut sums) = (&a[..ROWS], [[f32x16::splat(simd, 0.0); PANELS]; ROWS]);
    for k in 0..b.len().min(STEP) {
        for row in 0..ROWS {
            for panel in 0..PANELS {
                sums[row][panel] = b[k][panel].mul_add(a[row][k], sums[row][panel]);
            }
        }
    }
    for row in 0..ROWS {
        for panel in 0..PANELS {
            let total = &mut totals[row * stride + panel];
            (sums[row][panel] + f32x16::simd_from(simd, *total)).store_array(total);
        }
    }
}

#[cfg(test)]
mod tests;
