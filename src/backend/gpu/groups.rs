//! Presents every grouping to a GEMM kernel as the table that `groups.cuh` reads.

use std::sync::Arc;

use super::params::groups::*;
use super::{Entry, GpuDriver, Launch};
use crate::backend::WorkspaceLayout;
use crate::ops::Grouping;
use crate::ops::grouping::BoundGroups;
use crate::{Result, Stream};

/// The part of a grouped GEMM's plan that concerns its rows.
pub(crate) struct GroupsPlan {
    /// Per-row ids are first turned into runs, at this offset of the workspace.
    find_runs: Option<(Entry<RowRunsParams>, usize)>,
}

impl GroupsPlan {
    pub fn new(
        driver: &Arc<dyn GpuDriver>,
        grouping: Grouping,
        m: usize,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        if grouping != Grouping::RowIds {
            return Ok(Self { find_runs: None });
        }
        let offset = workspace.reserve((1 + 2 * m) * size_of::<i32>());
        Ok(Self { find_runs: Some((Entry::load(driver, "row_runs", "row_runs")?, offset)) })
    }

    /// Queues whatever the table needs.
    ///
    /// # Safety
    /// As for [`Kernel::enqueue`](crate::backend::Kernel::enqueue).
    pub unsafe fn table(
        &self,
        stream: &Stream,
        bound: &BoundGroups,
        workspace: usize,
    ) -> Result<GroupTable> {
        let (kind, alignment) = match bound.grouping {
            Grouping::RowIds => (GROUPS_RUNS, 1),
            Grouping::Spans => (GROUPS_SPANS, 1),
            Grouping::PrefixSums(alignment) => (GROUPS_PREFIX_SUMS, alignment as i32),
            Grouping::Masked => (GROUPS_MASKED, 1),
        };
        let (groups, rows) = (bound.groups as i32, bound.m as i32);
        let mut first = bound.first.as_ptr();
        if let Some((entry, offset)) = &self.find_runs {
            let runs = (workspace + offset) as *mut i32;
            let params = RowRunsParams { ids: first, runs, rows, groups };
            // SAFETY: `Grouping::bind` checked the ids, and `new` reserved room for a run per row.
            unsafe { entry.launch(stream, &Launch::new(1, ROW_RUNS_THREADS), &params) }?;
            first = runs;
        }
        Ok(GroupTable { first, second: bound.second.as_ptr(), kind, groups, rows, alignment })
    }
}
