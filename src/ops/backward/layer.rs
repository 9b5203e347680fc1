//! The gradients of a layer whose routes are given.

use std::ops::Range;

use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::ops::layer::BoundLayer;
use crate::ops::permute::Sort;
use crate::ops::{ExpertBiases, MoeConfig, MoeLayer, MoeLayerArgs, MoeWeights};
use crate::ops::{check_dtype, check_sizes};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Error, Op, Result, View, ViewMut};

/// The backward pass of a [`MoeLayer`] that ran on given [`routes`](MoeLayerArgs::routes).
/// [`RouterBackward`](crate::ops::RouterBackward) takes the routing weights' gradient further.
///
/// It needs nothing of the forward pass but its inputs, since it computes the gate and up values
/// again. Gradients pass straight through every rounding, and are multiplied in block-scaled FP8.
/// They have the same bits on every run. A slot that is dropped, or whose expert is not held, adds
/// nothing and gets the gradient 0, and so does an expert with no tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MoeLayerBackward {
    pub(crate) layer: MoeLayer,
    pub(crate) trainable: Option<DType>,
}

impl MoeLayerBackward {
    /// The hidden states and their gradients are BF16, and all experts are held and frozen.
    pub fn new(config: MoeConfig, tokens: usize) -> Self {
        Self { layer: MoeLayer::new(config, tokens), trainable: None }
    }

    /// See [`MoeLayer::dtype`]. It is the type of the output's and the input's gradient too.
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { layer: self.layer.dtype(dtype), ..self }
    }

    /// See [`MoeLayer::held_experts`].
    #[must_use]
    pub fn held_experts(self, experts: Range<usize>) -> Self {
        Self { layer: self.layer.held_experts(experts), ..self }
    }

    /// Lets a run write the gradients of the experts' weights, as [`DType::Bf16`] or [`DType::F32`].
    #[must_use]
    pub fn trainable(self, dtype: DType) -> Self {
        Self { trainable: Some(dtype), ..self }
    }

    /// The weight gradients sum over whole scale blocks of one expert's rows.
    pub(crate) fn block_m(&self) -> usize {
        self.trainable.map_or(1, |_| crate::format::BLOCK)
    }
}

/// Where a [`MoeLayerBackward`] writes. It overwrites each gradient that is given here, and all of
/// them may have any row strides but that of the routing weights.
#[derive(Debug)]
pub struct MoeGradients<'a> {
    hidden_states: ViewMut<'a>,
    weights: ViewMut<'a>,
    experts: Option<[ViewMut<'a>; 3]>,
    shared: Option<[ViewMut<'a>; 3]>,
    biases: Option<ExpertBiases<ViewMut<'a>>>,
    shared_gate: Option<ViewMut<'a>>,
}

impl<'a> MoeGradients<'a> {
    /// `[tokens, hidden]`, and [`DType::F32`] `[tokens, top_k]`.
    pub fn new(hidden_states: ViewMut<'a>, weights: ViewMut<'a>) -> Self {
        let (experts, shared, biases, shared_gate) = Default::default();
        Self { hidden_states, weights, experts, shared, biases, shared_gate }
    }

    /// Of the routed experts' weights, in the shapes of their values and the
    /// [planned type](MoeLayerBackward::trainable). Rows are aligned to 16 bytes.
    #[must_use]
    pub fn experts(self, gate: ViewMut<'a>, up: ViewMut<'a>, down: ViewMut<'a>) -> Self {
        Self { experts: Some([gate, up, down]), ..self }
    }

    /// Likewise of the shared expert's.
    #[must_use]
    pub fn shared(self, gate: ViewMut<'a>, up: ViewMut<'a>, down: ViewMut<'a>) -> Self {
        Self { shared: Some([gate, up, down]), ..self }
    }

    /// Of the routed experts' biases, in any float types.
    #[must_use]
    pub fn biases(self, biases: ExpertBiases<ViewMut<'a>>) -> Self {
        Self { biases: Some(biases), ..self }
    }

    /// Of the shared expert's gate: `[1, hidden]`, in any float type.
    #[must_use]
    pub fn shared_gate(self, gate: ViewMut<'a>) -> Self {
        Self { shared_gate: Some(gate), ..self }
    }
}

/// The operands of a [`MoeLayerBackward`].
#[derive(Debug)]
pub struct MoeLayerBackwardArgs<'a> {
    hidden_states: View<'a>,
    weights: MoeWeights<View<'a>>,
    routes: [View<'a>; 2],
    out_gradient: View<'a>,
    gradients: MoeGradients<'a>,
}

impl<'a> MoeLayerBackwardArgs<'a> {
    /// The first four are what the forward pass was given. `out_gradient` is `[tokens, hidden]`,
    /// with any row stride.
    pub fn new(
        hidden_states: View<'a>,
        weights: MoeWeights<View<'a>>,
        ids: View<'a>,
        routing_weights: View<'a>,
        out_gradient: View<'a>,
        gradients: MoeGradients<'a>,
    ) -> Self {
        Self { hidden_states, weights, routes: [ids, routing_weights], out_gradient, gradients }
    }
}

/// Arrays are in the order gate, up, down.
pub(crate) struct BoundBackward {
    /// Its `out` is the gradient of its hidden states.
    pub layer: BoundLayer,
    pub ids: Operand,
    pub weights: Operand,
    pub out_gradient: Operand,
    pub weights_gradient: Operand,
    pub experts: Option<[Operand; 3]>,
    pub shared: Option<[Operand; 3]>,
    pub biases: Option<[Operand; 3]>,
    pub shared_gate: Option<Operand>,
}

impl Op for MoeLayerBackward {
    const NAME: &'static str = "moe_layer_backward";
    type Args<'a> = MoeLayerBackwardArgs<'a>;
}

impl Checked for MoeLayerBackward {
    type Bound = BoundBackward;

    fn validate(&self) -> Result<()> {
        let MoeLayer { tokens, config: MoeConfig { top_k, .. }, .. } = self.layer;
        self.layer.validate().map_err(|error| match error {
            Error::Invalid { operand, rule, seen, .. } => {
                Error::invalid(Self::NAME, operand, rule, format_args!("{seen}"))
            }
            other => other,
        })?;
        let (experts, block_m) = (self.layer.held().len(), self.block_m());
        let rows = Sort { tokens, top_k, experts, first_expert: 0, block_m }.capacity();
        check_sizes(Self::NAME, &[("tokens * top_k, with padding", rows)])?;
        let dtype = self.trainable.unwrap_or(DType::F32);
        check_dtype(Self::NAME, "trainable", dtype, &[DType::Bf16, DType::F32])
    }

    fn bind(
        &self,
        args: MoeLayerBackwardArgs<'_>,
        binder: &mut Binder<'_>,
    ) -> Result<BoundBackward> {
        const OP: &str = MoeLayerBackward::NAME;
        let MoeLayer { tokens, config, dtype, .. } = self.layer;
        let (hidden, width, held) = (config.hidden, config.intermediate, self.layer.held().len());
        let (states, choices) = ([tokens, hidden], [tokens, config.top_k]);
        let (to, [ids, weights]) = (args.gradients, args.routes);
        binder.matrix("gradients.hidden_states", to.hidden_states.0, dtype, &states)?;
        let forward = MoeLayerArgs::new(args.hidden_states, args.weights, to.hidden_states);
        let layer = self.layer.bind(forward.routes(ids, weights), binder)?;

        let mut projections = |name, given: [ViewMut<'_>; 3], experts: Option<usize>, width| {
            let Some(dtype) = self.trainable else {
                let rule = "be absent unless the plan is trainable";
                return Err(Error::invalid(OP, name, rule, given[0].0));
            };
            let (count, skip) = (experts.unwrap_or(1), usize::from(experts.is_none()));
            let mut write = |part, view, shape: [usize; 3]| {
                let expected = Expected::rows(dtype, &shape[skip..], 16);
                binder.write(format_args!("{name}.{part}"), view, expected)
            };
            let [gate, up, down] = given;
            Ok([
                write("gate", gate, [count, width, hidden])?,
                write("up", up, [count, width, hidden])?,
                write("down", down, [count, hidden, width])?,
            ])
        };
        let experts = to.experts.map(|to| projections("gradients.experts", to, Some(held), width));
        let shared = to.shared.map(|to| match config.shared {
            Some(shared) => projections("gradients.shared", to, None, shared.intermediate),
            None => {
                let rule = "be absent without a shared expert";
                Err(Error::invalid(OP, "gradients.shared", rule, to[0].0))
            }
        });
        let biases = to.biases.map(|to| {
            Ok::<_, Error>([
                binder.floats("gradients.biases.gate", to.gate.0, &[held, width])?,
                binder.floats("gradients.biases.up", to.up.0, &[held, width])?,
                binder.floats("gradients.biases.down", to.down.0, &[held, hidden])?,
            ])
        });
        let shared_gate = to.shared_gate.map(|to| {
            const NAME: &str = "gradients.shared_gate";
            require!(config.has_shared_gate(), OP, NAME, "be absent without such a gate", to.0);
            binder.floats(NAME, to.0, &[1, hidden])
        });
        let by_slot = Expected::dense(DType::F32, &choices);
        Ok(BoundBackward {
            layer,
            ids: binder.integers("ids", ids, &choices)?,
            weights: binder.read("weights", weights, by_slot)?,
            out_gradient: binder.matrix("out_gradient", args.out_gradient, dtype, &states)?,
            weights_gradient: binder.write("gradients.weights", to.weights, by_slot)?,
            experts: experts.transpose()?,
            shared: shared.transpose()?,
            biases: biases.transpose()?,
            shared_gate: shared_gate.transpose()?,
        })
    }
}
