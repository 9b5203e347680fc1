//! Turns stored matrices into a weight format: by copying where they are in it, else by quantizing.

use super::finite;
use super::floats::{from_floats, stored_type, to_floats};
use super::matrix::Matrix;
use super::stack::Codes;
use super::storage::{Scales, TILE, grid};
use super::target::Target;
use crate::format::{Fp8, Fp8Scales, Mx, MxLayout, MxScaleRule, ScaleBlock};
use crate::ops::layer::Scaling;
use crate::ops::weight_only::{Encoding, encode};
use crate::ops::{MxQuantize, MxQuantizeArgs, Quantize, QuantizeArgs};
use crate::{DType, Result, Stream, Tensor};

/// Matrices are read in bands of about this many elements, which bounds the host memory in use.
const BAND_ELEMENTS: usize = 1 << 23;

/// Row-major codes on the device, and whichever other parts their [`Target`] has.
pub(super) struct Band {
    pub codes: Tensor,
    pub scales: Option<Tensor>,
    pub zero_points: Option<Tensor>,
}

impl Band {
    pub fn scaled(codes: Tensor, scales: Tensor) -> Self {
        Self { codes, scales: Some(scales), zero_points: None }
    }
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
    /// so laying each out by itself lays out the matrix. Returns its tensor scale, or else 1.
    pub fn encode(
        &mut self,
        matrix: &Matrix,
        target: Target,
        mut append: impl FnMut(Band) -> Result<()>,
    ) -> Result<f32> {
        let ([rows, columns], fits) = (matrix.extent(), matrix.storage().fits(target.format));
        let height = (BAND_ELEMENTS / columns).max(1).next_multiple_of(TILE[0]);
        let bands = (0..rows).step_by(height).map(|at| matrix.narrow(at..rows.min(at + height)));
        let tensor_scale = match target.has_tensor_scale() {
            true if fits => matrix.tensor_scale()?,
            true => encode::tensor_scale(bands.clone().try_fold(0.0, |most, band| {
                band.values().map(|values| encode::largest(&values).max(most))
            })?),
            false => 1.0,
        };
        for band in bands {
            append(match target.format.scaling() {
                _ if fits => self.copy(&band, target)?,
                Scaling::Tile => self.quantize_fp8(&band)?,
                Scaling::Mx(rule) => self.quantize_mx(&band, target.format.codes(), rule)?,
                Scaling::WeightOnly(it) => self.round_on_host(&band, it, tensor_scale, target)?,
            })?;
            self.done += band.stored_bytes();
            (self.progress)(self.done, self.total);
        }
        Ok(tensor_scale)
    }

    fn copy(&self, matrix: &Matrix, target: Target) -> Result<Band> {
        let scales = target.scales.map(|it| matrix.scales(it.block)).transpose()?;
        self.upload(matrix, target, &matrix.bytes()?, &scales.unwrap_or_default())
    }

    fn round_on_host(
        &self,
        matrix: &Matrix,
        encoding: Encoding,
        tensor_scale: f32,
        target: Target,
    ) -> Result<Band> {
        let columns = matrix.extent()[1];
        let [codes, scales] = encoding.encode(&matrix.values()?, columns, tensor_scale);
        let Some((dtype, _)) = encoding.encoded_scales(columns) else {
            // The largest FP32 values are beyond BF16's.
            return match finite::in_floats(stored_type(encoding.codes()), &codes) {
                Some((at, value)) => Err(matrix.not_finite("is rounded to", at, value)),
                None => self.upload(matrix, target, &codes, &[]),
            };
        };
        self.upload(matrix, target, &codes, &to_floats(stored_type(dtype), &scales))
    }

    /// Adds the matrix's own zero points, if the target has any.
    fn upload(
        &self,
        matrix: &Matrix,
        target: Target,
        codes: &[u8],
        scales: &[f32],
    ) -> Result<Band> {
        let (stream, extent) = (self.stream, matrix.extent());
        let codes = stream.upload_bytes(codes, target.format.codes(), &extent)?;
        let Some(Scales { block, dtype, zero_points }) = target.scales else {
            return Ok(Band { codes, scales: None, zero_points: None });
        };
        let shape = grid(extent, block);
        let zero_points = zero_points.then(|| {
            let values = matrix.zero_points(block[1])?;
            stream.upload_bytes(bytemuck::cast_slice(&values), DType::I8, &shape)
        });
        let scales = stream.upload_bytes(&from_floats(dtype, scales), dtype, &shape)?;
        Ok(Band { zero_points: zero_points.transpose()?, ..Band::scaled(codes, scales) })
    }

    fn upload_floats(&self, matrix: &Matrix) -> Result<Tensor> {
        let (stream, extent) = (self.stream, matrix.extent());
        match matrix.codes() {
            codes @ Codes::Float(_) => {
                stream.upload_bytes(&matrix.bytes()?, codes.dtype(), &extent)
            }
            Codes::E4M3 | Codes::E2M1 | Codes::Int4(_) => stream.upload(&matrix.values()?, &extent),
        }
    }

    fn quantize_fp8(&self, matrix: &Matrix) -> Result<Band> {
        let (stream, extent @ [rows, columns]) = (self.stream, matrix.extent());
        // Under a power of two, codes that had such a scale mostly keep their exact values.
        let rule = match matrix.storage().has_exponent_scales() {
            true => Fp8Scales::PowerOfTwo,
            false => self.fp8_scales,
        };
        let input = self.upload_floats(matrix)?;
        let op = Quantize::new(rows, columns, ScaleBlock::Tile).input(input.dtype());
        let mut out = Fp8::zeros(stream, &extent, ScaleBlock::Tile)?;
        let args = QuantizeArgs::new(input.view(), out.view_mut());
        stream.device().plan(op.scales(rule))?.run(stream, args, None)?;
        Ok(Band::scaled(out.codes, out.scales))
    }

    fn quantize_mx(&self, matrix: &Matrix, codes: DType, rule: MxScaleRule) -> Result<Band> {
        let (stream, extent @ [rows, columns]) = (self.stream, matrix.extent());
        let input = self.upload_floats(matrix)?;
        let op = MxQuantize::new(codes, rows, columns).input(input.dtype()).rule(rule);
        let mut out = Mx::zeros(stream, codes, &extent, MxLayout::RowMajor)?;
        let args = MxQuantizeArgs::new(input.view(), out.view_mut());
        stream.device().plan(op)?.run(stream, args, None)?;
        Ok(Band::scaled(out.codes, out.scales))
    }
}
