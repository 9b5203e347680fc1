//! Planning the parts of a layer, and laying out their memory.

use crate::backend::{Planning, WorkspaceLayout};
use crate::ops::MoeLayer;
use crate::tensor::Operand;
use crate::{DType, Op, Plan, PlanOptions, Result};

pub(crate) struct Parts<'a> {
    pub planning: &'a Planning<'a>,
    pub layout: WorkspaceLayout,
    /// The parts run one after another, so they share one workspace.
    workspace_bytes: usize,
}

impl<'a> Parts<'a> {
    pub(super) fn new(planning: &'a Planning<'a>) -> Self {
        Self { planning, layout: WorkspaceLayout::default(), workspace_bytes: 0 }
    }

    pub fn plan<O: Op>(&mut self, op: O) -> Result<Plan<O>> {
        let options = PlanOptions { kernel: None, ..self.planning.options.clone() };
        let plan = self.planning.device.plan_with(op, &options)?;
        self.workspace_bytes = self.workspace_bytes.max(plan.workspace_bytes());
        Ok(plan)
    }

    pub fn buffer(&mut self, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        let mut operand = Operand::dense(MoeLayer::NAME, 0, dtype, shape)?;
        operand.address = self.layout.reserve(operand.bytes());
        Ok(Buffer(operand))
    }

    /// Returns the workspace that the parts share, and the size of the layer's.
    pub(super) fn finish(mut self) -> Result<(Buffer, usize)> {
        Ok((self.buffer(DType::U8, &[self.workspace_bytes])?, self.layout.bytes()))
    }
}

/// A dense tensor whose address is an offset into the workspace.
#[derive(Clone, Copy)]
pub(crate) struct Buffer(pub(super) Operand);

impl Buffer {
    /// The same memory from byte `offset` on, which has room for the new tensor.
    pub fn reused_as(self, offset: usize, dtype: DType, shape: &[usize]) -> Result<Self> {
        let reused = Operand::dense(MoeLayer::NAME, self.0.address + offset, dtype, shape)?;
        assert!(offset + reused.bytes() <= self.bytes());
        Ok(Self(reused))
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }

    pub fn row_bytes(&self) -> usize {
        self.0.dtype.bytes(self.0.shape()[1..].iter().product())
    }
}
