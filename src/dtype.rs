//! Element types.

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE binary64.
    F64,
    /// IEEE binary32.
    F32,
    /// IEEE binary16.
    F16,
    /// bfloat16.
    Bf16,
    /// OCP FP8 with 4 exponent and 3 mantissa bits: at most 448, with no infinities.
    E4M3,
    /// OCP FP4. Two share a byte, the even index in the low nibble.
    E2M1,
    /// An OCP MX scale: byte `b` means `2^(b - 127)`.
    E8M0,
    /// Signed 64-bit integer.
    I64,
    /// Signed 32-bit integer.
    I32,
    /// Signed 16-bit integer.
    I16,
    /// Signed 8-bit integer.
    I8,
    /// Signed 4-bit integer, packed like [`DType::E2M1`].
    I4,
    /// A byte.
    U8,
}

impl DType {
    /// The width of one element.
    pub const fn bits(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 64,
            Self::F32 | Self::I32 => 32,
            Self::F16 | Self::Bf16 | Self::I16 => 16,
            Self::E4M3 | Self::E8M0 | Self::I8 | Self::U8 => 8,
            Self::E2M1 | Self::I4 => 4,
        }
    }

    /// The size of `elements` elements. Every view's extent is small enough for this.
    pub(crate) const fn bytes(self, elements: usize) -> usize {
        (elements * self.bits()).div_ceil(8)
    }
}

trait Sealed {}

/// A Rust type that stands for a [`DType`]. The other types cross to the host as bytes.
#[expect(private_bounds, reason = "sealed: a wrong size would read out of bounds")]
pub trait Element: Sealed + bytemuck::Pod + Send + Sync {
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f64 => F64, f32 => F32, f16 => F16, bf16 => Bf16);
elements!(i64 => I64, i32 => I32, i16 => I16, i8 => I8, u8 => U8);
