//! The routed experts or the shared one: their shape, their operands and their results.

use super::parts::{Buffer, Parts};
use super::timeline::Load;
use crate::ops::layer::BoundLayer;
use crate::ops::{Activation, ExpertBiases, ExpertWeights, MoeLayer, SharedExpert, WeightFormat};
use crate::tensor::Operand;
use crate::{DType, Result};

#[derive(Clone, Copy)]
pub(crate) struct ExpertsShape {
    pub layer: MoeLayer,
    pub format: WeightFormat,
    /// The experts that are held, or `None` for the shared expert.
    pub groups: Option<usize>,
    pub rows: usize,
    pub intermediate: usize,
    /// The rows of a shared expert that runs as one more group, after `rows`.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub shared_rows: usize,
}

impl ExpertsShape {
    pub fn routed(&layer: &MoeLayer) -> Self {
        let (config, groups) = (layer.config, Some(layer.held().len()));
        let rows = layer.tokens * config.top_k;
        Self {
            layer,
            format: config.format,
            groups,
            rows,
            intermediate: config.intermediate,
            shared_rows: 0,
        }
    }

    pub fn shared(&layer: &MoeLayer) -> Option<Self> {
        let SharedExpert { intermediate, format, .. } = layer.config.shared?;
        Some(Self { layer, format, groups: None, rows: layer.tokens, intermediate, shared_rows: 0 })
    }

    /// The rows of a routed expert, if routing is even.
    pub fn expected_rows(&self) -> usize {
        self.rows.div_ceil(self.layer.config.experts.max(1))
    }

    /// Whether these experts multiply the codes of the layer's FP8 input as they are.
    pub fn takes_codes(&self) -> bool {
        self.layer.fp8_input && self.format == WeightFormat::Fp8 && !self.weights_input()
    }

    /// Whether the routing weights multiply these experts' input, and not their results.
    pub fn weights_input(&self) -> bool {
        self.groups.is_some() && self.layer.config.weight_on_input
    }

    pub fn activation(&self) -> Activation {
        let activation = self.layer.config.activation;
        self.groups.map_or(activation.of_shared_expert(), |_| activation)
    }

    /// Whether a tiled GEMM can gather their input and apply their activation.
    #[cfg(any(feature = "cuda", feature = "rocm"))]
    pub fn suits_gated_gemm(&self) -> bool {
        self.activation().has_coefficients() && !self.weights_input()
    }

    /// The load of the shared expert, which does not depend on the routing.
    pub fn shared_load(&self) -> Option<Load> {
        self.groups.is_none().then_some(Load { rows: self.rows, experts: 1 })
    }
}

/// The shared expert has a row for each token, and so neither ids nor anything to sort.
#[derive(Clone, Copy)]
pub(crate) struct ExpertsArgs<'a> {
    pub weights: &'a ExpertWeights<Operand>,
    pub biases: Option<&'a ExpertBiases<Operand>>,
    pub ids: Option<&'a Operand>,
}

impl<'a> ExpertsArgs<'a> {
    pub fn routed(layer: &'a BoundLayer, ids: &'a Operand) -> Self {
        let weights = &layer.weights;
        Self { weights: &weights.experts, biases: weights.biases.as_ref(), ids: Some(ids) }
    }

    pub fn shared(layer: &'a BoundLayer) -> Self {
        let weights = layer.weights.shared.as_ref().expect("`bind` matched it with the config");
        Self { weights, biases: None, ids: None }
    }
}

/// What experts leave for the combine.
#[derive(Clone, Copy)]
pub(crate) struct ExpertRows {
    /// BF16, in the order of the experts.
    pub results: Buffer,
    /// Each slot's row, or -1 if it was dropped.
    pub slot_rows: Buffer,
    /// Each row's expert among those held, or -1 if it is not in use.
    pub row_experts: Buffer,
}

impl ExpertRows {
    pub fn new(shape: &ExpertsShape, results: Buffer, parts: &mut Parts<'_>) -> Result<Self> {
        let mut indices = || parts.buffer(DType::I32, &[shape.groups.map_or(0, |_| shape.rows)]);
        Ok(Self { results, slot_rows: indices()?, row_experts: indices()? })
    }
}
