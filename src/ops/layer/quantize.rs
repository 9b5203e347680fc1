//! Turning floats into a layer's weights.

use super::{Scaling, Weight, WeightFormat};
use crate::bind::Binder;
use crate::error::require;
use crate::format::{Fp8, Mx, MxLayout, ScaleBlock};
use crate::ops::batch::{Batch, FLOATS};
use crate::ops::weight_only::Encoding;
use crate::ops::{MxQuantize, MxQuantizeArgs, Quantize, QuantizeArgs, check_dtype};
use crate::{DType, Device, Error, Op, Plan, Result, Stream, View};

impl Weight {
    /// Quantizes one projection, with the scales that the checkpoint loader chooses for floats, and
    /// waits for the stream.
    ///
    /// `x` is BF16, F16 or F32, and `[experts, outputs, inputs]`, or `[outputs, inputs]` for the
    /// shared expert. Its rows may have gaps between them, so the gate and up can be
    /// [narrowed](View::narrow) from a fused tensor.
    pub fn quantize(stream: &Stream, x: View<'_>, format: WeightFormat) -> Result<Self> {
        Ok(match Quantizer::plan(stream.device(), x.dtype(), x.shape(), format)? {
            Quantizer::Fp8(plan) => {
                let mut out = Fp8::zeros(stream, x.shape(), ScaleBlock::Tile)?;
                plan.run(stream, QuantizeArgs::new(x, out.view_mut()), None)?;
                out.freeze(stream)?.into()
            }
            Quantizer::Mx(plan) => {
                let mut out = Mx::zeros(stream, format.codes(), x.shape(), MxLayout::ShuffledB)?;
                plan.run(stream, MxQuantizeArgs::new(x, out.view_mut()), None)?;
                out.freeze(stream)?.into()
            }
            Quantizer::WeightOnly(encoding, shape) => {
                shape.bind("x", x, x.dtype(), &mut Binder::new(Quantize::NAME, stream))?;
                encoding.quantize(stream, x, shape)?.freeze(stream)?.into()
            }
        })
    }
}

/// What writes a [`Weight`] of one format.
pub(crate) enum Quantizer {
    Fp8(Plan<Quantize>),
    Mx(Plan<MxQuantize>),
    WeightOnly(Encoding, Batch),
}

impl Quantizer {
    pub fn plan(
        device: Device,
        input: DType,
        shape: &[usize],
        format: WeightFormat,
    ) -> Result<Self> {
        const OP: &str = Quantize::NAME;
        check_dtype(OP, "x", input, FLOATS)?;
        let (batch, rows, columns) = match *shape {
            [rows, columns] => (None, rows, columns),
            [experts, rows, columns] => (Some(experts), rows, columns),
            _ => return Err(Error::invalid(OP, "x", "have 2 or 3 axes", shape)),
        };
        match format.scaling() {
            Scaling::Tile => {
                let op = Quantize::new(rows, columns, ScaleBlock::Tile).input(input);
                device.plan(batch.map_or(op, |experts| op.batch(experts))).map(Self::Fp8)
            }
            Scaling::Mx(rule) => {
                let op = MxQuantize::new(format.codes(), rows, columns).input(input);
                let op = op.layout(MxLayout::ShuffledB).rule(rule);
                device.plan(batch.map_or(op, |experts| op.batch(experts))).map(Self::Mx)
            }
            Scaling::WeightOnly(encoding) => {
                let (batch, multiple) =
                    (Batch { matrices: batch, rows, columns }, encoding.k_multiple());
                batch.validate(OP)?;
                let whole = columns > 0 && columns.is_multiple_of(multiple);
                require!(whole, OP, "x", "have rows of a positive multiple of {multiple}", shape);
                Ok(Self::WeightOnly(encoding, batch))
            }
        }
    }
}
