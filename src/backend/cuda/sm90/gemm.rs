//! Plans and launches the FP8 GEMM.

use std::ptr;
use std::sync::Arc;

use super::params::*;
use super::prepare::{PartMaps, Transpose};
use super::select::{self, Choice, Load, Teamwork};
use super::variants::TILE_M;
use super::{GroupTable, Hopper};
use crate::backend::gpu::groups::GroupsPlan;
use crate::backend::gpu::{Entry, Launch};
use crate::backend::{Kernel, Planning, WorkspaceLayout};
use crate::format::BLOCK;
use crate::ops::gemm::{BoundGemm, BoundSplit, GemmOp, Problem, Split};
use crate::ops::{GemmLayout, Grouping};
use crate::tensor::Operand;
use crate::{DType, Result, Stream};

/// The rows of one store: those of one warp.
const STORE_ROWS: usize = 16;
/// The tiles down one band, which makes the tiles in flight roughly a square.
const BAND_TILES: i32 = 16;

pub(super) struct GemmKernel {
    hopper: Arc<Hopper>,
    problem: Problem,
    load: Load,
    ranked: Vec<Choice>,
    choice: Choice,
    name: String,
    entry: Entry<GemmParams>,
    launch: Launch,
    transposes: [Option<Transpose>; 2],
    groups: Option<GroupsPlan>,
    part_maps: Option<PartMaps>,
    workspace: WorkspaceLayout,
}

impl GemmKernel {
    pub fn plan<O: GemmOp>(
        hopper: &Arc<Hopper>,
        problem: &Problem,
        planning: &Planning<'_>,
    ) -> Result<Self> {
        let &Problem { split, groups, m, n, k, layout, .. } = problem;
        let machine = hopper.machine(planning)?;
        let ranked = select::rank(problem, &machine);
        let forced = planning.options.kernel.as_ref();
        let choice = *forced
            .and_then(|name| ranked.iter().find(|choice| choice.name() == *name))
            .or(ranked.first())
            .ok_or_else(|| planning.unsupported::<O>("no kernel fits its multiprocessors"))?;

        // The grid only has to be large enough to be fast: its blocks loop over any number of tiles.
        let most_units = match split {
            Split::None => choice.units(m, n),
            Split::Depth | Split::Rows(Grouping::Masked) => {
                groups.saturating_mul(choice.units(m, n))
            }
            Split::Rows(_) => choice.units(m, n) + groups.min(m) * choice.units(1, n),
        };
        let clusters = machine.clusters[choice.cluster_size()].min(most_units);

        let (driver, mut workspace) = (&hopper.driver, WorkspaceLayout::default());
        let [in_a, in_b, _] = problem.matrices().map(|count| count.unwrap_or(1));
        let mut transpose = |needed: bool, shape| {
            needed.then(|| Transpose::new(driver, O::NAME, shape, &mut workspace)).transpose()
        };
        let transposes = [
            transpose(layout.a_is_k_first(), [in_a, m, k])?,
            transpose(layout.b_is_k_first(), [in_b, n, k])?,
        ];
        let parts_in_turn = split == Split::Depth && layout == GemmLayout::Nt;
        Ok(Self {
            hopper: Arc::clone(hopper),
            problem: *problem,
            load: Load::expected(problem),
            name: choice.name(),
            entry: hopper.load(choice.variant)?,
            launch: super::launch(choice.variant, clusters, choice.cluster_size()),
            ranked,
            choice,
            transposes,
            groups: match split {
                Split::Rows(grouping) => {
                    Some(GroupsPlan::new(driver, grouping, m, &mut workspace)?)
                }
                _ => None,
            },
            part_maps: parts_in_turn
                .then(|| PartMaps::new(driver, groups, &mut workspace))
                .transpose()?,
            workspace,
        })
    }

    fn params(&self, args: &BoundGemm, [a, b]: &[Operand; 2], work: Work) -> Result<GemmParams> {
        let [a_per_group, b_per_group, out_per_group] =
            self.problem.matrices().map(|count| i32::from(count.is_some()));
        // Short boxes load few unused rows; tall ones take few instructions.
        let a_box_rows = self.load.rows.next_power_of_two().clamp(STORE_ROWS, TILE_M);
        let no_rows = Rows { first: ptr::null_mut(), group_stride: 0, row_stride: 0 };
        Ok(GemmParams {
            a: TensorMap::new(a, a_box_rows)?,
            b: TensorMap::new(b, self.choice.variant.tile_n / 2)?,
            out_map: TensorMap::new(&args.out, STORE_ROWS)?,
            a_scales: Scales::of(&args.a.scales),
            b_scales: Scales::of(&args.b.scales),
            out: Rows::of(&args.out),
            c: args.c.as_ref().map_or(no_rows, Rows::of),
            work,
            part_maps: ptr::null(),
            a_per_group,
            b_per_group,
            out_per_group,
            a_box_rows: a_box_rows as i32,
            out_is_f32: (args.out.dtype == DType::F32).into(),
            b_is_streamed: (self.load.rows <= TILE_M).into(),
        })
    }

    /// # Safety
    /// As for [`Kernel::enqueue`].
    unsafe fn work(&self, stream: &Stream, split: &BoundSplit, workspace: usize) -> Result<Work> {
        let Problem { groups, m, n, k, .. } = self.problem;
        let only = |first: *const i32| GroupTable {
            first,
            second: first,
            kind: -1,
            groups: groups as i32,
            rows: 0,
            alignment: 1,
        };
        let (split, groups) = match (split, &self.groups) {
            (BoundSplit::Rows(rows), Some(plan)) => {
                // SAFETY: the caller's promise.
                (SPLIT_ROWS, unsafe { plan.table(stream, rows, workspace) }?)
            }
            (BoundSplit::Depth(parts), _) => (SPLIT_DEPTH, only(parts.as_ptr())),
            _ => (SPLIT_NONE, only(ptr::null())),
        };
        let paired = i32::from(self.choice.teamwork == Teamwork::Paired);
        let (m, n, k_blocks) = (m as i32, n as i32, k.div_ceil(BLOCK) as i32);
        Ok(Work { groups, split, m, n, k_blocks, paired, band: BAND_TILES >> paired })
    }
}

impl<O: GemmOp> Kernel<O> for GemmKernel {
    fn name(&self) -> &str {
        &self.name
    }

    fn alternatives(&self) -> Vec<String> {
        self.ranked.iter().map(Choice::name).collect()
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &BoundGemm, workspace: usize) -> Result<()> {
        if args.out.is_empty() || self.problem.groups == 0 {
            return Ok(());
        }
        // SAFETY: `bind` checked each operand's shape, strides and alignment against the problem that
        // every pass was planned for; the kernels cut ids, counts and parts to those shapes.
        self.hopper.cuda.with(|| unsafe {
            let mut codes = [args.a.codes, args.b.codes];
            for (codes, transpose) in codes.iter_mut().zip(&self.transposes) {
                if let Some(transpose) = transpose {
                    *codes = transpose.enqueue(stream, codes, workspace)?;
                }
            }
            let mut params =
                self.params(args, &codes, self.work(stream, &args.split, workspace)?)?;
            if let Some(part_maps) = &self.part_maps {
                params.part_maps =
                    part_maps.enqueue(stream, &params, codes.each_ref(), workspace)?;
            }
            self.entry.launch(stream, &self.launch, &params)
        })
    }
}

/// The first stride of three, or 0 if there is one matrix for all groups.
fn group_stride(operand: &Operand) -> usize {
    if operand.shape()[0] > 1 { operand.strides()[0] } else { 0 }
}

impl Scales {
    fn of(scales: &Operand) -> Self {
        Self {
            first: scales.as_ptr(),
            group_stride: group_stride(scales) as i64,
            row_stride: scales.strides()[1] as i64,
            block_stride: scales.strides()[2] as i64,
        }
    }
}

impl Rows {
    fn of(rows: &Operand) -> Self {
        let bytes = |elements| rows.dtype.bytes(elements) as i64;
        Self {
            first: rows.as_ptr(),
            group_stride: bytes(group_stride(rows)),
            row_stride: bytes(rows.strides()[1]),
        }
    }
}
