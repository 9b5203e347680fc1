//! The whole layer, against an `f64` oracle.

pub mod backward;
mod behaviour;
mod engines;
pub mod exact;
mod mistakes;
mod model;
mod weight_only;

use std::ops::Range;

use model::{Estimate, Model, Route};

use super::numbers::rng;
use super::placed::*;
use super::swiglu::ACTIVATIONS;
use super::{Case, Outcome, Rig, expect_invalid, router};
use crate::format::Fp8Scales;
use crate::ops::WeightFormat::{Bf16, Fp8, Fp8Row, Int4, Mxfp4, Mxfp8, Nvfp4};
use crate::ops::{Activation, MoeConfig, MoeLayer, MoeLayerArgs, Routing, Scoring, WeightFormat};
use crate::{BackendKind, DType, View};

#[derive(Clone, Debug)]
pub struct Spec {
    /// Also the sizes, the type, the margins and any given ids.
    pub router: router::Spec,
    /// With given ids: whether their weights are given too.
    pub given_weights: bool,
    pub intermediate: usize,
    pub activation: Activation,
    pub input_scales: Fp8Scales,
    pub shared: Option<usize>,
    /// Whether a shared expert has a gate.
    pub gated: bool,
    /// The oracle needs given weights for this, since it must round the input as the layer does.
    pub weight_on_input: bool,
    pub biases: Option<DType>,
    pub held: Option<Range<usize>>,
    /// The routed experts', then the shared one's.
    pub formats: [WeightFormat; 2],
}

impl Spec {
    pub fn new(router: router::Spec, intermediate: usize) -> Self {
        let (given_weights, activation, input_scales, shared, biases, held) = Default::default();
        let formats = [Fp8; 2];
        Self {
            router,
            given_weights,
            intermediate,
            activation,
            input_scales,
            shared,
            gated: false,
            weight_on_input: false,
            biases,
            held,
            formats,
        }
    }

    /// Rounds the widths up to what the format needs.
    pub fn in_format(mut self, format: WeightFormat) -> Self {
        let widths =
            [&mut self.router.hidden, &mut self.intermediate].into_iter().chain(&mut self.shared);
        let multiple = match format {
            Fp8 | Bf16 | Fp8Row => 16,
            Mxfp8 | Mxfp4 | Nvfp4 | Int4 => 32,
        };
        widths.for_each(|width| *width = width.next_multiple_of(multiple));
        Self { formats: [format; 2], ..self }
    }

    /// Tokens, top-k, experts, hidden and intermediate.
    fn sized([tokens, top_k, experts, hidden, intermediate]: [usize; 5]) -> Self {
        Self::new(router::Spec::new([tokens, top_k, experts, hidden]), intermediate)
    }

    fn config(&self) -> MoeConfig {
        let router::Spec { experts, top_k, hidden, routing, .. } = self.router;
        let config = MoeConfig::new(experts, top_k, hidden, self.intermediate).routing(routing);
        let config = config.activation(self.activation).input_scales(self.input_scales);
        let config = config.weight_on_input(self.weight_on_input);
        let add_shared = if self.gated { MoeConfig::gated_shared } else { MoeConfig::shared };
        self.shared
            .map_or(config, |width| add_shared(config, width, self.formats[1]))
            .format(self.formats[0])
    }

    fn held(&self) -> Range<usize> {
        self.held.clone().unwrap_or(0..self.router.experts)
    }

    fn op(&self, tokens: usize) -> MoeLayer {
        let op = MoeLayer::new(self.config(), tokens).dtype(self.router.dtype);
        self.held.clone().map_or(op, |held| op.held_experts(held))
    }

    fn states(&self) -> Vec<f64> {
        random(&mut rng(15), self.router.dtype, self.router.tokens * self.router.hidden, 1.0)
    }

    /// The caller's weights. Those of dropped slots are NaN.
    fn weights_for(&self, ids: &Integers) -> Vec<f64> {
        let weight = |slot| {
            ids.below(slot, self.router.experts)
                .map_or(f64::NAN, |_| (slot % 7) as f64 / 4.0 - 0.625)
        };
        (0..ids.1.len()).map(weight).collect()
    }
}

/// Adds the format to the case's name, and skips it where that format has no GEMM.
pub fn with_weights(format: WeightFormat, mut case: Case) -> Case {
    case.name = format!("{}::{format}", case.name);
    match format {
        Fp8 | Mxfp8 | Mxfp4 => case,
        Bf16 | Fp8Row | Nvfp4 | Int4 => {
            case.skipped_on(BackendKind::Rocm, super::weight_only::NOT_ON_ROCM)
        }
    }
}

pub fn cases() -> Vec<Case> {
    let mixed = |formats @ [routed, shared]: [WeightFormat; 2]| {
        let spec = Spec { shared: Some(64), formats, ..Spec::sized([5, 2, 4, 160, 96]) };
        let case =
            Case::small("layer::shared_expert_in_another_format", move |rig| check(rig, &spec));
        with_weights(routed, with_weights(shared, case))
    };
    let mixed = [[Mxfp4, Fp8], [Int4, Bf16], [Nvfp4, Fp8], [Fp8, Bf16], [Mxfp4, Bf16]].map(mixed);
    let of_format = |format| cases_in(format).map(move |case| with_weights(format, case));
    WeightFormat::all().flat_map(of_format).chain(mixed).chain(engines::cases()).collect()
}

fn cases_in(format: WeightFormat) -> impl Iterator<Item = Case> {
    let small = || router::Spec::new([9, 2, 4, 144]);
    let ids =
        Integers::i32([0, -1, -1, -1, 3, 0, 2, 2, 4, 1, i32::MAX, i32::MIN, 1, 3, 0, 0, 3, 2]);
    let given = || router::Spec { given_ids: Some(ids.clone()), ..small() };
    let v3 =
        Spec { shared: Some(96), ..Spec::new(router::Spec::deepseek_v3([13, 4, 16, 256]), 128) };
    let v4 = router::Spec { routing: Routing::new(Scoring::SqrtSoftplus).scale(1.5), ..given() };
    let v4 = Spec {
        activation: ACTIVATIONS[1],
        input_scales: Fp8Scales::PowerOfTwo,
        shared: Some(48),
        ..Spec::new(v4, 64)
    };
    let oss = router::Spec { logit_bias: Some(DType::Bf16), ..router::Spec::new([11, 4, 6, 320]) };
    let oss = Spec { activation: ACTIVATIONS[2], biases: Some(DType::Bf16), ..Spec::new(oss, 192) };
    let typed = |dtype, margins| Spec::new(router::Spec { dtype, margins, ..small() }, 80);
    // A shared expert of the routed ones' width may run in their launches.
    let alike = |spec: Spec| Spec { shared: Some(spec.intermediate), ..spec };
    let gated = |spec: Spec| Spec { gated: true, ..alike(spec) };
    let on_input = |mut spec: Spec| {
        let slots = 0..(spec.router.tokens * spec.router.top_k) as i32;
        let ids = slots.map(|slot| slot * 5 % (spec.router.experts as i32 + 3) - 1);
        spec.router.given_ids = Some(Integers::i32(ids));
        Spec { weight_on_input: true, given_weights: true, ..spec }
    };
    let limits = Activation::ClampedSilu { limit: 0.5, shared_limit: 1.5 };
    let limited = |sizes| alike(Spec { activation: limits, ..Spec::sized(sizes) });
    let specs = [
        ("shared_limit", limited([70, 2, 4, 144, 96])),
        ("shared_limit_few_tokens", limited([5, 2, 4, 144, 96])),
        ("weight_on_input_few_tokens", on_input(alike(Spec::sized([5, 1, 4, 272, 160])))),
        ("shared_gated_few_tokens", gated(Spec::sized([7, 2, 4, 528, 160]))),
        ("weight_on_input", on_input(alike(Spec::sized([70, 1, 4, 272, 160])))),
        ("weight_on_input_on_a_shard", on_input(Spec { held: Some(2..5), ..oss.clone() })),
        ("weight_on_input_f16_odd", on_input(typed(DType::F16, Margins::ODD))),
        ("weight_on_input_no_tokens", on_input(Spec::sized([0, 2, 4, 128, 64]))),
        ("shared_gated", gated(Spec::sized([70, 4, 16, 272, 160]))),
        (
            "shared_gated_given_routes",
            gated(Spec { given_weights: true, ..Spec::new(given(), 64) }),
        ),
        ("shared_gated_f16_odd", gated(typed(DType::F16, Margins::ODD))),
        ("shared_gated_no_tokens", gated(Spec::sized([0, 2, 4, 128, 64]))),
        ("shared_alike", alike(Spec::new(router::Spec::deepseek_v3([70, 4, 16, 272]), 160))),
        ("shared_alike_on_a_shard", alike(Spec { held: Some(2..5), ..oss.clone() })),
        (
            "shared_alike_given_routes",
            alike(Spec { given_weights: true, ..Spec::new(given(), 64) }),
        ),
        (
            "shared_wider_given_routes",
            Spec { given_weights: true, shared: Some(96), ..Spec::new(given(), 64) },
        ),
        (
            "reglu",
            alike(Spec { activation: Activation::ReGlu, ..Spec::sized([37, 2, 4, 256, 128]) }),
        ),
        ("softmax", Spec::sized([37, 2, 4, 256, 128])),
        ("one_token", Spec::sized([1, 2, 8, 128, 192])),
        ("many_rows_for_each_expert", Spec::sized([300, 2, 3, 64, 32])),
        ("no_tokens", Spec { shared: Some(32), ..Spec::sized([0, 2, 4, 128, 64]) }),
        ("deepseek_v3", v3),
        ("deepseek_v4_hashed", v4),
        ("shard", Spec { held: Some(2..5), ..oss.clone() }),
        ("empty_shard", Spec { held: Some(6..6), ..oss.clone() }),
        ("gpt_oss", oss),
        ("given_routes", Spec { given_weights: true, ..Spec::new(given(), 64) }),
        ("strided", typed(DType::Bf16, Margins::ALIGNED)),
        ("f16_odd", typed(DType::F16, Margins::ODD)),
        ("f32", Spec { shared: Some(32), ..typed(DType::F32, Margins::NONE) }),
    ];
    let case = move |(name, spec): (&str, Spec)| {
        let spec = spec.in_format(format);
        Case::small(format!("layer::{name}"), move |rig| check(rig, &spec))
    };
    let larger = [
        ("granite", [67, 8, 32, 1024, 512]),
        ("few_tokens_of_a_wide_model", [3, 9, 10, 4384, 1312]),
        ("many_slots", [2100, 8, 40, 288, 160]),
    ];
    let larger = larger.map(|(name, sizes)| {
        let spec = Spec::sized(sizes).in_format(format);
        Case::model_sized(format!("layer::{name}"), move |rig| check(rig, &spec))
    });
    let with_shared = [("alike", 32), ("wider", 160)].map(|(name, width)| {
        let spec =
            Spec { shared: Some(width), ..Spec::sized([2100, 8, 40, 160, 32]) }.in_format(format);
        Case::model_sized(format!("layer::many_slots_shared_{name}"), move |rig| check(rig, &spec))
    });
    let random = specs.into_iter().map(case).chain(larger).chain(with_shared);
    random
        .chain([Case::small("layer::shared_gate_matches_the_config", move |rig| {
            gate_mismatch(rig, format)
        })])
        .chain(exact::cases(format))
        .chain(mistakes::cases(format))
        .chain(behaviour::cases(format))
}

/// A gate that went unused, or a missing one, would give a wrong result.
fn gate_mismatch(rig: &Rig, format: WeightFormat) -> Outcome {
    for (gated, seen) in [(true, "None"), (false, "Some")] {
        let planned = Spec { shared: Some(32), gated, ..Spec::sized([1, 2, 4, 64, 32]) };
        let planned = planned.in_format(format);
        let weights = Model::random(&Spec { gated: !gated, ..planned.clone() }).upload(rig)?;
        let (plan, zeros) =
            (rig.device.plan(planned.op(1))?, || rig.stream.zeros(DType::Bf16, &[1, 64]));
        let (input, mut out) = (zeros()?, zeros()?);
        let args = MoeLayerArgs::new(input.view(), weights.view(), out.view_mut());
        let outcome =
            plan.run(&rig.stream, args, rig.stream.workspace(plan.workspace_bytes())?.view_mut());
        expect_invalid(outcome, "shared_gate", "gated", seen)?;
    }
    Ok(())
}

pub fn check(rig: &Rig, spec: &Spec) -> Outcome {
    let (model, states) = (Model::random(spec), spec.states());
    rig.each_kernel(spec.op(spec.router.tokens), |plan| {
        compare(&model, &states, &run(rig, plan, &model, &states)?)
    })
}

/// Returns the output, having checked that it repeats its bits.
fn run(
    rig: &Rig,
    plan: &crate::Plan<MoeLayer>,
    model: &Model,
    states: &[f64],
) -> Outcome<Vec<f64>> {
    run_routed(rig, plan, model, states, &GivenRoutes::upload(rig, &model.spec)?)
}

fn run_routed(
    rig: &Rig,
    plan: &crate::Plan<MoeLayer>,
    model: &Model,
    states: &[f64],
    routes: &GivenRoutes,
) -> Outcome<Vec<f64>> {
    let router::Spec { tokens, hidden, dtype, margins, .. } = model.spec.router;
    let input = Placed::input(rig, states, dtype, &[tokens, hidden], margins)?;
    let weights = model.upload(rig)?;
    let once = || -> Outcome<_> {
        let mut out = Placed::output(rig, dtype, &[tokens, hidden], margins)?;
        rig.run(
            plan,
            routes.add_to(MoeLayerArgs::new(input.view(), weights.view(), out.view_mut())),
        )?;
        out.read(rig)
    };
    let output = once()?;
    expect_same("the second run", &once()?, &output)?;
    Ok(output)
}

struct GivenRoutes {
    ids: Option<crate::Tensor>,
    weights: Option<Placed>,
}

impl GivenRoutes {
    fn upload(rig: &Rig, spec: &Spec) -> Outcome<Self> {
        let (ids, shape) =
            (spec.router.given_ids.as_ref(), [spec.router.tokens, spec.router.top_k]);
        let weights =
            |ids| Placed::input(rig, &spec.weights_for(ids), DType::F32, &shape, Margins::NONE);
        let weights = ids.filter(|_| spec.given_weights).map(weights).transpose()?;
        Ok(Self { ids: ids.map(|ids| ids.upload(rig, &shape)).transpose()?, weights })
    }

    fn add_to<'a>(&'a self, args: MoeLayerArgs<'a>) -> MoeLayerArgs<'a> {
        let weights: Option<View<'a>> = self.weights.as_ref().map(Placed::view);
        match (&self.ids, weights) {
            (Some(ids), Some(weights)) => args.routes(ids.view(), weights),
            (Some(ids), None) => args.ids(ids.view()),
            _ => args,
        }
    }
}

fn route(model: &Model, token: usize, state: &[f64]) -> Route {
    let (spec, scores) = (&model.spec, model.router.scores(state));
    let slots = token * spec.router.top_k..(token + 1) * spec.router.top_k;
    let ids: Vec<_> = match &spec.router.given_ids {
        Some(ids) => slots.clone().map(|slot| ids.below(slot, spec.router.experts)).collect(),
        None => model.router.choose(&scores).into_iter().map(Some).collect(),
    };
    let weights = match &spec.router.given_ids {
        Some(ids) if spec.given_weights => spec.weights_for(ids)[slots].to_vec(),
        _ => model.router.weights(&scores, &ids),
    };
    ids.into_iter().zip(weights).collect()
}

/// Each element is within 6 deviations of the oracle, each token within 2 and the whole within 1.1,
/// if it has enough terms for their errors to average out.
fn compare(model: &Model, states: &[f64], output: &[f64]) -> Outcome {
    let router::Spec { hidden, tokens, top_k, .. } = model.spec.router;
    let (mut all_errors, mut all_variance) = (0.0, 0.0);
    for (token, (state, got)) in states.chunks(hidden).zip(output.chunks(hidden)).enumerate() {
        let (mut errors, mut token_variance) = (0.0, 0.0);
        for (column, Estimate { value, variance }) in
            model.token(state, &route(model, token, state)).into_iter().enumerate()
        {
            let squared = (got[column] - value).powi(2);
            let got = shown(got[column]);
            ensure!(
                squared <= 36.0 * variance,
                "out[{token}, {column}] is {got}, not {value:e} +- {:e}",
                variance.sqrt()
            );
            (errors, token_variance) = (errors + squared, token_variance + variance);
        }
        ensure!(
            errors <= 4.0 * token_variance,
            "token {token} is off by {} deviations",
            (errors / token_variance).sqrt()
        );
        (all_errors, all_variance) = (all_errors + errors, all_variance + token_variance);
    }
    let few_terms = tokens * top_k * model.spec.intermediate < 1000;
    ensure!(
        few_terms || all_errors <= 1.21 * all_variance,
        "the output is off by {} deviations",
        (all_errors / all_variance).sqrt()
    );
    Ok(())
}
