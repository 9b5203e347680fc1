//! Launches the experts' two GEMMs as mixed-input GEMMs.

use super::fp8_gemms::Fp8Pair;
use super::sort_quantize::Sorted;
use crate::Result;
use crate::backend::cuda::planners::Nvidia;
use crate::backend::cuda::planners::gemm::mixed_launcher::{MixedLauncher, Weights};
use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::cuda::planners::variants::MixedVariant;
use crate::backend::layer::{ExpertsShape, Parts};
use crate::format::{Fp8Operand, Fp8Scales, Mx};
use crate::ops::mx::Plane;
use crate::ops::{MoeLayer, Weight};
use crate::tensor::Operand;

/// It takes rows of values with their scales, if those are FP8.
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
    /// As for [`Fp8Pair::gated`].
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
    /// As for [`Fp8Pair::down`].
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

fn rows(of: Fp8Operand) -> (Operand, Scales) {
    (of.codes, Scales::of(&of.scales))
}

impl Fp8Pair for MixedPair {
    fn work(&self) -> [Work; 2] {
        self.work()
    }

    unsafe fn gated(&self, on: &Sorted<'_>, tokens: Fp8Operand, out: Fp8Operand) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.gated(on, rows(tokens), rows(out)) }
    }

    unsafe fn down(&self, on: &Sorted<'_>, activated: Fp8Operand, out: &Operand) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.down(on, rows(activated), out) }
    }
}
