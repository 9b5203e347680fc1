//! Describes problems and operands in the terms of the kernels' parameters.

use std::ptr;
use std::sync::Arc;

use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::gpu::GpuDriver;
use crate::backend::gpu::groups::GroupsPlan;
use crate::backend::gpu::params::groups::GroupTable;
use crate::backend::{Planning, WorkspaceLayout};
use crate::format::BLOCK;
use crate::ops::Grouping;
use crate::ops::gemm::{Problem, Split};
use crate::tensor::Operand;
use crate::{Op, Result};

/// The tiles down one band, which makes the tiles in flight roughly a square.
const BAND_TILES: i32 = 16;

/// The scheduler adds up the units of 32 spans in 31 bits.
const MAX_UNITS: usize = 1 << 26;

impl Work {
    pub fn dense(&Problem { groups, m, n, k, .. }: &Problem, multicast: bool) -> Self {
        let (first, second, groups) = (ptr::null(), ptr::null(), groups as i32);
        Self {
            groups: GroupTable { first, second, kind: -1, groups, rows: 0, alignment: 1 },
            split: SPLIT_NONE,
            m: m as i32,
            n: n as i32,
            k_blocks: k.div_ceil(BLOCK) as i32,
            multicast: multicast.into(),
            band: BAND_TILES >> i32::from(multicast),
            early: EARLY_GROUPS,
            tile_counter: ptr::null_mut(),
            finished_rows: ptr::null_mut(),
            prefetches: [Prefetch::NONE; 2],
        }
    }

    pub fn by_rows(self, table: Option<GroupTable>) -> Self {
        table.map_or(self, |groups| Self {
            groups,
            split: SPLIT_ROWS,
            early: EARLY_NOTHING,
            ..self
        })
    }

    pub fn by_depth(self, parts: &Operand) -> Self {
        let groups = GroupTable { first: parts.as_ptr(), ..self.groups };
        Self { groups, split: SPLIT_DEPTH, early: EARLY_NOTHING, ..self }
    }

    /// The clusters that could have work, given the `units` of a span of so many rows. A smaller grid
    /// would still be right: blocks loop over any number of tiles.
    pub fn most_units<O: Op>(
        &Problem { split, groups, m, .. }: &Problem,
        planning: &Planning<'_>,
        units: impl Fn(usize) -> usize,
    ) -> Result<usize> {
        if units(m) >= MAX_UNITS {
            return Err(planning.unsupported::<O>("an output matrix of 2^26 tiles or more"));
        }
        Ok(match split {
            Split::None => units(m),
            Split::Depth | Split::Rows(Grouping::Masked) => groups * units(m),
            Split::Rows(_) if groups == 0 => 0,
            Split::Rows(_) => units(m) + groups.min(m) * units(1),
        })
    }
}

impl GroupsPlan {
    /// For a problem whose rows are grouped.
    pub fn of(
        driver: &Arc<dyn GpuDriver>,
        problem: &Problem,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Option<Self>> {
        let Split::Rows(grouping) = problem.split else { return Ok(None) };
        Self::new(driver, grouping, problem.m, workspace).map(Some)
    }
}

/// The first stride of three, or 0 if there is one matrix for all groups.
fn group_stride(operand: &Operand) -> usize {
    if operand.shape()[0] > 1 { operand.strides()[0] } else { 0 }
}

impl Scales {
    pub const NONE: Self =
        Self { first: ptr::null(), group_stride: 0, row_stride: 0, block_stride: 0 };

    pub fn of(scales: &Operand) -> Self {
        Self {
            first: scales.as_ptr(),
            group_stride: group_stride(scales) as i64,
            row_stride: scales.strides()[1] as i64,
            block_stride: scales.strides()[2] as i64,
        }
    }
}

impl Rows {
    pub const NONE: Self = Self { first: ptr::null_mut(), group_stride: 0, row_stride: 0 };

    pub fn of(rows: &Operand) -> Self {
        let bytes = |elements| rows.dtype.bytes(elements) as i64;
        Self {
            first: rows.as_ptr(),
            group_stride: bytes(group_stride(rows)),
            row_stride: bytes(rows.strides()[1]),
        }
    }
}
