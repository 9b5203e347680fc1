//! The router and the shared expert, as launches of their own before the routed experts. The tokens
//! are quantized once for all experts that read them as block FP8, by the router where it can.

use super::gemv::{Addend, GemvExperts};
use super::grouped::{GroupedChoice, GroupedExperts};
use super::sort_quantize::Prepared;
use crate::backend::cuda::planners::router::{Done, Extras, RouterKernel};
use crate::backend::cuda::planners::{Machine, Nvidia};
use crate::backend::layer::{Buffer, ExpertsArgs, ExpertsShape, Parts, RouteBuffers, Routed, Run};
use crate::backend::{Kernel, Planning};
use crate::format::Fp8Scales;
use crate::ops::MoeLayer;
use crate::{DType, PlanOptions, Result};

pub struct Front {
    router: RouterKernel,
    routes: RouteBuffers,
    router_workspace: Buffer,
    /// Where the router counts the experts, if the routed experts are sorted.
    counts: Option<Buffer>,
    power_of_two: bool,
    grouped: Option<GroupedExperts>,
    /// Otherwise the shared expert runs on these, and leaves its results there.
    gemv: Option<(GemvExperts, Buffer)>,
}

/// What the front leaves for the routed experts and the combine.
pub struct Fronted<'a> {
    pub routed: Routed,
    pub prepared: Prepared,
    /// The shared expert's results, unless it runs with the routed experts.
    pub shared: Option<&'a Buffer>,
}

/// The clocks of the shared expert, and its grouped GEMMs unless the GEMV kernels are faster.
/// The clocks are infinite if neither can run it.
fn fastest(shape: &ExpertsShape, machine: &Machine) -> (f64, Option<GroupedChoice>) {
    let gemv = GemvExperts::estimate(shape, None, machine).map_or(f64::INFINITY, |of| of.clocks);
    let grouped =
        GroupedChoice::all(shape, machine).into_iter().filter(|_| shape.suits_gated_gemm());
    let all = grouped.map(|choice| (choice.estimate.clocks, Some(choice)));
    all.fold((gemv, None), |best, next| if next.0 < best.0 { next } else { best })
}

impl Front {
    /// `is_joined` if a shared expert runs in the routed experts' launches.
    pub fn clocks(op: &MoeLayer, is_joined: bool, machine: &Machine) -> f64 {
        let shared = ExpertsShape::shared(op).filter(|_| !is_joined);
        let router = (!op.expects_routes).then(|| RouteBuffers::router(op));
        router.map_or(0.0, |router| RouterKernel::clocks(&router, machine))
            + shared.map_or(0.0, |shape| fastest(&shape, machine).0)
    }

    /// `routed` are the routed experts, if they are grouped.
    pub fn plan(
        nvidia: &Nvidia,
        op: &MoeLayer,
        routed: Option<&GroupedExperts>,
        is_joined: bool,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let options = &PlanOptions { kernel: None, ..parts.planning.options.clone() };
        let planning = Planning { options, ..*parts.planning };
        let router = RouterKernel::plan(nvidia, &RouteBuffers::router(op), &planning)?;
        let bytes = [router.workspace_bytes()];
        let router_workspace = match routed.map(GroupedExperts::idle_memory) {
            Some(idle) if idle.bytes() >= bytes[0] => *idle,
            _ => parts.buffer(DType::U8, &bytes)?,
        };
        let mut front = Self {
            routes: RouteBuffers::new(op, parts)?,
            counts: routed
                .map(|_| parts.buffer(DType::U8, &[router.counts_bytes()]))
                .transpose()?,
            power_of_two: op.config.input_scales == Fp8Scales::PowerOfTwo,
            router,
            router_workspace,
            grouped: None,
            gemv: None,
        };
        let Some(shape) = ExpertsShape::shared(op).filter(|_| !is_joined) else { return Ok(front) };
        if let (_, Some(choice)) = fastest(&shape, &nvidia.machine(parts.planning)?) {
            front.grouped = Some(choice.plan(nvidia, parts)?);
        } else {
            let results = parts.buffer(DType::Bf16, &[op.tokens, op.config.hidden])?;
            front.gemv = Some((GemvExperts::plan(nvidia, &shape, None, parts)?, results));
        }
        Ok(front)
    }

    /// `experts` are those that it was planned with.
    pub fn run(&self, run: &Run<'_>, experts: Option<&GroupedExperts>) -> Result<Fronted<'_>> {
        let mut readers = experts.into_iter().chain(&self.grouped);
        let tokens = readers.find_map(|of| of.token_rows(run).transpose()).transpose()?;
        // A map changes the ids after the router would have counted them.
        let counts = self.counts.filter(|_| run.args.expert_map.is_none());
        let extras = Extras {
            tokens: tokens.filter(|_| run.args.fp8.is_none()).map(|to| (to, self.power_of_two)),
            counts: counts.map(|counts| run.at(&counts).address),
        };
        let (workspace, mut done) = (run.at(&self.router_workspace).address, Done::default());
        let routed = self.routes.fill(run, |args| {
            // SAFETY: `bind` checked the operands against the planned layer, `plan` sized the
            // buffers, and the experts do not use theirs before the router has ended.
            done = unsafe { self.router.enqueue_with(run.stream, args, workspace, extras) }?;
            Ok(())
        })?;

        let mut prepared = Prepared { tokens, quantized: done.quantized, counts: done.counts };
        let (mut shared, args) = (None, || ExpertsArgs::shared(run.args));
        if let Some((gemv, results)) = &self.gemv {
            gemv.run(run, args(), None, Addend::default(), &run.at(results))?;
            shared = Some(results);
        } else if let Some(grouped) = &self.grouped {
            shared = Some(&grouped.run(run, args(), prepared)?.results);
            prepared.quantized |= grouped.token_rows(run)?.is_some();
        }
        Ok(Fronted { routed, prepared, shared })
    }
}
