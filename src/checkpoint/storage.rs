//! How a matrix is stored, and which weight format can take it as it is.

use std::fmt;

use crate::format::{BLOCK, MX_BLOCK};
use crate::ops::WeightFormat;
use crate::ops::layer::Scaling;
use crate::{BackendKind, DType, Device};

pub(super) const TILE: [usize; 2] = [BLOCK, BLOCK];
pub(super) const MX_RUN: [usize; 2] = [1, MX_BLOCK];

/// The rows and columns under one scale of a format.
pub(super) fn scale_block(format: WeightFormat) -> [usize; 2] {
    match format.scaling() {
        Scaling::Tile => TILE,
        Scaling::Mx(_) | Scaling::WeightOnly(_) => MX_RUN,
    }
}

/// The shape of the scales of a matrix.
pub(super) fn grid(extent: [usize; 2], block: [usize; 2]) -> [usize; 2] {
    [extent[0].div_ceil(block[0]), extent[1].div_ceil(block[1])]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Scales {
    /// The rows and columns that each one covers.
    pub block: [usize; 2],
    /// Whether they are E8M0.
    pub exponents: bool,
}

/// Rows `first`, `first + step` and so on of a stored matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Storage {
    pub codes: DType,
    /// Float values have none.
    pub scales: Option<Scales>,
    /// Of the whole stored matrix.
    pub extent: [usize; 2],
    pub first: usize,
    pub step: usize,
}

impl Storage {
    pub fn has_exponent_scales(self) -> bool {
        self.scales.is_some_and(|scales| scales.exponents)
    }

    /// Whether its own codes serve in `format`, with its scales repeated or widened at most.
    pub fn fits(self, format: WeightFormat) -> bool {
        let scales_fit = match format.scaling() {
            Scaling::Tile => true,
            Scaling::Mx(_) => self.has_exponent_scales(),
            Scaling::WeightOnly(_) => false,
        };
        scales_fit && self.codes == format.codes() && self.is_constant_over(scale_block(format))
    }

    /// Whether each `block` of these rows lies under one stored scale.
    fn is_constant_over(self, block: [usize; 2]) -> bool {
        let Some(Scales { block: [high, wide], .. }) = self.scales else { return false };
        let whole_rows =
            self.step == 1 && self.first.is_multiple_of(block[0]) && high.is_multiple_of(block[0]);
        (block[0] == 1 || high >= self.extent[0] || whole_rows)
            && (wide >= self.extent[1] || wide.is_multiple_of(block[1]))
    }

    /// The format for matrices that the caller has chosen none for. An error has the index of one
    /// that no format can take, and completes a sentence about it.
    pub fn common_format(
        all: impl IntoIterator<Item = Self>,
        device: Device,
    ) -> Result<WeightFormat, (usize, String)> {
        let usual = match device.id().backend {
            // AMD's matrix instructions take only MX.
            BackendKind::Rocm => WeightFormat::Mxfp8,
            BackendKind::Cuda | BackendKind::Cpu => WeightFormat::Fp8,
        };
        let mut common = None;
        for (index, storage) in all.into_iter().enumerate() {
            let mut formats = std::iter::once(usual).chain(WeightFormat::all());
            let own = formats.find(|&format| storage.fits(format));
            if let (None, Some(Scales { block, .. })) = (own, storage.scales) {
                let text = format!(
                    "holds {storage}, in blocks of {block:?}, which is not supported as it is; \
                     give a `format` to convert it to"
                );
                return Err((index, text));
            }
            let own = own.unwrap_or(usual);
            // MXFP8 holds what any mixture means most closely.
            common =
                Some(if common.is_none_or(|it| it == own) { own } else { WeightFormat::Mxfp8 });
        }
        Ok(common.unwrap_or(usual))
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Scales { block: block @ [high, wide], exponents }) = self.scales else {
            return f.write_str("floats");
        };
        let whole_rows = wide >= self.extent[1];
        f.write_str(match block {
            _ if self.codes == DType::E2M1 => "MXFP4",
            MX_RUN if exponents => "MXFP8",
            TILE => "block FP8",
            _ if whole_rows && high >= self.extent[0] => "FP8 with a scale for each tensor",
            [1, _] if whole_rows => "FP8 with a scale for each row",
            _ => return write!(f, "FP8 with a scale for each {high}x{wide}"),
        })
    }
}

pub(super) fn not_stored(format: WeightFormat) -> crate::Error {
    crate::Error::invalid("checkpoint", "format", "be fp8, mxfp8 or mxfp4", format)
}
