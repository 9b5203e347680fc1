//! The block-FP8 GEMMs of the backward pass, and the buffers that they read.

use crate::backend::layer::experts::ExpertsShape;
use crate::backend::layer::parts::{Buffer, Parts};
use crate::backend::layer::run::Run;
use crate::format::{BLOCK, Fp8, Fp8Operand, ScaleBlock};
use crate::ops::backward::steps::{Order, Step, TransposeWeight};
use crate::ops::{
    GemmLayout, GroupRows, GroupedGemm, GroupedGemmArgs, Grouping, KGroupedGemm, KGroupedGemmArgs,
    Weight,
};
use crate::tensor::Operand;
use crate::{DType, Plan, Result, View, ViewMut};

/// The shared expert's weights, as those of a layer with one expert.
pub(super) fn stacked(weight: Weight<Operand>) -> Weight<Operand> {
    weight.map(|part| if part.shape().len() == 2 { part.with_rank(3) } else { *part })
}

/// Codes and scales in the workspace.
#[derive(Clone, Copy)]
pub(super) struct Quantized {
    buffers: Fp8<Buffer>,
    transposed_scales: bool,
}

impl Quantized {
    pub fn new(shape: &[usize], block: ScaleBlock, parts: &mut Parts<'_>) -> Result<Self> {
        let codes = parts.buffer(DType::E4M3, shape)?;
        let scales = parts.buffer(DType::F32, &block.scale_shape(shape))?;
        Ok(Self { buffers: Fp8::new(codes, scales, block), transposed_scales: false })
    }

    /// For a weight gradient. The scales of one block of `rows` are adjacent, as a GPU reads them.
    pub fn columns([rows, columns]: [usize; 2], parts: &mut Parts<'_>) -> Result<Self> {
        let codes = parts.buffer(DType::E4M3, &[columns, rows])?;
        let scales = parts.buffer(DType::F32, &[rows / BLOCK, columns])?;
        Ok(Self { buffers: Fp8::new(codes, scales, ScaleBlock::Row), transposed_scales: true })
    }

    pub fn at(&self, run: &Run<'_>) -> Result<Fp8Operand> {
        let (Fp8 { codes, block, .. }, mut scales) = (self.buffers, run.at(&self.buffers.scales));
        if self.transposed_scales {
            scales = scales.transpose(0, 1)?;
        }
        Ok(Fp8::new(run.at(&codes), scales, block))
    }

    /// The `index`th of `count` equal parts of its last axis. Several are whole blocks each.
    pub fn part(&self, run: &Run<'_>, index: usize, count: usize) -> Result<Fp8Operand> {
        let part = |whole: Operand| {
            let axis = whole.shape().len() - 1;
            let size = whole.shape()[axis] / count;
            whole.narrow(axis, index * size..(index + 1) * size)
        };
        let Fp8 { codes, scales, block } = self.at(run)?;
        Ok(Fp8::new(part(codes)?, part(scales)?, block))
    }
}

fn view<'a>(run: &Run<'a>, fp8: Fp8Operand) -> Fp8<View<'a>> {
    Fp8::new(run.view(&fp8.codes), run.view(&fp8.scales), fp8.block)
}

/// Sorted rows times their experts' block-FP8 weights.
pub(super) struct RowProduct {
    gemm: Plan<GroupedGemm>,
    pub rows: Quantized,
}

impl RowProduct {
    pub fn plan(shape: &ExpertsShape, [n, k]: [usize; 2], parts: &mut Parts<'_>) -> Result<Self> {
        let (groups, m) = (shape.groups.unwrap_or(1), shape.rows);
        let gemm = GroupedGemm::new(Grouping::Spans, groups, m, n, k);
        let gemm = parts.plan(gemm.expected_rows(shape.expected_rows()))?;
        Ok(Self { gemm, rows: Quantized::new(&[m, k], ScaleBlock::Row, parts)? })
    }

    pub fn multiply(
        &self,
        run: &Run<'_>,
        order: &Order,
        b: Fp8Operand,
        out: Operand,
    ) -> Result<()> {
        let [first, counts] = order.spans.map(|it| run.view(&it));
        let (a, b, spans) =
            (view(run, self.rows.at(run)?), view(run, b), GroupRows::Spans(first, counts));
        run.part(&self.gemm, GroupedGemmArgs::new(a, b, spans, ViewMut(run.view(&out))))
    }
}

/// The gradient of the input of one projection, or of several that share it. A format's scales run
/// along the inputs, so the weights are transposed and scaled anew, side by side, for this run only.
pub(super) struct InputGradient<const N: usize> {
    transpose: Plan<Step<TransposeWeight>>,
    product: RowProduct,
    transposed: Quantized,
    shape: [usize; 3],
}

impl<const N: usize> InputGradient<N> {
    pub fn plan(
        experts: &ExpertsShape,
        [outputs, inputs]: [usize; 2],
        parts: &mut Parts<'_>,
    ) -> Result<Self> {
        let groups = experts.groups.unwrap_or(1);
        let k = if N == 1 { outputs } else { N * outputs.next_multiple_of(BLOCK) };
        Ok(Self {
            product: RowProduct::plan(experts, [inputs, k], parts)?,
            transpose: parts.plan(Step::default())?,
            transposed: Quantized::new(&[groups, inputs, k], ScaleBlock::Tile, parts)?,
            shape: [groups, outputs, inputs],
        })
    }

    /// Where the gradient of one projection's output goes.
    pub fn rows(&self, run: &Run<'_>, projection: usize) -> Result<Fp8Operand> {
        self.product.rows.part(run, projection, N)
    }

    pub fn multiply(
        &self,
        run: &Run<'_>,
        order: &Order,
        weights: [Weight<Operand>; N],
        out: Operand,
    ) -> Result<()> {
        for (index, weight) in weights.into_iter().enumerate() {
            let out = self.transposed.part(run, index, N)?;
            run.part(&self.transpose, TransposeWeight { weight, shape: self.shape, out })?;
        }
        self.product.multiply(run, order, self.transposed.at(run)?, out)
    }
}

/// The gradients of the three projections' weights.
pub(super) struct WeightGradients {
    inward: Plan<KGroupedGemm>,
    outward: Plan<KGroupedGemm>,
    factors: [Quantized; 3],
}

impl WeightGradients {
    pub fn plan(shape: &ExpertsShape, dtype: DType, parts: &mut Parts<'_>) -> Result<Self> {
        let (hidden, width) = (shape.layer.config.hidden, shape.intermediate);
        let mut plan = |m, n| {
            let gemm = KGroupedGemm::new(shape.groups.unwrap_or(1), m, n, shape.rows);
            parts.plan(gemm.layout(GemmLayout::Nt).output(dtype))
        };
        Ok(Self {
            inward: plan(width, hidden)?,
            outward: plan(hidden, width)?,
            factors: [
                Quantized::columns([shape.rows, hidden], parts)?,
                Quantized::columns([shape.rows, hidden], parts)?,
                Quantized::columns([shape.rows, width], parts)?,
            ],
        })
    }

    /// Where the hidden states go; the output's gradient; and in turn the gate's gradient, the up's
    /// and the activations.
    pub fn factors(&self, run: &Run<'_>) -> Result<[Fp8Operand; 3]> {
        let [states, out_gradient, narrow] = self.factors.map(|it| it.at(run));
        Ok([states?, out_gradient?, narrow?])
    }

    /// Multiplies the factors into the gradient of a gate or an up, or else of a down.
    pub fn multiply(&self, run: &Run<'_>, order: &Order, inward: bool, out: Operand) -> Result<()> {
        let [states, gradient, narrow] = self.factors(run)?.map(|it| view(run, it));
        let (gemm, a, b) =
            if inward { (&self.inward, narrow, states) } else { (&self.outward, gradient, narrow) };
        let (parts, out) = (run.view(&order.spans[1]), ViewMut(run.view(&out)));
        run.part(gemm, KGroupedGemmArgs::new(a, b, parts, out))
    }
}
