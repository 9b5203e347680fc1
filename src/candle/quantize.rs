//! Turning float tensors into a layer's weights.

use candle_core::{DType as Candle, Result, Tensor};

use super::{rows, with_views};
use crate::format::{Fp8, Mx, MxLayout, ScaleBlock};
use crate::ops::{MxQuantize, MxQuantizeArgs, Quantize, QuantizeArgs, Weight, WeightFormat};
use crate::{DType, Error};

const OP: &str = "quantize";

/// Quantizes one projection for a [`Layer`](super::Layer), on the device that it is on.
///
/// `weight` is BF16, F16 or F32, and `[experts, outputs, inputs]`, or `[outputs, inputs]` for the
/// shared expert. The scales are those that the checkpoint loader chooses for floats.
pub fn quantize(weight: &Tensor, format: WeightFormat) -> Result<Weight<Tensor>> {
    let (batch, rows, columns) = match *weight.dims() {
        [rows, columns] => (None, rows, columns),
        [experts, rows, columns] => (Some(experts), rows, columns),
        ref other => Err(Error::invalid(OP, "weight", "have 2 or 3 axes", other))?,
    };
    let (shape, home) = (weight.dims(), weight.device());
    let (device, input) =
        (super::device(home)?, super::element_type(OP, "weight", weight.dtype())?);
    let readable = || if rows::are_runs(weight) { Ok(weight.clone()) } else { weight.contiguous() };

    match format {
        WeightFormat::Fp8 => {
            let block = ScaleBlock::Tile;
            let op = Quantize::new(rows, columns, block).input(input);
            let plan = device.plan(batch.map_or(op, |experts| op.batch(experts)))?;
            let mut codes = Tensor::zeros(shape, Candle::F8E4M3, home)?;
            let mut scales = Tensor::zeros(block.scale_shape(shape), Candle::F32, home)?;
            with_views(
                [&readable()?],
                [&mut codes, &mut scales],
                |queue, [x], [codes, scales]| {
                    queue.run(&plan, QuantizeArgs::new(x, Fp8::new(codes, scales, block)))
                },
            )?;
            Ok(Fp8::new(codes, scales, block).into())
        }
        WeightFormat::Mxfp8 | WeightFormat::Mxfp4 => {
            let (layout, code_type) = (MxLayout::ShuffledB, format.codes());
            let stored_as = if code_type == DType::E2M1 { Candle::F4 } else { Candle::F8E4M3 };
            let rule = format.mx_scale_rule();
            let op =
                MxQuantize::new(code_type, rows, columns).input(input).layout(layout).rule(rule);
            let plan = device.plan(batch.map_or(op, |experts| op.batch(experts)))?;
            // `Tensor::zeros` refuses F4 and F8E8M0.
            let zeros = |dtype: DType, stored_as, shape: Vec<usize>| {
                let bytes = vec![0; dtype.bytes(shape.iter().product())];
                Tensor::from_raw_buffer(&bytes, stored_as, &shape, home)
            };
            let mut codes = zeros(code_type, stored_as, layout.code_shape(shape))?;
            let mut scales = zeros(DType::E8M0, Candle::F8E8M0, layout.scale_shape(shape))?;
            with_views(
                [&readable()?],
                [&mut codes, &mut scales],
                |queue, [x], [codes, scales]| {
                    queue.run(&plan, MxQuantizeArgs::new(x, Mx::new(codes, scales, layout)))
                },
            )?;
            Ok(Mx::new(codes, scales, layout).into())
        }
    }
}
