//! The two GEMMs of experts by the mixed-input GEMM, and their inputs in its decoders' order.

use super::sort_quantize::{ExpertGemms, Sorted};
use crate::backend::ALLOCATION_ALIGNMENT;
use crate::backend::cuda::planners::Nvidia;
use crate::backend::cuda::planners::gemm::mixed_launcher::{MixedLauncher, Weights};
use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::cuda::planners::variants::{Codes, Math, MixedVariant};
use crate::backend::layer::{Buffer, ExpertsShape, Parts, Run};
use crate::format::{Fp8Scales, MX_STEP, Mx};
use crate::ops::mx::Plane;
use crate::ops::{MoeLayer, Weight};
use crate::tensor::Operand;
use crate::{DType, Result};

pub struct MixedGemms {
    variant: &'static MixedVariant,
    pair: MixedPair,
    tokens: Input,
    activated: Input,
}

/// The rows that a GEMM multiplies, padded and ordered as it reads them.
struct Input {
    values: Buffer,
    /// FP8's scales, and the strides of a row and of a block in them.
    scales: Option<(Buffer, [usize; 2])>,
}

impl Input {
    fn bytes(fp8: bool, [rows, k]: [usize; 2]) -> usize {
        let block_bytes = if fp8 { MX_STEP + size_of::<f32>() } else { 2 * MX_STEP };
        let bytes = rows.saturating_mul(k.div_ceil(MX_STEP) * block_bytes);
        bytes.checked_next_multiple_of(ALLOCATION_ALIGNMENT).unwrap_or(usize::MAX)
    }

    /// It takes [`Input::bytes`] of `memory`, from `offset` on.
    fn new(
        variant: &MixedVariant,
        [rows, k]: [usize; 2],
        memory: Buffer,
        offset: usize,
    ) -> Result<Self> {
        let blocks = k.div_ceil(MX_STEP);
        let dtype = if variant.math == Math::Bf16 { DType::Bf16 } else { DType::E4M3 };
        let values = memory.reused_as(offset, dtype, &[rows, blocks * MX_STEP])?;
        let scales = || memory.reused_as(offset + values.bytes(), DType::F32, &[rows * blocks]);
        // Gathered rows lie apart, so each keeps its own scales together.
        let strides = if variant.gathers() { [blocks, 1] } else { [1, rows] };
        let scales = (dtype == DType::E4M3).then(scales).transpose()?;
        Ok(Self { values, scales: scales.map(|scales| (scales, strides)) })
    }

    fn rows(&self, run: &Run<'_>) -> (Operand, Scales) {
        (run.at(&self.values).with_rank(3), self.scales(run))
    }

    fn scales(&self, run: &Run<'_>) -> Scales {
        self.scales.as_ref().map_or(Scales::NONE, |(scales, strides)| {
            let [row_stride, block_stride] = strides.map(|stride| stride as i64);
            Scales { first: run.at(scales).as_ptr(), group_stride: 0, row_stride, block_stride }
        })
    }
}

impl MixedGemms {
    pub fn plan(
        nvidia: &Nvidia,
        shape: &ExpertsShape,
        [gated, down]: [&'static MixedVariant; 2],
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let [first, second] = shape.problems();
        let sizes = |gathers| {
            [
                [if gathers { shape.layer.tokens } else { shape.all_rows() }, first.k],
                [shape.all_rows(), second.k],
            ]
        };
        let bytes = |fp8, gathers| sizes(gathers).map(|size| Input::bytes(fp8, size));
        // There is room for any variant, so the workspace's size does not jump with the choice.
        let may_fold = gated.codes == Codes::Mxfp4;
        let most = [bytes(false, true), bytes(may_fold, !may_fold)];
        let [one, other] = most.map(|[tokens, activated]| tokens.saturating_add(activated));
        let memory = parts.buffer(DType::U8, &[one.max(other)])?;
        let [tokens, activated] = sizes(gated.gathers());
        Ok(Self {
            variant: gated,
            pair: MixedPair::plan(nvidia, shape, [gated, down], parts)?,
            tokens: Input::new(gated, tokens, memory, 0)?,
            activated: Input::new(
                down,
                activated,
                memory,
                Input::bytes(gated.math != Math::Bf16, tokens),
            )?,
        })
    }
}

fn planes(weight: &Weight<Operand>) -> Weights {
    match weight {
        Weight::Mx(mx) => {
            let codes = Plane::of(&mx.codes, mx.layout.code_tile());
            Weights::Mx(Mx::new(codes, Plane::of(&mx.scales, mx.layout.scale_tile()), mx.layout))
        }
        Weight::WeightOnly(plain) => Weights::WeightOnly(*plain),
        Weight::Fp8(fp8) => Weights::Fp8(*fp8),
    }
}

impl ExpertGemms for MixedGemms {
    fn inputs(&self) -> [&Buffer; 2] {
        [&self.tokens.values, &self.activated.values]
    }

    fn token_scales(&self, run: &Run<'_>) -> Result<Scales> {
        Ok(self.tokens.scales(run))
    }

    fn token_kernel(&self) -> &'static str {
        match (self.variant.math, self.variant.codes) {
            (Math::Fp8, _) => unreachable!("`Fp8Gemms` runs those"),
            (Math::Folded, _) => "nv_sort_quantize_folded",
            (Math::Bf16, Codes::Fp8) => "nv_sort_quantize_expanded",
            (Math::Bf16, Codes::Mxfp4 | Codes::Mxfp8) => "nv_sort_quantize_mx",
            (Math::Bf16, Codes::Bf16 | Codes::Fp8Row | Codes::Nvfp4 | Codes::Int4) => {
                "nv_sort_quantize_bf16"
            }
        }
    }

    fn gathers(&self) -> bool {
        self.variant.gathers()
    }

    fn work(&self) -> [Work; 2] {
        self.pair.work()
    }

    unsafe fn gated(&self, on: &Sorted<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.pair.gated(on, self.tokens.rows(on.run), self.activated.rows(on.run)) }
    }

    unsafe fn down(&self, on: &Sorted<'_>, out: &Operand) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.pair.down(on, self.activated.rows(on.run), out) }
    }
}

/// The launches of the two GEMMs. They take rows of values with their scales, if those are FP8.
pub struct MixedPair {
    shape: ExpertsShape,
    gated: MixedLauncher,
    down: MixedLauncher,
}

impl MixedPair {
    pub fn plan(
        nvidia: &Nvidia,
        shape: &ExpertsShape,
        [gated, down]: [&'static MixedVariant; 2],
        parts: &Parts<'_>,
    ) -> Result<Self> {
        let [first, second] = shape.problems();
        Ok(Self {
            shape: *shape,
            gated: MixedLauncher::new::<MoeLayer>(nvidia, &first, gated, parts.planning)?,
            down: MixedLauncher::new::<MoeLayer>(nvidia, &second, down, parts.planning)?,
        })
    }

    pub fn work(&self) -> [Work; 2] {
        [self.gated.work(), self.down.work()]
    }

    /// # Safety
    /// As for [`ExpertGemms::gated`], and the rows have the planned shapes.
    pub unsafe fn gated(
        &self,
        &Sorted { run, args, gather, work, .. }: &Sorted<'_>,
        (tokens, token_scales): (Operand, Scales),
        (activated, out_scales): (Operand, Scales),
    ) -> Result<()> {
        let weights = [&args.weights.gate, &args.weights.up].map(planes);
        let shared = self.shape.joined(run).map(|of| [&of.gate, &of.up].map(planes));
        let shared = shared.as_ref().map(|both| both.each_ref());
        let mut params =
            self.gated.params(&tokens, weights.each_ref(), shared, &activated, work[0])?;
        (params.gather, params.b[0].biases) = (gather, args.gate_and_up_biases());
        params.a_factors = token_scales;
        params.out_scales = out_scales.first.cast_mut();
        params.out_scale_stride = out_scales.block_stride;
        params.power_of_two =
            (self.shape.layer.config.input_scales == Fp8Scales::PowerOfTwo).into();
        params.activation = self.shape.coefficients();
        // SAFETY: the caller's promise.
        unsafe { self.gated.launch(run.stream, &params) }
    }

    /// # Safety
    /// As for [`MixedPair::gated`].
    pub unsafe fn down(
        &self,
        on: &Sorted<'_>,
        (a, a_factors): (Operand, Scales),
        out: &Operand,
    ) -> Result<()> {
        let b = planes(&on.args.weights.down);
        let shared = self.shape.joined(on.run).map(|of| planes(&of.down));
        let params =
            self.down.params(&a, [&b; 2], shared.as_ref().map(|b| [b; 2]), out, on.work[1])?;
        // SAFETY: the caller's promise.
        unsafe { self.down.launch(on.run.stream, &MixedGemmParams { a_factors, ..params }) }
    }
}
