//! How a matrix is stored, and which weight format can take it as it is.

use std::fmt;

use crate::format::{BLOCK, INT4_GROUP, MX_BLOCK, NVFP4_GROUP};
use crate::ops::WeightFormat;
use crate::ops::layer::Scaling;
use crate::ops::weight_only::Encoding;
use crate::{BackendKind, DType, Device};

/// As a side of a block: all of the matrix's.
pub(super) const WHOLE: usize = usize::MAX;
pub(super) const TILE: [usize; 2] = [BLOCK, BLOCK];
pub(super) const MX_RUN: [usize; 2] = [1, MX_BLOCK];
pub(super) const NVFP4_RUN: [usize; 2] = [1, NVFP4_GROUP];
pub(super) const ROW: [usize; 2] = [1, WHOLE];

/// An error is a noun for what is wrong.
pub(super) fn check_int4_group(group: usize, columns: usize) -> Result<(), String> {
    if group >= columns || (group >= INT4_GROUP && group.is_power_of_two()) {
        return Ok(());
    }
    Err(format!(
        "INT4 in groups of {group}, but a group must be a row or a power of two from 32 up"
    ))
}

/// The shape of the scales of a matrix.
pub(super) fn grid(extent: [usize; 2], block: [usize; 2]) -> [usize; 2] {
    [extent[0].div_ceil(block[0]), extent[1].div_ceil(block[1])]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Scales {
    /// The rows and columns that each one covers.
    pub block: [usize; 2],
    pub dtype: DType,
    /// Whether each has a zero point.
    pub zero_points: bool,
}

impl Scales {
    pub const fn new(block: [usize; 2], dtype: DType) -> Self {
        Self { block, dtype, zero_points: false }
    }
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
        self.scales.is_some_and(|scales| scales.dtype == DType::E8M0)
    }

    /// Whether its own codes serve in `format`, with its scales repeated or widened at most.
    pub fn fits(self, format: WeightFormat) -> bool {
        let scales_fit = match format.scaling() {
            Scaling::Tile => self.is_constant_over(TILE),
            Scaling::Mx(_) => self.has_exponent_scales() && self.is_constant_over(MX_RUN),
            Scaling::WeightOnly(Encoding::Fp8Row) => self.is_constant_over(ROW),
            Scaling::WeightOnly(Encoding::Nvfp4) => !self.has_exponent_scales(),
            Scaling::WeightOnly(Encoding::Bf16 | Encoding::Int4) => true,
        };
        scales_fit && self.codes == format.codes()
    }

    /// Whether each `block` of these rows lies under one stored scale.
    fn is_constant_over(self, block: [usize; 2]) -> bool {
        let Some(Scales { block: [high, wide], .. }) = self.scales else { return false };
        let whole_rows =
            self.step == 1 && self.first.is_multiple_of(block[0]) && high.is_multiple_of(block[0]);
        (block[0] == 1 || high >= self.extent[0] || whole_rows)
            && (wide >= self.extent[1] || wide.is_multiple_of(block[1]))
    }

    /// The format for matrices that the caller has chosen none for. Floats are quantized, unless
    /// they are to be kept. An error has the index of a matrix that no format can take, and completes
    /// a sentence about it.
    pub fn common_format(
        all: &[Self],
        keep_floats: bool,
        device: Device,
    ) -> Result<WeightFormat, (usize, String)> {
        let usual = match device.id().backend {
            // AMD's matrix instructions take only MX.
            BackendKind::Rocm => WeightFormat::Mxfp8,
            BackendKind::Cuda | BackendKind::Cpu => WeightFormat::Fp8,
        };
        let formats = || std::iter::once(usual).chain(WeightFormat::all());
        let mut owns = Vec::new();
        for (index, storage) in all.iter().enumerate() {
            let own = match storage.scales {
                None if keep_floats => WeightFormat::Bf16,
                None => usual,
                Some(Scales { block, .. }) => {
                    formats().find(|&format| storage.fits(format)).ok_or_else(|| {
                        let text = format!(
                            "holds {storage}, in blocks of {block:?}, which is not supported as it \
                             is; give a `format` to convert it to"
                        );
                        (index, text)
                    })?
                }
            };
            if !owns.contains(&own) {
                owns.push(own);
            }
        }
        // In a mixture, these two hold what the others mean most closely.
        let widest = match owns.iter().copied().any(is_weight_only) {
            true => WeightFormat::Bf16,
            false => WeightFormat::Mxfp8,
        };
        Ok(match owns[..] {
            [] => usual,
            [only] => only,
            _ => formats().find(|&it| all.iter().all(|one| one.fits(it))).unwrap_or(widest),
        })
    }
}

/// Beside experts in such a format, a shared expert in floats stays in floats.
pub(super) fn is_weight_only(format: WeightFormat) -> bool {
    matches!(format.scaling(), Scaling::WeightOnly(_))
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Scales { block: block @ [high, wide], dtype, zero_points }) = self.scales else {
            return f.write_str("floats");
        };
        let whole_rows = wide >= self.extent[1];
        f.write_str(match block {
            _ if self.codes == DType::I4 => {
                let group = if whole_rows { "row".to_owned() } else { wide.to_string() };
                let zero = if zero_points { " and a zero point" } else { "" };
                return write!(f, "INT4 with a scale{zero} for each {group}");
            }
            _ if self.codes == DType::E2M1 && dtype == DType::E4M3 => "NVFP4",
            _ if self.codes == DType::E2M1 => "MXFP4",
            MX_RUN if dtype == DType::E8M0 => "MXFP8",
            TILE => "block FP8",
            _ if whole_rows && high >= self.extent[0] => "FP8 with a scale for each tensor",
            [1, _] if whole_rows => "FP8 with a scale for each row",
            _ => return write!(f, "FP8 with a scale for each {high}x{wide}"),
        })
    }
}
