//! Kernels, and the table that finds one for an op.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt::Display;

use super::{ALLOCATION_ALIGNMENT, Ranking};
use crate::ops::Stage;
use crate::{Device, Error, Op, PlanOptions, Result, Stream};

/// One way to run one validated descriptor.
pub(crate) trait Kernel<O: Op>: Send + Sync {
    fn name(&self) -> &str {
        self.ranking().map_or(O::NAME, Ranking::name)
    }

    /// What it was chosen from, unless the op has only one kernel on this device.
    fn ranking(&self) -> Option<&Ranking> {
        None
    }

    fn workspace_bytes(&self) -> usize {
        0
    }

    /// # Safety
    /// `args` came from `bind` of the planned descriptor on this stream, and `workspace` is the
    /// aligned address of `workspace_bytes` bytes, with any contents, that nothing else uses.
    unsafe fn enqueue(&self, stream: &Stream, args: &O::Bound, workspace: usize) -> Result<()>;

    /// Runs the op, and times each of its stages. Only layers have any.
    ///
    /// # Safety
    /// As for [`Kernel::enqueue`].
    unsafe fn profile(&self, stream: &Stream, _: &O::Bound, _: usize) -> Result<Vec<Stage>> {
        Err(Error::unsupported(O::NAME, stream.device().id(), "this kernel has no stages"))
    }
}

/// What a planner is told besides the descriptor.
pub(crate) struct Planning<'a> {
    pub device: Device,
    pub options: &'a PlanOptions,
}

impl Planning<'_> {
    pub fn unsupported<O: Op>(&self, reason: impl Display) -> Error {
        Error::unsupported(O::NAME, self.device.id(), reason)
    }
}

type Planner<O> = Box<dyn Fn(&O, &Planning<'_>) -> Result<Box<dyn Kernel<O>>> + Send + Sync>;

/// A device's planners by op. A planner may only add limits of its hardware, as `Unsupported`.
#[derive(Default)]
pub(crate) struct Registry(HashMap<TypeId, Box<dyn Any + Send + Sync>>);

impl Registry {
    /// Sets the planner for `O`, replacing an earlier one.
    pub fn add<O: Op, K: Kernel<O> + 'static>(
        &mut self,
        planner: impl Fn(&O, &Planning<'_>) -> Result<K> + Send + Sync + 'static,
    ) {
        let planner: Planner<O> =
            Box::new(move |op, planning| Ok(Box::new(planner(op, planning)?)));
        self.0.insert(TypeId::of::<O>(), Box::new(planner));
    }

    /// The same for a planner that needs its backend.
    #[cfg(any(feature = "cuda", feature = "rocm"))]
    pub fn add_with<B: Clone + Send + Sync + 'static, O: Op, K: Kernel<O> + 'static>(
        &mut self,
        backend: &B,
        planner: fn(&B, &O, &Planning<'_>) -> Result<K>,
    ) {
        let backend = backend.clone();
        self.add(move |op, planning| planner(&backend, op, planning));
    }

    /// Makes planning `O` fail with this reason, which should name an alternative.
    #[cfg(feature = "rocm")]
    pub fn refuse<O: Op>(&mut self, reason: &'static str) {
        let planner: Planner<O> =
            Box::new(move |_, planning| Err(planning.unsupported::<O>(reason)));
        self.0.insert(TypeId::of::<O>(), Box::new(planner));
    }

    pub fn plan<O: Op>(&self, op: &O, planning: &Planning<'_>) -> Result<Box<dyn Kernel<O>>> {
        match self.0.get(&TypeId::of::<O>()).and_then(|any| any.downcast_ref::<Planner<O>>()) {
            Some(planner) => planner(op, planning),
            None => Err(planning.unsupported::<O>("this backend has no kernel for it")),
        }
    }
}

/// Divides a workspace into aligned parts.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WorkspaceLayout {
    bytes: usize,
}

impl WorkspaceLayout {
    /// Returns the offset of a new part. An absurd total saturates, so no workspace can satisfy it.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        let end = offset.saturating_add(bytes).checked_next_multiple_of(ALLOCATION_ALIGNMENT);
        self.bytes = end.unwrap_or(usize::MAX);
        offset
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }
}
