//! Conversions between `f32` and OCP E4M3 codes.

use std::sync::LazyLock;

use microfloat::f8e4m3fn;

/// The value of every code.
pub(crate) fn values() -> &'static [f32; 256] {
    static VALUES: LazyLock<[f32; 256]> =
        LazyLock::new(|| std::array::from_fn(|code| f8e4m3fn::from_bits(code as u8).to_f32()));
    &VALUES
}
