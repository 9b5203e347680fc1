//! The router.

use super::numbers::rng;
use super::placed::*;
use super::{Case, Outcome, Rig, expect_invalid};
use crate::ops::{Router, RouterArgs, RouterWeights, Routing, Scoring};
use crate::{DType, View};

pub const SCORINGS: [Scoring; 3] = [Scoring::Softmax, Scoring::Sigmoid, Scoring::SqrtSoftplus];

/// What FP32 accumulation may add to a logit of size 1. BF16 logits would be 100 times worse.
pub const LOGIT_ERROR: f64 = 3e-5;

/// A larger batch repeats these tokens, and has to repeat their bits.
const DISTINCT_TOKENS: usize = 67;

#[derive(Clone, Debug)]
pub struct Spec {
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    pub hidden: usize,
    pub routing: Routing,
    pub dtype: DType,
    pub weight_type: DType,
    pub logit_bias: Option<DType>,
    pub correction: Option<DType>,
    pub given_ids: Option<Integers>,
    pub margins: Margins,
}

impl Spec {
    pub fn new([tokens, top_k, experts, hidden]: [usize; 4]) -> Self {
        let (routing, logit_bias, correction, given_ids, margins) = Default::default();
        let (dtype, weight_type) = (DType::Bf16, DType::Bf16);
        Self {
            tokens,
            top_k,
            experts,
            hidden,
            routing,
            dtype,
            weight_type,
            logit_bias,
            correction,
            given_ids,
            margins,
        }
    }

    pub fn deepseek_v3(shape: [usize; 4]) -> Self {
        let routing = Routing::new(Scoring::Sigmoid).groups(8, 4).scale(2.5);
        Self { routing, correction: Some(DType::F32), ..Self::new(shape) }
    }

    pub fn op(&self) -> Router {
        Router::new(self.tokens, self.top_k, self.experts, self.hidden)
            .routing(self.routing)
            .dtype(self.dtype)
    }
}

/// A router's parameters, and the oracle.
#[derive(Clone)]
pub struct Parameters {
    pub spec: Spec,
    pub weight: Vec<f64>,
    pub logit_bias: Vec<f64>,
    correction: Vec<f64>,
}

pub struct OnDevice(Placed, [Option<Placed>; 2]);

impl OnDevice {
    pub fn view(&self) -> RouterWeights<View<'_>> {
        let [logit, correction] = self.1.each_ref().map(|bias| bias.as_ref().map(Placed::view));
        RouterWeights::new(self.0.view()).logit_bias(logit).correction_bias(correction)
    }
}

impl Parameters {
    /// The correction makes some ranks negative, which a group that is left out must not beat.
    pub fn random(spec: &Spec) -> Self {
        let (rng, experts) = (&mut rng(11), spec.experts);
        let weight =
            random(rng, spec.weight_type, experts * spec.hidden, (spec.hidden as f64).powf(-0.5));
        let mut bias = |dtype: Option<DType>, deviation, mean| match dtype {
            Some(dtype) => random(rng, dtype, experts, deviation)
                .iter()
                .map(|b| rounded(dtype, b + mean))
                .collect(),
            None => vec![0.0; experts],
        };
        let (logit_bias, correction) =
            (bias(spec.logit_bias, 1.0, 0.0), bias(spec.correction, 0.2, -1.0));
        Self { spec: spec.clone(), weight, logit_bias, correction }
    }

    pub fn upload(&self, rig: &Rig) -> Outcome<OnDevice> {
        let Spec { experts, hidden, weight_type, margins, .. } = self.spec;
        let bias = |values, dtype: Option<_>| {
            dtype.map(|d| Placed::input(rig, values, d, &[experts], margins)).transpose()
        };
        let biases = [
            bias(&self.logit_bias, self.spec.logit_bias)?,
            bias(&self.correction, self.spec.correction)?,
        ];
        Ok(OnDevice(
            Placed::input(rig, &self.weight, weight_type, &[experts, hidden], margins)?,
            biases,
        ))
    }

    pub fn scores(&self, state: &[f64]) -> Vec<f64> {
        let logit = |expert: usize| {
            let weights = &self.weight[expert * state.len()..];
            state.iter().zip(weights).map(|(x, w)| x * w).sum::<f64>() + self.logit_bias[expert]
        };
        let exponentials: Vec<f64> = (0..self.spec.experts).map(|e| logit(e).exp()).collect();
        let total: f64 = exponentials.iter().sum();
        let score = |exponential: f64| match self.spec.routing.scoring {
            Scoring::Sigmoid => exponential / (1.0 + exponential),
            Scoring::SqrtSoftplus => exponential.ln_1p().sqrt(),
            Scoring::Softmax => exponential / total,
        };
        exponentials.into_iter().map(score).collect()
    }

    pub fn choose(&self, scores: &[f64]) -> Vec<usize> {
        let Spec { experts, top_k, routing, .. } = self.spec;
        let (size, mut order) = (experts / routing.groups, (0..experts).collect::<Vec<_>>());
        let rank = |expert: usize| scores[expert] + self.correction[expert];
        order.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
        let merit = |group| {
            order.iter().filter(|&&e| e / size == group).take(2).map(|&e| rank(e)).sum::<f64>()
        };
        let mut groups: Vec<_> = (0..routing.groups).collect();
        groups.sort_by(|&a, &b| merit(b).total_cmp(&merit(a)));
        order
            .into_iter()
            .filter(|e| groups[..routing.kept_groups].contains(&(e / size)))
            .take(top_k)
            .collect()
    }

    pub fn weights(&self, scores: &[f64], ids: &[Option<usize>]) -> Vec<f64> {
        let (routing, chosen) =
            (self.spec.routing, ids.iter().map(|id| id.map_or(0.0, |id| scores[id])));
        let divisor = if routing.renormalize { chosen.clone().sum::<f64>() + 1e-20 } else { 1.0 };
        chosen.map(|score| score / divisor * f64::from(routing.scale)).collect()
    }

    /// Returns the ids and the weights, which every kernel has to agree on.
    fn run(&self, rig: &Rig, states: View<'_>) -> Outcome<(Integers, Vec<f64>)> {
        let (router, tokens) = (self.upload(rig)?, states.shape()[0]);
        let (spec, mut first) = (Spec { tokens, ..self.spec.clone() }, None);
        let shape = [tokens, spec.top_k];
        let given = spec.given_ids.as_ref().map(|ids| ids.upload(rig, &shape)).transpose()?;
        rig.each_kernel(spec.op(), |plan| {
            let (mut ids, mut weights) = (
                rig.output(DType::I32, &shape)?,
                Placed::output(rig, DType::F32, &shape, Margins::NONE)?,
            );
            let args = match &given {
                Some(given) => {
                    RouterArgs::for_ids(states, router.view(), given.view(), weights.view_mut())
                }
                None => RouterArgs::new(states, router.view(), ids.view_mut(), weights.view_mut()),
            };
            rig.run(plan, args)?;
            let (ids, weights) = (
                spec.given_ids.clone().unwrap_or(Integers::i32(ids.read(rig)?)),
                weights.read(rig)?,
            );
            let (first_ids, first_weights) =
                first.get_or_insert_with(|| (ids.clone(), weights.clone()));
            ensure!(ids.1 == first_ids.1, "the ids differ from the first kernel's");
            expect_same("weights of two kernels", &weights, first_weights)
        })?;
        first.ok_or("no kernel".into())
    }

    fn check_token(&self, state: &[f64], ids: &[Option<usize>], weights: &[f64]) -> Outcome {
        let scores = self.scores(state);
        if self.spec.given_ids.is_none() {
            let expected = self.choose(&scores);
            for (slot, (&got, &best)) in ids.iter().zip(&expected).enumerate() {
                let rank = |expert: usize| scores[expert] + self.correction[expert];
                let tied = |got| {
                    (rank(got) - rank(best)).abs()
                        <= LOGIT_ERROR * scores[best] + 2e-7 * self.correction[best].abs()
                };
                ensure!(
                    got.is_some_and(tied) && !ids[..slot].contains(&got),
                    "chose {ids:?}, not {expected:?}"
                );
            }
        }
        let expected = self.weights(&scores, ids);
        let close =
            |(got, exact): (&f64, &f64)| (got - exact).abs() <= 2.0 * LOGIT_ERROR * exact.abs();
        ensure!(
            weights.iter().zip(&expected).all(close),
            "weights are {weights:?}, not {expected:?}"
        );
        Ok(())
    }
}

pub fn cases() -> Vec<Case> {
    let with = |routing, shape| Spec { routing, ..Spec::new(shape) };
    let (softmax, v4) = (Routing::default(), Routing::new(Scoring::SqrtSoftplus).scale(1.5));
    let hashed = Integers::i64([3, 0, 3, -1, 24, 1 << 32, 23, i64::MIN, 5]);
    let specs = [
        ("softmax", Spec::new([67, 8, 32, 1024])),
        ("not_renormalized", with(softmax.renormalize(false), [5, 4, 60, 72])),
        ("logit_bias", Spec { logit_bias: Some(DType::Bf16), ..Spec::new([3, 4, 32, 2880]) }),
        ("sigmoid_groups", Spec::deepseek_v3([9, 8, 256, 64])),
        ("groups_of_one", with(softmax.groups(32, 5), [3, 5, 32, 16])),
        ("sqrt_softplus", Spec { correction: Some(DType::F32), ..with(v4, [7, 6, 384, 40]) }),
        (
            "given_ids",
            Spec {
                given_ids: Some(hashed.clone()),
                correction: Some(DType::F32),
                ..with(v4, [3, 3, 24, 64])
            },
        ),
        ("every_expert", Spec::new([2, 32, 32, 8])),
        ("most_experts", Spec::new([2, 16, 2048, 8])),
        ("strided", Spec { margins: Margins::ALIGNED, ..Spec::new([17, 2, 8, 264]) }),
        (
            "odd",
            Spec {
                margins: Margins::ODD,
                logit_bias: Some(DType::F16),
                ..Spec::new([33, 3, 35, 301])
            },
        ),
        ("uneven_groups", with(softmax.groups(5, 3), [70, 6, 100, 1096])),
        (
            "wide_sqrt_softplus",
            Spec { correction: Some(DType::Bf16), ..with(v4, [5, 6, 384, 136]) },
        ),
        ("few_deep_tokens", Spec { logit_bias: Some(DType::F32), ..Spec::new([13, 3, 35, 3720]) }),
        ("wide_given_ids", Spec { given_ids: Some(hashed.clone()), ..Spec::new([3, 3, 24, 128]) }),
        ("f32_weight", Spec { weight_type: DType::F32, ..Spec::deepseek_v3([4, 8, 64, 320]) }),
        ("f16", Spec { dtype: DType::F16, weight_type: DType::F16, ..Spec::new([4, 2, 8, 320]) }),
        ("f32", Spec { dtype: DType::F32, weight_type: DType::F32, ..Spec::new([4, 2, 8, 320]) }),
        ("no_tokens", Spec::new([0, 2, 8, 64])),
        ("no_choices", Spec::new([3, 0, 8, 64])),
        ("no_columns", Spec { logit_bias: Some(DType::F32), ..Spec::new([3, 2, 8, 0]) }),
    ];
    let case = |(name, spec)| Case::small(format!("router::{name}"), move |rig| check(rig, &spec));
    let others = [
        Case::small("router::ties_and_non_finite", |rig| {
            [8, 128].into_iter().try_for_each(|hidden| ties_and_non_finite(rig, hidden))
        }),
        Case::small("router::ties_among_many_experts", ties_among_many_experts),
        Case::small("router::any_alignment", any_alignment),
        Case::small("router::tiny_score_under_large_bias", tiny_score_under_large_bias),
        Case::small("router::bad_operands", bad_operands),
        Case::small("router::any_batch", |rig| {
            any_batch(rig, &Spec::deepseek_v3([0, 8, 40, 520]), &[1, 33, 70])
        }),
        Case::model_sized("router::deepseek_v3", |rig| {
            any_batch(rig, &Spec::deepseek_v3([0, 8, 256, 7168]), &[1, 31, 32, 33, 129, 8192])
        }),
    ];
    specs.into_iter().map(case).chain(others).collect()
}

pub fn check(rig: &Rig, spec: &Spec) -> Outcome {
    let states = random(&mut rng(12), spec.dtype, spec.tokens * spec.hidden, 1.0);
    check_states(rig, &Parameters::random(spec), &states).map(drop)
}

fn check_states(
    rig: &Rig,
    parameters: &Parameters,
    states: &[f64],
) -> Outcome<(Integers, Vec<f64>)> {
    let Spec { tokens, top_k, experts, hidden, dtype, margins, .. } = parameters.spec;
    let (ids, weights) = parameters
        .run(rig, Placed::input(rig, states, dtype, &[tokens, hidden], margins)?.view())?;
    for token in 0..tokens {
        let slots = token * top_k..(token + 1) * top_k;
        let chosen: Vec<_> = slots.clone().map(|slot| ids.below(slot, experts)).collect();
        let outcome =
            parameters.check_token(&states[token * hidden..][..hidden], &chosen, &weights[slots]);
        outcome.map_err(|error| format!("token {token}: {error}"))?;
    }
    Ok((ids, weights))
}

fn any_batch(rig: &Rig, spec: &Spec, batches: &[usize]) -> Outcome {
    let parameters = Parameters::random(&Spec { tokens: DISTINCT_TOKENS, ..spec.clone() });
    let states = random(&mut rng(12), spec.dtype, DISTINCT_TOKENS * spec.hidden, 1.0);
    let (ids, weights) = check_states(rig, &parameters, &states)?;
    let distinct =
        Placed::input(rig, &states, spec.dtype, &[DISTINCT_TOKENS, spec.hidden], Margins::NONE)?;
    for &tokens in batches {
        let (got_ids, got_weights) =
            parameters.run(rig, repeated(rig, distinct.view(), tokens)?.view())?;
        ensure!(
            got_ids.1.iter().eq(ids.1.iter().cycle().take(got_ids.1.len())),
            "ids change at {tokens} tokens"
        );
        let expected: Vec<_> = weights.iter().copied().cycle().take(got_weights.len()).collect();
        expect_same(&format!("weights at {tokens} tokens"), &got_weights, &expected)?;
    }
    Ok(())
}

/// Routes tokens whose logits are the biases.
fn route_biases(
    rig: &Rig,
    spec: Spec,
    logits: &[f64],
    correction: &[f64],
) -> Outcome<(Vec<i64>, Vec<f64>)> {
    let spec = Spec {
        logit_bias: Some(DType::F32),
        correction: correction.first().and(Some(DType::F32)),
        ..spec
    };
    let states = rig.stream.zeros(DType::Bf16, &[1, spec.hidden])?;
    let parameters = Parameters {
        logit_bias: logits.to_vec(),
        correction: correction.to_vec(),
        ..Parameters::random(&spec)
    };
    parameters.run(rig, states.view()).map(|(ids, weights)| (ids.1, weights))
}

fn ties_and_non_finite(rig: &Rig, hidden: usize) -> Outcome {
    let (nan, infinity) = (f64::NAN, f64::INFINITY);
    for scoring in SCORINGS {
        let (all, grouped) = (Routing::new(scoring), Routing::new(scoring).groups(4, 2));
        for (routing, logits, expected) in [
            (all, [0.0; 8], [0, 1, 2, 3]),
            (all, [1.0, 2.0, 1.0, 2.0, 0.0, 2.0, 1.0, 1.0], [1, 3, 5, 0]),
            (all, [nan; 8], [0, 1, 2, 3]),
            (all, [nan, -infinity, nan, 1.0, nan, infinity, nan, nan], [5, 3, 1, 0]),
            (all, [40.0, 50.0, 60.0, 70.0, -200.0, -300.0, 500.0, 0.0], [6, 3, 2, 1]),
            (grouped, [0.0; 8], [0, 1, 2, 3]),
            (grouped, [nan; 8], [0, 1, 2, 3]),
            (grouped, [0.0, 0.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0], [2, 3, 4, 5]),
        ] {
            let (ids, weights) =
                route_biases(rig, Spec { routing, ..Spec::new([1, 4, 8, hidden]) }, &logits, &[])?;
            ensure!(ids == expected, "{routing:?} of {logits:?} chose {ids:?}");
            let sum: f64 = weights.iter().sum();
            let right = if logits[0].is_nan() { sum.is_nan() } else { (sum - 1.0).abs() < 1e-6 };
            ensure!(right, "{routing:?} of {logits:?} gave {weights:?}");
        }
    }
    Ok(())
}

/// A GPU thread that ranks several experts has to break the ties among its own too.
fn ties_among_many_experts(rig: &Rig) -> Outcome {
    let (all, sigmoid) = (Routing::default(), Routing::new(Scoring::Sigmoid));
    for (experts, routing) in [
        (35, all),
        (128, all),
        (160, sigmoid.groups(8, 3)),
        (256, sigmoid.groups(8, 4)),
        (512, all),
    ] {
        let spec = Spec { routing, ..Spec::new([1, 12, experts, 128]) };
        let level = |expert: usize| {
            if expert % 61 < 2 {
                3.0
            } else if expert % 23 > 19 {
                1.0
            } else {
                0.25
            }
        };
        let logits: Vec<f64> = (0..experts).map(level).collect();
        let oracle = Parameters { logit_bias: logits.clone(), ..Parameters::random(&spec) };
        let expected = oracle.choose(&oracle.scores(&[0.0; 128]));
        let (ids, _) = route_biases(rig, spec, &logits, &[])?;
        ensure!(
            ids.iter().map(|&id| id as usize).eq(expected.clone()),
            "of {experts} it chose {ids:?}, not {expected:?}"
        );
    }
    Ok(())
}

/// Where a batch's rows lie in memory is no part of a token, and so leaves its bits alone.
fn any_alignment(rig: &Rig) -> Outcome {
    let spec = Spec::deepseek_v3([5, 8, 72, 1032]);
    let states = random(&mut rng(12), spec.dtype, spec.tokens * spec.hidden, 1.0);
    let placed = |margins| {
        check_states(rig, &Parameters::random(&Spec { margins, ..spec.clone() }), &states)
    };
    let ((ids, weights), (odd_ids, odd_weights)) = (placed(Margins::NONE)?, placed(Margins::ODD)?);
    ensure!(ids.1 == odd_ids.1, "the ids change with the alignment");
    expect_same("weights of unaligned operands", &odd_weights, &weights)
}

fn tiny_score_under_large_bias(rig: &Rig) -> Outcome {
    let spec = Spec { routing: Routing::new(Scoring::Sigmoid), ..Spec::new([1, 2, 3, 8]) };
    let (ids, weights) = route_biases(rig, spec, &[-18.0, 0.0, -19.0], &[12.0, 0.0, 12.5])?;
    let close = (weights[1] / weights[0] - 1f64.exp()).abs() < 1e-5;
    ensure!(ids == [2, 0] && close, "got {ids:?} and {weights:?}");
    Ok(())
}

fn bad_operands(Rig { device, stream }: &Rig) -> Outcome {
    let (op, routing) = (Router::new(4, 3, 8, 16), Routing::default());
    expect_invalid(device.plan(Router::new(4, 9, 8, 16)), "top_k", "8 eligible", "9")?;
    expect_invalid(device.plan(op.routing(routing.groups(4, 1))), "top_k", "2 eligible", "3")?;
    expect_invalid(
        device.plan(op.routing(routing.groups(3, 1))),
        "routing.groups",
        "divide the 8",
        "3",
    )?;
    expect_invalid(
        device.plan(op.routing(routing.groups(4, 0))),
        "routing.kept_groups",
        "1..=4",
        "0",
    )?;
    expect_invalid(
        device.plan(op.routing(routing.scale(f32::NAN))),
        "routing.scale",
        "finite",
        "NaN",
    )?;
    let (states, weight) =
        (stream.zeros(DType::Bf16, &[4, 16])?, stream.zeros(DType::Bf16, &[16, 8])?);
    let (mut ids, mut weights) =
        (stream.zeros(DType::I32, &[4, 3])?, stream.zeros(DType::F32, &[4, 3])?);
    let args = RouterArgs::new(
        states.view(),
        RouterWeights::new(weight.view()),
        ids.view_mut(),
        weights.view_mut(),
    );
    expect_invalid(device.plan(op)?.run(stream, args, None), "router.weight", "[8, 16]", "[16, 8]")
}
