//! The GEMM of FP8 activations and MXFP4 weights.

use moekit::format::{Fp8, Mx, MxLayout, ScaleBlock};
use moekit::ops::{Fp8Fp4Gemm, Fp8Fp4GemmArgs, Grouping};
use pyo3::prelude::*;

use super::gemm::group_rows;
use super::with;
use crate::call::Call;
use crate::dlpack::Object;
use crate::error::Result;

#[pyfunction]
pub fn fp8_fp4_gemm(
    a: &Object<'_>,
    a_scales: &Object<'_>,
    b: &Object<'_>,
    b_scales: &Object<'_>,
    first: Option<&Object<'_>>,
    second: Option<&Object<'_>>,
    out: &Object<'_>,
    grouping: &str,
    alignment: i64,
    expected_rows: Option<i64>,
    shuffled: bool,
) -> Result {
    let call = Call::new::<Fp8Fp4Gemm>(a);
    let layout = if shuffled { MxLayout::ShuffledB } else { MxLayout::RowMajor };
    let a = Fp8::new(call.read("a", a)?, call.read("a.scales", a_scales)?, ScaleBlock::Row);
    let b = Mx::new(call.read_e2m1("b", b)?, call.read_e8m0("b.scales", b_scales)?, layout);
    let rows = first.map(|first| group_rows(&call, grouping, first, second, alignment));
    let (grouping, rows) = rows.transpose()?.unzip();
    let [m, k] = match grouping {
        Some(Grouping::Masked) => call.sizes("a", a.codes).map(|[_, m, k]| [m, k])?,
        _ => call.sizes("a", a.codes)?,
    };
    let op = match grouping {
        None => Fp8Fp4Gemm::new(m, call.sizes::<2>("b", b.codes)?[0], k),
        Some(grouping) => {
            let [groups, n, _] = call.sizes("b", b.codes)?;
            Fp8Fp4Gemm::new(m, n, k).grouped(grouping, groups)
        }
    };
    let expected_rows = expected_rows.map(|rows| call.count("expected_rows", rows)).transpose()?;
    let op = with(op.b_layout(layout), expected_rows, Fp8Fp4Gemm::expected_rows);
    let args = Fp8Fp4GemmArgs::new(a, b, call.write("out", out)?);
    call.run(op, with(args, rows, Fp8Fp4GemmArgs::rows))
}
