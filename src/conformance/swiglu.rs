//! The gated activations.

use rand::Rng;

use super::numbers::rng;
use super::placed::*;
use super::{Case, Outcome, Rig, expect_invalid};
use crate::DType;
use crate::ops::{Activation, GateLayout, SwiGlu, SwiGluArgs};

pub const ACTIVATIONS: [Activation; 7] = [
    Activation::SwiGlu,
    Activation::Clamped { limit: 10.0 },
    Activation::GptOss { limit: 7.0, alpha: 1.702 },
    Activation::ReGlu,
    Activation::GeGlu,
    Activation::Situ { gate_limit: 4.0, up_limit: 25.0 },
    Activation::ClampedSilu { limit: 7.0, shared_limit: 7.0 },
];
pub const LAYOUTS: [GateLayout; 2] = [GateLayout::Split, GateLayout::Interleaved];

/// Gate and up values that reach the limits, and each of the [`ACTIVATIONS`] of them.
pub const AT_THE_LIMITS: [([f64; 2], [f64; 7]); 4] = [
    ([20.0, 20.0], [400.0, 99.995, 56.0, 400.0, 400.0, 66.4, 49.0]),
    ([20.0, -20.0], [-400.0, -99.995, -42.0, -400.0, -400.0, -66.4, -49.0]),
    ([-20.0, 20.0], [-8.245e-7, -4.122e-7, -2.634e-13, 0.0, 0.0, -1.369e-07, -2.886e-07]),
    ([1.0, 0.0], [0.0, 0.0, 0.8458, 0.0, 0.0, 0.0, 0.0]),
];

#[derive(Clone, Copy, Debug)]
pub enum Biases {
    None,
    ByMatrix(DType),
    /// For three experts, with ids from -1 to 3.
    ByRow(DType),
}

#[derive(Clone, Debug)]
pub struct Spec {
    pub rows: Rows,
    pub dtype: DType,
    pub activation: Activation,
    pub layout: GateLayout,
    pub biases: Biases,
    pub margins: Margins,
}

impl Spec {
    fn new(rows: Rows) -> Self {
        let (activation, layout, margins) = Default::default();
        Self { rows, dtype: DType::Bf16, activation, layout, biases: Biases::None, margins }
    }
}

pub fn cases() -> Vec<Case> {
    let masked = |counts| Spec::new(Rows::masked(counts, 8, 16));
    let mut specs = vec![
        ("masked_i64".to_owned(), masked(Integers::i64([5, 8, 0, 3]))),
        ("masked_i32".to_owned(), masked(Integers::i32([5, 8, 0, 3]))),
        (
            "masked_random".to_owned(),
            masked(Integers::i32((0..4).map(|i| rng(i).random_range(0..=8)))),
        ),
        ("all_masked".to_owned(), masked(Integers::i32([0; 4]))),
        ("garbage_counts".to_owned(), masked(garbage_counts())),
        ("no_rows".to_owned(), Spec::new(Rows::matrix(0, 16))),
        ("no_columns".to_owned(), Spec::new(Rows::matrix(3, 0))),
    ];
    for (index, name) in ["reglu", "geglu", "situ", "clamped_silu"].into_iter().enumerate() {
        let spec = Spec { activation: ACTIVATIONS[3 + index], ..Spec::new(Rows::matrix(9, 200)) };
        let (biases, layout) = (Biases::ByRow(DType::F32), GateLayout::Interleaved);
        let dtype = FLOATS[index % 3];
        let odd = Spec { dtype, biases, layout, margins: Margins::ODD, ..spec.clone() };
        specs.push((name.to_owned(), Spec { dtype: DType::F32, ..spec }));
        specs.push((format!("{name}_odd"), odd));
    }
    for (index, dtype) in FLOATS.into_iter().enumerate() {
        for (access, columns, margins) in
            [("aligned", 200, Margins::ALIGNED), ("odd", 131, Margins::ODD)]
        {
            let batch = Rows { matrices: Some(2), ..Rows::matrix(7, columns) };
            let plain = Spec { dtype, margins, ..Spec::new(batch) };
            let (activation, other) = (ACTIVATIONS[index], FLOATS[(index + 1) % 3]);
            let by_row = Spec { activation, biases: Biases::ByRow(other), ..plain.clone() };
            let interleaved =
                Spec { layout: LAYOUTS[1], biases: Biases::ByMatrix(dtype), ..by_row.clone() };
            for (name, spec) in
                [("plain", plain), ("biases_by_row", by_row), ("interleaved", interleaved)]
            {
                specs.push((format!("{dtype:?}::{access}::{name}").to_lowercase(), spec));
            }
        }
    }
    let case =
        |(name, spec)| Case::small(format!("swiglu::{name}"), move |rig| check_random(rig, &spec));
    let large = Spec::new(Rows::masked(Integers::i32([1024, 0, 1, 777]), 1024, 2880));
    let others = [
        Case::small("swiglu::limits", limits),
        Case::small("swiglu::extremes", extremes),
        Case::small("swiglu::bad_operands", bad_operands),
        Case::model_sized("swiglu::many_tiles", move |rig| check_random(rig, &large)),
    ];
    specs.into_iter().map(case).chain(others).collect()
}

/// `(1 + tanh(x)) / 2` is `sigmoid(2x)`, which does not cancel. This is the `2x` of GELU.
fn gelu_logit(gate: f64) -> f64 {
    2.0 * (2.0 / std::f64::consts::PI).sqrt() * (gate + 0.044715 * gate.powi(3))
}

pub fn oracle(activation: Activation, gate: f64, up: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let cut = |limit: f32| {
        (gate.clamp(f64::NEG_INFINITY, limit.into()), up.clamp((-limit).into(), limit.into()))
    };
    match activation {
        Activation::Clamped { limit } => cut(limit).0 * sigmoid(cut(limit).0) * cut(limit).1,
        Activation::GptOss { limit, alpha } => {
            cut(limit).0 * sigmoid(f64::from(alpha) * cut(limit).0) * (cut(limit).1 + 1.0)
        }
        Activation::ReGlu => gate.clamp(0.0, f64::INFINITY) * up,
        Activation::SwiGlu => gate * sigmoid(gate) * up,
        Activation::GeGlu => gate * sigmoid(gelu_logit(gate)) * up,
        Activation::Situ { gate_limit, up_limit } => {
            let soft = |x: f64, limit: f32| f64::from(limit) * (x / f64::from(limit)).tanh();
            soft(gate, gate_limit) * sigmoid(gate) * soft(up, up_limit)
        }
        Activation::ClampedSilu { limit, .. } => {
            (gate * sigmoid(gate)).clamp(f64::NEG_INFINITY, limit.into()) * cut(limit).1
        }
    }
}

pub fn check_random(rig: &Rig, spec: &Spec) -> Outcome {
    let len = spec.rows.all_rows() * spec.rows.columns;
    let [gates, ups] = [3, 4].map(|seed| random(&mut rng(seed), spec.dtype, len, 5.0));
    check(rig, spec, gates, ups).map(drop)
}

fn check(rig: &Rig, spec: &Spec, mut gates: Vec<f64>, mut ups: Vec<f64>) -> Outcome<Vec<f64>> {
    let &Spec { ref rows, dtype, activation, layout, margins, .. } = spec;
    let (width, shape) = (rows.columns, rows.shape());
    let stored = |index: usize| {
        let (start, column) = (index / (2 * width) * width, index % (2 * width));
        match layout {
            GateLayout::Interleaved => [&gates, &ups][column % 2][start + column / 2],
            _ => [&gates, &ups][column / width][start + column % width],
        }
    };
    let mut both: Vec<_> = (0..2 * gates.len()).map(stored).collect();
    rows.mask(&mut both);
    let input = Placed::input(
        rig,
        &both,
        dtype,
        &Rows { columns: 2 * width, ..rows.clone() }.shape(),
        margins,
    )?;
    let (mut out, counts) =
        (Placed::output(rig, dtype, &shape, margins)?, rows.upload_counts(rig)?);
    let mut args = SwiGluArgs::new(input.view(), out.view_mut());
    args = counts.iter().fold(args, |args, counts| args.valid_rows(counts.view()));

    let (biases, ids);
    if let Biases::ByMatrix(bias_type) | Biases::ByRow(bias_type) = spec.biases {
        let by_row = matches!(spec.biases, Biases::ByRow(_));
        let experts = if by_row { 3 } else { rows.matrices.unwrap_or(1) };
        let id = |row: usize| if by_row { row as i32 % 5 - 1 } else { (row / rows.rows) as i32 };
        let row_experts = Integers::i32((0..rows.all_rows()).map(id));
        let add = |seed, values: &mut [f64]| {
            let bias = random(&mut rng(seed), bias_type, experts * width, 1.0);
            for (index, value) in values.iter_mut().enumerate() {
                let Some(expert) = row_experts.below(index / width, experts) else { continue };
                *value = rounded(DType::F32, *value + bias[expert * width + index % width]);
            }
            Placed::input(rig, &bias, bias_type, &[experts, width], margins)
        };
        biases = [add(5, &mut gates)?, add(6, &mut ups)?];
        ids = row_experts.upload(rig, &shape[..shape.len() - 1])?;
        args = args.biases(biases[0].view(), biases[1].view());
        args = if by_row { args.row_experts(ids.view()) } else { args };
    }
    let op = SwiGlu::new(rows.rows, width).dtype(dtype).activation(activation).layout(layout);
    rig.run(&rig.device.plan(rows.matrices.map_or(op, |matrices| op.batch(matrices)))?, args)?;

    let got = out.read(rig)?;
    for (index, (&got, (&gate, &up))) in got.iter().zip(gates.iter().zip(&ups)).enumerate() {
        let exact =
            if rows.is_valid(index / width) { oracle(activation, gate, up) } else { UNTOUCHED };
        // A few FP32 roundings, one of them that of the exponential's argument.
        let steps = match activation {
            // Here the argument has been rounded up to five times, with its constants.
            Activation::GeGlu => 8.0 + 5.0 * gelu_logit(gate).abs().min(100.0),
            // Each tanh adds six.
            Activation::Situ { .. } => 20.0 + 2.0 * gate.abs().min(100.0),
            _ => 8.0 + 2.0 * gate.abs().min(100.0),
        };
        let slack = exact.abs() * steps * 2f64.powi(-24) + 1e-30;
        let (got_text, exact_text) = (shown(got), shown(exact));
        ensure!(
            rounds_from(dtype, got, exact, slack),
            "out[{index}] is {got_text}, not {exact_text}, for {gate} and {up}"
        );
    }
    Ok(got)
}

fn limits(rig: &Rig) -> Outcome {
    let [gates, ups] = [0, 1].map(|side| AT_THE_LIMITS.map(|(pair, _)| pair[side]).repeat(2));
    for (index, activation) in ACTIVATIONS.into_iter().enumerate() {
        for layout in LAYOUTS {
            let spec =
                Spec { dtype: DType::F32, activation, layout, ..Spec::new(Rows::matrix(1, 8)) };
            let got = check(rig, &spec, gates.clone(), ups.clone())?;
            for (got, (pair, known)) in got.into_iter().zip(AT_THE_LIMITS) {
                let close = (got - known[index]).abs() <= 1e-3 * known[index].abs();
                ensure!(close, "{activation:?} of {pair:?} is {got:e}, not {:e}", known[index]);
            }
        }
    }
    Ok(())
}

fn extremes(rig: &Rig) -> Outcome {
    let huge = 2f64.powi(100);
    let gates = vec![f64::NAN, 1.0, f64::INFINITY, 2.0, huge, -huge, -88.0, -200.0];
    let ups = vec![1.0, f64::NAN, 2.0, f64::NEG_INFINITY, 0.5, 3.0, 1.0, 1.0];
    ACTIVATIONS.into_iter().try_for_each(|activation| {
        let spec = Spec { activation, ..Spec::new(Rows::matrix(1, 8)) };
        check(rig, &spec, gates.clone(), ups.clone()).map(drop)
    })
}

fn bad_operands(Rig { device, stream }: &Rig) -> Outcome {
    let op = SwiGlu::new(8, 16).batch(4);
    let no_limit = Activation::Clamped { limit: f32::NAN };
    expect_invalid(device.plan(op.activation(no_limit)), "activation", "positive limit", "NaN")?;
    let unbounded = Activation::Situ { gate_limit: 4.0, up_limit: f32::INFINITY };
    expect_invalid(device.plan(op.activation(unbounded)), "activation", "finite", "inf")?;
    let zero = Activation::ClampedSilu { limit: 7.0, shared_limit: 0.0 };
    expect_invalid(device.plan(op.activation(zero)), "activation", "positive limits", "0.0")?;
    expect_invalid(device.plan(op.dtype(DType::E4M3)), "dtype", "one of", "E4M3")?;
    let plan = device.plan(op)?;
    let (input, mut out) =
        (stream.zeros(DType::Bf16, &[4, 8, 32])?, stream.zeros(DType::Bf16, &[4, 8, 16])?);
    let (floats, bias) = (stream.zeros(DType::F32, &[4])?, stream.zeros(DType::F32, &[3, 16])?);
    let run = |args: SwiGluArgs<'_>| plan.run(stream, args, None);
    let odd = SwiGluArgs::new(input.view().narrow(2, 0..31)?, out.view_mut());
    expect_invalid(run(odd), "gate_up", "[4, 8, 32]", "[4, 8, 31]")?;
    let masked = SwiGluArgs::new(input.view(), out.view_mut()).valid_rows(floats.view());
    expect_invalid(run(masked), "valid_rows", "[I32, I64]", "F32")?;
    let biased = SwiGluArgs::new(input.view(), out.view_mut()).biases(bias.view(), bias.view());
    expect_invalid(run(biased), "gate_bias", "[4, 16]", "[3, 16]")
}
