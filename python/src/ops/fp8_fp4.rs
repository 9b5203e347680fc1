//! The GEMM of FP8 activations and MXFP4 weights.

use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::{Fp8Fp4Gemm, Fp8Fp4GemmArgs};
use pyo3::prelude::*;

use super::gemm::{group_rows, rows_and_k};
use super::with;
use crate::call::Call;
use crate::dlpack::Object;
use crate::error::Result;

#[pyfunction]
#[pyo3(signature = (
    a, a_scales, b, b_scales, first, second, out, grouping, alignment, expected_rows, b_layout,
    fp8_tensor_cores = false,
))]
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
    b_layout: &str,
    fp8_tensor_cores: bool,
) -> Result {
    let call = Call::new::<Fp8Fp4Gemm>(a);
    let a = Fp8::new(call.read("a", a)?, call.read("a.scales", a_scales)?, ScaleBlock::Row);
    let b = call.read_mx(["b", "b.scales"], b, b_scales, b_layout)?;
    let rows = first.map(|first| group_rows(&call, grouping, first, second, alignment));
    let (grouping, rows) = rows.transpose()?.unzip();
    let [m, k] = rows_and_k(&call, a.codes, grouping)?;
    let op = match grouping {
        None => Fp8Fp4Gemm::new(m, call.sizes::<2>("b", b.codes)?[0], k),
        Some(grouping) => {
            let [groups, n, _] = call.sizes("b", b.codes)?;
            Fp8Fp4Gemm::new(m, n, k).grouped(grouping, groups)
        }
    };
    let expected_rows = call.optional_count("expected_rows", expected_rows)?;
    let op = op.b_layout(b.layout).fp8_tensor_cores(fp8_tensor_cores);
    let op = with(op, expected_rows, Fp8Fp4Gemm::expected_rows);
    let args = Fp8Fp4GemmArgs::new(a, b, call.write("out", out)?);
    call.run(op, with(args, rows, Fp8Fp4GemmArgs::rows))
}
