//! The forms in which serving engines hand over their operands.

use rand::Rng;

use super::model::Model;
use super::{GivenRoutes, Spec, compare, run, with_weights};
use crate::conformance::numbers::{E4M3, rng};
use crate::conformance::placed::*;
use crate::conformance::{Case, Outcome, Rig, expect_invalid, router};
use crate::format::{Fp8, ScaleBlock};
use crate::ops::layer::{CopyFp8, CopyFp8Args};
use crate::ops::{ExpertWeights, MoeLayer, MoeLayerArgs, MoeWeights, WeightFormat};
use crate::{DType, Plan, View};

/// It ends inside a block of scales.
const HIDDEN: usize = 160;
/// Hopper has other candidates for each.
const TOKENS: [usize; 2] = [7, 40];

pub fn cases() -> Vec<Case> {
    type Body = fn(&Rig, WeightFormat) -> Outcome;
    let bodies: [(&str, Body); 7] = [
        ("strided_and_16_bit_routes", strided_routes),
        ("expert_map", expert_map),
        ("in_place", in_place),
        ("fp8_input", fp8_input),
        ("batched", batched),
        ("shards_that_end_inside_a_block", tensor_parallel),
        ("bad_operands", bad_operands),
    ];
    let of_format = |format| {
        bodies.map(|(name, body)| {
            let case = Case::small(format!("layer::engines::{name}"), move |rig| body(rig, format));
            with_weights(format, case)
        })
    };
    // Codes that are taken as they are, codes that are quantized again, and floats.
    let formats = [WeightFormat::Fp8, WeightFormat::Mxfp4, WeightFormat::Bf16];
    let copy = Case::small("layer::engines::copy_fp8", copy_fp8);
    formats.into_iter().flat_map(of_format).chain([copy]).collect()
}

/// Six experts. With `given`, its ids include some that are dropped, and with `Some(true)` weights.
fn layer(tokens: usize, format: WeightFormat, given: Option<bool>) -> Spec {
    let mut spec = Spec::sized([tokens, 2, 6, HIDDEN, 32]).in_format(format);
    let id = |slot| [-1, 6, i64::MIN, (1 << 32) + 1].get(slot % 13).copied();
    let ids = (0..2 * tokens).map(|slot| id(slot + 2).unwrap_or(slot as i64 * 5 % 6));
    spec.router.given_ids = given.map(|_| Integers::i64(ids));
    Spec { given_weights: given == Some(true), ..spec }
}

fn states_on(rig: &Rig, spec: &Spec, states: &[f64]) -> Outcome<Placed> {
    let router::Spec { tokens, hidden, dtype, margins, .. } = spec.router;
    Placed::input(rig, states, dtype, &[tokens, hidden], margins)
}

/// The output of a run whose operands `args` puts together.
fn output(
    rig: &Rig,
    spec: &Spec,
    queue: impl FnOnce(crate::ViewMut<'_>) -> Outcome,
) -> Outcome<Vec<f64>> {
    let router::Spec { tokens, hidden, dtype, margins, .. } = spec.router;
    let mut out = Placed::output(rig, dtype, &[tokens, hidden], margins)?;
    queue(out.view_mut())?;
    out.read(rig)
}

/// `[rows, columns]` in the order of its columns.
fn by_column<T: Copy>(values: &[T], columns: usize) -> Vec<T> {
    (0..columns).flat_map(|column| values.iter().skip(column).step_by(columns)).copied().collect()
}

/// Every form has the bits of contiguous ids with FP32 weights.
fn strided_routes(rig: &Rig, format: WeightFormat) -> Outcome {
    for (tokens, given_weights) in [(TOKENS[0], true), (TOKENS[1], true), (TOKENS[0], false)] {
        let spec = layer(tokens, format, Some(given_weights));
        let (model, states) = (Model::random(&spec), spec.states());
        let (weights, input) = (model.upload(rig)?, states_on(rig, &spec, &states)?);
        let ids = spec.router.given_ids.as_ref().ok_or("no ids")?;
        let (dense, values) = (ids.upload(rig, &[tokens, 2])?, spec.weights_for(ids));
        let wide = Integers::i64(by_column(&ids.1, 2)).upload(rig, &[2, tokens])?;
        let gapped = ids.1.chunks(2).flat_map(|pair| [3, pair[0], pair[1]]);
        let gapped = Integers::i32(gapped.map(|id| id.clamp(-9, 9) as i32));
        let gapped = gapped.upload(rig, &[tokens, 3])?;
        let (columns, place) = (by_column(&values, 2), Placed::input);
        let floats = [
            place(rig, &values, DType::Bf16, &[tokens, 2], Margins::NONE)?,
            place(rig, &values, DType::F32, &[tokens, 2], Margins::ODD)?,
            place(rig, &columns, DType::F16, &[2, tokens], Margins::ODD)?,
        ];
        let forms = [
            (dense.view(), floats[0].view()),
            (wide.view().transpose(0, 1)?, floats[1].view()),
            (gapped.view().narrow(1, 1..3)?, floats[2].view().transpose(0, 1)?),
        ];
        rig.each_kernel(spec.op(tokens), |plan| {
            let plain = run(rig, plan, &model, &states)?;
            compare(&model, &states, &plain)?;
            forms.into_iter().try_for_each(|(ids, floats)| {
                let got = output(rig, &spec, |out| {
                    let args = MoeLayerArgs::new(input.view(), weights.view(), out);
                    let args = if given_weights { args.routes(ids, floats) } else { args.ids(ids) };
                    rig.run(plan, args)
                })?;
                expect_same(&format!("with {ids:?} and {floats:?}, out"), &got, &plain)
            })
        })?;
    }
    Ok(())
}

/// Two shards hold alternate experts in no order, and their maps have garbage for the others.
fn expert_map(rig: &Rig, format: WeightFormat) -> Outcome {
    const ORDER: [usize; 6] = [4, 0, 2, 1, 5, 3];
    fn reorder<T: Copy>(values: &mut Vec<T>) {
        let each = values.len() / ORDER.len();
        *values =
            ORDER.iter().flat_map(|expert| &values[expert * each..][..each]).copied().collect();
    }
    let maps = [
        Integers::i32([1, -1, 2, 3, 0, i32::MIN]),
        Integers::i64([1 << 32, 0, i64::MAX, 2, -(1 << 32) + 1, 1]),
    ];
    let [few, many] = TOKENS;
    for (tokens, given) in [(few, None), (many, None), (few, Some(false)), (many, Some(true))] {
        let spec = Spec { biases: Some(DType::F32), ..layer(tokens, format, given) };
        let (model, states) = (Model::random(&spec), spec.states());
        let (input, routes) = (states_on(rig, &spec, &states)?, GivenRoutes::upload(rig, &spec)?);
        let mut stored = model.clone();
        stored.biases.iter_mut().flatten().for_each(reorder);
        for matrices in &mut stored.experts {
            reorder(&mut matrices.codes);
            reorder(&mut matrices.scales);
        }
        let mut shard = |held: std::ops::Range<usize>, map: &Integers| -> Outcome<_> {
            stored.spec.held = Some(held);
            let (weights, map) = (stored.upload(rig)?, map.upload(rig, &[6])?);
            let mut outputs = Vec::new();
            rig.each_kernel(stored.spec.op(tokens), |plan| {
                outputs.push(output(rig, &spec, |out| {
                    let args = routes.add_to(MoeLayerArgs::new(input.view(), weights.view(), out));
                    rig.run(plan, args.expert_map(map.view()))
                })?);
                Ok(())
            })?;
            Ok(outputs)
        };
        for (first, second) in shard(0..3, &maps[0])?.iter().zip(shard(3..6, &maps[1])?) {
            let sum: Vec<_> = first.iter().zip(second).map(|(a, b)| a + b).collect();
            compare(&model, &states, &sum)?;
        }
    }
    Ok(())
}

/// Each part that reads the hidden states does so before they are overwritten, in a profile too.
fn in_place(rig: &Rig, format: WeightFormat) -> Outcome {
    let [few, many] = TOKENS.map(|tokens| Spec { shared: Some(32), ..layer(tokens, format, None) });
    let mut wider = Spec { shared: Some(64), ..many.clone() };
    (wider.router.dtype, wider.router.margins) = (DType::F32, Margins::ODD);
    let on_input = Spec { weight_on_input: true, ..layer(TOKENS[0], format, Some(true)) };
    for spec in [Spec { gated: true, ..few.clone() }, few, many, wider, on_input] {
        let (model, states) = (Model::random(&spec), spec.states());
        let (weights, routes) = (model.upload(rig)?, GivenRoutes::upload(rig, &spec)?);
        rig.each_kernel(spec.op(spec.router.tokens), |plan| {
            let [mut first, mut second] =
                [states_on(rig, &spec, &states)?, states_on(rig, &spec, &states)?];
            rig.run(plan, routes.add_to(MoeLayerArgs::in_place(first.view_mut(), weights.view())))?;
            let args = routes.add_to(MoeLayerArgs::in_place(second.view_mut(), weights.view()));
            let mut workspace = rig.stream.workspace(plan.workspace_bytes())?;
            plan.profile(&rig.stream, args, workspace.view_mut())?;
            compare(&model, &states, &first.read(rig)?)?;
            expect_same("after a profile, out", &second.read(rig)?, &first.read(rig)?)
        })?;
    }
    Ok(())
}

/// Rows of FP8 whose values are exact in BF16. Each block starts with its largest code.
struct Quantized {
    codes: Vec<f64>,
    scales: Vec<f64>,
}

impl Quantized {
    const BLOCKS: usize = HIDDEN.div_ceil(128);

    /// With a `largest` of 448, quantizing the values would give the same codes.
    fn random(rows: usize, largest: f64) -> Self {
        let rng = &mut rng(31);
        let mut code = |at| match (at % HIDDEN % 128, rng.random::<u8>()) {
            (0, _) => largest,
            (_, bits) => E4M3[usize::from((bits & 0x80) | (0x58 + bits % 32))],
        };
        let codes = (0..rows * HIDDEN).map(&mut code).collect();
        let scale = |_| f64::from(rng.random_range(5..16)) / 1024.0;
        Self { codes, scales: (0..rows * Self::BLOCKS).map(scale).collect() }
    }

    fn values(&self) -> Vec<f64> {
        let scale = |at: usize| self.scales[at / HIDDEN * Self::BLOCKS + at % HIDDEN / 128];
        self.codes.iter().enumerate().map(|(at, code)| code * scale(at)).collect()
    }

    /// The scales of each matrix are column-major. `outer` is the shape without its last axis.
    fn upload(&self, rig: &Rig, outer: &[usize], margins: Margins) -> Outcome<[Placed; 2]> {
        let (&rows, matrices) = outer.split_last().ok_or("no axes")?;
        let each = self.scales.chunks(rows * Self::BLOCKS);
        let scales: Vec<_> = each.flat_map(|scales| by_column(scales, Self::BLOCKS)).collect();
        let shapes = [[outer, &[HIDDEN]].concat(), [matrices, &[Self::BLOCKS, rows]].concat()];
        Ok([
            Placed::input(rig, &self.codes, DType::E4M3, &shapes[0], margins)?,
            Placed::input(rig, &scales, DType::F32, &shapes[1], margins)?,
        ])
    }

    fn view([codes, scales]: &[Placed; 2]) -> Outcome<Fp8<View<'_>>> {
        let last = codes.view().shape().len() - 1;
        Ok(Fp8::new(codes.view(), scales.view().transpose(last - 1, last)?, ScaleBlock::Row))
    }
}

/// No expert reads the largest code of a block. So that code matters only to a layer that quantizes
/// again, which one with block-FP8 experts must not do.
fn fp8_input(rig: &Rig, format: WeightFormat) -> Outcome {
    let [few, many] = TOKENS.map(|tokens| layer(tokens, format, Some(true)));
    let shared = |width, spec: &Spec| Spec { shared: Some(width), ..spec.clone() };
    let routed = |tokens| shared(32, &layer(tokens, format, None));
    let specs = [
        (shared(32, &few), true),
        (shared(32, &many), true),
        (shared(64, &many), true),
        (routed(TOKENS[0]), false),
        (routed(TOKENS[1]), false),
        (Spec { gated: true, ..shared(32, &few) }, false),
        (Spec { weight_on_input: true, ..few }, false),
        (many, true),
    ];
    for (index, (spec, only_experts_read)) in specs.into_iter().enumerate() {
        let (tokens, mut model) = (spec.router.tokens, Model::random(&spec));
        for matrices in
            model.shared.iter_mut().chain([&mut model.experts]).flat_map(|m| &mut m[..2])
        {
            matrices.codes.chunks_mut(HIDDEN).for_each(|row| (row[0], row[128]) = (0, 0));
        }
        let (weights, routes) = (model.upload(rig)?, GivenRoutes::upload(rig, &spec)?);
        let once = |plan: &Plan<MoeLayer>, input: &Quantized| {
            let input = input.upload(rig, &[tokens], Margins::ALL[index % 3])?;
            output(rig, &spec, |out| {
                let args = MoeLayerArgs::from_fp8(Quantized::view(&input)?, weights.view(), out);
                rig.run(plan, routes.add_to(args))
            })
        };
        let [input, smaller] = [448.0, 320.0].map(|largest| Quantized::random(tokens, largest));
        rig.each_kernel(spec.op(tokens).fp8_input(true), |plan| {
            let got = once(plan, &input)?;
            compare(&model, &input.values(), &got)?;
            if only_experts_read && format == WeightFormat::Fp8 {
                expect_same("beside a smaller code, out", &once(plan, &smaller)?, &got)?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// The rows that are not in use hold NaN. The oracle's router gives a token's one expert a weight of 1.
fn batched(rig: &Rig, format: WeightFormat) -> Outcome {
    let garbage = Integers::i64([3, -1, i64::MAX, 0, (1 << 32) + 1, i64::MIN]);
    for (capacity, counts) in [(1, Integers::i32([1, 0, 1, 1, 0, 9])), (7, garbage)] {
        let (rows, tokens) = (Rows::masked(counts.clone(), capacity, HIDDEN), 6 * capacity);
        let mut spec = Spec::sized([tokens, 1, 6, HIDDEN, 32]).in_format(format);
        let ids =
            (0..tokens).map(|row| if rows.is_valid(row) { (row / capacity) as i32 } else { -1 });
        (spec.router.given_ids, spec.biases) = (Some(Integers::i32(ids)), Some(DType::Bf16));
        let (model, mut input) = (Model::random(&spec), Quantized::random(tokens, 448.0));
        let states = input.values();
        let mut masked = states.clone();
        [&mut masked, &mut input.codes, &mut input.scales]
            .into_iter()
            .for_each(|all| rows.mask(all));
        let floats = Placed::input(rig, &masked, DType::Bf16, &rows.shape(), Margins::ALIGNED)?;
        let codes = input.upload(rig, &[6, capacity], Margins::NONE)?;
        let (on_device, counts) = (model.upload(rig)?, counts.upload(rig, &[6])?);
        let (weights, mut config) = (on_device.view().router(None), spec.config());
        config.top_k = 4;
        for fp8 in [false, true] {
            rig.each_kernel(MoeLayer::batched(config, capacity).fp8_input(fp8), |plan| {
                let mut out = Placed::output(rig, DType::Bf16, &rows.shape(), Margins::ODD)?;
                let args = match fp8 {
                    true => {
                        MoeLayerArgs::from_fp8(Quantized::view(&codes)?, weights, out.view_mut())
                    }
                    false => MoeLayerArgs::new(floats.view(), weights, out.view_mut()),
                };
                rig.run(plan, args.counts(counts.view()))?;
                compare(&model, &states, &out.read(rig)?)
            })?;
        }
    }
    Ok(())
}

/// Experts 96 wide are cut at 52. Their weights are exact in every format, wherever the blocks lie.
fn tensor_parallel(rig: &Rig, format: WeightFormat) -> Outcome {
    let mut spec = Spec { intermediate: 96, ..layer(TOKENS[0], format, Some(true)) };
    spec.router.dtype = DType::F32;
    let (mut model, states) = (Model::random(&spec), spec.states());
    let mut whole = Vec::new();
    for matrices in &mut model.experts {
        matrices.codes.iter_mut().for_each(|code| *code = (*code & 0x80) | 0x38);
        matrices.scales.fill(0.125);
        let rows = 0..matrices.shape[0] * matrices.shape[1];
        let values: Vec<_> = rows.flat_map(|row| matrices.row(row)).collect();
        whole.push(Placed::input(rig, &values, DType::Bf16, &matrices.shape, Margins::NONE)?);
    }
    let (input, routes) = (states_on(rig, &spec, &states)?, GivenRoutes::upload(rig, &spec)?);
    let mut sum = vec![0.0; states.len()];
    for part in [0..52, 52..96] {
        let cut = |which: usize, axis| whole[which].view().narrow(axis, part.clone());
        let shard =
            ExpertWeights::quantize(&rig.stream, cut(0, 1)?, cut(1, 1)?, cut(2, 2)?, format)?;
        let (weights, intermediate) =
            (MoeWeights::new(shard), part.len().next_multiple_of(format.width_multiple()));
        let plan = rig.device.plan(Spec { intermediate, ..spec.clone() }.op(TOKENS[0]))?;
        let got = output(rig, &spec, |out| {
            rig.run(&plan, routes.add_to(MoeLayerArgs::new(input.view(), weights.view(), out)))
        })?;
        sum.iter_mut().zip(got).for_each(|(sum, value)| *sum += value);
    }
    compare(&model, &states, &sum)?;
    let [gate, up, _] = [0, 1, 2].map(|which| whole[which].view());
    let swapped = ExpertWeights::quantize(&rig.stream, gate, up, up, format);
    expect_invalid(swapped, "down", "[6, 160, 96]", "[6, 96, 160]")
}

fn bad_operands(rig @ Rig { device, stream }: &Rig, format: WeightFormat) -> Outcome {
    let spec = layer(12, format, None);
    let (on_device, config) = (Model::random(&spec).upload(rig)?, spec.config());
    let (plain, batched) = (spec.op(12), MoeLayer::batched(config, 2));
    expect_invalid(device.plan(batched.held_experts(0..3)), "held_experts", "batched", "0..3")?;
    let shared = MoeLayer::batched(config.shared(32, format), 2);
    expect_invalid(device.plan(shared), "shared", "batched", "Some")?;
    expect_invalid(device.plan(MoeLayer::batched(config, usize::MAX)), "tokens", "most", "1844")?;

    let zeros = |dtype, shape: &[usize]| stream.zeros(dtype, shape);
    let (floats, spaced) =
        (zeros(DType::Bf16, &[12, HIDDEN])?, zeros(DType::Bf16, &[6, 3, HIDDEN])?);
    let (x, stacked) = (floats.view(), floats.view().reinterpret(DType::Bf16, &[6, 2, HIDDEN])?);
    let (six, ids) = (zeros(DType::I32, &[6])?, zeros(DType::I32, &[12, 2])?);
    let (six, five, ids) = (six.view(), six.view().narrow(0, 0..5)?, ids.view());
    let [rows, tiles] =
        [ScaleBlock::Row, ScaleBlock::Tile].map(|it| Fp8::zeros(stream, x.shape(), it));
    let (rows, tiles, weights) = (rows?, tiles?, on_device.view());
    let mut out = rig.output(DType::Bf16, &[12, HIDDEN])?;
    macro_rules! refused {
        ($op:expr, $make:ident($x:expr) $(.$with:ident($($given:expr),+))* => $($error:expr),+) => {
            let shape = if $op == batched { stacked.shape() } else { x.shape() };
            let to = out.view_mut().reinterpret(DType::Bf16, shape)?;
            let args = MoeLayerArgs::$make($x, weights, to)$(.$with($($given),+))*;
            expect_invalid(device.plan($op)?.run(stream, args, None), $($error),+)?;
        };
    }
    refused!(plain, new(x).expert_map(five) => "expert_map", "[6]", "[5]");
    refused!(plain, new(x).routes(ids, ids) => "weights", "one of", "I32");
    refused!(plain, new(x).counts(six) => "counts", "batched", "Counts");
    refused!(plain, from_fp8(rows.view()) => "hidden_states", "fp8_input", "E4M3");
    refused!(plain.fp8_input(true), new(x) => "hidden_states", "fp8_input", "Bf16");
    refused!(plain.fp8_input(true), from_fp8(tiles.view()) => "hidden_states", "Row", "Tile");
    refused!(batched, new(stacked) => "counts", "batched", "Router");
    refused!(batched, new(stacked).counts(five) => "counts", "[6]", "[5]");
    refused!(batched, new(stacked).counts(six).expert_map(six) => "expert_map", "batched", "Some");
    let uneven = spaced.view().narrow(1, 0..2)?;
    refused!(batched, new(uneven).counts(six) => "hidden_states", "evenly spaced", "480");
    ensure!(out.read_bytes(rig)?.iter().all(|&byte| byte == 0xFF), "a refused run wrote to out");
    Ok(())
}

/// The layer's own step, called directly. Only Hopper's candidates use its swizzle, and only devices
/// with block-FP8 GEMMs use it at all, so no layer would run it under the wave model.
fn copy_fp8(rig: &Rig) -> Outcome {
    const ROWS: usize = 16;
    let (input, plan) = (Quantized::random(10, 448.0), rig.device.plan(CopyFp8)?);
    let scattered =
        [3, -1, 15, 0, 16, 7, i32::MIN, 1, 2, 9, 4, 5, i32::MAX, 8, 6, 10, 14, -9, 99, 11];
    let slot_rows = rig.stream.upload(&scattered, &[scattered.len()])?;
    for (scatters, swizzled, margins) in [
        (false, false, Margins::ODD),
        (true, false, Margins::NONE),
        (false, true, Margins::ALIGNED),
    ] {
        let shape = if swizzled { [2, ROWS, 128] } else { [1, ROWS, HIDDEN] };
        let codes = Placed::output(rig, DType::E4M3, &shape, Margins::NONE)?;
        let scales = Placed::output(rig, DType::F32, &[1, 2, ROWS], Margins::NONE)?;
        let from = input.upload(rig, &[2, 5], margins)?;
        let (from, to_scales) = (Quantized::view(&from)?, scales.view().transpose(1, 2)?);
        let args = CopyFp8Args {
            from: Fp8::new(from.codes.operand, from.scales.operand, from.block),
            to: Fp8::new(codes.view().operand, to_scales.operand, from.block),
            slot_rows: scatters.then(|| slot_rows.view().operand),
            swizzled,
        };
        rig.run(&plan, args)?;

        let mut wanted = [vec![UNTOUCHED; shape.iter().product()], vec![UNTOUCHED; 2 * ROWS]];
        let slots = scattered.iter().enumerate().map(|(slot, &row)| (slot / 2, row as usize));
        let moves: Vec<_> = if scatters { slots.collect() } else { (0..10).zip(0..).collect() };
        for (token, row) in moves.into_iter().filter(|&(_, row)| row < ROWS) {
            for column in 0..if swizzled { 256 } else { HIDDEN } {
                let (block, piece) = (column / 128, column % 128 / 16);
                let at = match swizzled {
                    true => (block * ROWS + row) * 128 + (piece ^ (row % 8)) * 16 + column % 16,
                    false => row * HIDDEN + column,
                };
                wanted[0][at] =
                    if column < HIDDEN { input.codes[token * HIDDEN + column] } else { 0.0 };
                wanted[1][block * ROWS + row] = input.scales[token * 2 + block];
            }
        }
        expect_same("codes", &codes.read(rig)?, &wanted[0])?;
        expect_same("scales", &scales.read(rig)?, &wanted[1])?;
    }
    Ok(())
}
