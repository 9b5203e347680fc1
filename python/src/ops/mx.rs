//! The MX ops. FP4 codes cross as bytes of two, and scales as bytes or as E8M0.

use moekit::format::{Mx, MxLayout, MxScaleRule};
use moekit::ops::{
    MxDequantize, MxDequantizeArgs, MxGemm, MxGemmArgs, MxQuantize, MxQuantizeArgs, MxShuffle,
    MxShuffleArgs,
};
use moekit::{DType, View, ViewMut};
use pyo3::prelude::*;

use super::gemm::group_rows;
use super::with;
use crate::call::Call;
use crate::dlpack::{Borrowed, Object};
use crate::error::Result;

#[pyfunction]
pub fn mx_quantize(
    x: &Object<'_>,
    valid_rows: Option<&Object<'_>>,
    codes: &Object<'_>,
    scales: &Object<'_>,
    layout: &str,
    rule: &str,
) -> Result {
    let call = Call::new::<MxQuantize>(x);
    let (x, out) = (call.read("x", x)?, call.write_mx(codes, scales, layout)?);
    let rules = [
        ("floor", MxScaleRule::Floor),
        ("round_up", MxScaleRule::RoundUp),
        ("even", MxScaleRule::Even),
    ];
    let (batch, rows, k) = call.matrices("x", x)?;
    let op = MxQuantize::new(out.codes.view().dtype(), rows, k).input(x.dtype()).layout(out.layout);
    let op = with(op.rule(call.choice("rule", rule, rules)?), batch, MxQuantize::batch);
    let valid_rows = call.read_optional("valid_rows", valid_rows)?;
    call.run(op, with(MxQuantizeArgs::new(x, out), valid_rows, MxQuantizeArgs::valid_rows))
}

#[pyfunction]
pub fn mx_dequantize(
    codes: &Object<'_>,
    scales: &Object<'_>,
    out: &Object<'_>,
    layout: &str,
) -> Result {
    let call = Call::new::<MxDequantize>(codes);
    let (x, out) =
        (call.read_mx(["x", "x.scales"], codes, scales, layout)?, call.write("out", out)?);
    let (batch, rows, k) = call.matrices("out", out.view())?;
    let op =
        MxDequantize::new(x.codes.dtype(), rows, k).output(out.view().dtype()).layout(x.layout);
    call.run(with(op, batch, MxDequantize::batch), MxDequantizeArgs::new(x, out))
}

#[pyfunction]
pub fn mx_shuffle(
    codes: &Object<'_>,
    scales: &Object<'_>,
    out_codes: &Object<'_>,
    out_scales: &Object<'_>,
    layout: &str,
    out_layout: &str,
    rows: i64,
    k: i64,
) -> Result {
    let call = Call::new::<MxShuffle>(codes);
    let x = call.read_mx(["x", "x.scales"], codes, scales, layout)?;
    let out = call.write_mx(out_codes, out_scales, out_layout)?;
    let (rows, k) = (call.count("rows", rows)?, call.count("k", k)?);
    let op = MxShuffle::new(x.codes.dtype(), rows, k, x.layout, out.layout);
    call.run(with(op, call.matrices("x", x.codes)?.0, MxShuffle::batch), MxShuffleArgs::new(x, out))
}

#[pyfunction]
pub fn mx_gemm(
    a: &Object<'_>,
    a_scales: &Object<'_>,
    b: &Object<'_>,
    b_scales: &Object<'_>,
    first: Option<&Object<'_>>,
    second: Option<&Object<'_>>,
    out: &Object<'_>,
    a_layout: &str,
    b_layout: &str,
    grouping: &str,
    alignment: i64,
    expected_rows: Option<i64>,
) -> Result {
    let call = Call::new::<MxGemm>(a);
    let a = call.read_mx(["a", "a.scales"], a, a_scales, a_layout)?;
    let b = call.read_mx(["b", "b.scales"], b, b_scales, b_layout)?;
    let out = call.write("out", out)?;
    let ((_, m, n), (groups, _, k)) =
        (call.matrices("out", out.view())?, call.matrices("b", b.codes)?);
    let expected_rows = call.optional_count("expected_rows", expected_rows)?;
    let op = MxGemm::new(b.codes.dtype(), m, n, k).a_layout(a.layout);
    let (op, args) = (with(op, expected_rows, MxGemm::expected_rows), MxGemmArgs::new(a, b, out));
    let Some(first) = first else { return call.run(op, args) };
    let (grouping, rows) = group_rows(&call, grouping, first, second, alignment)?;
    call.run(op.grouped(grouping, groups.unwrap_or(1)), args.rows(rows))
}

impl Call<'_> {
    pub fn read_mx(
        &self,
        [name, scale_name]: [&'static str; 2],
        codes: &Object<'_>,
        scales: &Object<'_>,
        layout: &str,
    ) -> Result<Mx<View<'_>>> {
        let (codes, scales) = (self.borrow(name, codes)?, self.borrow(scale_name, scales)?);
        let codes = self.read_as(name, bytes_as(DType::E2M1, &codes), codes)?;
        let scales = self.read_as(scale_name, bytes_as(DType::E8M0, &scales), scales)?;
        Ok(Mx::new(codes, scales, self.mx_layout(layout)?))
    }

    fn write_mx(
        &self,
        codes: &Object<'_>,
        scales: &Object<'_>,
        layout: &str,
    ) -> Result<Mx<ViewMut<'_>>> {
        let (codes, scales) =
            (self.borrow_mut("out", codes)?, self.borrow_mut("out.scales", scales)?);
        let codes = self.write_as("out", bytes_as(DType::E2M1, &codes), codes)?;
        let scales = self.write_as("out.scales", bytes_as(DType::E8M0, &scales), scales)?;
        Ok(Mx::new(codes, scales, self.mx_layout(layout)?))
    }

    fn mx_layout(&self, name: &str) -> Result<MxLayout> {
        let layouts = [
            ("row_major", MxLayout::RowMajor),
            ("shuffled_scales", MxLayout::ShuffledScales),
            ("shuffled_a", MxLayout::ShuffledA),
            ("shuffled_b", MxLayout::ShuffledB),
        ];
        self.choice("layout", name, layouts)
    }
}

/// The tensor's own type, or `meaning` if it holds plain bytes.
pub(super) fn bytes_as(meaning: DType, tensor: &Borrowed) -> Option<DType> {
    tensor.dtype().map(|own| if matches!(own, DType::U8 | DType::I8) { meaning } else { own })
}
