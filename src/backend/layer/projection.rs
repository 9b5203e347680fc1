//! Quantizing rows and multiplying them by weights: all of the layer that depends on their format.

use super::Parts;
use super::buffers::{Buffer, Scratch};
use super::composed::SortedRows;
use super::experts::ExpertsShape;
use super::timeline::Cost;
use crate::format::{BLOCK, Fp8, Mx, MxLayout, ScaleBlock};
use crate::ops::{
    Gemm, GemmArgs, GroupRows, GroupedGemm, GroupedGemmArgs, Grouping, MxGemm, MxGemmArgs,
    MxQuantize, MxQuantizeArgs, Quantize, QuantizeArgs, Weight, WeightFormat,
};
use crate::{DType, Plan, Result, View, ViewMut};

/// Of MX rows. It pads their width as the weights' is padded.
const MX_ROWS: MxLayout = MxLayout::ShuffledScales;

/// `[rows, inputs]` times `[groups, outputs, inputs]`, with no group axis for the shared expert.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub experts: ExpertsShape,
    pub inputs: usize,
    pub outputs: usize,
}

/// Holds the quantized rows, which several products may use.
pub(super) struct Projection {
    plans: Plans,
    codes: Buffer,
    scales: Buffer,
    shape: Shape,
}

enum Plans {
    Fp8(Plan<Quantize>, Product<Gemm, GroupedGemm>),
    Mx(Plan<MxQuantize>, Plan<MxGemm>),
}

enum Product<Dense: crate::Op, Grouped: crate::Op> {
    Dense(Plan<Dense>),
    Grouped(Plan<Grouped>),
}

impl Projection {
    pub fn plan(shape: Shape, input: DType, parts: &mut Parts<'_>) -> Result<Self> {
        let Shape { experts, inputs: k, outputs: n } = shape;
        let ExpertsShape { layer, format, groups, rows: m, .. } = experts;
        let expected_rows = experts.expected_rows();
        match format {
            WeightFormat::Fp8 => {
                let quantize = Quantize::new(m, k, ScaleBlock::Row).input(input);
                let product = match groups {
                    None => Product::Dense(parts.plan(Gemm::new(m, n, k))?),
                    Some(groups) => {
                        let gemm = GroupedGemm::new(Grouping::Spans, groups, m, n, k);
                        Product::Grouped(parts.plan(gemm.expected_rows(expected_rows))?)
                    }
                };
                Ok(Self {
                    plans: Plans::Fp8(
                        parts.plan(quantize.scales(layer.config.input_scales))?,
                        product,
                    ),
                    codes: parts.buffer(DType::E4M3, &[m, k])?,
                    scales: parts.buffer(DType::F32, &[m, k.div_ceil(BLOCK)])?,
                    shape,
                })
            }
            WeightFormat::Mxfp8 | WeightFormat::Mxfp4 => {
                let quantize = MxQuantize::new(DType::E4M3, m, k).input(input).layout(MX_ROWS);
                let codes @ [_, padded] = MX_ROWS.code_matrix([m, k]);
                let mut gemm = MxGemm::new(format.codes(), m, n, padded).a_layout(MX_ROWS);
                if let Some(groups) = groups {
                    gemm = gemm.grouped(Grouping::Spans, groups).expected_rows(expected_rows);
                }
                Ok(Self {
                    plans: Plans::Mx(parts.plan(quantize)?, parts.plan(gemm)?),
                    codes: parts.buffer(DType::E4M3, &codes)?,
                    scales: parts.buffer(DType::E8M0, &MX_ROWS.scale_matrix([m, k]))?,
                    shape,
                })
            }
        }
    }

    pub fn quantize(
        &self,
        input: View<'_>,
        sorted: Option<&SortedRows<'_>>,
        scratch: &Scratch<'_>,
    ) -> Result<Cost> {
        let (codes, scales) = (scratch.write(&self.codes), scratch.write(&self.scales));
        match &self.plans {
            Plans::Fp8(quantize, _) => {
                let mut args = QuantizeArgs::new(input, Fp8::new(codes, scales, ScaleBlock::Row));
                if let Some(rows) = sorted {
                    args = args.valid_rows(rows.total);
                }
                scratch.run(quantize, args)?;
            }
            Plans::Mx(quantize, _) => {
                let mut args = MxQuantizeArgs::new(input, Mx::new(codes, scales, MX_ROWS));
                if let Some(rows) = sorted {
                    args = args.valid_rows(rows.total);
                }
                scratch.run(quantize, args)?;
            }
        }
        Ok(self.moving_rows().plus_row_bytes(input.dtype().bytes(self.shape.inputs)))
    }

    /// Multiplies the rows that [`Projection::quantize`] left, into BF16.
    pub fn multiply(
        &self,
        weight: Weight<View<'_>>,
        sorted: Option<&SortedRows<'_>>,
        out: ViewMut<'_>,
        scratch: &Scratch<'_>,
    ) -> Result<Cost> {
        let (codes, scales) = (scratch.read(&self.codes), scratch.read(&self.scales));
        let spans = sorted.map(|rows| GroupRows::Spans(rows.first, rows.counts));
        match (&self.plans, weight, spans) {
            (Plans::Fp8(_, Product::Dense(gemm)), Weight::Fp8(b), None) => {
                scratch
                    .run(gemm, GemmArgs::new(Fp8::new(codes, scales, ScaleBlock::Row), b, out))?;
            }
            (Plans::Fp8(_, Product::Grouped(gemm)), Weight::Fp8(b), Some(spans)) => {
                let a = Fp8::new(codes, scales, ScaleBlock::Row);
                scratch.run(gemm, GroupedGemmArgs::new(a, b, spans, out))?;
            }
            (Plans::Mx(_, gemm), Weight::Mx(b), spans) => {
                let args = MxGemmArgs::new(Mx::new(codes, scales, MX_ROWS), b, out);
                scratch.run(gemm, spans.into_iter().fold(args, MxGemmArgs::rows))?;
            }
            _ => unreachable!("`bind` checked the weights against the planned format"),
        }
        let Shape { inputs, outputs, .. } = self.shape;
        let cost = self.moving_rows().plus_row_bytes(DType::Bf16.bytes(outputs));
        Ok(Cost {
            row_flops: 2 * inputs * outputs,
            expert_bytes: self.shape.experts.weight_bytes(outputs, inputs),
            ..cost
        })
    }

    fn moving_rows(&self) -> Cost {
        Cost::moving_rows(&self.codes).plus_row_bytes(self.scales.row_bytes())
    }
}
