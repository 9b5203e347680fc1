//! Running plans in order with candle's own work.

use std::sync::Arc;

#[cfg(feature = "candle-cuda")]
use super::cuda::CandleStream;
use super::locks::Guard;
use super::memory::Memory;
use crate::tensor::{Allocation, Operand};
use crate::{Device, Op, Plan, Result, Stream, View};

/// candle's stream on this thread, for the length of one call of [`with_views`](super::with_views).
// It hides the `Stream`, whose tensors and graphs could leave the thread or outlive candle's memory.
pub struct Queue {
    stream: Stream,
    /// Owns no memory. Views point to it, so that every other stream refuses them.
    owner: Arc<Allocation>,
    #[cfg(feature = "candle-cuda")]
    cuda: Option<CandleStream>,
}

impl Queue {
    pub(super) fn new(candle: &candle_core::Device) -> Result<Self> {
        let device = super::device(candle)?;
        #[cfg(feature = "candle-cuda")]
        let cuda = CandleStream::of(candle);
        #[cfg(feature = "candle-cuda")]
        let stream = match &cuda {
            // SAFETY: candle uses the primary context, and `cuda` keeps the stream alive. A queue is
            // only lent and is not `Sync`, and nothing is allocated or captured through `stream`.
            Some(cuda) => unsafe { Stream::from_raw(device, cuda.handle()) },
            None => device.stream()?,
        };
        #[cfg(not(feature = "candle-cuda"))]
        let stream = device.stream()?;
        let handle = Some(Arc::clone(&stream.handle));
        Ok(Self {
            owner: Arc::new(Allocation { device, address: 0, bytes: 0, stream: handle }),
            stream,
            #[cfg(feature = "candle-cuda")]
            cuda,
        })
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.stream.device()
    }

    /// Like [`Plan::run`], but it allocates the workspace. The operands are views that were lent
    /// with this queue, or views of [`Frozen`](crate::Frozen) tensors.
    pub fn run<O: Op>(&self, plan: &Plan<O>, args: O::Args<'_>) -> Result<()> {
        let bytes = plan.workspace_bytes();
        if bytes == 0 {
            return plan.run(&self.stream, args, None);
        }
        #[cfg(feature = "candle-cuda")]
        if let Some(cuda) = &self.cuda {
            return cuda.with_scratch(self.device().id(), bytes, |scratch| {
                let operand = Operand::dense(O::NAME, scratch.address, crate::DType::U8, &[bytes])?;
                // SAFETY: it is new memory of this size, and is freed on this stream.
                let workspace = crate::ViewMut(unsafe { self.view(operand) });
                plan.run(&self.stream, args, workspace)
            });
        }
        plan.run(&self.stream, args, self.stream.workspace(bytes)?.view_mut())
    }

    /// `None` if the storage is on another device.
    pub(super) fn memory<'a>(&'a self, guard: &'a mut Guard<'_>) -> Option<Memory<'a>> {
        #[cfg(feature = "candle-cuda")]
        if let Some(cuda) = &self.cuda {
            return cuda.memory(guard);
        }
        Memory::on_host(guard)
    }

    /// # Safety
    /// The operand lies in a [`Memory`] of this queue that outlasts every use of the view.
    pub(super) unsafe fn view(&self, operand: Operand) -> View<'_> {
        View { operand, device: self.device(), allocation: Some(&self.owner) }
    }
}

impl std::fmt::Debug for Queue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Queue").field(&self.stream).finish()
    }
}
