//! What the row-wise ops share: a batch of matrices, counts of valid rows, and per-expert biases.

use super::{check_dtype, check_sizes};
use crate::bind::{Binder, Expected};
use crate::tensor::Operand;
use crate::{DType, Result, View};

pub(crate) const FLOATS: &[DType] = &[DType::Bf16, DType::F16, DType::F32];

/// `[matrices, rows, columns]`, or `[rows, columns]` if there is no batch axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Batch {
    pub matrices: Option<usize>,
    pub rows: usize,
    pub columns: usize,
}

impl Batch {
    pub fn new(rows: usize, columns: usize) -> Self {
        Self { matrices: None, rows, columns }
    }

    pub fn count(self) -> usize {
        self.matrices.unwrap_or(1)
    }

    pub fn shape(self) -> [usize; 3] {
        [self.count(), self.rows, self.columns]
    }

    /// The part of a three-axis shape that the caller's tensors have.
    pub fn given(self, shape: &[usize; 3]) -> &[usize] {
        &shape[usize::from(self.matrices.is_none())..]
    }

    pub fn validate(self, op: &'static str) -> Result<()> {
        check_sizes(op, &[("batch", self.count()), ("rows", self.rows), ("columns", self.columns)])
    }

    /// The result has three axes.
    pub fn bind(
        self,
        name: &'static str,
        view: View<'_>,
        dtype: DType,
        binder: &mut Binder<'_>,
    ) -> Result<Operand> {
        Ok(binder.matrix(name, view, dtype, self.given(&self.shape()))?.with_rank(3))
    }

    pub fn bind_counts(
        self,
        counts: Option<View<'_>>,
        binder: &mut Binder<'_>,
    ) -> Result<Option<Operand>> {
        counts.map(|counts| binder.integers("valid_rows", counts, &[self.count()])).transpose()
    }
}

impl Binder<'_> {
    /// Rows of adjacent elements, at any distance from each other.
    pub(crate) fn matrix(
        &mut self,
        name: &'static str,
        view: View<'_>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Operand> {
        self.read(name, view, Expected::rows(dtype, shape, dtype.bytes(1)))
    }

    /// A [`Binder::matrix`] of any of the [`FLOATS`].
    pub(crate) fn floats(
        &mut self,
        name: &'static str,
        view: View<'_>,
        shape: &[usize],
    ) -> Result<Operand> {
        check_dtype(self.op, name, view.dtype(), FLOATS)?;
        self.matrix(name, view, view.dtype(), shape)
    }

    /// Contiguous ids or counts of either width.
    pub(crate) fn integers(
        &mut self,
        name: &'static str,
        view: View<'_>,
        shape: &[usize],
    ) -> Result<Operand> {
        check_dtype(self.op, name, view.dtype(), &[DType::I32, DType::I64])?;
        self.read(name, view, Expected::dense(view.dtype(), shape))
    }

    /// One row of `columns` for each of any number of experts.
    pub(crate) fn bias(
        &mut self,
        name: &'static str,
        view: View<'_>,
        columns: usize,
    ) -> Result<Operand> {
        let experts = view.shape().first().copied().unwrap_or(1);
        check_sizes(self.op, &[(name, experts)])?;
        self.floats(name, view, &[experts, columns])
    }
}
