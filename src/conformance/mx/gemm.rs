//! The MX GEMM against an `f64` product of the stored values.

use rayon::prelude::*;

use super::{BLOCK, FORMATS, HostMx, Shape};
use crate::conformance::gemm::oracle::ACCUMULATION;
use crate::conformance::split::{Fate, Split};
use crate::conformance::{Case, Outcome, Rig};
use crate::format::MxLayout;
use crate::ops::{MxGemm, MxGemmArgs};
use crate::{DType, Op, Plan, ViewMut, bf16};

pub const A_LAYOUTS: [MxLayout; 3] =
    [MxLayout::ShuffledA, MxLayout::ShuffledScales, MxLayout::RowMajor];

/// The error of FP32 sums that is allowed, as a part of the sum of the products' magnitudes.
const SUM_ERROR: f64 = 1.0 / (1 << 18) as f64;
pub(super) const BF16_ROUNDING: f64 = 1.0 / 256.0;
pub(super) const UNTOUCHED: u16 = 0xFFFF;

/// How precisely the products are summed.
#[derive(Clone, Copy, PartialEq)]
pub enum Sums {
    Fp32,
    /// As in the FP8 GEMMs.
    Fp8,
}

impl Sums {
    pub const ALL: [Self; 2] = [Self::Fp32, Self::Fp8];

    pub fn allowed_error(self, products: impl Iterator<Item = f64>) -> f64 {
        match self {
            Self::Fp32 => SUM_ERROR * products.map(f64::abs).sum::<f64>(),
            Self::Fp8 => ACCUMULATION * products.map(|term| term * term).sum::<f64>().sqrt(),
        }
    }
}

pub fn name_of(weights: DType) -> &'static str {
    if weights == DType::E2M1 { "a8w4" } else { "a8w8" }
}

/// Awkward problems, with their `[m, n, k]`.
pub fn problems() -> Vec<(&'static str, Split, [usize; 3])> {
    let runs = |runs: &[(i32, usize)]| runs.iter().flat_map(|&(id, rows)| vec![id; rows]).collect();
    let ids = runs(&[(0, 128), (-1, 128), (2, 130), (-1, 3), (1, 65), (7, 1), (0, 1), (-1, 300)]);
    let many = (0..70).map(|group| (group * 3, if group % 23 == 0 { 3 } else { 0 }));
    let wild = [(-5, 9), (i32::MAX, i32::MAX), (i32::MIN, -1), (30, i32::MAX), (35, 2), (9, -4)];
    let sums = |alignment, ends: [i32; 4]| Split::PrefixSums { alignment, ends: ends.into() };
    vec![
        ("no_rows", Split::Dense, [0, 16, 128]),
        ("one_row", Split::Dense, [1, 16, 128]),
        ("decode", Split::Dense, [2, 784, 384]),
        ("deep", Split::Dense, [19, 48, 2944]),
        ("ragged", Split::Dense, [291, 272, 256]),
        ("many_tiles", Split::Dense, [33, 4368, 128]),
        ("tall", Split::Dense, [4361, 16, 128]),
        ("row_ids", Split::RowIds { groups: 3, ids }, [756, 48, 256]),
        ("no_row_ids", Split::RowIds { groups: 2, ids: vec![-1; 200] }, [200, 16, 128]),
        ("spans", Split::spans([(301, 5), (0, 0), (31, 259), (1, 30)]), [310, 272, 256]),
        ("many_spans", Split::spans(many), [210, 16, 128]),
        ("wild_spans", Split::spans(wild), [41, 48, 128]),
        ("prefix_sums", sums(64, [128, 258, 258, 385]), [448, 48, 128]),
        ("wild_prefix_sums", sums(1, [7, -3, 5, i32::MAX]), [20, 16, 128]),
        ("masked", Split::Masked { counts: vec![5, 35, 0, 3] }, [35, 272, 384]),
        ("wild_masked", Split::Masked { counts: vec![-1, i32::MAX, 0] }, [3, 48, 128]),
        ("none_masked", Split::Masked { counts: vec![0, 0] }, [128, 16, 128]),
    ]
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for weights in FORMATS {
        for (name, split, sizes) in problems() {
            let name = format!("mx_gemm::{}::{name}", name_of(weights));
            // The layouts differ in how rows are found, which the two largest problems add nothing to.
            let layouts = if sizes[0].max(sizes[1]) > 4096 { 1 } else { A_LAYOUTS.len() };
            let check = move |rig: &Rig, layout| check_random(rig, weights, layout, &split, sizes);
            let body =
                move |rig: &Rig| A_LAYOUTS[..layouts].iter().try_for_each(|&a| check(rig, a));
            cases.push(Case::small(name, body));
        }
        let body = move |rig: &Rig| {
            check_random(rig, weights, MxLayout::ShuffledA, &Split::Dense, [4400, 4400, 768])
        };
        cases.push(Case::model_sized(format!("mx_gemm::{}::whole_device", name_of(weights)), body));
    }
    cases
}

pub fn check_random(
    rig: &Rig,
    weights: DType,
    layout: MxLayout,
    split: &Split,
    [m, n, k]: [usize; 3],
) -> Outcome {
    let [masked, groups, _] = split.group_axes();
    let mut a = HostMx::random(DType::E4M3, Shape { matrices: masked, rows: m, k }, m as u64);
    let b = HostMx::random(weights, Shape { matrices: groups, rows: n, k }, !(n as u64));
    for (row, fate) in split.fates(m).into_iter().enumerate() {
        if fate.is_idle() {
            a.codes[row * k..][..k].fill(0x7F);
            a.scales[row * k / BLOCK..][..k / BLOCK].fill(0xFF);
        }
    }
    check(rig, &a, layout, &b, split).map_err(|error| format!("{layout:?}: {error}").into())
}

/// Runs every kernel, and hands `judge` each output.
pub(super) fn run(
    rig: &Rig,
    a: &HostMx,
    layout: MxLayout,
    b: &HostMx,
    split: &Split,
    judge: impl FnMut(&[bf16]) -> Outcome,
) -> Outcome {
    let (out, vectors) = (Shape { k: b.shape.rows, ..a.shape }, split.upload(rig)?);
    let op = MxGemm::new(b.dtype, a.shape.rows, b.shape.rows, a.shape.k).a_layout(layout);
    let op = split.grouping().map_or(op, |grouping| op.grouped(grouping, split.groups()));
    let (a, b) = (a.upload(rig, layout)?, b.upload(rig, MxLayout::ShuffledB)?);
    let launch = |plan: &Plan<_>, out: ViewMut<'_>| {
        let args = MxGemmArgs::new(a.view(), b.view(), out);
        rig.run(plan, vectors.rows().into_iter().fold(args, MxGemmArgs::rows))
    };
    run_with_gaps(rig, op, out, launch, judge)
}

/// Runs every kernel into an output with gaps between its rows, and hands `judge` the rest.
pub fn run_with_gaps<O: Op>(
    rig: &Rig,
    op: O,
    out: Shape,
    launch: impl Fn(&Plan<O>, ViewMut<'_>) -> Outcome,
    mut judge: impl FnMut(&[bf16]) -> Outcome,
) -> Outcome {
    let (n, wide) = (out.k, Shape { k: out.k + 8, ..out }.axes());
    rig.each_kernel(op, |plan| {
        let mut out = rig.output(DType::Bf16, &wide)?;
        launch(plan, out.view_mut().narrow(wide.len() - 1, 0..n)?)?;
        let out = out.read::<bf16>(rig)?;
        let mut gaps = out.chunks(n + 8).flat_map(|row| &row[n..]);
        ensure!(gaps.all(|gap| gap.to_bits() == UNTOUCHED), "a gap between rows was written");
        judge(&out.chunks(n + 8).flat_map(|row| &row[..n]).copied().collect::<Vec<_>>())
    })
}

pub(super) fn check(rig: &Rig, a: &HostMx, layout: MxLayout, b: &HostMx, split: &Split) -> Outcome {
    run(rig, a, layout, b, split, oracle(&a.values(), b, split.fates(a.shape.rows), Sums::Fp32))
}

/// Returns a judge of the product of `b` and the values of `a`, whose rows have these fates.
pub(super) fn oracle(
    a: &[f64],
    b: &HostMx,
    fates: Vec<Fate>,
    sums: Sums,
) -> impl Fn(&[bf16]) -> Outcome + use<> {
    oracle_of_values(a, &b.values(), [b.shape.rows, b.shape.k], fates, sums)
}

pub fn oracle_of_values(
    a: &[f64],
    b: &[f64],
    [n, k]: [usize; 2],
    fates: Vec<Fate>,
    sums: Sums,
) -> impl Fn(&[bf16]) -> Outcome + use<> {
    let mut wanted = vec![(0.0, 0.0); fates.len() * n];
    wanted.par_iter_mut().enumerate().for_each(|(at, wanted)| {
        let Fate::Group(group) = fates[at / n] else { return };
        let (a, b) = (&a[at / n * k..][..k], &b[(group * n + at % n) * k..][..k]);
        let products = a.iter().zip(b).map(|(a, b)| a * b);
        *wanted = (products.clone().sum(), sums.allowed_error(products));
    });
    move |out| {
        for (at, (&got, &(sum, allowed))) in out.iter().zip(&wanted).enumerate() {
            let right = match fates[at / n] {
                Fate::Untouched => got.to_bits() == UNTOUCHED,
                Fate::Zeroed => got.to_bits() == 0,
                Fate::Unspecified => got.is_finite(),
                Fate::Group(_) if f64::is_nan(sum) => got.is_nan(),
                Fate::Group(_) => (got.to_f64() - sum).abs() <= BF16_ROUNDING * sum.abs() + allowed,
            };
            ensure!(right, "out[{}, {}] is {got}, not {sum}", at / n, at % n);
        }
        Ok(())
    }
}
