//! Conversions between `f32` and OCP E4M3 codes.

use std::sync::LazyLock;

use microfloat::f8e4m3fn;

pub(crate) const MAX: f32 = 448.0;
const NAN_CODE: u8 = 0x7F;

/// The value of every code.
pub(crate) fn values() -> &'static [f32; 256] {
    static VALUES: LazyLock<[f32; 256]> =
        LazyLock::new(|| std::array::from_fn(|code| f8e4m3fn::from_bits(code as u8).to_f32()));
    &VALUES
}

/// Rounds to nearest even and saturates; every NaN becomes one code. Unlike the libraries' encoders
/// it has no branches, so loops over it are vectorized.
#[inline(always)]
pub(crate) fn encode(value: f32) -> u8 {
    const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
    const DROPPED_BITS: u32 = 20;
    let magnitude = if value.abs() < MAX { value.abs() } else { MAX };
    // Adding a power of two whose last bit is one step of E4M3 does the rounding, and leaves the
    // number of steps in the sum's low bits.
    let normal = if magnitude > SMALLEST_NORMAL { magnitude } else { SMALLEST_NORMAL };
    let binade = normal.to_bits() & f32::INFINITY.to_bits();
    let steps = (magnitude + f32::from_bits(binade + (DROPPED_BITS << 23))).to_bits() & 0x1F;
    let code = ((binade - SMALLEST_NORMAL.to_bits()) >> DROPPED_BITS) + steps;
    if value.is_nan() { NAN_CODE } else { (code | (value.to_bits() >> 24 & 0x80)) as u8 }
}

#[cfg(test)]
mod tests {
    use rayon::prelude::*;

    use super::*;

    fn check(bits: u32) {
        let value = f32::from_bits(bits);
        let expected = match value.is_nan() {
            true => NAN_CODE,
            false => f8e4m3fn::from_f32(value.clamp(-MAX, MAX)).to_bits(),
        };
        assert_eq!(encode(value), expected, "{value:e}");
    }

    /// Rounding looks at the leading 16 bits, and at whether any other is set.
    #[test]
    fn encodes_like_microfloat_around_every_boundary() {
        for high in 0..=0xFFFF {
            [0, 1, 0x8000, 0xFFFF].into_iter().for_each(|low| check(high << 16 | low));
        }
    }

    #[test]
    #[ignore = "takes a minute of processor time"]
    fn encodes_every_f32_like_microfloat() {
        (0..=u32::MAX).into_par_iter().for_each(check);
    }
}
