//! The weight-only formats: their GEMM, on the problems and the oracle of the MX GEMM, and their encoder.

mod stored;

use rand::Rng;
pub use stored::Stored;

use super::mx::Shape;
use super::mx::gemm::{Sums, oracle_of_values, problems, run_with_gaps};
use super::numbers::{E4M3, rng};
use super::placed::*;
use super::split::Split;
use super::{Case, Outcome, Rig, expect_invalid};
use crate::format::WeightOnly;
use crate::ops::WeightFormat::{self, Bf16, Fp8Row, Int4, Nvfp4};
use crate::ops::{Grouping, Weight, WeightOnlyGemm, WeightOnlyGemmArgs};
use crate::{BackendKind, DType, Plan, View, ViewMut, bf16};

pub const FORMATS: [WeightFormat; 4] = [Bf16, Fp8Row, Nvfp4, Int4];
pub const NOT_ON_ROCM: &str = "there is no weight-only GEMM for gfx1250";

/// Of [`Stored::zeros`].
pub fn variants(format: WeightFormat) -> std::ops::Range<usize> {
    0..if format == Int4 { 24 } else { 1 }
}

pub fn cases() -> Vec<Case> {
    let mut cases = vec![Case::small("weight_only_gemm::bad_operands", bad_operands)];
    let empty = [
        ("no_columns", Split::Dense, [3, 0, 128]),
        ("no_groups", Split::RowIds { groups: 0, ids: vec![0; 5] }, [5, 16, 128]),
    ];
    for format in FORMATS {
        let name = |case: &str| format!("weight_only_gemm::{format}::{case}");
        for (variant, (case, split, sizes)) in
            problems().into_iter().chain(empty.clone()).enumerate()
        {
            cases.push(Case::small(name(case), move |rig| {
                check_random(rig, format, &split, sizes, variant)
            }));
        }
        cases.extend([
            Case::small(name("depths"), move |rig| depths(rig, format)),
            Case::small(name("every_code"), move |rig| every_code(rig, format)),
            Case::small(name("nan"), move |rig| nan(rig, format)),
            Case::small(name("fp32_output"), move |rig| fp32_output(rig, format)),
            Case::model_sized(name("whole_device"), move |rig| {
                check_random(rig, format, &Split::Dense, [2200, 2224, 640], 0)
            }),
        ]);
    }
    cases.into_iter().map(|case| case.skipped_on(BackendKind::Rocm, NOT_ON_ROCM)).collect()
}

/// The variant also chooses the type of `a`, and the gaps between rows.
pub fn check_random(
    rig: &Rig,
    format: WeightFormat,
    split: &Split,
    [m, n, k]: [usize; 3],
    variant: usize,
) -> Outcome {
    let (fates, input) = (split.fates(m), FLOATS[variant / 2 % 3]);
    let mut a = random(&mut rng(m as u64), input, fates.len() * k, 1.0);
    for (row, _) in a.chunks_mut(k).zip(&fates).filter(|(_, fate)| fate.is_idle()) {
        row.fill(f64::NAN);
    }
    let b = Stored::random(format, [split.group_axes()[1].unwrap_or(1), n, k], variant);
    let margins = Margins::ALL[variant % 3];
    check(rig, (&a, input, margins), &b, split, m)
}

type Activations<'a> = (&'a [f64], DType, Margins);

fn check(rig: &Rig, a: Activations<'_>, b: &Stored, split: &Split, m: usize) -> Outcome {
    let values: Vec<_> = a.0.iter().map(|&value| rounded(DType::Bf16, value)).collect();
    let sizes = [b.shape[1], b.shape[2]];
    run(
        rig,
        a,
        b,
        split,
        m,
        oracle_of_values(&values, &b.values(), sizes, split.fates(m), Sums::Fp32),
    )
}

fn run(
    rig: &Rig,
    (a, input, margins): Activations<'_>,
    b: &Stored,
    split: &Split,
    m: usize,
    judge: impl FnMut(&[bf16]) -> Outcome,
) -> Outcome {
    let ([masked, groups, _], [_, n, k]) = (split.group_axes(), b.shape);
    let a = Placed::input(rig, a, input, &Shape { matrices: masked, rows: m, k }.axes(), margins)?;
    let shape = &b.shape[usize::from(groups.is_none())..];
    let (stored, vectors) = (b.upload_with_margins(rig, shape, margins.0 > 0)?, split.upload(rig)?);
    let op = WeightOnlyGemm::new(b.format, m, n, k).input(input);
    let op = split.grouping().map_or(op, |grouping| op.grouped(grouping, split.groups()));
    let launch = |plan: &Plan<_>, out: ViewMut<'_>| {
        let args = WeightOnlyGemmArgs::new(a.view(), b.inside(stored.view())?, out);
        rig.run(plan, vectors.rows().into_iter().fold(args, WeightOnlyGemmArgs::rows))
    };
    run_with_gaps(rig, op, Shape { matrices: masked, rows: m, k: n }, launch, judge)
}

/// Every `k` that ends inside a step of 128, with few rows and with many.
fn depths(rig: &Rig, format: WeightFormat) -> Outcome {
    let multiple = if matches!(format, Nvfp4 | Int4) { 32 } else { 16 };
    for (variant, k) in (multiple..=288).step_by(multiple).enumerate() {
        for m in [1, 9, 70] {
            check_random(rig, format, &Split::Dense, [m, 48, k], variant + m)
                .map_err(|error| format!("m = {m}, k = {k}: {error}"))?;
        }
    }
    Ok(())
}

/// Each row of `a` picks out one column of `b`, so every weight shows by itself. The scales have all
/// of their type's bits, and NVFP4's take every finite value that is not negative. Some of INT4's are
/// far from 1, where a GPU decodes in another way.
fn every_code(rig: &Rig, format: WeightFormat) -> Outcome {
    const N: usize = 128;
    const K: usize = 288;
    let identity: Vec<_> = (0..K * K).map(|at| f64::from(at / K == at % K)).collect();
    for variant in variants(format) {
        let (mut b, rng) = (Stored::random(format, [1, N, K], variant), &mut rng(5));
        let exponents = if b.scale_type == DType::F16 { [0, 0, 9, 15] } else { [0, -40, 9, 90] };
        let quarter = b.scales.len() / 4;
        for (at, scale) in b.scales.iter_mut().enumerate() {
            let size = 2f64.powi(exponents[at / quarter]);
            match format {
                Nvfp4 => *scale = E4M3[at % 0x7F],
                Int4 => {
                    *scale = rounded(b.scale_type, size * rng.random_range(-1.0..1.0f64).powi(5))
                }
                _ => {}
            }
        }
        let values = b.values();
        run(rig, (&identity, DType::Bf16, Margins::NONE), &b, &Split::Dense, K, |out| {
            for (at, got) in out.iter().enumerate() {
                let value = values[at % N * K + at / N];
                // Before it is rounded to BF16, the product has 15 bits at least.
                let slack = value.abs() / 32768.0
                    + b.scales[b.scale_index(at % N * K + at / N)].abs() / 1e6
                        * f64::from(format == Int4);
                let right = rounds_from(DType::Bf16, got.to_f64(), value, slack);
                ensure!(
                    right,
                    "variant {variant}: b[{}, {}] gave {got}, not {value}",
                    at % N,
                    at / N
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// A NaN reaches only its own row or column.
fn nan(rig: &Rig, format: WeightFormat) -> Outcome {
    let ([m, n, k], at) = ([40, 32, 416], 17 * 416 + 300);
    let mut a = random(&mut rng(1), DType::Bf16, m * k, 1.0);
    a[k + 77] = f64::NAN;
    for variant in variants(format).take(3) {
        let mut b = Stored::random(format, [1, n, k], variant);
        let group = b.scale_index(at);
        match format {
            Bf16 => b.codes[at] = 0x7FC0,
            Fp8Row => (b.codes[at], b.scales[3]) = (0xFF, f64::NAN),
            _ => b.scales[group] = f64::NAN,
        }
        for m in [3, m] {
            check(rig, (&a[..m * k], DType::Bf16, Margins::NONE), &b, &Split::Dense, m)?;
        }
    }
    Ok(())
}

fn fp32_output(rig: &Rig, format: WeightFormat) -> Outcome {
    for [m, n, k] in [[3, 48, 416], [150, 272, 96]] {
        let (a, b) =
            (random(&mut rng(2), DType::Bf16, m * k, 1.0), Stored::random(format, [1, n, k], 1));
        let input = Placed::input(rig, &a, DType::Bf16, &[m, k], Margins::NONE)?;
        let (weights, b) = (b.upload(rig, &[n, k])?, b.values());
        rig.each_kernel(WeightOnlyGemm::new(format, m, n, k).output(DType::F32), |plan| {
            let mut out = Placed::output(rig, DType::F32, &[m, n], Margins::ALIGNED)?;
            rig.run(plan, WeightOnlyGemmArgs::new(input.view(), weights.view(), out.view_mut()))?;
            for (at, got) in out.read(rig)?.into_iter().enumerate() {
                let products =
                    a[at / n * k..][..k].iter().zip(&b[at % n * k..]).map(|(a, b)| a * b);
                let sum: f64 = products.clone().sum();
                let right = (got - sum).abs() <= Sums::Fp32.allowed_error(products);
                ensure!(right, "out[{}, {}] is {got}, not {sum}", at / n, at % n);
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// `Weight::quantize` gives each value the nearest code under a scale that wastes no range.
pub fn from_floats(rig: &Rig, format: WeightFormat) -> Outcome {
    let shape @ [_, n, k] = [3, 16, 96];
    let mut values = random(&mut rng(4), DType::F16, shape.iter().product(), 1.0);
    values[..n * k].iter_mut().for_each(|value| *value *= 64.0);
    values[2 * n * k..].fill(0.0);
    values[(n + 1) * k + 40] = f64::INFINITY;
    let x = Placed::input(rig, &values, DType::F16, &shape, Margins::ODD)?;
    let Weight::WeightOnly(made) = Weight::quantize(&rig.stream, x.view(), format)? else {
        return Err("the layer cannot take the result".into());
    };
    let stored = Stored::download(rig, format, shape, made.view())?;
    for (values, got) in values.chunks(stored.group).zip(stored.values().chunks(stored.group)) {
        let largest = values.iter().fold(0.0, |most, value| value.abs().max(most));
        for (&value, &got) in values.iter().zip(got) {
            // Half a step, and what rounding the scale may add.
            let allowed = match format {
                Bf16 => value.abs() / 256.0,
                Fp8Row => value.abs() / 16.0 + largest / 448.0 / 1024.0,
                Nvfp4 => (value.abs() / 5.0).max(largest / 24.0 * 17.0 / 16.0),
                _ => largest / 15.0 + largest / 256.0,
            };
            let right = match format {
                Bf16 if value.is_infinite() => got == value,
                Fp8Row | Nvfp4 | Int4 if largest.is_infinite() => got.is_nan(),
                _ => (got - value).abs() <= allowed,
            };
            ensure!(right, "{value} became {got} in a group whose largest is {largest}");
        }
    }
    let quantize = |dtype, shape: &[usize]| {
        Weight::quantize(&rig.stream, rig.stream.zeros(dtype, shape)?.view(), format)
    };
    expect_invalid(quantize(DType::F32, &[128]), "x", "2 or 3 axes", "[128]")?;
    expect_invalid(quantize(DType::F32, &[16, 24]), "x", "multiple of", "[16, 24]")?;
    expect_invalid(quantize(DType::I32, &[32, 128]), "x", "one of", "I32")
}

fn bad_operands(rig @ Rig { device, stream }: &Rig) -> Outcome {
    let plan = |format, n, k| device.plan(WeightOnlyGemm::new(format, 4, n, k));
    expect_invalid(plan(WeightFormat::Mxfp4, 16, 128), "format", "weight-only", "Mxfp4")?;
    expect_invalid(plan(Bf16, 24, 128), "n", "multiple of 16", "24")?;
    expect_invalid(plan(Bf16, 16, 0), "k", "positive", "0")?;
    expect_invalid(plan(Int4, 16, 48), "k", "multiple of 32", "48")?;
    expect_invalid(plan(Nvfp4, usize::MAX, 32), "n", "at most", "1844")?;

    let op = |format| WeightOnlyGemm::new(format, 4, 32, 192);
    expect_invalid(device.plan(op(Bf16).output(DType::F16)), "output", "one of", "F16")?;
    let upload = |format| Stored::zeros(format, [1, 32, 192], 3).upload(rig, &[32, 192]);
    let (nvfp4, int4, a) = (upload(Nvfp4)?, upload(Int4)?, stream.zeros(DType::Bf16, &[4, 192])?);
    let (nvfp4, int4) = (nvfp4.view(), int4.view());
    let mut out = rig.output(DType::Bf16, &[4, 32])?;
    let mut run = |op: WeightOnlyGemm, b: WeightOnly<View<'_>>| {
        let plan = device.plan(op)?;
        let args = WeightOnlyGemmArgs::new(a.view(), b, out.view_mut());
        plan.run(stream, args, stream.workspace(plan.workspace_bytes())?.view_mut())
    };
    expect_invalid(run(op(Int4), nvfp4), "b.codes", "I4", "E2M1")?;
    expect_invalid(run(op(Int4).input(DType::F32), int4), "a", "F32", "Bf16")?;
    expect_invalid(run(op(Int4).grouped(Grouping::Spans, 1), int4), "rows", "Spans", "None")?;
    for group in [0, 16, 96] {
        let b = WeightOnly { group, ..int4 };
        expect_invalid(run(op(Int4), b), "b.group", "power of two", &group.to_string())?;
    }
    expect_invalid(
        run(op(Int4), WeightOnly { group: 32, ..int4 }),
        "b.scales",
        "[32, 6]",
        "[32, 3]",
    )?;
    expect_invalid(
        run(op(Int4), WeightOnly { scales: None, ..int4 }),
        "b.scales",
        "given",
        "None",
    )?;
    let with_zeros = nvfp4.zero_points(int4.zero_points);
    expect_invalid(run(op(Nvfp4), with_zeros), "b.zero_points", "absent", "Some")?;
    let no_factor = WeightOnly { tensor_scales: None, ..nvfp4 };
    expect_invalid(run(op(Nvfp4), no_factor), "b.tensor_scales", "given", "None")?;
    ensure!(out.read_bytes(rig)?.iter().all(|&byte| byte == 0xFF), "a refused run wrote `out`");
    Ok(())
}
