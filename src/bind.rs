//! Turning views into checked operands.

use std::fmt::Display;
use std::sync::Arc;

use crate::error::require;
use crate::tensor::Operand;
use crate::{DType, Result, Stream, View, ViewMut};

/// The arrangement in memory that a kernel needs of an operand.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout {
    /// Any strides.
    Strided,
    /// Row-major with no gaps.
    Dense,
    /// The last axis has stride 1, and every row starts on a multiple of this many bytes.
    Rows { alignment: usize },
}

/// What an op expects of one operand.
#[derive(Clone, Copy)]
pub(crate) struct Expected<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub layout: Layout,
}

impl<'a> Expected<'a> {
    pub fn strided(dtype: DType, shape: &'a [usize]) -> Self {
        Self { dtype, shape, layout: Layout::Strided }
    }

    pub fn dense(dtype: DType, shape: &'a [usize]) -> Self {
        Self { dtype, shape, layout: Layout::Dense }
    }

    pub fn rows(dtype: DType, shape: &'a [usize], alignment: usize) -> Self {
        Self { dtype, shape, layout: Layout::Rows { alignment } }
    }
}

/// Checks the operands of one call on one stream.
pub(crate) struct Binder<'a> {
    pub op: &'static str,
    stream: &'a Stream,
}

impl<'a> Binder<'a> {
    pub fn new(op: &'static str, stream: &'a Stream) -> Self {
        Self { op, stream }
    }

    pub fn read(
        &mut self,
        name: impl Display + Copy,
        mut view: View<'_>,
        expected: Expected<'_>,
    ) -> Result<Operand> {
        self.check(name, &mut view, expected)?;
        Ok(view.operand)
    }

    /// Makes `view.operand` a checked one where it is, since copies are most of a run's host time.
    pub fn check(
        &mut self,
        name: impl Display + Copy,
        view: &mut View<'_>,
        expected: Expected<'_>,
    ) -> Result<()> {
        let Expected { dtype, shape, layout } = expected;
        require!(view.dtype() == dtype, self.op, name, "have type {dtype:?}", view.dtype());
        require!(view.shape() == shape, self.op, name, "have shape {shape:?}", view.shape());
        self.admit(name, view)?;
        match layout {
            Layout::Strided => {}
            Layout::Dense => {
                require!(view.operand.is_dense(), self.op, name, "be contiguous", view);
                view.operand.normalize_strides(1);
            }
            Layout::Rows { alignment } => {
                let row_elements = (8 * alignment / dtype.bits()).max(1);
                view.operand.normalize_strides(row_elements);
                if !view.operand.is_empty() {
                    self.check_rows(name, &view.operand, alignment, row_elements)?;
                }
            }
        }
        Ok(())
    }

    pub fn write(
        &mut self,
        name: impl Display + Copy,
        view: ViewMut<'_>,
        expected: Expected<'_>,
    ) -> Result<Operand> {
        self.read(name, view.0, expected)
    }

    /// Checks a view of any type and shape that is to be treated as one run of bytes.
    pub fn whole_bytes(&mut self, name: &'static str, view: View<'_>) -> Result<Operand> {
        let operand = self.read(name, view, Expected::dense(view.dtype(), view.shape()))?;
        let whole = (operand.len() * operand.dtype.bits()).is_multiple_of(8);
        require!(whole, self.op, name, "end on a whole byte", view);
        Ok(operand)
    }

    /// Checks that this stream may use the view's memory, and lets a capture keep it alive.
    pub fn admit(&mut self, name: impl Display, view: &View<'_>) -> Result<()> {
        let device = self.stream.device().id();
        require!(view.device.id() == device, self.op, name, "be on {device}", view);
        let Some(allocation) = view.allocation else { return Ok(()) };
        let ours =
            allocation.stream.as_ref().is_none_or(|own| Arc::ptr_eq(own, &self.stream.handle));
        let seen = format_args!("a tensor of another stream");
        require!(ours, self.op, name, "belong to this stream or be frozen", seen);
        if let Some(captured) = self.stream.captured.borrow_mut().as_mut() {
            captured.push(Arc::clone(allocation));
        }
        Ok(())
    }

    fn check_rows(
        &self,
        name: impl Display,
        operand: &Operand,
        alignment: usize,
        row_elements: usize,
    ) -> Result<()> {
        let Some((&last, outer)) = operand.strides().split_last() else { return Ok(()) };
        let strides = format_args!("strides {:?}", operand.strides());
        require!(last == 1, self.op, name, "have stride 1 along its last axis", strides);
        require!(operand.is_disjoint(), self.op, name, "have rows that do not overlap", strides);
        let apart = outer.iter().all(|stride| stride.is_multiple_of(row_elements));
        require!(apart, self.op, name, "have rows a multiple of {alignment} bytes apart", strides);
        let aligned = operand.address.is_multiple_of(alignment);
        require!(aligned, self.op, name, "be aligned to {alignment} bytes", operand.as_ptr::<u8>());
        Ok(())
    }
}
