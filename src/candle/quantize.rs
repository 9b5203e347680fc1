//! Turning float tensors into a layer's weights.

use candle_core::{DType as Candle, Result, Tensor};

use super::{rows, with_views};
use crate::format::{Fp8, Mx, MxLayout, ScaleBlock};
use crate::ops::layer::quantize::Quantizer;
use crate::ops::{MxQuantizeArgs, QuantizeArgs, Weight, WeightFormat};
use crate::{DType, Device, DeviceId, Error};

/// Quantizes one projection for a [`Layer`](super::Layer), on the device that it is on.
///
/// It is [`Weight::quantize`] for candle tensors, which may have any strides. Candle has no type
/// for the codes of [`WeightFormat::Int4`], so that format is refused.
pub fn quantize(x: &Tensor, format: WeightFormat) -> Result<Weight<Tensor>> {
    let (shape, home) = (x.dims(), x.device());
    let input = super::element_type("quantize", "x", x.dtype())?;
    let quantizer = Quantizer::plan(super::device(home)?, input, shape, format)?;
    let x = if rows::are_runs(x) { x.clone() } else { x.contiguous()? };

    match quantizer {
        Quantizer::Fp8(plan) => {
            let block = ScaleBlock::Tile;
            let mut codes = Tensor::zeros(shape, Candle::F8E4M3, home)?;
            let mut scales = Tensor::zeros(block.scale_shape(shape), Candle::F32, home)?;
            with_views([&x], [&mut codes, &mut scales], |queue, [x], [codes, scales]| {
                queue.run(&plan, QuantizeArgs::new(x, Fp8::new(codes, scales, block)))
            })?;
            Ok(Fp8::new(codes, scales, block).into())
        }
        Quantizer::Mx(plan) => {
            let (layout, code_type) = (MxLayout::ShuffledB, format.codes());
            let stored_as = candle_type(code_type)?;
            // `Tensor::zeros` refuses F4 and F8E8M0.
            let zeros = |dtype: DType, stored_as, shape: Vec<usize>| {
                let bytes = vec![0; dtype.bytes(shape.iter().product())];
                Tensor::from_raw_buffer(&bytes, stored_as, &shape, home)
            };
            let mut codes = zeros(code_type, stored_as, layout.code_shape(shape))?;
            let mut scales = zeros(DType::E8M0, Candle::F8E8M0, layout.scale_shape(shape))?;
            with_views([&x], [&mut codes, &mut scales], |queue, [x], [codes, scales]| {
                queue.run(&plan, MxQuantizeArgs::new(x, Mx::new(codes, scales, layout)))
            })?;
            Ok(Mx::new(codes, scales, layout).into())
        }
        Quantizer::WeightOnly(encoding, batch) => {
            let values = x.to_dtype(Candle::F32)?.flatten_all()?.to_vec1::<f32>()?;
            let stream = Device::open(DeviceId::CPU)?.stream()?;
            let made = encoding.quantize(&stream, stream.upload(&values, shape)?.view(), batch)?;
            let to_candle = |part: crate::Tensor| {
                let bytes = stream.download_bytes(part.view())?;
                Tensor::from_raw_buffer(&bytes, candle_type(part.dtype())?, part.shape(), home)
            };
            Ok(made.try_map(to_candle)?.into())
        }
    }
}

fn candle_type(dtype: DType) -> Result<Candle> {
    Ok(match dtype {
        DType::F32 => Candle::F32,
        DType::Bf16 => Candle::BF16,
        DType::E4M3 => Candle::F8E4M3,
        DType::E2M1 => Candle::F4,
        _ => Err(Error::invalid(
            "quantize",
            "format",
            "have codes that candle has a type for",
            dtype,
        ))?,
    })
}
