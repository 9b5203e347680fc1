//! Choosing each token's experts.

use std::hash::{Hash, Hasher};

use super::batch::FLOATS;
use super::{check_dtype, check_sizes, check_slots};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Frozen, Op, Result, View, ViewMut};

/// Added to the sum that renormalization divides by, which may be 0.
pub(crate) const RENORMALIZATION_EPSILON: f32 = 1e-20;

/// How a logit becomes a score.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scoring {
    /// A softmax over all experts: Mixtral, Qwen3, Granite, gpt-oss.
    #[default]
    Softmax,
    /// `sigmoid(logit)`: DeepSeek-V3, Kimi-K2, GLM.
    Sigmoid,
    /// `sqrt(softplus(logit))`: DeepSeek-V4.
    SqrtSoftplus,
}

/// A model's rule for turning logits into experts and weights.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Routing {
    /// The score of each expert.
    pub scoring: Scoring,
    /// Whether the chosen scores are divided by their sum plus 1e-20.
    pub renormalize: bool,
    /// The factor that the weights are multiplied by last.
    pub scale: f32,
    /// The number of equal, consecutive groups that the experts form.
    pub groups: usize,
    /// How many groups a token may use: those with the largest sum of their two best ranks.
    pub kept_groups: usize,
}

impl Routing {
    /// Renormalized, with a scale of 1 and one group.
    pub fn new(scoring: Scoring) -> Self {
        Self { scoring, renormalize: true, scale: 1.0, groups: 1, kept_groups: 1 }
    }

    /// Sets [`renormalize`](field@Routing::renormalize).
    #[must_use]
    pub fn renormalize(self, renormalize: bool) -> Self {
        Self { renormalize, ..self }
    }

    /// Sets [`scale`](field@Routing::scale).
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Chooses only from the best `kept` of `groups` groups.
    #[must_use]
    pub fn groups(self, groups: usize, kept: usize) -> Self {
        Self { groups, kept_groups: kept, ..self }
    }

    pub(crate) fn limits_groups(&self) -> bool {
        self.kept_groups < self.groups
    }

    pub(crate) fn validate(&self, op: &'static str, experts: usize, top_k: usize) -> Result<()> {
        let Self { scale, groups, kept_groups: kept, .. } = *self;
        require!(scale.is_finite(), op, "routing.scale", "be finite", scale);
        let divides = groups > 0 && experts.is_multiple_of(groups);
        require!(divides, op, "routing.groups", "divide the {experts} experts", groups);
        require!(
            (1..=groups).contains(&kept),
            op,
            "routing.kept_groups",
            "be in 1..={groups}",
            kept
        );
        let eligible = experts / groups * kept;
        require!(
            top_k <= eligible,
            op,
            "top_k",
            "be at most the {eligible} eligible experts",
            top_k
        );
        Ok(())
    }

    fn identity(&self) -> impl Eq + Hash {
        (self.scoring, self.renormalize, self.scale.to_bits(), self.groups, self.kept_groups)
    }
}

impl Default for Routing {
    fn default() -> Self {
        Self::new(Scoring::Softmax)
    }
}

impl PartialEq for Routing {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Routing {}

impl Hash for Routing {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

/// A router's parameters, each BF16, F16 or FP32. `T` is [`Frozen`] or [`View`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RouterWeights<T = Frozen> {
    /// `[experts, hidden]`, with any row stride.
    pub weight: T,
    /// `[experts]`, added to the logits.
    pub logit_bias: Option<T>,
    /// `[experts]`, added to the scores to rank them. The weights do not include it.
    pub correction_bias: Option<T>,
}

impl<T> RouterWeights<T> {
    /// With no biases.
    pub fn new(weight: T) -> Self {
        Self { weight, logit_bias: None, correction_bias: None }
    }

    /// Sets [`logit_bias`](field@RouterWeights::logit_bias).
    #[must_use]
    pub fn logit_bias(self, bias: impl Into<Option<T>>) -> Self {
        Self { logit_bias: bias.into(), ..self }
    }

    /// Sets [`correction_bias`](field@RouterWeights::correction_bias).
    #[must_use]
    pub fn correction_bias(self, bias: impl Into<Option<T>>) -> Self {
        Self { correction_bias: bias.into(), ..self }
    }

    pub(crate) fn map<'s, U>(&'s self, convert: impl Fn(&'s T) -> U) -> RouterWeights<U> {
        RouterWeights {
            weight: convert(&self.weight),
            logit_bias: self.logit_bias.as_ref().map(&convert),
            correction_bias: self.correction_bias.as_ref().map(&convert),
        }
    }
}

impl RouterWeights<Frozen> {
    /// Borrows them for reading.
    pub fn view(&self) -> RouterWeights<View<'_>> {
        self.map(Frozen::view)
    }
}

impl RouterWeights<View<'_>> {
    pub(crate) fn bind(
        self,
        experts: usize,
        hidden: usize,
        binder: &mut Binder<'_>,
    ) -> Result<RouterWeights<Operand>> {
        let weight = binder.floats("router.weight", self.weight, &[experts, hidden])?;
        let mut bias = |name, bias: Option<View<'_>>| {
            bias.map(|bias| binder.floats(name, bias, &[experts])).transpose()
        };
        Ok(RouterWeights {
            weight,
            logit_bias: bias("router.logit_bias", self.logit_bias)?,
            correction_bias: bias("router.correction_bias", self.correction_bias)?,
        })
    }
}

/// Computes FP32 logits, `hidden_states[tokens, hidden] * weight[experts, hidden]^T`, and from them
/// each token's `top_k` experts, the best first, and their weights.
///
/// Experts are ranked by score plus correction bias, or by logit if there is neither that bias nor
/// a group limit. Ties go to the lower id and NaN ranks last, so a token's ids are always distinct
/// and in range. A token's results do not depend on the rest of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Router {
    pub(crate) tokens: usize,
    pub(crate) top_k: usize,
    pub(crate) experts: usize,
    pub(crate) hidden: usize,
    pub(crate) routing: Routing,
    pub(crate) dtype: DType,
}

impl Router {
    /// A renormalized softmax, on BF16 hidden states.
    pub fn new(tokens: usize, top_k: usize, experts: usize, hidden: usize) -> Self {
        Self { tokens, top_k, experts, hidden, routing: Routing::default(), dtype: DType::Bf16 }
    }

    /// The rule.
    #[must_use]
    pub fn routing(self, routing: Routing) -> Self {
        Self { routing, ..self }
    }

    /// The type of the hidden states: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`].
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }
}

/// The operands of a [`Router`].
#[derive(Debug)]
pub struct RouterArgs<'a> {
    hidden_states: View<'a>,
    router: RouterWeights<View<'a>>,
    /// From a [`ViewMut`], unless `ids_given`.
    ids: View<'a>,
    ids_given: bool,
    weights: ViewMut<'a>,
}

impl<'a> RouterArgs<'a> {
    /// Writes [`DType::I32`] `ids` and [`DType::F32`] `weights`, both contiguous `[tokens, top_k]`.
    pub fn new(
        hidden_states: View<'a>,
        router: RouterWeights<View<'a>>,
        ids: ViewMut<'a>,
        weights: ViewMut<'a>,
    ) -> Self {
        Self { hidden_states, router, ids: ids.0, ids_given: false, weights }
    }

    /// Writes only the weights, for the caller's [`DType::I32`] or [`DType::I64`] `ids`, as a
    /// hash-routed layer needs. An id outside `0..experts` has the score 0.
    pub fn for_ids(
        hidden_states: View<'a>,
        router: RouterWeights<View<'a>>,
        ids: View<'a>,
        weights: ViewMut<'a>,
    ) -> Self {
        Self { hidden_states, router, ids, ids_given: true, weights }
    }
}

pub(crate) struct BoundRouter {
    pub hidden_states: Operand,
    pub router: RouterWeights<Operand>,
    pub ids: Operand,
    pub ids_given: bool,
    pub weights: Operand,
}

impl Op for Router {
    const NAME: &'static str = "router";
    type Args<'a> = RouterArgs<'a>;
}

impl Checked for Router {
    type Bound = BoundRouter;

    fn validate(&self) -> Result<()> {
        check_slots(Self::NAME, self.tokens, self.top_k)?;
        check_sizes(Self::NAME, &[("experts", self.experts), ("hidden", self.hidden)])?;
        check_dtype(Self::NAME, "dtype", self.dtype, FLOATS)?;
        self.routing.validate(Self::NAME, self.experts, self.top_k)
    }

    fn bind(&self, args: RouterArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundRouter> {
        let (states, choices) = ([self.tokens, self.hidden], [self.tokens, self.top_k]);
        Ok(BoundRouter {
            hidden_states: binder.matrix(
                "hidden_states",
                args.hidden_states,
                self.dtype,
                &states,
            )?,
            router: args.router.bind(self.experts, self.hidden, binder)?,
            ids: match args.ids_given {
                true => binder.integers("ids", args.ids, &choices)?,
                false => binder.read("ids", args.ids, Expected::dense(DType::I32, &choices))?,
            },
            ids_given: args.ids_given,
            weights: binder.write(
                "weights",
                args.weights,
                Expected::dense(DType::F32, &choices),
            )?,
        })
    }
}
