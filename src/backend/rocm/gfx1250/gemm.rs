//! The GEMM ops: `MxGemm`, and the block-FP8 `Gemm` and `GroupedGemm`.

use super::launcher::{Launcher, Scaled};
use super::select::{self, Shape};
use super::variants::Weights;
use super::{Gfx1250, units};
use crate::backend::gpu::groups::GroupsPlan;
use crate::backend::{Kernel, Planning, Ranking, WorkspaceLayout};
use crate::ops::gemm::{BoundGemm, BoundSplit, GemmOp, Problem, Split};
use crate::ops::grouping::BoundGroups;
use crate::ops::mx::gemm::BoundMxGemm;
use crate::ops::{GemmLayout, MxGemm, ScaleRecipe};
use crate::tensor::Operand;
use crate::{Result, Stream};

pub(super) struct GemmKernel {
    ranking: Ranking,
    launcher: Launcher,
    groups: Option<GroupsPlan>,
    workspace: WorkspaceLayout,
}

pub(super) fn plan_mx(chip: &Gfx1250, op: &MxGemm, planning: &Planning<'_>) -> Result<GemmKernel> {
    GemmKernel::plan(chip, Shape::of_mx(op), planning)
}

pub(super) fn plan_block_fp8<O: GemmOp>(
    chip: &Gfx1250,
    op: &O,
    planning: &Planning<'_>,
) -> Result<GemmKernel> {
    let &Problem { split, groups, m, n, k, layout, recipe, expected_rows, .. } = op.problem();
    let refuse = |what| Err(planning.unsupported::<O>(format_args!("gfx1250 {what}")));
    let grouping = match split {
        Split::None => None,
        Split::Rows(grouping) => Some(grouping),
        Split::Depth => return refuse("has no GEMM whose groups divide k".to_owned()),
    };
    if layout != GemmLayout::Nt {
        return refuse(format!("takes only the layout Nt, not {layout:?}"));
    }
    if recipe != ScaleRecipe::RowByTile {
        return refuse(format!("takes only the recipe RowByTile, not {recipe:?}"));
    }
    let weights = Weights::BlockFp8;
    let shape = Shape { weights, gated: false, grouping, groups, m, n, k, expected_rows };
    GemmKernel::plan(chip, shape, planning)
}

impl GemmKernel {
    fn plan(chip: &Gfx1250, shape: Shape, planning: &Planning<'_>) -> Result<Self> {
        let units = units(planning);
        let variants = select::rank(&shape, units, chip.multicast).into_iter();
        let candidates = variants.map(|(variant, grounds)| (variant.symbol(), grounds, variant));
        let (ranking, variant) = Ranking::pick(candidates, planning);
        let mut workspace = WorkspaceLayout::default();
        let plan_groups =
            |grouping| GroupsPlan::new(&chip.driver, grouping, shape.m, &mut workspace);
        let groups = shape.grouping.map(plan_groups).transpose()?;
        let launcher = Launcher::new(chip, shape, &variant, units)?;
        Ok(Self { ranking, launcher, groups, workspace })
    }

    /// # Safety
    /// As for [`Kernel::enqueue`].
    unsafe fn multiply(
        &self,
        stream: &Stream,
        [a, b]: [Scaled; 2],
        (out, addend): (&Operand, Option<&Operand>),
        rows: Option<&BoundGroups>,
        workspace: usize,
    ) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let groups = self.groups.as_ref().zip(rows);
        // SAFETY: the caller's promise.
        let table = groups.map(|(plan, rows)| unsafe { plan.table(stream, rows, workspace) });
        let mut params = self.launcher.params(&a, &b, out, table.transpose()?);
        if let Some(c) = addend {
            (params.c, params.c_row_stride) = (c.as_ptr(), c.dtype.bytes(c.strides()[1]) as u64);
        }
        // SAFETY: `bind` checked every operand, padding included.
        unsafe { self.launcher.launch(stream, &params) }
    }
}

impl Kernel<MxGemm> for GemmKernel {
    fn ranking(&self) -> Option<&Ranking> {
        Some(&self.ranking)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    unsafe fn enqueue(&self, stream: &Stream, bound: &BoundMxGemm, workspace: usize) -> Result<()> {
        let inputs = [bound.a, bound.b].map(Scaled::mx);
        // SAFETY: the caller's promise.
        unsafe { self.multiply(stream, inputs, (&bound.out, None), bound.rows.as_ref(), workspace) }
    }
}

impl<O: GemmOp> Kernel<O> for GemmKernel {
    fn ranking(&self) -> Option<&Ranking> {
        Some(&self.ranking)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    unsafe fn enqueue(&self, stream: &Stream, bound: &BoundGemm, workspace: usize) -> Result<()> {
        let BoundGemm { a, b, out, c, split } = bound;
        let rows = if let BoundSplit::Rows(rows) = split { Some(rows) } else { None };
        let inputs = [a, b].map(Scaled::block_fp8);
        // SAFETY: the caller's promise.
        unsafe { self.multiply(stream, inputs, (out, c.as_ref()), rows, workspace) }
    }
}
