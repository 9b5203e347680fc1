//! The two GEMMs of experts whose weights, tokens and activations are all block FP8.

use super::sort_quantize::{ExpertGemms, Sorted};
use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::layer::{Buffer, ExpertsShape, Parts, Run};
use crate::format::{BLOCK, Fp8, Fp8Operand, ScaleBlock};
use crate::tensor::Operand;
use crate::{DType, Result};

pub struct Fp8Gemms {
    shape: ExpertsShape,
    pair: Box<dyn Fp8Pair>,
    tokens: Quantized,
    activated: Quantized,
}

/// The launches of the two GEMMs, by any kernels that read block FP8.
pub trait Fp8Pair: Send + Sync {
    fn work(&self) -> [Work; 2];

    /// # Safety
    /// As for [`ExpertGemms::gated`], and the rows have the planned shapes.
    unsafe fn gated(&self, on: &Sorted<'_>, tokens: Fp8Operand, out: Fp8Operand) -> Result<()>;

    /// # Safety
    /// As for [`Fp8Pair::gated`].
    unsafe fn down(&self, on: &Sorted<'_>, activated: Fp8Operand, out: &Operand) -> Result<()>;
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
    /// `gathers` is of the gated GEMM.
    pub fn plan(
        shape: &ExpertsShape,
        pair: Box<dyn Fp8Pair>,
        gathers: bool,
        results: Buffer,
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let ([first, _], rows) = (shape.problems(), shape.all_rows());
        let permutes = !gathers;
        let input = [if permutes { rows } else { shape.layer.tokens.min(rows) }, first.k];
        // While the first GEMM still reads its input, the second writes only the first half of its results.
        let tokens = results.reused_as(results.bytes() / 2, DType::E4M3, &input)?;
        let activated = parts.buffer(DType::E4M3, &[rows, first.n])?;
        Ok(Self {
            shape: *shape,
            pair,
            tokens: Quantized::new(tokens, input, permutes, parts)?,
            activated: Quantized::new(activated, [rows, first.n], true, parts)?,
        })
    }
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
        self.pair.work()
    }

    unsafe fn gated(&self, on: &Sorted<'_>) -> Result<()> {
        let tokens = on.tokens.map_or_else(|| self.tokens.operand(on.run), Ok)?;
        // SAFETY: the caller's promise; `plan` sized the rows.
        unsafe { self.pair.gated(on, tokens, self.activated.operand(on.run)?) }
    }

    unsafe fn down(&self, on: &Sorted<'_>, out: &Operand) -> Result<()> {
        // SAFETY: the caller's promise; `plan` sized the rows.
        unsafe { self.pair.down(on, self.activated.operand(on.run)?, out) }
    }
}
