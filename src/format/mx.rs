//! The OCP microscaling formats, and AITER's preshuffled layouts of them.

use crate::{DType, Frozen, Result, Stream, Tensor, View, ViewMut};

/// The elements of a row that share one scale.
pub(crate) const MX_BLOCK: usize = 32;

/// The multiple that shuffled layouts pad rows to, in elements: the depth of one matrix instruction.
pub(crate) const MX_STEP: usize = 128;

/// The scale 1.0, which fills the padding of scales. Codes are padded with zeros.
pub(crate) const PADDING_SCALE: u8 = 0x7F;

/// How the codes and the scales of each matrix are arranged.
///
/// A shuffled array is cut into tiles, which are stored one after the other, row-major inside and
/// out. It is contiguous, and padded to whole tiles and to a `k` that is a multiple of 128, with
/// codes of 0 and scales of 1. The bytes are those of AITER's `shuffle_mxfp8fp4_*` functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MxLayout {
    /// Plain codes and plain scales, as in checkpoints. Rows may have gaps between them.
    #[default]
    RowMajor,
    /// Plain codes with `k` padded, and scales in tiles of 32 rows by 4 bytes.
    ShuffledScales,
    /// For activations: codes in tiles of 2 rows by 128 bytes, and shuffled scales. FP8 only.
    ShuffledA,
    /// For weights: codes in tiles of 16 rows by 16 bytes, and shuffled scales.
    ShuffledB,
}

/// The rows and bytes of a tile. Both are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tile {
    pub rows: usize,
    pub bytes: usize,
}

impl Tile {
    /// Tiles of one row leave an array as it is.
    pub const NONE: Self = Self { rows: 1, bytes: 1 };
}

impl MxLayout {
    pub(crate) const fn code_tile(self) -> Tile {
        match self {
            Self::RowMajor | Self::ShuffledScales => Tile::NONE,
            Self::ShuffledA => Tile { rows: 2, bytes: 128 },
            Self::ShuffledB => Tile { rows: 16, bytes: 16 },
        }
    }

    pub(crate) const fn scale_tile(self) -> Tile {
        match self {
            Self::RowMajor => Tile::NONE,
            _ => Tile { rows: 32, bytes: 4 },
        }
    }

    /// The shape of the codes of a tensor whose last two axes are the matrix, padding included.
    pub fn code_shape(self, shape: &[usize]) -> Vec<usize> {
        with_matrix(shape, |matrix| self.code_matrix(matrix))
    }

    /// The shape of its scales, padding included.
    pub fn scale_shape(self, shape: &[usize]) -> Vec<usize> {
        with_matrix(shape, |matrix| self.scale_matrix(matrix))
    }

    pub(crate) fn code_matrix(self, [rows, k]: [usize; 2]) -> [usize; 2] {
        let step = if self == Self::RowMajor { 1 } else { MX_STEP };
        [round_up(rows, self.code_tile().rows), round_up(k, step)]
    }

    pub(crate) fn scale_matrix(self, [rows, k]: [usize; 2]) -> [usize; 2] {
        let [_, k] = self.code_matrix([rows, k]);
        [round_up(rows, self.scale_tile().rows), k.div_ceil(MX_BLOCK)]
    }
}

/// An absurd size saturates, so that whatever is given the shape refuses it.
fn round_up(size: usize, multiple: usize) -> usize {
    size.checked_next_multiple_of(multiple).unwrap_or(usize::MAX)
}

fn with_matrix(shape: &[usize], change: impl Fn([usize; 2]) -> [usize; 2]) -> Vec<usize> {
    match *shape {
        [ref outer @ .., rows, k] => [outer, &change([rows, k])].concat(),
        [k] => change([1, k]).into(),
        [] => change([1, 1]).into(),
    }
}

/// How the scale of a block follows from its largest magnitude. Tools differ in this, and a model
/// may be sensitive to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MxScaleRule {
    /// The OCP specification's: from the exponent alone, so the largest values may saturate.
    Floor,
    /// The smallest scale with which nothing saturates.
    #[default]
    RoundUp,
    /// AMD Quark's "even": like `Floor`, after rounding the magnitude to the precision of a code.
    Even,
}

/// MXFP8 or MXFP4: codes with a power-of-two scale for every 32 along a row. A value is its code
/// times its scale.
///
/// `T` is [`Tensor`], [`Frozen`], [`View`] or [`ViewMut`]. Ops check all three parts when they run,
/// so plain data cannot pass for shuffled.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Mx<T = Tensor> {
    /// The [`DType::E4M3`] or [`DType::E2M1`] codes, of shape [`MxLayout::code_shape`]. Rows are
    /// aligned to 16 bytes.
    pub codes: T,
    /// The [`DType::E8M0`] scales, of shape [`MxLayout::scale_shape`].
    pub scales: T,
    /// How both are arranged.
    pub layout: MxLayout,
}

impl<T> Mx<T> {
    /// Pairs codes with their scales, and says how they are arranged. It moves no data.
    pub fn new(codes: T, scales: T, layout: MxLayout) -> Self {
        Self { codes, scales, layout }
    }
}

impl Mx<Tensor> {
    /// Allocates zeroed codes of type `codes` for a tensor of this shape, and their scales.
    pub fn zeros(stream: &Stream, codes: DType, shape: &[usize], layout: MxLayout) -> Result<Self> {
        let codes = stream.zeros(codes, &layout.code_shape(shape))?;
        Ok(Self::new(codes, stream.zeros(DType::E8M0, &layout.scale_shape(shape))?, layout))
    }

    /// Borrows it for reading.
    pub fn view(&self) -> Mx<View<'_>> {
        Mx::new(self.codes.view(), self.scales.view(), self.layout)
    }

    /// Borrows it for writing.
    pub fn view_mut(&mut self) -> Mx<ViewMut<'_>> {
        Mx::new(self.codes.view_mut(), self.scales.view_mut(), self.layout)
    }

    /// See [`Stream::freeze`].
    pub fn freeze(self, stream: &Stream) -> Result<Mx<Frozen>> {
        Ok(Mx::new(stream.freeze(self.codes)?, stream.freeze(self.scales)?, self.layout))
    }
}

impl Mx<Frozen> {
    /// Borrows it for reading.
    pub fn view(&self) -> Mx<View<'_>> {
        Mx::new(self.codes.view(), self.scales.view(), self.layout)
    }
}
