//! Experts for a few tokens, in two launches: each slot on its own, and then each token's sum.

use std::ptr;

use crate::backend::cuda::planners::gemm::gemv::MAX_ROWS;
use crate::backend::cuda::planners::params::{gemm::*, layer::*};
use crate::backend::cuda::planners::{CROWDED_CLOCKS, Machine, Nvidia, START_CLOCKS};
use crate::backend::gpu::params::rows::{Integers, Matrices};
use crate::backend::gpu::params::swiglu::Formula;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::layer::{Buffer, ExpertsArgs, ExpertsShape, Parts, Run};
use crate::backend::ranking::Estimate;
use crate::ops::{Weight, WeightFormat};
use crate::tensor::Operand;
use crate::{DType, Result};

/// A warp's step takes this much of `k`, for a block's columns.
const STEP_K: usize = 256;
/// What a block and a step cost their multiprocessor. They were fitted on an H200.
const BLOCK_CLOCKS: f64 = 1400.0;
const STEP_CLOCKS: f64 = 130.0;
/// What block FP8 takes longer, whose kernels both find the scales of their inputs first.
const FP8_CLOCKS: f64 = 5600.0;

pub struct GemvExperts {
    shape: ExpertsShape,
    gated: Entry<GemvExpertsParams>,
    down: Entry<GemvExpertsParams>,
    compute_units: usize,
    activated: Buffer,
}

/// The shared expert's results, and each token's weight for them if it has a gate.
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

/// The work of both kernels on one multiprocessor. Every slot decodes its expert again, and with
/// narrow experts much of the time goes to starting and ending blocks.
fn on_chip_clocks(shape: &ExpertsShape, slots: f64) -> f64 {
    let (hidden, width) = (shape.layer.config.hidden, shape.intermediate);
    let steps = |columns, k: usize| slots * blocks(k.div_ceil(STEP_K), columns) as f64;
    let all_blocks = slots * blocks(1, width) as f64 + blocks(shape.layer.tokens, hidden) as f64;
    BLOCK_CLOCKS * all_blocks + STEP_CLOCKS * (2.0 * steps(width, hidden) + steps(hidden, width))
}

impl GemvExperts {
    pub fn name(shape: &ExpertsShape, machine: &Machine) -> String {
        format!("{}_direct_{}", machine.family(), shape.format)
    }

    /// `None` if they cannot run.
    pub fn estimate(shape: &ExpertsShape, machine: &Machine) -> Option<Estimate> {
        let (hidden, width) = (shape.layer.config.hidden, shape.intermediate);
        // Relative to the first. An expert's second read comes from L2, but is decoded again.
        let reread = match shape.format {
            WeightFormat::Fp8 | WeightFormat::Mxfp8 | WeightFormat::Fp8Row | WeightFormat::Bf16 => {
                0.17
            }
            WeightFormat::Mxfp4 | WeightFormat::Nvfp4 | WeightFormat::Int4 => 0.45,
        };
        let fits = blocks(shape.rows, width.max(hidden)) <= i32::MAX as usize;
        // The kernel quantizes its own input.
        let suits = fits && shape.layer.tokens <= MAX_ROWS && !shape.takes_codes();
        (suits && machine.may_use_gemv()).then(|| {
            let [slots, experts] = shape.expected_use();
            let bytes = 3.0 * shape.format.matrix_bytes(width, hidden) as f64;
            let reading =
                1.1 * (experts + reread * (slots - experts)) * bytes / machine.memory_rate;
            let tiles = blocks(shape.rows, width);
            let waves = tiles.div_ceil(GEMV_RESIDENT as usize * machine.clusters[1]);
            let on_chip = on_chip_clocks(shape, slots) / machine.clusters[1] as f64;
            let scaling = if shape.format == WeightFormat::Fp8 { FP8_CLOCKS } else { 0.0 };
            let clocks = 2.0 * (START_CLOCKS + CROWDED_CLOCKS) + scaling + reading.max(on_chip);
            let limit = if reading > on_chip { "memory" } else { "the weights" };
            Estimate { clocks, tiles, waves, limit }
        })
    }

    pub fn plan(nvidia: &Nvidia, shape: &ExpertsShape, parts: &mut Parts<'_>) -> Result<Self> {
        let load = |half| {
            Entry::load(
                &nvidia.driver,
                "gemv_experts",
                &format!("nv_direct_{}_{half}", shape.format),
            )
        };
        Ok(Self {
            shape: *shape,
            gated: load(if shape.suits_gated_gemm() { "gated" } else { "gated_any" })?,
            down: load("down")?,
            compute_units: parts.planning.device.info().compute_units,
            activated: parts.buffer(DType::F32, &[shape.rows, shape.intermediate])?,
        })
    }

    /// Writes each token's weighted sum, plus `addend`, to `out`.
    pub fn run(
        &self,
        run: &Run<'_>,
        args: ExpertsArgs<'_>,
        routing_weights: Option<&Operand>,
        addend: Addend<'_>,
        out: &Operand,
    ) -> Result<()> {
        let (shape, layer, states) = (&self.shape, &self.shape.layer, &run.args.hidden_states);
        let (hidden, width) = (layer.config.hidden, shape.intermediate);
        let gated = GemvExpertsParams {
            weights: [&args.weights.gate, &args.weights.up].map(WeightPlanes::of),
            biases: args.gate_and_up_biases(),
            input: Matrices::of(states),
            out: Matrices::of(&run.at(&self.activated)),
            addend: Matrices::optional(addend.rows.map(|rows| run.at(rows)).as_ref()),
            ids: Integers::optional(args.ids),
            routing_weights: routing_weights.map_or(ptr::null(), |weights| weights.as_ptr()),
            activation: shape.coefficients(),
            tokens: layer.tokens as i32,
            top_k: shape.top_k() as i32,
            first_expert: layer.held().start as i32,
            experts: layer.held().len() as i32,
            k: hidden as i32,
            scale_rule: shape.scale_rule(),
            early_blocks: GEMV_RESIDENT * self.compute_units as i32,
            weights_input: shape.weights_input().into(),
            formula: Formula::of(shape.activation()),
            addend_weights: addend.weights.map_or(ptr::null(), |weights| run.at(weights).as_ptr()),
            group_scales: [&args.weights.gate, &args.weights.up].map(group_scales),
        };
        let down = GemvExpertsParams {
            weights: [WeightPlanes::of(&args.weights.down); 2],
            biases: [Matrices::optional(args.biases.map(|biases| &biases.down)); 2],
            input: gated.out,
            out: Matrices::of(out),
            k: width as i32,
            routing_weights: if shape.weights_input() {
                ptr::null()
            } else {
                gated.routing_weights
            },
            group_scales: [group_scales(&args.weights.down); 2],
            ..gated
        };
        let launch = |entry: &Entry<_>, blocks: usize, params| {
            // SAFETY: `bind` checked the operands against the layer that the grids and the buffers
            // were planned for, and the kernels drop ids of experts that are not held.
            unsafe { entry.launch(run.stream, &Launch::new(blocks as u32, GEMV_THREADS), params) }
        };
        let ([gated_cost, down_cost], load) =
            (shape.costs(self.activated.row_bytes()), shape.shared_load());
        launch(&self.gated, blocks(shape.rows, width), &gated)?;
        run.timeline.end("gate, up, activation", load, gated_cost.plus_bytes(states.bytes()))?;
        launch(&self.down, blocks(layer.tokens, hidden), &down)?;
        run.timeline.end("down, combine", load, down_cost.plus_bytes(out.bytes()))
    }
}
