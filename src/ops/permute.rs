//! Sorting tokens by expert.

use super::batch::FLOATS;
use super::{MAX_SIZE, check_dtype, check_sizes, check_slots};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result, View, ViewMut};

/// Copies each token's row once for each of its `top_k` slots, sorted by expert and then by slot.
/// Slot `token * top_k + j` is the token's `j`th choice.
///
/// Each expert's rows are padded with zeros to a multiple of `block_m`. Rows after the last expert's
/// are left untouched. A slot whose id is outside `0..experts` is dropped. The padded offsets and
/// sizes are a grouped GEMM's [`GroupRows::Spans`](crate::ops::GroupRows::Spans), at any `block_m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Permute {
    pub(crate) sort: Sort,
    pub(crate) hidden: usize,
    pub(crate) dtype: DType,
}

impl Permute {
    /// The rows are BF16, and `block_m` is 64.
    pub fn new(tokens: usize, top_k: usize, experts: usize, hidden: usize) -> Self {
        let sort = Sort { tokens, top_k, experts, first_expert: 0, block_m: 64 };
        Self { sort, hidden, dtype: DType::Bf16 }
    }

    /// The type of the rows: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`].
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// The multiple that each expert's rows are padded to. With 1 there is no padding.
    #[must_use]
    pub fn block_m(mut self, block_m: usize) -> Self {
        self.sort.block_m = block_m;
        self
    }

    /// Subtracts this from every id, for a shard that holds `first..first + experts`.
    #[must_use]
    pub fn first_expert(mut self, first: usize) -> Self {
        self.sort.first_expert = first;
        self
    }

    /// The rows of the output: the most that any routing can need.
    pub fn capacity(&self) -> usize {
        self.sort.capacity()
    }
}

/// The five contiguous outputs of a [`Permute`], apart from `rows`, which may have any row stride.
/// Every other output is optional, and is a method of [`PermuteArgs`].
#[derive(Debug)]
pub struct Permuted<'a> {
    /// The sorted rows: `[capacity, hidden]`.
    pub rows: ViewMut<'a>,
    /// Each expert's first row: [`DType::I32`], `[experts]`.
    pub padded_offsets: ViewMut<'a>,
    /// Each expert's rows, padding included: [`DType::I32`], `[experts]`.
    pub padded_sizes: ViewMut<'a>,
    /// The number of slots before each expert's, then their total: [`DType::I64`], `[experts + 1]`.
    pub offsets: ViewMut<'a>,
    /// Each slot's row, or -1 if it was dropped: [`DType::I32`], `[tokens * top_k]`.
    pub slot_rows: ViewMut<'a>,
}

/// The operands of a [`Permute`].
#[derive(Debug)]
pub struct PermuteArgs<'a> {
    hidden_states: View<'a>,
    ids: View<'a>,
    out: Permuted<'a>,
    row_slots: Option<ViewMut<'a>>,
    row_experts: Option<ViewMut<'a>>,
}

impl<'a> PermuteArgs<'a> {
    /// `hidden_states` is `[tokens, hidden]`, with any row stride. `ids` is contiguous,
    /// [`DType::I32`] or [`DType::I64`], `[tokens, top_k]`.
    pub fn new(hidden_states: View<'a>, ids: View<'a>, out: Permuted<'a>) -> Self {
        Self { hidden_states, ids, out, row_slots: None, row_experts: None }
    }

    /// Also writes each row's slot, or -1 if it has none: [`DType::I32`], `[capacity]`.
    #[must_use]
    pub fn row_slots(self, out: ViewMut<'a>) -> Self {
        Self { row_slots: Some(out), ..self }
    }

    /// Also writes each row's expert, or -1 if it has no slot: [`DType::I32`], `[capacity]`. These
    /// are [`GroupRows::RowIds`](crate::ops::GroupRows::RowIds).
    #[must_use]
    pub fn row_experts(self, out: ViewMut<'a>) -> Self {
        Self { row_experts: Some(out), ..self }
    }
}

/// The stable counting sort of the slots: all of a [`Permute`] but the copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sort {
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    pub first_expert: usize,
    pub block_m: usize,
}

/// Contiguous operands, named as in [`Permuted`] and [`PermuteArgs`].
pub(crate) struct BoundSort {
    pub ids: Operand,
    pub padded_offsets: Operand,
    pub padded_sizes: Operand,
    pub offsets: Operand,
    pub slot_rows: Operand,
    pub row_slots: Option<Operand>,
    pub row_experts: Option<Operand>,
}

pub(crate) struct BoundPermute {
    pub sort: BoundSort,
    pub hidden_states: Operand,
    pub rows: Operand,
}

impl Sort {
    pub fn slots(&self) -> usize {
        self.tokens.saturating_mul(self.top_k)
    }

    /// Each expert's first slot takes a block, and so does every `block_m`th of the rest.
    pub fn capacity(&self) -> usize {
        let (used, block_m) = (self.experts.min(self.slots()), self.block_m.max(1));
        (used + (self.slots() - used) / block_m).saturating_mul(block_m)
    }

    fn validate(&self, op: &'static str) -> Result<()> {
        let Self { tokens, top_k, experts, first_expert, block_m } = *self;
        check_slots(op, tokens, top_k)?;
        check_sizes(op, &[("experts", experts), ("first_expert", first_expert)])?;
        require!((1..=MAX_SIZE).contains(&block_m), op, "block_m", "be in 1..={MAX_SIZE}", block_m);
        check_sizes(op, &[("capacity", self.capacity())])
    }
}

impl Op for Permute {
    const NAME: &'static str = "permute";
    type Args<'a> = PermuteArgs<'a>;
}

impl Checked for Permute {
    type Bound = BoundPermute;

    fn validate(&self) -> Result<()> {
        self.sort.validate(Self::NAME)?;
        check_sizes(Self::NAME, &[("hidden", self.hidden)])?;
        check_dtype(Self::NAME, "dtype", self.dtype, FLOATS)
    }

    fn bind(&self, args: PermuteArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundPermute> {
        let Self { sort: Sort { tokens, top_k, experts, .. }, hidden, dtype } = *self;
        let (out, capacity) = (args.out, self.capacity());
        let hidden_states =
            binder.matrix("hidden_states", args.hidden_states, dtype, &[tokens, hidden])?;
        let ids = binder.integers("ids", args.ids, &[tokens, top_k])?;
        let rows = binder.matrix("rows", out.rows.0, dtype, &[capacity, hidden])?;
        let offsets =
            binder.write("offsets", out.offsets, Expected::dense(DType::I64, &[experts + 1]))?;
        let mut index = |name: &'static str, view: ViewMut<'_>, len| {
            binder.write(name, view, Expected::dense(DType::I32, &[len]))
        };
        let sort = BoundSort {
            ids,
            offsets,
            padded_offsets: index("padded_offsets", out.padded_offsets, experts)?,
            padded_sizes: index("padded_sizes", out.padded_sizes, experts)?,
            slot_rows: index("slot_rows", out.slot_rows, self.sort.slots())?,
            row_slots: args.row_slots.map(|v| index("row_slots", v, capacity)).transpose()?,
            row_experts: args.row_experts.map(|v| index("row_experts", v, capacity)).transpose()?,
        };
        Ok(BoundPermute { sort, hidden_states, rows })
    }
}
