//! The derivatives of the router's scoring rules.

use crate::Result;
use crate::backend::cpu::Workers;
use crate::ops::Scoring;
use crate::ops::backward::steps::{EveryId, LogitsGradient, Step};
use crate::ops::router::RENORMALIZATION_EPSILON;

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn run(
    _: &Step<LogitsGradient>,
    step: &LogitsGradient,
    workers: &Workers<'_>,
) -> Result<()> {
    if step.out.is_empty() {
        return Ok(());
    }
    let [tokens, experts] = [0, 1].map(|axis| step.out.shape()[axis]);
    // SAFETY: `fit` checked the sizes, and each token is one task's.
    workers.for_ranges(tokens, experts, &|tokens| tokens.for_each(|it| unsafe { token(step, it) }))
}

/// # Safety
/// The token exists, and no other thread uses its row of `out`.
unsafe fn token(step: &LogitsGradient, token: usize) {
    let (top_k, routing) = (step.ids.shape()[1], step.routing);
    // SAFETY: the caller's promise.
    let out = unsafe { step.out.row_mut::<f32>(&[token]) };
    let experts = out.len();
    // SAFETY: `fit` checked an id, a score and a gradient for each slot.
    let choices = (0..top_k).filter_map(|choice| unsafe {
        let expert = step.ids.index_below(token * top_k + choice, experts)?;
        let [score, gradient] =
            [step.scores, step.weights_gradient].map(|it| *it.element::<f32>(&[token, choice]));
        Some((expert, score, gradient * routing.scale))
    });
    let weighted: f32 = choices.clone().map(|(_, score, gradient)| score * gradient).sum();
    let total = choices.clone().map(|(_, score, _)| score).sum::<f32>() + RENORMALIZATION_EPSILON;
    out.fill(0.0);
    for (expert, score, gradient) in choices {
        let slope = match routing.scoring {
            Scoring::Softmax => score,
            Scoring::Sigmoid => score * (1.0 - score),
            Scoring::SqrtSoftplus if score < 1e-10 => score / 2.0,
            Scoring::SqrtSoftplus => -(-score * score).exp_m1() / (2.0 * score),
        };
        out[expert] += match routing.renormalize {
            true => slope / total * (gradient - weighted / total),
            false => slope * gradient,
        };
    }
    let Some(all) = &step.all else { return };
    let length = all.shape()[2];
    for (expert, out) in out.iter_mut().enumerate() {
        // SAFETY: `fit` checked a score for each expert.
        *out -=
            weighted * unsafe { *all.element::<f32>(&[expert / length, token, expert % length]) };
    }
}

/// # Safety
/// See [`Function`](crate::backend::cpu::Function).
pub(super) unsafe fn every_id(_: &Step<EveryId>, step: &EveryId, _: &Workers<'_>) -> Result<()> {
    let [_, tokens, length] = [0, 1, 2].map(|axis| step.out.shape()[axis]);
    for at in 0..step.out.len() {
        let id = at / length / tokens * length + at % length;
        // SAFETY: `fit` checked that these are contiguous `i32`.
        unsafe { step.out.as_ptr::<i32>().add(at).write(id as i32) };
    }
    Ok(())
}
