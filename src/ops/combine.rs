//! Bringing the experts' results back to their tokens.

use super::batch::FLOATS;
use super::{check_dtype, check_sizes, check_slots};
use crate::bind::{Binder, Expected};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result, View, ViewMut};

/// The weighted inverse of [`Permute`](crate::ops::Permute):
/// `out[t] = sum over j of weights[t, j] * rows[slot_rows[t * top_k + j]]`.
///
/// The sum runs in FP32, in slot order, and is rounded once. A slot whose row is outside
/// `0..capacity` is left out, whatever its weight; a token with no slot left gets zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Combine {
    pub(crate) tokens: usize,
    pub(crate) top_k: usize,
    pub(crate) capacity: usize,
    pub(crate) hidden: usize,
    pub(crate) dtype: DType,
    output: Option<DType>,
}

impl Combine {
    /// `capacity` is the number of sorted rows. They and the output are BF16.
    pub fn new(tokens: usize, top_k: usize, capacity: usize, hidden: usize) -> Self {
        Self { tokens, top_k, capacity, hidden, dtype: DType::Bf16, output: None }
    }

    /// The type of `rows` and `out`: [`DType::Bf16`], [`DType::F16`] or [`DType::F32`].
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Gives `out` another of those types.
    #[must_use]
    pub fn output(self, output: DType) -> Self {
        Self { output: Some(output), ..self }
    }
}

/// The operands of a [`Combine`].
#[derive(Debug)]
pub struct CombineArgs<'a> {
    rows: View<'a>,
    slot_rows: View<'a>,
    weights: View<'a>,
    out: ViewMut<'a>,
    bias: Option<[View<'a>; 2]>,
    addend: Option<View<'a>>,
    addend_weights: Option<View<'a>>,
}

impl<'a> CombineArgs<'a> {
    /// `rows` is `[capacity, hidden]` and `out` is `[tokens, hidden]`, with any row strides.
    /// `slot_rows` is [`DType::I32`], `[tokens * top_k]`, and `weights` is [`DType::F32`],
    /// `[tokens, top_k]`; both are contiguous.
    pub fn new(rows: View<'a>, slot_rows: View<'a>, weights: View<'a>, out: ViewMut<'a>) -> Self {
        Self { rows, slot_rows, weights, out, bias: None, addend: None, addend_weights: None }
    }

    /// Adds its expert's bias to each row before weighting it. `bias` is `[experts, hidden]`, of any
    /// float type, and `row_experts` is [`DType::I32`], `[capacity]`. A row whose id is out of range
    /// gets none.
    #[must_use]
    pub fn bias(self, bias: View<'a>, row_experts: View<'a>) -> Self {
        Self { bias: Some([bias, row_experts]), ..self }
    }

    /// Adds `[tokens, hidden]` values of `rows`'s type after the last slot: a shared expert's output.
    #[must_use]
    pub fn addend(self, addend: View<'a>) -> Self {
        Self { addend: Some(addend), ..self }
    }

    /// Multiplies each row of the addend by its value of these: FP32, `[tokens, 1]`.
    pub(crate) fn addend_weights(self, addend_weights: Option<View<'a>>) -> Self {
        Self { addend_weights, ..self }
    }
}

pub(crate) struct BoundCombine {
    pub rows: Operand,
    pub slot_rows: Operand,
    pub weights: Operand,
    pub out: Operand,
    /// The bias, then each row's expert.
    pub bias: Option<[Operand; 2]>,
    pub addend: Option<Operand>,
    pub addend_weights: Option<Operand>,
}

impl Op for Combine {
    const NAME: &'static str = "combine";
    type Args<'a> = CombineArgs<'a>;
}

impl Checked for Combine {
    type Bound = BoundCombine;

    fn validate(&self) -> Result<()> {
        check_slots(Self::NAME, self.tokens, self.top_k)?;
        check_sizes(Self::NAME, &[("capacity", self.capacity), ("hidden", self.hidden)])?;
        check_dtype(Self::NAME, "dtype", self.dtype, FLOATS)?;
        check_dtype(Self::NAME, "output", self.output.unwrap_or(self.dtype), FLOATS)
    }

    fn bind(&self, args: CombineArgs<'_>, binder: &mut Binder<'_>) -> Result<BoundCombine> {
        let Self { tokens, top_k, capacity, hidden, dtype, output } = *self;
        let (slots, choices, states) = ([tokens * top_k], [tokens, top_k], [tokens, hidden]);
        let rows = binder.matrix("rows", args.rows, dtype, &[capacity, hidden])?;
        let slot_rows =
            binder.read("slot_rows", args.slot_rows, Expected::dense(DType::I32, &slots))?;
        let weights =
            binder.read("weights", args.weights, Expected::dense(DType::F32, &choices))?;
        let out = binder.matrix("out", args.out.0, output.unwrap_or(dtype), &states)?;
        let bind_bias = |[bias, ids]: [View<'_>; 2]| -> Result<_> {
            let ids = binder.read("row_experts", ids, Expected::dense(DType::I32, &[capacity]))?;
            Ok([binder.bias("bias", bias, hidden)?, ids])
        };
        let bias = args.bias.map(bind_bias).transpose()?;
        let addend = args.addend.map(|v| binder.matrix("addend", v, dtype, &states)).transpose()?;
        let bind_weights =
            |view| binder.read("addend_weights", view, Expected::dense(DType::F32, &[tokens, 1]));
        let addend_weights = args.addend_weights.map(bind_weights).transpose()?;
        Ok(BoundCombine { rows, slot_rows, weights, out, bias, addend, addend_weights })
    }
}
