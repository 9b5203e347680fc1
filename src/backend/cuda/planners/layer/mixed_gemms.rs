//! The two GEMMs of experts by the mixed-input GEMM, and their inputs in its decoders' order.

use super::mixed_pair::MixedPair;
use super::sort_quantize::{ExpertGemms, Sorted};
use crate::backend::ALLOCATION_ALIGNMENT;
use crate::backend::cuda::planners::Nvidia;
use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::cuda::planners::variants::{Codes, Math, MixedVariant};
use crate::backend::layer::{Buffer, ExpertsShape, Parts, Run};
use crate::format::MX_STEP;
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
