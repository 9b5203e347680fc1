//! The steps between the backward pass's GEMMs, one by one. They are not public, but this is the only
//! way to run their kernels on a backend that lacks those GEMMs.

use rand::Rng;

use super::oracle::differences;
use crate::conformance::indices::wild;
use crate::conformance::layer::Spec;
use crate::conformance::layer::model::Model;
use crate::conformance::numbers::rng;
use crate::conformance::placed::*;
use crate::conformance::swiglu::ACTIVATIONS;
use crate::conformance::weight_only::{self, Stored};
use crate::conformance::{Case, Outcome, Rig, quantize};
use crate::format::{Fp8, Fp8Operand, Fp8Scales, ScaleBlock};
use crate::ops::backward::steps::*;
use crate::ops::{Activation, Weight, WeightFormat};
use crate::tensor::Operand;
use crate::{DType, Tensor, View};

const TOP_K: usize = 2;
const WIDTH: usize = 144;
const COUNTS: [usize; 3] = [131, 0, 6];
const SLOTS: usize = 140;

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::small("backward_steps::gather", |rig| gather(rig, &Scene::new(rig, false)?)),
        Case::small("backward_steps::sums", |rig| sums(rig, &Scene::new(rig, false)?)),
        Case::small("backward_steps::activations", |rig| {
            let scene = Scene::new(rig, false)?;
            activation(rig, &scene, Activation::SwiGlu, false)?;
            ACTIVATIONS.into_iter().try_for_each(|it| activation(rig, &scene, it, true))
        }),
        // The guards show stray writes nearby, and the wave model every stray access.
        Case::small("backward_steps::garbage", |rig| {
            let scene = Scene::new(rig, true)?;
            gather(rig, &scene)?;
            sums(rig, &scene)?;
            activation(rig, &scene, Activation::SwiGlu, true)
        }),
    ];
    cases.extend(WeightFormat::all().map(|format| {
        Case::small(format!("backward_steps::transpose::{format}"), move |rig| {
            transpose(rig, format)
        })
    }));
    cases
}

fn run<S: Operands>(rig: &Rig, step: S) -> Outcome {
    rig.run(&rig.device.plan(Step::<S>::default())?, step)
}

fn operand(placed: &Placed) -> Operand {
    placed.view().operand
}

/// Slots that are sorted in blocks of 128 rows, of which the last is not in use.
struct Scene {
    /// Each row's slot and expert.
    rows: Vec<Option<[usize; 2]>>,
    indices: Vec<Tensor>,
    weights: (Vec<f64>, Placed),
    /// The device has spoilt indices, so values are not checked.
    is_garbage: bool,
}

impl Scene {
    fn new(rig: &Rig, is_garbage: bool) -> Outcome<Self> {
        let (mut rows, mut slots) = (Vec::new(), (0..SLOTS).map(|at| at * 37 % SLOTS));
        let mut spans = [Vec::new(), Vec::new()];
        for (expert, count) in COUNTS.into_iter().enumerate() {
            spans[0].push(Some(rows.len()));
            spans[1].push(Some(count.next_multiple_of(128)));
            rows.extend(slots.by_ref().take(count).map(|slot| Some([slot, expert])));
            rows.resize(rows.len().next_multiple_of(128), None);
        }
        rows.resize(rows.len() + 128, None);
        let row_of = |slot| rows.iter().position(|row| row.is_some_and(|[it, _]| it == slot));
        let [row_slots, row_experts] =
            [0, 1].map(|at| rows.iter().map(|row| row.map(|it| it[at])).collect());
        let ([first, counts], rng) = (spans, &mut rng(33));
        let upload = |values: Vec<Option<usize>>| {
            let index = |value: &Option<usize>| match is_garbage && rng.random_bool(0.4) {
                // Far out of range, since two slots of one row would race.
                true => Some(wild(rng)).filter(|it| !(0..512).contains(it)).unwrap_or(512),
                false => value.map_or(-1, |value| value as i32),
            };
            rig.stream.upload(&Vec::from_iter(values.iter().map(index)), &[values.len()])
        };
        let indices = [(0..SLOTS).map(row_of).collect(), row_slots, row_experts, first, counts];
        let indices = indices.map(upload).into_iter().collect::<Result<_, _>>()?;
        Ok(Self {
            rows,
            indices,
            weights: floats(rig, DType::F32, [1, SLOTS], Margins::NONE, 1.0)?,
            is_garbage,
        })
    }

    fn order(&self) -> Order {
        let [slot_rows, row_slots, row_experts, first, counts] =
            [0, 1, 2, 3, 4].map(|at| self.indices[at].view().operand);
        Order { top_k: TOP_K, slot_rows, row_slots, row_experts, spans: [first, counts] }
    }

    /// Rows in use, with their slots and experts.
    fn used(&self) -> impl Iterator<Item = [usize; 3]> {
        let each = self.rows.iter().enumerate();
        each.filter_map(|(row, it)| it.map(|[slot, expert]| [row, slot, expert]))
    }

    /// Each expected value comes with its slack.
    fn expect(&self, rig: &Rig, name: &str, out: &Placed, expected: &[[f64; 2]]) -> Outcome {
        for (at, (got, &[value, slack])) in out.read(rig)?.into_iter().zip(expected).enumerate() {
            let right = self.is_garbage || rounds_from(out.view().dtype(), got, value, slack);
            ensure!(right, "{name}[{at}] is {}, not {} +- {slack:e}", shown(got), shown(value));
        }
        Ok(())
    }
}

fn floats(
    rig: &Rig,
    dtype: DType,
    shape: [usize; 2],
    margins: Margins,
    deviation: f64,
) -> Outcome<(Vec<f64>, Placed)> {
    let values = random(
        &mut rng((shape[0] + 1000 * shape[1]) as u64),
        dtype,
        shape[0] * shape[1],
        deviation,
    );
    let placed = Placed::input(rig, &values, dtype, &shape, margins)?;
    Ok((values, placed))
}

/// Poisoned codes and scales.
struct Quantized([Placed; 2], ScaleBlock);

impl Quantized {
    fn new(rig: &Rig, shape: &[usize], block: ScaleBlock, margins: Margins) -> Outcome<Self> {
        let scales = Placed::output(rig, DType::F32, &block.scale_shape(shape), Margins::ODD)?;
        Ok(Self([Placed::output(rig, DType::E4M3, shape, margins)?, scales], block))
    }

    fn operand(&self) -> Fp8Operand {
        Fp8::new(operand(&self.0[0]), operand(&self.0[1]), self.1)
    }
}

/// The codes of a matrix, and its scales in the order of their blocks.
fn quantized(
    values: &[f64],
    columns: usize,
    block: ScaleBlock,
    scales: Fp8Scales,
) -> [Vec<f64>; 2] {
    let rows = values.len() / columns;
    let spec = quantize::Spec { scales, ..quantize::Spec::new(Rows::matrix(rows, columns), block) };
    let ((codes, scales), blocks) =
        (quantize::oracle(&spec, values), block.scale_shape(&[rows, columns]));
    let scale = |at| scales.get(&[0, at / blocks[1], at % blocks[1]]).copied().unwrap_or(UNTOUCHED);
    [codes, (0..blocks[0] * blocks[1]).map(scale).collect()]
}

fn gather(rig: &Rig, scene: &Scene) -> Outcome {
    let (rows, exactly) =
        (scene.rows.len(), |values: &[f64]| Vec::from_iter(values.iter().map(|&it| [it, 0.0])));
    let kinds = [
        (DType::Bf16, Margins::ALIGNED, true, Fp8Scales::F32),
        (DType::Bf16, Margins::NONE, false, Fp8Scales::PowerOfTwo),
        (DType::F16, Margins::ODD, true, Fp8Scales::PowerOfTwo),
        (DType::F32, Margins::NONE, false, Fp8Scales::F32),
    ];
    // A backend may have a kernel of its own for BF16 that is neither weighted nor kept as floats.
    let all = kinds.map(|kind| (kind, true)).into_iter();
    let all = all.chain(kinds[..2].iter().map(|&kind| (kind, false)));
    for ((dtype, margins, by_token, scales), has_extras) in all {
        let (values, source) =
            floats(rig, dtype, [if by_token { SLOTS / TOP_K } else { rows }, WIDTH], margins, 1.0)?;
        let value = |row: usize, column: usize| match scene.rows[row] {
            _ if row >= rows - 128 => UNTOUCHED,
            Some([slot, _]) if column < WIDTH && by_token => {
                let weight = if has_extras { scene.weights.0[slot] } else { 1.0 };
                rounded(dtype, values[slot / TOP_K * WIDTH + column] * weight)
            }
            Some(_) if column < WIDTH => values[row * WIDTH + column],
            _ => 0.0,
        };
        let sorted =
            |width| Vec::from_iter((0..rows * width).map(|at| value(at / width, at % width)));
        let to_floats = Placed::output(rig, dtype, &[rows, WIDTH], Margins::NONE)?;
        let padded = if by_token { WIDTH } else { 256 };
        let to_rows = Quantized::new(rig, &[rows, padded], ScaleBlock::Row, Margins::ALIGNED)?;
        let to_columns = Quantized::new(rig, &[WIDTH, rows], ScaleBlock::Row, Margins::NONE)?;
        let weights = (by_token && has_extras).then(|| operand(&scene.weights.1));
        run(
            rig,
            Gather {
                source: Sorted {
                    order: scene.order(),
                    floats: operand(&source),
                    by_token,
                    weights,
                },
                scales,
                floats: has_extras.then(|| operand(&to_floats)),
                rows: Some(to_rows.operand()),
                columns: Some(to_columns.operand()),
            },
        )?;

        let transposed = Vec::from_iter((0..WIDTH * rows).map(|at| value(at % rows, at / rows)));
        let [codes, column_scales] = quantized(&transposed, rows, ScaleBlock::Row, scales);
        let packed = [0..256, 256..384, 384..rows].map(|span| {
            Vec::from_iter(codes.chunks(rows).flat_map(|column| &column[span.clone()]).copied())
        });
        let [row_codes, row_scales] = quantized(&sorted(padded), padded, ScaleBlock::Row, scales);
        if has_extras {
            scene.expect(rig, "floats", &to_floats, &exactly(&sorted(WIDTH)))?;
        }
        scene.expect(rig, "rows.codes", &to_rows.0[0], &exactly(&row_codes))?;
        scene.expect(rig, "rows.scales", &to_rows.0[1], &exactly(&row_scales))?;
        scene.expect(rig, "columns.codes", &to_columns.0[0], &exactly(&packed.concat()))?;
        scene.expect(rig, "columns.scales", &to_columns.0[1], &exactly(&column_scales))?;
    }
    Ok(())
}

/// Adds a term to an FP32 sum of a few hundred, and to its slack.
fn add(sum: &mut [f64; 2], term: f64) {
    *sum = [sum[0] + term, sum[1] + term.abs() * 1e-5];
}

fn sums(rig: &Rig, scene: &Scene) -> Outcome {
    const WIDE: usize = 528;
    let (order, weights) = (scene.order(), &scene.weights);
    let tokens = floats(rig, DType::F16, [SLOTS / TOP_K, WIDE], Margins::ODD, 1.0)?;
    let sorted = floats(rig, DType::Bf16, [order.rows(), WIDE], Margins::NONE, 1.0)?;
    let biases = floats(rig, DType::F32, [COUNTS.len(), WIDE], Margins::ALIGNED, 1.0)?;
    let mut by_expert = [(); 2].map(|()| vec![[0.0; 2]; COUNTS.len() * WIDE]);
    let mut by_slot = vec![[0.0; 2]; SLOTS];
    for ([row, slot, expert], column) in
        scene.used().flat_map(|it| (0..WIDE).map(move |at| (it, at)))
    {
        let [token, row, expert] = [slot / TOP_K, row, expert].map(|it| it * WIDE + column);
        add(&mut by_expert[0][expert], sorted.0[row]);
        add(&mut by_expert[1][expert], tokens.0[token] * weights.0[slot]);
        add(&mut by_slot[slot], tokens.0[token] * sorted.0[row]);
        add(&mut by_slot[slot], tokens.0[token] * biases.0[expert]);
    }
    for (by_token, floats) in [(false, &sorted.1), (true, &tokens.1)] {
        let out = Placed::output(rig, DType::F32, &[COUNTS.len(), WIDE], Margins::ODD)?;
        let weights = by_token.then(|| operand(&weights.1));
        let terms = Terms::ByExpert(Sorted { order, floats: operand(floats), by_token, weights });
        run(rig, SumRows { terms, accumulates: false, out: operand(&out) })?;
        scene.expect(rig, "sums", &out, &by_expert[usize::from(by_token)])?;
    }
    let mut added = Vec::from_iter(biases.0.iter().map(|&it| [it, it.abs() * 1e-5]));
    let out = Placed::output(rig, DType::F32, &[SLOTS], Margins::NONE)?;
    for (by_expert, others) in [(false, &sorted.1), (true, &biases.1)] {
        let (tokens, others) = (operand(&tokens.1), operand(others));
        run(rig, SlotProducts { order, tokens, others, by_expert, out: operand(&out) })?;
    }
    scene.expect(rig, "products", &out, &by_slot)?;

    let terms = Terms::Product { factors: None, rows: operand(&tokens.1) };
    run(rig, SumRows { terms, accumulates: true, out: operand(&biases.1) })?;
    for (at, sum) in added.iter_mut().enumerate() {
        tokens.0.chunks(WIDE).for_each(|row| add(sum, row[at % WIDE]));
    }
    scene.expect(rig, "accumulated sums", &biases.1, &added)
}

fn activation(rig: &Rig, scene: &Scene, activation: Activation, biased: bool) -> Outcome {
    const WIDE: usize = 272;
    let (order, weights) = (scene.order(), &scene.weights);
    let gate_up = floats(rig, DType::Bf16, [order.rows(), 2 * WIDE], Margins::NONE, 6.0)?;
    let incoming = floats(rig, DType::Bf16, [order.rows(), WIDE], Margins::NONE, 1.0)?;
    // In FP32, so that no sum is exactly at a limit.
    let biases = floats(rig, DType::F32, [COUNTS.len(), 2 * WIDE], Margins::ODD, 2.0)?;
    let [mut gradients, mut activations] =
        [&gate_up.0, &incoming.0].map(|all| Vec::from_iter(all.iter().map(|&it| [it, 0.0])));
    let mut products = vec![[0.0; 2]; SLOTS];
    for ([row, slot, expert], column) in
        scene.used().flat_map(|it| (0..WIDE).map(move |at| (it, at)))
    {
        let [gate, up] = [column, WIDE + column].map(|at| {
            let bias = f64::from(biased) * biases.0[expert * 2 * WIDE + at];
            rounded(DType::F32, gate_up.0[row * 2 * WIDE + at] + bias)
        });
        let [by_gate, by_up, value] = differences(activation, gate, up);
        let (given, weight) = (incoming.0[row * WIDE + column], weights.0[slot]);
        // A derivative is a sum of FP32 terms that are no larger than these sizes.
        let within = |value: f64, factor: f64| {
            [value * factor, 2e-6 * factor.abs() * (value.abs() + gate.abs() + up.abs() + 1.0)]
        };
        gradients[row * 2 * WIDE + column] = within(by_gate, given * weight);
        gradients[row * 2 * WIDE + WIDE + column] = within(by_up, given * weight);
        activations[row * WIDE + column] = within(value, weight);
        add(&mut products[slot], given * value);
    }
    let [to_products, ones] =
        [(); 2].map(|()| Placed::output(rig, DType::F32, &[SLOTS], Margins::NONE));
    let (to_products, ones) = (to_products?, ones?);
    let [gate_bias, up_bias] =
        [0..WIDE, WIDE..2 * WIDE].map(|half| operand(&biases.1).narrow(1, half));
    run(
        rig,
        ActivationGradient {
            order,
            activation,
            biases: biased.then_some([gate_bias?, up_bias?]),
            weights: Some(operand(&weights.1)),
            gate_up: operand(&gate_up.1),
            incoming: operand(&incoming.1),
            keeps_activations: true,
            weights_gradient: Some(operand(&to_products)),
            ones: Some(operand(&ones)),
        },
    )?;
    scene.expect(rig, &format!("{activation:?}: gate_up"), &gate_up.1, &gradients)?;
    scene.expect(rig, &format!("{activation:?}: activations"), &incoming.1, &activations)?;
    scene.expect(rig, "products", &to_products, &products)?;
    scene.expect(rig, "ones", &ones, &[[1.0, 0.0]; SLOTS])
}

fn transpose(rig: &Rig, format: WeightFormat) -> Outcome {
    let model = Model::random(&Spec::sized([1, 1, 2, 160, 160]).in_format(format));
    let (matrices, parameters) = (&model.experts[0], model.upload(rig)?);
    let values: Vec<_> = (0..2 * 160).flat_map(|row| matrices.row(row)).collect();
    check_transpose(rig, parameters.view().experts.gate, matrices.shape, &values)?;
    // Those were exact in block FP8. These have to be rounded.
    let variants = weight_only::FORMATS.contains(&format).then(|| weight_only::variants(format));
    variants.into_iter().flatten().try_for_each(|variant| {
        let stored = Stored::random(format, [2, 32, 288], variant);
        let weight = stored.upload(rig, &stored.shape)?;
        let values: Vec<_> =
            stored.values().into_iter().map(|it| rounded(DType::F32, it)).collect();
        check_transpose(rig, weight.view().into(), stored.shape, &values)
    })
}

fn check_transpose(
    rig: &Rig,
    weight: Weight<View<'_>>,
    shape: [usize; 3],
    values: &[f64],
) -> Outcome {
    let [experts, outputs, inputs] = shape;
    for padded in [outputs, outputs.next_multiple_of(128)] {
        let out =
            Quantized::new(rig, &[experts, inputs, padded], ScaleBlock::Tile, Margins::ALIGNED)?;
        run(
            rig,
            TransposeWeight { weight: weight.map(|it| it.operand), shape, out: out.operand() },
        )?;
        let (codes, scales) = (out.0[0].read(rig)?, out.0[1].read(rig)?);
        let got = codes.chunks(inputs * padded).zip(scales.chunks(scales.len() / experts));
        let dequantized = |codes: &[f64], scales: &[f64]| {
            let block = |at| at / padded / 128 * padded.div_ceil(128) + at % padded / 128;
            Vec::from_iter(
                codes.iter().enumerate().map(|(at, code)| code * scales[block(at)] + 0.0),
            )
        };
        for ((codes, scales), values) in got.zip(values.chunks(outputs * inputs)) {
            let value =
                |at| values.get(at % padded * inputs + at / padded).map_or(0.0, |it| it + 0.0);
            let mut expected: Vec<_> = (0..inputs * padded).map(value).collect();
            if !matches!(weight, Weight::Fp8(_)) {
                let [codes, scales] =
                    quantized(&expected, padded, ScaleBlock::Tile, Fp8Scales::PowerOfTwo);
                expected = dequantized(&codes, &scales);
            }
            expect_same("the transposed weights", &dequantized(codes, scales), &expected)?;
        }
    }
    Ok(())
}
