//! The whole Mixture-of-Experts layer.

mod config;
mod copy_fp8;
mod format;
mod local_routes;
mod padding;
pub(crate) mod quantize;
mod weights;

use std::ops::Range;
use std::time::Duration;

pub use config::{MoeConfig, SharedExpert};
pub(crate) use copy_fp8::{CopyFp8, CopyFp8Args};
pub(crate) use format::Scaling;
pub use format::WeightFormat;
pub(crate) use local_routes::{LocalRoutes, LocalRoutesArgs, RouteSource};
pub use weights::{ExpertBiases, ExpertWeights, MoeWeights, Weight};

use super::batch::FLOATS;
use super::{Routing, check_dtype, check_sizes, check_slots};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::format::{Fp8, Fp8Operand, ScaleBlock};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Error, Op, Plan, Result, Stream, View, ViewMut};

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
    pub(crate) fp8_input: bool,
    pub(crate) expects_routes: bool,
    held: [usize; 2],
    /// The rows of each expert, in a batched layer.
    capacity: Option<usize>,
}

impl MoeLayer {
    /// The hidden states are BF16, and all experts are held.
    pub fn new(config: MoeConfig, tokens: usize) -> Self {
        let (dtype, held) = (DType::Bf16, [0, config.experts]);
        Self {
            config,
            tokens,
            dtype,
            fp8_input: false,
            expects_routes: false,
            held,
            capacity: None,
        }
    }

    /// For tokens that are already sorted, as some all-to-all exchanges leave them. The input and the
    /// output are `[experts, capacity, hidden]`, and each row in use goes through its matrix's expert
    /// alone, with a weight of 1. [`MoeLayerArgs::counts`] says how many there are. The other rows
    /// may hold anything, and their outputs are zeros.
    ///
    /// The config's top-k and routing are not used, and it cannot have a shared expert.
    pub fn batched(config: MoeConfig, capacity: usize) -> Self {
        let (top_k, routing) = (config.experts.min(1), Routing::default());
        let config = MoeConfig { top_k, routing, weight_on_input: false, ..config };
        let tokens = config.experts.saturating_mul(capacity);
        Self { capacity: Some(capacity), expects_routes: true, ..Self::new(config, tokens) }
    }

    /// Whether the input comes from [`MoeLayerArgs::from_fp8`].
    #[must_use]
    pub fn fp8_input(self, fp8_input: bool) -> Self {
        Self { fp8_input, ..self }
    }

    /// A hint that runs will be given their [`routes`](MoeLayerArgs::routes), so that the planner
    /// leaves the router out of its estimates. Either plan can run with the router or without it.
    #[must_use]
    pub fn expect_routes(self, expects_routes: bool) -> Self {
        Self { expects_routes, ..self }
    }

    /// The type of the input and the output: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`].
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Makes this a shard, whose expert weights and biases are only those of `experts`. Routing is
    /// still over all of them, and other experts' slots are dropped, so the outputs of shards add up
    /// to the layer's if just one of them has the shared expert.
    ///
    /// With an [`expert_map`](MoeLayerArgs::expert_map), only the length of the range matters.
    #[must_use]
    pub fn held_experts(self, experts: Range<usize>) -> Self {
        Self { held: [experts.start, experts.end], ..self }
    }

    pub(crate) fn held(&self) -> Range<usize> {
        self.held[0]..self.held[1]
    }

    /// Of the input and the output, with a leading axis even if the layer is not batched.
    pub(crate) fn state_shape(&self) -> [usize; 3] {
        let MoeConfig { experts, hidden, .. } = self.config;
        self.capacity.map_or([1, self.tokens, hidden], |rows| [experts, rows, hidden])
    }
}

/// Where a layer's routing comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Routes<T> {
    Router,
    Ids(T),
    Given { ids: T, weights: T },
    Counts(T),
}

/// The operands of a [`MoeLayer`].
#[derive(Debug)]
pub struct MoeLayerArgs<'a> {
    /// The codes, if there are scales.
    hidden_states: View<'a>,
    scales: Option<(View<'a>, ScaleBlock)>,
    weights: MoeWeights<View<'a>>,
    out: ViewMut<'a>,
    routes: Routes<View<'a>>,
    expert_map: Option<View<'a>>,
}

impl<'a> MoeLayerArgs<'a> {
    /// Routes by the router. `hidden_states` and `out` are `[tokens, hidden]`, with any row strides.
    pub fn new(hidden_states: View<'a>, weights: MoeWeights<View<'a>>, out: ViewMut<'a>) -> Self {
        Self { hidden_states, scales: None, weights, out, routes: Routes::Router, expert_map: None }
    }

    /// Writes the output over the hidden states.
    pub fn in_place(hidden_states: ViewMut<'a>, weights: MoeWeights<View<'a>>) -> Self {
        Self::new(hidden_states.0, weights, hidden_states)
    }

    /// For a layer with [`fp8_input`](MoeLayer::fp8_input). The scales are [`ScaleBlock::Row`].
    ///
    /// [`WeightFormat::Fp8`] experts multiply the codes as they are. Everything else reads each code
    /// times its scale, rounded to the layer's type: the router, a shared expert's gate, experts of
    /// other formats, and those whose input is weighted.
    pub fn from_fp8(
        hidden_states: Fp8<View<'a>>,
        weights: MoeWeights<View<'a>>,
        out: ViewMut<'a>,
    ) -> Self {
        let Fp8 { codes, scales, block } = hidden_states;
        Self { scales: Some((scales, block)), ..Self::new(codes, weights, out) }
    }

    /// Uses these experts, weighted by the router's scores: a hash-routed layer. `ids` is
    /// [`DType::I32`] or [`DType::I64`], `[tokens, top_k]`, with any strides; those outside
    /// `0..experts` are dropped.
    #[must_use]
    pub fn ids(self, ids: View<'a>) -> Self {
        Self { routes: Routes::Ids(ids), ..self }
    }

    /// Uses these [`ids`](MoeLayerArgs::ids) and weights as they are, and no router. The weights
    /// have the same shape and any strides, and are BF16, F16 or FP32.
    #[must_use]
    pub fn routes(self, ids: View<'a>, weights: View<'a>) -> Self {
        Self { routes: Routes::Given { ids, weights }, ..self }
    }

    /// Lets a shard hold any set of experts. `map` gives each expert's index among those that are
    /// held, and any other value drops its slots. It is contiguous, [`DType::I32`] or [`DType::I64`],
    /// `[experts]`.
    #[must_use]
    pub fn expert_map(self, map: View<'a>) -> Self {
        Self { expert_map: Some(map), ..self }
    }

    /// The leading rows that are in use in each matrix of a [`batched`](MoeLayer::batched) layer.
    /// `counts` is contiguous, [`DType::I32`] or [`DType::I64`], `[experts]`, and is cut to
    /// `0..=capacity`.
    #[must_use]
    pub fn counts(self, counts: View<'a>) -> Self {
        Self { routes: Routes::Counts(counts), ..self }
    }
}

/// `weights` has a router if the routes need one. `hidden_states` and `out` have two axes, and may be
/// the same memory.
pub(crate) struct BoundLayer {
    /// With FP8 input this is `out`, which holds the input's values if anything reads them.
    pub hidden_states: Operand,
    /// It has three axes.
    pub fp8: Option<Fp8Operand>,
    pub weights: MoeWeights<Operand>,
    pub out: Operand,
    pub routes: Routes<Operand>,
    pub expert_map: Option<Operand>,
}

impl BoundLayer {
    /// Whether the router's choice from the hidden states is what the experts are to get.
    #[cfg(feature = "cuda")]
    pub fn routes_plainly(&self) -> bool {
        matches!(self.routes, Routes::Router) && self.expert_map.is_none() && self.fp8.is_none()
    }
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
        if let Some(capacity) = self.capacity {
            let shared = self.config.shared;
            check_sizes(Self::NAME, &[("capacity", capacity)])?;
            require!(shared.is_none(), Self::NAME, "shared", "be None in a batched layer", shared);
            let all = held.len() == experts;
            require!(all, Self::NAME, "held_experts", "be all in a batched layer", held);
        }
        check_dtype(Self::NAME, "dtype", self.dtype, FLOATS)
    }

    fn bind(&self, args: MoeLayerArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundLayer> {
        let fp8 = self.bind_fp8(&args, binder)?;
        let floats =
            fp8.is_none().then(|| self.bind_states("hidden_states", args.hidden_states, binder));
        let (floats, out) = (floats.transpose()?, self.bind_states("out", args.out.0, binder)?);
        let weights = args.weights.bind(&self.config, self.held().len(), binder)?;
        let routes = self.bind_routes(args.routes, binder)?;
        let routed = weights.router.is_some() || !matches!(routes, Routes::Router | Routes::Ids(_));
        require!(routed, Self::NAME, "router", "be given unless ids and weights are", None::<()>);
        let (map, experts) = (args.expert_map, [self.config.experts]);
        let unused = map.is_some() && self.capacity.is_some();
        require!(!unused, Self::NAME, "expert_map", "be None in a batched layer", map);
        let expert_map = map.map(|map| binder.integers("expert_map", map, &experts)).transpose()?;
        Ok(BoundLayer {
            hidden_states: floats.unwrap_or(out),
            fp8,
            weights,
            out,
            routes,
            expert_map,
        })
    }
}

impl MoeLayer {
    /// The result is `[tokens, hidden]`.
    fn bind_states(
        &self,
        name: &'static str,
        view: View<'_>,
        binder: &mut Binder<'_>,
    ) -> Result<Operand> {
        let (shape, states) = (self.state_shape(), [self.tokens, self.config.hidden]);
        let Some(capacity) = self.capacity else {
            return binder.matrix(name, view, self.dtype, &states);
        };
        let given = binder.matrix(name, view, self.dtype, &shape)?;
        let (matrix, row) = (given.strides()[0], given.strides()[usize::from(capacity != 1)]);
        let even = given.is_empty() || shape[0] == 1 || Some(matrix) == row.checked_mul(capacity);
        require!(even, Self::NAME, name, "have all of its rows evenly spaced", view);
        Operand::strided(Self::NAME, given.address, self.dtype, &states, &[row, 1])
    }

    fn bind_fp8(
        &self,
        args: &MoeLayerArgs<'_>,
        binder: &mut Binder<'_>,
    ) -> Result<Option<Fp8Operand>> {
        const NAME: &str = "hidden_states";
        let (codes, rule) =
            (args.hidden_states, "be FP8 with scales exactly if `fp8_input` is set");
        require!(args.scales.is_some() == self.fp8_input, Self::NAME, NAME, "{rule}", codes);
        let Some((scales, block)) = args.scales else { return Ok(None) };
        let shape = &self.state_shape()[usize::from(self.capacity.is_none())..];
        let (given, expected) =
            (Fp8::new(codes, scales, block), Expected::rows(DType::E4M3, shape, 1));
        let Fp8 { codes, scales, block } =
            binder.read_fp8(NAME, given, ScaleBlock::Row, expected)?;
        Ok(Some(Fp8::new(codes.with_rank(3), scales.with_rank(3), block)))
    }

    fn bind_routes(
        &self,
        routes: Routes<View<'_>>,
        binder: &mut Binder<'_>,
    ) -> Result<Routes<Operand>> {
        if matches!(routes, Routes::Counts(_)) != self.capacity.is_some() {
            let rule = "be given exactly if the layer is batched, in place of routes";
            return Err(Error::invalid(Self::NAME, "counts", rule, routes));
        }
        const IDS: &[DType] = &[DType::I32, DType::I64];
        let choices = [self.tokens, self.config.top_k];
        let mut slots = |name, view: View<'_>, types| {
            check_dtype(Self::NAME, name, view.dtype(), types)?;
            let expected =
                if view.operand.is_dense() { Expected::dense } else { Expected::strided };
            binder.read(name, view, expected(view.dtype(), &choices))
        };
        Ok(match routes {
            Routes::Router => Routes::Router,
            Routes::Ids(ids) => Routes::Ids(slots("ids", ids, IDS)?),
            Routes::Given { ids, weights } => Routes::Given {
                ids: slots("ids", ids, IDS)?,
                weights: slots("weights", weights, FLOATS)?,
            },
            Routes::Counts(counts) => {
                Routes::Counts(binder.integers("counts", counts, &[self.config.experts])?)
            }
        })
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
