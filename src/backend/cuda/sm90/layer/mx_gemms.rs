//! The two GEMMs of experts with MX weights. The activation stays in BF16, which the second reads.

use super::sort_quantize::{ExpertGemms, Sorted};
use crate::backend::cuda::sm90::Hopper;
use crate::backend::cuda::sm90::gemm::mx_launcher::MxLauncher;
use crate::backend::cuda::sm90::params::gemm::*;
use crate::backend::cuda::sm90::variants::MxVariant;
use crate::backend::layer::{Buffer, ExpertsShape, Parts, Run};
use crate::format::{MX_STEP, Mx};
use crate::ops::mx::Plane;
use crate::ops::{MoeLayer, Weight};
use crate::tensor::Operand;
use crate::{DType, Result};

pub struct MxGemms {
    shape: ExpertsShape,
    gated: MxLauncher,
    down: MxLauncher,
    /// These two are padded and ordered as the kernel reads them.
    tokens: Buffer,
    activated: Buffer,
}

impl MxGemms {
    pub fn plan(
        hopper: &Hopper,
        shape: &ExpertsShape,
        [gated, down]: [&'static MxVariant; 2],
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let ([first, second], padded) = (shape.problems(), |k: usize| k.next_multiple_of(MX_STEP));
        Ok(Self {
            shape: *shape,
            gated: MxLauncher::new::<MoeLayer>(hopper, &first, gated, parts.planning)?,
            down: MxLauncher::new::<MoeLayer>(hopper, &second, down, parts.planning)?,
            tokens: parts.buffer(DType::Bf16, &[shape.layer.tokens, padded(first.k)])?,
            activated: parts.buffer(DType::Bf16, &[shape.rows, padded(second.k)])?,
        })
    }
}

fn planes(weight: &Weight<Operand>) -> Mx<Plane> {
    let Weight::Mx(mx) = weight else { unreachable!("`bind` checked the planned format") };
    let codes = Plane::of(&mx.codes, mx.layout.code_tile());
    Mx::new(codes, Plane::of(&mx.scales, mx.layout.scale_tile()), mx.layout)
}

impl ExpertGemms for MxGemms {
    fn inputs(&self) -> [&Buffer; 2] {
        [&self.tokens, &self.activated]
    }

    fn token_scales(&self, _: &Run<'_>) -> Result<Scales> {
        Ok(Scales::NONE)
    }

    fn gathers(&self) -> bool {
        true
    }

    fn work(&self) -> [Work; 2] {
        [self.gated.work(), self.down.work()]
    }

    unsafe fn gated(&self, &Sorted { run, args, gather, work, .. }: &Sorted<'_>) -> Result<()> {
        let [tokens, activated] = self.inputs().map(|buffer| run.at(buffer).with_rank(3));
        let weights = [&args.weights.gate, &args.weights.up].map(planes);
        let mut params = self.gated.params(&tokens, weights.each_ref(), &activated, work[0])?;
        (params.gather, params.biases) = (gather, args.gate_and_up_biases());
        params.activation = self.shape.activation();
        // SAFETY: the caller's promise.
        unsafe { self.gated.launch(run.stream, &params) }
    }

    unsafe fn down(&self, on: &Sorted<'_>, out: &Operand) -> Result<()> {
        let (a, b) = (on.run.at(&self.activated).with_rank(3), planes(&on.args.weights.down));
        // SAFETY: the caller's promise.
        unsafe { self.down.launch(on.run.stream, &self.down.params(&a, [&b; 2], out, on.work[1])?) }
    }
}
