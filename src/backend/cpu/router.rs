//! Logits, scores and the choice of experts.

use std::cmp::Ordering;

use super::simd::vectorized;
use super::workers::{Workers, piece};
use crate::Result;
use crate::ops::router::{BoundRouter, RENORMALIZATION_EPSILON};
use crate::ops::{Router, Routing, Scoring};
use crate::tensor::Operand;

/// Tokens that share one widening of each expert's weights.
const TOKENS_PER_TASK: usize = 16;

/// # Safety
/// See [`Function`](super::Function).
pub(super) unsafe fn run(op: &Router, bound: &BoundRouter, workers: &Workers<'_>) -> Result<()> {
    if bound.weights.is_empty() {
        return Ok(());
    }
    let widen = |bias: Operand| {
        let mut values = vec![0.0; op.experts];
        // SAFETY: `bind` checked a float for each expert, and there are at least `top_k` of them.
        unsafe { bias.load_floats(&[0], &mut values) };
        values
    };
    let logit_bias = bound.router.logit_bias.map(widen);
    let correction = bound.router.correction_bias.map(widen);
    workers.for_each(op.tokens.div_ceil(TOKENS_PER_TASK), &|index| {
        let tokens = piece(0..op.tokens, TOKENS_PER_TASK, index);
        // SAFETY: these tokens exist.
        let mut logits = vectorized(
            #[inline(always)]
            || unsafe { logits(op, bound, tokens.start, tokens.len()) },
        );
        for (token, logits) in tokens.zip(logits.chunks_exact_mut(op.experts)) {
            logits.iter_mut().zip(logit_bias.iter().flatten()).for_each(|(l, bias)| *l += bias);
            // SAFETY: the token exists, and is this task's alone.
            unsafe { route(op, bound, token, logits, correction.as_deref()) };
        }
    })
}

/// # Safety
/// The operands were bound on the CPU, and have these tokens.
#[inline(always)]
unsafe fn logits(op: &Router, bound: &BoundRouter, first: usize, count: usize) -> Vec<f32> {
    let mut logits = vec![0.0; count * op.experts];
    if op.hidden == 0 {
        return logits;
    }
    let (mut states, mut weights) = (vec![0.0; count * op.hidden], vec![0.0; op.hidden]);
    for (token, states) in (first..).zip(states.chunks_exact_mut(op.hidden)) {
        // SAFETY: the caller's promise.
        unsafe { bound.hidden_states.load_floats(&[token, 0], states) };
    }
    for expert in 0..op.experts {
        // SAFETY: `bind` checked a row for each expert.
        unsafe { bound.router.weight.load_floats(&[expert, 0], &mut weights) };
        for (token, states) in states.chunks_exact(op.hidden).enumerate() {
            logits[token * op.experts + expert] = dot(states, &weights);
        }
    }
    logits
}

/// Sums in one order, whatever the width of the processor's vectors.
#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    const LANES: usize = 32;
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    let rest: f32 = a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum();
    // By halves, so that these are sums of vectors too.
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            sums[lane] += sums[lane + width];
        }
    }
    sums[0] + rest
}

/// # Safety
/// The token exists, and no other thread uses its ids or weights.
unsafe fn route(
    op: &Router,
    bound: &BoundRouter,
    token: usize,
    logits: &[f32],
    correction: Option<&[f32]>,
) {
    let (routing, first_slot) = (&op.routing, token * op.top_k);
    let scores = scores(routing.scoring, logits);
    if !bound.ids_given {
        let ranks = match correction {
            Some(biases) => {
                &scores.iter().zip(biases).map(|(s, bias)| s + bias).collect::<Vec<_>>()
            }
            None if routing.limits_groups() => &scores,
            None => logits,
        };
        // SAFETY: the caller's promise; `bind` checked `i32` ids.
        let ids = unsafe { bound.ids.row_mut::<i32>(&[token]) };
        let chosen = best(eligible(routing, ranks), ranks, op.top_k);
        ids.iter_mut().zip(chosen).for_each(|(id, expert)| *id = expert as i32);
    }
    // SAFETY: the caller's promise.
    let weights = unsafe { bound.weights.row_mut::<f32>(&[token]) };
    for (slot, weight) in (first_slot..).zip(&mut *weights) {
        // SAFETY: `bind` checked an id for each slot.
        *weight = unsafe { bound.ids.index_below(slot, op.experts) }.map_or(0.0, |id| scores[id]);
    }
    let sum = weights.iter().sum::<f32>() + RENORMALIZATION_EPSILON;
    let divisor = if routing.renormalize { sum } else { 1.0 };
    weights.iter_mut().for_each(|weight| *weight = *weight / divisor * routing.scale);
}

fn scores(scoring: Scoring, logits: &[f32]) -> Vec<f32> {
    let each = logits.iter();
    match scoring {
        Scoring::Softmax => {
            let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let sum: f32 = logits.iter().map(|logit| (logit - largest).exp()).sum();
            each.map(|logit| (logit - largest).exp() / sum).collect()
        }
        Scoring::Sigmoid => each.map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
        Scoring::SqrtSoftplus => {
            each.map(|logit| (logit.max(0.0) + (-logit.abs()).exp().ln_1p()).sqrt()).collect()
        }
    }
}

/// The experts of the groups that are kept.
fn eligible(routing: &Routing, ranks: &[f32]) -> Vec<usize> {
    if !routing.limits_groups() {
        return (0..ranks.len()).collect();
    }
    let size = ranks.len() / routing.groups;
    let members = |group: usize| group * size..(group + 1) * size;
    let merit = |group| best(members(group).collect(), ranks, 2).map(|id| ranks[id]).sum();
    let merits: Vec<f32> = (0..routing.groups).map(merit).collect();
    best((0..routing.groups).collect(), &merits, routing.kept_groups).flat_map(members).collect()
}

/// The first `count` candidates by falling rank, then by rising id, with NaN last.
fn best(mut candidates: Vec<usize>, ranks: &[f32], count: usize) -> impl Iterator<Item = usize> {
    let order = |&a: &usize, &b: &usize| -> Ordering {
        let nan_last = || ranks[a].is_nan().cmp(&ranks[b].is_nan());
        ranks[b].partial_cmp(&ranks[a]).unwrap_or_else(nan_last).then(a.cmp(&b))
    };
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, order);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(order);
    candidates.into_iter()
}
