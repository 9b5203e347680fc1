//! The weighted combine.

use rand::Rng;

use super::numbers::rng;
use super::placed::*;
use super::{Case, Outcome, Rig, expect_invalid};
use crate::DType;
use crate::ops::{Combine, CombineArgs};

const BIASED_EXPERTS: usize = 3;

#[derive(Clone, Debug)]
pub struct Spec {
    pub tokens: usize,
    pub top_k: usize,
    pub capacity: usize,
    pub hidden: usize,
    pub slot_rows: Integers,
    pub dtype: DType,
    pub output: DType,
    pub bias: Option<DType>,
    pub addend: bool,
    pub margins: Margins,
}

impl Spec {
    /// Some slots are dropped, on either side of the range.
    pub fn new([tokens, top_k, capacity, hidden]: [usize; 4]) -> Self {
        let mut rng = rng(9);
        let slot_rows =
            Integers::i32((0..tokens * top_k).map(|_| rng.random_range(-1..=capacity as i32)));
        let (dtype, output, margins) = (DType::Bf16, DType::Bf16, Margins::NONE);
        Self {
            tokens,
            top_k,
            capacity,
            hidden,
            slot_rows,
            dtype,
            output,
            bias: None,
            addend: false,
            margins,
        }
    }
}

pub fn cases() -> Vec<Case> {
    let given = |rows| Spec { slot_rows: Integers::i32(rows), ..Spec::new([3, 2, 128, 64]) };
    let named = [
        ("dropped_slots", given([0, -1, -1, -1, 64, 1])),
        ("garbage_rows", given([i32::MIN, 5, i32::MAX, 128, 1 << 30, 127])),
        ("top_k_1", Spec::new([5, 1, 9, 64])),
        ("top_k_8", Spec::new([19, 8, 152, 1032])),
        ("no_tokens", Spec::new([0, 2, 4, 64])),
        ("no_choices", Spec::new([3, 0, 4, 64])),
        ("no_rows", Spec::new([3, 2, 0, 64])),
        ("no_columns", Spec::new([3, 2, 4, 0])),
    ];
    let mut specs: Vec<_> = named.map(|(name, spec)| (name.to_owned(), spec)).into();
    for (index, dtype) in FLOATS.into_iter().enumerate() {
        for (access, hidden, margins) in
            [("aligned", 520, Margins::ALIGNED), ("odd", 261, Margins::ODD)]
        {
            let plain = Spec { dtype, output: dtype, margins, ..Spec::new([5, 6, 11, hidden]) };
            let [output, bias] = [1, 2].map(|step| FLOATS[(index + step) % 3]);
            let full = Spec { output, bias: Some(bias), addend: true, ..plain.clone() };
            for (name, spec) in [("plain", plain), ("bias_and_addend", full)] {
                specs.push((format!("{dtype:?}::{access}::{name}").to_lowercase(), spec));
            }
        }
    }
    let case = |(name, spec)| Case::small(format!("combine::{name}"), move |rig| check(rig, &spec));
    let others = [
        Case::small("combine::slot_order", slot_order),
        Case::small("combine::bad_operands", bad_operands),
    ];
    specs.into_iter().map(case).chain(others).collect()
}

/// Rows that no slot names, and the weights of dropped slots, are NaN.
pub fn check(rig: &Rig, spec: &Spec) -> Outcome {
    let &Spec { tokens, top_k, capacity, hidden, ref slot_rows, dtype, output, margins, .. } = spec;
    let rng = &mut rng(10);
    let (mut rows, mut weights) =
        (vec![UNTOUCHED; capacity * hidden], vec![f64::NAN; tokens * top_k]);
    for (slot, weight) in weights.iter_mut().enumerate() {
        let Some(row) = slot_rows.below(slot, capacity) else { continue };
        rows[row * hidden..][..hidden].copy_from_slice(&random(rng, dtype, hidden, 1.0));
        *weight = random(rng, DType::F32, 1, 1.0)[0];
    }
    let bias_type = spec.bias.unwrap_or(dtype);
    let (bias, addend) = (
        random(rng, bias_type, BIASED_EXPERTS * hidden, 1.0),
        random(rng, dtype, tokens * hidden, 1.0),
    );
    let row_experts = Integers::i32((0..capacity as i32).map(|row| row % 5 - 1));

    let place =
        |values, dtype, height| Placed::input(rig, values, dtype, &[height, hidden], margins);
    let (on_device, bias_on_device) =
        (place(&rows, dtype, capacity)?, place(&bias, bias_type, BIASED_EXPERTS)?);
    let (addend_on_device, mut out) =
        (place(&addend, dtype, tokens)?, Placed::output(rig, output, &[tokens, hidden], margins)?);
    let weights_on_device =
        Placed::input(rig, &weights, DType::F32, &[tokens, top_k], Margins::NONE)?;
    let (index, ids) =
        (slot_rows.upload(rig, &[tokens * top_k])?, row_experts.upload(rig, &[capacity])?);
    let mut args =
        CombineArgs::new(on_device.view(), index.view(), weights_on_device.view(), out.view_mut());
    if spec.bias.is_some() {
        args = args.bias(bias_on_device.view(), ids.view());
    }
    if spec.addend {
        args = args.addend(addend_on_device.view());
    }
    let op = Combine::new(tokens, top_k, capacity, hidden).dtype(dtype);
    rig.run(&rig.device.plan(if output == dtype { op } else { op.output(output) })?, args)?;

    for (index, got) in out.read(rig)?.into_iter().enumerate() {
        let (token, column) = (index / hidden, index % hidden);
        let term = |slot| {
            let row = slot_rows.below(slot, capacity)?;
            let expert = spec.bias.and(row_experts.below(row, BIASED_EXPERTS));
            let bias = expert.map_or(0.0, |expert| bias[expert * hidden + column]);
            Some(weights[slot] * (rows[row * hidden + column] + bias))
        };
        let terms = (token * top_k..(token + 1) * top_k)
            .filter_map(term)
            .chain(spec.addend.then(|| addend[index]));
        let (exact, size) =
            terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
        let slack = size * (top_k + 3) as f64 * 2f64.powi(-24);
        ensure!(
            rounds_from(output, got, exact, slack),
            "out[{token}, {column}] is {}, not {exact:e}",
            shown(got)
        );
    }
    Ok(())
}

/// Only an FP32 sum from the first slot to the last loses the first 1 and keeps the last.
fn slot_order(rig: &Rig) -> Outcome {
    let stream = &rig.stream;
    let (rows, index) = (stream.upload(&[1f32; 8], &[1, 8])?, stream.upload(&[0; 5], &[5])?);
    let weights = stream.upload(&[1.0, 2f32.powi(24), -2f32.powi(24), 1.0, 0.5], &[1, 5])?;
    let mut out = Placed::output(rig, DType::F32, &[1, 8], Margins::NONE)?;
    let plan = rig.device.plan(Combine::new(1, 5, 1, 8).dtype(DType::F32))?;
    rig.run(&plan, CombineArgs::new(rows.view(), index.view(), weights.view(), out.view_mut()))?;
    expect_same("out", &out.read(rig)?, &[1.5; 8])
}

fn bad_operands(Rig { device, stream }: &Rig) -> Outcome {
    let op = Combine::new(4, 2, 8, 16);
    expect_invalid(device.plan(op.output(DType::F64)), "output", "one of", "F64")?;
    let plan = device.plan(op)?;
    let (rows, mut out) =
        (stream.zeros(DType::Bf16, &[8, 16])?, stream.zeros(DType::Bf16, &[4, 16])?);
    let (index, weights) = (stream.zeros(DType::I32, &[8])?, stream.zeros(DType::F32, &[4, 2])?);
    let run = |args: CombineArgs<'_>| plan.run(stream, args, None);
    let few = CombineArgs::new(
        rows.view(),
        index.view().narrow(0, 0..7)?,
        weights.view(),
        out.view_mut(),
    );
    expect_invalid(run(few), "slot_rows", "[8]", "[7]")?;
    let narrow = CombineArgs::new(rows.view(), index.view(), weights.view(), out.view_mut());
    expect_invalid(run(narrow.bias(weights.view(), index.view())), "bias", "[4, 16]", "[4, 2]")
}
