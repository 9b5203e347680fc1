//! The MX GEMM against an `f64` product of the stored values.

use std::ops::Range;

use moekit::format::MxLayout;
use moekit::ops::{GroupRows, Grouping, MxGemm, MxGemmArgs};
use moekit::{DType, Tensor, bf16};

use super::{BLOCK, FORMATS, HostMx, Shape};
use crate::suite::{Case, Outcome, Rig};

pub const A_LAYOUTS: [MxLayout; 3] =
    [MxLayout::ShuffledA, MxLayout::ShuffledScales, MxLayout::RowMajor];

/// The error of FP32 sums that is allowed, as a part of the sum of the products' magnitudes.
const SUM_ERROR: f64 = 1.0 / (1 << 18) as f64;
const BF16_ROUNDING: f64 = 1.0 / 256.0;
const UNTOUCHED: u16 = 0xFFFF;

/// The contents of a grouping's vectors.
#[derive(Clone, Debug)]
pub enum Routing {
    Dense,
    RowIds(usize, Vec<i32>),
    Spans(Vec<(i32, i32)>),
    PrefixSums(usize, Vec<i32>),
    Masked(Vec<i32>),
}

#[derive(Clone, Copy, PartialEq)]
enum Row {
    Untouched,
    Zero,
    Group(usize),
    Unspecified,
}

impl Routing {
    fn grouping(&self) -> Option<(Grouping, usize)> {
        match self {
            Self::Dense => None,
            Self::RowIds(groups, _) => Some((Grouping::RowIds, *groups)),
            Self::Spans(spans) => Some((Grouping::Spans, spans.len())),
            Self::PrefixSums(align, ends) => Some((Grouping::PrefixSums(*align), ends.len())),
            Self::Masked(counts) => Some((Grouping::Masked, counts.len())),
        }
    }

    /// What becomes of each row, of all matrices in turn.
    fn rows(&self, m: usize) -> Vec<Row> {
        let cut = |row: i64| row.clamp(0, m as i64) as usize;
        let spans: Vec<Range<usize>> = match self {
            Self::Dense => return vec![Row::Group(0); m],
            Self::RowIds(groups, ids) => {
                let valid = |id: &i32| (0..*groups as i32).contains(id);
                let idle = |block: &[i32]| {
                    if block.iter().any(valid) { Row::Zero } else { Row::Untouched }
                };
                let row = |(row, id): (usize, &i32)| match valid(id) {
                    true => Row::Group(*id as usize),
                    false => idle(&ids[row / 128 * 128..m.min(row / 128 * 128 + 128)]),
                };
                return ids.iter().enumerate().map(row).collect();
            }
            Self::Spans(spans) => {
                let span = |&(start, count): &(i32, i32)| {
                    cut(start.into())..cut(i64::from(start) + i64::from(count))
                };
                spans.iter().map(span).collect()
            }
            Self::PrefixSums(alignment, ends) => {
                let ends = ends.iter().map(|&end| cut(end.into()));
                let starts = [0].into_iter().chain(ends.clone());
                starts
                    .zip(ends)
                    .map(|(start, end)| start.next_multiple_of(*alignment)..end)
                    .collect()
            }
            Self::Masked(counts) => {
                let starts = (0..).map(|group| group * m);
                starts.zip(counts).map(|(start, &count)| start..start + cut(count.into())).collect()
            }
        };
        let matrices = if let Self::Masked(counts) = self { counts.len() } else { 1 };
        let mut rows = vec![Row::Untouched; matrices * m];
        for (group, span) in spans.into_iter().enumerate() {
            for row in span {
                let free = rows[row] == Row::Untouched;
                rows[row] = if free { Row::Group(group) } else { Row::Unspecified };
            }
        }
        rows
    }

    fn upload(&self, rig: &Rig) -> Outcome<[Tensor; 2]> {
        let (first, second) = match self {
            Self::Dense => Default::default(),
            Self::Spans(spans) => spans.iter().copied().unzip(),
            Self::RowIds(_, all) | Self::PrefixSums(_, all) | Self::Masked(all) => {
                (all.clone(), vec![])
            }
        };
        let upload = |values: Vec<i32>| rig.stream.upload(&values, &[values.len()]);
        Ok([upload(first)?, upload(second)?])
    }

    fn attach<'a>(&self, args: MxGemmArgs<'a>, [first, second]: &'a [Tensor; 2]) -> MxGemmArgs<'a> {
        match self {
            Self::Dense => args,
            Self::RowIds(..) => args.rows(GroupRows::RowIds(first.view())),
            Self::Spans(_) => args.rows(GroupRows::Spans(first.view(), second.view())),
            Self::PrefixSums(..) => args.rows(GroupRows::PrefixSums(first.view())),
            Self::Masked(_) => args.rows(GroupRows::Masked(first.view())),
        }
    }
}

pub fn name_of(weights: DType) -> &'static str {
    if weights == DType::E2M1 { "a8w4" } else { "a8w8" }
}

pub fn cases() -> Vec<Case> {
    let runs = |runs: &[(i32, usize)]| runs.iter().flat_map(|&(id, rows)| vec![id; rows]).collect();
    let ids = runs(&[(0, 128), (-1, 128), (2, 130), (-1, 3), (1, 65), (7, 1), (0, 1), (-1, 300)]);
    let many = (0..70).map(|group| (group * 3, if group % 23 == 0 { 3 } else { 0 })).collect();
    let wild =
        vec![(-5, 9), (i32::MAX, i32::MAX), (i32::MIN, -1), (30, i32::MAX), (35, 2), (9, -4)];
    let problems = [
        ("no_rows", Routing::Dense, [0, 16, 128]),
        ("one_row", Routing::Dense, [1, 16, 128]),
        ("decode", Routing::Dense, [2, 784, 384]),
        ("deep", Routing::Dense, [19, 48, 2944]),
        ("ragged", Routing::Dense, [291, 272, 256]),
        ("many_tiles", Routing::Dense, [33, 4368, 128]),
        ("tall", Routing::Dense, [4361, 16, 128]),
        ("row_ids", Routing::RowIds(3, ids), [756, 48, 256]),
        ("no_row_ids", Routing::RowIds(2, vec![-1; 200]), [200, 16, 128]),
        ("spans", Routing::Spans(vec![(301, 5), (0, 0), (31, 259), (1, 30)]), [310, 272, 256]),
        ("many_spans", Routing::Spans(many), [210, 16, 128]),
        ("wild_spans", Routing::Spans(wild), [41, 48, 128]),
        ("prefix_sums", Routing::PrefixSums(64, vec![128, 258, 258, 385]), [448, 48, 128]),
        ("wild_prefix_sums", Routing::PrefixSums(1, vec![7, -3, 5, i32::MAX]), [20, 16, 128]),
        ("masked", Routing::Masked(vec![5, 35, 0, 3]), [35, 272, 384]),
        ("wild_masked", Routing::Masked(vec![-1, i32::MAX, 0]), [3, 48, 128]),
        ("none_masked", Routing::Masked(vec![0, 0]), [128, 16, 128]),
    ];
    let mut cases = Vec::new();
    for weights in FORMATS {
        for (name, routing, sizes) in problems.clone() {
            let name = format!("mx_gemm::{}::{name}", name_of(weights));
            // The layouts differ in how rows are found, which the two largest problems add nothing to.
            let layouts = if sizes[0].max(sizes[1]) > 4096 { 1 } else { A_LAYOUTS.len() };
            let check =
                move |rig: &Rig, layout| check_random(rig, weights, layout, &routing, sizes);
            let body =
                move |rig: &Rig| A_LAYOUTS[..layouts].iter().try_for_each(|&a| check(rig, a));
            cases.push(Case::small(name, body));
        }
        let body = move |rig: &Rig| {
            check_random(rig, weights, MxLayout::ShuffledA, &Routing::Dense, [4400, 4400, 768])
        };
        cases.push(Case::model_sized(format!("mx_gemm::{}::whole_device", name_of(weights)), body));
    }
    cases
}

pub fn check_random(
    rig: &Rig,
    weights: DType,
    layout: MxLayout,
    routing: &Routing,
    [m, n, k]: [usize; 3],
) -> Outcome {
    let groups = routing.grouping().map(|(_, groups)| groups);
    let masked = groups.filter(|_| matches!(routing, Routing::Masked(_)));
    let mut a = HostMx::random(DType::E4M3, Shape { matrices: masked, rows: m, k }, m as u64);
    let b = HostMx::random(weights, Shape { matrices: groups, rows: n, k }, !(n as u64));
    for (row, kind) in routing.rows(m).into_iter().enumerate() {
        if matches!(kind, Row::Untouched | Row::Zero) {
            a.codes[row * k..][..k].fill(0x7F);
            a.scales[row * k / BLOCK..][..k / BLOCK].fill(0xFF);
        }
    }
    check(rig, &a, layout, &b, routing).map_err(|error| format!("{layout:?}: {error}").into())
}

/// Runs every kernel into an output with gaps between its rows, and hands `judge` the rest.
pub(super) fn run(
    rig: &Rig,
    a: &HostMx,
    layout: MxLayout,
    b: &HostMx,
    routing: &Routing,
    mut judge: impl FnMut(&[bf16]) -> Outcome,
) -> Outcome {
    let (n, vectors) = (b.shape.rows, routing.upload(rig)?);
    let op = MxGemm::new(b.dtype, a.shape.rows, n, a.shape.k).a_layout(layout);
    let op = routing.grouping().map_or(op, |(grouping, groups)| op.grouped(grouping, groups));
    let wide = Shape { k: n + 8, ..a.shape }.axes();
    let (a, b) = (a.upload(rig, layout)?, b.upload(rig, MxLayout::ShuffledB)?);
    rig.each_kernel(op, |plan| {
        let mut out = rig.output(DType::Bf16, &wide)?;
        let args =
            MxGemmArgs::new(a.view(), b.view(), out.view_mut().narrow(wide.len() - 1, 0..n)?);
        rig.run(plan, routing.attach(args, &vectors))?;
        let out = out.read::<bf16>(rig)?;
        let mut gaps = out.chunks(n + 8).flat_map(|row| &row[n..]);
        ensure!(gaps.all(|gap| gap.to_bits() == UNTOUCHED), "a gap between rows was written");
        judge(&out.chunks(n + 8).flat_map(|row| &row[..n]).copied().collect::<Vec<_>>())
    })
}

pub(super) fn check(
    rig: &Rig,
    a: &HostMx,
    layout: MxLayout,
    b: &HostMx,
    routing: &Routing,
) -> Outcome {
    let (n, k, rows) = (b.shape.rows, b.shape.k, routing.rows(a.shape.rows));
    let (a_values, b_values) = (a.values(), b.values());
    let mut wanted = vec![(0.0, 0.0); rows.len() * n];
    for (at, wanted) in wanted.iter_mut().enumerate() {
        let Row::Group(group) = rows[at / n] else { continue };
        let (a, b) = (&a_values[at / n * k..][..k], &b_values[(group * n + at % n) * k..][..k]);
        let add = |(sum, size), (a, b): (&f64, &f64)| (sum + a * b, size + (a * b).abs());
        *wanted = a.iter().zip(b).fold((0.0, 0.0), add);
    }
    run(rig, a, layout, b, routing, |out| {
        for (at, (&got, &(sum, size))) in out.iter().zip(&wanted).enumerate() {
            let right = match rows[at / n] {
                Row::Untouched => got.to_bits() == UNTOUCHED,
                Row::Zero => got.to_bits() == 0,
                Row::Unspecified => got.is_finite(),
                Row::Group(_) if f64::is_nan(sum) => got.is_nan(),
                Row::Group(_) => {
                    (got.to_f64() - sum).abs() <= BF16_ROUNDING * sum.abs() + SUM_ERROR * size
                }
            };
            ensure!(right, "out[{}, {}] is {got}, not {sum}", at / n, at % n);
        }
        Ok(())
    })
}
