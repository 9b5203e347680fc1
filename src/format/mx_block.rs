//! The arithmetic of MX blocks: choosing a scale, and converting codes.

use std::sync::LazyLock;

use microfloat::f4e2m1fn;

use super::{MX_BLOCK, MxScaleRule, e4m3};
use crate::DType;

const F32_MANTISSA_BITS: u32 = 23;
const F32_BIAS: u32 = 127;

/// The scale of a block that holds a NaN or an infinity. It makes every value of the block NaN.
pub(crate) const NAN_SCALE: u8 = 0xFF;

/// The value of an E8M0 scale.
#[inline]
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

/// Every rule is one integer subtraction: take this from the bits of a block's largest magnitude,
/// and the exponent field that remains is the scale.
#[inline]
pub(crate) fn scale_offset(codes: DType, rule: MxScaleRule) -> u32 {
    const MANTISSA: u32 = (1 << F32_MANTISSA_BITS) - 1;
    let (largest, code_mantissa_bits) =
        if codes == DType::E2M1 { (6.0, 1) } else { (e4m3::MAX, 3) };
    let largest = f32::to_bits(largest) - 1f32.to_bits();
    let carry = match rule {
        MxScaleRule::Floor => 0,
        MxScaleRule::RoundUp => MANTISSA - (largest & MANTISSA),
        MxScaleRule::Even => 1 << (F32_MANTISSA_BITS - code_mantissa_bits - 1),
    };
    (largest & !MANTISSA) - carry
}

/// Returns the codes of a block, of which E2M1 fills the first half, and its scale.
#[inline(always)]
pub(crate) fn quantize(
    values: &[f32; MX_BLOCK],
    codes: DType,
    rule: MxScaleRule,
) -> ([u8; MX_BLOCK], u8) {
    // As integers, so that a NaN is the largest.
    let magnitude = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    if !f32::from_bits(magnitude).is_finite() {
        return ([0; MX_BLOCK], NAN_SCALE);
    }
    let scale = magnitude.saturating_sub(scale_offset(codes, rule)) >> F32_MANTISSA_BITS;
    let inverse = f32::from_bits((2 * F32_BIAS - scale) << F32_MANTISSA_BITS);
    let mut packed = [0; MX_BLOCK];
    if codes == DType::E4M3 {
        for (code, value) in packed.iter_mut().zip(values) {
            *code = e4m3::encode(value * inverse);
        }
    } else {
        for (byte, [low, high]) in packed.iter_mut().zip(values.as_chunks().0) {
            *byte = e2m1_code(low * inverse) | e2m1_code(high * inverse) << 4;
        }
    }
    (packed, scale as u8)
}

/// Counts the midpoints that a value has passed. A tie passes only those below an even code.
#[inline(always)]
pub(crate) fn e2m1_code(value: f32) -> u8 {
    let x = value.abs();
    let below_even = u8::from(x >= 0.75) + u8::from(x >= 1.75) + u8::from(x >= 3.5);
    let below_odd = u8::from(x > 0.25) + u8::from(x > 1.25) + u8::from(x > 2.5) + u8::from(x > 5.0);
    (below_even + below_odd) | u8::from(value.is_sign_negative()) << 3
}
