//! The part of a layer that a backend may fuse: from hidden states to each expert's results.

use super::Parts;
use super::buffers::{Buffer, Scratch};
use super::timeline::{Load, Timeline};
use crate::backend::ranking::Ranked;
use crate::ops::{ExpertBiases, ExpertWeights, MoeLayer, SharedExpert, WeightFormat};
use crate::{Result, View};

/// Sorts the slots, and runs gate and up, the activation and down. The shared expert has a row for
/// each token and nothing to sort.
pub(crate) trait Experts: Send + Sync {
    /// Has a BF16 row for each sorted slot once `run` is done.
    fn results(&self) -> &Buffer;

    /// Whether routed experts write [`Routed::out`] themselves, and so have no results.
    fn combines(&self) -> bool {
        false
    }

    /// `routed` is given exactly for the routed experts.
    fn run(
        &self,
        hidden_states: View<'_>,
        weights: &ExpertWeights<View<'_>>,
        routed: Option<&Routed<'_>>,
        scratch: &Scratch<'_>,
        timeline: &mut Timeline,
    ) -> Result<()>;
}

/// A backend's own way to run experts.
pub(crate) trait Fuser {
    /// The kernels that can run these experts, ranked by their first GEMM.
    fn kernels(&self, shape: &ExpertsShape, parts: &Parts<'_>) -> Result<Vec<Ranked>>;

    /// `kernel` is the name of one of [`Fuser::kernels`].
    fn plan(
        &self,
        shape: &ExpertsShape,
        kernel: &str,
        parts: &mut Parts<'_>,
    ) -> Result<Box<dyn Experts>>;
}

/// The routed experts of a layer, or its shared one.
#[derive(Clone, Copy)]
pub(crate) struct ExpertsShape {
    pub layer: MoeLayer,
    pub format: WeightFormat,
    /// The experts that are held, or `None` for the shared expert.
    pub groups: Option<usize>,
    pub rows: usize,
    pub intermediate: usize,
}

impl ExpertsShape {
    pub(super) fn routed(layer: &MoeLayer) -> Self {
        let (config, groups) = (&layer.config, Some(layer.held().len()));
        let rows = layer.tokens * config.top_k;
        Self {
            layer: *layer,
            format: config.format,
            groups,
            rows,
            intermediate: config.intermediate,
        }
    }

    pub(super) fn shared(
        layer: &MoeLayer,
        SharedExpert { intermediate, format }: SharedExpert,
    ) -> Self {
        Self { layer: *layer, format, groups: None, rows: layer.tokens, intermediate }
    }

    /// The rows of each token.
    #[cfg(feature = "cuda")]
    pub fn top_k(&self) -> usize {
        self.groups.map_or(1, |_| self.layer.config.top_k)
    }

    /// The rows of a routed expert, if routing is even.
    pub fn expected_rows(&self) -> usize {
        self.rows.div_ceil(self.layer.config.experts.max(1))
    }

    /// The load of the shared expert, which does not depend on the routing.
    pub fn shared_load(&self) -> Option<Load> {
        self.groups.is_none().then_some(Load { rows: self.rows, experts: 1 })
    }

    /// One expert's codes and scales for one projection.
    pub fn weight_bytes(&self, outputs: usize, inputs: usize) -> usize {
        self.format.matrix_bytes(outputs, inputs)
    }
}

/// The routing that the routed experts are given, and where they leave the order of their rows.
pub(crate) struct Routed<'a> {
    pub ids: View<'a>,
    pub weights: View<'a>,
    pub biases: Option<ExpertBiases<View<'a>>>,
    /// The shared expert's results.
    pub addend: Option<View<'a>>,
    /// The layer's output.
    pub out: View<'a>,
    /// Each slot's row, or -1 if it was dropped.
    pub slot_rows: &'a Buffer,
    /// Each row's expert among those held, or -1 if it is not in use.
    pub row_experts: &'a Buffer,
}
