//! Plans `combine.cu`.

use std::sync::Arc;

use super::GpuDriver;
use super::params::combine::*;
use super::params::rows::Matrices;
use super::rows::{TileShape, TiledKernel, pointer};
use crate::backend::{Kernel, Planning};
use crate::ops::Combine;
use crate::ops::batch::Batch;
use crate::ops::combine::BoundCombine;
use crate::{Result, Stream};

pub(super) struct CombineKernel {
    op: Combine,
    plain: TiledKernel<CombineParams>,
    biased: TiledKernel<CombineParams>,
}

pub(super) fn plan(
    driver: &Arc<dyn GpuDriver>,
    op: &Combine,
    planning: &Planning<'_>,
) -> Result<CombineKernel> {
    let (batch, shape) = (Batch::new(op.tokens, op.hidden), TileShape::Wave(1, COMBINE_COLUMNS));
    let load = |name| {
        TiledKernel::new::<Combine>(driver, planning, ["combine", name], op.dtype, batch, shape)
    };
    Ok(CombineKernel { op: *op, plain: load("combine_plain")?, biased: load("combine_biased")? })
}

impl Kernel<Combine> for CombineKernel {
    unsafe fn enqueue(&self, stream: &Stream, args: &BoundCombine, _: usize) -> Result<()> {
        let (rows, out) = (Matrices::of(&args.rows), Matrices::of(&args.out));
        let addend = Matrices::optional(args.addend.as_ref());
        let (bias, row_experts) = args.bias.as_ref().map(|[bias, ids]| (bias, ids)).unzip();
        let params = |tiling| CombineParams {
            tiling,
            rows,
            addend,
            bias: Matrices::optional(bias),
            out,
            slot_rows: args.slot_rows.as_ptr(),
            weights: args.weights.as_ptr(),
            row_experts: pointer(row_experts),
            addend_weights: pointer(args.addend_weights.as_ref()),
            top_k: self.op.top_k as i32,
            capacity: self.op.capacity as i32,
            experts: bias.map_or(0, |bias| bias.shape()[0] as i32),
        };
        let kernel = if bias.is_some() { &self.biased } else { &self.plain };
        // SAFETY: `bind` checked every operand, and the kernel bounds the rows and experts it reads.
        unsafe { kernel.launch(stream, None, &[rows, addend, out], params) }
    }
}
