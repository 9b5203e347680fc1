//! The layer: the router, the experts and their weighted sum. It has no backend code, so it is
//! registered for every device; a backend that fuses the experts registers it again with a [`Fuser`].

pub(super) mod buffers;
mod composed;
pub(super) mod experts;
mod projection;
pub(super) mod timeline;

use buffers::{Buffer, Scratch};
use composed::Composed;
use experts::{Experts, ExpertsShape, Fuser, Routed};
use timeline::{Cost, Load, Timeline};

use super::ranking::Grounds;
use super::{Kernel, Planning, Ranking, Registry, WorkspaceLayout};
use crate::ops::layer::{BoundLayer, Routes};
use crate::ops::{
    Combine, CombineArgs, MoeConfig, MoeLayer, MoeWeights, Router, RouterArgs, Stage,
};
use crate::{DType, Op, Plan, PlanOptions, Result, Stream, View, ViewMut};

const COMPOSED_GROUNDS: &str = "the standalone ops in turn, for a device with no fused kernel";

pub(crate) fn register(kernels: &mut Registry) {
    kernels.add(|op, planning| Layer::plan(op, planning, None));
}

/// Plans the parts of a layer, and lays out their memory.
pub(crate) struct Parts<'a> {
    pub planning: &'a Planning<'a>,
    pub layout: WorkspaceLayout,
    /// The parts run one after another, so they share one workspace.
    workspace_bytes: usize,
}

impl Parts<'_> {
    pub fn plan<O: Op>(&mut self, op: O) -> Result<Plan<O>> {
        let options = PlanOptions { kernel: None, ..self.planning.options.clone() };
        let plan = self.planning.device.plan_with(op, &options)?;
        self.workspace_bytes = self.workspace_bytes.max(plan.workspace_bytes());
        Ok(plan)
    }

    pub fn buffer(&mut self, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        Buffer::reserve(&mut self.layout, dtype, shape)
    }
}

pub(crate) struct Layer {
    op: MoeLayer,
    /// The ways to run the routed experts. The last is [`Composed`].
    ranking: Ranking,
    router: Plan<Router>,
    routed: Box<dyn Experts>,
    shared: Option<Box<dyn Experts>>,
    combine: Plan<Combine>,
    ids: Buffer,
    weights: Buffer,
    slot_rows: Buffer,
    row_experts: Buffer,
    parts_workspace: Buffer,
    workspace_bytes: usize,
}

impl Layer {
    pub fn plan(op: &MoeLayer, planning: &Planning<'_>, fuser: Option<&dyn Fuser>) -> Result<Self> {
        let MoeLayer { config, tokens, dtype, .. } = *op;
        let MoeConfig { experts, top_k, hidden, .. } = config;
        let (shape, slots) = (ExpertsShape::routed(op), tokens * top_k);
        let parts = &mut Parts { planning, layout: WorkspaceLayout::default(), workspace_bytes: 0 };
        let fused = fuser.map_or(Ok(Vec::new()), |fuser| fuser.kernels(&shape, parts))?;
        let composed = ("composed".to_owned(), Grounds::Rule(COMPOSED_GROUNDS));
        let fused_count = fused.len();
        let ranking = Ranking::new(fused.into_iter().chain([composed]), planning);
        let fuser = fuser.filter(|_| ranking.chosen() < fused_count);
        let mut plan_experts = |shape: ExpertsShape, kernel: Option<&str>| match (fuser, kernel) {
            (Some(fuser), Some(kernel)) => fuser.plan(&shape, kernel, parts),
            (Some(fuser), None) => fuser.plan(&shape, &fuser.kernels(&shape, parts)?[0].0, parts),
            (None, _) => Ok(Box::new(Composed::plan(&shape, parts)?) as _),
        };
        let routed = plan_experts(shape, Some(ranking.name()))?;
        let shared =
            config.shared.map(|shared| plan_experts(ExpertsShape::shared(op, shared), None));
        let router = Router::new(tokens, top_k, experts, hidden).routing(config.routing);
        Ok(Self {
            op: *op,
            ranking,
            router: parts.plan(router.dtype(dtype))?,
            routed,
            shared: shared.transpose()?,
            combine: parts.plan(Combine::new(tokens, top_k, slots, hidden).output(dtype))?,
            ids: parts.buffer(DType::I32, &[tokens, top_k])?,
            weights: parts.buffer(DType::F32, &[tokens, top_k])?,
            slot_rows: parts.buffer(DType::I32, &[slots])?,
            row_experts: parts.buffer(DType::I32, &[slots])?,
            parts_workspace: parts.buffer(DType::U8, &[parts.workspace_bytes])?,
            workspace_bytes: parts.layout.bytes(),
        })
    }

    fn run(&self, args: &BoundLayer, scratch: &Scratch<'_>, timeline: &mut Timeline) -> Result<()> {
        let hidden_states = scratch.operand(&args.hidden_states);
        let weights = args.weights.map(|operand| scratch.operand(operand));
        let [ids, routing_weights] = self.route(args, &weights, scratch, timeline)?;
        let shared = self.shared.as_ref().zip(weights.shared);
        if let Some((shared, weights)) = shared {
            shared.run(hidden_states, &weights, None, scratch, timeline)?;
        }
        let routed = Routed {
            ids,
            weights: routing_weights,
            biases: weights.biases,
            addend: shared.map(|(shared, _)| scratch.read(shared.results())),
            out: scratch.operand(&args.out),
            slot_rows: &self.slot_rows,
            row_experts: &self.row_experts,
        };
        self.routed.run(hidden_states, &weights.experts, Some(&routed), scratch, timeline)?;
        if self.routed.combines() { Ok(()) } else { self.combine(&routed, scratch, timeline) }
    }

    fn combine(
        &self,
        routed: &Routed<'_>,
        scratch: &Scratch<'_>,
        timeline: &mut Timeline,
    ) -> Result<()> {
        let (results, slot_rows) = (self.routed.results(), scratch.read(routed.slot_rows));
        let mut combine =
            CombineArgs::new(scratch.read(results), slot_rows, routed.weights, ViewMut(routed.out));
        let mut cost = Cost::moving_rows(results).plus_bytes(routed.out.operand.bytes());
        if let Some(biases) = routed.biases {
            combine = combine.bias(biases.down, scratch.read(routed.row_experts));
        }
        if let Some((addend, shared)) = routed.addend.zip(self.shared.as_ref()) {
            combine = combine.addend(addend);
            cost = cost.plus_bytes(shared.results().bytes());
        }
        scratch.run(&self.combine, combine)?;
        timeline.end_stage("combine", None, cost)
    }

    /// Returns the ids and their weights.
    fn route<'a>(
        &self,
        args: &BoundLayer,
        weights: &MoeWeights<View<'a>>,
        scratch: &Scratch<'a>,
        timeline: &mut Timeline,
    ) -> Result<[View<'a>; 2]> {
        let ids = match &args.routes {
            Routes::Given { ids, weights } => return Ok([ids, weights].map(|v| scratch.operand(v))),
            Routes::Ids(ids) => Some(scratch.operand(ids)),
            Routes::Router => None,
        };
        let router = weights.router.expect("`bind` requires a router for these routes");
        let (states, out) = (scratch.operand(&args.hidden_states), scratch.write(&self.weights));
        let route = match ids {
            Some(ids) => RouterArgs::for_ids(states, router, ids, out),
            None => RouterArgs::new(states, router, scratch.write(&self.ids), out),
        };
        scratch.run(&self.router, route)?;
        let flops = (2 * self.op.tokens).saturating_mul(router.weight.operand.len());
        let bytes = args.hidden_states.bytes() + router.weight.operand.bytes();
        timeline.end_stage("router", None, Cost { flops, bytes, ..Cost::default() })?;
        Ok([ids.unwrap_or(scratch.read(&self.ids)), scratch.read(&self.weights)])
    }
}

impl Kernel<MoeLayer> for Layer {
    fn name(&self) -> &str {
        self.ranking.name()
    }

    fn ranking(&self) -> Option<&Ranking> {
        Some(&self.ranking)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &BoundLayer, workspace: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let scratch = unsafe { Scratch::new(stream, workspace, self.parts_workspace) };
        self.run(args, &scratch, &mut Timeline::Off)
    }

    unsafe fn profile(
        &self,
        stream: &Stream,
        args: &BoundLayer,
        workspace: usize,
    ) -> Result<Vec<Stage>> {
        // SAFETY: the caller's promise.
        let scratch = unsafe { Scratch::new(stream, workspace, self.parts_workspace) };
        // A GPU is busy with this run while the timed one is queued, which hides the host's work.
        self.run(args, &scratch, &mut Timeline::Off)?;
        let mut timeline = Timeline::start(stream)?;
        self.run(args, &scratch, &mut timeline)?;
        timeline.finish(Load::of(&stream.download(scratch.read(&self.row_experts))?))
    }
}
