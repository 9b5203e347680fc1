//! Plans `sort.cu`: the part of permute, or of a layer, that orders the slots and moves no rows.

use std::sync::Arc;

use super::params::permute::{SORT_THREADS, SortParams};
use super::params::rows::Integers;
use super::rows::pointer;
use super::{Entry, GpuDriver, Launch};
use crate::backend::WorkspaceLayout;
use crate::ops::permute::{BoundSort, Sort};
use crate::{Result, Stream};

/// Up to this many slots for each thread, a second launch costs more than it saves.
const ROUNDS_ALONE: usize = 8;
const ROUNDS_SHARED: usize = 4;
/// Every block reads every block's counts.
const MAX_BLOCKS: usize = 128;

pub(crate) struct SortPlan {
    sort: Sort,
    count: Entry<SortParams>,
    place: Entry<SortParams>,
    blocks: usize,
    rounds: usize,
    counts_offset: usize,
}

impl SortPlan {
    pub fn new(
        driver: &Arc<dyn GpuDriver>,
        sort: Sort,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        let all_rounds = sort.slots().div_ceil(SORT_THREADS as usize);
        let blocks = match all_rounds {
            ..=ROUNDS_ALONE => 1,
            _ => all_rounds.div_ceil(ROUNDS_SHARED).min(MAX_BLOCKS),
        };
        let counts = if blocks > 1 { blocks * sort.experts } else { 0 };
        Ok(Self {
            sort,
            count: Entry::load(driver, "sort", "sort_count")?,
            place: Entry::load(driver, "sort", "sort_place")?,
            blocks,
            rounds: all_rounds.div_ceil(blocks),
            counts_offset: workspace.reserve(counts * size_of::<i32>()),
        })
    }

    /// # Safety
    /// As for [`Kernel::enqueue`](crate::backend::Kernel::enqueue).
    pub unsafe fn enqueue(
        &self,
        stream: &Stream,
        args: &BoundSort,
        workspace: usize,
    ) -> Result<()> {
        let params = SortParams {
            ids: Integers::optional(Some(&args.ids)),
            padded_offsets: args.padded_offsets.as_ptr(),
            padded_sizes: args.padded_sizes.as_ptr(),
            offsets: args.offsets.as_ptr(),
            slot_rows: args.slot_rows.as_ptr(),
            row_slots: pointer(args.row_slots.as_ref()),
            row_experts: pointer(args.row_experts.as_ref()),
            block_counts: (workspace + self.counts_offset) as *mut i32,
            slots: self.sort.slots() as i32,
            rounds: self.rounds as i32,
            experts: self.sort.experts as i32,
            first_expert: self.sort.first_expert as i32,
            block_m: self.sort.block_m as i32,
            capacity: self.sort.capacity() as i32,
        };
        let launch = Launch::new(self.blocks as u32, SORT_THREADS);
        // SAFETY: `bind` checked every vector, `new` reserved the counts, and the kernels bound ids.
        unsafe {
            if self.blocks > 1 {
                self.count.launch(stream, &launch, &params)?;
            }
            self.place.launch(stream, &launch, &params)
        }
    }
}
