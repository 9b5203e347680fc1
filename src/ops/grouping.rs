//! How an M-grouped GEMM learns which rows belong to which expert.

use super::{MAX_SIZE, check_sizes};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::tensor::Operand;
use crate::{DType, Result, View};

/// With [`Grouping::RowIds`], rows of no group are zeroed in blocks of this many that hold others.
pub(crate) const PADDING_BLOCK: usize = 128;

/// The way that rows are assigned to groups. The assignment itself is a [`GroupRows`], in device
/// memory. No form needs its groups aligned to a tile, and rows of no group are left untouched
/// unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Grouping {
    /// One matrix of `m` rows, with a group id for each row: DeepGEMM's contiguous layout. Long
    /// runs of one id are fast, and any order is right.
    ///
    /// A row whose id is outside `0..groups` belongs to no group. It is zeroed if its aligned block
    /// of 128 rows holds a row that does belong to one.
    RowIds,
    /// One matrix of `m` rows, with a first row and a row count for each group: what permute makes.
    Spans,
    /// One matrix of `m` rows, with the end of each group. A group starts at the previous end,
    /// rounded up to a multiple of the given alignment.
    PrefixSums(usize),
    /// One matrix of `m` rows for each group, with the count of its leading rows that are in use.
    Masked,
}

/// The contiguous [`DType::I32`] vectors that go with a [`Grouping`] of the same name. Spans and
/// counts are cut to the rows that exist; a row in two spans gets a mix of their results.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum GroupRows<'a> {
    /// The group of each row: `[m]`.
    RowIds(View<'a>),
    /// The first row of each group, then the number of its rows: `[groups]` each.
    Spans(View<'a>, View<'a>),
    /// One past the last row of each group: `[groups]`.
    PrefixSums(View<'a>),
    /// The number of rows in use in each group: `[groups]`.
    Masked(View<'a>),
}

/// A checked [`GroupRows`], with the sizes that bound its values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BoundGroups {
    pub grouping: Grouping,
    pub groups: usize,
    pub m: usize,
    /// The ids, the first rows, the ends or the counts.
    pub first: Operand,
    /// The counts of [`Grouping::Spans`]; otherwise the same as `first`.
    pub second: Operand,
}

impl Grouping {
    pub(crate) fn validate(self, op: &'static str, groups: usize, m: usize) -> Result<()> {
        check_sizes(op, &[("groups", groups), ("m", m)])?;
        if let Self::PrefixSums(alignment) = self {
            let valid = (1..=MAX_SIZE).contains(&alignment);
            require!(valid, op, "grouping", "have an alignment in 1..={MAX_SIZE}", alignment);
        }
        Ok(())
    }

    /// For an op that may also be dense.
    pub(crate) fn bind_optional(
        planned: Option<Self>,
        given: Option<GroupRows<'_>>,
        groups: usize,
        m: usize,
        binder: &mut Binder<'_>,
    ) -> Result<Option<BoundGroups>> {
        match (planned, given) {
            (None, None) => Ok(None),
            (Some(planned), Some(given)) => planned.bind(given, groups, m, binder).map(Some),
            _ => {
                let rule = format_args!("match the planned grouping, {planned:?}");
                Err(crate::Error::invalid(binder.op, "rows", rule, given))
            }
        }
    }

    pub(crate) fn bind(
        self,
        given: GroupRows<'_>,
        groups: usize,
        m: usize,
        binder: &mut Binder<'_>,
    ) -> Result<BoundGroups> {
        let (len, first, second) = match (self, given) {
            (Self::RowIds, GroupRows::RowIds(ids)) => (m, ids, ids),
            (Self::Spans, GroupRows::Spans(starts, counts)) => (groups, starts, counts),
            (Self::PrefixSums(_), GroupRows::PrefixSums(ends)) => (groups, ends, ends),
            (Self::Masked, GroupRows::Masked(counts)) => (groups, counts, counts),
            _ => {
                let rule = format_args!("match the planned grouping, {self:?}");
                return Err(crate::Error::invalid(binder.op, "rows", rule, given));
            }
        };
        let shape = [len];
        let mut read = |view| binder.read("rows", view, Expected::dense(DType::I32, &shape));
        Ok(BoundGroups { grouping: self, groups, m, first: read(first)?, second: read(second)? })
    }
}
