//! Plans `router_logits.cu`, and `router_choice.cu` after it.

use std::cmp::Ordering;
use std::ptr;
use std::sync::Arc;

use super::params::router::*;
use super::params::rows::{Integers, KIND_BF16, Matrices};
use super::rows::{MAX_BLOCKS, WAVE};
use super::{Entry, GpuDriver, Launch};
use crate::backend::ranking::Grounds;
use crate::backend::{Kernel, Planning, Ranking};
use crate::ops::router::{BoundRouter, RENORMALIZATION_EPSILON};
use crate::ops::{Router, Routing, Scoring};
use crate::tensor::Operand;
use crate::{DType, Op, Result, Stream};

/// The tokens and experts of one block, for aligned BF16 operands.
const TILES: [usize; 3] = [16, 32, 64];

fn name_of(tile: usize) -> String {
    format!("router_logits_{tile}")
}

fn blocks(op: &Router, tile: usize) -> usize {
    op.tokens.div_ceil(tile) * op.experts.div_ceil(tile)
}

fn choice_blocks(op: &Router) -> usize {
    op.tokens.div_ceil((CHOICE_THREADS / WAVE) as usize)
}

/// Groups matter only if some are left out.
fn groups(routing: Routing) -> usize {
    if routing.limits_groups() { routing.groups } else { 1 }
}

pub(crate) struct RouterKernel {
    op: Router,
    ranking: Ranking,
    tile: usize,
    aligned_bf16: Entry<LogitsParams>,
    general: Entry<LogitsParams>,
    choice: Entry<ChoiceParams>,
}

pub(crate) fn plan(
    driver: &Arc<dyn GpuDriver>,
    op: &Router,
    planning: &Planning<'_>,
) -> Result<RouterKernel> {
    for (what, count, most) in [
        ("experts", op.experts, MAX_ROUTED_EXPERTS as usize),
        ("experts for each token", op.top_k, WAVE as usize),
        ("groups", groups(op.routing), WAVE as usize),
        ("thread blocks", blocks(op, TILES[0]).max(choice_blocks(op)), MAX_BLOCKS),
    ] {
        if count > most {
            return Err(
                planning.unsupported::<Router>(format_args!("{count} {what} are more than {most}"))
            );
        }
    }
    let enough = planning.device.info().compute_units * 3 / 4;
    let fits = |&tile: &usize| blocks(op, tile) >= enough && tile / 2 < op.experts.min(op.tokens);
    let (mut tiles, best) = (TILES, TILES.into_iter().rfind(fits).unwrap_or(TILES[0]));
    tiles.sort_by_key(|&tile| tile != best);
    let grounds = |tile: usize| match tile.cmp(&best) {
        Ordering::Less => "smaller tiles load more",
        Ordering::Equal => {
            "the largest tile that occupies most of the device, or else the smallest"
        }
        Ordering::Greater => "it would leave much of the device or of each tile idle",
    };
    let candidates = tiles.map(|tile| (name_of(tile), Grounds::Rule(grounds(tile)), tile));
    let (ranking, tile) = Ranking::pick(candidates, planning);
    Ok(RouterKernel {
        op: *op,
        ranking,
        tile,
        aligned_bf16: Entry::load(driver, "router_logits", &name_of(tile))?,
        general: Entry::load(driver, "router_logits", "router_logits_general")?,
        choice: Entry::load(driver, "router_choice", "router_choice")?,
    })
}

impl ChoiceParams {
    /// The rule and the sizes, with no operands yet.
    pub fn new(tokens: usize, top_k: usize, experts: usize, routing: Routing) -> Self {
        Self {
            logits: Matrices::optional(None),
            correction: Matrices::optional(None),
            given_ids: Integers::optional(None),
            chosen_ids: ptr::null_mut(),
            weights: ptr::null_mut(),
            tokens: tokens as i32,
            experts: experts as i32,
            top_k: top_k as i32,
            groups: groups(routing) as i32,
            kept_groups: routing.kept_groups as i32,
            scoring: match routing.scoring {
                Scoring::Softmax => SCORING_SOFTMAX,
                Scoring::Sigmoid => SCORING_SIGMOID,
                Scoring::SqrtSoftplus => SCORING_SQRT_SOFTPLUS,
            },
            renormalize: routing.renormalize.into(),
            epsilon: RENORMALIZATION_EPSILON,
            scale: routing.scale,
        }
    }

    /// The twin of the function in NVIDIA's `choice.cuh`. There are at most 32 groups.
    #[cfg(feature = "cuda")]
    pub fn experts_per_lane(&self) -> i32 {
        let groups = self.groups as u32;
        (self.experts as u32 / groups).div_ceil(WAVE / groups.next_power_of_two()) as i32
    }

    pub fn of(op: &Router, args: &BoundRouter, logits: Matrices) -> Self {
        Self {
            logits,
            correction: Matrices::optional(args.router.correction_bias.as_ref()),
            given_ids: Integers::optional(args.ids_given.then_some(&args.ids)),
            chosen_ids: args.ids.as_ptr(),
            weights: args.weights.as_ptr(),
            ..Self::new(op.tokens, op.top_k, op.experts, op.routing)
        }
    }
}

pub(crate) fn is_aligned_bf16(args: &BoundRouter) -> bool {
    let both = [&args.hidden_states, &args.router.weight].map(Matrices::of);
    both.iter().all(|operand| operand.kind == KIND_BF16 && operand.wide != 0)
}

impl RouterKernel {
    /// # Safety
    /// `args` were bound for the planned router, `bias` is theirs, and `logits` are FP32 with a row
    /// for each token and at least a column for each expert.
    pub unsafe fn enqueue_logits(
        &self,
        stream: &Stream,
        args: &BoundRouter,
        bias: Option<&Operand>,
        logits: &Operand,
    ) -> Result<()> {
        let params = LogitsParams {
            hidden_states: Matrices::of(&args.hidden_states),
            weight: Matrices::of(&args.router.weight),
            bias: Matrices::optional(bias),
            logits: Matrices::of(logits),
            tokens: self.op.tokens as i32,
            experts: self.op.experts as i32,
            hidden: self.op.hidden as i32,
        };
        let (entry, tile) = match is_aligned_bf16(args) {
            true => (&self.aligned_bf16, self.tile),
            false => (&self.general, GENERAL_LOGITS_TILE as usize),
        };
        let launch = Launch::new(blocks(&self.op, tile) as u32, LOGITS_THREADS);
        // SAFETY: the caller's promise.
        unsafe { entry.launch(stream, &launch, &params) }
    }
}

impl Kernel<Router> for RouterKernel {
    fn ranking(&self) -> Option<&Ranking> {
        Some(&self.ranking)
    }

    fn workspace_bytes(&self) -> usize {
        DType::F32.bytes(self.op.tokens * self.op.experts)
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &BoundRouter, workspace: usize) -> Result<()> {
        let Router { tokens, experts, .. } = self.op;
        if args.weights.is_empty() {
            return Ok(());
        }
        let logits = Operand::dense(Router::NAME, workspace, DType::F32, &[tokens, experts])?;
        let params = ChoiceParams::of(&self.op, args, Matrices::of(&logits));
        let launch = Launch::new(choice_blocks(&self.op) as u32, CHOICE_THREADS);
        // SAFETY: `bind` checked every operand, the workspace holds the logits, and `plan` checked
        // the limits of the second kernel, which bounds the ids that it is given.
        unsafe {
            self.enqueue_logits(stream, args, args.router.logit_bias.as_ref(), &logits)?;
            self.choice.launch(stream, &launch, &params)
        }
    }
}
