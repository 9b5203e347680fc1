//! The backward passes as sequences of other ops' plans: GEMMs, and the steps between them.

mod experts;
mod products;
mod router;

use self::experts::{ExpertsBackward, ExpertsOperands};
use super::experts::ExpertsShape;
use super::parts::{Buffer, Parts};
use super::run::Run;
use crate::backend::{Kernel, Planning, Registry};
use crate::ops::backward::layer::BoundBackward;
use crate::ops::backward::steps::{LogitsGradient, Step, SumRows, Terms};
use crate::ops::{
    Combine, CombineArgs, ExpertWeights, MoeLayer, MoeLayerBackward, Router, RouterArgs,
    RouterWeights, Routing, Scoring,
};
use crate::tensor::Operand;
use crate::{DType, Error, Plan, Result, Stream, ViewMut};

pub(super) fn register(kernels: &mut Registry) {
    kernels.add(|op, planning| {
        Backward::plan(op, planning).map_err(|error| match error {
            Error::Unsupported { op: part, reason, .. } => {
                let reason = format_args!("the backward pass needs `{part}`, but {reason}");
                planning.unsupported::<MoeLayerBackward>(reason)
            }
            other => other,
        })
    });
    kernels.add(router::RouterKernel::plan);
}

struct Backward {
    routed: ExpertsBackward,
    shared: Option<Shared>,
    combine: Plan<Combine>,
    ones: Buffer,
    parts_workspace: Buffer,
    workspace_bytes: usize,
}

impl Backward {
    fn plan(op: &MoeLayerBackward, planning: &Planning<'_>) -> Result<Self> {
        let (layer, mut parts) = (&op.layer, Parts::new(planning));
        let (tokens, top_k, hidden) = (layer.tokens, layer.config.top_k, layer.config.hidden);
        let routed = ExpertsBackward::plan(op, ExpertsShape::routed(layer), &mut parts)?;
        let shared = ExpertsShape::shared(layer).map(|shape| Shared::plan(op, shape, &mut parts));
        let combine = Combine::new(tokens, top_k, routed.rows(), hidden).output(layer.dtype);
        let (combine, ones) = (parts.plan(combine)?, parts.buffer(DType::F32, &[tokens, top_k])?);
        let (parts_workspace, workspace_bytes) = parts.finish()?;
        let shared = shared.transpose()?;
        Ok(Self { routed, shared, combine, ones, parts_workspace, workspace_bytes })
    }
}

impl Kernel<MoeLayerBackward> for Backward {
    fn name(&self) -> &str {
        "composed"
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &BoundBackward, at: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let run = &unsafe { Run::new(stream, &args.layer, at, self.parts_workspace) };
        let (weights, ones) = (&args.layer.weights, run.at(&self.ones));
        let routed = ExpertsOperands {
            ids: args.ids,
            routing_weights: Some(args.weights),
            weights: weights.experts,
            biases: weights.biases,
            out_gradient: args.out_gradient,
            routing_gradient: Some(args.weights_gradient),
            weight_gradients: args.experts,
            bias_gradients: args.biases,
            ones: Some(ones),
        };
        let (rows, order) = self.routed.run(run, &routed)?;
        let left = if self.routed.weights_input() { args.weights } else { ones };
        let [rows, slot_rows, left, out] =
            [rows, order.slot_rows, left, args.layer.out].map(|it| run.view(&it));
        let mut combine = CombineArgs::new(rows, slot_rows, left, ViewMut(out));
        if let Some((shared, weights)) = self.shared.as_ref().zip(weights.shared) {
            combine = combine.addend(run.view(&shared.run(run, args, weights)?));
        }
        run.part(&self.combine, combine)
    }
}

/// The shared expert runs as a layer of one expert, which every token has chosen.
struct Shared {
    expert: ExpertsBackward,
    ids: Buffer,
    gate: Option<Gate>,
}

/// A gate is that layer's router.
struct Gate {
    routing: Routing,
    router: Plan<Router>,
    logits: Plan<Step<LogitsGradient>>,
    sum: Plan<Step<SumRows>>,
    /// Its scores, their gradient, and that of its logits.
    buffers: [Buffer; 3],
}

impl Gate {
    fn plan(layer: &MoeLayer, parts: &mut Parts<'_>) -> Result<Self> {
        let routing = Routing::new(Scoring::Sigmoid).renormalize(false);
        let router = Router::new(layer.tokens, 1, 1, layer.config.hidden).routing(routing);
        let mut column = || parts.buffer(DType::F32, &[layer.tokens, 1]);
        Ok(Self {
            routing,
            buffers: [column()?, column()?, column()?],
            router: parts.plan(router.dtype(layer.dtype))?,
            logits: parts.plan(Step::default())?,
            sum: parts.plan(Step::default())?,
        })
    }
}

impl Shared {
    fn plan(op: &MoeLayerBackward, shape: ExpertsShape, parts: &mut Parts<'_>) -> Result<Self> {
        let gated = op.layer.config.has_shared_gate();
        Ok(Self {
            expert: ExpertsBackward::plan(op, shape, parts)?,
            ids: parts.buffer(DType::I32, &[op.layer.tokens, 1])?,
            gate: gated.then(|| Gate::plan(&op.layer, parts)).transpose()?,
        })
    }

    /// Returns its part of the hidden states' gradient.
    fn run(
        &self,
        run: &Run<'_>,
        args: &BoundBackward,
        weights: ExpertWeights<Operand>,
    ) -> Result<Operand> {
        let (ids, states) = (run.at(&self.ids), args.layer.hidden_states);
        let [gate, up, down] = [weights.gate, weights.up, weights.down].map(products::stacked);
        let mut operands = ExpertsOperands {
            ids,
            routing_weights: None,
            weights: ExpertWeights::new(gate, up, down),
            biases: None,
            out_gradient: args.out_gradient,
            routing_gradient: None,
            weight_gradients: args.shared.map(|each| each.map(|it| it.with_rank(3))),
            bias_gradients: None,
            ones: None,
        };
        // The sort is stable, so the leading rows are the tokens'.
        let through_expert = |operands: &ExpertsOperands| {
            self.expert.run(run, operands)?.0.narrow(0, 0..states.shape()[0])
        };
        let Some((gate, weight)) = self.gate.as_ref().zip(args.layer.weights.shared_gate) else {
            run.stream.fill(run.write(&self.ids), 0)?;
            return through_expert(&operands);
        };

        let [scores, weights_gradient, logits] = gate.buffers.map(|it| run.at(&it));
        let (router, to_ids) = (RouterWeights::new(run.view(&weight)), run.write(&self.ids));
        let to_scores = ViewMut(run.view(&scores));
        run.part(&gate.router, RouterArgs::new(run.view(&states), router, to_ids, to_scores))?;
        (operands.routing_weights, operands.routing_gradient) =
            (Some(scores), Some(weights_gradient));
        let out = through_expert(&operands)?;
        let routing = gate.routing;
        let step =
            LogitsGradient { routing, ids, scores, weights_gradient, all: None, out: logits };
        run.part(&gate.logits, step)?;
        let terms = Terms::Product { factors: Some(logits), rows: weight };
        run.part(&gate.sum, SumRows { terms, accumulates: true, out })?;
        if let Some(out) = args.shared_gate {
            let terms = Terms::Product { factors: Some(logits.transpose(0, 1)?), rows: states };
            run.part(&gate.sum, SumRows { terms, accumulates: false, out })?;
        }
        Ok(out)
    }
}
