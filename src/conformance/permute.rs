//! The padded permute.

use rand::Rng;

use super::numbers::rng;
use super::placed::*;
use super::{Case, Guarded, Outcome, Rig, expect_invalid};
use crate::DType;
use crate::ops::{Permute, PermuteArgs, Permuted};

#[derive(Clone, Debug)]
pub struct Spec {
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    pub hidden: usize,
    pub ids: Integers,
    pub dtype: DType,
    /// `None` leaves the default.
    pub block_m: Option<usize>,
    pub first_expert: usize,
    pub margins: Margins,
}

impl Spec {
    pub fn new([tokens, top_k, experts, hidden]: [usize; 4]) -> Self {
        let mut rng = rng(7);
        let ids =
            Integers::i32((0..tokens * top_k).map(|_| rng.random_range(0..experts.max(1) as i32)));
        let (dtype, margins) = (DType::Bf16, Margins::NONE);
        Self { tokens, top_k, experts, hidden, ids, dtype, block_m: None, first_expert: 0, margins }
    }

    pub fn op(&self) -> Permute {
        let op = Permute::new(self.tokens, self.top_k, self.experts, self.hidden).dtype(self.dtype);
        self.block_m.map_or(op, |block_m| op.block_m(block_m)).first_expert(self.first_expert)
    }
}

pub fn cases() -> Vec<Case> {
    let garbage = [i64::MIN, 1, 1 << 32, (1 << 32) + 1, -1, 4, 3, i64::MAX];
    let mut specs = vec![
        ("tiny_bf16", Spec::new([4, 2, 4, 64])),
        ("tiny_f16", Spec { dtype: DType::F16, ..Spec::new([4, 2, 4, 64]) }),
        ("small", Spec::new([16, 2, 8, 128])),
        ("medium", Spec::new([128, 4, 8, 256])),
        ("qwen3_scale", Spec::new([1024, 8, 128, 128])),
        ("single_token", Spec::new([1, 2, 4, 64])),
        ("top_k_1", Spec::new([8, 1, 4, 64])),
        ("32_tokens", Spec::new([32, 4, 8, 64])),
        ("one_expert_gets_all", Spec { ids: Integers::i32([0; 128]), ..Spec::new([32, 4, 8, 64]) }),
        ("garbage_ids", Spec { ids: Integers::i64(garbage), ..Spec::new([4, 2, 4, 8]) }),
        ("shard", Spec { first_expert: 5, experts: 4, ..Spec::new([40, 3, 12, 8]) }),
        ("unpadded", Spec { block_m: Some(1), ..Spec::new([33, 3, 5, 1032]) }),
        ("large_blocks", Spec { block_m: Some(300), ..Spec::new([5, 2, 3, 8]) }),
        ("more_choices_than_lanes", Spec::new([3, 40, 7, 8])),
        ("thousands_of_experts", Spec { block_m: Some(3), ..Spec::new([300, 8, 2100, 8]) }),
        ("no_tokens", Spec::new([0, 2, 4, 64])),
        ("no_choices", Spec::new([3, 0, 4, 64])),
        ("no_experts", Spec::new([3, 2, 0, 64])),
        ("no_columns", Spec::new([3, 2, 4, 0])),
    ];
    for (names, dtype) in
        [["bf16_strided", "bf16_odd"], ["f16_strided", "f16_odd"], ["f32_strided", "f32_odd"]]
            .into_iter()
            .zip(FLOATS)
    {
        let strided =
            Spec { dtype, block_m: Some(5), margins: Margins::ALIGNED, ..Spec::new([9, 2, 4, 72]) };
        specs.push((names[1], Spec { hidden: 37, margins: Margins::ODD, ..strided.clone() }));
        specs.push((names[0], strided));
    }
    let case = |(name, spec)| {
        Case::small(format!("permute::{name}"), move |rig| check(rig, &spec).map(drop))
    };
    let others = [
        Case::small("permute::dropped_ids", dropped_ids),
        Case::small("permute::bad_operands", bad_operands),
        Case::model_sized("permute::million_slots", |rig| {
            check(rig, &Spec::new([131_075, 8, 384, 8])).map(drop)
        }),
    ];
    specs.into_iter().map(case).chain(others).collect()
}

/// The integer outputs, in the order of `Indices::NAMES`.
pub struct Indices(pub [Vec<i64>; 6]);

impl Indices {
    const NAMES: [&str; 6] =
        ["padded_offsets", "padded_sizes", "offsets", "slot_rows", "row_slots", "row_experts"];

    pub fn oracle(spec: &Spec) -> Self {
        let (block_m, capacity) = (spec.block_m.unwrap_or(64), spec.op().capacity());
        let (mut starts, mut sizes, mut offsets) = (Vec::new(), Vec::new(), vec![0]);
        let (mut slot_rows, mut row_slots, mut row_experts) =
            (vec![-1; spec.ids.1.len()], vec![], vec![]);
        for expert in 0..spec.experts {
            let (start, id) = (row_slots.len(), (spec.first_expert + expert) as i64);
            for slot in (0..spec.ids.1.len()).filter(|&slot| spec.ids.1[slot] == id) {
                slot_rows[slot] = row_slots.len() as i64;
                row_slots.push(slot as i64);
                row_experts.push(expert as i64);
            }
            offsets.push(offsets[expert] + (row_slots.len() - start) as i64);
            let end = row_slots.len().next_multiple_of(block_m);
            [&mut row_slots, &mut row_experts].into_iter().for_each(|rows| rows.resize(end, -1));
            starts.push(start as i64);
            sizes.push((end - start) as i64);
        }
        // Never shortened, so that too small a capacity shows.
        [&mut row_slots, &mut row_experts]
            .into_iter()
            .for_each(|rows| rows.resize(capacity.max(rows.len()), -1));
        Self([starts, sizes, offsets, slot_rows, row_slots, row_experts])
    }

    pub fn row_slots(&self) -> &[i64] {
        &self.0[4]
    }
}

/// The integer outputs on the device, in the order of `Indices::NAMES`.
pub struct IndexOutputs(pub [Guarded; 6]);

impl IndexOutputs {
    pub fn new(rig: &Rig, spec: &Spec) -> Outcome<Self> {
        let output = |dtype, len| -> Outcome<_> {
            let mut output = rig.output(dtype, &[len])?;
            // The usual poison is -1, which is a result here.
            rig.stream.fill(output.view_mut(), 0x55)?;
            Ok(output)
        };
        let (experts, capacity, index) =
            (spec.experts, spec.op().capacity(), |len| output(DType::I32, len));
        let (offsets, slot_rows) = (output(DType::I64, experts + 1)?, index(spec.ids.1.len())?);
        Ok(Self([
            index(experts)?,
            index(experts)?,
            offsets,
            slot_rows,
            index(capacity)?,
            index(capacity)?,
        ]))
    }

    pub fn args<'a>(
        &'a mut self,
        input: crate::View<'a>,
        ids: crate::View<'a>,
        rows: crate::ViewMut<'a>,
    ) -> PermuteArgs<'a> {
        let [padded_offsets, padded_sizes, offsets, slot_rows, row_slots, row_experts] =
            self.0.each_mut().map(Guarded::view_mut);
        let out = Permuted { rows, padded_offsets, padded_sizes, offsets, slot_rows };
        PermuteArgs::new(input, ids, out).row_slots(row_slots).row_experts(row_experts)
    }

    pub fn check(&self, rig: &Rig, expected: &Indices) -> Outcome {
        for ((name, output), expected) in Indices::NAMES.iter().zip(&self.0).zip(&expected.0) {
            let got: Vec<i64> = match output.view().dtype() {
                DType::I64 => output.read(rig)?,
                _ => output.read::<i32>(rig)?.into_iter().map(i64::from).collect(),
            };
            let floats =
                |values: &[i64]| values.iter().map(|&value| value as f64).collect::<Vec<_>>();
            expect_same(name, &floats(&got), &floats(expected))?;
        }
        Ok(())
    }
}

pub fn check(rig: &Rig, spec: &Spec) -> Outcome<Indices> {
    let &Spec { tokens, top_k, hidden, dtype, margins, .. } = spec;
    let values = random(&mut rng(8), dtype, tokens * hidden, 1.0);
    let input = Placed::input(rig, &values, dtype, &[tokens, hidden], margins)?;
    let mut rows = Placed::output(rig, dtype, &[spec.op().capacity(), hidden], margins)?;
    let (ids, mut outputs) =
        (spec.ids.upload(rig, &[tokens, top_k])?, IndexOutputs::new(rig, spec)?);
    rig.run(&rig.device.plan(spec.op())?, outputs.args(input.view(), ids.view(), rows.view_mut()))?;

    let expected = Indices::oracle(spec);
    outputs.check(rig, &expected)?;
    let used = expected.0[1].iter().sum::<i64>() as usize;
    let row = |(row, &slot): (usize, &i64)| match usize::try_from(slot) {
        Ok(slot) => values[slot / top_k * hidden..][..hidden].to_vec(),
        Err(_) => vec![if row < used { 0.0 } else { UNTOUCHED }; hidden],
    };
    let expected_rows: Vec<_> = expected.row_slots().iter().enumerate().flat_map(row).collect();
    expect_same("rows", &rows.read(rig)?, &expected_rows)?;
    Ok(expected)
}

fn dropped_ids(rig: &Rig) -> Outcome {
    for bad in [-1, 4] {
        let spec =
            Spec { ids: Integers::i32([0, bad, bad, bad, 3, 0]), ..Spec::new([3, 2, 4, 64]) };
        let known: [&[i64]; 4] =
            [&[0, 64, 64, 64], &[64, 0, 0, 64], &[0, 2, 2, 2, 3], &[0, -1, -1, -1, 64, 1]];
        let got = check(rig, &spec)?;
        ensure!(got.0[..4] == known, "got {:?}", &got.0[..4]);
    }
    Ok(())
}

fn bad_operands(rig: &Rig) -> Outcome {
    let (Rig { device, stream }, spec) = (rig, Spec::new([4, 2, 4, 64]));
    expect_invalid(device.plan(spec.op().block_m(0)), "block_m", "1..=", "0")?;
    expect_invalid(device.plan(spec.op().block_m(1 << 30)), "capacity", "at most", "4294967296")?;
    expect_invalid(
        device.plan(Permute::new(1 << 20, 1 << 20, 4, 8)),
        "tokens * top_k",
        "at most",
        "1099",
    )?;
    let (plan, mut outputs) = (device.plan(spec.op())?, IndexOutputs::new(rig, &spec)?);
    let (input, ids) = (stream.zeros(DType::Bf16, &[4, 64])?, spec.ids.upload(rig, &[4, 2])?);
    let mut rows = stream.zeros(DType::Bf16, &[256, 64])?;
    let short = outputs.args(input.view(), ids.view(), rows.view_mut().narrow(0, 0..8)?);
    expect_invalid(plan.run(stream, short, None), "rows", "[256, 64]", "[8, 64]")?;
    let floats =
        outputs.args(input.view(), ids.view().reinterpret(DType::F32, &[4, 2])?, rows.view_mut());
    expect_invalid(plan.run(stream, floats, None), "ids", "[I32, I64]", "F32")
}
