//! The layer. A backend offers candidates for all of it, and the composed one runs on every device.
//! The other modules are helpers that a candidate may use.

mod backward;
mod combine;
mod composed;
mod experts;
mod fp8_input;
mod input_weights;
mod parts;
mod projection;
mod route;
mod run;
mod shared_gate;
mod sorting;
mod timeline;

#[cfg(feature = "cuda")]
pub(super) use shared_gate::SharedGate;
#[cfg(any(feature = "cuda", feature = "rocm"))]
pub(super) use {combine::*, experts::*, fp8_input::CodeCopy, route::*, timeline::Cost};
pub(super) use {parts::*, run::*};

use super::ranking::{Candidate, Grounds};
use super::{Kernel, Planning, Ranking, Registry};
use crate::ops::layer::BoundLayer;
use crate::ops::{MoeLayer, Stage};
use crate::{Result, Stream};

const COMPOSED_GROUNDS: &str = "the standalone ops in turn, where there is no fused kernel";

/// Plans a candidate, once it has been picked.
pub(crate) type Builder<'a> = Box<dyn FnOnce(&mut Parts<'_>) -> Result<LayerKernel> + 'a>;

pub(crate) fn register(kernels: &mut Registry) {
    kernels.add(|op, planning| Layer::plan(op, planning, Vec::new()));
    backward::register(kernels);
}

pub(crate) struct Layer {
    op: MoeLayer,
    ranking: Ranking,
    kernel: LayerKernel,
    parts_workspace: Buffer,
    workspace_bytes: usize,
}

impl Layer {
    /// Picks among a backend's own candidates and the composed layer.
    pub fn plan<'a>(
        op: &'a MoeLayer,
        planning: &Planning<'_>,
        mut candidates: Vec<Candidate<Builder<'a>>>,
    ) -> Result<Self> {
        let composed: Builder<'_> = Box::new(|parts| composed::plan(op, parts));
        candidates.push(("composed".to_owned(), Grounds::Rule(COMPOSED_GROUNDS), composed));
        let (ranking, build) = Ranking::pick(candidates, planning);
        let mut parts = Parts::new(planning);
        let mut kernel = build(&mut parts)?;
        if op.fp8_input {
            kernel = fp8_input::with_floats(op, kernel, &mut parts)?;
        }
        let (parts_workspace, workspace_bytes) = parts.finish()?;
        Ok(Self { op: *op, ranking, kernel, parts_workspace, workspace_bytes })
    }
}

impl Kernel<MoeLayer> for Layer {
    fn ranking(&self) -> Option<&Ranking> {
        Some(&self.ranking)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &BoundLayer, workspace: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let run = unsafe { Run::new(stream, args, workspace, self.parts_workspace) };
        (self.kernel)(&run).map(drop)
    }

    unsafe fn profile(
        &self,
        stream: &Stream,
        args: &BoundLayer,
        workspace: usize,
    ) -> Result<Vec<Stage>> {
        // SAFETY: the caller's promise.
        let run = unsafe { Run::new(stream, args, workspace, self.parts_workspace) };
        // A GPU is busy with this run while the timed one is queued, which hides the host's work.
        // In place, it would be the timed one's input.
        if args.fp8.is_some() || args.hidden_states.address != args.out.address {
            (self.kernel)(&run)?;
        }
        run.timeline.start()?;
        let ids = (self.kernel)(&run)?;
        run.timeline.finish(ids, self.op.held())
    }
}
