//! Layers on which every correct kernel computes the same activations, so that a small fault shows.
//!
//! Kernels differ in whether they round gate and up, in whether they quantize the activations, and
//! in the order of their sums. Here none of that matters: gate, up and the activations are integers
//! of at most four significant bits. Only the BF16 rounding of each expert's result is left.
//!
//! The weights are dense all the same. Columns of the hidden states come in equal pairs, whose
//! weights cancel in all but two pairs of each row. A term that is lost or misplaced upsets that.

use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rayon::prelude::*;

use super::model::{Matrices, Model, Route};
use super::{Spec, route, run};
use crate::DType;
use crate::conformance::numbers::rng;
use crate::conformance::placed::*;
use crate::conformance::swiglu::ACTIVATIONS;
use crate::conformance::{Case, Outcome, Rig, router};
use crate::format::Fp8Scales;
use crate::ops::{Activation, Routing, Scoring, WeightFormat};

/// The width of a block of FP8 scales.
const BLOCK: usize = 128;

/// Gates are multiples of this. From here on the sigmoid is within 2^-23 of 1, or of 0.
const GATE_STEP: f64 = 16.0;

/// The activations' limit. It clamps the larger gates to a power of two.
const LIMIT: f32 = 64.0;

/// Half a step of BF16, relative to the value.
const BF16_ROUNDING: f64 = 1.0 / 256.0;

/// FP32 sums and routing weights, relative to an expert's result. The router is allowed 6e-5.
const FP32_ROUNDING: f64 = 1.0 / 8192.0;

/// The down GEMM's sum, relative to the root of the sum of its squared terms. The terms are small
/// integers times a scale, so even 14 bits hold the sum of a block.
const ACCUMULATION: f64 = 1.0 / 1024.0;

pub fn cases(format: WeightFormat) -> Vec<Case> {
    let ids = (0..18).map(|slot| [3, -1, 0, 2, 2, 1, 4][slot % 7]);
    let given =
        router::Spec { given_ids: Some(Integers::i32(ids)), ..router::Spec::new([9, 2, 4, 144]) };
    let v3 =
        Spec { shared: Some(144), ..Spec::new(router::Spec::deepseek_v3([13, 4, 16, 256]), 128) };
    let v4 =
        router::Spec { routing: Routing::new(Scoring::SqrtSoftplus).scale(1.5), ..given.clone() };
    let v4 = Spec {
        activation: ACTIVATIONS[1],
        input_scales: Fp8Scales::PowerOfTwo,
        shared: Some(48),
        ..Spec::new(v4, 272)
    };
    let typed = |dtype, margins| Spec {
        given_weights: true,
        shared: Some(32),
        ..Spec::new(router::Spec { dtype, margins, ..given.clone() }, 80)
    };
    let small = [
        ("one_token", everything([1, 8, 9, 400, 208])),
        ("few_tokens", everything([5, 3, 6, 272, 336])),
        ("many_rows_for_each_expert", everything([150, 2, 3, 80, 48])),
        ("softmax", Spec::sized([37, 2, 4, 256, 128])),
        ("reglu", Spec { activation: Activation::ReGlu, ..everything([5, 3, 6, 272, 96]) }),
        ("deepseek_v3", v3),
        ("shared_gated", Spec { gated: true, ..everything([21, 3, 6, 272, 96]) }),
        ("deepseek_v4_hashed", v4),
        ("shard", Spec { held: Some(2..5), ..everything([11, 4, 6, 160, 96]) }),
        ("few_tokens_on_a_shard", Spec { held: Some(2..5), ..everything([8, 2, 9, 160, 96]) }),
        ("f16_odd", typed(DType::F16, Margins::ODD)),
        ("f32", typed(DType::F32, Margins::ALIGNED)),
    ];
    let larger = [
        ("granite", Spec::sized([67, 8, 32, 1024, 512])),
        ("few_tokens_of_a_wide_model", everything([3, 9, 10, 4384, 1312])),
        ("few_tokens_among_500_experts", everything([16, 32, 500, 144, 48])),
        ("few_tokens_of_gpt_oss", everything([4, 4, 6, 2880, 736])),
        ("few_tokens_among_700_experts", everything([2, 10, 700, 144, 48])),
        ("few_tokens_of_deepseek", Spec::new(router::Spec::deepseek_v3([7, 8, 256, 528]), 272)),
        ("few_tokens_of_a_deep_model", everything([10, 4, 40, 8720, 80])),
        ("many_tokens_shared_gated", Spec { gated: true, ..everything([2100, 2, 4, 160, 96]) }),
        ("many_slots", everything([2100, 8, 40, 288, 160])),
        ("many_tokens_of_wide_experts", Spec::sized([600, 2, 4, 640, 2176])),
    ];
    let body = |spec: Spec| {
        let spec = spec.in_format(format);
        move |rig: &Rig| check(rig, &spec)
    };
    let name = |name| format!("layer::exact::{name}");
    let mut cases: Vec<_> = small.map(|(case, spec)| Case::small(name(case), body(spec))).into();
    cases.extend(larger.map(|(case, spec)| Case::model_sized(name(case), body(spec))));
    cases.push(Case::model_sized(name("token_counts"), move |rig| token_counts(rig, format)));
    cases.push(Case::model_sized(name("row_counts"), move |rig| row_counts(rig, format)));
    cases
}

/// A layer with a shared expert, biases and gpt-oss's activation.
pub(super) fn everything(sizes: [usize; 5]) -> Spec {
    let (activation, biases) = (ACTIVATIONS[2], Some(DType::Bf16));
    Spec { activation, biases, shared: Some(176), ..Spec::sized(sizes) }
}

/// The counts lie on both sides of the sizes of tiles, where a planner offers other kernels.
fn token_counts(rig: &Rig, format: WeightFormat) -> Outcome {
    for tokens in [1, 2, 4, 8, 9, 16, 17, 32, 33, 64, 65, 129, 257] {
        let sizes = [tokens, 4, 12, 528, 272];
        for spec in [Spec::sized(sizes), everything(sizes)] {
            check(rig, &spec.in_format(format)).map_err(|e| format!("{tokens} tokens: {e}"))?;
        }
    }
    Ok(())
}

/// Every expert takes every token, so each count fills its tiles to another width.
fn row_counts(rig: &Rig, format: WeightFormat) -> Outcome {
    for tokens in (31..300).step_by(16) {
        let spec = everything([tokens, 2, 2, 272, 176]).in_format(format);
        check(rig, &spec).map_err(|e| format!("{tokens} tokens: {e}"))?;
    }
    Ok(())
}

pub fn check(rig: &Rig, spec: &Spec) -> Outcome {
    let layer = ExactLayer::new(spec)?;
    rig.each_kernel(layer.model.spec.op(spec.router.tokens), |plan| {
        layer.compare(&run(rig, plan, &layer.model, &layer.states)?)
    })
}

pub(super) struct ExactLayer {
    pub model: Model,
    pub states: Vec<f64>,
    pub routes: Vec<Route>,
    expected: Vec<Bounded>,
}

/// The exact value of an output, and the most that rounding can move it before it is stored.
#[derive(Clone, Copy, Default)]
struct Bounded {
    value: f64,
    slack: f64,
}

impl ExactLayer {
    pub fn new(spec: &Spec) -> Outcome<Self> {
        let (activation, up_offset) = match spec.activation {
            plain @ (Activation::SwiGlu | Activation::ReGlu) => (plain, 0),
            Activation::Clamped { .. } => (Activation::Clamped { limit: LIMIT }, 0),
            other @ (Activation::GeGlu
            | Activation::Situ { .. }
            | Activation::ClampedSilu { .. }) => {
                return Err(format!("no exact layer has {other:?}").into());
            }
            Activation::GptOss { alpha, .. } => (Activation::GptOss { limit: LIMIT, alpha }, 1),
        };
        let mut model = Model::random(&Spec { activation, ..spec.clone() });
        let (rng, hidden) = (&mut rng(16), spec.router.hidden);
        let columns = Columns::random(rng, hidden);
        for [gate, up, down] in model.shared.iter_mut().chain([&mut model.experts]) {
            // The first row of each block has its largest activation, 7 times a power of two,
            // which makes an FP32 scale a power of two as well.
            let largest_up = if up_offset == 0 { (SEVEN, 1) } else { (TWO, 3) };
            columns.fill(rng, gate, (TWO, 2), gate_step);
            columns.fill(rng, up, largest_up, |_, _| 1.0);
            down.codes.fill_with(|| code(rng.random_range(-4..=4)));
        }
        if let Some([gate, up, _]) = &mut model.biases {
            for (index, (gate, up)) in gate.iter_mut().zip(up).enumerate() {
                let (expert, row) = (index / spec.intermediate, index % spec.intermediate);
                let most = f64::from(u8::from(row % BLOCK != 0));
                *gate = most * gate_step(expert, row / BLOCK) * f64::from(rng.random_range(-1..=0));
                *up = most * f64::from(rng.random_range(-1..=1));
            }
        }
        let states = std::iter::repeat_with(|| columns.state(rng)).take(100 * spec.router.tokens);
        let states = states.filter(|state| is_routed_clearly(&model, state));
        let states: Vec<_> = states.take(spec.router.tokens).flatten().collect();
        ensure!(states.len() == spec.router.tokens * hidden, "too few tokens are routed clearly");

        let tokens = states.chunks(hidden).enumerate();
        let routes: Vec<_> = tokens.map(|(token, state)| route(&model, token, state)).collect();
        let tokens = states.par_chunks(hidden).zip(&routes);
        let expected = tokens.map(|(state, route)| expected(&model, state, route));
        let expected = expected.collect::<Outcome<Vec<_>>>()?.concat();
        Ok(Self { model, states, routes, expected })
    }

    pub fn compare(&self, output: &[f64]) -> Outcome {
        let router::Spec { hidden, dtype, .. } = self.model.spec.router;
        for (index, (&got, &Bounded { value, slack })) in
            output.iter().zip(&self.expected).enumerate()
        {
            let (token, column) = (index / hidden, index % hidden);
            ensure!(
                rounds_from(dtype, got, value, slack),
                "out[{token}, {column}] is {}, not {value:e} +- {slack:e}",
                shown(got)
            );
        }
        Ok(())
    }
}

/// The bound holds whether an expert's result is rounded before or after its bias and its weight.
fn expected(model: &Model, state: &[f64], route: &Route) -> Outcome<Vec<Bounded>> {
    let mut output = vec![Bounded::default(); state.len()];
    for term in model.terms(state, route) {
        let survives = |values: &[f64]| {
            let quantized = term.matrices[0].quantized_input(values, model.spec.input_scales);
            quantized.iter().zip(values).all(|(code, value)| (code - value).abs() < 1e-3)
        };
        ensure!(survives(state) && survives(&term.activated), "the case's inputs are not exact");
        // A gated result is rounded once more.
        let is_shared = !std::ptr::eq(term.matrices, &model.experts);
        let roundings = if is_shared && model.spec.gated { 2.0 } else { 1.0 };
        for (bounded, down) in output.iter_mut().zip(term.down) {
            let size = down.product.abs().max(down.value().abs());
            let slack = (roundings * BF16_ROUNDING + FP32_ROUNDING) * size
                + ACCUMULATION * down.squares.sqrt();
            bounded.value += term.weight * down.value();
            bounded.slack += term.weight.abs() * slack;
        }
    }
    Ok(output)
}

/// Whether the same experts are chosen if each score errs by far more than a router's may.
fn is_routed_clearly(model: &Model, state: &[f64]) -> bool {
    let mut scores = model.router.scores(state);
    let chosen = model.router.choose(&scores);
    for (expert, score) in scores.iter_mut().enumerate() {
        *score *= if chosen.contains(&expert) { 0.999 } else { 1.001 };
    }
    model.router.choose(&scores).iter().all(|expert| chosen.contains(expert))
}

fn gate_step(expert: usize, block_of_rows: usize) -> f64 {
    GATE_STEP * [1.0, 2.0][(expert + block_of_rows) % 2]
}

/// The column that holds 7 or 14. So does the first of every later block, where it is the largest.
const SEVEN: usize = 0;
/// The column that holds 2.
const TWO: usize = 1;

/// Which columns of the hidden states are equal.
struct Columns {
    hidden: usize,
    pairs: Vec<[usize; 2]>,
}

impl Columns {
    fn random(rng: &mut SmallRng, hidden: usize) -> Self {
        let mut free: Vec<_> = (TWO + 1..hidden).filter(|column| column % BLOCK != SEVEN).collect();
        free.shuffle(rng);
        Self { hidden, pairs: free.as_chunks().0.to_vec() }
    }

    /// What 1 stands for in a block of the hidden states. The weights' scales undo it.
    fn unit(block: usize) -> f64 {
        [0.5, 0.25, 1.0][block % 3]
    }

    fn state(&self, rng: &mut SmallRng) -> Vec<f64> {
        let mut integers = vec![0; self.hidden];
        for &[first, second] in &self.pairs {
            integers[first] = one_or_two(rng);
            integers[second] = integers[first];
        }
        integers.chunks_mut(BLOCK).for_each(|block| block[SEVEN] = 7 << rng.random_range(0..2));
        integers[TWO] = 2;
        let value = |(column, integer)| f64::from(integer) * Self::unit(column / BLOCK);
        integers.into_iter().enumerate().map(value).collect()
    }

    /// Makes each output `step(expert, block of rows)` times an integer in `-4..=4`. The first of
    /// each block has the column and the weight in `first` as its only term that does not cancel.
    fn fill(
        &self,
        rng: &mut SmallRng,
        matrices: &mut Matrices,
        first: (usize, i8),
        step: fn(usize, usize) -> f64,
    ) {
        let outputs = matrices.shape[1];
        for (row, codes) in matrices.codes.chunks_mut(self.hidden).enumerate() {
            let mut weights = vec![0; self.hidden];
            for &[first, second] in &self.pairs {
                weights[first] = one_or_two(rng);
                weights[second] = -weights[first];
            }
            if (row % outputs).is_multiple_of(BLOCK) {
                weights[first.0] = first.1;
            } else {
                for &[column, _] in self.pairs.choose_multiple(rng, 2) {
                    weights[column] += one_or_two(rng).signum();
                }
            }
            codes.iter_mut().zip(weights).for_each(|(to, weight)| *to = code(weight));
        }
        let (down, across) = (outputs.div_ceil(BLOCK), self.hidden.div_ceil(BLOCK));
        for (index, scale) in matrices.scales.iter_mut().enumerate() {
            let (line, block) = (index / across, index % across);
            *scale = (step(line / down, line % down) / Self::unit(block)) as f32;
        }
    }
}

fn one_or_two(rng: &mut SmallRng) -> i8 {
    [-2, -1, 1, 2][rng.random_range(0..4)]
}

/// The E4M3 code of an integer in `-4..=4`. E2M1 holds those too.
fn code(integer: i8) -> u8 {
    [0, 0x38, 0x40, 0x44, 0x48][usize::from(integer.unsigned_abs())] | u8::from(integer < 0) << 7
}
