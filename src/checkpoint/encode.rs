//! Turns stored matrices into a weight format: by copying where they are in it, else by quantizing.

use super::matrix::{Codes, Matrix};
use super::storage::{TILE, grid, scale_block};
use crate::format::{Fp8, Fp8Scales, Mx, MxLayout, ScaleBlock};
use crate::ops::layer::Scaling;
use crate::ops::{MxQuantize, MxQuantizeArgs, Quantize, QuantizeArgs, WeightFormat};
use crate::{DType, Result, Stream, Tensor};

/// Matrices are read in bands of about this many elements, which bounds the host memory in use.
const BAND_ELEMENTS: usize = 1 << 23;

/// The row-major codes and scales of some rows, on the device.
pub(super) struct Band {
    pub codes: Tensor,
    pub scales: Tensor,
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

    /// Hands `append` the matrix's bands in order. All but the last are whole tiles of every layout,
    /// so laying each out by itself lays out the matrix.
    pub fn encode(
        &mut self,
        matrix: &Matrix,
        format: WeightFormat,
        mut append: impl FnMut(Band) -> Result<()>,
    ) -> Result<()> {
        let [rows, columns] = matrix.extent();
        let height = (BAND_ELEMENTS / columns).max(1).next_multiple_of(TILE[0]);
        for first in (0..rows).step_by(height) {
            let band = matrix.narrow(first..rows.min(first + height));
            append(match matrix.storage().fits(format) {
                true => self.copy(&band, format)?,
                false => self.quantize(&band, format)?,
            })?;
            self.done += band.stored_bytes();
            (self.progress)(self.done, self.total);
        }
        Ok(())
    }

    fn copy(&self, matrix: &Matrix, format: WeightFormat) -> Result<Band> {
        let (stream, extent, block) = (self.stream, matrix.extent(), scale_block(format));
        let (scales, shape) = (matrix.scales(block)?, grid(extent, block));
        let scales = match format.scaling() {
            Scaling::Tile => stream.upload(&scales, &shape)?,
            Scaling::WeightOnly(_) => return Err(super::storage::not_stored(format)),
            Scaling::Mx(_) => {
                let exponent = |scale: &f32| (scale.to_bits() >> (f32::MANTISSA_DIGITS - 1)) as u8;
                let exponents: Vec<_> = scales.iter().map(exponent).collect();
                stream.upload_bytes(&exponents, DType::E8M0, &shape)?
            }
        };
        let codes = stream.upload_bytes(&matrix.bytes()?, format.codes(), &extent)?;
        Ok(Band { codes, scales })
    }

    fn quantize(&self, matrix: &Matrix, format: WeightFormat) -> Result<Band> {
        let (stream, extent @ [rows, columns]) = (self.stream, matrix.extent());
        let input = match matrix.codes() {
            codes @ Codes::Float(_) => {
                stream.upload_bytes(&matrix.bytes()?, codes.dtype(), &extent)?
            }
            Codes::E4M3 | Codes::E2M1 => stream.upload(&matrix.values()?, &extent)?,
        };
        Ok(match format.scaling() {
            Scaling::Tile => {
                // Under a power of two, codes that had such a scale mostly keep their exact values.
                let rule = match matrix.storage().has_exponent_scales() {
                    true => Fp8Scales::PowerOfTwo,
                    false => self.fp8_scales,
                };
                let op = Quantize::new(rows, columns, ScaleBlock::Tile).input(input.dtype());
                let mut out = Fp8::zeros(stream, &extent, ScaleBlock::Tile)?;
                let args = QuantizeArgs::new(input.view(), out.view_mut());
                stream.device().plan(op.scales(rule))?.run(stream, args, None)?;
                Band { codes: out.codes, scales: out.scales }
            }
            Scaling::WeightOnly(_) => return Err(super::storage::not_stored(format)),
            Scaling::Mx(rule) => {
                let op =
                    MxQuantize::new(format.codes(), rows, columns).input(input.dtype()).rule(rule);
                let mut out = Mx::zeros(stream, format.codes(), &extent, MxLayout::RowMajor)?;
                let args = MxQuantizeArgs::new(input.view(), out.view_mut());
                stream.device().plan(op)?.run(stream, args, None)?;
                Band { codes: out.codes, scales: out.scales }
            }
        })
    }
}
