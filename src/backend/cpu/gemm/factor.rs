//! One matrix of `a` or `b`, in any format and layout, read one step along `k` at a time.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u8x64, u32x16};
use half::bf16;

use super::codes::{Values, e8m0_values};
use super::panel::{LANES, Panel, PanelScales, RUN, Rows};
use super::weight_only;
use crate::DType;
use crate::format::{BLOCK, Fp8Operand, MX_BLOCK, Mx, Tile, WeightOnly, mx_block};
use crate::ops::mx::Plane;
use crate::tensor::Operand;

/// The depth that is decoded at once: one FP8 scale block, or four MX blocks.
pub(super) const STEP: usize = BLOCK;

#[derive(Clone, Copy)]
pub(super) struct Factor<'a> {
    codes: Plane,
    dtype: DType,
    /// The bytes from one code of a row to the next. It is 1 unless `k` is stored first.
    code_stride: usize,
    scales: Scales<'a>,
    matrix: usize,
}

#[derive(Clone, Copy)]
enum Scales<'a> {
    Fp8(&'a Fp8Operand),
    Mx(&'a Plane),
    /// Only `a` is this, and only `b` is the next.
    Floats(&'a Operand),
    WeightOnly(&'a WeightOnly<Operand>),
}

impl<'a> Factor<'a> {
    pub fn fp8(operand: &'a Fp8Operand, matrix: usize) -> Self {
        let (codes, code_stride) =
            (Plane::of(&operand.codes, Tile::NONE), operand.codes.strides()[2]);
        Self { codes, dtype: DType::E4M3, code_stride, scales: Scales::Fp8(operand), matrix }
    }

    pub fn mx(planes: &'a Mx<Plane>, dtype: DType, matrix: usize) -> Self {
        let scales = Scales::Mx(&planes.scales);
        Self { codes: planes.codes, dtype, code_stride: 1, scales, matrix }
    }

    /// Its values are rounded to BF16.
    pub fn floats(operand: &'a Operand, matrix: usize) -> Self {
        Self::plain(operand, Scales::Floats(operand), matrix)
    }

    pub fn weight_only(weights: &'a WeightOnly<Operand>, matrix: usize) -> Self {
        Self::plain(&weights.codes, Scales::WeightOnly(weights), matrix)
    }

    fn plain(codes: &Operand, scales: Scales<'a>, matrix: usize) -> Self {
        let (codes, dtype) = (Plane::of(codes, Tile::NONE), codes.dtype);
        Self { codes, dtype, code_stride: 1, scales, matrix }
    }

    /// For codes in which each part of `k` is stored as a matrix of its own.
    pub fn packed_part(mut self, part: &Range<usize>) -> Self {
        self.codes.address += self.codes.rows.saturating_sub(1) * part.start;
        self.codes.row_stride = part.len();
        self
    }

    #[inline(always)]
    fn code(&self, row: usize, k: usize) -> *const u8 {
        self.codes.locate(self.matrix, row, self.dtype.bytes(k * self.code_stride))
    }

    /// Writes the values of one row, times their scales. Those beyond `depth` are unspecified.
    ///
    /// # Safety
    /// The factor was bound on the CPU as `a`, so a step's E4M3 codes are in one tile. It has this
    /// row, and `depth` is one of its steps.
    #[inline(always)]
    pub unsafe fn decode_row<S: Simd>(
        &self,
        simd: S,
        row: usize,
        depth: &Range<usize>,
        out: &mut [f32; STEP],
    ) {
        if let Scales::Floats(operand) = self.scales {
            let values = &mut out[..depth.len()];
            // SAFETY: the caller's promise.
            unsafe { operand.load_floats(&[self.matrix, row, depth.start], values) };
            if self.dtype != DType::Bf16 {
                values.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
            }
            return;
        }
        let first = self.code(row, depth.start);
        let mut gathered;
        // SAFETY: the caller's promise; `bind` checked the scales' shape against the codes'.
        let (codes, scales) = unsafe {
            let codes = if self.code_stride == 1 && depth.len() == STEP {
                &*first.cast::<[u8; STEP]>()
            } else {
                gathered = [0; STEP];
                self.gather(first, &mut gathered[..depth.len()]);
                &gathered
            };
            match self.scales {
                Scales::Fp8(operand) => (codes, [*self.fp8_scale(operand, row, depth.start); 4]),
                Scales::Mx(plane) => {
                    let scales = plane.locate(self.matrix, row, depth.start / MX_BLOCK);
                    (codes, (*scales.cast::<[u8; 4]>()).map(mx_block::scale_value))
                }
                Scales::Floats(_) | Scales::WeightOnly(_) => unreachable!("`a` has E4M3 codes"),
            }
        };
        for half in 0..2 {
            let values =
                Values::of_e4m3(u8x64::from_slice(simd, &codes[64 * half..][..64])).in_order();
            for (quarter, values) in values.into_iter().enumerate() {
                let at = 64 * half + 16 * quarter;
                (values * scales[at / MX_BLOCK]).store_slice(&mut out[at..][..16]);
            }
        }
    }

    /// One step of the rows from `row` on. Codes that are stored with `k` first are copied to
    /// `spare`, which must then stay as it is until the panel is decoded. `pass` is the depth
    /// that is read before the next rows are.
    ///
    /// # Safety
    /// The factor was bound on the CPU as `b`. `row` is one of its rows and a multiple of
    /// [`LANES`], and `depth` is one of its steps.
    #[inline(always)]
    pub unsafe fn panel<S: Simd>(
        &self,
        simd: S,
        row: usize,
        depth: &Range<usize>,
        pass: &Range<usize>,
        spare: &mut [[u8; STEP]; LANES],
    ) -> Panel<S> {
        // A panel's rows are in one tile, or else in plain rows.
        let mut rows = Rows { first: self.code(row, depth.start), stride: row_stride(&self.codes) };
        let next = self.next_panel(row, depth.start, pass);
        if self.code_stride != 1 {
            for (lane, codes) in spare.iter_mut().enumerate() {
                // SAFETY: the caller's promise; `validate` checked that `n` is whole panels.
                unsafe {
                    self.gather(rows.first.add(lane * rows.stride), &mut codes[..depth.len()])
                };
            }
            rows = Rows { first: spare.as_ptr().cast(), stride: STEP };
        }
        // SAFETY: the caller's promise.
        let scales = unsafe { self.panel_scales(simd, row, depth) };
        let run_stride = RUN * self.codes.tile.rows;
        Panel { dtype: self.dtype, rows, run_stride, depth: depth.len(), scales, next }
    }

    /// The share of the next panel's codes to prefetch during the step at `k`.
    #[inline(always)]
    fn next_panel(&self, row: usize, k: usize, pass: &Range<usize>) -> Rows {
        let below = LANES * self.codes.row_stride;
        // Memory is faster when it is read in order, which suits a panel that has no gaps.
        if self.codes.tile != Tile::NONE || self.dtype.bytes(pass.len()) == self.codes.row_stride {
            let before = LANES * self.dtype.bytes(k - pass.start);
            Rows {
                first: self.code(row, pass.start).wrapping_add(below + before),
                stride: self.dtype.bytes(STEP),
            }
        } else {
            Rows { first: self.code(row, k).wrapping_add(below), stride: self.codes.row_stride }
        }
    }

    /// The scales of each row of a panel, for one step.
    ///
    /// # Safety
    /// As for [`Factor::panel`].
    #[inline(always)]
    unsafe fn panel_scales<S: Simd>(
        &self,
        simd: S,
        row: usize,
        depth: &Range<usize>,
    ) -> PanelScales<S> {
        let k = depth.start;
        let (first, stride) = match self.scales {
            Scales::WeightOnly(weights) => {
                // SAFETY: the caller's promise.
                return unsafe { weight_only::scales(simd, weights, [self.matrix, row], depth) };
            }
            Scales::Floats(_) => unreachable!("`b` has codes"),
            Scales::Fp8(operand) => {
                let stride =
                    if operand.block.extent()[0] == 1 { operand.scales.strides()[1] } else { 0 };
                (self.fp8_scale(operand, row, k).cast::<u8>(), stride * size_of::<f32>())
            }
            Scales::Mx(plane) => {
                (plane.locate(self.matrix, row, k / MX_BLOCK).cast_const(), row_stride(plane))
            }
        };
        // SAFETY: the caller's promise; `bind` checked that each row has an aligned word there.
        let word = |lane: usize| unsafe { *first.add(lane * stride).cast::<u32>() };
        let words =
            if stride == 0 { u32x16::splat(simd, word(0)) } else { u32x16::from_fn(simd, word) };
        if let Scales::Fp8(_) = self.scales {
            return PanelScales::new([f32x16::from_bits(words); 8]);
        }
        PanelScales::for_each_32([
            e8m0_values(words),
            e8m0_values(words >> 8),
            e8m0_values(words >> 16),
            e8m0_values(words >> 24),
        ])
    }

    #[inline(always)]
    fn fp8_scale(&self, operand: &Fp8Operand, row: usize, k: usize) -> *const f32 {
        let row = if operand.block.extent()[0] == 1 { row } else { row / BLOCK };
        operand.scales.element(&[self.matrix, row, k / BLOCK])
    }

    /// # Safety
    /// A row has `out.len()` codes from `first` on.
    unsafe fn gather(&self, first: *const u8, out: &mut [u8]) {
        for (index, code) in out.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *code = unsafe { *first.add(index * self.code_stride) };
        }
    }
}

/// The bytes from one row of a panel to the next.
#[inline(always)]
fn row_stride(plane: &Plane) -> usize {
    if plane.tile == Tile::NONE { plane.row_stride } else { plane.tile.bytes }
}
