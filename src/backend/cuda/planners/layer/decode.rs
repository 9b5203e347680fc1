//! The whole layer for a few tokens, in three launches that overlap. `decode.cuh` describes them.

use std::ptr;
use std::sync::Arc;

use super::decode_grids::{DecodeGrids, passes, widths};
use crate::backend::cuda::Cuda;
use crate::backend::cuda::planners::params::decode::*;
use crate::backend::cuda::planners::params::gemm::{Prefetch, Rows, Scales, TmaDescriptor};
use crate::backend::cuda::planners::params::layer::WeightPlanes;
use crate::backend::cuda::planners::{Boxes, Nvidia};
use crate::backend::gpu::params::router::ChoiceParams;
use crate::backend::gpu::params::rows::{Integers, KIND_BF16, Matrices};
use crate::backend::gpu::params::swiglu::Formula;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::layer::{Buffer, CodeCopy, Cost, ExpertsShape, Parts, RouteStep, Routed, Run};
use crate::format::BLOCK;
use crate::ops::{MoeLayer, RouterWeights, Weight};
use crate::tensor::Operand;
use crate::{DType, Result};

/// Of each matrix: about what memory delivers while the experts are chosen.
const SHARED_PREFETCH_BYTES: usize = 4 << 20;
const ROUTED_PREFETCH_BYTES: usize = 2 << 20;

pub struct Decode {
    cuda: Arc<Cuda>,
    shape: ExpertsShape,
    grids: DecodeGrids,
    input: Entry<DecodeInputParams>,
    /// It takes the place of `input`.
    copy: Option<CodeCopy>,
    gated: Entry<DecodeGatedParams>,
    down: Entry<DecodeDownParams>,
    /// It routes where the kernels cannot, and always has the buffers for the result.
    route: RouteStep,
    /// The tokens, the routed experts' activations and the shared expert's.
    tiles: [Tiles; 3],
    logits: Buffer,
    gate_parts: Buffer,
    passes: Buffer,
}

/// The plan's side of [`DecodeInputs`].
struct Tiles {
    codes: Buffer,
    scales: Buffer,
}

impl Tiles {
    fn plan(count: usize, width: usize, dtype: DType, parts: &mut Parts<'_>) -> Result<Self> {
        let codes = parts.buffer(dtype, &[count, width, BLOCK])?;
        Ok(Self { codes, scales: parts.buffer(DType::F32, &[count, width])? })
    }

    fn at(&self, run: &Run<'_>) -> DecodeInputs {
        DecodeInputs { codes: run.at(&self.codes).as_ptr(), scales: run.at(&self.scales).as_ptr() }
    }
}

impl Decode {
    pub fn plan(
        nvidia: &Nvidia,
        op: &MoeLayer,
        grids: DecodeGrids,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let (hidden, passes) = (op.config.hidden, passes(op));
        let [routed, shared] = widths(op).map(|width| width.div_ceil(BLOCK));
        let mut tiles = |count| Tiles::plan(count, grids.width, grids.mainloop.inputs, parts);
        Ok(Self {
            cuda: Arc::clone(&nvidia.cuda),
            shape: ExpertsShape::routed(op),
            grids,
            input: Entry::load(&nvidia.driver, "decode_input", "sm90_decode_input")?,
            gated: load(nvidia, "decode_gated", op, &grids)?,
            down: load(nvidia, "decode_down", op, &grids)?,
            tiles: [tiles(hidden.div_ceil(BLOCK))?, tiles(passes * routed)?, tiles(shared)?],
            copy: CodeCopy::plan(&ExpertsShape::routed(op), parts)?,
            route: RouteStep::plan(op, parts)?,
            logits: parts
                .buffer(DType::F32, &[op.tokens, op.config.experts, LOGIT_PARTS as usize])?,
            gate_parts: parts.buffer(DType::F32, &[op.tokens, hidden.div_ceil(256)])?,
            passes: parts.buffer(DType::I32, &[1 + passes])?,
        })
    }

    pub fn run(&self, run: &Run<'_>) -> Result<Operand> {
        let MoeLayer { tokens, config, .. } = self.shape.layer;
        let choice = ChoiceParams::new(tokens, config.top_k, config.experts, config.routing);
        let suits = |of| matches!(Matrices::of(of), Matrices { kind: KIND_BF16, wide: 1, .. });
        let router = run.args.weights.router.as_ref().filter(|router| {
            let chooses = run.args.routes_plainly() && config.top_k > 0;
            let fits = choice.experts_per_lane() * 32 <= DECODE_CHOSEN_EXPERTS;
            chooses && fits && suits(&router.weight) && suits(&run.args.hidden_states)
        });
        let routed =
            if router.is_some() { self.route.buffers.outputs(run) } else { self.route.run(run)? };
        if tokens == 0 {
            return Ok(routed.ids);
        }
        let (costs, experts) = (self.costs(run, router), self.experts(run, &routed));
        // SAFETY: `bind` checked the operands against the layer that the grids and the buffers were
        // planned for, `DecodeGrids` and the router keep to the kernels' limits, and those bound the ids.
        self.cuda.with(|| unsafe {
            if let Some(copy) = &self.copy {
                copy.to_tiles(run, run.at(&self.tiles[0].codes), run.at(&self.tiles[0].scales))?;
            } else {
                let (input, launch) = self.input_params(run, router);
                self.input.launch(run.stream, &launch, &input)?;
            }
            run.timeline.end("logits, quantize", None, costs[0])?;
            let gated = self.gated_params(run, experts, router, choice)?;
            self.gated.launch(run.stream, &self.grids.gated, &gated)?;
            run.timeline.end("top-k, gate, up, activation", None, costs[1])?;
            self.down.launch(run.stream, &self.grids.down, &self.down_params(run, experts)?)?;
            run.timeline.end("down, combine", None, costs[2])
        })?;
        Ok(routed.ids)
    }

    fn input_params(
        &self,
        run: &Run<'_>,
        router: Option<&RouterWeights<Operand>>,
    ) -> (DecodeInputParams, Launch) {
        let MoeLayer { tokens, config, .. } = self.shape.layer;
        // A block takes 8 tokens by 8 experts, or else each of its warps quantizes 256 values.
        let squares = router.map_or(0, |_| tokens.div_ceil(8) * config.experts.div_ceil(8));
        let quantizing =
            (tokens * config.hidden.div_ceil(256)).div_ceil(DECODE_INPUT_THREADS as usize / 32);
        let params = DecodeInputParams {
            hidden_states: Matrices::of(&run.args.hidden_states),
            router_weight: Matrices::optional(router.map(|router| &router.weight)),
            logit_bias: Matrices::optional(router.and_then(|router| router.logit_bias.as_ref())),
            logits: run.at(&self.logits).as_ptr(),
            quantized: self.tiles[0].at(run),
            tokens: tokens as i32,
            experts: config.experts as i32,
            hidden: config.hidden as i32,
            width: self.grids.width as i32,
            is_mx: self.grids.mainloop.is_mx.into(),
            scale_rule: self.shape.scale_rule(),
            for_fp4: (config.format.codes() == DType::E2M1).into(),
            logit_blocks: squares as i32 * LOGIT_PARTS,
            shared_gate: Matrices::optional(run.args.weights.shared_gate.as_ref()),
            gate_parts: run.at(&self.gate_parts).as_ptr(),
        };
        (params, Launch::new(params.logit_blocks as u32 + quantizing as u32, DECODE_INPUT_THREADS))
    }

    fn experts(&self, run: &Run<'_>, routed: &Routed) -> DecodeExperts {
        let op = &self.shape.layer;
        DecodeExperts {
            activated: [self.tiles[1].at(run), self.tiles[2].at(run)],
            widths: widths(op).map(|width| width as i32),
            passes: run.at(&self.passes).as_ptr(),
            ids: Integers::optional(Some(&routed.ids)),
            routing_weights: routed.weights.as_ptr(),
            tokens: op.tokens as i32,
            top_k: op.config.top_k as i32,
            hidden: op.config.hidden as i32,
            first_expert: op.held().start as i32,
            held: op.held().len() as i32,
        }
    }

    fn gated_params(
        &self,
        run: &Run<'_>,
        experts: DecodeExperts,
        router: Option<&RouterWeights<Operand>>,
        choice: ChoiceParams,
    ) -> Result<DecodeGatedParams> {
        let (all, biases) = (&run.args.weights, run.args.weights.biases.as_ref());
        let (shared, chosen) = (all.shared.as_ref(), self.route.buffers.outputs(run));
        let correction = router.and_then(|router| router.correction_bias.as_ref());
        let activation = self.shape.activation();
        let [shared_gate, shared_up, shared_down] = shared.map_or([Prefetch::NONE; 3], |of| {
            [&of.gate, &of.up, &of.down].map(|one| Prefetch::of(one, SHARED_PREFETCH_BYTES))
        });
        let [gate, up] = self.shape.prefetches(&all.experts, ROUTED_PREFETCH_BYTES);
        Ok(DecodeGatedParams {
            weights: [
                DecodeWeights::of(Some(&all.experts.gate), biases.map(|biases| &biases.gate))?,
                DecodeWeights::of(Some(&all.experts.up), biases.map(|biases| &biases.up))?,
                DecodeWeights::of(shared.map(|shared| &shared.gate), None)?,
                DecodeWeights::of(shared.map(|shared| &shared.up), None)?,
            ],
            experts,
            quantized: self.tiles[0].at(run),
            logits: router.map_or(ptr::null(), |_| run.at(&self.logits).as_ptr()),
            choice: ChoiceParams {
                correction: Matrices::optional(correction),
                chosen_ids: chosen.ids.as_ptr(),
                weights: chosen.weights.as_ptr(),
                ..choice
            },
            prefetches: [shared_gate, shared_up, shared_down, gate, up],
            activation: self.shape.coefficients(),
            power_of_two: self.shape.scale_rule() as i32,
            formulas: [activation, activation.of_shared_expert()].map(Formula::of),
            gate_parts: all.shared_gate.map_or(ptr::null(), |_| run.at(&self.gate_parts).as_ptr()),
        })
    }

    fn down_params(&self, run: &Run<'_>, experts: DecodeExperts) -> Result<DecodeDownParams> {
        let all = &run.args.weights;
        let weights = [
            DecodeWeights::of(
                Some(&all.experts.down),
                all.biases.as_ref().map(|biases| &biases.down),
            )?,
            DecodeWeights::of(all.shared.as_ref().map(|shared| &shared.down), None)?,
        ];
        Ok(DecodeDownParams {
            weights,
            experts,
            out: Matrices::of(&run.args.out),
            cluster_rows: self.grids.down_rows as i32,
        })
    }

    /// Of the three kernels.
    fn costs(&self, run: &Run<'_>, router: Option<&RouterWeights<Operand>>) -> [Cost; 3] {
        let (op, states) = (&self.shape.layer, &run.args.hidden_states);
        let (values, bytes) = router.map_or((0, 0), |of| (of.weight.len(), of.weight.bytes()));
        let input = Cost { flops: 2 * op.tokens * values, bytes, ..Cost::default() };
        let costs = |of: ExpertsShape| of.costs(self.grids.mainloop.inputs.bytes(of.intermediate));
        let (mut both, shared) = (costs(self.shape), ExpertsShape::shared(op).map(costs));
        for (cost, shared) in both.iter_mut().zip(shared.into_iter().flatten()) {
            cost.flops = op.tokens * shared.row_flops;
            cost.bytes = op.tokens * shared.row_bytes + shared.expert_bytes;
        }
        let [gated, down] = both;
        [
            input.plus_bytes(states.bytes() + states.len()),
            gated.plus_bytes(states.len()),
            down.plus_bytes(run.args.out.bytes()),
        ]
    }
}

fn load<P>(nvidia: &Nvidia, module: &str, op: &MoeLayer, grids: &DecodeGrids) -> Result<Entry<P>> {
    let symbol = format!("sm90_{module}_{}_{}", op.config.format, grids.width);
    Entry::load_with_shared(&nvidia.driver, module, &symbol, grids.gated.shared_bytes)
}

impl DecodeWeights {
    /// The context must be current.
    fn of(weight: Option<&Weight<Operand>>, biases: Option<&Operand>) -> Result<Self> {
        let descriptor = match weight {
            Some(Weight::Fp8(fp8)) => {
                let boxes = Boxes::swizzled(DECODE_HALF_ROWS as usize).fetched_narrow();
                TmaDescriptor::new(&fp8.codes.with_rank(3), boxes)?
            }
            Some(Weight::Mx(_) | Weight::WeightOnly(_)) | None => TmaDescriptor::UNUSED,
        };
        let none = WeightPlanes { codes: Rows::NONE, mx_scales: Rows::NONE, scales: Scales::NONE };
        let planes = weight.map_or(none, WeightPlanes::of);
        Ok(Self { descriptor, planes, biases: Matrices::optional(biases) })
    }
}
