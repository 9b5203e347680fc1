//! One step of 16 rows of `b`, decoded so that each row has a lane of a vector.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u8x16, u8x64, u32x4, u32x16};

use super::codes::{E2M1, INT4, Values};
use crate::DType;

/// The rows of a panel, which are columns of the output.
pub(super) const LANES: usize = 16;

/// The bytes of a row that are adjacent in every layout.
pub(super) const RUN: usize = 16;

/// Where [`LANES`] rows start.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub first: *const u8,
    pub stride: usize,
}

/// Each row has `depth` codes, in whole runs that are `run_stride` bytes apart.
pub(super) struct Panel<S: Simd> {
    pub dtype: DType,
    pub rows: Rows,
    pub run_stride: usize,
    pub depth: usize,
    pub scales: PanelScales<S>,
    /// The bytes to prefetch, as pieces of a row's size. They need not exist.
    pub next: Rows,
}

/// A value is its code times a factor, plus an offset if the code has 4 bits.
pub(super) struct PanelScales<S: Simd> {
    /// For each 16 of the step.
    pub factors: [f32x16<S>; 8],
    /// For each 32.
    pub offsets: [f32x16<S>; 4],
}

impl<S: Simd> PanelScales<S> {
    #[inline(always)]
    pub fn new(factors: [f32x16<S>; 8]) -> Self {
        // Adding -0 changes no value.
        Self { factors, offsets: [f32x16::splat(factors[0].simd, -0.0); 4] }
    }

    #[inline(always)]
    pub fn for_each_32([a, b, c, d]: [f32x16<S>; 4]) -> Self {
        Self::new([a, a, b, b, c, c, d, d])
    }
}

impl<S: Simd> Panel<S> {
    /// Calls `take(k, values)` for each `k` of the step in turn. The values include their scales.
    ///
    /// # Safety
    /// The codes are where the fields say.
    #[inline(always)]
    pub unsafe fn decode(&self, mut take: impl FnMut(usize, f32x16<S>)) {
        let PanelScales { factors, offsets } = &self.scales;
        if self.dtype.bits() == 4 {
            let table = if self.dtype == DType::E2M1 { E2M1 } else { INT4 };
            for run in 0..(self.depth / (2 * RUN)).min(4) {
                // SAFETY: the caller's promise.
                let (words, offset) = (unsafe { self.transposed(run) }, offsets[run]);
                for (word, codes) in words.into_iter().enumerate() {
                    let even = Values::of_nibbles(table, codes & 0xF);
                    let odd = Values::of_nibbles(table, codes >> 4);
                    let scale = factors[2 * run + word / 2];
                    for byte in 0..4 {
                        let k = 2 * (run * RUN + 4 * word + byte);
                        take(k, even.every_fourth(byte).mul_add(scale, offset));
                        take(k + 1, odd.every_fourth(byte).mul_add(scale, offset));
                    }
                }
            }
        } else if self.dtype == DType::Bf16 {
            for run in 0..(self.depth / (RUN / 2)).min(16) {
                // SAFETY: the caller's promise.
                for (word, pairs) in unsafe { self.transposed(run) }.into_iter().enumerate() {
                    let (k, pairs) = (run * RUN / 2 + 2 * word, pairs.bitcast::<u32x16<S>>());
                    take(k, f32x16::from_bits(pairs << 16));
                    take(k + 1, f32x16::from_bits(pairs & 0xFFFF_0000));
                }
            }
        } else {
            for (run, &scale) in factors.iter().enumerate().take(self.depth / RUN) {
                // SAFETY: the caller's promise.
                let words = unsafe { self.transposed(run) };
                for (word, codes) in words.into_iter().enumerate() {
                    let values = Values::of_e4m3(codes);
                    for byte in 0..4 {
                        take(run * RUN + 4 * word + byte, values.every_fourth(byte) * scale);
                    }
                }
            }
        }
    }

    /// One run of every row. Vector `i` has the `i`th four bytes of each row, in that row's lane.
    ///
    /// # Safety
    /// The rows have this run.
    #[inline(always)]
    unsafe fn transposed(&self, run: usize) -> [u8x64<S>; 4] {
        self.prefetch(run);
        let (simd, first) =
            (self.scales.factors[0].simd, self.rows.first.wrapping_add(run * self.run_stride));
        // Vector `i` starts with rows `i`, `i + 4` and so on, so that no word leaves its 128 bits.
        let mut runs = [[[0; RUN]; 4]; 4];
        for row in 0..LANES {
            // SAFETY: the caller's promise.
            runs[row % 4][row / 4] = unsafe { *first.add(row * self.rows.stride).cast() };
        }
        let (a, b) = exchange::<S, 1, 3>(joined(simd, runs[0]), joined(simd, runs[1]));
        let (c, d) = exchange::<S, 1, 3>(joined(simd, runs[2]), joined(simd, runs[3]));
        let ((first, third), (second, fourth)) =
            (exchange::<S, 2, 2>(a, c), exchange::<S, 2, 2>(b, d));
        [first.bitcast(), second.bitcast(), third.bitcast(), fourth.bitcast()]
    }

    /// Asks for a run's share of [`Panel::next`]. Processors do not foresee 16 short rows that are
    /// read side by side.
    #[inline(always)]
    fn prefetch(&self, run: usize) {
        const LINE: usize = 64;
        let stride = self.next.stride;
        let [first, second, per_run] = match self.dtype.bits() {
            4 => [stride, 2 * stride, 4 * stride],
            8 => [LINE, stride, 2 * stride],
            _ => [LINE, 2 * LINE, stride],
        };
        let start = self.next.first.wrapping_add(run * per_run);
        for offset in [0, first, second, first + second] {
            prefetch(start.wrapping_add(offset));
        }
    }
}

#[inline(always)]
fn joined<S: Simd>(simd: S, [a, b, c, d]: [[u8; RUN]; 4]) -> u32x16<S> {
    let front = u8x16::simd_from(simd, a).combine(u8x16::simd_from(simd, b));
    front.combine(u8x16::simd_from(simd, c).combine(u8x16::simd_from(simd, d))).bitcast()
}

/// Half of a 4x4 transposition: swaps the odd groups of `WORDS` words in `a` with the even ones in
/// `b`. `REST` is `4 - WORDS`.
#[inline(always)]
fn exchange<S: Simd, const WORDS: usize, const REST: usize>(
    a: u32x16<S>,
    b: u32x16<S>,
) -> (u32x16<S>, u32x16<S>) {
    let even = if WORDS == 1 { [!0, 0, !0, 0] } else { [!0, !0, 0, 0] };
    let even = u32x16::block_splat(u32x4::simd_from(a.simd, even));
    let (from_a, from_b) = (a.slide_within_blocks::<WORDS>(a), b.slide_within_blocks::<REST>(b));
    (a & even | from_b & !even, from_a & even | b & !even)
}

/// A hint, for which stable Rust has no portable form.
#[inline(always)]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it, and it faults on no address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it faults on no address, and changes no register.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
