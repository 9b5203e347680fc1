//! The formats of a layer's weights. Each is described once, here.

use std::fmt;
use std::str::FromStr;

use crate::error::require;
use crate::format::{BLOCK, MX_BLOCK, MX_STEP, MxScaleRule};
use crate::ops::MAX_SIZE;
use crate::{DType, Error, Result};

/// How an expert's weights are stored. Its inputs are quantized to match as the layer runs.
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
}

struct Description {
    format: WeightFormat,
    name: &'static str,
    summary: &'static str,
    codes: DType,
    scaling: Scaling,
}

const DESCRIPTIONS: [Description; 3] = [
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
];

impl WeightFormat {
    /// Every format of this release.
    pub fn all() -> impl Iterator<Item = Self> {
        DESCRIPTIONS.iter().map(|description| description.format)
    }

    fn description(self) -> &'static Description {
        // A new format needs an arm here, and so a row that `all` will find.
        let [fp8, mxfp8, mxfp4] = &DESCRIPTIONS;
        match self {
            Self::Fp8 => fp8,
            Self::Mxfp8 => mxfp8,
            Self::Mxfp4 => mxfp4,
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
        }
    }

    pub(super) fn check_width(
        self,
        op: &'static str,
        name: &'static str,
        width: usize,
    ) -> Result<()> {
        let multiple = match self.scaling() {
            Scaling::Tile => 16,
            Scaling::Mx(_) => MX_BLOCK,
        };
        let most = MAX_SIZE / 2;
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
