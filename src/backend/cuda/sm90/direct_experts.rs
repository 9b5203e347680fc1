//! The experts for a few tokens, in two launches: each slot on its own, and then each token's sum.

use std::ptr;

use super::cost::MEMORY_RATE;
use super::direct_gemm::MAX_ROWS;
use super::fused::gate_and_up_biases;
use super::params::*;
use super::select::Machine;
use super::{Hopper, Integers, Matrices};
use crate::backend::gpu::{Entry, Launch};
use crate::backend::layer::Parts;
use crate::backend::layer::buffers::{Buffer, Scratch};
use crate::backend::layer::experts::{Experts, ExpertsShape, Routed};
use crate::backend::layer::timeline::{Cost, Timeline};
use crate::format::{Fp8Scales, MxScaleRule, mx_block};
use crate::ops::{ExpertWeights, Weight, WeightFormat};
use crate::{DType, Result, View};

/// What sorting and combining add to a layer of a few tokens, in clocks.
const SORTING_CLOCKS: f64 = 11_000.0;

pub(super) struct DirectExperts {
    shape: ExpertsShape,
    gated: Entry<GemvExpertsParams>,
    down: Entry<GemvExpertsParams>,
    compute_units: usize,
    activated: Buffer,
    /// Empty for routed experts, which write the layer's output.
    results: Buffer,
}

impl DirectExperts {
    pub fn name(shape: &ExpertsShape) -> String {
        format!("sm90_direct_{:?}", shape.format).to_lowercase()
    }

    /// Whether it is expected to beat the kernels that sort, or `None` if it cannot run.
    pub fn is_faster(shape: &ExpertsShape, machine: &Machine) -> Option<bool> {
        let (config, slots) = (&shape.layer.config, shape.rows as f64);
        let blocks = blocks(shape.rows, shape.intermediate.max(config.hidden));
        let suits = shape.layer.tokens <= MAX_ROWS && blocks <= i32::MAX as usize;
        (suits && machine.may_go_direct()).then(|| {
            let experts = shape.groups.map_or(1, |_| config.experts.max(1)) as f64;
            let missed = (1.0 - shape.top_k() as f64 / experts).powi(shape.layer.tokens as i32);
            // Of the whole layer, so that all of its shards take the same kernel.
            let rereads = slots - experts * (1.0 - missed);
            // Relative to reading from memory. A second read comes from L2, but is decoded again.
            let reread_cost = if shape.format == WeightFormat::Mxfp4 { 0.45 } else { 0.15 };
            let bytes = 3.0 * shape.weight_bytes(shape.intermediate, config.hidden) as f64;
            rereads * reread_cost * bytes / MEMORY_RATE < SORTING_CLOCKS
        })
    }

    pub fn plan(hopper: &Hopper, shape: &ExpertsShape, parts: &mut Parts<'_>) -> Result<Self> {
        let load = |half| {
            Entry::load(&hopper.driver, "gemv_experts", &format!("{}_{half}", Self::name(shape)))
        };
        let results = shape.groups.map_or(shape.rows, |_| 0);
        Ok(Self {
            shape: *shape,
            gated: load("gated")?,
            down: load("down")?,
            compute_units: parts.planning.device.info().compute_units,
            activated: parts.buffer(DType::F32, &[shape.rows, shape.intermediate])?,
            results: parts.buffer(DType::Bf16, &[results, shape.layer.config.hidden])?,
        })
    }
}

fn blocks(rows: usize, columns: usize) -> usize {
    rows * (columns / GEMV_COLUMNS as usize)
}

impl GemvWeights {
    fn of(weight: Weight<View<'_>>) -> Self {
        let rows = |view: View<'_>| Rows::of(&view.operand.with_rank(3));
        match weight {
            Weight::Fp8(fp8) => Self {
                codes: rows(fp8.codes),
                mx_scales: Rows::NONE,
                scales: Scales::of(&fp8.scales.operand.with_rank(3)),
            },
            Weight::Mx(mx) => {
                Self { codes: rows(mx.codes), mx_scales: rows(mx.scales), scales: Scales::NONE }
            }
        }
    }
}

impl Experts for DirectExperts {
    fn results(&self) -> &Buffer {
        &self.results
    }

    fn combines(&self) -> bool {
        true
    }

    fn run(
        &self,
        hidden_states: View<'_>,
        weights: &ExpertWeights<View<'_>>,
        routed: Option<&Routed<'_>>,
        scratch: &Scratch<'_>,
        timeline: &mut Timeline,
    ) -> Result<()> {
        let (shape, layer) = (&self.shape, &self.shape.layer);
        let (hidden, width) = (layer.config.hidden, shape.intermediate);
        let activated = Matrices::of(&scratch.read(&self.activated).operand);
        let out = routed.map_or(scratch.read(&self.results), |routed| routed.out).operand;
        let optional =
            |view: Option<View<'_>>| Matrices::optional(view.map(|v| v.operand).as_ref());
        let gated = GemvExpertsParams {
            weights: [weights.gate, weights.up].map(GemvWeights::of),
            biases: gate_and_up_biases(routed),
            input: Matrices::of(&hidden_states.operand),
            out: activated,
            addend: optional(routed.and_then(|routed| routed.addend)),
            ids: Integers::optional(routed.map(|routed| &routed.ids.operand)),
            routing_weights: routed.map_or(ptr::null(), |routed| routed.weights.operand.as_ptr()),
            slot_experts: routed.map_or(ptr::null_mut(), |routed| {
                scratch.read(routed.row_experts).operand.as_ptr()
            }),
            activation: shape.activation(),
            tokens: layer.tokens as i32,
            top_k: shape.top_k() as i32,
            first_expert: layer.held().start as i32,
            experts: layer.held().len() as i32,
            k: hidden as i32,
            scale_rule: match shape.format {
                WeightFormat::Fp8 => (layer.config.input_scales == Fp8Scales::PowerOfTwo).into(),
                _ => mx_block::scale_offset(DType::E4M3, MxScaleRule::default()),
            },
            early_blocks: GEMV_RESIDENT * self.compute_units as i32,
        };
        let down = GemvExpertsParams {
            weights: [GemvWeights::of(weights.down); 2],
            biases: [optional(routed.and_then(|routed| routed.biases).map(|b| b.down)); 2],
            input: activated,
            out: Matrices::of(&out),
            k: width as i32,
            ..gated
        };
        let [gated_cost, down_cost] = shape.products(&self.activated);
        let stages: [(_, Cost, _, _, _); 2] = [
            (
                "gate, up, activation",
                gated_cost.plus_bytes(hidden_states.operand.bytes()),
                &self.gated,
                blocks(shape.rows, width),
                gated,
            ),
            (
                "down, combine",
                down_cost.plus_bytes(out.bytes()),
                &self.down,
                blocks(layer.tokens, hidden),
                down,
            ),
        ];
        for (name, cost, entry, blocks, params) in stages {
            let launch = Launch::new(blocks as u32, GEMV_THREADS);
            // SAFETY: `bind` checked the operands against the layer that the grids and the buffers
            // were planned for, and the kernels drop ids of experts that are not held.
            unsafe { entry.launch(scratch.stream, &launch, &params) }?;
            timeline.end_stage(name, shape.shared_load(), cost)?;
        }
        Ok(())
    }
}
