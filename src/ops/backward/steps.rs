//! The memory-bound steps between the backward pass's GEMMs. Each backend has a kernel for each.
//!
//! They are not public. Their operands have been bound by the op that they are part of, or lie in its
//! workspace, so [`Operands::fit`] checks only that the sizes agree. Rows have a last stride of 1,
//! and vectors are contiguous. Kernels bound every index that they read.

use std::fmt;
use std::marker::PhantomData;

use crate::bind::Binder;
use crate::error::require;
use crate::format::{BLOCK, Fp8Operand, Fp8Scales};
use crate::ops::{Activation, Routing, Weight};
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{DType, Op, Result};

/// The operands of one step, which also give its sizes.
pub(crate) trait Operands: 'static {
    const NAME: &'static str;

    fn fit(&self) -> bool;
}

/// The op that runs on these operands, whatever their sizes.
pub(crate) struct Step<S>(PhantomData<fn(S)>);

impl<S> Default for Step<S> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<S> Clone for Step<S> {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl<S: Operands> fmt::Debug for Step<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(S::NAME)
    }
}

impl<S: Operands> Op for Step<S> {
    const NAME: &'static str = S::NAME;
    type Args<'a> = S;
}

impl<S: Operands> Checked for Step<S> {
    type Bound = S;

    fn validate(&self) -> Result<()> {
        Ok(())
    }

    fn bind(&self, args: <Self as Op>::Args<'_>, _: &mut Binder<'_>) -> Result<Self::Bound> {
        require!(args.fit(), S::NAME, "operands", "have sizes that agree", format_args!("others"));
        Ok(args)
    }
}

/// What the sort left, all [`DType::I32`]. See [`Permuted`](crate::ops::Permuted).
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub top_k: usize,
    pub slot_rows: Operand,
    pub row_slots: Operand,
    pub row_experts: Operand,
    /// Each expert's first row, and its number of rows with their padding.
    pub spans: [Operand; 2],
}

impl Order {
    pub fn slots(&self) -> usize {
        self.slot_rows.len()
    }

    pub fn rows(&self) -> usize {
        self.row_slots.len()
    }

    pub fn experts(&self) -> usize {
        self.spans[0].len()
    }

    fn fits(&self) -> bool {
        self.row_experts.len() == self.rows() && self.spans[1].len() == self.experts()
    }

    fn has_each_token(&self, matrix: &Operand) -> bool {
        matrix.shape()[0] * self.top_k == self.slots()
    }

    fn has_each_slot(&self, vector: &Option<Operand>) -> bool {
        vector.is_none_or(|vector| vector.dtype == DType::F32 && vector.len() == self.slots())
    }
}

/// Floats, seen in the order of the sorted rows. A row without a slot is zero, and is not read.
#[derive(Clone, Copy)]
pub(crate) struct Sorted {
    pub order: Order,
    pub floats: Operand,
    /// Whether `floats` has a row for each token, and is not sorted already.
    pub by_token: bool,
    /// A factor for each slot.
    pub weights: Option<Operand>,
}

impl Sorted {
    pub fn columns(&self) -> usize {
        self.floats.shape()[1]
    }

    fn fits(&self) -> bool {
        let Self { order, floats, by_token, weights } = self;
        let rows = match by_token {
            true => order.has_each_token(floats),
            false => floats.shape()[0] == order.rows(),
        };
        rows && order.fits() && order.has_each_slot(weights)
    }
}

/// Reads sorted rows once, and writes them in each form that a GEMM needs. A weighted value is first
/// rounded to the source's type. Blocks of 128 rows whose first row has no slot are passed over.
pub(crate) struct Gather {
    pub source: Sorted,
    pub scales: Fp8Scales,
    /// Contiguous, and of the source's type.
    pub floats: Option<Operand>,
    /// With 1x128 scales. Its last block of columns may be wider than the source's, and gets zeros.
    pub rows: Option<Fp8Operand>,
    /// Transposed, as a K-grouped GEMM takes it in the layout `Nt`. Spans are whole blocks of rows.
    pub columns: Option<Fp8Operand>,
}

/// Whether these are rows of whole runs of 16 codes, with as many blocks as `width` has.
fn holds_codes(codes: &Operand, width: usize) -> bool {
    let (&last, outer) = (&codes.shape()[codes.shape().len() - 1], codes.strides().split_last());
    let strides = outer.map_or(&[][..], |(_, outer)| outer);
    let aligned = strides.iter().chain([&last, &codes.address]).all(|n| n.is_multiple_of(16));
    codes.is_empty() || aligned && (width..=width.next_multiple_of(BLOCK)).contains(&last)
}

impl Operands for Gather {
    const NAME: &'static str = "backward_gather";

    fn fit(&self) -> bool {
        let (rows, width) = (self.source.order.rows(), self.source.columns());
        let floats = |out: Operand| {
            out.shape() == [rows, width] && out.dtype == self.source.floats.dtype && out.is_dense()
        };
        let by_row = |out: Fp8Operand| {
            out.codes.shape()[0] == rows
                && holds_codes(&out.codes, width)
                && out.scales.shape() == [rows, width.div_ceil(BLOCK)]
        };
        let by_column = |out: Fp8Operand| {
            out.codes.shape() == [width, rows]
                && out.codes.is_dense()
                && rows.is_multiple_of(BLOCK)
                && out.scales.shape() == [width, rows / BLOCK]
        };
        self.source.fits()
            && width.is_multiple_of(16)
            && self.floats.is_none_or(floats)
            && self.rows.is_none_or(by_row)
            && self.columns.is_none_or(by_column)
    }
}

/// Transposes weights of any format into block FP8. Block FP8 keeps its codes and scales. The others
/// get powers of two for scales, which keeps MX values exact unless a block spans more than 2^14.
pub(crate) struct TransposeWeight {
    /// As the layer binds routed experts' weights.
    pub weight: Weight<Operand>,
    /// `[experts, outputs, inputs]`.
    pub shape: [usize; 3],
    /// `[experts, inputs, outputs]`. Its last block of columns may be wider, and gets zeros.
    pub out: Fp8Operand,
}

impl Operands for TransposeWeight {
    const NAME: &'static str = "backward_transpose";

    fn fit(&self) -> bool {
        let [experts, outputs, inputs] = self.shape;
        self.out.codes.shape()[..2] == [experts, inputs]
            && inputs.is_multiple_of(16)
            && holds_codes(&self.out.codes, outputs)
            && self.out.scales.shape() == [experts, inputs.div_ceil(BLOCK), outputs.div_ceil(BLOCK)]
    }
}

/// The activation's backward pass for each slot, in place on contiguous BF16 rows.
pub(crate) struct ActivationGradient {
    pub order: Order,
    pub activation: Activation,
    /// The gate's and the up's: `[experts, intermediate]`.
    pub biases: Option<[Operand; 2]>,
    /// The routing weights, if they multiply the experts' results.
    pub weights: Option<Operand>,
    /// The gate and up values before their biases. They become their gradients, weight included.
    pub gate_up: Operand,
    /// The activations' gradient without the routing weight. With `keeps_activations`, it becomes
    /// the activations times that weight, from which the down projection's gradient is made.
    pub incoming: Operand,
    pub keeps_activations: bool,
    /// Gets each slot's product of `incoming` and its activations, or 0 if it was dropped.
    pub weights_gradient: Option<Operand>,
    /// Gets a 1 for each slot: the weight that is left for the combine to apply.
    pub ones: Option<Operand>,
}

impl Operands for ActivationGradient {
    const NAME: &'static str = "backward_activation";

    fn fit(&self) -> bool {
        let (order, width) = (&self.order, self.incoming.shape()[1]);
        let rows = |it: &Operand, width| {
            it.shape() == [order.rows(), width] && it.dtype == DType::Bf16 && it.is_dense()
        };
        order.fits()
            && width.is_multiple_of(16)
            && rows(&self.incoming, width)
            && rows(&self.gate_up, 2 * width)
            && self.biases.iter().flatten().all(|bias| bias.shape() == [order.experts(), width])
            && [self.weights, self.weights_gradient, self.ones]
                .iter()
                .all(|v| order.has_each_slot(v))
    }
}

/// For each slot, the product of its token's row and one other row. A dropped slot's is 0.
pub(crate) struct SlotProducts {
    pub order: Order,
    pub tokens: Operand,
    /// Sorted rows, whose products are written; or a row for each expert, whose products are added.
    pub others: Operand,
    pub by_expert: bool,
    pub out: Operand,
}

impl Operands for SlotProducts {
    const NAME: &'static str = "backward_products";

    fn fit(&self) -> bool {
        let order = &self.order;
        let others = if self.by_expert { order.experts() } else { order.rows() };
        order.fits()
            && order.has_each_token(&self.tokens)
            && self.others.shape() == [others, self.tokens.shape()[1]]
            && order.has_each_slot(&Some(self.out))
    }
}

/// Each row of `out` is a weighted sum of rows, in FP32. A row whose factor is 0 is not read.
pub(crate) struct SumRows {
    pub terms: Terms,
    /// Whether the sums are added to what `out` holds.
    pub accumulates: bool,
    pub out: Operand,
}

#[expect(clippy::large_enum_variant, reason = "it lives on the stack, for one call")]
pub(crate) enum Terms {
    /// `factors * rows`, where `factors` is FP32 with any strides, or else all ones.
    Product { factors: Option<Operand>, rows: Operand },
    /// The rows of each expert.
    ByExpert(Sorted),
}

impl Operands for SumRows {
    const NAME: &'static str = "backward_sum";

    fn fit(&self) -> bool {
        let out = self.out.shape();
        match &self.terms {
            Terms::Product { factors, rows } => {
                let shape = [out[0], rows.shape()[0]];
                rows.shape()[1] == out[1]
                    && factors.is_none_or(|it| it.dtype == DType::F32 && it.shape() == shape)
            }
            Terms::ByExpert(rows) => rows.fits() && out == [rows.order.experts(), rows.columns()],
        }
    }
}

/// From the gradient of a router's weights to that of its logits. All floats are FP32.
pub(crate) struct LogitsGradient {
    pub routing: Routing,
    /// `[tokens, top_k]`, like the next two.
    pub ids: Operand,
    /// Those experts' scores, as they are before they are renormalized and scaled.
    pub scores: Operand,
    pub weights_gradient: Operand,
    /// The scores of the ids from [`EveryId`]. A softmax that is not renormalized needs them, since it
    /// alone depends on experts that were not chosen.
    pub all: Option<Operand>,
    /// Contiguous `[tokens, experts]`.
    pub out: Operand,
}

impl Operands for LogitsGradient {
    const NAME: &'static str = "backward_logits";

    fn fit(&self) -> bool {
        let [tokens, experts] = [0, 1].map(|axis| self.out.shape()[axis]);
        self.ids.shape()[0] == tokens
            && [self.scores, self.weights_gradient].iter().all(|it| it.shape() == self.ids.shape())
            && self.all.is_none_or(|all| all.shape() == EveryId::shape(tokens, experts))
    }
}

/// Gives every token every expert's id, in runs that are short enough for any router to score.
pub(crate) struct EveryId {
    /// Contiguous [`DType::I32`] `[runs, tokens, length]`. The last run may go beyond the experts.
    pub out: Operand,
}

impl EveryId {
    pub fn shape(tokens: usize, experts: usize) -> [usize; 3] {
        let length = experts.clamp(1, 32);
        [experts.div_ceil(length), tokens, length]
    }
}

impl Operands for EveryId {
    const NAME: &'static str = "backward_ids";

    fn fit(&self) -> bool {
        self.out.dtype == DType::I32 && self.out.shape().len() == 3 && self.out.is_dense()
    }
}
