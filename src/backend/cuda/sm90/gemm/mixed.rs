//! The GEMMs whose weights are decoded: a pass that converts and reorders the activations, and then
//! the kernel.

use std::sync::Arc;

use super::mixed_launcher::{self, MixedLauncher, Rated, Weights};
use crate::backend::cuda::sm90::Hopper;
use crate::backend::cuda::sm90::params::gemm::{
    ExpandParams, MixedGemmParams, ORDER_PLAIN, Scales,
};
use crate::backend::cuda::sm90::variants::{Codes, MixedRole, MixedVariant};
use crate::backend::gpu::Entry;
use crate::backend::gpu::groups::GroupsPlan;
use crate::backend::gpu::params::mx_convert::{MX_TILE_COLUMNS, MX_TILE_ROWS, MxPlane};
use crate::backend::gpu::params::rows::Matrices;
use crate::backend::gpu::rows::{TileShape, TiledKernel};
use crate::backend::ranking::Grounds;
use crate::backend::{Kernel, Planning, Ranking, WorkspaceLayout};
use crate::format::{BLOCK, Tile};
use crate::ops::batch::Batch;
use crate::ops::gemm::{Problem, Split};
use crate::ops::grouping::BoundGroups;
use crate::ops::mx::{MxSpec, Plane};
use crate::ops::{Fp8Fp4Gemm, Grouping, MxGemm, WeightOnlyGemm};
use crate::tensor::Operand;
use crate::{DType, Op, Result, Stream};

/// What differs between the ops: the form of their activations.
pub trait MixedOp: Op {
    /// The role of its variants, and whether they are folded.
    fn variants(&self) -> (MixedRole, bool);

    /// The problem, and the format of its weights.
    fn problem(&self) -> (Problem, Codes);

    fn operands(bound: &Self::Bound) -> Operands<'_>;
}

pub struct Operands<'a> {
    a_codes: Plane,
    mx_scales: Option<&'a Plane>,
    block_scales: Option<&'a Operand>,
    floats: Option<&'a Operand>,
    b: Weights,
    out: &'a Operand,
    rows: Option<&'a BoundGroups>,
}

fn problem(
    m: usize,
    b: &MxSpec,
    grouping: Option<Grouping>,
    expected_rows: Option<usize>,
) -> (Problem, Codes) {
    let split = grouping.map_or(Split::None, Split::Rows);
    let codes = if b.codes == DType::E2M1 { Codes::Mxfp4 } else { Codes::Mxfp8 };
    (Problem { expected_rows, ..Problem::new(split, b.count(), m, b.rows, b.k) }, codes)
}

impl MixedOp for MxGemm {
    fn variants(&self) -> (MixedRole, bool) {
        (MixedRole::Plain, false)
    }

    fn problem(&self) -> (Problem, Codes) {
        problem(self.a.rows, &self.b, self.grouping, self.expected_rows)
    }

    fn operands(bound: &Self::Bound) -> Operands<'_> {
        let (a, b, out, rows) = (&bound.a, Weights::Mx(bound.b), &bound.out, bound.rows.as_ref());
        Operands {
            a_codes: a.codes,
            mx_scales: Some(&a.scales),
            block_scales: None,
            floats: None,
            b,
            out,
            rows,
        }
    }
}

impl MixedOp for Fp8Fp4Gemm {
    fn variants(&self) -> (MixedRole, bool) {
        if self.fp8_tensor_cores { (MixedRole::Plain, true) } else { (MixedRole::Rescaled, false) }
    }

    fn problem(&self) -> (Problem, Codes) {
        problem(self.m, &self.b, self.grouping, self.expected_rows)
    }

    fn operands(bound: &Self::Bound) -> Operands<'_> {
        let (a, b, out, rows) = (&bound.a, Weights::Mx(bound.b), &bound.out, bound.rows.as_ref());
        let a_codes = Plane::of(&a.codes, Tile::NONE);
        Operands {
            a_codes,
            mx_scales: None,
            block_scales: Some(&a.scales),
            floats: None,
            b,
            out,
            rows,
        }
    }
}

impl MixedOp for WeightOnlyGemm {
    fn variants(&self) -> (MixedRole, bool) {
        (MixedRole::Plain, false)
    }

    fn problem(&self) -> (Problem, Codes) {
        let (split, b) = (self.grouping.map_or(Split::None, Split::Rows), self.b);
        let problem = Problem::new(split, b.count(), self.m, b.rows, b.columns);
        let codes = Codes::of(self.format).expect("`validate` checked the format");
        (Problem { expected_rows: self.expected_rows, ..problem }, codes)
    }

    fn operands(bound: &Self::Bound) -> Operands<'_> {
        let (a, b, out, rows) =
            (&bound.a, Weights::WeightOnly(bound.b), &bound.out, bound.rows.as_ref());
        let a_codes = Plane::of(a, Tile::NONE);
        Operands { a_codes, mx_scales: None, block_scales: None, floats: Some(a), b, out, rows }
    }
}

pub struct MixedKernel {
    hopper: Arc<Hopper>,
    ranking: Ranking,
    variant: &'static MixedVariant,
    expand: TiledKernel<ExpandParams>,
    launcher: MixedLauncher,
    groups: Option<GroupsPlan>,
    /// With its offset in the workspace for an address.
    expanded: Operand,
    ratios_offset: usize,
    workspace: WorkspaceLayout,
}

impl MixedKernel {
    pub fn plan<O: MixedOp>(hopper: &Arc<Hopper>, op: &O, planning: &Planning<'_>) -> Result<Self> {
        let ((problem, weights), (role, folded)) = (op.problem(), op.variants());
        let variants =
            mixed_launcher::rank(&problem, weights, role, folded, &hopper.machine(planning)?);
        let offer = |(variant, of): Rated| (variant.symbol(), Grounds::Estimate(of), variant);
        let (ranking, variant) = Ranking::pick(variants.into_iter().map(offer), planning);

        let batch = Batch { matrices: problem.matrices()[0], rows: problem.m, columns: problem.k };
        let (dtype, symbol) = match (folded, weights.is_mx()) {
            (true, _) => (DType::E4M3, "sm90_reorder"),
            (false, true) => (DType::Bf16, "sm90_expand"),
            (false, false) => (DType::Bf16, "sm90_round"),
        };
        let padded = Batch { columns: problem.k.next_multiple_of(BLOCK), ..batch };
        let (mut workspace, mut expanded) =
            (WorkspaceLayout::default(), Operand::dense(O::NAME, 0, dtype, &padded.shape())?);
        expanded.address = workspace.reserve(expanded.bytes());
        let ratios = if role == MixedRole::Rescaled { expanded.len() / BLOCK } else { 0 };
        let load = |_| Entry::load(&hopper.driver, "expand", symbol);
        let tile = TileShape::Wave(MX_TILE_ROWS, MX_TILE_COLUMNS);
        Ok(Self {
            hopper: Arc::clone(hopper),
            ranking,
            variant,
            expand: TiledKernel::with_entries::<O>(load, planning, batch, tile)?,
            launcher: MixedLauncher::new::<O>(hopper, &problem, variant, planning)?,
            groups: GroupsPlan::of(&hopper.driver, &problem, &mut workspace)?,
            expanded,
            ratios_offset: workspace.reserve(DType::F32.bytes(ratios)),
            workspace,
        })
    }

    /// The ratios that the expansion leaves at `first`.
    fn ratios(&self, first: *const f32) -> Scales {
        let [matrices, rows, k] = [0, 1, 2].map(|axis| self.expanded.shape()[axis]);
        let group_stride = if matrices > 1 { k / BLOCK * rows } else { 0 };
        Scales {
            first,
            group_stride: group_stride as i64,
            row_stride: 1,
            block_stride: rows as i64,
        }
    }
}

impl<O: MixedOp> Kernel<O> for MixedKernel {
    fn ranking(&self) -> Option<&Ranking> {
        Some(&self.ranking)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &O::Bound, workspace: usize) -> Result<()> {
        let Operands { a_codes, mx_scales, block_scales, floats, b, out, rows } = O::operands(args);
        if out.is_empty() {
            return Ok(());
        }
        let (mut expanded, ratios) = (self.expanded, (workspace + self.ratios_offset) as *mut f32);
        expanded.address += workspace;
        let valid_rows =
            rows.filter(|rows| rows.grouping == Grouping::Masked).map(|rows| &rows.first);
        let block_scales = block_scales.map_or(Scales::NONE, Scales::of);
        let (order, matrices) = (self.variant.codes.order(), Matrices::optional(floats));
        let expand = |tiling| ExpandParams {
            tiling,
            codes: MxPlane::of(&a_codes),
            mx_scales: MxPlane::of(mx_scales.unwrap_or(&a_codes)),
            block_scales,
            out: expanded.as_ptr(),
            ratios,
            order,
            floats: matrices,
        };
        // TMA can then load the caller's rows, and fills what lies beyond `k` with zeros.
        let ready =
            floats.filter(|a| order == ORDER_PLAIN && a.dtype == DType::Bf16 && matrices.wide != 0);
        let a_factors = if self.variant.folded { block_scales } else { self.ratios(ratios) };
        // SAFETY: `bind` checked each operand against the problem that both kernels and the workspace
        // were planned for; the kernels cut ids and counts to its shapes.
        self.hopper.cuda.with(|| unsafe {
            let table = self
                .groups
                .as_ref()
                .zip(rows)
                .map(|(plan, rows)| plan.table(stream, rows, workspace));
            let work = self.launcher.work().by_rows(table.transpose()?);
            if ready.is_none() {
                self.expand.launch(stream, valid_rows, &[], expand)?;
            }
            let params = self.launcher.params(ready.unwrap_or(&expanded), [&b; 2], out, work)?;
            self.launcher.launch(stream, &MixedGemmParams { a_factors, ..params })
        })
    }
}
