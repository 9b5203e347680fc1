//! The weight-only formats: reading them, their GEMM, and making them from floats.

use moekit::format::WeightOnly;
use moekit::ops::{Weight, WeightFormat, WeightOnlyGemm, WeightOnlyGemmArgs};
use moekit::{DType, View};
use pyo3::prelude::*;

use super::gemm::{group_rows, rows_and_k};
use super::mx::bytes_as;
use super::with;
use crate::call::Call;
use crate::copies::Copier;
use crate::dlpack::Object;
use crate::error::Result;

impl Call<'_> {
    /// `extra` is NVFP4's tensor scales or INT4's zero points. BF16's `scales` are not read.
    pub fn read_weight_only(
        &self,
        [name, scale_name, extra_name]: [&'static str; 3],
        [codes, scales]: [&Object<'_>; 2],
        extra: Option<&Object<'_>>,
        format: WeightFormat,
    ) -> Result<WeightOnly<View<'_>>> {
        let nibbles = |dtype| {
            let codes = self.borrow(name, codes)?;
            self.read_as(name, bytes_as(dtype, &codes), codes)
        };
        let scales = || self.read(scale_name, scales);
        match (format, extra.map(|extra| self.read(extra_name, extra)).transpose()?) {
            (WeightFormat::Bf16, None) => Ok(WeightOnly::bf16(self.read(name, codes)?)),
            (WeightFormat::Fp8Row, None) => {
                Ok(WeightOnly::fp8_row(self.read(name, codes)?, scales()?))
            }
            (WeightFormat::Nvfp4, Some(factors)) => {
                let flat =
                    factors.reinterpret(factors.dtype(), &[factors.shape().iter().product()]);
                Ok(WeightOnly::nvfp4(nibbles(DType::E2M1)?, scales()?, flat.unwrap_or(factors)))
            }
            (WeightFormat::Int4, zero_points) => {
                let (codes, scales) = (nibbles(DType::I4)?, scales()?);
                let [k, groups] =
                    [codes, scales].map(|part| part.shape().last().map_or(1, |&size| size));
                // As in `moekit._types.int4_group`.
                let group = k.div_ceil(groups.max(1)).next_power_of_two().max(32);
                Ok(WeightOnly::int4(codes, scales, group).zero_points(zero_points))
            }
            _ => Err(self.invalid(name, "have the parts of its format", format_args!("{format}"))),
        }
    }
}

#[pyfunction]
pub fn weight_only_gemm(
    a: &Object<'_>,
    b: &Object<'_>,
    b_scales: &Object<'_>,
    b_extra: Option<&Object<'_>>,
    first: Option<&Object<'_>>,
    second: Option<&Object<'_>>,
    out: &Object<'_>,
    grouping: &str,
    alignment: i64,
    expected_rows: Option<i64>,
    format: &str,
) -> Result {
    let call = Call::new::<WeightOnlyGemm>(a);
    let (a, format) = (call.read("a", a)?, call.weight_format("format", format)?);
    let names = ["b", "b.scales", "b.zero_points or tensor_scales"];
    let b = call.read_weight_only(names, [b, b_scales], b_extra, format)?;
    let rows = first.map(|first| group_rows(&call, grouping, first, second, alignment));
    let (grouping, rows) = rows.transpose()?.unzip();
    let [m, k] = rows_and_k(&call, a, grouping)?;
    let op = match grouping {
        None => WeightOnlyGemm::new(format, m, call.sizes::<2>("b", b.codes)?[0], k),
        Some(grouping) => {
            let [groups, n, _] = call.sizes("b", b.codes)?;
            WeightOnlyGemm::new(format, m, n, k).grouped(grouping, groups)
        }
    };
    let expected_rows = call.optional_count("expected_rows", expected_rows)?;
    let out = call.write("out", out)?;
    let op = op.input(a.dtype()).output(out.view().dtype());
    let op = with(op, expected_rows, WeightOnlyGemm::expected_rows);
    call.run(op, with(WeightOnlyGemmArgs::new(a, b, out), rows, WeightOnlyGemmArgs::rows))
}

/// Returns the codes and the scales, and any tensor scales.
#[pyfunction]
pub fn quantize_weight<'py>(
    x: &Object<'py>,
    format: &str,
) -> Result<([Object<'py>; 2], Option<Object<'py>>)> {
    let call = Call::named("quantize_experts", x);
    let (floats, format) = (call.read("weight", x)?, call.weight_format("format", format)?);
    let weight = call.on_stream(|stream| Weight::quantize(stream, floats, format))?;
    Copier { call: &call, like: x }.weight(weight)
}
