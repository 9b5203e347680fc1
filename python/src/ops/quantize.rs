//! Conversion to and from block-scaled FP8.

use moekit::format::{Fp8, Fp8Scales, ScaleBlock};
use moekit::ops::{Dequantize, DequantizeArgs, Quantize, QuantizeArgs};
use pyo3::prelude::*;

use super::with;
use crate::call::Call;
use crate::dlpack::Object;
use crate::error::Result;

#[pyfunction]
pub fn quantize(
    x: &Object<'_>,
    valid_rows: Option<&Object<'_>>,
    codes: &Object<'_>,
    scales: &Object<'_>,
    block: &str,
    power_of_two: bool,
) -> Result {
    let call = Call::new::<Quantize>(x);
    let (x, block) = (call.read("x", x)?, scale_block(&call, block)?);
    let out = Fp8::new(call.write("out", codes)?, call.write("out.scales", scales)?, block);
    let (batch, rows, columns) = call.matrices("x", x)?;
    let op = Quantize::new(rows, columns, block).input(x.dtype()).scales(fp8_scales(power_of_two));
    let args = QuantizeArgs::new(x, out);
    let valid_rows = call.read_optional("valid_rows", valid_rows)?;
    call.run(with(op, batch, Quantize::batch), with(args, valid_rows, QuantizeArgs::valid_rows))
}

#[pyfunction]
pub fn dequantize(
    codes: &Object<'_>,
    scales: &Object<'_>,
    valid_rows: Option<&Object<'_>>,
    out: &Object<'_>,
    block: &str,
) -> Result {
    let call = Call::new::<Dequantize>(codes);
    let block = scale_block(&call, block)?;
    let x = Fp8::new(call.read("x", codes)?, call.read("x.scales", scales)?, block);
    let out = call.write("out", out)?;
    let (batch, rows, columns) = call.matrices("x", x.codes)?;
    let op = Dequantize::new(rows, columns, block).output(out.view().dtype());
    let args = DequantizeArgs::new(x, out);
    let valid_rows = call.read_optional("valid_rows", valid_rows)?;
    call.run(with(op, batch, Dequantize::batch), with(args, valid_rows, DequantizeArgs::valid_rows))
}

pub fn fp8_scales(power_of_two: bool) -> Fp8Scales {
    if power_of_two { Fp8Scales::PowerOfTwo } else { Fp8Scales::F32 }
}

fn scale_block(call: &Call<'_>, name: &str) -> Result<ScaleBlock> {
    let blocks =
        [("row", ScaleBlock::Row), ("column", ScaleBlock::Column), ("tile", ScaleBlock::Tile)];
    call.choice("block", name, blocks)
}
