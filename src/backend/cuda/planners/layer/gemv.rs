//! Experts for a few tokens, in two launches: each slot on its own, and then each token's sum.

use std::{iter, ptr};

use crate::backend::cuda::planners::gemm::gemv::MAX_ROWS;
use crate::backend::cuda::planners::params::{gemm::*, layer::*};
use crate::backend::cuda::planners::variants::Codes;
use crate::backend::cuda::planners::{CROWDED_CLOCKS, Machine, Nvidia, START_CLOCKS};
use crate::backend::gpu::params::rows::{Integers, Matrices};
use crate::backend::gpu::params::swiglu::Formula;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::layer::{Buffer, Cost, ExpertsArgs, ExpertsShape, Parts, Run};
use crate::backend::ranking::Estimate;
use crate::ops::{Weight, WeightFormat};
use crate::tensor::Operand;
use crate::{DType, Result};

/// A warp's step takes this much of `k`, for a block's columns.
const STEP_K: usize = 256;
/// What a block and a step cost their multiprocessor. They were fitted on an H200.
const BLOCK_CLOCKS: f64 = 1400.0;
const STEP_CLOCKS: f64 = 140.0;
const FOUR_BIT_STEP_CLOCKS: f64 = 185.0;
/// What block FP8 takes longer, whose kernels both find the scales of their inputs first.
const FP8_CLOCKS: f64 = 3300.0;

pub struct GemvExperts {
    own: Set,
    /// A shared expert in the same launches.
    joined: Option<Set>,
    gated: Entry<GemvExpertsParams>,
    down: Entry<GemvExpertsParams>,
}

/// The routed experts, or the shared one.
struct Set {
    shape: ExpertsShape,
    activated: Buffer,
}

/// The shared expert's results unless it is joined, and each token's weight for them if it has a gate.
#[derive(Clone, Copy, Default)]
pub struct Addend<'a> {
    pub rows: Option<&'a Buffer>,
    pub weights: Option<&'a Buffer>,
}

fn group_scales(weight: &Weight<Operand>) -> GroupScales {
    match weight {
        Weight::WeightOnly(plain) => GroupScales::of(plain),
        Weight::Fp8(_) | Weight::Mx(_) => GroupScales::none(),
    }
}

fn blocks(rows: usize, columns: usize) -> usize {
    rows * (columns / GEMV_COLUMNS as usize)
}

fn has_four_bits(shape: &ExpertsShape) -> bool {
    Codes::of(shape.format).bits() == 4
}

/// The work of both kernels on one multiprocessor. Every slot decodes its expert again, and with
/// narrow experts much of the time goes to starting and ending blocks.
fn on_chip_clocks(shape: &ExpertsShape) -> f64 {
    let ([slots, _], hidden, width) =
        (shape.expected_use(), shape.layer.config.hidden, shape.intermediate);
    let steps = |columns, k: usize| slots * blocks(k.div_ceil(STEP_K), columns) as f64;
    let all_blocks = slots * blocks(1, width) as f64 + blocks(shape.layer.tokens, hidden) as f64;
    let step = if has_four_bits(shape) { FOUR_BIT_STEP_CLOCKS } else { STEP_CLOCKS };
    BLOCK_CLOCKS * all_blocks + step * (2.0 * steps(width, hidden) + steps(hidden, width))
}

fn reading_clocks(shape: &ExpertsShape, machine: &Machine) -> f64 {
    // Relative to the first. An expert's second read comes from L2, but is decoded again.
    let reread = if has_four_bits(shape) { 0.45 } else { 0.17 };
    let [slots, experts] = shape.expected_use();
    let bytes = shape.format.matrix_bytes(shape.intermediate, shape.layer.config.hidden);
    1.2 * (experts + reread * (slots - experts)) * 3.0 * bytes as f64 / machine.memory_rate
}

impl Set {
    fn plan(shape: &ExpertsShape, parts: &mut Parts<'_>) -> Result<Self> {
        Ok(Self {
            shape: *shape,
            activated: parts.buffer(DType::F32, &[shape.rows, shape.intermediate])?,
        })
    }

    fn gated_blocks(&self) -> usize {
        blocks(self.shape.rows, self.shape.intermediate)
    }

    fn costs(&self) -> [Cost; 2] {
        self.shape.costs(self.activated.row_bytes())
    }

    fn halves(
        &self,
        run: &Run<'_>,
        args: ExpertsArgs<'_>,
        routing_weights: Option<&Operand>,
        out: &Operand,
    ) -> [GemvHalf; 2] {
        let (shape, layer) = (&self.shape, &self.shape.layer);
        let gated = GemvHalf {
            weights: [&args.weights.gate, &args.weights.up].map(WeightPlanes::of),
            biases: args.gate_and_up_biases(),
            input: Matrices::of(&run.args.hidden_states),
            out: Matrices::of(&run.at(&self.activated)),
            ids: Integers::optional(args.ids),
            routing_weights: routing_weights.map_or(ptr::null(), |weights| weights.as_ptr()),
            activation: shape.coefficients(),
            tokens: layer.tokens as i32,
            top_k: shape.top_k() as i32,
            first_expert: layer.held().start as i32,
            experts: layer.held().len() as i32,
            k: layer.config.hidden as i32,
            scale_rule: shape.scale_rule(),
            weights_input: shape.weights_input().into(),
            formula: Formula::of(shape.activation()),
            group_scales: [&args.weights.gate, &args.weights.up].map(group_scales),
        };
        let down = GemvHalf {
            weights: [WeightPlanes::of(&args.weights.down); 2],
            biases: [Matrices::optional(args.biases.map(|biases| &biases.down)); 2],
            input: gated.out,
            out: Matrices::of(out),
            k: shape.intermediate as i32,
            routing_weights: if shape.weights_input() {
                ptr::null()
            } else {
                gated.routing_weights
            },
            group_scales: [group_scales(&args.weights.down); 2],
            ..gated
        };
        [gated, down]
    }
}

impl GemvExperts {
    pub fn name(shape: &ExpertsShape, machine: &Machine) -> String {
        format!("{}_direct_{}", machine.family(), shape.format)
    }

    /// `None` if they cannot run, with `joined` in the same launches.
    pub fn estimate(
        shape: &ExpertsShape,
        joined: Option<&ExpertsShape>,
        machine: &Machine,
    ) -> Option<Estimate> {
        let (all, hidden) = (|| iter::once(shape).chain(joined), shape.layer.config.hidden);
        let most_blocks = all().map(|of| blocks(of.rows, of.intermediate.max(hidden)));
        let fits = most_blocks.fold(0, usize::saturating_add) <= i32::MAX as usize;
        // The kernel quantizes its own input.
        let suits = all().all(|of| of.format == shape.format && !of.takes_codes());
        (fits && suits && shape.layer.tokens <= MAX_ROWS && machine.may_use_gemv()).then(|| {
            let reading: f64 = all().map(|of| reading_clocks(of, machine)).sum();
            let tiles: usize = all().map(|of| blocks(of.rows, of.intermediate)).sum();
            let waves = tiles.div_ceil(GEMV_RESIDENT as usize * machine.clusters[1]);
            let on_chip = all().map(on_chip_clocks).sum::<f64>() / machine.clusters[1] as f64;
            let scaling = if shape.format == WeightFormat::Fp8 { FP8_CLOCKS } else { 0.0 };
            let clocks = 2.0 * (START_CLOCKS + CROWDED_CLOCKS) + scaling + reading.max(on_chip);
            let limit = if reading > on_chip { "memory" } else { "the weights" };
            Estimate { clocks, tiles, waves, limit }
        })
    }

    /// [`GemvExperts::estimate`] has accepted both shapes.
    pub fn plan(
        nvidia: &Nvidia,
        shape: &ExpertsShape,
        joined: Option<&ExpertsShape>,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let load = |half| {
            let symbol = format!("nv_direct_{}_{half}", shape.format);
            Entry::load(&nvidia.driver, "gemv_experts", &symbol)
        };
        let is_plain = iter::once(shape).chain(joined).all(ExpertsShape::suits_gated_gemm);
        Ok(Self {
            own: Set::plan(shape, parts)?,
            joined: joined.map(|shape| Set::plan(shape, parts)).transpose()?,
            gated: load(if is_plain { "gated" } else { "gated_any" })?,
            down: load("down")?,
        })
    }

    /// Writes each token's weighted sum, plus the shared expert's part, to `out`.
    pub fn run(
        &self,
        run: &Run<'_>,
        args: ExpertsArgs<'_>,
        routing_weights: Option<&Operand>,
        addend: Addend<'_>,
        out: &Operand,
    ) -> Result<()> {
        let (shape, gate) = (&self.own.shape, addend.weights.map(|weights| run.at(weights)));
        let own = self.own.halves(run, args, routing_weights, out);
        let joined =
            self.joined.as_ref().map_or(own.map(|half| GemvHalf { tokens: 0, ..half }), |set| {
                set.halves(run, ExpertsArgs::shared(run.args), gate.as_ref(), out)
            });
        let launch = |half: usize, entry: &Entry<_>, blocks: usize| {
            let params = GemvExpertsParams {
                own: own[half],
                own_blocks: self.own.gated_blocks() as i32,
                addend: Matrices::optional(addend.rows.map(|rows| run.at(rows)).as_ref()),
                addend_weights: gate.map_or(ptr::null(), |weights| weights.as_ptr()),
                joined: joined[half],
            };
            // SAFETY: `bind` checked the operands against the layer that the grids and the buffers
            // were planned for, and the kernels drop ids of experts that are not held.
            unsafe { entry.launch(run.stream, &Launch::new(blocks as u32, GEMV_THREADS), &params) }
        };
        let end = |half: usize, name, bytes| {
            let cost = self.own.costs()[half].plus_bytes(bytes);
            let with = |set: &Set| cost.plus_shared_expert(set.costs()[half], set.shape.rows);
            run.timeline.end(name, shape.shared_load(), self.joined.as_ref().map_or(cost, with))
        };
        let sets = iter::once(&self.own).chain(&self.joined);
        launch(0, &self.gated, sets.map(Set::gated_blocks).sum())?;
        end(0, "gate, up, activation", run.args.hidden_states.bytes())?;
        launch(1, &self.down, blocks(shape.layer.tokens, shape.layer.config.hidden))?;
        end(1, "down, combine", out.bytes())
    }
}
