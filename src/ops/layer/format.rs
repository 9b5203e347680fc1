//! The formats of a layer's weights. Each is described once, here.

use std::fmt;
use std::str::FromStr;

use crate::error::require;
use crate::format::{BLOCK, MX_BLOCK, MX_STEP, MxScaleRule};
use crate::ops::MAX_SIZE;
use crate::ops::weight_only::Encoding;
use crate::{DType, Error, Result};

/// How an expert's weights are stored. Its inputs are converted to match as the layer runs.
///
/// It is displayed as its lower-case name, such as `mxfp4`, and parsed from that. `{:#}` displays a
/// one-line summary instead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WeightFormat {
    /// E4M3 with 128x128 scales, fed E4M3 with 1x128 scales. Widths are multiples of 16.
    #[default]
    Fp8,
    /// E4M3 with a scale for every 32, fed MXFP8. Widths are multiples of 32.
    Mxfp8,
    /// E2M1 with a scale for every 32, fed MXFP8. Widths are multiples of 32.
    Mxfp4,
    /// Unquantized BF16, fed BF16. Widths are multiples of 16.
    Bf16,
    /// E4M3 with an FP32 scale for each row, fed BF16. Widths are multiples of 16.
    Fp8Row,
    /// E2M1 with an E4M3 scale for every 16 and an FP32 factor for each matrix, fed BF16. Widths are
    /// multiples of 32.
    Nvfp4,
    /// 4-bit integers with a scale, and perhaps a zero point, for each group of a row, fed BF16.
    /// Widths are multiples of 32.
    Int4,
}

/// How a format's scales cover its codes, and how both are laid out. Code that depends on a format
/// matches on this or on the format, with no wildcard, so that a new one has to be handled there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scaling {
    /// Row-major codes, and an FP32 scale for each 128x128.
    Tile,
    /// An E8M0 scale for each 32, in `MxLayout::ShuffledB`. The rule is for weights that start as
    /// floats.
    Mx(MxScaleRule),
    /// Plain rows, which multiply activations that are not quantized.
    WeightOnly(Encoding),
}

struct Description {
    format: WeightFormat,
    name: &'static str,
    summary: &'static str,
    codes: DType,
    scaling: Scaling,
}

const DESCRIPTIONS: [Description; 7] = [
    Description {
        format: WeightFormat::Fp8,
        name: "fp8",
        summary: "E4M3 with an FP32 scale for each 128x128 block",
        codes: DType::E4M3,
        scaling: Scaling::Tile,
    },
    Description {
        format: WeightFormat::Mxfp8,
        name: "mxfp8",
        summary: "E4M3 with a power-of-two scale for every 32 values",
        codes: DType::E4M3,
        scaling: Scaling::Mx(MxScaleRule::RoundUp),
    },
    Description {
        format: WeightFormat::Mxfp4,
        name: "mxfp4",
        summary: "E2M1 with a power-of-two scale for every 32 values",
        codes: DType::E2M1,
        // With only eight magnitudes, clipping the largest a little costs less than halving all.
        scaling: Scaling::Mx(MxScaleRule::Even),
    },
    Description {
        format: WeightFormat::Bf16,
        name: "bf16",
        summary: "BF16, not quantized",
        codes: Encoding::Bf16.codes(),
        scaling: Scaling::WeightOnly(Encoding::Bf16),
    },
    Description {
        format: WeightFormat::Fp8Row,
        name: "fp8_row",
        summary: "E4M3 with an FP32 scale for each row",
        codes: Encoding::Fp8Row.codes(),
        scaling: Scaling::WeightOnly(Encoding::Fp8Row),
    },
    Description {
        format: WeightFormat::Nvfp4,
        name: "nvfp4",
        summary: "E2M1 with an E4M3 scale for every 16 values, and an FP32 one for each matrix",
        codes: Encoding::Nvfp4.codes(),
        scaling: Scaling::WeightOnly(Encoding::Nvfp4),
    },
    Description {
        format: WeightFormat::Int4,
        name: "int4",
        summary: "4-bit integers with a scale for each group of a row",
        codes: Encoding::Int4.codes(),
        scaling: Scaling::WeightOnly(Encoding::Int4),
    },
];

impl WeightFormat {
    /// Every format of this release.
    pub fn all() -> impl Iterator<Item = Self> {
        DESCRIPTIONS.iter().map(|description| description.format)
    }

    fn description(self) -> &'static Description {
        // A new format needs an arm here, and so a row that `all` will find.
        let [fp8, mxfp8, mxfp4, bf16, fp8_row, nvfp4, int4] = &DESCRIPTIONS;
        match self {
            Self::Fp8 => fp8,
            Self::Mxfp8 => mxfp8,
            Self::Mxfp4 => mxfp4,
            Self::Bf16 => bf16,
            Self::Fp8Row => fp8_row,
            Self::Nvfp4 => nvfp4,
            Self::Int4 => int4,
        }
    }

    pub(crate) fn codes(self) -> DType {
        self.description().codes
    }

    pub(crate) fn scaling(self) -> Scaling {
        self.description().scaling
    }

    /// The codes and scales of one matrix.
    pub(crate) fn matrix_bytes(self, outputs: usize, inputs: usize) -> usize {
        match self.scaling() {
            Scaling::Tile => {
                let scales = outputs.div_ceil(BLOCK) * inputs.div_ceil(BLOCK);
                self.codes().bytes(outputs * inputs) + DType::F32.bytes(scales)
            }
            Scaling::Mx(_) => {
                let padded = outputs * inputs.next_multiple_of(MX_STEP);
                self.codes().bytes(padded) + padded / MX_BLOCK
            }
            Scaling::WeightOnly(encoding) => outputs * encoding.row_bytes(inputs),
        }
    }

    /// What a layer's hidden size and the width of its experts are multiples of.
    pub fn width_multiple(self) -> usize {
        match self.scaling() {
            Scaling::Tile => 16,
            Scaling::Mx(_) => MX_BLOCK,
            Scaling::WeightOnly(encoding) => encoding.k_multiple(),
        }
    }

    pub(super) fn check_width(
        self,
        op: &'static str,
        name: &'static str,
        width: usize,
    ) -> Result<()> {
        let (multiple, most) = (self.width_multiple(), MAX_SIZE / 2);
        require!((1..=most).contains(&width), op, name, "be in 1..={most}", width);
        require!(width.is_multiple_of(multiple), op, name, "be a multiple of {multiple}", width);
        Ok(())
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Description { name, summary, .. } = self.description();
        f.pad(if f.alternate() { summary } else { name })
    }
}

impl FromStr for WeightFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::all().find(|format| format.description().name == name).ok_or_else(|| {
            let names = DESCRIPTIONS.map(|description| description.name).join(", ");
            Error::invalid("weights", "format", format_args!("be one of {names}"), name)
        })
    }
}
