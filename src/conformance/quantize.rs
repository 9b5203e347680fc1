//! FP8 quantize and dequantize. The rules fix every bit, so the oracle does too.

use std::collections::HashMap;

use super::numbers::{E4M3, rng};
use super::placed::*;
use super::{Case, Outcome, Rig, expect_invalid};
use crate::DType;
use crate::format::{Fp8, Fp8Scales, ScaleBlock};
use crate::ops::{Dequantize, DequantizeArgs, Quantize, QuantizeArgs};

pub const BLOCKS: [ScaleBlock; 3] = [ScaleBlock::Row, ScaleBlock::Column, ScaleBlock::Tile];
pub const SCALES: [Fp8Scales; 2] = [Fp8Scales::F32, Fp8Scales::PowerOfTwo];

#[derive(Clone, Debug)]
pub struct Spec {
    pub rows: Rows,
    pub block: ScaleBlock,
    pub dtype: DType,
    pub scales: Fp8Scales,
    pub margins: Margins,
    pub column_major_scales: bool,
}

impl Spec {
    pub fn new(rows: Rows, block: ScaleBlock) -> Self {
        let (scales, margins) = Default::default();
        Self { rows, block, dtype: DType::Bf16, scales, margins, column_major_scales: false }
    }
}

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::small("quantize::tiny_and_zero_blocks", tiny_and_zero_blocks),
        Case::small("quantize::every_code_and_tie", every_code_and_tie),
        Case::small("quantize::bad_operands", bad_operands),
    ];
    for block in BLOCKS {
        let mut add = |name: &str, specs: Vec<Spec>| {
            let name = format!("quantize::{block:?}::{name}").to_lowercase();
            cases.push(Case::small(name, move |rig| {
                specs.iter().try_for_each(|s| check_random(rig, s))
            }));
        };
        let of = |rows| Spec::new(rows, block);
        let typed = |dtype| {
            let aligned = Spec { dtype, margins: Margins::ALIGNED, ..of(Rows::matrix(131, 136)) };
            let odd = Spec { rows: Rows::matrix(9, 131), margins: Margins::ODD, ..aligned.clone() };
            [Spec { column_major_scales: true, ..aligned }, Spec { scales: SCALES[1], ..odd }]
        };
        add("types_strides_and_partial_blocks", FLOATS.map(typed).concat());
        add("batch", vec![of(Rows { matrices: Some(3), ..Rows::matrix(130, 192) })]);
        add("masked", vec![of(Rows::masked(Integers::i32([5, 8, 0, 3]), 128, 256))]);
        add("garbage_counts", vec![of(Rows::masked(garbage_counts(), 9, 24))]);
        let nothing =
            [Rows::matrix(0, 128), Rows::matrix(4, 0), Rows::masked(Integers::i32([]), 4, 8)];
        add("empty", nothing.map(of).into());
        let name = |case| format!("quantize::{block:?}::{case}").to_lowercase();
        cases.push(Case::small(name("not_finite"), move |rig| not_finite(rig, block)));
        let large = of(Rows::masked(Integers::i32([700, 0, 1, 1024]), 1024, 2880));
        cases.push(Case::model_sized(name("many_tiles"), move |rig| check_random(rig, &large)));
    }
    cases
}

/// The code's value for each element, and the scales by their index. Both leave out what is masked.
pub fn oracle(spec: &Spec, values: &[f64]) -> (Vec<f64>, HashMap<[usize; 3], f64>) {
    let mut scales = HashMap::new();
    for (index, value) in values.iter().enumerate().filter(|(_, value)| !is_untouched(**value)) {
        let largest: &mut f64 = scales.entry(block_of(spec, index)).or_default();
        *largest = largest.max(if value.is_nan() { f64::INFINITY } else { value.abs() });
    }
    for scale in scales.values_mut() {
        let exact = (*scale / 448.0).max(2f64.powi(-126));
        *scale = match spec.scales {
            _ if exact.is_infinite() => f64::NAN,
            Fp8Scales::PowerOfTwo => 2f64.powi(exact.log2().ceil() as i32),
            _ => rounded(DType::F32, exact),
        };
    }
    let code = |(index, &value): (usize, &f64)| {
        if is_untouched(value) {
            return value;
        }
        let inverse = rounded(DType::F32, 1.0 / scales[&block_of(spec, index)]);
        rounded(DType::E4M3, rounded(DType::F32, value * inverse))
    };
    (values.iter().enumerate().map(code).collect(), scales)
}

/// What the codes and scales of [`oracle`] stand for.
pub fn dequantized(spec: &Spec, codes: &[f64], scales: &HashMap<[usize; 3], f64>) -> Vec<f64> {
    let value = |(index, &code): (usize, &f64)| match is_untouched(code) {
        true => code,
        false => rounded(spec.dtype, code * scales[&block_of(spec, index)]),
    };
    codes.iter().enumerate().map(value).collect()
}

fn block_of(Spec { rows, block, .. }: &Spec, index: usize) -> [usize; 3] {
    let (row, column) = (index / rows.columns, index % rows.columns);
    let height = if *block == ScaleBlock::Row { 1 } else { 128 };
    let width = if *block == ScaleBlock::Column { 1 } else { 128 };
    [row / rows.rows, row % rows.rows / height, column / width]
}

/// Magnitudes vary by row and by column, so that no two blocks have one scale.
pub fn check_random(rig: &Rig, spec: &Spec) -> Outcome {
    let columns = spec.rows.columns;
    let mut values = random(&mut rng(1), DType::F32, spec.rows.all_rows() * columns, 1.0);
    for (index, value) in values.iter_mut().enumerate() {
        let spread = (index / columns % 7 + index % columns / 50 % 5) as i32;
        *value = rounded(spec.dtype, *value * 2f64.powi(spread - 6));
    }
    spec.rows.mask(&mut values);
    check(rig, spec, &values).map(drop).map_err(|error| format!("{spec:?}: {error}").into())
}

/// Converts both ways, and returns the result.
fn check(rig: &Rig, spec: &Spec, values: &[f64]) -> Outcome<Vec<f64>> {
    let &Spec { ref rows, block, dtype, margins, .. } = spec;
    let (shape, counts) = (rows.shape(), rows.upload_counts(rig)?);
    let mut scale_shape = block.scale_shape(&shape);
    let (down, across) = (shape.len() - 2, shape.len() - 1);
    let swapped = if spec.column_major_scales { down } else { across };
    scale_shape.swap(swapped, across);
    let input = Placed::input(rig, values, dtype, &shape, margins)?;
    let mut codes = Placed::output(rig, DType::E4M3, &shape, margins)?;
    let mut scales = Placed::output(rig, DType::F32, &scale_shape, margins)?;
    let mut back = Placed::output(rig, dtype, &shape, margins)?;

    let mut there = Quantize::new(rows.rows, rows.columns, block).input(dtype).scales(spec.scales);
    let mut inverse = Dequantize::new(rows.rows, rows.columns, block).output(dtype);
    if let Some(matrices) = rows.matrices {
        (there, inverse) = (there.batch(matrices), inverse.batch(matrices));
    }
    let out = Fp8::new(codes.view_mut(), scales.view_mut().transpose(swapped, across)?, block);
    let args = QuantizeArgs::new(input.view(), out);
    rig.run(&rig.device.plan(there)?, counts.iter().fold(args, |a, c| a.valid_rows(c.view())))?;
    let stored = Fp8::new(codes.view(), scales.view().transpose(swapped, across)?, block);
    let args = DequantizeArgs::new(stored, back.view_mut());
    rig.run(&rig.device.plan(inverse)?, counts.iter().fold(args, |a, c| a.valid_rows(c.view())))?;

    let (expected_codes, expected_scales) = oracle(spec, values);
    let (height, width) = (scale_shape[down], scale_shape[across]);
    let stored_scale = |index: usize| {
        let mut at = [index / width / height, index / width % height, index % width];
        at.swap(2 - (across - swapped), 2);
        expected_scales.get(&at).copied().unwrap_or(UNTOUCHED)
    };
    let all_scales: Vec<_> = (0..scale_shape.iter().product()).map(stored_scale).collect();
    expect_same("scales", &scales.read(rig)?, &all_scales)?;
    expect_same("codes", &codes.read(rig)?, &expected_codes)?;
    let back = back.read(rig)?;
    expect_same("values", &back, &dequantized(spec, &expected_codes, &expected_scales))?;
    Ok(back)
}

fn tiny_and_zero_blocks(rig: &Rig) -> Outcome {
    for scales in SCALES {
        let spec = Spec { scales, ..Spec::new(Rows::matrix(4, 128), ScaleBlock::Row) };
        let values =
            [0.0, 1e-31, 1e-38, 3e38].map(|value| [rounded(DType::Bf16, value); 128]).concat();
        for (got, given) in check(rig, &spec, &values)?.into_iter().zip(values) {
            ensure!((got - given).abs() <= given / 16.0, "{given:e} came back as {got:e}");
        }
    }
    Ok(())
}

/// One column of 448 gives every row the scale 1.
fn every_code_and_tie(rig: &Rig) -> Outcome {
    let around = |code: usize| {
        let tie = ((E4M3[code] + E4M3[code + 1]) / 2.0) as f32;
        let near = [tie.next_down(), tie, tie.next_up()].map(f64::from);
        [448.0, E4M3[code], -E4M3[code], near[0], near[1], near[2], -near[1], -near[2]]
    };
    let spec = Spec { dtype: DType::F32, ..Spec::new(Rows::matrix(0x7E, 8), ScaleBlock::Row) };
    let back = check(rig, &spec, &(0..0x7E).flat_map(around).collect::<Vec<_>>())?;
    // Between 1 and 1.125, the tie goes to the even code.
    expect_same("ties", &back[0x38 * 8..][3..6], &[1.0, 1.0, 1.125])
}

fn not_finite(rig: &Rig, block: ScaleBlock) -> Outcome {
    let spec = Spec::new(Rows::matrix(130, 264), block);
    let mut values = random(&mut rng(2), DType::Bf16, 130 * 264, 1.0);
    values[5] = f64::NAN;
    values[3 * 264 + 130] = f64::INFINITY;
    values[129 * 264 + 263] = f64::NEG_INFINITY;
    let spoiled = check(rig, &spec, &values)?.iter().filter(|value| value.is_nan()).count();
    let expected = match block {
        ScaleBlock::Row => 2 * 128 + 8,
        ScaleBlock::Column => 2 * 128 + 2,
        _ => 2 * 128 * 128 + 2 * 8,
    };
    ensure!(spoiled == expected, "{spoiled} values are NaN, not {expected}");
    Ok(())
}

fn bad_operands(Rig { device, stream }: &Rig) -> Outcome {
    let op = Quantize::new(4, 256, ScaleBlock::Row);
    expect_invalid(device.plan(op.input(DType::I32)), "input", "one of", "I32")?;
    expect_invalid(device.plan(op.batch(usize::MAX)), "batch", "at most", "1844")?;
    let plan = device.plan(op)?;
    let (input, wrong) =
        (stream.zeros(DType::Bf16, &[4, 256])?, stream.zeros(DType::Bf16, &[256, 4])?);
    let mut out = Fp8::zeros(stream, &[4, 256], ScaleBlock::Row)?;
    let run = |args: QuantizeArgs<'_>| plan.run(stream, args, None);
    expect_invalid(
        run(QuantizeArgs::new(wrong.view(), out.view_mut())),
        "x",
        "[4, 256]",
        "[256, 4]",
    )?;
    let transposed = QuantizeArgs::new(wrong.view().transpose(0, 1)?, out.view_mut());
    expect_invalid(run(transposed), "x", "stride 1", "[1, 4]")?;
    let counts = stream.upload(&[1, 2], &[2])?;
    let masked = QuantizeArgs::new(input.view(), out.view_mut()).valid_rows(counts.view());
    expect_invalid(run(masked), "valid_rows", "[1]", "[2]")?;
    out.scales = stream.zeros(DType::F32, &[4, 1])?;
    expect_invalid(
        run(QuantizeArgs::new(input.view(), out.view_mut())),
        "out.scales",
        "[4, 2]",
        "[4, 1]",
    )?;
    out.block = ScaleBlock::Tile;
    expect_invalid(run(QuantizeArgs::new(input.view(), out.view_mut())), "out", "Row", "Tile")
}
