//! The layer as a sequence of other ops' plans. It has no backend code, so it is registered for
//! every device, and a backend with a fused layer replaces it.

mod buffers;
mod experts;
mod projection;
mod timeline;

use buffers::{Buffer, Scratch};
use experts::{Experts, RoutedRows};
use timeline::{Cost, Load, Timeline};

use super::{Kernel, Planning, Registry, WorkspaceLayout};
use crate::ops::layer::{BoundLayer, Routes};
use crate::ops::{
    Combine, CombineArgs, MoeConfig, MoeLayer, MoeWeights, Permute, PermuteArgs, Permuted, Router,
    RouterArgs, Stage,
};
use crate::{DType, Op, Plan, PlanOptions, Result, Stream, View, ViewMut};

pub(crate) fn register(kernels: &mut Registry) {
    kernels.add(Composed::plan);
}

/// Plans the parts of a layer, and lays out their memory.
struct Parts<'a> {
    planning: &'a Planning<'a>,
    layout: WorkspaceLayout,
    /// The parts run one after another, so they share one workspace.
    workspace_bytes: usize,
}

impl Parts<'_> {
    fn plan<O: Op>(&mut self, op: O) -> Result<Plan<O>> {
        let options = PlanOptions { kernel: None, ..self.planning.options.clone() };
        let plan = self.planning.device.plan_with(op, &options)?;
        self.workspace_bytes = self.workspace_bytes.max(plan.workspace_bytes());
        Ok(plan)
    }

    fn buffer(&mut self, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        Buffer::reserve(&mut self.layout, dtype, shape)
    }
}

pub(crate) struct Composed {
    op: MoeLayer,
    router: Plan<Router>,
    permute: Plan<Permute>,
    routed: Experts,
    /// With the buffer for its output.
    shared: Option<(Experts, Buffer)>,
    combine: Plan<Combine>,
    ids: Buffer,
    weights: Buffer,
    first_rows: Buffer,
    row_counts: Buffer,
    offsets: Buffer,
    slot_rows: Buffer,
    row_experts: Buffer,
    sorted: Buffer,
    /// The same memory as `sorted`, which has been quantized before this is written.
    results: Buffer,
    parts_workspace: Buffer,
    workspace_bytes: usize,
}

impl Composed {
    pub fn plan(op: &MoeLayer, planning: &Planning<'_>) -> Result<Self> {
        let MoeLayer { config, tokens, dtype, .. } = *op;
        let MoeConfig { experts, top_k, hidden, .. } = config;
        let (held, slots) = (op.held(), tokens * top_k);
        let parts = &mut Parts { planning, layout: WorkspaceLayout::default(), workspace_bytes: 0 };
        let router = Router::new(tokens, top_k, experts, hidden).routing(config.routing);
        let permute = Permute::new(tokens, top_k, held.len(), hidden).first_expert(held.start);
        let shared = |shared| -> Result<_> {
            Ok((Experts::shared(op, shared, parts)?, parts.buffer(DType::Bf16, &[tokens, hidden])?))
        };
        let shared = config.shared.map(shared).transpose()?;
        let sorted = parts.buffer(dtype, &[slots, hidden])?;
        Ok(Self {
            op: *op,
            router: parts.plan(router.dtype(dtype))?,
            permute: parts.plan(permute.block_m(1).dtype(dtype))?,
            routed: Experts::routed(op, parts)?,
            shared,
            combine: parts.plan(Combine::new(tokens, top_k, slots, hidden).output(dtype))?,
            ids: parts.buffer(DType::I32, &[tokens, top_k])?,
            weights: parts.buffer(DType::F32, &[tokens, top_k])?,
            first_rows: parts.buffer(DType::I32, &[held.len()])?,
            row_counts: parts.buffer(DType::I32, &[held.len()])?,
            offsets: parts.buffer(DType::I64, &[held.len() + 1])?,
            slot_rows: parts.buffer(DType::I32, &[slots])?,
            row_experts: parts.buffer(DType::I32, &[slots])?,
            sorted,
            results: sorted.reused_as(DType::Bf16)?,
            parts_workspace: parts.buffer(DType::U8, &[parts.workspace_bytes])?,
            workspace_bytes: parts.layout.bytes(),
        })
    }

    fn run(&self, args: &BoundLayer, scratch: &Scratch<'_>, timeline: &mut Timeline) -> Result<()> {
        let hidden_states = scratch.operand(&args.hidden_states);
        let weights = args.weights.map(|operand| scratch.operand(operand));
        let [ids, routing_weights] = self.route(args, &weights, scratch, timeline)?;
        let rows = self.sort(hidden_states, ids, &weights, scratch, timeline)?;
        let (sorted, results) = (scratch.read(&self.sorted), scratch.write(&self.results));
        self.routed.run(sorted, &weights.experts, Some(&rows), results, scratch, timeline)?;

        let (results, slot_rows) = (scratch.read(&self.results), scratch.read(&self.slot_rows));
        let out = ViewMut(scratch.operand(&args.out));
        let mut combine = CombineArgs::new(results, slot_rows, routing_weights, out);
        let mut cost = Cost::moving_rows(&self.results).plus_bytes(args.out.bytes());
        if let Some(biases) = weights.biases {
            combine = combine.bias(biases.down, rows.experts);
        }
        if let Some(((shared, output), weights)) = self.shared.as_ref().zip(weights.shared) {
            shared.run(hidden_states, &weights, None, scratch.write(output), scratch, timeline)?;
            combine = combine.addend(scratch.read(output));
            cost = cost.plus_bytes(output.bytes());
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

    fn sort<'a>(
        &self,
        hidden_states: View<'a>,
        ids: View<'a>,
        weights: &MoeWeights<View<'a>>,
        scratch: &Scratch<'a>,
        timeline: &mut Timeline,
    ) -> Result<RoutedRows<'a>> {
        let out = Permuted {
            rows: scratch.write(&self.sorted),
            padded_offsets: scratch.write(&self.first_rows),
            padded_sizes: scratch.write(&self.row_counts),
            offsets: scratch.write(&self.offsets),
            slot_rows: scratch.write(&self.slot_rows),
        };
        let mut permute = PermuteArgs::new(hidden_states, ids, out);
        if weights.biases.is_some() {
            permute = permute.row_experts(scratch.write(&self.row_experts));
        }
        scratch.run(&self.permute, permute)?;
        let cost = Cost::moving_rows(&self.sorted).plus_bytes(hidden_states.operand.bytes());
        timeline.end_stage("permute", None, cost)?;
        let held = self.op.held().len();
        Ok(RoutedRows {
            first: scratch.read(&self.first_rows),
            counts: scratch.read(&self.row_counts),
            total: scratch.read(&self.offsets).narrow(0, held..held + 1)?,
            experts: scratch.read(&self.row_experts),
            biases: weights.biases,
        })
    }
}

impl Kernel<MoeLayer> for Composed {
    fn name(&self) -> &str {
        "composed"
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
        timeline.finish(Load::of(&stream.download(scratch.read(&self.row_counts))?))
    }
}
