//! The GEMMs with MX weights: a pass that expands the activations to BF16, and then the kernel.

use std::sync::Arc;

use super::mx_launcher::{self, MxLauncher, Rated};
use crate::backend::cuda::sm90::Hopper;
use crate::backend::cuda::sm90::params::gemm::{ExpandParams, MxGemmParams, Scales};
use crate::backend::cuda::sm90::variants::MxRole;
use crate::backend::gpu::Entry;
use crate::backend::gpu::groups::GroupsPlan;
use crate::backend::gpu::params::mx_convert::{MX_TILE_COLUMNS, MX_TILE_ROWS, MxPlane};
use crate::backend::gpu::rows::{TileShape, TiledKernel};
use crate::backend::ranking::Grounds;
use crate::backend::{Kernel, Planning, Ranking, WorkspaceLayout};
use crate::format::{BLOCK, Mx, Tile};
use crate::ops::batch::Batch;
use crate::ops::gemm::{Problem, Split};
use crate::ops::grouping::BoundGroups;
use crate::ops::mx::{MxSpec, Plane};
use crate::ops::{Fp8Fp4Gemm, Grouping, MxGemm};
use crate::tensor::Operand;
use crate::{DType, Op, Result, Stream};

/// What differs between the two ops: the scales of their activations.
pub trait MxOp: Op {
    const ROLE: MxRole;

    /// The problem, and the type of the weights' codes.
    fn problem(&self) -> (Problem, DType);

    fn operands(bound: &Self::Bound) -> Operands<'_>;
}

pub struct Operands<'a> {
    a_codes: Plane,
    mx_scales: Option<&'a Plane>,
    block_scales: Option<&'a Operand>,
    b: &'a Mx<Plane>,
    out: &'a Operand,
    rows: Option<&'a BoundGroups>,
}

fn problem(
    m: usize,
    b: &MxSpec,
    grouping: Option<Grouping>,
    expected_rows: Option<usize>,
) -> (Problem, DType) {
    let split = grouping.map_or(Split::None, Split::Rows);
    (Problem { expected_rows, ..Problem::new(split, b.count(), m, b.rows, b.k) }, b.codes)
}

impl MxOp for MxGemm {
    const ROLE: MxRole = MxRole::Plain;

    fn problem(&self) -> (Problem, DType) {
        problem(self.a.rows, &self.b, self.grouping, self.expected_rows)
    }

    fn operands(bound: &Self::Bound) -> Operands<'_> {
        let (a, b, out, rows) = (&bound.a, &bound.b, &bound.out, bound.rows.as_ref());
        Operands { a_codes: a.codes, mx_scales: Some(&a.scales), block_scales: None, b, out, rows }
    }
}

impl MxOp for Fp8Fp4Gemm {
    const ROLE: MxRole = MxRole::Rescaled;

    fn problem(&self) -> (Problem, DType) {
        problem(self.m, &self.b, self.grouping, self.expected_rows)
    }

    fn operands(bound: &Self::Bound) -> Operands<'_> {
        let (a, b, out, rows) = (&bound.a, &bound.b, &bound.out, bound.rows.as_ref());
        let a_codes = Plane::of(&a.codes, Tile::NONE);
        Operands { a_codes, mx_scales: None, block_scales: Some(&a.scales), b, out, rows }
    }
}

pub struct MxKernel {
    hopper: Arc<Hopper>,
    ranking: Ranking,
    for_fp4: bool,
    expand: TiledKernel<ExpandParams>,
    launcher: MxLauncher,
    groups: Option<GroupsPlan>,
    /// With its offset in the workspace for an address.
    expanded: Operand,
    ratios_offset: usize,
    workspace: WorkspaceLayout,
}

impl MxKernel {
    pub fn plan<O: MxOp>(hopper: &Arc<Hopper>, op: &O, planning: &Planning<'_>) -> Result<Self> {
        let (problem, weights) = op.problem();
        let variants = mx_launcher::rank(&problem, weights, O::ROLE, &hopper.machine(planning)?);
        let offer = |(variant, of): Rated| (variant.symbol(), Grounds::Estimate(of), variant);
        let (ranking, variant) = Ranking::pick(variants.into_iter().map(offer), planning);

        let batch = Batch { matrices: problem.matrices()[0], rows: problem.m, columns: problem.k };
        let (mut workspace, mut expanded) =
            (WorkspaceLayout::default(), Operand::dense(O::NAME, 0, DType::Bf16, &batch.shape())?);
        expanded.address = workspace.reserve(expanded.bytes());
        let ratios = if O::ROLE == MxRole::Rescaled { expanded.len() / BLOCK } else { 0 };
        let load = |_| Entry::load(&hopper.driver, "mx_expand", "sm90_expand");
        let tile = TileShape::Wave(MX_TILE_ROWS, MX_TILE_COLUMNS);
        Ok(Self {
            hopper: Arc::clone(hopper),
            ranking,
            for_fp4: variant.fp4,
            expand: TiledKernel::with_entries::<O>(load, planning, batch, tile)?,
            launcher: MxLauncher::new::<O>(hopper, &problem, variant, planning)?,
            groups: GroupsPlan::of(&hopper.driver, &problem, &mut workspace)?,
            expanded,
            ratios_offset: workspace.reserve(DType::F32.bytes(ratios)),
            workspace,
        })
    }
}

impl<O: MxOp> Kernel<O> for MxKernel {
    fn ranking(&self) -> Option<&Ranking> {
        Some(&self.ranking)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &O::Bound, workspace: usize) -> Result<()> {
        let Operands { a_codes, mx_scales, block_scales, b, out, rows } = O::operands(args);
        if out.is_empty() {
            return Ok(());
        }
        let (mut expanded, ratios) = (self.expanded, (workspace + self.ratios_offset) as *mut f32);
        expanded.address += workspace;
        let valid_rows =
            rows.filter(|rows| rows.grouping == Grouping::Masked).map(|rows| &rows.first);
        let expand = |tiling| ExpandParams {
            tiling,
            codes: MxPlane::of(&a_codes),
            mx_scales: MxPlane::of(mx_scales.unwrap_or(&a_codes)),
            block_scales: block_scales.map_or(Scales::NONE, Scales::of),
            out: expanded.as_ptr(),
            ratios,
            for_fp4: self.for_fp4.into(),
        };
        // SAFETY: `bind` checked each operand against the problem that both kernels and the workspace
        // were planned for; the kernels cut ids and counts to its shapes.
        self.hopper.cuda.with(|| unsafe {
            let table = self
                .groups
                .as_ref()
                .zip(rows)
                .map(|(plan, rows)| plan.table(stream, rows, workspace));
            let work = self.launcher.work().by_rows(table.transpose()?);
            self.expand.launch(stream, valid_rows, &[], expand)?;
            let params = self.launcher.params(&expanded, [b; 2], out, work)?;
            self.launcher.launch(stream, &MxGemmParams { ratios, ..params })
        })
    }
}
