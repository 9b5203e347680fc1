//! The FP8 GEMMs. The layout is read off the strides, and the recipe off the scales.

use moekit::View;
use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::{
    Gemm, GemmArgs, GemmLayout, GroupRows, GroupedGemm, GroupedGemmArgs, Grouping, KGroupedGemm,
    KGroupedGemmArgs, ScaleRecipe,
};
use pyo3::prelude::*;

use super::with;
use crate::call::{Addend, Call};
use crate::dlpack::Object;
use crate::error::Result;

#[pyfunction]
pub fn gemm(
    a: &Object<'_>,
    a_scales: &Object<'_>,
    b: &Object<'_>,
    b_scales: &Object<'_>,
    c: Option<&Object<'_>>,
    out: &Object<'_>,
) -> Result {
    let call = Call::new::<Gemm>(a);
    let a = Fp8::new(call.read("a", a)?, call.read("a.scales", a_scales)?, ScaleBlock::Row);
    let (b, b_scales) = (call.read("b", b)?, call.read("b.scales", b_scales)?);
    let out = call.write("out", out)?;
    let ([m, k], [n, _]) = (call.sizes("a", a.codes)?, call.sizes("b", b)?);
    // `n` is a multiple of 16, so it never equals its count of tiles unless it is 0.
    let (recipe, block) = match b_scales.shape().first() == Some(&n) {
        true => (ScaleRecipe::RowByRow, ScaleBlock::Row),
        false => (ScaleRecipe::RowByTile, ScaleBlock::Tile),
    };
    let ((a, a_k_first), (b, b_k_first)) =
        (as_stored(a)?, as_stored(Fp8::new(b, b_scales, block))?);
    let op = Gemm::new(m, n, k).layout(layout(a_k_first, b_k_first));
    let op = op.recipe(recipe).output(out.view().dtype());
    let args = GemmArgs::new(a, b, out);
    match call.addend("c", c)? {
        Addend::None => call.run(op, args),
        Addend::InPlace => call.run(op, args.accumulate()),
        Addend::Other(c) => call.run(op, args.addend(c)),
    }
}

#[pyfunction]
pub fn grouped_gemm(
    a: &Object<'_>,
    a_scales: &Object<'_>,
    b: &Object<'_>,
    b_scales: &Object<'_>,
    first: &Object<'_>,
    second: Option<&Object<'_>>,
    out: &Object<'_>,
    grouping: &str,
    alignment: i64,
    expected_rows: Option<i64>,
) -> Result {
    let call = Call::new::<GroupedGemm>(a);
    let a = Fp8::new(call.read("a", a)?, call.read("a.scales", a_scales)?, ScaleBlock::Row);
    let b = Fp8::new(call.read("b", b)?, call.read("b.scales", b_scales)?, ScaleBlock::Tile);
    let (grouping, rows) = group_rows(&call, grouping, first, second, alignment)?;
    let out = call.write("out", out)?;
    let [groups, n, _] = call.sizes("b", b.codes)?;
    let [m, k] = rows_and_k(&call, a.codes, Some(grouping))?;
    let (b, b_k_first) = as_stored(b)?;
    let op = GroupedGemm::new(grouping, groups, m, n, k).layout(layout(false, b_k_first));
    let expected_rows = call.optional_count("expected_rows", expected_rows)?;
    let op = with(op.output(out.view().dtype()), expected_rows, GroupedGemm::expected_rows);
    call.run(op, GroupedGemmArgs::new(a, b, rows, out))
}

#[pyfunction]
pub fn k_grouped_gemm(
    a: &Object<'_>,
    a_scales: &Object<'_>,
    b: &Object<'_>,
    b_scales: &Object<'_>,
    parts: &Object<'_>,
    c: Option<&Object<'_>>,
    out: &Object<'_>,
    k_first: bool,
) -> Result {
    let call = Call::new::<KGroupedGemm>(a);
    let block = if k_first { ScaleBlock::Column } else { ScaleBlock::Row };
    let a = Fp8::new(call.read("a", a)?, call.read("a.scales", a_scales)?, block);
    let b = Fp8::new(call.read("b", b)?, call.read("b.scales", b_scales)?, block);
    let (parts, out) = (call.read("parts", parts)?, call.write("out", out)?);
    let [groups, m, n] = call.sizes("out", out.view())?;
    let k = call.sizes::<2>("a", a.codes)?[usize::from(!k_first)];
    let op = KGroupedGemm::new(groups, m, n, k).layout(layout(k_first, k_first));
    let op = op.output(out.view().dtype());
    let args = KGroupedGemmArgs::new(a, b, parts, out);
    match call.addend("c", c)? {
        Addend::None => call.run(op, args),
        Addend::InPlace => call.run(op, args.accumulate()),
        Addend::Other(c) => call.run(op, args.addend(c)),
    }
}

/// Reads what `moekit._types.flatten_groups` makes.
pub(super) fn group_rows<'a>(
    call: &'a Call<'_>,
    grouping: &str,
    first: &Object<'_>,
    second: Option<&Object<'_>>,
    alignment: i64,
) -> Result<(Grouping, GroupRows<'a>)> {
    let first = call.read("rows", first)?;
    Ok(match (grouping, call.read_optional("rows", second)?) {
        ("row_ids", None) => (Grouping::RowIds, GroupRows::RowIds(first)),
        ("spans", Some(counts)) => (Grouping::Spans, GroupRows::Spans(first, counts)),
        ("prefix_sums", None) => (
            Grouping::PrefixSums(call.count("alignment", alignment)?),
            GroupRows::PrefixSums(first),
        ),
        ("masked", None) => (Grouping::Masked, GroupRows::Masked(first)),
        _ => return Err(call.invalid("rows", "be RowIds, Spans, PrefixSums or Masked", grouping)),
    })
}

/// Of one matrix of `a`, which has one for each group if they are masked.
pub(super) fn rows_and_k(
    call: &Call<'_>,
    a: View<'_>,
    grouping: Option<Grouping>,
) -> Result<[usize; 2]> {
    match grouping {
        Some(Grouping::Masked) => call.sizes("a", a).map(|[_, m, k]| [m, k]),
        _ => call.sizes("a", a),
    }
}

/// Undoes the transposition of an operand that is stored with `k` first, and says whether it was.
fn as_stored(operand: Fp8<View<'_>>) -> Result<(Fp8<View<'_>>, bool)> {
    let Fp8 { codes, scales, block, .. } = operand;
    let rank = codes.shape().len();
    // Scales of another rank are left for the op to refuse.
    if !matches!(codes.strides(), [.., 1, last] if *last != 1) || scales.shape().len() != rank {
        return Ok((operand, false));
    }
    let block = if block == ScaleBlock::Row { ScaleBlock::Column } else { block };
    let [codes, scales] = [codes, scales].map(|view| view.transpose(rank - 2, rank - 1));
    Ok((Fp8::new(codes?, scales?, block), true))
}

fn layout(a_k_first: bool, b_k_first: bool) -> GemmLayout {
    match (a_k_first, b_k_first) {
        (false, false) => GemmLayout::Nt,
        (false, true) => GemmLayout::Nn,
        (true, true) => GemmLayout::Tn,
        (true, false) => GemmLayout::Tt,
    }
}
