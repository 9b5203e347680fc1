//! Decoding 64 bytes of codes at once. BF16 holds the value of every code, so each of its two bytes
//! is found with byte operations. No subnormal is made on the way, which would be slow on some
//! processors and flushed to zero in some programs.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u8x16, u8x64, u16x32, u32x16};

/// 64 BF16 values, as their low bytes and their high bytes.
#[derive(Clone, Copy)]
pub(super) struct Values<S: Simd> {
    low: u8x64<S>,
    high: u8x64<S>,
}

/// The BF16 bits of an E4M3 code, were it a normal number.
const fn as_normal(code: usize) -> u16 {
    (((code & 0x80) << 8) + ((code & 0x7F) << 4) + ((127 - 7) << 7)) as u16
}

const fn bf16_bits(value: f32) -> u16 {
    (value.to_bits() >> 16) as u16
}

/// By the high nibble of an E4M3 code.
const E4M3_HIGH: [u8; 16] = {
    let (mut table, mut nibble) = ([0; 16], 0);
    while nibble < 16 {
        table[nibble] = as_normal(nibble << 4).to_le_bytes()[1];
        nibble += 1;
    }
    table
};

/// What to add to the low and the high byte of the codes that are not normal numbers. The index is
/// the magnitude plus 1, in 7 bits: NaN comes first, and then zero and the subnormals.
const E4M3_CORRECTIONS: [[u8; 16]; 2] = {
    let (mut tables, mut index) = ([[0; 16]; 2], 0);
    while index <= 8 {
        let magnitude = (index + 0x7F) & 0x7F;
        let value = if index == 0 { 0x7FC0 } else { bf16_bits(magnitude as f32 / 512.0) };
        let (right, wrong) = (value.to_le_bytes(), as_normal(magnitude).to_le_bytes());
        tables[0][index] = right[0].wrapping_sub(wrong[0]);
        tables[1][index] = right[1].wrapping_sub(wrong[1]);
        index += 1;
    }
    tables
};

/// The low and the high byte of each 4-bit code.
pub(super) type Nibbles = [[u8; 16]; 2];

const fn nibbles(values: [f32; 16]) -> Nibbles {
    let (mut tables, mut code) = ([[0; 16]; 2], 0);
    while code < 16 {
        [tables[0][code], tables[1][code]] = bf16_bits(values[code]).to_le_bytes();
        code += 1;
    }
    tables
}

pub(super) const E2M1: Nibbles =
    nibbles([0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.]);
pub(super) const INT4: Nibbles =
    nibbles([0., 1., 2., 3., 4., 5., 6., 7., -8., -7., -6., -5., -4., -3., -2., -1.]);

/// Each index is below 16.
#[inline(always)]
fn look_up<S: Simd>(table: [u8; 16], indices: u8x64<S>) -> u8x64<S> {
    u8x64::block_splat(u8x16::simd_from(indices.simd, table)).swizzle_dyn_within_blocks(indices)
}

impl<S: Simd> Values<S> {
    #[inline(always)]
    pub fn of_e4m3(codes: u8x64<S>) -> Self {
        let special = ((codes + 1) & 0x7F).min(15);
        Self {
            low: (codes << 4) + look_up(E4M3_CORRECTIONS[0], special),
            high: look_up(E4M3_HIGH, codes >> 4) + look_up(E4M3_CORRECTIONS[1], special),
        }
    }

    /// Each byte has one code, in its low nibble.
    #[inline(always)]
    pub fn of_nibbles(table: Nibbles, codes: u8x64<S>) -> Self {
        Self { low: look_up(table[0], codes), high: look_up(table[1], codes) }
    }

    /// Every fourth value, starting at `first`. This moves nothing between 32-bit lanes.
    #[inline(always)]
    pub fn every_fourth(self, first: usize) -> f32x16<S> {
        let (low, high) = (self.low.bitcast::<u16x32<S>>(), self.high.bitcast::<u16x32<S>>());
        let pairs = if first & 1 == 0 { high << 8 | low & 0xFF } else { high & 0xFF00 | low >> 8 };
        let pairs = pairs.bitcast::<u32x16<S>>();
        f32x16::from_bits(if first < 2 { pairs << 16 } else { pairs & 0xFFFF_0000 })
    }

    #[inline(always)]
    pub fn in_order(self) -> [f32x16<S>; 4] {
        let (front, back) = self.low.interleave(self.high);
        let (a, b) = front.bitcast::<u16x32<S>>().widen();
        let (c, d) = back.bitcast::<u16x32<S>>().widen();
        [(a << 16).bitcast(), (b << 16).bitcast(), (c << 16).bitcast(), (d << 16).bitcast()]
    }
}

/// The values of the E8M0 scales in the low byte of each lane.
#[inline(always)]
pub(super) fn e8m0_values<S: Simd>(words: u32x16<S>) -> f32x16<S> {
    // The smallest scale is the subnormal with only this bit, which also turns infinity into NaN.
    const HALF: u32 = 1 << 22;
    let bits = (words & 0xFF) << 23;
    let is_end = ((words + 1) & 0xFE).simd_eq(0);
    f32x16::from_bits(is_end.select(bits | HALF, bits))
}
