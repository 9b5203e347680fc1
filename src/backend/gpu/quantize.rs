//! Plans `quantize.cu`.

use std::sync::Arc;

use super::GpuDriver;
use super::params::quantize::*;
use super::params::rows::Matrices;
use super::rows::{TileShape, TiledKernel};
use crate::backend::{Kernel, Planning};
use crate::format::{Fp8Scales, ScaleBlock};
use crate::ops::quantize::{BoundConversion, Conversion};
use crate::ops::{Dequantize, Quantize};
use crate::plan::Checked;
use crate::{Op, Result, Stream};

const FEW_ROWS: TileShape = TileShape::Wave(CONVERSION_ROWS, SCALE_BLOCK);
const SQUARE: TileShape = TileShape::Block(SCALE_BLOCK, SCALE_BLOCK);

pub(super) struct ConversionKernel {
    name: &'static str,
    kernel: TiledKernel<ConversionParams>,
    power_of_two: bool,
}

pub(super) fn plan_quantize(
    driver: &Arc<dyn GpuDriver>,
    op: &Quantize,
    planning: &Planning<'_>,
) -> Result<ConversionKernel> {
    let Conversion { batch, block, dtype } = op.conversion;
    let (name, shape) = match block {
        ScaleBlock::Row => ("quantize_row", FEW_ROWS),
        ScaleBlock::Column => ("quantize_column", SQUARE),
        ScaleBlock::Tile => ("quantize_tile", SQUARE),
    };
    let kernel =
        TiledKernel::new::<Quantize>(driver, planning, ["quantize", name], dtype, batch, shape)?;
    Ok(ConversionKernel { name, kernel, power_of_two: op.scales == Fp8Scales::PowerOfTwo })
}

pub(super) fn plan_dequantize(
    driver: &Arc<dyn GpuDriver>,
    op: &Dequantize,
    planning: &Planning<'_>,
) -> Result<ConversionKernel> {
    let (Conversion { batch, dtype, .. }, name) = (op.0, "dequantize");
    let names = ["quantize", name];
    let kernel = TiledKernel::new::<Dequantize>(driver, planning, names, dtype, batch, FEW_ROWS)?;
    Ok(ConversionKernel { name, kernel, power_of_two: false })
}

impl<O: Op + Checked<Bound = BoundConversion>> Kernel<O> for ConversionKernel {
    fn name(&self) -> &str {
        self.name
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &BoundConversion, _: usize) -> Result<()> {
        let (floats, codes) = (Matrices::of(&args.floats), Matrices::of(&args.fp8.codes));
        let params = |tiling| ConversionParams {
            tiling,
            floats,
            codes,
            scales: args.fp8.scales.as_ptr(),
            scale_strides: std::array::from_fn(|axis| args.fp8.scales.strides()[axis] as i64),
            block_shifts: args.fp8.block.extent().map(|extent| extent.ilog2() as i32),
            power_of_two: self.power_of_two.into(),
        };
        // SAFETY: `bind` checked the floats, codes, scales and counts against the planned batch.
        unsafe { self.kernel.launch(stream, args.valid_rows.as_ref(), &[floats, codes], params) }
    }
}
