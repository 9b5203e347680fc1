//! One run of a layer, and what a candidate has to implement.

use super::parts::Buffer;
use super::timeline::Timeline;
use crate::ops::layer::BoundLayer;
use crate::tensor::Operand;
use crate::{Op, Plan, Result, Stream, View, ViewMut};

/// A planned candidate. It queues the whole layer, and returns the ids by which it routes.
pub(crate) type LayerKernel = Box<dyn Fn(&Run<'_>) -> Result<Operand> + Send + Sync>;

/// Turns the operands and the buffers back into views, for the plans of the layer's parts. Each
/// part is given buffers to write that it is not given to read.
pub(crate) struct Run<'a> {
    pub stream: &'a Stream,
    pub args: &'a BoundLayer,
    pub workspace: usize,
    pub timeline: Timeline<'a>,
    for_parts: Buffer,
}

impl<'a> Run<'a> {
    /// # Safety
    /// `workspace` holds every buffer that this is used with, and `args` were bound on `stream`
    /// for the planned layer.
    pub(super) unsafe fn new(
        stream: &'a Stream,
        args: &'a BoundLayer,
        workspace: usize,
        for_parts: Buffer,
    ) -> Self {
        Self { stream, args, workspace, timeline: Timeline::new(stream), for_parts }
    }

    pub fn view(&self, operand: &Operand) -> View<'a> {
        View { operand: *operand, device: self.stream.device(), allocation: None }
    }

    pub fn at(&self, buffer: &Buffer) -> Operand {
        let mut operand = buffer.0;
        operand.address += self.workspace;
        operand
    }

    pub fn read(&self, buffer: &Buffer) -> View<'a> {
        self.view(&self.at(buffer))
    }

    pub fn write(&self, buffer: &Buffer) -> ViewMut<'a> {
        ViewMut(self.read(buffer))
    }

    pub fn part<O: Op>(&self, plan: &Plan<O>, args: O::Args<'_>) -> Result<()> {
        plan.run(self.stream, args, self.write(&self.for_parts))
    }
}
