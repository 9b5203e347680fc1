//! The whole Mixture-of-Experts layer.

mod config;
mod format;
pub(crate) mod quantize;
mod weights;

use std::ops::Range;
use std::time::Duration;

pub use config::{MoeConfig, SharedExpert};
pub(crate) use format::Scaling;
pub use format::WeightFormat;
pub use weights::{ExpertBiases, ExpertWeights, MoeWeights, Weight};

use super::batch::FLOATS;
use super::{check_dtype, check_slots};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Plan, Result, Stream, View, ViewMut};

/// Hidden states in, hidden states out: routing, each token's experts, and their weighted sum plus
/// the shared expert's result. See the [crate's example](crate#example).
///
/// The workspace grows with `tokens * top_k`. A captured run can be replayed with other hidden
/// states and other routing. A token that is not finite affects only its own output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MoeLayer {
    pub(crate) config: MoeConfig,
    pub(crate) tokens: usize,
    pub(crate) dtype: DType,
    held: [usize; 2],
}

impl MoeLayer {
    /// The hidden states are BF16, and all experts are held.
    pub fn new(config: MoeConfig, tokens: usize) -> Self {
        Self { config, tokens, dtype: DType::Bf16, held: [0, config.experts] }
    }

    /// The type of the input and the output: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`].
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Makes this a shard, whose expert weights and biases are only those of `experts`. Routing is
    /// still over all of them, and other experts' slots are dropped, so the outputs of shards add up
    /// to the layer's if just one of them has the shared expert.
    #[must_use]
    pub fn held_experts(self, experts: Range<usize>) -> Self {
        Self { held: [experts.start, experts.end], ..self }
    }

    pub(crate) fn held(&self) -> Range<usize> {
        self.held[0]..self.held[1]
    }
}

/// Where a layer's routing comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Routes<T> {
    Router,
    Ids(T),
    Given { ids: T, weights: T },
}

/// The operands of a [`MoeLayer`].
#[derive(Debug)]
pub struct MoeLayerArgs<'a> {
    hidden_states: View<'a>,
    weights: MoeWeights<View<'a>>,
    out: ViewMut<'a>,
    routes: Routes<View<'a>>,
}

impl<'a> MoeLayerArgs<'a> {
    /// Routes by the router. `hidden_states` and `out` are `[tokens, hidden]`, with any row strides.
    pub fn new(hidden_states: View<'a>, weights: MoeWeights<View<'a>>, out: ViewMut<'a>) -> Self {
        Self { hidden_states, weights, out, routes: Routes::Router }
    }

    /// Uses these experts, weighted by the router's scores: a hash-routed layer. `ids` is
    /// contiguous, [`DType::I32`] or [`DType::I64`], `[tokens, top_k]`; those outside `0..experts`
    /// are dropped.
    #[must_use]
    pub fn ids(self, ids: View<'a>) -> Self {
        Self { routes: Routes::Ids(ids), ..self }
    }

    /// Uses these [`ids`](MoeLayerArgs::ids) and [`DType::F32`] weights of the same shape as they
    /// are, and no router.
    #[must_use]
    pub fn routes(self, ids: View<'a>, weights: View<'a>) -> Self {
        Self { routes: Routes::Given { ids, weights }, ..self }
    }
}

/// `weights` has a router unless the routes are [`Routes::Given`].
pub(crate) struct BoundLayer {
    pub hidden_states: Operand,
    pub weights: MoeWeights<Operand>,
    pub out: Operand,
    pub routes: Routes<Operand>,
}

impl Op for MoeLayer {
    const NAME: &'static str = "moe_layer";
    type Args<'a> = MoeLayerArgs<'a>;
}

impl Checked for MoeLayer {
    type Bound = BoundLayer;

    fn validate(&self) -> Result<()> {
        self.config.validate(Self::NAME)?;
        check_slots(Self::NAME, self.tokens, self.config.top_k)?;
        let (held, experts) = (self.held(), self.config.experts);
        let inside = held.start <= held.end && held.end <= experts;
        require!(inside, Self::NAME, "held_experts", "lie within 0..{experts}", held);
        check_dtype(Self::NAME, "dtype", self.dtype, FLOATS)
    }

    fn bind(&self, args: MoeLayerArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundLayer> {
        let (states, choices) =
            ([self.tokens, self.config.hidden], [self.tokens, self.config.top_k]);
        let hidden_states =
            binder.matrix("hidden_states", args.hidden_states, self.dtype, &states)?;
        let out = binder.matrix("out", args.out.0, self.dtype, &states)?;
        let weights = args.weights.bind(&self.config, self.held().len(), binder)?;
        let routes = match args.routes {
            Routes::Router => Routes::Router,
            Routes::Ids(ids) => Routes::Ids(binder.integers("ids", ids, &choices)?),
            Routes::Given { ids, weights } => Routes::Given {
                ids: binder.integers("ids", ids, &choices)?,
                weights: binder.read("weights", weights, Expected::dense(DType::F32, &choices))?,
            },
        };
        let routed = weights.router.is_some() || matches!(routes, Routes::Given { .. });
        require!(routed, Self::NAME, "router", "be given unless ids and weights are", None::<()>);
        Ok(BoundLayer { hidden_states, weights, out, routes })
    }
}

/// One step of a layer, as [`Plan::profile`] measured it. The steps and their names depend on the
/// planned kernel, and may change between releases.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stage {
    /// What it does.
    pub name: String,
    /// Its time on the device's clock.
    pub time: Duration,
    /// Two for each multiply-add of its matrix products.
    pub flops: u64,
    /// What it has to read and write, counting only the rows and experts that were in use.
    pub bytes: u64,
}

impl Plan<MoeLayer> {
    /// Runs the layer like [`Plan::run`], times each stage, and waits.
    ///
    /// Timing keeps the stages from overlapping, and a stage of a few microseconds includes its
    /// launch, so the sum can exceed the time of a run.
    pub fn profile<'w>(
        &self,
        stream: &Stream,
        args: MoeLayerArgs<'_>,
        workspace: impl Into<Option<ViewMut<'w>>>,
    ) -> Result<Vec<Stage>> {
        stream.refuse_capture("profile")?;
        // SAFETY: `with_bound` checked every operand against the planned descriptor.
        self.with_bound(stream, args, workspace.into(), |kernel, bound, workspace| unsafe {
            kernel.profile(stream, bound, workspace)
        })
    }
}
