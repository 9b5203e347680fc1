//! Launches the experts' two GEMMs as Hopper's tiled FP8 GEMMs.

use super::fp8_gemms::Fp8Pair;
use super::sort_quantize::Sorted;
use crate::Result;
use crate::backend::cuda::planners::Nvidia;
use crate::backend::cuda::planners::gemm::fp8_launcher::Launcher;
use crate::backend::cuda::planners::gemm::fp8_select::Choice;
use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::layer::{ExpertsShape, Parts, Run};
use crate::format::{Fp8, Fp8Operand};
use crate::ops::gemm::{BoundGemm, BoundSplit};
use crate::ops::{ExpertWeights, MoeLayer, Weight};
use crate::tensor::Operand;

pub struct TiledPair {
    shape: ExpertsShape,
    gated: Launcher,
    down: Launcher,
}

impl TiledPair {
    pub fn plan(
        nvidia: &Nvidia,
        shape: &ExpertsShape,
        [gated, down]: [Choice; 2],
        parts: &Parts<'_>,
    ) -> Result<Self> {
        let [first, second] = shape.problems();
        Ok(Self {
            shape: *shape,
            gated: Launcher::new::<MoeLayer>(nvidia, &first, gated, parts.planning)?,
            down: Launcher::new::<MoeLayer>(nvidia, &second, down, parts.planning)?,
        })
    }

    /// Has the GEMM read some projections of the shared expert for its last group, if that is one.
    fn add_shared_expert<const N: usize>(
        &self,
        (launcher, params): (&Launcher, &mut GemmParams),
        run: &Run<'_>,
        projections: impl Fn(&ExpertWeights<Operand>) -> [&Weight<Operand>; N],
    ) -> Result<()> {
        let Some(weights) = self.shape.joined(run) else { return Ok(()) };
        let shared = &mut params.shared_weights;
        shared.group = self.shape.all_groups() as i32 - 1;
        for (index, weight) in projections(weights).map(operand).iter().enumerate() {
            shared.codes[index] = TmaDescriptor::new(&weight.codes, launcher.b_boxes())?;
            shared.scales[index] = Scales::of(&weight.scales);
        }
        Ok(())
    }
}

fn operand(weight: &Weight<Operand>) -> Fp8Operand {
    let Weight::Fp8(fp8) = weight else { unreachable!("`bind` checked the planned format") };
    Fp8::new(fp8.codes.with_rank(3), fp8.scales.with_rank(3), fp8.block)
}

fn product(a: Fp8Operand, b: &Weight<Operand>, out: Operand) -> BoundGemm {
    BoundGemm { a, b: operand(b), out, c: None, split: BoundSplit::None }
}

impl Fp8Pair for TiledPair {
    fn work(&self) -> [Work; 2] {
        [self.gated.work(), self.down.work()]
    }

    unsafe fn gated(&self, on: &Sorted<'_>, tokens: Fp8Operand, out: Fp8Operand) -> Result<()> {
        let &Sorted { run, args, gather, work, .. } = on;
        let up = operand(&args.weights.up);
        let product = product(tokens, &args.weights.gate, out.codes);
        let mut params = self.gated.params(&product, work[0])?;
        params.gating = Gating {
            up: TmaDescriptor::new(&up.codes, self.gated.b_boxes())?,
            up_scales: Scales::of(&up.scales),
            gather,
            activation: self.shape.coefficients(),
            biases: args.gate_and_up_biases(),
            out_scales: out.scales.as_ptr(),
            out_scale_stride: Scales::of(&out.scales).block_stride,
            power_of_two: self.shape.scale_rule() as i32,
        };
        self.add_shared_expert((&self.gated, &mut params), run, |of| [&of.gate, &of.up])?;
        // SAFETY: the caller's promise.
        unsafe { self.gated.launch(run.stream, &params) }
    }

    unsafe fn down(&self, on: &Sorted<'_>, activated: Fp8Operand, out: &Operand) -> Result<()> {
        let product = product(activated, &on.args.weights.down, *out);
        let mut params = self.down.params(&product, on.work[1])?;
        self.add_shared_expert((&self.down, &mut params), on.run, |of| [&of.down])?;
        // SAFETY: the caller's promise.
        unsafe { self.down.launch(on.run.stream, &params) }
    }
}
