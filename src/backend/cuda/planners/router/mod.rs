//! The router in two launches: partial logits on the tensor cores, then their sum and the top-k.

mod mma_logits;
mod top_k;
mod wgmma_logits;

use std::sync::Arc;

use self::mma_logits::MmaLogits;
use self::top_k::TopK;
use self::wgmma_logits::{Tiling, WgmmaLogits};
use super::params::router::*;
use super::{Machine, Nvidia, START_CLOCKS};
use crate::backend::cuda::Cuda;
use crate::backend::gpu::router as portable;
use crate::backend::ranking::{Estimate, Grounds};
use crate::backend::{Kernel, Planning, Ranking};
use crate::format::Fp8Operand;
use crate::ops::Router;
use crate::ops::router::BoundRouter;
use crate::{DType, Result, Stream};

/// The multiply-adds of the portable kernels in a clock.
const PORTABLE_RATE: f64 = 33_000.0;

/// What a layer wants done while the router has the tokens and their experts.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// Where to write the tokens as block FP8, and whether its scales are powers of two.
    pub tokens: Option<(Fp8Operand, bool)>,
    /// The address of [`RouterKernel::counts_bytes`] in which to count the chosen experts.
    pub counts: Option<usize>,
}

/// The part of the [`Extras`] that was done.
#[derive(Clone, Copy, Default)]
pub struct Done {
    pub quantized: bool,
    pub counts: Option<ExpertCounts>,
}

enum Logits {
    Wgmma(WgmmaLogits),
    Mma(MmaLogits),
}

pub struct RouterKernel {
    cuda: Arc<Cuda>,
    own: Option<(Ranking, Logits, TopK)>,
    /// It runs if there are no kernels of our own, or if the weight turns out not to be BF16.
    portable: portable::RouterKernel,
}

/// Whether the router has kernels of our own. The portable ones round differently, so this must not
/// depend on the number of tokens.
fn suits(op: &Router) -> bool {
    op.dtype == DType::Bf16 && op.hidden >= ROUTER_BLOCK_K as usize && TopK::suits(op)
}

/// Whether its logits are by WGMMA. Only that kernel can quantize the tokens.
pub fn uses_wgmma(op: &Router, machine: &Machine) -> bool {
    machine.is_hopper() && suits(op)
}

fn estimates(op: &Router, machine: &Machine) -> impl Iterator<Item = (Tiling, Estimate)> {
    Tiling::all(op, machine).into_iter().map(|tiling| {
        let logits = tiling.estimate(op, machine);
        let clocks = logits.clocks + TopK::clocks(op, tiling.partials(op), machine);
        (tiling, Estimate { clocks, ..logits })
    })
}

impl RouterKernel {
    /// The clocks of the kernels that a plan takes unless it is forced.
    pub fn clocks(op: &Router, machine: &Machine) -> f64 {
        if uses_wgmma(op, machine) {
            return estimates(op, machine).map(|(_, of)| of.clocks).fold(f64::INFINITY, f64::min);
        }
        let weights = op.experts as f64 * op.hidden as f64;
        4.0 * START_CLOCKS
            + weights * (2.0 / machine.memory_rate + op.tokens as f64 / PORTABLE_RATE)
    }

    /// All alternatives of a plan give the same bits. So the portable kernels are not listed beside
    /// ours, but can still be forced by name.
    pub fn plan(nvidia: &Nvidia, op: &Router, planning: &Planning<'_>) -> Result<Self> {
        let portable = portable::plan(&nvidia.driver, op, planning)?;
        let (machine, mut own) = (nvidia.machine(planning)?, None);
        if suits(op) && planning.options.kernel.as_deref() != Some(portable.name()) {
            let (ranking, logits) = if machine.is_hopper() {
                let candidates = estimates(op, &machine).map(|(tiling, estimate)| {
                    (tiling.name(op), Grounds::Estimate(estimate), tiling)
                });
                let (ranking, tiling) = Ranking::pick(candidates, planning);
                (ranking, Logits::Wgmma(WgmmaLogits::plan(nvidia, op, tiling)?))
            } else {
                let (ranking, logits) = MmaLogits::plan(nvidia, op, planning)?;
                (ranking, Logits::Mma(logits))
            };
            own = Some((ranking, logits, TopK::plan(nvidia, op, &machine)?));
        }
        Ok(Self { cuda: Arc::clone(&nvidia.cuda), own, portable })
    }

    /// This is 0 if it never counts.
    pub fn counts_bytes(&self) -> usize {
        self.own.as_ref().map_or(0, |(.., top_k)| top_k.counts_bytes())
    }

    /// # Safety
    /// As for [`Kernel::enqueue`]. The memory that `extras` names has the planned size, and nothing
    /// else uses it.
    pub unsafe fn enqueue_with(
        &self,
        stream: &Stream,
        args: &BoundRouter,
        workspace: usize,
        extras: Extras,
    ) -> Result<Done> {
        let usable = args.router.weight.dtype == DType::Bf16 && !args.weights.is_empty();
        let Some((_, logits, top_k)) = self.own.as_ref().filter(|_| usable) else {
            // SAFETY: the caller's promise.
            unsafe { self.portable.enqueue(stream, args, workspace) }?;
            return Ok(Done::default());
        };
        // SAFETY: the caller's promise; the second kernel reads the partial logits of the first.
        self.cuda.with(|| unsafe {
            let (partials, quantized) = match logits {
                Logits::Wgmma(of) => {
                    (of.launch(stream, args, workspace, extras.tokens)?, extras.tokens.is_some())
                }
                Logits::Mma(of) => (of.launch(stream, args, workspace, &self.portable)?, false),
            };
            let counts = top_k.launch(stream, args, partials, extras.counts)?;
            Ok(Done { quantized, counts })
        })
    }
}

impl Kernel<Router> for RouterKernel {
    fn ranking(&self) -> Option<&Ranking> {
        self.own.as_ref().map(|(ranking, ..)| ranking).or(self.portable.ranking())
    }

    fn workspace_bytes(&self) -> usize {
        let own = self.own.as_ref().map_or(0, |(_, logits, _)| match logits {
            Logits::Wgmma(of) => of.workspace_bytes(),
            Logits::Mma(of) => of.workspace_bytes(),
        });
        own.max(self.portable.workspace_bytes())
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &BoundRouter, workspace: usize) -> Result<()> {
        // SAFETY: the caller's promise, and there are no extras.
        unsafe { self.enqueue_with(stream, args, workspace, Extras::default()) }.map(drop)
    }
}
