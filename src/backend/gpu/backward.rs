//! Plans `backward_*.cu`. Every kernel strides over its work, so any grid is enough.

use std::ptr;
use std::sync::Arc;

use super::params::backward::*;
use super::params::mx_convert::MxPlane;
use super::params::router::{SCORING_SIGMOID, SCORING_SOFTMAX, SCORING_SQRT_SOFTPLUS};
use super::params::rows::{Integers, Matrices, ROW_THREADS};
use super::rows::{MAX_BLOCKS, WAVE, pointer};
use super::{Entry, GpuDriver, Launch};
use crate::backend::{Kernel, Planning, Registry};
use crate::format::{BLOCK, Fp8Operand, Fp8Scales, MX_BLOCK, Tile};
use crate::ops::backward::steps::*;
use crate::ops::mx::Plane;
use crate::ops::router::RENORMALIZATION_EPSILON;
use crate::ops::swiglu::{Coefficients, GELU};
use crate::ops::{Activation, Scoring, Weight};
use crate::tensor::Operand;
use crate::{DType, Result, Stream};

const WAVES: usize = (ROW_THREADS / WAVE) as usize;

/// From this many terms on, the waves of a block share one sum.
const LONG_SUM: usize = 512;

pub(super) fn register(driver: &Arc<dyn GpuDriver>, kernels: &mut Registry) {
    kernels.add_with(driver, StepKernel::<Gather>::plan);
    kernels.add_with(driver, StepKernel::<TransposeWeight>::plan);
    kernels.add_with(driver, StepKernel::<ActivationGradient>::plan);
    kernels.add_with(driver, StepKernel::<SlotProducts>::plan);
    kernels.add_with(driver, StepKernel::<SumRows>::plan);
    kernels.add_with(driver, StepKernel::<LogitsGradient>::plan);
    kernels.add_with(driver, StepKernel::<EveryId>::plan);
}

pub trait GpuStep: Operands {
    type Params;
    const MODULE: &'static str;
    const SYMBOLS: &'static [&'static str];

    /// Which of the symbols to launch, on how many blocks, and its parameters.
    fn launch(&self) -> (usize, usize, Self::Params);
}

pub struct StepKernel<S: GpuStep>(Vec<Entry<S::Params>>);

impl<S: GpuStep> StepKernel<S> {
    pub fn plan(driver: &Arc<dyn GpuDriver>, _: &Step<S>, _: &Planning<'_>) -> Result<Self> {
        let entries = S::SYMBOLS.iter().map(|symbol| Entry::load(driver, S::MODULE, symbol));
        entries.collect::<Result<_>>().map(Self)
    }
}

impl<S: GpuStep> Kernel<Step<S>> for StepKernel<S> {
    unsafe fn enqueue(&self, stream: &Stream, step: &S, _: usize) -> Result<()> {
        let (symbol, blocks, params) = step.launch();
        let launch = Launch::new(blocks.min(MAX_BLOCKS) as u32, ROW_THREADS);
        // SAFETY: `Operands::fit` checked the sizes in the parameters, and the kernels bound indices.
        unsafe { self.0[symbol].launch(stream, &launch, &params) }
    }
}

impl SlotOrder {
    fn optional(order: Option<&Order>) -> Self {
        let indices = |pick: fn(&Order) -> &Operand| pointer::<i32>(order.map(pick)).cast_const();
        let size = |count: fn(&Order) -> usize| order.map_or(0, count) as i32;
        Self {
            slot_rows: indices(|it| &it.slot_rows),
            row_slots: indices(|it| &it.row_slots),
            row_experts: indices(|it| &it.row_experts),
            first_rows: indices(|it| &it.spans[0]),
            row_counts: indices(|it| &it.spans[1]),
            top_k: size(|it| it.top_k),
            slots: size(Order::slots),
            rows: size(Order::rows),
            experts: size(Order::experts),
        }
    }
}

impl Sorted {
    pub fn is_aligned_bf16(&self) -> bool {
        self.floats.dtype == DType::Bf16 && Matrices::of(&self.floats).wide != 0
    }
}

impl SortedFloats {
    fn plain(floats: &Operand) -> Self {
        Self {
            order: SlotOrder::optional(None),
            floats: Matrices::of(floats),
            weights: ptr::null(),
            by_token: 0,
            columns: floats.shape()[1] as i32,
        }
    }

    fn of(rows: &Sorted) -> Self {
        Self {
            order: SlotOrder::optional(Some(&rows.order)),
            weights: pointer(rows.weights.as_ref()),
            by_token: rows.by_token.into(),
            ..Self::plain(&rows.floats)
        }
    }
}

impl Fp8Matrices {
    fn optional(fp8: Option<&Fp8Operand>) -> Self {
        let scales = fp8.map(|it| it.scales.with_rank(3));
        Self {
            codes: Matrices::optional(fp8.map(|it| &it.codes)),
            scales: pointer(scales.as_ref()),
            scale_strides: [0, 1, 2].map(|axis| scales.map_or(0, |it| it.strides()[axis] as i64)),
            columns: fp8.map_or(0, |it| it.codes.with_rank(3).shape()[2] as i32),
        }
    }
}

impl GpuStep for Gather {
    type Params = GatherParams;
    const MODULE: &'static str = "backward_quantize";
    const SYMBOLS: &'static [&'static str] = &["backward_gather_any", "backward_gather_bf16"];

    fn launch(&self) -> (usize, usize, GatherParams) {
        let source = SortedFloats::of(&self.source);
        let [down, across] = [self.source.order.rows(), self.source.columns()]
            .map(|size| size.div_ceil(SQUARE as usize));
        let params = GatherParams {
            source,
            floats: Matrices::optional(self.floats.as_ref()),
            rows: Fp8Matrices::optional(self.rows.as_ref()),
            columns: Fp8Matrices::optional(self.columns.as_ref()),
            power_of_two: (self.scales == Fp8Scales::PowerOfTwo).into(),
        };
        (self.source.is_aligned_bf16().into(), down * across, params)
    }
}

fn plane(operand: Option<&Operand>, tile: Tile) -> MxPlane {
    let plane = operand.map(|operand| Plane::of(operand, tile));
    MxPlane {
        address: pointer(operand),
        matrix_stride: plane.map_or(0, |it| it.matrix_stride as i64),
        row_stride: plane.map_or(0, |it| it.row_stride as i64),
        rows: plane.map_or(0, |it| it.rows as i32),
        tile_rows: tile.rows as i32,
        tile_bytes: tile.bytes as i32,
    }
}

impl GpuStep for TransposeWeight {
    type Params = TransposeWeightParams;
    const MODULE: &'static str = "backward_quantize";
    const SYMBOLS: &'static [&'static str] = &["backward_transpose_any", "backward_transpose_fp8"];

    fn launch(&self) -> (usize, usize, TransposeWeightParams) {
        let (mut fp8, mut tiles, mut extras) = (None, [Tile::NONE; 2], [None; 2]);
        let (codes, scales, group) = match &self.weight {
            Weight::Fp8(weight) => (&fp8.insert(weight).codes, None, BLOCK),
            Weight::Mx(weight) => {
                tiles = [weight.layout.code_tile(), weight.layout.scale_tile()];
                (&weight.codes, Some(&weight.scales), MX_BLOCK)
            }
            Weight::WeightOnly(weight) => {
                extras = [weight.zero_points.as_ref(), weight.tensor_scales.as_ref()];
                (&weight.codes, weight.scales.as_ref(), weight.group)
            }
        };
        let [experts, outputs, inputs] = self.shape;
        let params = TransposeWeightParams {
            fp8: Fp8Matrices::optional(fp8),
            codes: plane(Some(codes), tiles[0]),
            scales: plane(scales, tiles[1]),
            zero_points: plane(extras[0], Tile::NONE),
            tensor_scales: pointer(extras[1]),
            code_kind: match codes.dtype {
                DType::E2M1 => CODES_E2M1,
                DType::I4 => CODES_I4,
                DType::Bf16 => CODES_BF16,
                _ => CODES_E4M3,
            },
            scale_kind: match scales.map(|it| it.dtype) {
                Some(DType::E4M3) => SCALES_E4M3,
                Some(DType::E8M0) => SCALES_E8M0,
                _ => Matrices::optional(scales).kind,
            },
            // A group is a power of two unless it spans the row.
            group_shift: group.min(inputs).next_power_of_two().ilog2() as i32,
            experts: experts as i32,
            outputs: outputs as i32,
            inputs: inputs as i32,
            out: Fp8Matrices::optional(Some(&self.out)),
        };
        (fp8.is_some().into(), self.out.scales.len(), params)
    }
}

impl GpuStep for ActivationGradient {
    type Params = ActivationGradientParams;
    const MODULE: &'static str = "backward_activation";
    const SYMBOLS: &'static [&'static str] = &["backward_activation", "backward_swiglu"];

    fn launch(&self) -> (usize, usize, ActivationGradientParams) {
        let (formula, numbers) = match self.activation {
            Activation::SwiGlu | Activation::Clamped { .. } | Activation::GptOss { .. } => {
                let Coefficients { limit, alpha, up_offset } = self.activation.coefficients();
                (DERIVE_COEFFICIENTS, [limit, alpha, up_offset])
            }
            Activation::ReGlu => (DERIVE_REGLU, [0.0; 3]),
            Activation::GeGlu => (DERIVE_GEGLU, [GELU[0], GELU[1], 0.0]),
            Activation::Situ { gate_limit, up_limit } => (DERIVE_SITU, [gate_limit, up_limit, 0.0]),
            Activation::ClampedSilu { limit, .. } => (DERIVE_CLAMPED_SILU, [limit, 0.0, 0.0]),
        };
        let bias = |index: usize| Matrices::optional(self.biases.as_ref().map(|both| &both[index]));
        let params = ActivationGradientParams {
            order: SlotOrder::optional(Some(&self.order)),
            gate_up: Matrices::of(&self.gate_up),
            incoming: Matrices::of(&self.incoming),
            gate_bias: bias(0),
            up_bias: bias(1),
            weights: pointer(self.weights.as_ref()),
            weights_gradient: pointer(self.weights_gradient.as_ref()),
            ones: pointer(self.ones.as_ref()),
            width: self.incoming.shape()[1] as i32,
            keeps_activations: self.keeps_activations.into(),
            formula,
            numbers,
        };
        let is_plain = self.activation == Activation::SwiGlu && self.biases.is_none();
        (is_plain.into(), self.order.slots().div_ceil(WAVES), params)
    }
}

impl GpuStep for SlotProducts {
    type Params = SlotProductsParams;
    const MODULE: &'static str = "backward_sums";
    const SYMBOLS: &'static [&'static str] = &["backward_products"];

    fn launch(&self) -> (usize, usize, SlotProductsParams) {
        let params = SlotProductsParams {
            order: SlotOrder::optional(Some(&self.order)),
            tokens: Matrices::of(&self.tokens),
            others: Matrices::of(&self.others),
            out: self.out.as_ptr(),
            width: self.tokens.shape()[1] as i32,
            by_expert: self.by_expert.into(),
        };
        (0, self.order.slots().div_ceil(WAVES), params)
    }
}

impl GpuStep for SumRows {
    type Params = SumRowsParams;
    const MODULE: &'static str = "backward_sums";
    const SYMBOLS: &'static [&'static str] = &["backward_short_sums", "backward_long_sums"];

    fn launch(&self) -> (usize, usize, SumRowsParams) {
        let (source, factors, terms) = match &self.terms {
            Terms::Product { factors, rows } => {
                (SortedFloats::plain(rows), factors.as_ref(), Some(rows.shape()[0]))
            }
            Terms::ByExpert(rows) => (SortedFloats::of(rows), None, None),
        };
        let [sums, columns] = [0, 1].map(|axis| self.out.shape()[axis]);
        let params = SumRowsParams {
            source,
            factors: pointer(factors),
            factor_strides: [0, 1].map(|axis| factors.map_or(0, |it| it.strides()[axis] as i64)),
            out: Matrices::of(&self.out),
            sums: sums as i32,
            terms: terms.map_or(-1, |terms| terms as i32),
            accumulates: self.accumulates.into(),
        };
        let tiles = sums * columns.div_ceil(SUM_COLUMNS as usize);
        let is_long = terms.is_none_or(|terms| terms >= LONG_SUM);
        (is_long.into(), if is_long { tiles } else { tiles.div_ceil(WAVES) }, params)
    }
}

impl GpuStep for EveryId {
    type Params = EveryIdParams;
    const MODULE: &'static str = "backward_logits";
    const SYMBOLS: &'static [&'static str] = &["backward_ids"];

    fn launch(&self) -> (usize, usize, EveryIdParams) {
        let [runs, tokens, length] = [0, 1, 2].map(|axis| self.out.shape()[axis] as i32);
        let blocks = (runs as usize * tokens as usize).div_ceil(WAVES);
        (0, blocks, EveryIdParams { out: self.out.as_ptr(), runs, tokens, length })
    }
}

impl GpuStep for LogitsGradient {
    type Params = LogitsGradientParams;
    const MODULE: &'static str = "backward_logits";
    const SYMBOLS: &'static [&'static str] = &["backward_logits"];

    fn launch(&self) -> (usize, usize, LogitsGradientParams) {
        let [tokens, experts] = [0, 1].map(|axis| self.out.shape()[axis]);
        let params = LogitsGradientParams {
            ids: Integers::optional(Some(&self.ids)),
            scores: self.scores.as_ptr(),
            weights_gradient: self.weights_gradient.as_ptr(),
            all_scores: pointer(self.all.as_ref()),
            length: EveryId::shape(tokens, experts)[2] as i32,
            out: self.out.as_ptr(),
            tokens: tokens as i32,
            top_k: self.ids.shape()[1] as i32,
            experts: experts as i32,
            scoring: match self.routing.scoring {
                Scoring::Softmax => SCORING_SOFTMAX,
                Scoring::Sigmoid => SCORING_SIGMOID,
                Scoring::SqrtSoftplus => SCORING_SQRT_SOFTPLUS,
            },
            renormalize: self.routing.renormalize.into(),
            scale: self.routing.scale,
            epsilon: RENORMALIZATION_EPSILON,
        };
        (0, tokens.div_ceil(WAVES), params)
    }
}
