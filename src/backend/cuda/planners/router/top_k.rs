//! Plans `router_top_k.cu`.

use crate::backend::cuda::planners::params::router::*;
use crate::backend::cuda::planners::{Machine, Nvidia};
use crate::backend::gpu::params::router::ChoiceParams;
use crate::backend::gpu::params::rows::Matrices;
use crate::backend::gpu::rows::WAVE;
use crate::backend::gpu::{Entry, Launch};
use crate::ops::Router;
use crate::ops::router::BoundRouter;
use crate::{DType, Result, Stream};

/// Smaller blocks would be no faster, and would leave more counts to add up.
const FEWEST_TOKENS: usize = 8;

/// Over half of a multiprocessor's, though the logits need less. Otherwise blocks that start early
/// pile up on the few multiprocessors that the GEMM leaves idle.
const HOPPER_SHARED_BYTES: u32 = 116 << 10;

/// These two are a fixed part, and a part for each expert of a lane. They were fitted on an H100.
const LATENCY_CLOCKS: [f64; 2] = [4500.0, 270.0];
const TOKEN_CLOCKS: [f64; 2] = [88.0, 24.0];
/// The bytes of partial logits that are written and read again in a clock.
const PARTIALS_RATE: f64 = 1300.0;

/// The length of a row of partial logits, and of a row of counts.
pub fn padded_experts(op: &Router) -> usize {
    op.experts.next_multiple_of(8)
}

fn rule(op: &Router) -> ChoiceParams {
    ChoiceParams::new(op.tokens, op.top_k, op.experts, op.routing)
}

fn block_tokens(op: &Router, machine: &Machine) -> usize {
    op.tokens.div_ceil(machine.clusters[1]).clamp(FEWEST_TOKENS, ROUTER_BLOCK_TOKENS as usize)
}

pub struct TopK {
    op: Router,
    block_tokens: usize,
    most_warps: usize,
    shared_bytes: u32,
    entry: Entry<RouterChoiceParams>,
}

impl TopK {
    pub fn suits(op: &Router) -> bool {
        (1..=ROUTER_MAX_EXPERTS as usize).contains(&op.experts)
            && rule(op).groups <= WAVE as i32
            && rule(op).experts_per_lane() <= ROUTER_MAX_EXPERTS / WAVE as i32
    }

    pub fn clocks(op: &Router, partials: usize, machine: &Machine) -> f64 {
        let tokens = op.tokens.div_ceil(machine.clusters[1]) as f64;
        let share = f64::from(rule(op).experts_per_lane());
        let more_bytes =
            DType::F32.bytes((partials - 1) * padded_experts(op)) as f64 * op.tokens as f64;
        let [latency, each] =
            [LATENCY_CLOCKS, TOKEN_CLOCKS].map(|[base, more]| base + more * share);
        latency + tokens * each + more_bytes / PARTIALS_RATE
    }

    pub fn plan(nvidia: &Nvidia, op: &Router, machine: &Machine) -> Result<Self> {
        let (module, symbol) = ("router_top_k", "nv_router_top_k");
        let most_warps = ROUTER_CHOICE_WARPS[usize::from(!machine.is_hopper())] as usize;
        let logits = DType::F32.bytes(most_warps * ROUTER_MAX_EXPERTS as usize) as u32;
        let shared_bytes = logits.max(if machine.is_hopper() { HOPPER_SHARED_BYTES } else { 0 });
        let entry = Entry::load_with_shared(&nvidia.driver, module, symbol, shared_bytes)?;
        Ok(Self {
            op: *op,
            block_tokens: block_tokens(op, machine),
            most_warps,
            shared_bytes,
            entry,
        })
    }

    fn blocks(&self) -> usize {
        self.op.tokens.div_ceil(self.block_tokens)
    }

    /// This is 0 if there are more blocks than the sort can add up.
    pub fn counts_bytes(&self) -> usize {
        let few_enough = self.blocks() <= PLACE_MAX_BLOCKS as usize;
        if few_enough { self.blocks() * padded_experts(&self.op) } else { 0 }
    }

    /// Returns the counts, if it made any. It does not count ids that it is given.
    ///
    /// # Safety
    /// `args` were bound for the planned router, `partials` are its logits, and `counts` is the
    /// address of [`TopK::counts_bytes`].
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        args: &BoundRouter,
        partials: PartialLogits,
        counts: Option<usize>,
    ) -> Result<Option<ExpertCounts>> {
        let address = counts.filter(|_| !args.ids_given && self.counts_bytes() > 0);
        let counts = ExpertCounts {
            first: address.unwrap_or(0) as *mut u8,
            row_bytes: partials.row_floats,
            block_tokens: self.block_tokens as i32,
        };
        let params = RouterChoiceParams {
            choice: ChoiceParams::of(&self.op, args, Matrices::optional(None)),
            partials,
            bias: Matrices::optional(args.router.logit_bias.as_ref()),
            counts,
        };
        let turns = self.block_tokens.div_ceil(self.most_warps);
        let warps = self.block_tokens.div_ceil(turns);
        let launch = Launch {
            shared_bytes: self.shared_bytes,
            ..Launch::new(self.blocks() as u32, warps as u32 * WAVE)
        };
        // SAFETY: the caller's promise; `suits` and the portable planner checked the kernel's limits,
        // and it bounds the ids that it is given.
        unsafe { self.entry.launch(stream, &launch, &params) }?;
        Ok(address.map(|_| counts))
    }
}
