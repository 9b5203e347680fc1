//! The GEMM of FP8 activations and FP4 weights, on the problems and the oracle of the MX GEMM.

use rand::Rng;

use super::gemm::{Sums, oracle, problems, run_with_gaps};
use super::gemm_faults::expect_all;
use super::{BLOCK, HostMx, Shape, code_of, fp8_fp4_models};
use crate::conformance::gemm::Spec;
use crate::conformance::gemm::operands::{Placement, Quantized};
use crate::conformance::gemm::oracle::Decode;
use crate::conformance::numbers::rng;
use crate::conformance::split::Split;
use crate::conformance::{Case, Outcome, Rig, expect_invalid};
use crate::format::{Fp8, Mx, MxLayout, ScaleBlock};
use crate::ops::{Fp8Fp4Gemm, Fp8Fp4GemmArgs, Grouping};
use crate::{BackendKind, DType, Plan, View, ViewMut, bf16};

pub const B_LAYOUTS: [MxLayout; 2] = [MxLayout::RowMajor, MxLayout::ShuffledB];
pub const NOT_ON_ROCM: &str = "gfx1250 has no GEMM with 1x128 scales; it runs the MX GEMM";

const FP4: DType = DType::E2M1;

/// The layout of the weights, and the precision of the sums.
#[derive(Clone, Copy)]
struct Form {
    layout: MxLayout,
    sums: Sums,
}

pub fn cases() -> Vec<Case> {
    let mut cases = vec![Case::small("fp8_fp4_gemm::bad_operands", bad_operands)];
    let empty = [
        ("no_columns", Split::Dense, [3, 0, 128]),
        ("no_groups", Split::RowIds { groups: 0, ids: vec![0; 5] }, [5, 16, 128]),
    ];
    let forms = Sums::ALL.map(|sums| B_LAYOUTS.map(|layout| Form { layout, sums }));
    for &form in forms.as_flattened() {
        let name = |case: &str| format!("{}::{:?}::{case}", family(form.sums), form.layout);
        for (case, split, [m, n, k]) in problems().into_iter().chain(empty.clone()) {
            cases.push(Case::small(name(case), move |rig| {
                let plain = Spec::new(split.clone(), m, n, k);
                check_form(rig, &plain, form)?;
                let windows = Spec { windows: true, column_major_scales: true, ..plain };
                check_form(rig, &windows, form).map_err(|why| format!("windows: {why}").into())
            }));
        }
        let wrong_hint = Spec {
            expected_rows: Some(1),
            ..Spec::new(Split::Masked { counts: vec![390, 129] }, 400, 144, 256)
        };
        cases.extend([
            Case::small(name("wrong_hint"), move |rig| check_form(rig, &wrong_hint, form)),
            Case::small(name("every_code"), move |rig| every_code(rig, form)),
            Case::small(name("long_sum"), move |rig| long_sum(rig, form)),
            Case::small(name("odd_scales"), move |rig| odd_scales(rig, form)),
            Case::small(name("far_scales_and_nan"), move |rig| far_scales_and_nan(rig, form)),
            Case::small(name("spread_scales"), move |rig| spread_scales(rig, form)),
            Case::small(name("batch_invariance"), move |rig| batch_invariance(rig, form)),
            Case::model_sized(name("whole_device"), move |rig| {
                check_form(rig, &Spec::dense(2200, 2224, 640), form)
            }),
        ]);
    }
    let cases = cases.into_iter().chain(fp8_fp4_models::cases());
    cases.map(|case| case.skipped_on(BackendKind::Rocm, NOT_ON_ROCM)).collect()
}

pub(super) fn family(sums: Sums) -> &'static str {
    if sums == Sums::Fp8 { "fp8_fp4_gemm::fp8_tensor_cores" } else { "fp8_fp4_gemm" }
}

pub(super) fn descriptor(spec: &Spec, sums: Sums) -> Fp8Fp4Gemm {
    let op = Fp8Fp4Gemm::new(spec.m, spec.n, spec.k).fp8_tensor_cores(sums == Sums::Fp8);
    let op = spec.split.grouping().map_or(op, |form| op.grouped(form, spec.split.groups()));
    spec.expected_rows.map_or(op, |rows| op.expected_rows(rows))
}

/// With scales that are no powers of two, and NaN in the rows of no group.
pub(super) fn random_activations(spec: &Spec) -> Quantized {
    let mut a = Quantized::random(1, spec.split.group_axes()[0], spec.m, spec.k, 1);
    for run in spec.split.runs(spec.m).iter().filter(|run| run.fate.is_idle()) {
        a.spoil(run.matrix, &run.rows);
    }
    a
}

fn random_operands(spec: &Spec) -> (Quantized, HostMx) {
    let shape = Shape { matrices: spec.split.group_axes()[1], rows: spec.n, k: spec.k };
    (random_activations(spec), HostMx::random(FP4, shape, 2))
}

pub fn check_random(rig: &Rig, spec: &Spec, layout: MxLayout) -> Outcome {
    Sums::ALL.into_iter().try_for_each(|sums| check_form(rig, spec, Form { layout, sums }))
}

fn check_form(rig: &Rig, spec: &Spec, form: Form) -> Outcome {
    let (a, b) = random_operands(spec);
    check(rig, spec, &a, &b, form)
}

fn check(rig: &Rig, spec: &Spec, a: &Quantized, b: &HostMx, form: Form) -> Outcome {
    let (fates, m) = (spec.split.fates(spec.m), spec.m);
    let rows = (0..fates.len()).flat_map(|row| a.decode(row / m, row % m, &(0..spec.k)));
    run(rig, spec, a, b, form, oracle(&rows.collect::<Vec<_>>(), b, fates, form.sums))
}

fn run(
    rig: &Rig,
    spec: &Spec,
    a: &Quantized,
    b: &HostMx,
    form: Form,
    judge: impl FnMut(&[bf16]) -> Outcome,
) -> Outcome {
    let Form { layout, sums } = form;
    let (a, vectors) = (a.upload(rig, spec, false)?, spec.split.upload(rig)?);
    // Shuffled weights are contiguous, so only plain ones can be a window.
    let windows = spec.windows && layout == MxLayout::RowMajor;
    let stored = if windows { among_nan(rig, b)? } else { b.upload(rig, layout)? };
    let mut b = stored.view();
    if windows {
        let (codes, scales) = (inside(b.codes, CODE_MARGIN)?, inside(b.scales, SCALE_MARGIN)?);
        b = Mx::new(codes, scales, layout);
    }
    let launch = |plan: &Plan<_>, out: ViewMut<'_>| {
        let args = Fp8Fp4GemmArgs::new(a.view()?, b, out);
        rig.run(plan, vectors.rows().into_iter().fold(args, Fp8Fp4GemmArgs::rows))
    };
    let out = Shape { matrices: spec.split.group_axes()[2], rows: spec.m, k: spec.n };
    run_with_gaps(rig, descriptor(spec, sums).b_layout(layout), out, launch, judge)
}

/// The rows and the bytes around a window of weights: the least alignment that each part may have.
const CODE_MARGIN: usize = 16;
const SCALE_MARGIN: usize = 4;

fn among_nan(rig: &Rig, b: &HostMx) -> Outcome<Mx> {
    let ([codes, scales], Shape { matrices, rows, k }) = (b.stored(MxLayout::RowMajor), b.shape);
    let upload = |bytes: &[u8], dtype: DType, row_bytes, margin| {
        let place = Placement { group_axis: matrices, margin, transposed: false };
        let (bytes, mut shape) = place.lay_out(bytes, [rows, row_bytes]);
        shape[1 + usize::from(matrices.is_some())] *= 8 / dtype.bits();
        rig.stream.upload_bytes(&bytes, dtype, &shape)
    };
    let codes = upload(&codes, FP4, k / 2, CODE_MARGIN)?;
    Ok(Mx::new(codes, upload(&scales, DType::E8M0, k / BLOCK, SCALE_MARGIN)?, MxLayout::RowMajor))
}

fn inside(outer: View<'_>, margin: usize) -> Outcome<View<'_>> {
    let (last, elements) = (outer.shape().len() - 1, margin * 8 / outer.dtype().bits());
    let (rows, columns) = (outer.shape()[last - 1], outer.shape()[last]);
    Ok(outer.narrow(last - 1, margin..rows - margin)?.narrow(last, elements..columns - elements)?)
}

/// Each FP8 code times each FP4 code at each place of a step, with no other term in the sum.
fn every_code(rig: &Rig, form: Form) -> Outcome {
    let spec = Spec::dense(256, 16, 128);
    let (mut a, mut b) = random_operands(&spec);
    a.codes.fill(0);
    (0..256).for_each(|code| a.codes[code * 128 + code % 128] = code as u8);
    b.codes.iter_mut().enumerate().for_each(|(at, code)| *code = ((at / 128 + at) % 16) as u8);
    check(rig, &spec, &a, &b, form)
}

/// A sum of fewer bits than FP32's would lose the small products.
fn long_sum(rig: &Rig, form: Form) -> Outcome {
    let spec = Spec::dense(3, 16, 8320);
    let mut a = random_activations(&spec);
    a.scales.fill(1.0);
    a.codes.fill(code_of(DType::E4M3, 1.0));
    a.codes.chunks_mut(spec.k).for_each(|row| row[..128].fill(code_of(DType::E4M3, 256.0)));
    let b = HostMx::filled(FP4, Shape::matrix(spec.n, spec.k), 1.0);
    run(rig, &spec, &a, &b, form, |out| expect_all(out, 40_960.0))
}

/// Each scale in every block of one row, and in only the middle block of the next.
fn odd_scales(rig: &Rig, form: Form) -> Outcome {
    let scales = [0.0, -0.0, -0.3, 1.3e-30, f32::MIN_POSITIVE, 7e-39, -1.7e30, f32::NAN];
    let spec = Spec::dense(2 * scales.len() + 1, 48, 384);
    let (mut a, b) = random_operands(&spec);
    for (two_rows, scale) in a.scales.chunks_mut(6).zip(scales) {
        two_rows[..3].fill(scale);
        two_rows[4] = scale;
    }
    check(rig, &spec, &a, &b, form)
}

/// Scales 2^200 apart that cancel, and NaNs that must reach only their own row or column.
fn far_scales_and_nan(rig: &Rig, form: Form) -> Outcome {
    let (spec, shifts) = (Spec::dense(5, 32, 512), [-100i8, 0, 100, 40]);
    let (mut a, mut b) = random_operands(&spec);
    for (scale, shift) in a.scales.iter_mut().zip(shifts.into_iter().cycle()) {
        *scale *= 2f32.powi(shift.into());
    }
    for (step, shift) in b.scales.chunks_mut(128 / BLOCK).zip(shifts.into_iter().cycle()) {
        step.iter_mut().for_each(|scale| *scale = scale.wrapping_add_signed(-shift));
    }
    a.codes[spec.k + 77] = 0xFF;
    b.scales[17 * spec.k / BLOCK + 5] = 0xFF;
    check(rig, &spec, &a, &b, form)
}

/// Each row of `a` picks out one column of `b`, so a single rounded weight shows. The scales of a
/// row of `b` rise, fall or jump about, by steps of every size up to 2^32. Some blocks are zeros
/// under the smallest or the largest scale, and some have a scale of NaN.
fn spread_scales(rig: &Rig, form: Form) -> Outcome {
    let (spec, rng) = (Spec::dense(640, 304, 640), &mut rng(3));
    let (mut a, mut b) = random_operands(&spec);
    a.codes.fill(0);
    a.codes.iter_mut().step_by(spec.k + 1).for_each(|code| *code = code_of(DType::E4M3, 1.0));
    let rows = b.scales.chunks_mut(spec.k / BLOCK).zip(b.codes.chunks_mut(spec.k));
    for (row, (scales, codes)) in rows.enumerate() {
        let (step, first) = ((row / 3 % 33) as i32, rng.random_range(45..80));
        for (block, (scale, codes)) in (0..).zip(scales.iter_mut().zip(codes.chunks_mut(BLOCK))) {
            let steps = [block / 4, (19 - block) / 4, rng.random_range(0..5)][row % 3];
            *scale = (first + step * steps) as u8;
            match rng.random_range(0..200) {
                0 => *scale = 0xFF,
                draw @ 1..20 => {
                    *scale = [0, 0xFE][draw % 2];
                    codes.iter_mut().for_each(|code| *code &= 8);
                }
                _ => {}
            }
        }
    }
    check(rig, &spec, &a, &b, form)?;
    // Fewer rows take narrower instructions, each of which has code of its own for such scales.
    for m in (9..128).step_by(16) {
        let spec = Spec::dense(m, spec.n, spec.k);
        check(rig, &spec, &random_activations(&spec), &b, form)?;
    }
    Ok(())
}

/// A row's bits depend neither on its place, its neighbours and their number, nor on the kernel.
fn batch_invariance(rig: &Rig, form: Form) -> Outcome {
    let (n, k, blocks) = (32, 640, 5);
    let (row, b) = random_operands(&Spec::dense(1, n, k));
    let mut first: Option<Vec<bf16>> = None;
    for (m, place) in [(1, 0), (33, 32), (131, 67)] {
        let spec = Spec::dense(m, n, k);
        let mut a = random_activations(&spec);
        a.scales.iter_mut().for_each(|scale| *scale *= 1000.0);
        a.codes[place * k..][..k].copy_from_slice(&row.codes);
        a.scales[place * blocks..][..blocks].copy_from_slice(&row.scales);
        run(rig, &spec, &a, &b, form, |out| {
            let got = &out[place * n..][..n];
            ensure!(got == first.get_or_insert_with(|| got.to_vec()), "the row changed at m = {m}");
            Ok(())
        })?;
    }
    Ok(())
}

fn bad_operands(rig @ Rig { device, stream }: &Rig) -> Outcome {
    let op = Fp8Fp4Gemm::new(4, 32, 128);
    expect_invalid(device.plan(Fp8Fp4Gemm::new(1, 24, 128)), "n", "multiple of 16", "24")?;
    expect_invalid(device.plan(Fp8Fp4Gemm::new(1, 16, 2880)), "k", "multiple of 128", "2880")?;
    expect_invalid(device.plan(Fp8Fp4Gemm::new(1, 16, 0)), "k", "positive", "0")?;
    expect_invalid(device.plan(Fp8Fp4Gemm::new(usize::MAX, 16, 128)), "m", "at most", "1844")?;
    let activations = op.b_layout(MxLayout::ShuffledA);
    expect_invalid(device.plan(activations), "b_layout", "RowMajor or ShuffledB", "ShuffledA")?;

    let fp8 = |block| Fp8::zeros(stream, &[4, 128], block);
    let mx = |codes, layout| Mx::zeros(stream, codes, &[32, 128], layout);
    let (a, tiles) = (fp8(ScaleBlock::Row)?, fp8(ScaleBlock::Tile)?);
    let (b, shuffled) = (mx(FP4, MxLayout::RowMajor)?, mx(FP4, MxLayout::ShuffledB)?);
    let mxfp8 = mx(DType::E4M3, MxLayout::RowMajor)?;
    let wide = Mx::zeros(stream, FP4, &[32, 256], MxLayout::RowMajor)?;
    let mut out = rig.output(DType::Bf16, &[4, 32])?;
    let mut run = |op: Fp8Fp4Gemm, a: Fp8<View<'_>>, b: Mx<View<'_>>| {
        device.plan(op)?.run(stream, Fp8Fp4GemmArgs::new(a, b, out.view_mut()), None)
    };
    expect_invalid(run(op, tiles.view(), b.view()), "a", "Row", "Tile")?;
    expect_invalid(run(op, a.view(), shuffled.view()), "b", "RowMajor", "ShuffledB")?;
    expect_invalid(run(op, a.view(), mxfp8.view()), "b.codes", "E2M1", "E4M3")?;
    let grouped = op.grouped(Grouping::Spans, 1);
    expect_invalid(run(grouped, a.view(), b.view()), "rows", "Spans", "None")?;
    let shifted = Mx::new(wide.codes.view().narrow(1, 16..144)?, b.scales.view(), b.layout);
    expect_invalid(run(op, a.view(), shifted), "b.codes", "aligned to 16 bytes", "0x")?;
    let shifted = Mx::new(b.codes.view(), wide.scales.view().narrow(1, 1..5)?, b.layout);
    expect_invalid(run(op, a.view(), shifted), "b.scales", "aligned to 4 bytes", "0x")?;
    ensure!(out.read_bytes(rig)?.iter().all(|&byte| byte == 0xFF), "a refused run wrote `out`");
    Ok(())
}
