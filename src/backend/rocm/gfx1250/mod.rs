//! Plans and launches the MX GEMM of `kernels-hip/gfx1250`.

mod params;
mod select;
mod variants;

use std::ptr;
use std::sync::Arc;

use params::*;
use variants::Variant;

use crate::backend::gpu::groups::GroupsPlan;
use crate::backend::gpu::params::groups::GroupTable;
use crate::backend::gpu::{Entry, GpuDriver, Launch};
use crate::backend::{Kernel, Planning, Ranking, WorkspaceLayout};
use crate::format::Tile;
use crate::ops::MxGemm;
use crate::ops::mx::gemm::BoundMxGemm;
use crate::{Result, Stream};

pub(super) struct MxGemmKernel {
    op: MxGemm,
    ranking: Ranking,
    entry: Entry<MxGemmParams>,
    launch: Launch,
    groups: Option<GroupsPlan>,
    workspace: WorkspaceLayout,
}

impl MxGemmKernel {
    /// `multicast` says whether the device can run the variants that use it.
    pub fn plan(
        driver: &Arc<dyn GpuDriver>,
        multicast: bool,
        op: &MxGemm,
        planning: &Planning<'_>,
    ) -> Result<Self> {
        let present = planning.device.info().compute_units;
        let units = present.min(planning.options.max_compute_units.unwrap_or(present));
        let variants = select::rank(op, units, multicast).into_iter();
        let candidates = variants.map(|(variant, grounds)| (variant.symbol(), grounds, variant));
        let (ranking, variant) = Ranking::pick(candidates, planning);
        let name = ranking.name();
        let mut workspace = WorkspaceLayout::default();
        let plan_groups = |grouping| GroupsPlan::new(driver, grouping, op.a.rows, &mut workspace);
        let groups = op.grouping.map(plan_groups).transpose()?;
        let (entry, launch) = (Entry::load(driver, name, name)?, geometry(op, &variant, units));
        Ok(Self { op: *op, ranking, entry, launch, groups, workspace })
    }
}

/// One persistent workgroup for each processor, unless a dense problem has fewer tiles.
fn geometry(op: &MxGemm, variant: &Variant, units: usize) -> Launch {
    let side = variant.cluster_side;
    let blocks =
        op.a.rows.div_ceil(variant.tile_m * side) * op.b.rows.div_ceil(variant.tile_n * side);
    let clusters = (units / (side * side)).min(op.grouping.map_or(blocks, |_| usize::MAX));
    let size = (side * side) as u32;
    Launch { cluster: [size, 1, 1], ..Launch::new(clusters as u32 * size, MX_GEMM_THREADS) }
}

impl Kernel<MxGemm> for MxGemmKernel {
    fn ranking(&self) -> Option<&Ranking> {
        Some(&self.ranking)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    unsafe fn enqueue(&self, stream: &Stream, bound: &BoundMxGemm, workspace: usize) -> Result<()> {
        let BoundMxGemm { a, b, out, rows } = bound;
        if out.is_empty() {
            return Ok(());
        }
        let table = match self.groups.as_ref().zip(rows.as_ref()) {
            // SAFETY: the caller's promise.
            Some((plan, rows)) => unsafe { plan.table(stream, rows, workspace) }?,
            None => {
                let (first, second, rows) = (ptr::null(), ptr::null(), self.op.a.rows as i32);
                GroupTable { first, second, kind: MX_GEMM_DENSE, groups: 1, rows, alignment: 1 }
            }
        };
        let if_masked = |stride: usize| self.op.a.matrices.map_or(0, |_| stride as u64);
        let if_shuffled = |tile, bit| if tile == Tile::NONE { 0 } else { bit };
        let params = MxGemmParams {
            a: a.codes.locate(0, 0, 0),
            a_scales: a.scales.locate(0, 0, 0),
            b: b.codes.locate(0, 0, 0),
            b_scales: b.scales.locate(0, 0, 0),
            d: out.as_ptr(),
            group_first: table.first,
            group_second: table.second,
            group_kind: table.kind,
            group_alignment: table.alignment,
            groups: table.groups,
            m: table.rows,
            n: self.op.b.rows as u32,
            k: self.op.a.k as u32,
            shuffled: if_shuffled(a.codes.tile, MX_GEMM_A_CODES)
                | if_shuffled(a.scales.tile, MX_GEMM_A_SCALES),
            workgroups: self.launch.grid[0],
            a_row_stride: a.codes.row_stride as u64,
            a_scales_row_stride: a.scales.row_stride as u64,
            d_row_stride: out.strides()[1] as u64,
            a_group_stride: if_masked(a.codes.matrix_stride),
            a_scales_group_stride: if_masked(a.scales.matrix_stride),
            d_group_stride: if_masked(out.strides()[0]),
        };
        // SAFETY: `bind` checked every operand, padding included, and the kernel cuts spans to `m`.
        unsafe { self.entry.launch(stream, &self.launch, &params) }
    }
}
