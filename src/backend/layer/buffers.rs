//! The layer's intermediate tensors, as places in its workspace.

use crate::backend::WorkspaceLayout;
use crate::ops::MoeLayer;
use crate::tensor::Operand;
use crate::{DType, Op, Plan, Result, Stream, View, ViewMut};

/// A dense tensor whose address is an offset into the workspace.
#[derive(Clone, Copy)]
pub(crate) struct Buffer(Operand);

impl Buffer {
    pub fn reserve(layout: &mut WorkspaceLayout, dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut operand = Operand::dense(MoeLayer::NAME, 0, dtype, shape)?;
        operand.address = layout.reserve(operand.bytes());
        Ok(Self(operand))
    }

    /// The start of the same memory, which has room for the new tensor.
    pub fn reused_as(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let reused = Operand::dense(MoeLayer::NAME, self.0.address, dtype, shape)?;
        assert!(reused.bytes() <= self.bytes());
        Ok(Self(reused))
    }

    /// The same for the second half of its bytes.
    #[cfg(feature = "cuda")]
    pub fn second_half_as(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let half = self.bytes() / 2;
        Self(Operand::dense(MoeLayer::NAME, self.0.address + half, DType::U8, &[half])?)
            .reused_as(dtype, shape)
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }

    pub fn row_bytes(&self) -> usize {
        self.0.dtype.bytes(self.0.shape()[1..].iter().product())
    }
}

/// Turns one run's operands and buffers back into views, for the plans of its parts. Each part is
/// given buffers to write that it is not given to read.
pub(crate) struct Scratch<'a> {
    pub stream: &'a Stream,
    pub workspace: usize,
    for_parts: Buffer,
}

impl<'a> Scratch<'a> {
    /// # Safety
    /// `workspace` holds every buffer that this is used with, and every operand was bound on
    /// `stream` for this run.
    pub unsafe fn new(stream: &'a Stream, workspace: usize, for_parts: Buffer) -> Self {
        Self { stream, workspace, for_parts }
    }

    pub fn operand(&self, operand: &Operand) -> View<'a> {
        View { operand: *operand, device: self.stream.device(), allocation: None }
    }

    pub fn read(&self, buffer: &Buffer) -> View<'a> {
        let mut view = self.operand(&buffer.0);
        view.operand.address += self.workspace;
        view
    }

    pub fn write(&self, buffer: &Buffer) -> ViewMut<'a> {
        ViewMut(self.read(buffer))
    }

    pub fn run<O: Op>(&self, plan: &Plan<O>, args: O::Args<'_>) -> Result<()> {
        plan.run(self.stream, args, self.write(&self.for_parts))
    }
}
