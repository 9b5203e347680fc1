//! What a model says about its layers.

use crate::error::require;
use crate::format::{Fp8Scales, MX_BLOCK, MxScaleRule};
use crate::ops::{Activation, MAX_SIZE, Routing, check_sizes};
use crate::{DType, Result};

/// How an expert's weights are stored. Its inputs are quantized to match as the layer runs.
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

impl WeightFormat {
    pub(crate) fn codes(self) -> DType {
        if self == Self::Mxfp4 { DType::E2M1 } else { DType::E4M3 }
    }

    /// For weights that start as floats. With only eight magnitudes, clipping the largest a little
    /// costs less than halving all.
    pub(crate) fn mx_scale_rule(self) -> MxScaleRule {
        if self == Self::Mxfp4 { MxScaleRule::Even } else { MxScaleRule::RoundUp }
    }

    fn check_width(self, op: &'static str, name: &'static str, width: usize) -> Result<()> {
        let multiple = match self {
            Self::Fp8 => 16,
            Self::Mxfp8 | Self::Mxfp4 => MX_BLOCK,
        };
        let most = MAX_SIZE / 2;
        require!((1..=most).contains(&width), op, name, "be in 1..={most}", width);
        require!(width.is_multiple_of(multiple), op, name, "be a multiple of {multiple}", width);
        Ok(())
    }
}

/// The expert that every token passes through, with weight 1. Several are one of their total width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SharedExpert {
    /// Its width.
    pub intermediate: usize,
    /// How its weights are stored, which may differ from the routed experts'.
    pub format: WeightFormat,
}

/// A model's Mixture-of-Experts layer, whatever the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct MoeConfig {
    /// The number of routed experts.
    pub experts: usize,
    /// How many of them each token uses.
    pub top_k: usize,
    /// The width of the hidden states.
    pub hidden: usize,
    /// The width of one routed expert.
    pub intermediate: usize,
    /// The router's rule.
    pub routing: Routing,
    /// The activation of every expert, the shared one too.
    pub activation: Activation,
    /// How the routed experts' weights are stored.
    pub format: WeightFormat,
    /// The scales of the inputs of [`WeightFormat::Fp8`] experts.
    pub input_scales: Fp8Scales,
    /// The shared expert, if there is one.
    pub shared: Option<SharedExpert>,
}

impl MoeConfig {
    /// A renormalized softmax router, plain SwiGLU, FP8 weights and no shared expert.
    pub fn new(experts: usize, top_k: usize, hidden: usize, intermediate: usize) -> Self {
        let (routing, activation, format, input_scales, shared) = Default::default();
        Self {
            experts,
            top_k,
            hidden,
            intermediate,
            routing,
            activation,
            format,
            input_scales,
            shared,
        }
    }

    /// Sets [`routing`](field@MoeConfig::routing).
    #[must_use]
    pub fn routing(self, routing: Routing) -> Self {
        Self { routing, ..self }
    }

    /// Sets [`activation`](field@MoeConfig::activation).
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Sets [`format`](field@MoeConfig::format).
    #[must_use]
    pub fn format(self, format: WeightFormat) -> Self {
        Self { format, ..self }
    }

    /// Sets [`input_scales`](field@MoeConfig::input_scales).
    #[must_use]
    pub fn input_scales(self, input_scales: Fp8Scales) -> Self {
        Self { input_scales, ..self }
    }

    /// Adds a [`SharedExpert`].
    #[must_use]
    pub fn shared(self, intermediate: usize, format: WeightFormat) -> Self {
        Self { shared: Some(SharedExpert { intermediate, format }), ..self }
    }

    pub(crate) fn validate(&self, op: &'static str) -> Result<()> {
        check_sizes(op, &[("experts", self.experts)])?;
        self.routing.validate(op, self.experts, self.top_k)?;
        self.activation.validate(op)?;
        self.format.check_width(op, "hidden", self.hidden)?;
        self.format.check_width(op, "intermediate", self.intermediate)?;
        if let Some(SharedExpert { intermediate, format }) = self.shared {
            format.check_width(op, "hidden", self.hidden)?;
            format.check_width(op, "shared.intermediate", intermediate)?;
        }
        Ok(())
    }
}
