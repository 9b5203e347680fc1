//! The arithmetic of MX blocks: choosing a scale, and converting codes.

use std::sync::LazyLock;

use microfloat::f4e2m1fn;

use super::MxScaleRule;
use crate::DType;

const F32_MANTISSA_BITS: u32 = 23;
const F32_BIAS: u32 = 127;

/// The scale of a block that holds a NaN or an infinity. It makes every value of the block NaN.
pub(crate) const NAN_SCALE: u8 = 0xFF;

/// The value of an E8M0 scale.
pub(crate) fn scale_value(scale: u8) -> f32 {
    match scale {
        0 => f32::MIN_POSITIVE / 2.0,
        NAN_SCALE => f32::NAN,
        _ => f32::from_bits(u32::from(scale) << F32_MANTISSA_BITS),
    }
}

/// The values of the two E2M1 codes in each byte.
pub(crate) fn e2m1_pairs() -> &'static [[f32; 2]; 256] {
    static PAIRS: LazyLock<[[f32; 2]; 256]> = LazyLock::new(|| {
        let value = |code: usize| f4e2m1fn::from_bits(code as u8).to_f32();
        std::array::from_fn(|byte| [value(byte & 15), value(byte >> 4)])
    });
    &PAIRS
}

/// The shape of E4M3 or E2M1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Minifloat {
    bits: u32,
    mantissa_bits: u32,
    smallest_normal: f32,
    largest: f32,
}

impl Minifloat {
    pub fn of(codes: DType) -> Self {
        match codes {
            DType::E2M1 => Self { bits: 4, mantissa_bits: 1, smallest_normal: 1.0, largest: 6.0 },
            _ => Self { bits: 8, mantissa_bits: 3, smallest_normal: 1.0 / 64.0, largest: 448.0 },
        }
    }

    /// Every rule is one integer subtraction: take this from the bits of a block's largest
    /// magnitude, and the exponent field that remains is the scale.
    pub fn scale_offset(self, rule: MxScaleRule) -> u32 {
        let mantissa_mask = (1 << F32_MANTISSA_BITS) - 1;
        let largest = self.largest.to_bits() - 1f32.to_bits();
        let carry = match rule {
            MxScaleRule::Floor => 0,
            MxScaleRule::RoundUp => mantissa_mask - (largest & mantissa_mask),
            MxScaleRule::Even => 1 << (F32_MANTISSA_BITS - self.mantissa_bits - 1),
        };
        (largest & !mantissa_mask) - carry
    }

    /// Returns the scale of a block, and writes one code per byte.
    pub fn quantize(self, rule: MxScaleRule, values: &[f32], codes: &mut [u8]) -> u8 {
        // As integers, so that a NaN is the largest.
        let magnitude = values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
        if !f32::from_bits(magnitude).is_finite() {
            codes.fill(0);
            return NAN_SCALE;
        }
        let scale = magnitude.saturating_sub(self.scale_offset(rule)) >> F32_MANTISSA_BITS;
        let inverse = f32::from_bits((2 * F32_BIAS - scale) << F32_MANTISSA_BITS);
        codes.iter_mut().zip(values).for_each(|(code, value)| *code = self.encode(value * inverse));
        scale as u8
    }

    /// Rounds a finite value to nearest, ties to even, and saturates.
    fn encode(self, value: f32) -> u8 {
        let magnitude = value.abs().min(self.largest);
        let exponent = magnitude.max(self.smallest_normal).to_bits() >> F32_MANTISSA_BITS;
        // The last place of this number is that of the code, so the addition does the rounding.
        let shifter = (exponent + F32_MANTISSA_BITS - self.mantissa_bits) << F32_MANTISSA_BITS;
        let significand = (magnitude + f32::from_bits(shifter)).to_bits() - shifter;
        let binades = exponent - (self.smallest_normal.to_bits() >> F32_MANTISSA_BITS);
        let sign = u32::from(value.is_sign_negative()) << (self.bits - 1);
        (sign | ((binades << self.mantissa_bits) + significand)) as u8
    }
}
