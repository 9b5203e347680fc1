//! Turns stored matrices into a weight format: by copying where they are in it, else by quantizing.

use safetensors::Dtype;

use super::layout::Expert;
use super::matrix::{Bytes, Codes, MX_RUN, Matrix, TILE, grid};
use crate::format::{Fp8, Fp8Scales, Mx, MxLayout, MxScaleRule, ScaleBlock};
use crate::ops::{MxQuantize, MxQuantizeArgs, Quantize, QuantizeArgs, WeightFormat};
use crate::{DType, Device, Result, Stream, Tensor};

/// Matrices are read in bands of about this many elements, which bounds the host memory in use.
const BAND_ELEMENTS: usize = 1 << 23;

/// The row-major arrays of a weight format.
#[derive(Clone, Copy)]
pub(super) struct Encoding {
    pub codes: Codes,
    pub code_type: DType,
    pub scale_type: DType,
    pub block: [usize; 2],
}

impl Encoding {
    pub fn of(format: WeightFormat) -> Self {
        let (codes, code_type, scale_type, block) = match format {
            WeightFormat::Fp8 => (Codes::E4M3, DType::E4M3, DType::F32, TILE),
            WeightFormat::Mxfp8 => (Codes::E4M3, DType::E4M3, DType::E8M0, MX_RUN),
            WeightFormat::Mxfp4 => (Codes::E2M1, DType::E2M1, DType::E8M0, MX_RUN),
        };
        Self { codes, code_type, scale_type, block }
    }

    pub fn scale_shape(self, extent: [usize; 2]) -> [usize; 2] {
        grid(extent, self.block)
    }

    /// Whether the matrix's own codes serve, with its scales repeated or widened at most.
    fn holds(self, matrix: &Matrix) -> bool {
        matrix.codes() == self.codes
            && matrix.scales_are_constant_over(self.block)
            && (self.scale_type == DType::F32 || matrix.has_exponent_scales())
    }
}

/// The format for experts that the caller has chosen none for.
pub(super) fn stored_format(experts: &[Expert], _: Device) -> Result<WeightFormat> {
    let _ = experts;
    Ok(WeightFormat::Fp8)
}

/// The codes and the scales of some rows, as bytes.
pub(super) struct Band {
    pub codes: Bytes,
    pub scales: Vec<u8>,
}

pub(super) struct Encoder<'a> {
    stream: &'a Stream,
    fp8_scales: Fp8Scales,
    done: u64,
    total: u64,
    progress: &'a dyn Fn(u64, u64),
}

impl<'a> Encoder<'a> {
    pub fn new(
        stream: &'a Stream,
        fp8_scales: Fp8Scales,
        total: u64,
        progress: &'a dyn Fn(u64, u64),
    ) -> Self {
        progress(0, total);
        Self { stream, fp8_scales, done: 0, total, progress }
    }

    /// Hands `append` the matrix's bands in order.
    pub fn encode(
        &mut self,
        matrix: &Matrix,
        format: WeightFormat,
        mut append: impl FnMut(Band) -> Result<()>,
    ) -> Result<()> {
        let ([rows, columns], encoding) = (matrix.extent(), Encoding::of(format));
        let height = (BAND_ELEMENTS / columns).max(1).next_multiple_of(TILE[0]);
        for first in (0..rows).step_by(height) {
            let band = matrix.narrow(first..rows.min(first + height));
            append(match encoding.holds(matrix) {
                true => copy(&band, encoding)?,
                false => self.quantize(&band, format)?,
            })?;
            self.done += band.stored_bytes();
            (self.progress)(self.done, self.total);
        }
        Ok(())
    }

    fn quantize(&self, matrix: &Matrix, format: WeightFormat) -> Result<Band> {
        let (stream, extent @ [rows, columns]) = (self.stream, matrix.extent());
        let input = match matrix.codes() {
            Codes::Float(dtype) => upload_floats(stream, &matrix.bytes()?, dtype, &extent)?,
            _ => stream.upload(&matrix.values()?, &extent)?,
        };
        let (codes, scales) = match format {
            WeightFormat::Fp8 => {
                // Under a power of two, codes that had such a scale mostly keep their exact values.
                let rule = match matrix.has_exponent_scales() {
                    true => Fp8Scales::PowerOfTwo,
                    false => self.fp8_scales,
                };
                let op = Quantize::new(rows, columns, ScaleBlock::Tile).input(input.dtype());
                let plan = stream.device().plan(op.scales(rule))?;
                let mut out = Fp8::zeros(stream, &extent, ScaleBlock::Tile)?;
                let args = QuantizeArgs::new(input.view(), out.view_mut());
                plan.run(stream, args, stream.workspace(plan.workspace_bytes())?.view_mut())?;
                (out.codes, out.scales)
            }
            WeightFormat::Mxfp8 | WeightFormat::Mxfp4 => {
                // With only eight magnitudes, clipping the largest a little costs less than halving all.
                let rule = match format {
                    WeightFormat::Mxfp4 => MxScaleRule::Even,
                    _ => MxScaleRule::RoundUp,
                };
                let op = MxQuantize::new(input.dtype(), format.codes(), rows, columns).rule(rule);
                let mut out = Mx::zeros(stream, format.codes(), &extent, MxLayout::RowMajor)?;
                let args = MxQuantizeArgs::new(input.view(), out.view_mut());
                stream.device().plan(op)?.run(stream, args, None)?;
                (out.codes, out.scales)
            }
        };
        let codes = Bytes::Owned(stream.download_bytes(codes.view())?);
        Ok(Band { codes, scales: stream.download_bytes(scales.view())? })
    }
}

fn copy(matrix: &Matrix, encoding: Encoding) -> Result<Band> {
    let scales = matrix.scales(encoding.block)?;
    let scales = match encoding.scale_type {
        DType::F32 => bytemuck::cast_slice(&scales).to_vec(),
        _ => scales.iter().map(|scale| (scale.to_bits() >> 23) as u8).collect(),
    };
    Ok(Band { codes: matrix.bytes()?, scales })
}

/// `dtype` is one of [`FLOATS`](super::matrix::FLOATS).
pub(super) fn upload_floats(
    stream: &Stream,
    bytes: &[u8],
    dtype: Dtype,
    shape: &[usize],
) -> Result<Tensor> {
    let dtype = match dtype {
        Dtype::BF16 => DType::Bf16,
        Dtype::F16 => DType::F16,
        _ => DType::F32,
    };
    stream.upload_bytes(bytes, dtype, shape)
}
