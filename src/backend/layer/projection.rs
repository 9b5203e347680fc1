//! Quantizing rows and multiplying them by weights: all of the layer that depends on their format.

use super::experts::ExpertsShape;
use super::parts::{Buffer, Parts};
use super::run::Run;
use super::timeline::Cost;
use crate::format::{BLOCK, Fp8, Mx, MxLayout, ScaleBlock};
use crate::ops::layer::Scaling;
use crate::ops::{
    Gemm, GemmArgs, GroupRows, GroupedGemm, GroupedGemmArgs, Grouping, MxGemm, MxGemmArgs,
    MxQuantize, MxQuantizeArgs, Quantize, QuantizeArgs, Weight, WeightOnlyGemm, WeightOnlyGemmArgs,
};
use crate::tensor::Operand;
use crate::{DType, Plan, Result, View, ViewMut};

/// Of MX rows. It pads their width as the weights' is padded.
const MX_ROWS: MxLayout = MxLayout::ShuffledScales;

/// What permute found out about the sorted rows.
pub(super) struct SortedRows<'a> {
    pub first: View<'a>,
    pub counts: View<'a>,
    /// The rows in use, which are the leading ones.
    pub total: View<'a>,
}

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
    shape: Shape,
}

/// The buffers are the codes and the scales of the rows.
enum Plans {
    Fp8(Plan<Quantize>, Fp8Product, [Buffer; 2]),
    Mx(Plan<MxQuantize>, Plan<MxGemm>, [Buffer; 2]),
    WeightOnly(Plan<WeightOnlyGemm>),
}

enum Fp8Product {
    Dense(Plan<Gemm>),
    Grouped(Plan<GroupedGemm>),
}

impl Projection {
    pub fn plan(shape: Shape, input: DType, parts: &mut Parts<'_>) -> Result<Self> {
        let Shape { experts, inputs: k, outputs: n } = shape;
        let ExpertsShape { layer, format, groups, rows: m, .. } = experts;
        let expected_rows = experts.expected_rows();
        let plans = match format.scaling() {
            Scaling::Tile => {
                let quantize = Quantize::new(m, k, ScaleBlock::Row).input(input);
                let product = match groups {
                    None => Fp8Product::Dense(parts.plan(Gemm::new(m, n, k))?),
                    Some(groups) => {
                        let gemm = GroupedGemm::new(Grouping::Spans, groups, m, n, k);
                        Fp8Product::Grouped(parts.plan(gemm.expected_rows(expected_rows))?)
                    }
                };
                let quantize = parts.plan(quantize.scales(layer.config.input_scales))?;
                let codes = parts.buffer(DType::E4M3, &[m, k])?;
                let scales = parts.buffer(DType::F32, &[m, k.div_ceil(BLOCK)])?;
                Plans::Fp8(quantize, product, [codes, scales])
            }
            Scaling::Mx(_) => {
                let quantize = MxQuantize::new(DType::E4M3, m, k).input(input).layout(MX_ROWS);
                let codes @ [_, padded] = MX_ROWS.code_matrix([m, k]);
                let mut gemm = MxGemm::new(format.codes(), m, n, padded).a_layout(MX_ROWS);
                if let Some(groups) = groups {
                    gemm = gemm.grouped(Grouping::Spans, groups).expected_rows(expected_rows);
                }
                let codes = parts.buffer(DType::E4M3, &codes)?;
                let scales = parts.buffer(DType::E8M0, &MX_ROWS.scale_matrix([m, k]))?;
                Plans::Mx(parts.plan(quantize)?, parts.plan(gemm)?, [codes, scales])
            }
            Scaling::WeightOnly(_) => {
                let mut gemm = WeightOnlyGemm::new(format, m, n, k).input(input);
                if let Some(groups) = groups {
                    gemm = gemm.grouped(Grouping::Spans, groups).expected_rows(expected_rows);
                }
                Plans::WeightOnly(parts.plan(gemm)?)
            }
        };
        Ok(Self { plans, shape })
    }

    /// Returns `None` if the format takes the rows as they are.
    pub fn quantize(
        &self,
        run: &Run<'_>,
        input: View<'_>,
        sorted: Option<&SortedRows<'_>>,
    ) -> Result<Option<Cost>> {
        let valid = sorted.into_iter().map(|rows| rows.total);
        match &self.plans {
            Plans::Fp8(quantize, _, [codes, scales]) => {
                let out = Fp8::new(run.write(codes), run.write(scales), ScaleBlock::Row);
                let args = QuantizeArgs::new(input, out);
                run.part(quantize, valid.fold(args, QuantizeArgs::valid_rows))?;
            }
            Plans::Mx(quantize, _, [codes, scales]) => {
                let out = Mx::new(run.write(codes), run.write(scales), MX_ROWS);
                let args = MxQuantizeArgs::new(input, out);
                run.part(quantize, valid.fold(args, MxQuantizeArgs::valid_rows))?;
            }
            Plans::WeightOnly(_) => return Ok(None),
        }
        Ok(Some(self.moving_rows(input).plus_row_bytes(input.dtype().bytes(self.shape.inputs))))
    }

    /// Where [`Projection::quantize`] leaves the rows, if that is as block FP8.
    pub fn fp8_rows(&self, run: &Run<'_>) -> Option<Fp8<Operand>> {
        let Plans::Fp8(.., [codes, scales]) = &self.plans else { return None };
        Some(Fp8::new(run.at(codes), run.at(scales), ScaleBlock::Row))
    }

    /// Multiplies `input`, as [`Projection::quantize`] left it, into BF16.
    pub fn multiply(
        &self,
        run: &Run<'_>,
        input: View<'_>,
        weight: &Weight<Operand>,
        sorted: Option<&SortedRows<'_>>,
        out: ViewMut<'_>,
    ) -> Result<Cost> {
        let fp8 =
            |[codes, scales]: &[_; 2]| Fp8::new(run.read(codes), run.read(scales), ScaleBlock::Row);
        let spans = sorted.map(|rows| GroupRows::Spans(rows.first, rows.counts));
        match (&self.plans, weight.map(|operand| run.view(operand)), spans) {
            (Plans::Fp8(_, Fp8Product::Dense(gemm), a), Weight::Fp8(b), None) => {
                run.part(gemm, GemmArgs::new(fp8(a), b, out))?;
            }
            (Plans::Fp8(_, Fp8Product::Grouped(gemm), a), Weight::Fp8(b), Some(spans)) => {
                run.part(gemm, GroupedGemmArgs::new(fp8(a), b, spans, out))?;
            }
            (Plans::Mx(_, gemm, [codes, scales]), Weight::Mx(b), spans) => {
                let args =
                    MxGemmArgs::new(Mx::new(run.read(codes), run.read(scales), MX_ROWS), b, out);
                run.part(gemm, spans.into_iter().fold(args, MxGemmArgs::rows))?;
            }
            (Plans::WeightOnly(gemm), Weight::WeightOnly(b), spans) => {
                let args = WeightOnlyGemmArgs::new(input, b, out);
                run.part(gemm, spans.into_iter().fold(args, WeightOnlyGemmArgs::rows))?;
            }
            _ => unreachable!("`bind` checked the weights against the planned format"),
        }
        let Shape { inputs, outputs, .. } = self.shape;
        let cost = self.moving_rows(input).plus_row_bytes(DType::Bf16.bytes(outputs));
        Ok(Cost {
            row_flops: 2 * inputs * outputs,
            expert_bytes: self.shape.experts.format.matrix_bytes(outputs, inputs),
            ..cost
        })
    }

    /// Of the rows that the product reads.
    fn moving_rows(&self, input: View<'_>) -> Cost {
        match &self.plans {
            Plans::Fp8(.., [codes, scales]) | Plans::Mx(.., [codes, scales]) => {
                Cost::moving_rows(codes).plus_row_bytes(scales.row_bytes())
            }
            Plans::WeightOnly(_) => {
                Cost::default().plus_row_bytes(input.dtype().bytes(self.shape.inputs))
            }
        }
    }
}
