//! The two GEMMs of experts whose weights, tokens and activations are all block FP8.

use super::grouped::Kernels;
use super::mixed_gemms::MixedPair;
use super::sort_quantize::{ExpertGemms, Sorted};
use crate::backend::cuda::planners::Nvidia;
use crate::backend::cuda::planners::gemm::fp8_launcher::Launcher;
use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::layer::{Buffer, ExpertsShape, Parts, Run};
use crate::format::{BLOCK, Fp8, Fp8Operand, ScaleBlock};
use crate::ops::gemm::{BoundGemm, BoundSplit};
use crate::ops::{ExpertWeights, MoeLayer, Weight};
use crate::tensor::Operand;
use crate::{DType, Result};

pub struct Fp8Gemms {
    shape: ExpertsShape,
    launchers: Launchers,
    tokens: Quantized,
    activated: Quantized,
}

enum Launchers {
    Fp8 { gated: Launcher, down: Launcher },
    Mixed(MixedPair),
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
        [m, k]: [usize; 2],
        for_tma: bool,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let (blocks, padded) = (k.div_ceil(BLOCK), m.next_multiple_of(SCALE_SLACK as usize));
        let shape = if for_tma { [blocks, padded] } else { [m, blocks] };
        Ok(Self { codes, scales: parts.buffer(DType::F32, &shape)?, for_tma })
    }

    fn operand(&self, run: &Run<'_>) -> Result<Fp8Operand> {
        let (codes, mut scales) = (run.at(&self.codes), run.read(&self.scales));
        if self.for_tma {
            scales = scales.transpose(0, 1)?.narrow(0, 0..codes.shape()[0])?;
        }
        Ok(Fp8::new(codes.with_rank(3), scales.operand.with_rank(3), ScaleBlock::Row))
    }
}

impl Fp8Gemms {
    pub fn plan(
        nvidia: &Nvidia,
        shape: &ExpertsShape,
        kernels: Kernels,
        results: Buffer,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let ([first, second], rows) = (shape.problems(), shape.all_rows());
        let permutes = !kernels.gather();
        let input = [if permutes { rows } else { shape.layer.tokens.min(rows) }, first.k];
        // While the first GEMM still reads its input, the second writes only the first half of its results.
        let tokens = results.reused_as(results.bytes() / 2, DType::E4M3, &input)?;
        let activated = parts.buffer(DType::E4M3, &[rows, first.n])?;
        let launchers = match kernels {
            Kernels::Fp8([gated, down]) => Launchers::Fp8 {
                gated: Launcher::new::<MoeLayer>(nvidia, &first, gated, parts.planning)?,
                down: Launcher::new::<MoeLayer>(nvidia, &second, down, parts.planning)?,
            },
            Kernels::Mixed(both) => Launchers::Mixed(MixedPair::plan(nvidia, shape, both, parts)?),
        };
        Ok(Self {
            shape: *shape,
            launchers,
            tokens: Quantized::new(tokens, input, permutes, parts)?,
            activated: Quantized::new(activated, [rows, first.n], true, parts)?,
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

fn rows(of: Fp8Operand) -> (Operand, Scales) {
    (of.codes, Scales::of(&of.scales))
}

fn product(a: Fp8Operand, b: &Weight<Operand>, out: Operand) -> BoundGemm {
    BoundGemm { a, b: operand(b), out, c: None, split: BoundSplit::None }
}

impl ExpertGemms for Fp8Gemms {
    fn inputs(&self) -> [&Buffer; 2] {
        [&self.tokens.codes, &self.activated.codes]
    }

    fn token_scales(&self, run: &Run<'_>) -> Result<Scales> {
        Ok(Scales::of(&self.tokens.operand(run)?.scales))
    }

    fn fp8_tokens(&self, run: &Run<'_>) -> Result<Option<Fp8Operand>> {
        self.tokens.operand(run).map(Some)
    }

    fn token_rows(&self, run: &Run<'_>) -> Result<Option<Fp8Operand>> {
        let by_token = self.shape.rows > 0 && (self.gathers() || self.shape.groups.is_none());
        by_token.then(|| self.tokens.operand(run)).transpose()
    }

    fn token_kernel(&self) -> &'static str {
        "nv_sort_quantize_fp8"
    }

    fn gathers(&self) -> bool {
        !self.tokens.for_tma
    }

    fn work(&self) -> [Work; 2] {
        match &self.launchers {
            Launchers::Fp8 { gated, down } => [gated.work(), down.work()],
            Launchers::Mixed(pair) => pair.work(),
        }
    }

    unsafe fn gated(&self, on: &Sorted<'_>) -> Result<()> {
        let &Sorted { run, args, tokens, gather, work } = on;
        let (up, activated) = (operand(&args.weights.up), self.activated.operand(run)?);
        let tokens = tokens.map_or_else(|| self.tokens.operand(run), Ok)?;
        let gated = match &self.launchers {
            Launchers::Fp8 { gated, .. } => gated,
            Launchers::Mixed(pair) => {
                // SAFETY: the caller's promise.
                return unsafe { pair.gated(on, rows(tokens), rows(activated)) };
            }
        };
        let product = product(tokens, &args.weights.gate, activated.codes);
        let mut params = gated.params(&product, work[0])?;
        params.gating = Gating {
            up: TmaDescriptor::new(&up.codes, gated.b_boxes())?,
            up_scales: Scales::of(&up.scales),
            gather,
            activation: self.shape.coefficients(),
            biases: args.gate_and_up_biases(),
            out_scales: activated.scales.as_ptr(),
            out_scale_stride: Scales::of(&activated.scales).block_stride,
            power_of_two: self.shape.scale_rule() as i32,
        };
        self.add_shared_expert((gated, &mut params), run, |of| [&of.gate, &of.up])?;
        // SAFETY: the caller's promise.
        unsafe { gated.launch(run.stream, &params) }
    }

    unsafe fn down(&self, on: &Sorted<'_>, out: &Operand) -> Result<()> {
        let activated = self.activated.operand(on.run)?;
        let down = match &self.launchers {
            Launchers::Fp8 { down, .. } => down,
            // SAFETY: the caller's promise.
            Launchers::Mixed(pair) => return unsafe { pair.down(on, rows(activated), out) },
        };
        let product = product(activated, &on.args.weights.down, *out);
        let mut params = down.params(&product, on.work[1])?;
        self.add_shared_expert((down, &mut params), on.run, |of| [&of.down])?;
        // SAFETY: the caller's promise.
        unsafe { down.launch(on.run.stream, &params) }
    }
}
