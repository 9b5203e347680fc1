//! The row-wise ops on tensors of more than 2^31 elements.

use super::numbers::rng;
use super::permute::{IndexOutputs, Indices, Spec};
use super::placed::*;
use super::{Case, Outcome, Rig};
use crate::format::Fp8;
use crate::ops::*;
use crate::{DType, bf16};

pub fn cases() -> Vec<Case> {
    vec![
        Case::model_sized("large_offsets::masked_ops", masked_ops),
        Case::model_sized("large_offsets::permute_and_combine", permute_and_combine),
    ]
}

/// Only the first row of the last of 257 matrices is in use.
fn masked_ops(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 3] = [257, 2048, 4096];
    let (Rig { device, stream }, [matrices, rows, columns]) = (rig, SHAPE);
    let counts =
        Integers::i32((0..matrices).map(|m| i32::from(m == 256))).upload(rig, &[matrices])?;
    let expect_last = |name, output: &super::Guarded, row: &[f64]| -> Outcome {
        let two_rows = output.view().narrow(0, 256..257)?.narrow(1, 0..2)?;
        let got = values_of(DType::Bf16, &stream.download_bytes(two_rows)?);
        expect_same(name, &got, &[row, &vec![UNTOUCHED; row.len()]].concat())?;
        output.check_guards(rig)
    };
    let row = [[1.0; 2048], [2.0; 2048]].concat();
    let mut input = rig.output(DType::Bf16, &SHAPE)?;
    let stored: Vec<_> = row.iter().map(|&value| bf16::from_f64(value)).collect();
    stream.write(input.view_mut().narrow(0, 256..257)?.narrow(1, 0..1)?, &stored)?;

    let mut out = rig.output(DType::Bf16, &[matrices, rows, columns / 2])?;
    let args = SwiGluArgs::new(input.view(), out.view_mut()).valid_rows(counts.view());
    rig.run(&device.plan(SwiGlu::new(rows, columns / 2).batch(matrices))?, args)?;
    expect_last("swiglu", &out, &[1.4609375; 2048])?;

    let mut back = rig.output(DType::Bf16, &SHAPE)?;
    for block in super::quantize::BLOCKS {
        let mut fp8 = Fp8::zeros(stream, &SHAPE, block)?;
        let args = QuantizeArgs::new(input.view(), fp8.view_mut()).valid_rows(counts.view());
        rig.run(&device.plan(Quantize::new(rows, columns, block).batch(matrices))?, args)?;
        let args = DequantizeArgs::new(fp8.view(), back.view_mut()).valid_rows(counts.view());
        rig.run(&device.plan(Dequantize::new(rows, columns, block).batch(matrices))?, args)?;
        expect_last("dequantize", &back, &row)?;
    }
    Ok(())
}

fn permute_and_combine(rig: &Rig) -> Outcome {
    const PERIOD: usize = 101;
    let (Rig { device, stream }, spec) = (rig, Spec::new([37_450, 8, 256, 7168]));
    let (Spec { tokens, top_k, hidden, .. }, capacity) = (spec.clone(), spec.op().capacity());
    let values = random(&mut rng(13), DType::Bf16, PERIOD * hidden, 1.0);
    let pattern = Placed::input(rig, &values, DType::Bf16, &[PERIOD, hidden], Margins::NONE)?;
    let (input, bytes) =
        (repeated(rig, pattern.view(), tokens)?, stream.download_bytes(pattern.view())?);
    let token_row = |token: usize| &bytes[token % PERIOD * 2 * hidden..][..2 * hidden];

    let (ids, mut outputs) =
        (spec.ids.upload(rig, &[tokens, top_k])?, IndexOutputs::new(rig, &spec)?);
    let mut rows = rig.output(DType::Bf16, &[capacity, hidden])?;
    rig.run(&device.plan(spec.op())?, outputs.args(input.view(), ids.view(), rows.view_mut()))?;
    let (expected, zeros) = (Indices::oracle(&spec), vec![0; 2 * hidden]);
    outputs.check(rig, &expected)?;
    let slot_of = |row: usize| usize::try_from(expected.row_slots()[row]).ok();
    let used = (0..capacity).rfind(|&row| slot_of(row).is_some()).ok_or("no rows")? + 1;
    expect_rows(rig, rows.view().narrow(0, 0..used)?, |row| {
        slot_of(row).map_or(&zeros, |slot| token_row(slot / top_k))
    })?;
    rows.check_guards(rig)?;

    // Eighths of a BF16 value add up exactly.
    let weights = stream.upload(&vec![0.125f32; tokens * top_k], &[tokens, top_k])?;
    let mut out = rig.output(DType::Bf16, &[tokens, hidden])?;
    let args = CombineArgs::new(rows.view(), outputs.0[3].view(), weights.view(), out.view_mut());
    rig.run(&device.plan(Combine::new(tokens, top_k, capacity, hidden))?, args)?;
    expect_rows(rig, out.view(), token_row)?;
    out.check_guards(rig)
}
