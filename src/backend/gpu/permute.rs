//! Plans the sort, and `permute.cu` after it.

use std::sync::Arc;

use super::GpuDriver;
use super::params::permute::{PERMUTE_COLUMNS, PermuteParams};
use super::params::rows::Matrices;
use super::rows::{TileShape, TiledKernel};
use super::sort::SortPlan;
use crate::backend::{Kernel, Planning, WorkspaceLayout};
use crate::ops::Permute;
use crate::ops::batch::Batch;
use crate::ops::permute::{BoundPermute, Sort};
use crate::{Result, Stream};

/// The padding rows that one wave zeroes, at most.
const ROWS_PER_PADDER: usize = 16;

pub(super) struct PermuteKernel {
    op: Sort,
    sort: SortPlan,
    copy: TiledKernel<PermuteParams>,
    padders: usize,
    workspace: WorkspaceLayout,
}

pub(super) fn plan(
    driver: &Arc<dyn GpuDriver>,
    op: &Permute,
    planning: &Planning<'_>,
) -> Result<PermuteKernel> {
    let (sort, mut workspace) = (op.sort, WorkspaceLayout::default());
    let padders = (sort.block_m - 1).div_ceil(ROWS_PER_PADDER);
    let batch = Batch::new(sort.tokens + sort.experts * padders, op.hidden);
    let (names, shape) = (["permute"; 2], TileShape::Wave(1, PERMUTE_COLUMNS));
    Ok(PermuteKernel {
        op: sort,
        sort: SortPlan::new(driver, sort, &mut workspace)?,
        copy: TiledKernel::new::<Permute>(driver, planning, names, op.dtype, batch, shape)?,
        padders,
        workspace,
    })
}

impl Kernel<Permute> for PermuteKernel {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &BoundPermute, workspace: usize) -> Result<()> {
        let (hidden_states, rows) = (Matrices::of(&args.hidden_states), Matrices::of(&args.rows));
        let params = |tiling| PermuteParams {
            tiling,
            hidden_states,
            rows,
            slot_rows: args.sort.slot_rows.as_ptr(),
            padded_offsets: args.sort.padded_offsets.as_ptr(),
            padded_sizes: args.sort.padded_sizes.as_ptr(),
            offsets: args.sort.offsets.as_ptr(),
            tokens: self.op.tokens as i32,
            top_k: self.op.top_k as i32,
            padders: self.padders as i32,
            capacity: self.op.capacity() as i32,
        };
        // SAFETY: `bind` checked every operand, and the copy bounds the rows that the sort wrote.
        unsafe {
            self.sort.enqueue(stream, &args.sort, workspace)?;
            self.copy.launch(stream, None, &[hidden_states, rows], params)
        }
    }
}
