//! Sorting the tokens by expert as a step of its own, by the standalone op.

use super::experts::{ExpertRows, ExpertsShape};
use super::parts::{Buffer, Parts};
use super::projection::SortedRows;
use super::run::Run;
use crate::ops::{MoeLayer, Permute, PermuteArgs, Permuted};
use crate::tensor::Operand;
use crate::{DType, Plan, Result, View};

/// Permute with no padding, since the GEMMs take spans that start anywhere.
pub(super) struct Sorting {
    permute: Plan<Permute>,
    pub rows: Buffer,
    first_rows: Buffer,
    row_counts: Buffer,
    offsets: Buffer,
    held: usize,
    columns: usize,
}

impl Sorting {
    /// For a source of this many rows, each with this many choices.
    pub fn permute(shape: &ExpertsShape, [rows, top_k]: [usize; 2]) -> Permute {
        let (layer, held) = (shape.layer, shape.layer.held());
        let permute = Permute::new(rows, top_k, held.len(), Self::columns(shape));
        permute.dtype(layer.dtype).first_expert(held.start).block_m(1)
    }

    /// Those that are copied. Experts that take codes need only the order.
    fn columns(shape: &ExpertsShape) -> usize {
        if shape.takes_codes() { 0 } else { shape.layer.config.hidden }
    }

    pub fn plan(shape: &ExpertsShape, held: usize, parts: &mut Parts<'_>) -> Result<Self> {
        let MoeLayer { tokens, config, dtype, .. } = shape.layer;
        Ok(Self {
            permute: parts.plan(Self::permute(shape, [tokens, config.top_k]))?,
            rows: parts.buffer(dtype, &[shape.rows, config.hidden])?,
            first_rows: parts.buffer(DType::I32, &[held])?,
            row_counts: parts.buffer(DType::I32, &[held])?,
            offsets: parts.buffer(DType::I64, &[held + 1])?,
            held,
            columns: Self::columns(shape),
        })
    }

    /// `plan` is from [`Sorting::permute`].
    pub fn sort(
        &self,
        run: &Run<'_>,
        plan: &Plan<Permute>,
        source: View<'_>,
        ids: &Operand,
        rows: &ExpertRows,
    ) -> Result<()> {
        let out = Permuted {
            rows: run.write(&self.rows).narrow(1, 0..self.columns)?,
            padded_offsets: run.write(&self.first_rows),
            padded_sizes: run.write(&self.row_counts),
            offsets: run.write(&self.offsets),
            slot_rows: run.write(&rows.slot_rows),
        };
        let args = PermuteArgs::new(source.narrow(1, 0..self.columns)?, run.view(ids), out);
        run.part(plan, args.row_experts(run.write(&rows.row_experts)))
    }

    pub fn run<'a>(
        &self,
        run: &Run<'a>,
        ids: &Operand,
        rows: &ExpertRows,
    ) -> Result<SortedRows<'a>> {
        self.sort(run, &self.permute, run.view(&run.args.hidden_states), ids, rows)?;
        Ok(SortedRows {
            first: run.read(&self.first_rows),
            counts: run.read(&self.row_counts),
            total: run.read(&self.offsets).narrow(0, self.held..self.held + 1)?,
        })
    }
}
