//! Seeded inputs, and the oracles' own reading of the number formats.

use std::sync::LazyLock;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub fn rng(seed: u64) -> SmallRng {
    SmallRng::seed_from_u64(seed)
}

/// Close to a standard normal: a centred sum of four uniform numbers.
pub fn bell(rng: &mut SmallRng) -> f32 {
    let bits: u64 = rng.random();
    let sum: u32 = (0..4).map(|part| u32::from((bits >> (16 * part)) as u16)).sum();
    (sum as f32 / 65535.0 - 2.0) * 3f32.sqrt()
}

/// The value of each E4M3 code, from the bit layout in the OCP specification.
pub static E4M3: LazyLock<[f64; 256]> = LazyLock::new(|| {
    std::array::from_fn(|code| {
        let (exponent, fraction) = (code as i32 >> 3 & 15, (code & 7) as f64 / 8.0);
        let magnitude = match exponent {
            0 => fraction * 2f64.powi(-6),
            15 if code & 7 == 7 => f64::NAN,
            _ => (1.0 + fraction) * 2f64.powi(exponent - 7),
        };
        if code & 0x80 == 0 { magnitude } else { -magnitude }
    })
});

/// The value of each E2M1 code.
pub const E2M1: [f64; 16] =
    [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];
