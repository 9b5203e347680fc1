//! The router's backward pass. It scores the experts again, and then sums rows by the gradient of
//! the logits, which is 0 for most of them.

use crate::backend::layer::parts::{Buffer, Parts};
use crate::backend::{Kernel, Planning};
use crate::ops::backward::router::BoundRouterBackward;
use crate::ops::backward::steps::{EveryId, LogitsGradient, Step, SumRows, Terms};
use crate::ops::{Router, RouterArgs, RouterBackward, Routing, Scoring};
use crate::tensor::Operand;
use crate::{DType, Plan, Result, Stream, View, ViewMut};

/// The buffers are every expert's id and its score.
type AllScores = (Plan<Step<EveryId>>, Plan<Router>, [Buffer; 2]);

pub(super) struct RouterKernel {
    routing: Routing,
    chosen: (Plan<Router>, Buffer),
    all: Option<AllScores>,
    logits: (Plan<Step<LogitsGradient>>, Buffer),
    sum: Plan<Step<SumRows>>,
    parts_workspace: Buffer,
    workspace_bytes: usize,
}

impl RouterKernel {
    pub fn plan(op: &RouterBackward, planning: &Planning<'_>) -> Result<Self> {
        let (Router { tokens, top_k, experts, routing, .. }, mut parts) =
            (op.0, Parts::new(planning));
        let plain = op.0.routing(Routing::new(routing.scoring).renormalize(false));
        let chosen = (parts.plan(plain)?, parts.buffer(DType::F32, &[tokens, top_k])?);
        let logits = (parts.plan(Step::default())?, parts.buffer(DType::F32, &[tokens, experts])?);
        let mut all = None;
        if routing.scoring == Scoring::Softmax && !routing.renormalize {
            let shape @ [_, _, top_k] = EveryId::shape(tokens, experts);
            let buffers = [parts.buffer(DType::I32, &shape)?, parts.buffer(DType::F32, &shape)?];
            let router = parts.plan(Router { top_k: top_k.min(experts), ..plain })?;
            all = Some((parts.plan(Step::default())?, router, buffers));
        }
        let sum = parts.plan(Step::default())?;
        let (parts_workspace, workspace_bytes) = parts.finish()?;
        Ok(Self { routing, chosen, all, logits, sum, parts_workspace, workspace_bytes })
    }
}

impl Kernel<RouterBackward> for RouterKernel {
    fn name(&self) -> &str {
        "composed"
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn enqueue(&self, on: &Stream, args: &BoundRouterBackward, base: usize) -> Result<()> {
        let at = |Buffer(mut operand): Buffer| {
            operand.address += base;
            operand
        };
        let view = |it: &Operand| View { operand: *it, device: on.device(), allocation: None };
        let write = |buffer| ViewMut(view(&at(buffer)));
        let (states, router) = (view(&args.hidden_states), args.router.map(view));
        let score = |plan: &Plan<Router>, args| plan.run(on, args, write(self.parts_workspace));
        let ((chosen, scores), (step, logits)) = (&self.chosen, &self.logits);
        score(chosen, RouterArgs::for_ids(states, router, view(&args.ids), write(*scores)))?;
        if let Some((number, all, buffers)) = &self.all {
            let [ids, scores] = buffers.map(at);
            number.run(on, EveryId { out: ids }, None)?;
            for run in 0..ids.shape()[0] {
                let part = |it: Operand| {
                    it.narrow(0, run..run + 1)?.reinterpret(it.dtype, &it.shape()[1..])
                };
                let (ids, scores) = (view(&part(ids)?), ViewMut(view(&part(scores)?)));
                score(all, RouterArgs::for_ids(states, router, ids, scores))?;
            }
        }
        let logits = at(*logits);
        let operands = LogitsGradient {
            routing: self.routing,
            ids: args.ids,
            scores: at(*scores),
            weights_gradient: args.weights_gradient,
            all: self.all.as_ref().map(|(.., [_, scores])| at(*scores)),
            out: logits,
        };
        step.run(on, operands, None)?;

        let sums = [
            (args.states_gradient, Some(logits), args.router.weight),
            (args.weight_gradient, Some(logits.transpose(0, 1)?), args.hidden_states),
            (args.bias_gradient.map(|bias| bias.with_rank(2)), None, logits),
        ];
        sums.into_iter().try_for_each(|(out, factors, rows)| {
            let Some(out) = out else { return Ok(()) };
            let terms = Terms::Product { factors, rows };
            self.sum.run(on, SumRows { terms, accumulates: false, out }, None)
        })
    }
}
