//! Weights that multiply BF16 activations, in the plain rows that checkpoints have.

use crate::{Frozen, Result, Stream, Tensor, View};

/// The codes of a row that share an NVFP4 scale.
pub(crate) const NVFP4_GROUP: usize = 16;

/// The fewest codes that share an INT4 scale, which is also what quantizing floats chooses.
pub(crate) const INT4_GROUP: usize = 32;

/// Row-major weights `[n, k]`, with a leading axis if there are several experts. A value is
/// `(code - zero point) * scale * tensor scale`, with whichever of those the format has.
///
/// `T` is [`Tensor`], [`Frozen`] or [`View`]. Rows of codes are aligned to 16 bytes, and all rows may
/// have gaps between them. Ops check every part when they run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WeightOnly<T = Tensor> {
    /// `[n, k]`.
    pub codes: T,
    /// `[n, ceil(k / group)]`.
    pub scales: Option<T>,
    /// [`DType::I8`](crate::DType::I8), in the shape of the scales. Each lies in `-64..=64`.
    pub zero_points: Option<T>,
    /// Contiguous [`DType::F32`](crate::DType::F32): `[experts]`, or `[1]` for one matrix.
    pub tensor_scales: Option<T>,
    /// How many codes of a row share a scale. It is at least `k` if they all do.
    pub group: usize,
}

impl<T> WeightOnly<T> {
    /// BF16 values, which have no scales.
    pub fn bf16(values: T) -> Self {
        let group = usize::MAX;
        Self { codes: values, scales: None, zero_points: None, tensor_scales: None, group }
    }

    /// E4M3 codes, with FP32 scales `[n, 1]`.
    pub fn fp8_row(codes: T, scales: T) -> Self {
        Self { scales: Some(scales), ..Self::bf16(codes) }
    }

    /// E2M1 codes, with an E4M3 scale for every 16 and an FP32 factor for each matrix. Rows of
    /// scales are aligned to 2 bytes.
    pub fn nvfp4(codes: T, scales: T, tensor_scales: T) -> Self {
        let tensor_scales = Some(tensor_scales);
        Self { tensor_scales, group: NVFP4_GROUP, ..Self::fp8_row(codes, scales) }
    }

    /// [`DType::I4`](crate::DType::I4) codes, with BF16, F16 or FP32 scales. `group` is a power of
    /// two from 32 up, or else at least `k`.
    pub fn int4(codes: T, scales: T, group: usize) -> Self {
        Self { group, ..Self::fp8_row(codes, scales) }
    }

    /// Sets [`zero_points`](field@WeightOnly::zero_points), which only INT4 takes.
    #[must_use]
    pub fn zero_points(self, zero_points: impl Into<Option<T>>) -> Self {
        Self { zero_points: zero_points.into(), ..self }
    }

    pub(crate) fn map<'s, U>(&'s self, convert: impl Fn(&'s T) -> U) -> WeightOnly<U> {
        WeightOnly {
            codes: convert(&self.codes),
            scales: self.scales.as_ref().map(&convert),
            zero_points: self.zero_points.as_ref().map(&convert),
            tensor_scales: self.tensor_scales.as_ref().map(&convert),
            group: self.group,
        }
    }

    pub(crate) fn try_map<U, E>(
        self,
        mut convert: impl FnMut(T) -> Result<U, E>,
    ) -> Result<WeightOnly<U>, E> {
        Ok(WeightOnly {
            codes: convert(self.codes)?,
            scales: self.scales.map(&mut convert).transpose()?,
            zero_points: self.zero_points.map(&mut convert).transpose()?,
            tensor_scales: self.tensor_scales.map(&mut convert).transpose()?,
            group: self.group,
        })
    }
}

impl WeightOnly<Tensor> {
    /// Borrows it for reading.
    pub fn view(&self) -> WeightOnly<View<'_>> {
        self.map(Tensor::view)
    }

    /// See [`Stream::freeze`].
    pub fn freeze(self, stream: &Stream) -> Result<WeightOnly<Frozen>> {
        self.try_map(|part| stream.freeze(part))
    }
}

impl WeightOnly<Frozen> {
    /// Borrows it for reading.
    pub fn view(&self) -> WeightOnly<View<'_>> {
        self.map(Frozen::view)
    }
}
