//! What a model says about its layers.

use super::WeightFormat;
use crate::Result;
use crate::format::Fp8Scales;
use crate::ops::{Activation, Routing, check_sizes};

/// The expert that every token passes through. Several are one of their total width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SharedExpert {
    /// Its width.
    pub intermediate: usize,
    /// How its weights are stored, which may differ from the routed experts'.
    pub format: WeightFormat,
    /// Whether its weight is the sigmoid of the token's product with
    /// [`MoeWeights::shared_gate`](field@crate::ops::MoeWeights::shared_gate), as in Qwen3.5, and not 1.
    pub gated: bool,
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
    /// Whether a routing weight multiplies its expert's input, as in Llama 4, and not its result.
    /// The product is rounded to the type of the hidden states.
    pub weight_on_input: bool,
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
            weight_on_input: false,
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

    /// Sets [`weight_on_input`](field@MoeConfig::weight_on_input).
    #[must_use]
    pub fn weight_on_input(self, weight_on_input: bool) -> Self {
        Self { weight_on_input, ..self }
    }

    /// Adds a [`SharedExpert`].
    #[must_use]
    pub fn shared(self, intermediate: usize, format: WeightFormat) -> Self {
        Self { shared: Some(SharedExpert { intermediate, format, gated: false }), ..self }
    }

    /// Adds a [`SharedExpert`] that is [`gated`](SharedExpert::gated).
    #[must_use]
    pub fn gated_shared(self, intermediate: usize, format: WeightFormat) -> Self {
        Self { shared: Some(SharedExpert { intermediate, format, gated: true }), ..self }
    }

    pub(crate) fn has_shared_gate(&self) -> bool {
        self.shared.is_some_and(|shared| shared.gated)
    }

    pub(crate) fn validate(&self, op: &'static str) -> Result<()> {
        check_sizes(op, &[("experts", self.experts)])?;
        self.routing.validate(op, self.experts, self.top_k)?;
        self.activation.validate(op)?;
        self.format.check_width(op, "hidden", self.hidden)?;
        self.format.check_width(op, "intermediate", self.intermediate)?;
        if let Some(SharedExpert { intermediate, format, .. }) = self.shared {
            format.check_width(op, "hidden", self.hidden)?;
            format.check_width(op, "shared.intermediate", intermediate)?;
        }
        Ok(())
    }
}
