//! Packing tokens for an all-to-all exchange of fixed size.

use super::batch::FLOATS;
use super::{check_dtype, check_sizes, check_slots};
use crate::bind::{Binder, Expected};
use crate::error::require;
use crate::format::{Fp8, Fp8Operand, Fp8Scales, ScaleBlock};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result, View, ViewMut};

/// The sending side of expert parallelism with a fixed capacity. Each rank has `capacity` rows, and
/// the tokens that chose any of its experts fill them in order, once each.
///
/// A row holds the token as [`Quantize`](crate::ops::Quantize) gives it with [`ScaleBlock::Row`],
/// and its routes. The rank passes both to a [`MoeLayer`](crate::ops::MoeLayer), and sends the
/// results back to a [`Combine`](crate::ops::Combine). A token that finds a rank's rows full is not
/// sent there. That combine then makes its output NaN, and [`Dispatched::most_rows`] shows it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dispatch {
    pub(crate) tokens: usize,
    pub(crate) top_k: usize,
    pub(crate) experts: usize,
    pub(crate) hidden: usize,
    pub(crate) ranks: usize,
    pub(crate) capacity: usize,
    pub(crate) scales: Fp8Scales,
    dtype: DType,
}

impl Dispatch {
    /// `hidden` is a multiple of 16. The hidden states are BF16, and the scales are
    /// [`Fp8Scales::F32`].
    pub fn new(
        tokens: usize,
        top_k: usize,
        experts: usize,
        hidden: usize,
        ranks: usize,
        capacity: usize,
    ) -> Self {
        let (scales, dtype) = (Fp8Scales::F32, DType::Bf16);
        Self { tokens, top_k, experts, hidden, ranks, capacity, scales, dtype }
    }

    /// The type of the hidden states: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`].
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// The values that a scale may take.
    #[must_use]
    pub fn scales(self, scales: Fp8Scales) -> Self {
        Self { scales, ..self }
    }
}

/// What a [`Dispatch`] writes. The first three have `ranks * capacity` rows with any row strides, so
/// that they can be columns of one buffer. The others are contiguous.
#[derive(Debug)]
#[non_exhaustive]
pub struct Dispatched<T> {
    /// `[rows, hidden]`, with rows aligned to 16 bytes. Those that are not in use are not written.
    pub rows: Fp8<T>,
    /// [`DType::I32`], `[rows, top_k]`. It is -1 for other ranks' experts and in rows not in use.
    pub ids: T,
    /// [`DType::F32`], `[rows, top_k]`. It is 0 where the id is -1.
    pub weights: T,
    /// For the combine: [`DType::I32`], `[tokens * top_k]`. Only a token's first slot for each rank
    /// has a row.
    pub slot_rows: T,
    /// For the combine: [`DType::F32`], `[tokens, top_k]`. It is 1, or NaN if the rank was full.
    pub slot_weights: T,
    /// [`DType::I32`], `[ranks]`. Each entry is raised to the rows that its rank needed, and is never
    /// lowered, so that one look covers many runs.
    pub most_rows: T,
}

impl<T> Dispatched<T> {
    /// Groups the outputs.
    pub fn new(
        rows: Fp8<T>,
        ids: T,
        weights: T,
        slot_rows: T,
        slot_weights: T,
        most_rows: T,
    ) -> Self {
        Self { rows, ids, weights, slot_rows, slot_weights, most_rows }
    }
}

/// The operands of a [`Dispatch`].
#[derive(Debug)]
pub struct DispatchArgs<'a> {
    hidden_states: View<'a>,
    ids: View<'a>,
    weights: View<'a>,
    owners: View<'a>,
    out: Dispatched<ViewMut<'a>>,
}

impl<'a> DispatchArgs<'a> {
    /// `hidden_states` is `[tokens, hidden]`, with any row stride. The other inputs are contiguous:
    /// `ids` is [`DType::I32`] or [`DType::I64`] and `weights` is [`DType::F32`], both
    /// `[tokens, top_k]`, and `owners` is each expert's rank, [`DType::I32`], `[experts]`. A slot
    /// whose id or rank is out of range is dropped.
    pub fn new(
        hidden_states: View<'a>,
        ids: View<'a>,
        weights: View<'a>,
        owners: View<'a>,
        out: Dispatched<ViewMut<'a>>,
    ) -> Self {
        Self { hidden_states, ids, weights, owners, out }
    }
}

pub(crate) struct BoundDispatch {
    pub hidden_states: Operand,
    pub ids: Operand,
    pub weights: Operand,
    pub owners: Operand,
    pub out: Dispatched<Operand>,
}

impl Op for Dispatch {
    const NAME: &'static str = "dispatch";
    type Args<'a> = DispatchArgs<'a>;
}

impl Checked for Dispatch {
    type Bound = BoundDispatch;

    fn validate(&self) -> Result<()> {
        const OP: &str = Dispatch::NAME;
        const MAX_RANKS: usize = 1 << 20;
        let Self { tokens, top_k, experts, hidden, ranks, capacity, .. } = *self;
        check_slots(OP, tokens, top_k)?;
        require!((1..=MAX_RANKS).contains(&ranks), OP, "ranks", "be in 1..={MAX_RANKS}", ranks);
        require!(capacity > 0, OP, "capacity", "be at least 1", capacity);
        require!(hidden.is_multiple_of(16), OP, "hidden", "be a multiple of 16", hidden);
        let slots = ranks.saturating_mul(capacity).saturating_mul(top_k.max(1));
        check_sizes(OP, &[("experts", experts), ("hidden", hidden)])?;
        check_sizes(OP, &[("ranks * capacity * top_k", slots)])?;
        check_dtype(OP, "dtype", self.dtype, FLOATS)
    }

    fn bind(&self, args: DispatchArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundDispatch> {
        use DType::{E4M3, F32, I32};
        let Self { tokens, top_k, experts, hidden, ranks, capacity, dtype, .. } = *self;
        let (choices, rows, out) = ([tokens, top_k], ranks * capacity, args.out);
        let hidden_states =
            binder.matrix("hidden_states", args.hidden_states, dtype, &[tokens, hidden])?;
        let ids = binder.integers("ids", args.ids, &choices)?;
        let weights = binder.read("weights", args.weights, Expected::dense(F32, &choices))?;
        let owners = binder.read("owners", args.owners, Expected::dense(I32, &[experts]))?;

        let (fp8, shape) =
            (Fp8::new(out.rows.codes.0, out.rows.scales.0, out.rows.block), [rows, hidden]);
        let fp8: Fp8Operand =
            binder.read_fp8("out.rows", fp8, ScaleBlock::Row, Expected::rows(E4M3, &shape, 16))?;
        let out = Dispatched::new(
            fp8,
            binder.matrix("out.ids", out.ids.0, I32, &[rows, top_k])?,
            binder.matrix("out.weights", out.weights.0, F32, &[rows, top_k])?,
            binder.write("out.slot_rows", out.slot_rows, Expected::dense(I32, &[ids.len()]))?,
            binder.write("out.slot_weights", out.slot_weights, Expected::dense(F32, &choices))?,
            binder.write("out.most_rows", out.most_rows, Expected::dense(I32, &[ranks]))?,
        );
        Ok(BoundDispatch { hidden_states, ids, weights, owners, out })
    }
}
