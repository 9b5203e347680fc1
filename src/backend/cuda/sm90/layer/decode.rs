//! The whole block-FP8 layer for a few tokens, in three launches that overlap. `decode.cuh`
//! describes them.

use std::ptr;
use std::sync::Arc;

use crate::backend::cuda::Cuda;
use crate::backend::cuda::sm90::params::decode::*;
use crate::backend::cuda::sm90::params::gemm::{Rows, Scales, TmaDescriptor};
use crate::backend::cuda::sm90::{Boxes, Hopper, MEMORY_RATE, Machine};
use crate::backend::gpu::params::router::ChoiceParams;
use crate::backend::gpu::params::rows::{Integers, KIND_BF16, Matrices};
use crate::backend::gpu::{Entry, Launch};
use crate::backend::layer::{Buffer, Cost, ExpertsShape, Parts, RouteStep, Routed, Run};
use crate::backend::ranking::Estimate;
use crate::format::{BLOCK, Fp8};
use crate::ops::layer::{Routes, Scaling};
use crate::ops::{MoeLayer, RouterWeights, Weight};
use crate::tensor::Operand;
use crate::{DType, Result};

/// What the three launches and the choice of experts take while memory is idle.
const IDLE_CLOCKS: f64 = 12_000.0;
/// More for each token that its tiles have room for.
const TOKEN_CLOCKS: f64 = 100.0;
/// Bytes per clock that one block can multiply.
const BLOCK_RATE: f64 = 30.0;
const CLUSTER: usize = DECODE_CLUSTER as usize;
const TILE_ROWS: usize = 2 * DECODE_HALF_ROWS as usize;

pub struct Decode {
    cuda: Arc<Cuda>,
    shape: ExpertsShape,
    /// One of `DECODE_WIDTHS`.
    width: usize,
    input: Entry<DecodeInputParams>,
    gated: (Entry<DecodeGatedParams>, Launch),
    down: (Entry<DecodeDownParams>, Launch),
    /// It routes where the kernels cannot, and always has the buffers for the result.
    route: RouteStep,
    /// The tokens, the routed experts' activations and the shared expert's.
    tiles: [Tiles; 3],
    logits: Buffer,
    passes: Buffer,
}

/// The plan's side of [`DecodeInputs`].
struct Tiles {
    codes: Buffer,
    scales: Buffer,
}

impl Tiles {
    fn plan(count: usize, width: usize, parts: &mut Parts<'_>) -> Result<Self> {
        let codes = parts.buffer(DType::E4M3, &[count, width, BLOCK])?;
        Ok(Self { codes, scales: parts.buffer(DType::F32, &[count, width])? })
    }

    fn at(&self, run: &Run<'_>) -> DecodeInputs {
        DecodeInputs { codes: run.at(&self.codes).as_ptr(), scales: run.at(&self.scales).as_ptr() }
    }
}

fn shapes(op: &MoeLayer) -> impl Iterator<Item = ExpertsShape> {
    [ExpertsShape::routed(op)].into_iter().chain(ExpertsShape::shared(op))
}

/// Of the routed experts and of the shared one.
fn widths(op: &MoeLayer) -> [usize; 2] {
    [op.config.intermediate, op.config.shared.map_or(0, |shared| shared.intermediate)]
}

/// The blocks that divide each expert's width in the down kernel, for the least work in the busiest.
fn down_cluster(op: &MoeLayer, machine: &Machine) -> usize {
    let (units, tiles) = (op.config.hidden.div_ceil(TILE_ROWS), widths(op)[0].div_ceil(BLOCK));
    let sizes = (1..=CLUSTER).filter(|&size| size == 1 || units <= machine.clusters[size]);
    sizes.min_by_key(|&size| tiles.div_ceil(size)).unwrap_or(1)
}

impl Decode {
    pub fn name(width: usize) -> String {
        format!("sm90_decode_{width}")
    }

    /// For one of `DECODE_WIDTHS`, or `None` if that cannot run the layer.
    pub fn estimate(op: &MoeLayer, width: usize, machine: &Machine) -> Option<Estimate> {
        let (hidden, clusters) = (op.config.hidden, machine.clusters[CLUSTER]);
        let suits = shapes(op).all(|shape| shape.format.scaling() == Scaling::Tile)
            && op.tokens <= width
            && op.held().len() <= DECODE_HELD_EXPERTS as usize
            && widths(op).iter().all(|&width| width <= 1 << 24);
        (suits && clusters > 0 && machine.may_use_gemv()).then(|| {
            let used = |shape: ExpertsShape| {
                shape.expected_use()[1] * shape.intermediate.div_ceil(BLOCK) as f64
            };
            let units: f64 = shapes(op).map(used).sum();
            let (waves, unit_bytes) = ((units / clusters as f64).ceil(), (BLOCK * hidden) as f64);
            let down_blocks =
                (hidden.div_ceil(TILE_ROWS) * down_cluster(op, machine)).min(machine.clusters[1]);
            let gated = (waves / (CLUSTER as f64 * BLOCK_RATE)).max(units / MEMORY_RATE);
            let down = units / MEMORY_RATE.min(down_blocks as f64 * BLOCK_RATE);
            let clocks =
                IDLE_CLOCKS + TOKEN_CLOCKS * width as f64 + (2.0 * gated + down) * unit_bytes;
            Estimate { clocks, tiles: units as usize, waves: waves as usize, limit: "memory" }
        })
    }

    pub fn plan(
        hopper: &Hopper,
        op: &MoeLayer,
        width: usize,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let (shape, machine) = (ExpertsShape::routed(op), hopper.machine(parts.planning)?);
        let (hidden, passes) = (op.config.hidden, shape.rows.min(op.held().len()));
        let [routed, shared] = widths(op).map(|width| width.div_ceil(BLOCK));
        let launch = |kernel: usize, clusters: usize, size: usize| Launch {
            cluster: [size as u32, 1, 1],
            shared_bytes: DECODE_SHARED_BYTES,
            ..Launch::new((clusters * size) as u32, DECODE_THREADS[kernel])
        };
        let clusters = (passes * routed + shared).clamp(1, machine.clusters[CLUSTER]);
        let symbol = |name| format!("sm90_decode_{name}_{width}");
        let driver = &hopper.driver;
        Ok(Self {
            cuda: Arc::clone(&hopper.cuda),
            shape,
            width,
            input: Entry::load(driver, "decode_input", "sm90_decode_input")?,
            gated: (
                Entry::load_with_shared(
                    driver,
                    "decode_gated",
                    &symbol("gated"),
                    DECODE_SHARED_BYTES,
                )?,
                launch(1, clusters, CLUSTER),
            ),
            down: (
                Entry::load_with_shared(
                    driver,
                    "decode_down",
                    &symbol("down"),
                    DECODE_SHARED_BYTES,
                )?,
                launch(2, hidden.div_ceil(TILE_ROWS), down_cluster(op, &machine)),
            ),
            route: RouteStep::plan(op, parts)?,
            tiles: [
                Tiles::plan(hidden.div_ceil(BLOCK), width, parts)?,
                Tiles::plan(passes * routed, width, parts)?,
                Tiles::plan(shared, width, parts)?,
            ],
            logits: parts
                .buffer(DType::F32, &[op.tokens, op.config.experts, LOGIT_PARTS as usize])?,
            passes: parts.buffer(DType::I32, &[1 + passes])?,
        })
    }

    pub fn run(&self, run: &Run<'_>) -> Result<Operand> {
        let MoeLayer { tokens, config, .. } = self.shape.layer;
        let choice = ChoiceParams::new(tokens, config.top_k, config.experts, config.routing);
        let suits = |of| matches!(Matrices::of(of), Matrices { kind: KIND_BF16, wide: 1, .. });
        let router = run.args.weights.router.as_ref().filter(|router| {
            let chooses = matches!(run.args.routes, Routes::Router) && config.top_k > 0;
            let fits = choice.experts_per_lane() * 32 <= DECODE_CHOSEN_EXPERTS;
            chooses && fits && suits(&router.weight) && suits(&run.args.hidden_states)
        });
        let routed =
            if router.is_some() { self.route.outputs(run) } else { self.route.run(run)? };
        if tokens == 0 {
            return Ok(routed.ids);
        }
        let (costs, experts) = (self.costs(run, router), self.experts(run, &routed));
        // SAFETY: `bind` checked the operands against the layer that the grids and the buffers were
        // planned for, `estimate` and the router keep to the kernels' limits, and those bound the ids.
        self.cuda.with(|| unsafe {
            let (input, launch) = self.input_params(run, router);
            self.input.launch(run.stream, &launch, &input)?;
            run.timeline.end("logits, quantize", None, costs[0])?;
            let gated = self.gated_params(run, experts, router, choice)?;
            self.gated.0.launch(run.stream, &self.gated.1, &gated)?;
            run.timeline.end("top-k, gate, up, activation", None, costs[1])?;
            self.down.0.launch(run.stream, &self.down.1, &down_params(run, experts)?)?;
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
            (tokens * config.hidden.div_ceil(256)).div_ceil(DECODE_THREADS[0] as usize / 32);
        let params = DecodeInputParams {
            hidden_states: Matrices::of(&run.args.hidden_states),
            router_weight: Matrices::optional(router.map(|router| &router.weight)),
            logit_bias: Matrices::optional(router.and_then(|router| router.logit_bias.as_ref())),
            logits: run.at(&self.logits).as_ptr(),
            quantized: self.tiles[0].at(run),
            tokens: tokens as i32,
            experts: config.experts as i32,
            hidden: config.hidden as i32,
            width: self.width as i32,
            power_of_two: self.shape.scale_rule() as i32,
            logit_blocks: squares as i32 * LOGIT_PARTS,
        };
        (params, Launch::new(params.logit_blocks as u32 + quantizing as u32, DECODE_THREADS[0]))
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
        let (shared, chosen) = (all.shared.as_ref(), self.route.outputs(run));
        let correction = router.and_then(|router| router.correction_bias.as_ref());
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
            shared_codes: shared.map_or([Rows::NONE; 3], |shared| {
                [&shared.gate, &shared.up, &shared.down].map(|one| Rows::of(&fp8(one).codes))
            }),
            activation: self.shape.activation(),
            power_of_two: self.shape.scale_rule() as i32,
        })
    }

    /// Of the three kernels.
    fn costs(&self, run: &Run<'_>, router: Option<&RouterWeights<Operand>>) -> [Cost; 3] {
        let (op, states) = (&self.shape.layer, &run.args.hidden_states);
        let (values, bytes) = router.map_or((0, 0), |of| (of.weight.len(), of.weight.bytes()));
        let input = Cost { flops: 2 * op.tokens * values, bytes, ..Cost::default() };
        let mut both = self.shape.costs(self.shape.intermediate);
        let shared = ExpertsShape::shared(op).map(|shared| shared.costs(shared.intermediate));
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

fn down_params(run: &Run<'_>, experts: DecodeExperts) -> Result<DecodeDownParams> {
    let all = &run.args.weights;
    let weights = [
        DecodeWeights::of(Some(&all.experts.down), all.biases.as_ref().map(|biases| &biases.down))?,
        DecodeWeights::of(all.shared.as_ref().map(|shared| &shared.down), None)?,
    ];
    Ok(DecodeDownParams { weights, experts, out: Matrices::of(&run.args.out) })
}

fn fp8(weight: &Weight<Operand>) -> Fp8<Operand> {
    let Weight::Fp8(fp8) = weight else { unreachable!("`bind` checked the planned format") };
    Fp8::new(fp8.codes.with_rank(3), fp8.scales.with_rank(3), fp8.block)
}

impl DecodeWeights {
    /// The context must be current.
    fn of(weight: Option<&Weight<Operand>>, biases: Option<&Operand>) -> Result<Self> {
        let (biases, boxes) = (Matrices::optional(biases), Boxes::swizzled(TILE_ROWS / 2));
        Ok(match weight.map(fp8) {
            Some(Fp8 { codes, scales, .. }) => Self {
                codes: TmaDescriptor::new(&codes, boxes)?,
                scales: Scales::of(&scales),
                biases,
            },
            None => Self { codes: TmaDescriptor::UNUSED, scales: Scales::NONE, biases },
        })
    }
}
