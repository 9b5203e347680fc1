//! Fused experts with block-FP8 weights.

use std::sync::Arc;

use super::Hopper;
use super::fused::{gate_and_up_biases, named};
use super::launcher::Launcher;
use super::params::{Gating, SCALE_SLACK, Scales, TmaDescriptor};
use super::preparation::{Preparation, Tokens};
use super::select::{self, Form, Machine, Rated};
use crate::backend::layer::Parts;
use crate::backend::layer::buffers::{Buffer, Scratch};
use crate::backend::layer::experts::{Experts, ExpertsShape, Routed};
use crate::backend::layer::timeline::{Cost, Timeline};
use crate::format::{BLOCK, Fp8, Fp8Operand, Fp8Scales, ScaleBlock};
use crate::ops::gemm::{BoundGemm, BoundSplit};
use crate::ops::{ExpertWeights, MoeLayer, Weight};
use crate::{DType, Result, View};

pub(super) struct Fp8Experts {
    hopper: Arc<Hopper>,
    shape: ExpertsShape,
    preparation: Preparation,
    gated: Launcher,
    down: Launcher,
    gated_waves: usize,
    tokens: Quantized,
    activated: Quantized,
    results: Buffer,
}

/// Dense codes with 1x128 scales.
struct Quantized {
    codes: Buffer,
    scales: Buffer,
    /// Whether the scales are column-major and padded, for TMA. Otherwise they are dense, to be gathered.
    for_tma: bool,
}

impl Quantized {
    fn new(
        codes: Buffer,
        [rows, k]: [usize; 2],
        for_tma: bool,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let (blocks, padded) = (k.div_ceil(BLOCK), rows.next_multiple_of(SCALE_SLACK as usize));
        let shape = if for_tma { [blocks, padded] } else { [rows, blocks] };
        Ok(Self { codes, scales: parts.buffer(DType::F32, &shape)?, for_tma })
    }

    fn operand(&self, scratch: &Scratch<'_>) -> Result<Fp8Operand> {
        let (codes, mut scales) = (scratch.read(&self.codes), scratch.read(&self.scales));
        if self.for_tma {
            scales = scales.transpose(0, 1)?.narrow(0, 0..codes.shape()[0])?;
        }
        Ok(three_axes(Fp8::new(codes, scales, ScaleBlock::Row)))
    }
}

impl Fp8Experts {
    /// Those of the first GEMM.
    pub fn choices(shape: &ExpertsShape, machine: &Machine) -> Vec<Rated> {
        select::rank(&shape.problems()[0], Form::Gated, machine)
    }

    pub fn plan(
        hopper: &Arc<Hopper>,
        shape: &ExpertsShape,
        kernel: &str,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let (planning, [first, second]) = (parts.planning, shape.problems());
        let machine = hopper.machine(planning)?;
        let (gated, estimate) = named(Self::choices(shape, &machine), select::ranked, kernel);
        let (down, _) = select::rank(&second, Form::Plain, &machine)[0];
        let (tokens, rows, hidden, width) = (shape.layer.tokens, shape.rows, first.k, first.n);
        let results = parts.buffer(DType::Bf16, &[rows, hidden])?;
        let permutes = !gated.variant.gathers;
        let input = [if permutes { rows } else { tokens.min(rows) }, hidden];
        // While the first GEMM still reads its input, the second writes only the first half of its results.
        let tokens =
            Quantized::new(results.second_half_as(DType::E4M3, &input)?, input, permutes, parts)?;
        let activated = parts.buffer(DType::E4M3, &[rows, width])?;
        Ok(Self {
            hopper: Arc::clone(hopper),
            shape: *shape,
            gated: Launcher::new::<MoeLayer>(hopper, &first, gated, planning)?,
            down: Launcher::new::<MoeLayer>(hopper, &second, down, planning)?,
            gated_waves: estimate.waves,
            tokens,
            activated: Quantized::new(activated, [rows, width], true, parts)?,
            results,
            preparation: Preparation::plan(
                hopper,
                shape,
                "sm90_sort_quantize_fp8",
                permutes,
                parts,
            )?,
        })
    }
}

fn three_axes(fp8: Fp8<View<'_>>) -> Fp8Operand {
    Fp8::new(fp8.codes.operand.with_rank(3), fp8.scales.operand.with_rank(3), fp8.block)
}

impl Experts for Fp8Experts {
    fn results(&self) -> &Buffer {
        &self.results
    }

    fn run(
        &self,
        hidden_states: View<'_>,
        weights: &ExpertWeights<View<'_>>,
        routed: Option<&Routed<'_>>,
        scratch: &Scratch<'_>,
        timeline: &mut Timeline,
    ) -> Result<()> {
        let [gate, up, down] =
            [weights.gate, weights.up, weights.down].map(|weight| match weight {
                Weight::Fp8(fp8) => three_axes(fp8),
                _ => unreachable!("`bind` checked the weights against the planned format"),
            });
        let (tokens, activated) = (self.tokens.operand(scratch)?, self.activated.operand(scratch)?);
        let product = |a, b, out| BoundGemm { a, b, out, c: None, split: BoundSplit::None };
        let power_of_two = self.shape.layer.config.input_scales == Fp8Scales::PowerOfTwo;
        let [gated_cost, down_cost] =
            self.shape.costs([&self.tokens.codes, &self.activated.codes, &self.results]);
        let mut end = |name, cost| timeline.end_stage(name, self.shape.shared_load(), cost);

        // SAFETY: `bind` checked the hidden states, the ids and the weights against the layer that
        // the launchers and the buffers were planned for.
        self.hopper.cuda.with(|| unsafe {
            let to = Tokens {
                out: &self.tokens.codes,
                scales: Scales::of(&tokens.scales),
                scale_rule: power_of_two.into(),
            };
            let (gather, table) = self.preparation.run(hidden_states, routed, to, scratch)?;
            end(
                "sort, quantize",
                Cost::default().plus_bytes(hidden_states.operand.bytes() + tokens.codes.bytes()),
            )?;

            let work = [self.gated.work(), self.down.work()];
            let [first, second] = self.preparation.link(work, table, self.gated_waves, scratch);
            let gating = Gating {
                up: TmaDescriptor::new(&up.codes, self.gated.b_boxes())?,
                up_scales: Scales::of(&up.scales),
                gather,
                activation: self.shape.activation(),
                biases: gate_and_up_biases(routed),
                out_scales: activated.scales.as_ptr(),
                out_scale_stride: Scales::of(&activated.scales).block_stride,
                power_of_two: power_of_two.into(),
            };
            let args = product(tokens, gate, activated.codes);
            self.gated.launch(scratch.stream, &args, first, |params| {
                params.gating = gating;
                Ok(())
            })?;
            end("gate, up, activation", gated_cost)?;

            let results = scratch.read(&self.results).operand.with_rank(3);
            self.down
                .launch(scratch.stream, &product(activated, down, results), second, |_| Ok(()))?;
            end("down", down_cost)
        })
    }
}
