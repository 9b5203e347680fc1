//! FP8 input. Block-FP8 experts copy its codes where they would have put their own. For every other
//! reader it is dequantized into the output, on which the layer then runs in place.

use super::experts::ExpertsShape;
use super::parts::Parts;
use super::run::{LayerKernel, Run};
use super::timeline::Cost;
use crate::format::{Fp8, Fp8Operand, ScaleBlock};
use crate::ops::layer::{CopyFp8, CopyFp8Args, Routes};
use crate::ops::{Dequantize, DequantizeArgs, MoeLayer};
use crate::tensor::Operand;
use crate::{Op, Plan, Result, ViewMut};

/// Puts the dequantization before a candidate, in the runs that need it.
pub(super) fn with_floats(
    op: &MoeLayer,
    kernel: LayerKernel,
    parts: &mut Parts<'_>,
) -> Result<LayerKernel> {
    let shape @ [matrices, rows, hidden] = op.state_shape();
    let dequantize = Dequantize::new(rows, hidden, ScaleBlock::Row).batch(matrices);
    let dequantize = parts.plan(dequantize.output(op.dtype))?;
    let mut experts =
        [Some(ExpertsShape::routed(op)), ExpertsShape::shared(op)].into_iter().flatten();
    let always = op.config.has_shared_gate() || !experts.all(|shape| shape.takes_codes());
    Ok(Box::new(move |run| {
        if always || matches!(run.args.routes, Routes::Router | Routes::Ids(_)) {
            let (from, out) = (input(run), &run.args.out);
            let strides = [rows * out.strides()[0], out.strides()[0], 1];
            let to = Operand::strided(MoeLayer::NAME, out.address, out.dtype, &shape, &strides)?;
            let from = Fp8::new(run.view(&from.codes), run.view(&from.scales), from.block);
            run.part(&dequantize, DequantizeArgs::new(from, ViewMut(run.view(&to))))?;
            let cost = Cost::default().plus_bytes(to.len() + to.bytes());
            run.timeline.end("dequantize input", None, cost)?;
        }
        kernel(run)
    }))
}

fn input(run: &Run<'_>) -> Fp8Operand {
    run.args.fp8.expect("`bind` matched it with the descriptor")
}

/// What experts that [take the codes](ExpertsShape::takes_codes) run in place of quantizing.
pub(crate) struct CodeCopy(Plan<CopyFp8>);

impl CodeCopy {
    pub fn plan(shape: &ExpertsShape, parts: &mut Parts<'_>) -> Result<Option<Self>> {
        shape.takes_codes().then(|| parts.plan(CopyFp8).map(Self)).transpose()
    }

    /// Writes a row of `to` for each token, or with `slot_rows` for each slot.
    pub fn to_rows(&self, run: &Run<'_>, to: Fp8Operand, slot_rows: Option<Operand>) -> Result<()> {
        let to = Fp8::new(to.codes.with_rank(3), to.scales.with_rank(3), to.block);
        run.part(&self.0, CopyFp8Args { from: input(run), to, slot_rows, swizzled: false })
    }

    /// `codes` is `[blocks, rows, 128]` in TMA's swizzle, and `scales` is `[blocks, rows]`.
    #[cfg(feature = "cuda")]
    pub fn to_tiles(&self, run: &Run<'_>, codes: Operand, scales: Operand) -> Result<()> {
        let to = Fp8::new(codes, scales.matrices(true), ScaleBlock::Row);
        run.part(&self.0, CopyFp8Args { from: input(run), to, slot_rows: None, swizzled: true })
    }
}
