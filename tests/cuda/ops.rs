//! Each op, on zeros of the given sizes.

use moekit::format::{Fp8, Mx, MxLayout, ScaleBlock};
use moekit::ops::*;
use moekit::{DType, Result, Tensor};

use crate::rig::{Rig, none_is_zero, stacked};

/// A grouping, and the number of its groups.
pub type Groups = (Grouping, usize);

/// The vector that says which rows are whose.
struct Assignment(Grouping, Tensor);

impl Assignment {
    fn new(rig: &Rig, (grouping, groups): Groups, m: usize) -> Result<Self> {
        let length = if grouping == Grouping::RowIds { m } else { groups };
        Ok(Self(grouping, rig.zeros(DType::I32, &[length])?))
    }

    fn rows(&self) -> GroupRows<'_> {
        let view = self.1.view();
        match self.0 {
            Grouping::RowIds => GroupRows::RowIds(view),
            Grouping::Spans => GroupRows::Spans(view, view),
            Grouping::Masked => GroupRows::Masked(view),
            _ => GroupRows::PrefixSums(view),
        }
    }
}

/// The leading axis of `a` and `out`.
fn masked(groups: Option<Groups>) -> Option<usize> {
    groups.filter(|groups| groups.0 == Grouping::Masked).map(|groups| groups.1)
}

impl Rig<'_> {
    /// `block` is what it would be with `k` last.
    fn fp8(
        &self,
        matrices: Option<usize>,
        [rows, k]: [usize; 2],
        block: ScaleBlock,
        k_first: bool,
    ) -> Result<Fp8> {
        let turned = if block == ScaleBlock::Row { ScaleBlock::Column } else { block };
        let (matrix, block) = if k_first { ([k, rows], turned) } else { ([rows, k], block) };
        Fp8::zeros(&self.stream, &stacked(matrices, matrix), block)
    }

    pub fn gemm(
        &self,
        [m, n, k]: [usize; 3],
        layout: GemmLayout,
        recipe: ScaleRecipe,
        output: DType,
    ) -> Result<()> {
        use GemmLayout::{Nn, Tn, Tt};
        let block =
            if recipe == ScaleRecipe::RowByRow { ScaleBlock::Row } else { ScaleBlock::Tile };
        let a = self.fp8(None, [m, k], ScaleBlock::Row, matches!(layout, Tn | Tt))?;
        let b = self.fp8(None, [n, k], block, matches!(layout, Nn | Tn))?;
        let mut out = self.zeros(output, &[m, n])?;
        let op = Gemm::new(m, n, k).layout(layout).recipe(recipe).output(output);
        self.each_kernel(op, none_is_zero(&[m, n]), |plan, workspace| {
            plan.run(&self.stream, GemmArgs::new(a.view(), b.view(), out.view_mut()), workspace)
        })
    }

    pub fn grouped_gemm(
        &self,
        groups @ (grouping, count): Groups,
        [m, n, k]: [usize; 3],
        layout: GemmLayout,
    ) -> Result<()> {
        let leading = masked(Some(groups));
        let a = self.fp8(leading, [m, k], ScaleBlock::Row, false)?;
        let b = self.fp8(Some(count), [n, k], ScaleBlock::Tile, layout == GemmLayout::Nn)?;
        let assignment = Assignment::new(self, groups, m)?;
        let mut out = self.zeros(DType::Bf16, &stacked(leading, [m, n]))?;
        let op = GroupedGemm::new(grouping, count, m, n, k).layout(layout);
        self.each_kernel(op, none_is_zero(&[count, m, n]), |plan, workspace| {
            let args = GroupedGemmArgs::new(a.view(), b.view(), assignment.rows(), out.view_mut());
            plan.run(&self.stream, args, workspace)
        })
    }

    pub fn k_grouped_gemm(&self, [groups, m, n, k]: [usize; 4], layout: GemmLayout) -> Result<()> {
        let input = |rows| self.fp8(None, [rows, k], ScaleBlock::Row, layout == GemmLayout::Tn);
        let (a, b, parts) = (input(m)?, input(n)?, self.zeros(DType::I32, &[groups])?);
        let mut out = self.zeros(DType::F32, &[groups, m, n])?;
        let op = KGroupedGemm::new(groups, m, n, k).layout(layout);
        self.each_kernel(op, none_is_zero(&[groups, m, n]), |plan, workspace| {
            let args = KGroupedGemmArgs::new(a.view(), b.view(), parts.view(), out.view_mut());
            plan.run(&self.stream, args.accumulate(), workspace)
        })
    }

    pub fn mx_gemm(
        &self,
        groups: Option<Groups>,
        [m, n, k]: [usize; 3],
        weights: DType,
        a_layout: MxLayout,
    ) -> Result<()> {
        let (stream, count) = (&self.stream, groups.map(|groups| groups.1));
        let a = Mx::zeros(stream, DType::E4M3, &stacked(masked(groups), [m, k]), a_layout)?;
        let b = Mx::zeros(stream, weights, &stacked(count, [n, k]), MxLayout::ShuffledB)?;
        let assignment = groups.map(|groups| Assignment::new(self, groups, m)).transpose()?;
        let mut out = self.zeros(DType::Bf16, &stacked(masked(groups), [m, n]))?;
        let dense = MxGemm::new(weights, m, n, k).a_layout(a_layout);
        let op = groups.map_or(dense, |(grouping, count)| dense.grouped(grouping, count));
        self.each_kernel(op, none_is_zero(out.shape()), |plan, workspace| {
            let args = MxGemmArgs::new(a.view(), b.view(), out.view_mut());
            let args = assignment.iter().map(Assignment::rows).fold(args, MxGemmArgs::rows);
            plan.run(stream, args, workspace)
        })
    }

    /// It passes over the other formats.
    pub fn weight_only_gemm(
        &self,
        groups: Option<Groups>,
        [m, n, k]: [usize; 3],
        format: WeightFormat,
    ) -> Result<()> {
        let (stream, shape) = (&self.stream, stacked(groups.map(|groups| groups.1), [n, k]));
        let Some(b) = crate::layer::weight_only(stream, format, &shape)? else { return Ok(()) };
        let a = self.zeros(DType::F16, &stacked(masked(groups), [m, k]))?;
        let assignment = groups.map(|groups| Assignment::new(self, groups, m)).transpose()?;
        let mut out = self.zeros(DType::Bf16, &stacked(masked(groups), [m, n]))?;
        let dense = WeightOnlyGemm::new(format, m, n, k).input(DType::F16);
        let op = groups.map_or(dense, |(grouping, count)| dense.grouped(grouping, count));
        self.each_kernel(op, none_is_zero(out.shape()), |plan, workspace| {
            let args = WeightOnlyGemmArgs::new(a.view(), b.view(), out.view_mut());
            let args = assignment.iter().map(Assignment::rows).fold(args, WeightOnlyGemmArgs::rows);
            plan.run(stream, args, workspace)
        })
    }

    pub fn fp8_fp4_gemm(
        &self,
        groups: Option<Groups>,
        [m, n, k]: [usize; 3],
        b_layout: MxLayout,
    ) -> Result<()> {
        let (stream, count) = (&self.stream, groups.map(|groups| groups.1));
        let a = self.fp8(masked(groups), [m, k], ScaleBlock::Row, false)?;
        let b = Mx::zeros(stream, DType::E2M1, &stacked(count, [n, k]), b_layout)?;
        let assignment = groups.map(|groups| Assignment::new(self, groups, m)).transpose()?;
        let mut out = self.zeros(DType::Bf16, &stacked(masked(groups), [m, n]))?;
        let dense = Fp8Fp4Gemm::new(m, n, k).b_layout(b_layout);
        let op = groups.map_or(dense, |(grouping, count)| dense.grouped(grouping, count));
        for op in [op, op.fp8_tensor_cores(true)] {
            self.each_kernel(op, none_is_zero(out.shape()), |plan, workspace| {
                let args = Fp8Fp4GemmArgs::new(a.view(), b.view(), out.view_mut());
                let args = assignment.iter().map(Assignment::rows).fold(args, Fp8Fp4GemmArgs::rows);
                plan.run(stream, args, workspace)
            })?;
        }
        Ok(())
    }

    /// Quantize and dequantize, with each kind of block.
    pub fn fp8_conversions(&self, shape: [usize; 3], dtype: DType) -> Result<()> {
        let ([batch, rows, columns], stream) = (shape, &self.stream);
        let (mut floats, counts) = (self.zeros(dtype, &shape)?, self.zeros(DType::I64, &[batch])?);
        for block in [ScaleBlock::Row, ScaleBlock::Column, ScaleBlock::Tile] {
            let mut fp8 = Fp8::zeros(stream, &shape, block)?;
            let op = Quantize::new(rows, columns, block).batch(batch).input(dtype);
            self.each_kernel(op, none_is_zero(&shape), |plan, workspace| {
                plan.run(stream, QuantizeArgs::new(floats.view(), fp8.view_mut()), workspace)
            })?;
            let op = Dequantize::new(rows, columns, block).batch(batch).output(dtype);
            self.each_kernel(op, none_is_zero(&shape), |plan, workspace| {
                let args = DequantizeArgs::new(fp8.view(), floats.view_mut());
                plan.run(stream, args.valid_rows(counts.view()), workspace)
            })?;
        }
        Ok(())
    }

    /// Quantize, shuffle and dequantize. Rows of floats are `gap` elements apart.
    pub fn mx_conversions(&self, [rows, k, gap]: [usize; 3], dtype: DType) -> Result<()> {
        let (stream, codes, has_work) = (&self.stream, DType::E2M1, none_is_zero(&[rows, k]));
        let (from, to) = (MxLayout::RowMajor, MxLayout::ShuffledB);
        let mut floats = self.zeros(dtype, &[rows, k + gap])?;
        let mut plain = Mx::zeros(stream, codes, &[rows, k], from)?;
        let mut shuffled = Mx::zeros(stream, codes, &[rows, k], to)?;
        self.each_kernel(
            MxQuantize::new(codes, rows, k).input(dtype),
            has_work,
            |plan, workspace| {
                let args = MxQuantizeArgs::new(floats.view().narrow(1, 0..k)?, plain.view_mut());
                plan.run(stream, args, workspace)
            },
        )?;
        self.each_kernel(MxShuffle::new(codes, rows, k, from, to), has_work, |plan, workspace| {
            plan.run(stream, MxShuffleArgs::new(plain.view(), shuffled.view_mut()), workspace)
        })?;
        let op = MxDequantize::new(codes, rows, k).output(dtype).layout(to);
        self.each_kernel(op, has_work, |plan, workspace| {
            let args = MxDequantizeArgs::new(shuffled.view(), floats.view_mut().narrow(1, 0..k)?);
            plan.run(stream, args, workspace)
        })
    }

    /// Plain, and masked with another activation.
    pub fn swiglu(&self, shape: [usize; 3], dtype: DType) -> Result<()> {
        let [batch, rows, width] = shape;
        let gate_up = self.zeros(dtype, &[batch, rows, 2 * width])?;
        let (mut out, counts) = (self.zeros(dtype, &shape)?, self.zeros(DType::I32, &[batch])?);
        let op = SwiGlu::new(rows, width).batch(batch).dtype(dtype);
        let clamped = op.activation(Activation::Clamped { limit: 10.0 });
        let other = op.activation(Activation::GeGlu);
        for (op, counts) in [(op, None), (clamped, Some(counts.view())), (other, None)] {
            self.each_kernel(op, none_is_zero(&shape), |plan, workspace| {
                let args = SwiGluArgs::new(gate_up.view(), out.view_mut());
                let args = counts.into_iter().fold(args, SwiGluArgs::valid_rows);
                plan.run(&self.stream, args, workspace)
            })?;
        }
        Ok(())
    }

    pub fn router(&self, [tokens, top_k, experts, hidden]: [usize; 4], dtype: DType) -> Result<()> {
        let (states, weight) = ([tokens, hidden], [experts, hidden]);
        let (states, weight) = (self.zeros(dtype, &states)?, self.zeros(dtype, &weight)?);
        let mut ids = self.zeros(DType::I32, &[tokens, top_k])?;
        let mut weights = self.zeros(DType::F32, &[tokens, top_k])?;
        let op = Router::new(tokens, top_k, experts, hidden).dtype(dtype);
        self.each_kernel(op, none_is_zero(&[tokens, top_k]), |plan, workspace| {
            let router = RouterWeights::new(weight.view());
            let args = RouterArgs::new(states.view(), router, ids.view_mut(), weights.view_mut());
            plan.run(&self.stream, args, workspace)
        })
    }

    /// Permute, and then combine with and without a bias.
    pub fn permute_and_combine(&self, sizes: [usize; 4], dtype: DType) -> Result<()> {
        let ([tokens, top_k, experts, hidden], stream) = (sizes, &self.stream);
        let op = Permute::new(tokens, top_k, experts, hidden).dtype(dtype);
        let (capacity, vector) = (op.capacity(), |length| self.zeros(DType::I32, &[length]));
        let mut states = self.zeros(dtype, &[tokens, hidden])?;
        let mut rows = self.zeros(dtype, &[capacity, hidden])?;
        let mut offsets = self.zeros(DType::I64, &[experts + 1])?;
        let (mut starts, mut counts) = (vector(experts)?, vector(experts)?);
        let (mut slot_rows, row_experts) = (vector(tokens * top_k)?, vector(capacity)?);
        let ids = self.zeros(DType::I64, &[tokens, top_k])?;
        // The offsets are written even for no tokens.
        self.each_kernel(op, true, |plan, workspace| {
            let out = Permuted {
                rows: rows.view_mut(),
                padded_offsets: starts.view_mut(),
                padded_sizes: counts.view_mut(),
                offsets: offsets.view_mut(),
                slot_rows: slot_rows.view_mut(),
            };
            plan.run(stream, PermuteArgs::new(states.view(), ids.view(), out), workspace)
        })?;

        let weights = self.zeros(DType::F32, &[tokens, top_k])?;
        let bias = self.zeros(dtype, &[experts, hidden])?;
        let op = Combine::new(tokens, top_k, capacity, hidden).dtype(dtype);
        for bias in [None, Some(bias.view())] {
            self.each_kernel(op, none_is_zero(&[tokens, hidden]), |plan, workspace| {
                let out = states.view_mut();
                let args = CombineArgs::new(rows.view(), slot_rows.view(), weights.view(), out);
                let args = bias.into_iter().fold(args, |args, b| args.bias(b, row_experts.view()));
                plan.run(stream, args, workspace)
            })?;
        }
        Ok(())
    }

    /// Writes the first half of each of `rows` rows of bytes.
    pub fn write_slice(&self, rows: usize, half: usize) -> Result<()> {
        let (shape, source) = ([rows, 2 * half], self.zeros(DType::U8, &[rows, half])?);
        let (mut dest, position) = (self.zeros(DType::U8, &shape)?, self.zeros(DType::I64, &[])?);
        let op = WriteSlice::new(DType::U8, &shape, &[0..rows, 0..half]).moving_along(0);
        self.each_kernel(op, none_is_zero(&shape), |plan, workspace| {
            let args = WriteSliceArgs::new(dest.view_mut(), source.view());
            plan.run(&self.stream, args.position(position.view()), workspace)
        })
    }
}
