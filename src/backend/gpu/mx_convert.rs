//! Plans `mx_convert.cu`.

use std::sync::Arc;

use super::params::mx_convert::*;
use super::params::rows::Matrices;
use super::rows::{TileShape, TiledKernel};
use super::{Entry, GpuDriver};
use crate::backend::{Kernel, Planning};
use crate::format::{MX_BLOCK, Mx, mx_block};
use crate::ops::batch::Batch;
use crate::ops::mx::quantize::BoundConversion;
use crate::ops::mx::shuffle::BoundShuffle;
use crate::ops::mx::{MxSpec, Plane};
use crate::ops::{MxDequantize, MxQuantize, MxShuffle};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result, Stream};

const MODULE: &str = "mx_convert";
const TILE: TileShape = TileShape::Wave(MX_TILE_ROWS, MX_TILE_COLUMNS);

pub(super) struct MxConvertKernel {
    kernel: TiledKernel<MxConvertParams>,
    spec: MxSpec,
    scale_offset: u32,
}

pub(super) fn plan_quantize(
    driver: &Arc<dyn GpuDriver>,
    op: &MxQuantize,
    planning: &Planning<'_>,
) -> Result<MxConvertKernel> {
    let (names, batch) = ([MODULE, MxQuantize::NAME], padded(&op.out));
    let kernel = TiledKernel::new::<MxQuantize>(driver, planning, names, op.input, batch, TILE)?;
    let scale_offset = mx_block::scale_offset(op.out.codes, op.rule);
    Ok(MxConvertKernel { kernel, spec: op.out, scale_offset })
}

pub(super) fn plan_dequantize(
    driver: &Arc<dyn GpuDriver>,
    op: &MxDequantize,
    planning: &Planning<'_>,
) -> Result<MxConvertKernel> {
    let (names, batch) = ([MODULE, MxDequantize::NAME], op.x.batch());
    let kernel = TiledKernel::new::<MxDequantize>(driver, planning, names, op.output, batch, TILE)?;
    Ok(MxConvertKernel { kernel, spec: op.x, scale_offset: 0 })
}

pub(super) fn plan_shuffle(
    driver: &Arc<dyn GpuDriver>,
    op: &MxShuffle,
    planning: &Planning<'_>,
) -> Result<MxShuffleKernel> {
    // Codes are always aligned, so there is only one kernel.
    let load = |_| Entry::load(driver, MODULE, MxShuffle::NAME);
    let kernel = TiledKernel::with_entries::<MxShuffle>(load, planning, padded(&op.out()), TILE)?;
    Ok(MxShuffleKernel(MxConvertKernel { kernel, spec: op.x, scale_offset: 0 }))
}

/// What the scales cover, which have at least as much padding as the codes.
fn padded(spec: &MxSpec) -> Batch {
    let [rows, blocks] = spec.layout.scale_matrix([spec.rows, spec.k]);
    Batch { matrices: spec.matrices, rows, columns: blocks * MX_BLOCK }
}

impl MxPlane {
    pub fn of(of: &Plane) -> Self {
        Self {
            address: of.locate(0, 0, 0),
            matrix_stride: of.matrix_stride as i64,
            row_stride: of.row_stride as i64,
            rows: of.rows as i32,
            tile_rows: of.tile.rows as i32,
            tile_bytes: of.tile.bytes as i32,
        }
    }
}

impl MxConvertKernel {
    /// A kernel with only one MX operand ignores the other.
    ///
    /// # Safety
    /// The operands came from `bind` of the planned descriptor on this stream.
    unsafe fn launch(
        &self,
        stream: &Stream,
        [from, to]: [&Mx<Plane>; 2],
        floats: Option<&Operand>,
        counts: Option<&Operand>,
    ) -> Result<()> {
        let floats = Matrices::optional(floats);
        let params = |tiling| MxConvertParams {
            tiling,
            rows: self.spec.rows as i32,
            columns: self.spec.k as i32,
            fp4: (self.spec.codes == DType::E2M1).into(),
            scale_offset: self.scale_offset,
            floats,
            from_codes: MxPlane::of(&from.codes),
            from_scales: MxPlane::of(&from.scales),
            to_codes: MxPlane::of(&to.codes),
            to_scales: MxPlane::of(&to.scales),
        };
        // SAFETY: the caller's promise. Only the output is accessed in its padding, which the
        // planned batch covers exactly.
        unsafe { self.kernel.launch(stream, counts, &[floats], params) }
    }
}

impl<O: Op + Checked<Bound = BoundConversion>> Kernel<O> for MxConvertKernel {
    unsafe fn enqueue(&self, stream: &Stream, args: &BoundConversion, _: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch(stream, [&args.mx; 2], Some(&args.floats), args.counts.as_ref()) }
    }
}

pub(super) struct MxShuffleKernel(MxConvertKernel);

impl Kernel<MxShuffle> for MxShuffleKernel {
    unsafe fn enqueue(&self, stream: &Stream, args: &BoundShuffle, _: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(stream, [&args.x, &args.out], None, None) }
    }
}
