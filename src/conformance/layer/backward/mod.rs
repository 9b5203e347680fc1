//! The backward passes of the layer and the router, against `f64` oracles.

mod noisy;
mod oracle;
mod router;
mod steps;

use oracle::{Gradients, Inputs};

use super::model::{Model, Route};
use super::{Spec, route};
use crate::conformance::numbers::rng;
use crate::conformance::placed::*;
use crate::conformance::swiglu::ACTIVATIONS;
use crate::conformance::{Case, Outcome, Rig, expect_invalid};
use crate::format::Fp8Scales;
use crate::ops::{
    ExpertBiases, MoeGradients, MoeLayerBackward, MoeLayerBackwardArgs, WeightFormat,
};
use crate::{BackendKind, DType, Error, Plan};

const NOT_ON_ROCM: &str = "weight gradients need the K-grouped GEMM, which gfx1250 lacks";

pub fn cases() -> Vec<Case> {
    let mut cases: Vec<_> = WeightFormat::all().flat_map(cases_in).collect();
    let mixed = Spec { shared: Some(64), gated: true, ..Spec::sized([9, 2, 4, 160, 96]) };
    let mixed = Spec { formats: [WeightFormat::Mxfp4, WeightFormat::Fp8], ..mixed };
    cases.push(Case::small("backward::shared_expert_in_another_format", move |rig| {
        check(rig, &mixed)
    }));
    for (index, activation) in ACTIVATIONS.into_iter().enumerate() {
        let spec = Spec { activation, shared: Some(32), ..Spec::sized([40, 2, 3, 64, 80]) };
        cases.push(Case::small(format!("backward::activation_{index}"), move |rig| {
            check(rig, &spec)
        }));
    }
    cases.extend([
        Case::small("backward::mistakes_are_seen", mistakes_are_seen),
        Case::small("backward::tokens_do_not_mix", tokens_do_not_mix),
        Case::small("backward::bad_operands", bad_operands),
    ]);
    let on_rocm = Case::small("backward::is_planned_or_refused_by_name", planned_or_refused);
    let cases = cases.into_iter().map(|case| case.skipped_on(BackendKind::Rocm, NOT_ON_ROCM));
    cases
        .chain([on_rocm])
        .chain(frozen_cases())
        .chain(router::cases())
        .chain(steps::cases())
        .collect()
}

/// What a backend runs that has no weight gradients.
fn frozen_cases() -> [Case; 3] {
    let small = Spec::sized([7, 2, 3, 160, 32]);
    let specs = [
        (WeightFormat::Fp8, Spec { shared: Some(32), gated: true, ..small.clone() }),
        (WeightFormat::Mxfp8, Spec { biases: Some(DType::Bf16), ..small.clone() }),
        (WeightFormat::Mxfp4, Spec { shared: Some(64), ..small }),
    ];
    specs.map(|(format, spec)| {
        let spec = spec.in_format(format);
        Case::small(format!("backward::frozen::{format}"), move |rig| check_as(rig, &spec, &[None]))
    })
}

fn cases_in(format: WeightFormat) -> impl Iterator<Item = Case> {
    // Some are dropped, some tokens choose an expert twice, and none chooses expert 1.
    let dropping = |mut spec: Spec| {
        let slots = 0..spec.router.tokens * spec.router.top_k;
        let ids = slots.map(|slot| [0, -1, 2, 2, 3, i64::MAX, 0, 3, 1 << 32, 2, 4][slot % 11]);
        spec.router.given_ids = Some(Integers::i64(ids));
        Spec { given_weights: true, ..spec }
    };
    let typed = |dtype, margins, mut spec: Spec| {
        (spec.router.dtype, spec.router.margins) = (dtype, margins);
        spec
    };
    let small = || Spec::sized([13, 2, 4, 144, 80]);
    let oss = Spec { activation: ACTIVATIONS[2], biases: Some(DType::Bf16), ..small() };
    let gated = Spec { shared: Some(48), gated: true, ..small() };
    let specs = [
        ("several_blocks", Spec::sized([150, 2, 2, 144, 144])),
        ("dropped_slots", dropping(Spec { shared: Some(160), ..small() })),
        ("biases", dropping(oss.clone())),
        ("shard", Spec { held: Some(1..3), ..oss.clone() }),
        ("empty_shard", Spec { held: Some(4..4), ..gated.clone() }),
        ("shared_gated_f16_odd", typed(DType::F16, Margins::ODD, gated.clone())),
        ("weight_on_input", dropping(Spec { weight_on_input: true, shared: Some(32), ..oss })),
        ("f32_powers_of_two", {
            let spec = Spec { input_scales: Fp8Scales::PowerOfTwo, ..small() };
            typed(DType::F32, Margins::ALIGNED, spec)
        }),
        ("no_tokens", Spec { shared: Some(32), gated: true, ..Spec::sized([0, 2, 4, 64, 32]) }),
    ];
    let large = [
        ("granite", Spec::sized([67, 8, 32, 1024, 512])),
        (
            "many_slots",
            Spec { shared: Some(96), gated: true, ..Spec::sized([2100, 8, 40, 288, 160]) },
        ),
    ];
    let body = move |(name, spec): (&str, Spec)| {
        let spec = spec.in_format(format);
        (format!("backward::{name}::{format}"), move |rig: &Rig| check(rig, &spec))
    };
    let small = specs.map(body).map(|(name, body)| Case::small(name, body));
    small.into_iter().chain(large.map(body).map(|(name, body)| Case::model_sized(name, body)))
}

/// A layer, and all that its backward pass is given.
#[derive(Clone)]
struct Problem {
    model: Model,
    states: Vec<f64>,
    routes: Vec<Route>,
    out_gradient: Vec<f64>,
}

impl Problem {
    fn new(spec: &Spec) -> Self {
        let (model, states) = (Model::random(spec), spec.states());
        let routes = states.chunks(spec.router.hidden).enumerate().map(|(token, state)| {
            let exact = route(&model, token, state).into_iter();
            exact.map(|(id, weight)| (id, rounded(DType::F32, weight))).collect()
        });
        let routes = routes.collect();
        let out_gradient = random(&mut rng(31), spec.router.dtype, states.len(), 0.05);
        Self { model, states, routes, out_gradient }
    }

    fn oracle(&self) -> Gradients {
        let Self { model, states, routes, out_gradient } = self;
        Inputs { model, states, routes, out_gradient }.gradients()
    }

    fn op(&self, trainable: Option<DType>) -> MoeLayerBackward {
        let spec = &self.model.spec;
        let op = MoeLayerBackward::new(spec.config(), spec.router.tokens);
        let op = op.dtype(spec.router.dtype).held_experts(spec.held());
        trainable.map_or(op, |dtype| op.trainable(dtype))
    }

    /// Asks for every gradient that the plan has. They come in the order of [`compare`].
    fn run(
        &self,
        rig: &Rig,
        plan: &Plan<MoeLayerBackward>,
        trainable: Option<DType>,
    ) -> Outcome<Outputs> {
        let (spec, config) = (&self.model.spec, self.model.spec.config());
        let (tokens, dtype, margins) = (spec.router.tokens, spec.router.dtype, spec.router.margins);
        let (states, choices) = ([tokens, config.hidden], [tokens, config.top_k]);
        let (slots, held) = (self.routes.concat(), spec.held().len());
        let chosen = Integers::i32(slots.iter().map(|(id, _)| id.map_or(-1, |id| id as i32)));
        let ids = spec.router.given_ids.as_ref().unwrap_or(&chosen).upload(rig, &choices)?;
        let weights: Vec<_> = slots.iter().map(|&(_, weight)| weight).collect();
        let weights = Placed::input(rig, &weights, DType::F32, &choices, Margins::NONE)?;
        let [input, out_gradient] = [&self.states, &self.out_gradient]
            .map(|values| Placed::input(rig, values, dtype, &states, margins));
        let (input, out_gradient, parameters) = (input?, out_gradient?, self.model.upload(rig)?);

        let (hidden, width) = (config.hidden, config.intermediate);
        let output = |dtype, shape: &[usize], margins| Placed::output(rig, dtype, shape, margins);
        let three = |experts: &[usize], width| -> Outcome<Vec<_>> {
            let shapes = [[width, hidden], [width, hidden], [hidden, width]];
            let each =
                |dtype| shapes.map(|it| output(dtype, &[experts, &it].concat(), Margins::ALIGNED));
            trainable.into_iter().flat_map(each).collect()
        };
        let biases = [width, width, hidden].map(|n| output(DType::F32, &[held, n], margins));
        let gate = config.has_shared_gate().then(|| output(dtype, &[1, hidden], margins));
        let mut all: [Vec<Placed>; 5] = [
            vec![output(dtype, &states, margins)?, output(DType::F32, &choices, Margins::NONE)?],
            biases.into_iter().collect::<Outcome<_>>()?,
            gate.into_iter().collect::<Outcome<_>>()?,
            three(&[held], width)?,
            spec.shared.map(|width| three(&[], width)).transpose()?.unwrap_or_default(),
        ];
        let [main, biases, gate, experts, shared] = all.each_mut().map(Vec::as_mut_slice);
        let ([to_states, to_weights], [g, u, d]) = (main, biases) else { unreachable!() };
        let mut to = MoeGradients::new(to_states.view_mut(), to_weights.view_mut())
            .biases(ExpertBiases::new(g.view_mut(), u.view_mut(), d.view_mut()));
        if let [gate] = gate {
            to = to.shared_gate(gate.view_mut());
        }
        if let [g, u, d] = experts {
            to = to.experts(g.view_mut(), u.view_mut(), d.view_mut());
        }
        if let [g, u, d] = shared {
            to = to.shared(g.view_mut(), u.view_mut(), d.view_mut());
        }
        let (x, ids, weights, dy) = (input.view(), ids.view(), weights.view(), out_gradient.view());
        rig.run(plan, MoeLayerBackwardArgs::new(x, parameters.view(), ids, weights, dy, to))?;
        all.iter().flatten().map(|it| Ok((it.view().dtype(), it.read(rig)?))).collect()
    }
}

type Outputs = Vec<(DType, Vec<f64>)>;

/// The verdict on each output, by its name.
fn compare<'a>(spec: &Spec, exact: &'a Gradients, got: &Outputs) -> Vec<(&'a str, Outcome)> {
    let gate = spec.config().has_shared_gate().then_some(&exact.shared_gate);
    let each = [&exact.states, &exact.weights].into_iter().chain(&exact.biases).chain(gate);
    let each = each.chain(&exact.experts).chain(exact.shared.iter().flatten());
    each.zip(got).map(|(it, (dtype, got))| (it.name.as_str(), it.compare(*dtype, got))).collect()
}

fn check(rig: &Rig, spec: &Spec) -> Outcome {
    let master = if spec.router.dtype == DType::Bf16 { DType::Bf16 } else { DType::F32 };
    check_as(rig, spec, &[None, Some(master)])
}

/// Runs the layer twice for each way of being trainable.
fn check_as(rig: &Rig, spec: &Spec, ways: &[Option<DType>]) -> Outcome {
    let problem = Problem::new(spec);
    let exact = problem.oracle();
    ways.iter().try_for_each(|&trainable| {
        rig.each_kernel(problem.op(trainable), |plan| {
            let (got, again) =
                (problem.run(rig, plan, trainable)?, problem.run(rig, plan, trainable)?);
            got.iter()
                .zip(&again)
                .try_for_each(|(a, b)| expect_same("the second run", &b.1, &a.1))?;
            compare(spec, &exact, &got).into_iter().try_for_each(|(_, verdict)| verdict)
        })
    })
}

/// Proof that the bounds see small faults: the device runs a problem that is slightly wrong.
fn mistakes_are_seen(rig: &Rig) -> Outcome {
    const WEIGHTS: [&str; 3] = ["experts.gate", "experts.up", "experts.down"];
    let mut spec = Spec::sized([600, 2, 2, 128, 128]);
    spec.router.dtype = DType::F32;
    let (right, trainable) = (Problem::new(&spec), Some(DType::F32));
    let (exact, plan) = (right.oracle(), rig.device.plan(right.op(trainable))?);
    let seen_in = |mistake: &str, names: &[&str], spoil: &dyn Fn(&mut Problem)| -> Outcome {
        let mut problem = right.clone();
        spoil(&mut problem);
        for (name, verdict) in compare(&spec, &exact, &problem.run(rig, &plan, trainable)?) {
            ensure!(
                verdict.is_err() || !names.contains(&name),
                "{mistake} went unnoticed in {name}"
            );
            ensure!(verdict.is_ok() || !names.is_empty(), "{name} is wrong without any mistake");
        }
        Ok(())
    };
    let all = [&["hidden_states", "weights", "biases.down"][..], &WEIGHTS].concat();
    seen_in("nothing", &[], &|_| {})?;
    seen_in("a gradient that is 1% too large", &all, &|problem| {
        problem.out_gradient.iter_mut().for_each(|it| *it = rounded(DType::F32, *it * 1.01));
    })?;
    let weighted = [&["hidden_states"][..], &WEIGHTS].concat();
    seen_in("one expert's routing weight 2% too small", &weighted, &|problem| {
        let slots = problem.routes.iter_mut().flatten().filter(|(id, _)| *id == Some(1));
        slots.for_each(|(_, weight)| *weight *= 0.98);
    })?;
    seen_in("one slot of 1200 left out", &all, &|problem| problem.routes[77][0].0 = None)?;
    (0..3).try_for_each(|projection| {
        seen_in("16 inputs of a projection left out", &["hidden_states", "weights"], &|problem| {
            let rows = problem.model.experts[projection].codes.chunks_mut(128).take(128);
            rows.for_each(|row| row[32..48].fill(0));
        })
    })
}

/// A token that is not finite spoils only its own gradients, and the weights' only if it has a slot.
fn tokens_do_not_mix(rig: &Rig) -> Outcome {
    let (mut clean, trainable) = (Problem::new(&Spec::sized([9, 2, 3, 64, 32])), Some(DType::F32));
    clean.routes[4] = vec![(None, f64::NAN); 2];
    let plan = rig.device.plan(clean.op(trainable))?;
    let expected = clean.run(rig, &plan, trainable)?;
    for token in [4, 5] {
        let mut spoilt = clean.clone();
        (spoilt.states[token * 64], spoilt.out_gradient[token * 64 + 1]) =
            (f64::NAN, f64::INFINITY);
        let mut got = spoilt.run(rig, &plan, trainable)?;
        if token == 5 {
            got.truncate(2);
            for (((_, got), (_, expected)), width) in got.iter_mut().zip(&expected).zip([64, 2]) {
                let own = token * width..(token + 1) * width;
                ensure!(got[own.clone()].iter().all(|it| it.is_nan()), "a NaN was lost");
                got[own.clone()].copy_from_slice(&expected[own]);
            }
        }
        got.iter().zip(&expected).try_for_each(|(a, b)| expect_same("a gradient", &a.1, &b.1))?;
    }
    Ok(())
}

fn bad_operands(rig: &Rig) -> Outcome {
    let problem = Problem::new(&Spec::sized([3, 2, 4, 64, 32]));
    let refusal = |planned: MoeLayerBackward, given| -> Outcome<crate::Result<()>> {
        let failure = problem.run(rig, &rig.device.plan(planned)?, given).err();
        Ok(failure
            .map(|error| error.downcast::<Error>())
            .transpose()?
            .map_or(Ok(()), |it| Err(*it)))
    };
    let (frozen, fp32) = (problem.op(None), Some(DType::F32));
    expect_invalid(refusal(frozen, fp32)?, "gradients.experts", "trainable", "F32")?;
    let narrow = frozen.trainable(DType::Bf16);
    expect_invalid(refusal(narrow, fp32)?, "gradients.experts.gate", "Bf16", "F32")?;
    let other = frozen.dtype(DType::F16);
    expect_invalid(refusal(other, None)?, "gradients.hidden_states", "F16", "Bf16")?;
    expect_invalid(rig.device.plan(frozen.trainable(DType::F16)), "trainable", "one of", "F16")?;
    expect_invalid(rig.device.plan(frozen.held_experts(2..5)), "held_experts", "0..4", "2..5")
}

fn planned_or_refused(rig: &Rig) -> Outcome {
    let spec = Spec::sized([3, 2, 4, 64, 32]).in_format(WeightFormat::Mxfp4);
    let outcome = rig.device.plan(MoeLayerBackward::new(spec.config(), 3).trainable(DType::F32));
    if rig.device.id().backend != BackendKind::Rocm {
        return Ok(outcome.map(drop)?);
    }
    let is_named = matches!(outcome, Err(Error::Unsupported { op: "moe_layer_backward", .. }));
    ensure!(is_named, "planning gave {outcome:?}");
    Ok(())
}
