//! The router's backward pass, against central differences of the forward pass's oracle.

use crate::DType;
use crate::conformance::numbers::rng;
use crate::conformance::placed::*;
use crate::conformance::router::{LOGIT_ERROR, Parameters, SCORINGS, Spec};
use crate::conformance::{Case, Outcome, Rig};
use crate::ops::{RouterBackward, RouterBackwardArgs, Routing};

pub fn cases() -> Vec<Case> {
    let hashed = Integers::i64([3, 0, 3, -1, 24, 1 << 32, 23, i64::MIN, 5]);
    let typed =
        |dtype, margins, shape| Spec { dtype, weight_type: dtype, margins, ..Spec::new(shape) };
    let mut specs = vec![
        ("groups".to_owned(), Spec::deepseek_v3([9, 4, 32, 64])),
        ("many_tokens".to_owned(), typed(DType::F32, Margins::NONE, [530, 2, 3, 16])),
        ("wide_f16_odd".to_owned(), typed(DType::F16, Margins::ODD, [5, 2, 6, 531])),
        ("no_tokens".to_owned(), Spec::new([0, 2, 8, 64])),
        ("no_choices".to_owned(), Spec::new([3, 0, 8, 64])),
    ];
    for (scoring, renormalize) in SCORINGS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let routing = Routing::new(scoring).renormalize(renormalize).scale(1.5);
        let spec = |shape| Spec {
            routing,
            logit_bias: Some(DType::F32),
            ..typed(DType::F32, Margins::ALIGNED, shape)
        };
        let name =
            format!("{scoring:?}{}", if renormalize { "_renormalized" } else { "" }).to_lowercase();
        let given = Spec { given_ids: Some(hashed.clone()), ..spec([3, 3, 24, 32]) };
        specs.extend([(format!("{name}_given_ids"), given), (name, spec([11, 3, 35, 40]))]);
    }
    let case = |(name, spec)| {
        Case::small(format!("router_backward::{name}"), move |rig| check(rig, &spec))
    };
    specs.into_iter().map(case).collect()
}

/// Each logit's gradient, and what it may err by.
fn logit_gradients(
    router: &Parameters,
    state: &[f64],
    ids: &[Option<usize>],
    given: &[f64],
) -> Vec<[f64; 2]> {
    const STEP: f64 = 1e-5;
    let (mut router, experts) = (router.clone(), router.spec.experts);
    let weights = router.weights(&router.scores(state), ids);
    // The gradient is a difference of terms of about this size, each a product of a few scores.
    let kept = || ids.iter().zip(given).enumerate().filter(|(_, (id, _))| id.is_some());
    let size: f64 = kept().map(|(slot, (_, gradient))| (gradient * weights[slot]).abs()).sum();
    let of_expert = |expert: usize| {
        let bias = router.logit_bias[expert];
        let [above, below] = [STEP, -STEP].map(|step| {
            router.logit_bias[expert] = bias + step;
            let weights = router.weights(&router.scores(state), ids);
            kept().map(|(slot, (_, gradient))| gradient * weights[slot]).sum::<f64>()
        });
        router.logit_bias[expert] = bias;
        [(above - below) / STEP / 2.0, 4.0 * LOGIT_ERROR * size]
    };
    (0..experts).map(of_expert).collect()
}

fn check(rig: &Rig, spec: &Spec) -> Outcome {
    let &Spec { tokens, top_k, experts, hidden, dtype, weight_type, margins, .. } = spec;
    let (router, rng) = (Parameters::random(spec), &mut rng(32));
    let states = random(rng, dtype, tokens * hidden, 1.0);
    let chosen = states.chunks(hidden).flat_map(|state| router.choose(&router.scores(state)));
    let ids = spec.given_ids.clone().unwrap_or_else(|| Integers::i32(chosen.map(|id| id as i32)));
    let kept: Vec<_> = (0..tokens * top_k).map(|slot| ids.below(slot, experts)).collect();
    let mut given = random(rng, DType::F32, tokens * top_k, 1.0);
    given.iter_mut().zip(&kept).filter(|(_, id)| id.is_none()).for_each(|(it, _)| *it = f64::NAN);

    // For the hidden states, the weight and the bias: each value and its slack.
    let mut exact = [tokens * hidden, experts * hidden, experts].map(|len| vec![[0.0; 2]; len]);
    for (token, state) in states.chunks(hidden).enumerate() {
        let slots = token * top_k..(token + 1) * top_k;
        let logits = logit_gradients(&router, state, &kept[slots.clone()], &given[slots]);
        for (expert, [gradient, slack]) in logits.into_iter().enumerate() {
            let mut add = |which: usize, at: usize, factor: f64| {
                exact[which][at][0] += gradient * factor;
                exact[which][at][1] += slack * factor.abs();
            };
            for (column, &value) in state.iter().enumerate() {
                add(0, token * hidden + column, router.weight[expert * hidden + column]);
                add(1, expert * hidden + column, value);
            }
            add(2, expert, 1.0);
        }
    }

    let states = Placed::input(rig, &states, dtype, &[tokens, hidden], margins)?;
    let given = Placed::input(rig, &given, DType::F32, &[tokens, top_k], Margins::NONE)?;
    let (ids, parameters) = (ids.upload(rig, &[tokens, top_k])?, router.upload(rig)?);
    rig.each_kernel(RouterBackward::new(spec.op()), |plan| {
        let once = || -> Outcome<_> {
            let mut out = [
                Placed::output(rig, dtype, &[tokens, hidden], margins)?,
                Placed::output(rig, weight_type, &[experts, hidden], margins)?,
                Placed::output(rig, DType::F32, &[experts], margins)?,
            ];
            let [to_states, to_weight, to_bias] = out.each_mut().map(Placed::view_mut);
            let args =
                RouterBackwardArgs::new(states.view(), parameters.view(), ids.view(), given.view());
            let args = args.hidden_states_gradient(to_states).weight_gradient(to_weight);
            rig.run(plan, args.logit_bias_gradient(to_bias))?;
            out.iter().map(|it| it.read(rig)).collect::<Outcome<Vec<_>>>()
        };
        let got = once()?;
        expect_same("the second run", &once()?.concat(), &got.concat())?;
        let names = [("hidden_states", dtype), ("weight", weight_type), ("logit_bias", DType::F32)];
        for ((got, exact), (name, dtype)) in got.iter().zip(&exact).zip(names) {
            for (at, (&got, &[value, slack])) in got.iter().zip(exact).enumerate() {
                let right = rounds_from(dtype, got, value, slack);
                ensure!(right, "{name}[{at}] is {}, not {value:e} +- {slack:e}", shown(got));
            }
        }
        Ok(())
    })
}
