//! The gradients of a router.

use crate::bind::{Binder, Expected};
use crate::ops::batch::FLOATS;
use crate::ops::{Router, RouterWeights, check_dtype, check_sizes, check_slots};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result, View, ViewMut};

/// The backward pass of a [`Router`], from the gradient of the weights that it gave to its ids.
///
/// The choice of experts has no gradient, and so neither has the correction bias. A slot whose id
/// is outside `0..experts` adds nothing. Sums are in FP32, in a fixed order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RouterBackward(pub(crate) Router);

impl RouterBackward {
    /// `forward` is the router as it ran.
    pub fn new(forward: Router) -> Self {
        Self(forward)
    }
}

/// The operands of a [`RouterBackward`]. It overwrites each gradient that it is given a place for.
#[derive(Debug)]
pub struct RouterBackwardArgs<'a> {
    hidden_states: View<'a>,
    router: RouterWeights<View<'a>>,
    ids: View<'a>,
    weights_gradient: View<'a>,
    states_gradient: Option<ViewMut<'a>>,
    weight_gradient: Option<ViewMut<'a>>,
    bias_gradient: Option<ViewMut<'a>>,
}

impl<'a> RouterBackwardArgs<'a> {
    /// `ids` are those that the router chose or was given. They and the [`DType::F32`]
    /// `weights_gradient` are contiguous `[tokens, top_k]`.
    pub fn new(
        hidden_states: View<'a>,
        router: RouterWeights<View<'a>>,
        ids: View<'a>,
        weights_gradient: View<'a>,
    ) -> Self {
        let (states_gradient, weight_gradient, bias_gradient) = Default::default();
        Self {
            hidden_states,
            router,
            ids,
            weights_gradient,
            states_gradient,
            weight_gradient,
            bias_gradient,
        }
    }

    /// `[tokens, hidden]`, in any float type and with any row stride.
    #[must_use]
    pub fn hidden_states_gradient(self, out: ViewMut<'a>) -> Self {
        Self { states_gradient: Some(out), ..self }
    }

    /// `[experts, hidden]`, likewise.
    #[must_use]
    pub fn weight_gradient(self, out: ViewMut<'a>) -> Self {
        Self { weight_gradient: Some(out), ..self }
    }

    /// `[experts]`, in any float type.
    #[must_use]
    pub fn logit_bias_gradient(self, out: ViewMut<'a>) -> Self {
        Self { bias_gradient: Some(out), ..self }
    }
}

pub(crate) struct BoundRouterBackward {
    pub hidden_states: Operand,
    pub router: RouterWeights<Operand>,
    pub ids: Operand,
    pub weights_gradient: Operand,
    pub states_gradient: Option<Operand>,
    pub weight_gradient: Option<Operand>,
    pub bias_gradient: Option<Operand>,
}

impl Op for RouterBackward {
    const NAME: &'static str = "router_backward";
    type Args<'a> = RouterBackwardArgs<'a>;
}

impl Checked for RouterBackward {
    type Bound = BoundRouterBackward;

    fn validate(&self) -> Result<()> {
        let Router { tokens, top_k, experts, hidden, routing, dtype } = self.0;
        check_slots(Self::NAME, tokens, top_k)?;
        let logits = ("tokens * experts", tokens.saturating_mul(experts));
        check_sizes(Self::NAME, &[("experts", experts), ("hidden", hidden), logits])?;
        check_dtype(Self::NAME, "dtype", dtype, FLOATS)?;
        routing.validate(Self::NAME, experts, top_k)
    }

    fn bind(
        &self,
        args: RouterBackwardArgs<'_>,
        binder: &mut Binder<'_>,
    ) -> Result<BoundRouterBackward> {
        let Router { tokens, top_k, experts, hidden, dtype, .. } = self.0;
        let (states, choices) = ([tokens, hidden], [tokens, top_k]);
        let hidden_states = binder.matrix("hidden_states", args.hidden_states, dtype, &states)?;
        let router = args.router.bind(experts, hidden, binder)?;
        let ids = binder.integers("ids", args.ids, &choices)?;
        let by_slot = Expected::dense(DType::F32, &choices);
        let weights_gradient = binder.read("weights_gradient", args.weights_gradient, by_slot)?;
        let mut write = |name, view: Option<ViewMut<'_>>, shape: &[usize]| {
            view.map(|view| binder.floats(name, view.0, shape)).transpose()
        };
        Ok(BoundRouterBackward {
            hidden_states,
            router,
            ids,
            weights_gradient,
            states_gradient: write("hidden_states_gradient", args.states_gradient, &states)?,
            weight_gradient: write("weight_gradient", args.weight_gradient, &[experts, hidden])?,
            bias_gradient: write("logit_bias_gradient", args.bias_gradient, &[experts])?,
        })
    }
}
