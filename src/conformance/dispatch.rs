//! Packing tokens for an exchange of fixed size. The rules fix every bit, so the oracle does too.

use rand::Rng;

use super::indices::wild;
use super::numbers::rng;
use super::placed::*;
use super::{Case, Outcome, Rig, expect_invalid, quantize};
use crate::DType;
use crate::format::{Fp8, Fp8Scales, ScaleBlock};
use crate::ops::{Dispatch, DispatchArgs, Dispatched};

const EXPERTS: usize = 12;

#[derive(Clone, Copy)]
struct Spec {
    /// Tokens, top-k, hidden, ranks and capacity.
    sizes: [usize; 5],
    dtype: DType,
    scales: Fp8Scales,
    margins: Margins,
    /// The share of the ids and of the owners that are garbage.
    garbage: f64,
    overflows: bool,
}

pub fn cases() -> Vec<Case> {
    let (dtype, scales, margins) = (DType::Bf16, Fp8Scales::F32, Margins::NONE);
    let of = |sizes| Spec { sizes, dtype, scales, margins, garbage: 0.0, overflows: false };
    let odd = Spec { margins: Margins::ODD, ..of([9, 3, 400, 4, 9]) };
    let specs = [
        ("one_rank", of([16, 8, 256, 1, 16])),
        ("f16_odd", Spec { dtype: DType::F16, ..odd }),
        ("f32_powers_of_two", Spec { dtype: DType::F32, scales: Fp8Scales::PowerOfTwo, ..odd }),
        ("overflow", Spec { overflows: true, ..of([20, 2, 144, 3, 6]) }),
        ("many_tokens", Spec { overflows: true, ..of([600, 2, 16, 3, 300]) }),
        ("garbage", Spec { garbage: 0.4, overflows: true, ..of([70, 4, 16, 3, 8]) }),
        ("no_tokens", of([0, 2, 128, 2, 3])),
        ("no_choices", of([3, 0, 128, 2, 3])),
    ];
    let case = |(name, spec)| Case::small(format!("dispatch::{name}"), move |rig| check(rig, spec));
    specs.map(case).into_iter().chain([Case::small("dispatch::bad_sizes", bad_sizes)]).collect()
}

fn check(rig: &Rig, spec: Spec) -> Outcome {
    let ([tokens, top_k, hidden, ranks, capacity], rng) = (spec.sizes, &mut rng(32));
    let (rows, slots, blocks) = (ranks * capacity, tokens * top_k, hidden.div_ceil(128));
    let mut index = |bound: usize| match rng.random_bool(spec.garbage) {
        true => wild(rng),
        false => rng.random_range(0..bound as i32),
    };
    let owners = Integers::i32((0..EXPERTS).map(|_| index(ranks)));
    let mut ids = Integers::i32((0..slots).map(|_| index(EXPERTS)));
    if spec.garbage > 0.0 {
        ids.0 = DType::I64;
        ids.1.iter_mut().step_by(5).for_each(|id| *id += 1 << 32);
    }
    let weights = random(rng, DType::F32, slots, 1.0);
    let mut states = random(rng, spec.dtype, tokens * hidden, 1.0);
    states.iter_mut().skip(hidden + 3).take(1).for_each(|value| *value = f64::INFINITY);
    // The last rank has seen more rows in an earlier run.
    let earlier: Vec<i32> = (1..=ranks).map(|rank| if rank == 3 { 1000 } else { 0 }).collect();

    let floats = Placed::input(rig, &states, spec.dtype, &[tokens, hidden], spec.margins)?;
    let given = Placed::input(rig, &weights, DType::F32, &[tokens, top_k], Margins::NONE)?;
    let indices = [ids.upload(rig, &[tokens, top_k])?, owners.upload(rig, &[EXPERTS])?];
    let mut codes = Placed::output(rig, DType::E4M3, &[rows, hidden], Margins::ALIGNED)?;
    let mut scales = Placed::output(rig, DType::F32, &[rows, blocks], spec.margins)?;
    let mut row_weights = Placed::output(rig, DType::F32, &[rows, top_k], spec.margins)?;
    let mut slot_weights = Placed::output(rig, DType::F32, &[tokens, top_k], Margins::NONE)?;
    // The poison of an integer would be the -1 that has to be written.
    let mut row_ids = rig.stream.upload(&vec![-7; rows * (top_k + 1)], &[rows, top_k + 1])?;
    let mut slot_rows = rig.stream.upload(&vec![-7; slots], &[slots])?;
    let mut most_rows = rig.stream.upload(&earlier, &[ranks])?;
    let out = Dispatched::new(
        Fp8::new(codes.view_mut(), scales.view_mut(), ScaleBlock::Row),
        row_ids.view_mut().narrow(1, 0..top_k)?,
        row_weights.view_mut(),
        slot_rows.view_mut(),
        slot_weights.view_mut(),
        most_rows.view_mut(),
    );
    let op = Dispatch::new(tokens, top_k, EXPERTS, hidden, ranks, capacity);
    let plan = rig.device.plan(op.dtype(spec.dtype).scales(spec.scales))?;
    let [ids_view, owners_view] = indices.each_ref().map(|tensor| tensor.view());
    rig.run(&plan, DispatchArgs::new(floats.view(), ids_view, given.view(), owners_view, out))?;

    let rule = quantize::Spec::new(Rows::matrix(tokens, hidden), ScaleBlock::Row);
    let quantized = quantize::oracle(&quantize::Spec { scales: spec.scales, ..rule }, &states);
    let (mut want_codes, mut want_scales) =
        (vec![UNTOUCHED; rows * hidden], vec![UNTOUCHED; rows * blocks]);
    let (mut want_ids, mut want_weights) =
        ([vec![-1; top_k], vec![-7]].concat().repeat(rows), vec![0.0; rows * top_k]);
    let (mut want_rows, mut want_slot_weights, mut want_most) =
        (vec![-1; slots], vec![1.0; slots], earlier);
    for (rank, most) in want_most.iter_mut().enumerate() {
        let is_ours = |&slot: &usize| {
            ids.below(slot, EXPERTS).and_then(|id| owners.below(id, ranks)) == Some(rank)
        };
        let ours = |token| (token * top_k..(token + 1) * top_k).filter(is_ours).collect::<Vec<_>>();
        for (place, slots) in (0..tokens).map(ours).filter(|slots| !slots.is_empty()).enumerate() {
            let (token, row) = (slots[0] / top_k, rank * capacity + place.min(capacity - 1));
            (want_rows[slots[0]], *most) = (row as i32, (place as i32 + 1).max(*most));
            if place >= capacity {
                want_slot_weights[slots[0]] = f64::NAN;
                continue;
            }
            want_codes[row * hidden..][..hidden]
                .copy_from_slice(&quantized.0[token * hidden..][..hidden]);
            (0..blocks)
                .for_each(|at| want_scales[row * blocks + at] = quantized.1[&[0, token, at]]);
            for slot in slots {
                want_ids[row * (top_k + 1) + slot % top_k] = ids.1[slot] as i32;
                want_weights[row * top_k + slot % top_k] = weights[slot];
            }
        }
    }
    let overflows = want_slot_weights.iter().any(|weight| weight.is_nan());
    ensure!(overflows == spec.overflows, "the case is not what its name says");
    expect_same("codes", &codes.read(rig)?, &want_codes)?;
    expect_same("scales", &scales.read(rig)?, &want_scales)?;
    expect_same("weights", &row_weights.read(rig)?, &want_weights)?;
    expect_same("slot_weights", &slot_weights.read(rig)?, &want_slot_weights)?;
    for (name, got, wanted) in [
        ("ids", row_ids, want_ids),
        ("slot_rows", slot_rows, want_rows),
        ("most_rows", most_rows, want_most),
    ] {
        let got = rig.stream.download::<i32>(got.view())?;
        ensure!(got == wanted, "{name} are {got:?}, not {wanted:?}");
    }
    Ok(())
}

fn bad_sizes(rig: &Rig) -> Outcome {
    let plan = |hidden, ranks, rows| rig.device.plan(Dispatch::new(4, 2, 8, hidden, ranks, rows));
    expect_invalid(plan(100, 2, 4), "hidden", "multiple of 16", "100")?;
    expect_invalid(plan(128, 0, 4), "ranks", "1..=", "0")?;
    expect_invalid(plan(128, 2, 0), "capacity", "at least 1", "0")?;
    expect_invalid(plan(128, 2, usize::MAX), "ranks * capacity * top_k", "at most", "1844")
}
