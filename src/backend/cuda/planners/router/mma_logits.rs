//! Plans the logits for cards without WGMMA: by the portable kernels, or else by `router_parts.cu`.

use super::top_k::padded_experts;
use crate::backend::cuda::planners::Nvidia;
use crate::backend::cuda::planners::params::router::*;
use crate::backend::gpu::params::rows::Matrices;
use crate::backend::gpu::router as portable;
use crate::backend::gpu::rows::WAVE;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::ranking::Grounds;
use crate::backend::{Planning, Ranking};
use crate::ops::Router;
use crate::ops::router::BoundRouter;
use crate::tensor::Operand;
use crate::{DType, Op, Result, Stream};

/// The rows of one `mma.sync`.
const MOST_SPLIT_TOKENS: usize = 16;

pub struct MmaLogits {
    op: Router,
    parts: Option<Entry<RouterPartsParams>>,
}

impl MmaLogits {
    pub fn plan(nvidia: &Nvidia, op: &Router, planning: &Planning<'_>) -> Result<(Ranking, Self)> {
        let offer = |name: &str, why, splits| (name.to_owned(), Grounds::Rule(why), splits);
        let split =
            offer("sm80_router_split", "few tokens make too few tiles to occupy the device", true);
        let whole = offer("sm80_router", "it takes any number of tokens", false);
        let candidates =
            if op.tokens <= MOST_SPLIT_TOKENS { vec![split, whole] } else { vec![whole] };
        let (ranking, splits) = Ranking::pick(candidates, planning);
        let parts =
            splits.then(|| Entry::load(&nvidia.driver, "router_parts", "sm80_router_parts"));
        Ok((ranking, Self { op: *op, parts: parts.transpose()? }))
    }

    /// It suits both ways, and so never shrinks as the tokens grow.
    pub fn workspace_bytes(&self) -> usize {
        let parts = ROUTER_PARTS as usize * self.op.tokens.min(MOST_SPLIT_TOKENS);
        DType::F32.bytes(parts.max(self.op.tokens) * padded_experts(&self.op))
    }

    /// # Safety
    /// `args` were bound for the router that this and `portable` were planned for, and `workspace`
    /// has [`MmaLogits::workspace_bytes`].
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        args: &BoundRouter,
        workspace: usize,
        portable: &portable::RouterKernel,
    ) -> Result<PartialLogits> {
        let (op, padded) = (&self.op, padded_experts(&self.op));
        let whole =
            PartialLogits { first: workspace as *mut f32, count: 1, row_floats: padded as i32 };
        let Some(entry) = self.parts.as_ref().filter(|_| portable::is_aligned_bf16(args)) else {
            let logits = Operand::dense(Router::NAME, workspace, DType::F32, &[op.tokens, padded])?;
            // SAFETY: the caller's promise. The top-k adds the bias.
            return unsafe { portable.enqueue_logits(stream, args, None, &logits) }.map(|()| whole);
        };
        let params = RouterPartsParams {
            hidden_states: Matrices::of(&args.hidden_states),
            weight: Matrices::of(&args.router.weight),
            partials: PartialLogits { count: ROUTER_PARTS, ..whole },
            tokens: op.tokens as i32,
            experts: op.experts as i32,
            hidden: op.hidden as i32,
        };
        let blocks = ROUTER_PARTS * whole.row_floats / ROUTER_PART_EXPERTS;
        // SAFETY: the caller's promise, and `plan` offered this kernel only so few tokens.
        unsafe { entry.launch(stream, &Launch::new(blocks as u32, WAVE), &params) }?;
        Ok(params.partials)
    }
}
