//! Block-scaled FP8.

use super::e4m3;
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::tensor::Operand;
use crate::{DType, Frozen, Result, Stream, Tensor, View, ViewMut};

/// The long side of every scale block.
pub(crate) const BLOCK: usize = 128;

/// Which codes of a matrix, as it is stored, share one scale. Blocks at the edges may be partial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleBlock {
    /// 1 row by 128 columns: activations.
    Row,
    /// 128 rows by 1 column: the transpose of [`ScaleBlock::Row`], for weight gradients.
    Column,
    /// 128 rows by 128 columns: weights.
    Tile,
}

impl ScaleBlock {
    /// Rows and columns.
    pub(crate) const fn extent(self) -> [usize; 2] {
        match self {
            Self::Row => [1, BLOCK],
            Self::Column => [BLOCK, 1],
            Self::Tile => [BLOCK, BLOCK],
        }
    }

    pub(crate) const fn transposed(self) -> Self {
        match self {
            Self::Row => Self::Column,
            Self::Column => Self::Row,
            Self::Tile => Self::Tile,
        }
    }

    /// The shape of the scales of a tensor whose last two axes are the matrix.
    pub fn scale_shape(self, shape: &[usize]) -> Vec<usize> {
        let mut scales = shape.to_vec();
        self.count_blocks(&mut scales);
        scales
    }

    fn count_blocks(self, shape: &mut [usize]) {
        for (size, extent) in shape.iter_mut().rev().zip(self.extent().into_iter().rev()) {
            *size = size.div_ceil(extent);
        }
    }
}

/// The values that quantization may give a scale. Either kind is stored as FP32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fp8Scales {
    /// Any: the block's largest magnitude becomes 448.
    #[default]
    F32,
    /// That scale rounded up to a power of two, which checkpoints call `ue8m0`.
    PowerOfTwo,
}

impl Fp8Scales {
    /// The scale for a block whose largest magnitude has these bits. `quantize.cu` has its twin.
    pub(crate) fn for_block(self, largest: u32) -> f32 {
        const EXPONENT: u32 = f32::INFINITY.to_bits();
        if largest >= EXPONENT {
            return f32::from_bits(0x7FC0_0000);
        }
        let scale = (f32::from_bits(largest) / e4m3::MAX).max(f32::MIN_POSITIVE);
        match self {
            Self::F32 => scale,
            Self::PowerOfTwo => f32::from_bits((scale.to_bits() + 0x7F_FFFF) & EXPONENT),
        }
    }
}

/// E4M3 codes with an FP32 scale for each block: a value is its code times its block's scale.
///
/// `T` is [`Tensor`], [`Frozen`], [`View`] or [`ViewMut`]. The scales may have any strides, so a
/// [transposed](View::transpose) view passes them column-major. Ops check both parts when they run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Fp8<T = Tensor> {
    /// The [`DType::E4M3`] codes.
    pub codes: T,
    /// The [`DType::F32`] scales, of shape [`ScaleBlock::scale_shape`].
    pub scales: T,
    /// Which codes share a scale.
    pub block: ScaleBlock,
}

impl<T> Fp8<T> {
    /// Pairs codes with their scales.
    pub fn new(codes: T, scales: T, block: ScaleBlock) -> Self {
        Self { codes, scales, block }
    }
}

impl Fp8<Tensor> {
    /// Allocates zeroed codes of this shape, and their scales.
    pub fn zeros(stream: &Stream, shape: &[usize], block: ScaleBlock) -> Result<Self> {
        let codes = stream.zeros(DType::E4M3, shape)?;
        Ok(Self::new(codes, stream.zeros(DType::F32, &block.scale_shape(shape))?, block))
    }

    /// Borrows it for reading.
    pub fn view(&self) -> Fp8<View<'_>> {
        Fp8::new(self.codes.view(), self.scales.view(), self.block)
    }

    /// Borrows it for writing.
    pub fn view_mut(&mut self) -> Fp8<ViewMut<'_>> {
        Fp8::new(self.codes.view_mut(), self.scales.view_mut(), self.block)
    }

    /// See [`Stream::freeze`].
    pub fn freeze(self, stream: &Stream) -> Result<Fp8<Frozen>> {
        Ok(Fp8::new(stream.freeze(self.codes)?, stream.freeze(self.scales)?, self.block))
    }
}

impl Fp8<Frozen> {
    /// Borrows it for reading.
    pub fn view(&self) -> Fp8<View<'_>> {
        Fp8::new(self.codes.view(), self.scales.view(), self.block)
    }
}

pub(crate) type Fp8Operand = Fp8<Operand>;

impl Binder<'_> {
    /// `codes` describes the codes, of at most three axes; the scales follow from it.
    pub(crate) fn read_fp8(
        &mut self,
        name: &'static str,
        mut given: Fp8<View<'_>>,
        block: ScaleBlock,
        codes: Expected<'_>,
    ) -> Result<Fp8Operand> {
        self.check_fp8(name, &mut given, block, codes)?;
        Ok(Fp8::new(given.codes.operand, given.scales.operand, block))
    }

    /// The same in place, as in [`Binder::check`].
    pub(crate) fn check_fp8(
        &mut self,
        name: &'static str,
        given: &mut Fp8<View<'_>>,
        block: ScaleBlock,
        codes: Expected<'_>,
    ) -> Result<()> {
        require!(given.block == block, self.op, name, "have {block:?} scale blocks", given.block);
        let scale_shape = &mut [0; 3][..codes.shape.len()];
        scale_shape.copy_from_slice(codes.shape);
        block.count_blocks(scale_shape);
        let scales = Expected::strided(DType::F32, scale_shape);
        self.check(format_args!("{name}.codes"), &mut given.codes, codes)?;
        self.check(format_args!("{name}.scales"), &mut given.scales, scales)
    }
}
