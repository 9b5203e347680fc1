//! Turns stored matrices into a weight format: by copying where they are in it, else by quantizing.

use std::collections::HashSet;

use super::layout::Expert;
use super::matrix::{Codes, MX_RUN, Matrix, TILE, grid};
use crate::format::{Fp8, Fp8Scales, Mx, MxLayout, ScaleBlock};
use crate::ops::layer::Scaling;
use crate::ops::{MxQuantize, MxQuantizeArgs, Quantize, QuantizeArgs, WeightFormat};
use crate::{BackendKind, DType, Device, Result, Stream, Tensor};

/// Matrices are read in bands of about this many elements, which bounds the host memory in use.
const BAND_ELEMENTS: usize = 1 << 23;

/// The row-major arrays of a weight format.
#[derive(Clone, Copy)]
pub(super) struct Encoding {
    codes: DType,
    scaling: Scaling,
    /// The rows and columns under one scale.
    pub block: [usize; 2],
}

impl Encoding {
    pub fn of(format: WeightFormat) -> Self {
        let block = match format.scaling() {
            Scaling::Tile => TILE,
            Scaling::Mx(_) => MX_RUN,
        };
        Self { codes: format.codes(), scaling: format.scaling(), block }
    }

    pub fn scale_shape(self, extent: [usize; 2]) -> [usize; 2] {
        grid(extent, self.block)
    }

    /// Whether the matrix's own codes serve, with its scales repeated or widened at most.
    fn holds(self, matrix: &Matrix) -> bool {
        let scales_fit = match self.scaling {
            Scaling::Tile => true,
            Scaling::Mx(_) => matrix.has_exponent_scales(),
        };
        scales_fit
            && matrix.codes().dtype() == self.codes
            && matrix.scales_are_constant_over(self.block)
    }
}

/// The format for experts that the caller has chosen none for.
pub(super) fn stored_format(experts: &[Expert], device: Device) -> Result<WeightFormat> {
    let usual = match device.id().backend {
        // AMD's matrix instructions take only MX.
        BackendKind::Rocm => WeightFormat::Mxfp8,
        BackendKind::Cuda | BackendKind::Cpu => WeightFormat::Fp8,
    };
    let mut needed = HashSet::new();
    for matrix in experts.iter().flatten().map(|projection| &projection.weight) {
        let mut formats = std::iter::once(usual).chain(WeightFormat::all());
        let own = formats.find(|&it| Encoding::of(it).holds(matrix));
        if let (None, Some(block)) = (own, matrix.scale_block()) {
            return Err(matrix.tensor().problem(format!(
                "has scales for {block:?} blocks, which fit no weight format as they are; \
                 give a `format` to convert it to"
            )));
        }
        needed.insert(own.unwrap_or(usual));
    }
    // MXFP8 holds what any mixture means most closely.
    Ok(needed.into_iter().reduce(|_, _| WeightFormat::Mxfp8).unwrap_or(usual))
}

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
        let ([rows, columns], encoding) = (matrix.extent(), Encoding::of(format));
        let height = (BAND_ELEMENTS / columns).max(1).next_multiple_of(TILE[0]);
        for first in (0..rows).step_by(height) {
            let band = matrix.narrow(first..rows.min(first + height));
            append(match encoding.holds(matrix) {
                true => self.copy(&band, format)?,
                false => self.quantize(&band, format)?,
            })?;
            self.done += band.stored_bytes();
            (self.progress)(self.done, self.total);
        }
        Ok(())
    }

    fn copy(&self, matrix: &Matrix, format: WeightFormat) -> Result<Band> {
        let (stream, extent, encoding) = (self.stream, matrix.extent(), Encoding::of(format));
        let (scales, shape) = (matrix.scales(encoding.block)?, encoding.scale_shape(extent));
        let scales = match encoding.scaling {
            Scaling::Tile => stream.upload(&scales, &shape)?,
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
                let rule = match matrix.has_exponent_scales() {
                    true => Fp8Scales::PowerOfTwo,
                    false => self.fp8_scales,
                };
                let op = Quantize::new(rows, columns, ScaleBlock::Tile).input(input.dtype());
                let mut out = Fp8::zeros(stream, &extent, ScaleBlock::Tile)?;
                let args = QuantizeArgs::new(input.view(), out.view_mut());
                stream.device().plan(op.scales(rule))?.run(stream, args, None)?;
                Band { codes: out.codes, scales: out.scales }
            }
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
