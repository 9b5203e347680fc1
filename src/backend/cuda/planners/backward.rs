//! The backward pass's gather: `backward_gather.cu` where it suits, and otherwise the portable kernels.

use super::Nvidia;
use crate::backend::gpu::backward::{GpuStep, StepKernel};
use crate::backend::gpu::params::backward::GatherParams;
use crate::backend::gpu::params::rows::ROW_THREADS;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::{Kernel, Planning};
use crate::ops::backward::steps::{Gather, Step};
use crate::{Result, Stream};

pub struct GatherKernel {
    usual: Entry<GatherParams>,
    portable: StepKernel<Gather>,
}

impl GatherKernel {
    pub fn plan(nvidia: &Nvidia, op: &Step<Gather>, planning: &Planning<'_>) -> Result<Self> {
        Ok(Self {
            usual: Entry::load(&nvidia.driver, "backward_gather", "nv_backward_gather")?,
            portable: StepKernel::plan(&nvidia.driver, op, planning)?,
        })
    }
}

impl Kernel<Step<Gather>> for GatherKernel {
    unsafe fn enqueue(&self, stream: &Stream, step: &Gather, workspace: usize) -> Result<()> {
        let (_, squares, params) = step.launch();
        let is_usual = step.source.is_aligned_bf16()
            && step.source.weights.is_none()
            && step.floats.is_none()
            && params.columns.codes.address.addr().is_multiple_of(16);
        match i32::try_from(squares).ok().filter(|_| is_usual) {
            // SAFETY: `Operands::fit` checked the sizes and the rows' alignment, and the kernel
            // bounds indices.
            Some(blocks) => unsafe {
                self.usual.launch(stream, &Launch::new(blocks as u32, ROW_THREADS), &params)
            },
            // SAFETY: the caller's promise.
            None => unsafe { self.portable.enqueue(stream, step, workspace) },
        }
    }
}
