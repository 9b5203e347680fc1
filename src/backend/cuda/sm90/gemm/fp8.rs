//! The three FP8 GEMM ops: whatever passes their operands need, and then the kernel.

use std::borrow::Cow;
use std::sync::Arc;

use super::fp8_launcher::Launcher;
use super::fp8_select::{self, Form};
use super::gemv::Gemv;
use super::repack::{GroupDescriptors, Transpose};
use crate::backend::cuda::sm90::Hopper;
use crate::backend::gpu::groups::GroupsPlan;
use crate::backend::ranking::Grounds;
use crate::backend::{Kernel, Planning, Ranking, WorkspaceLayout};
use crate::ops::GemmLayout;
use crate::ops::gemm::{BoundGemm, BoundSplit, GemmOp, Problem, Split};
use crate::{Result, Stream};

pub struct GemmKernel {
    hopper: Arc<Hopper>,
    ranking: Ranking,
    main: Main,
    transposes: [Option<Transpose>; 2],
    groups: Option<GroupsPlan>,
    group_descriptors: Option<GroupDescriptors>,
    workspace: WorkspaceLayout,
}

enum Main {
    Tiled(Launcher),
    Gemv(Gemv),
}

impl GemmKernel {
    pub fn plan<O: GemmOp>(hopper: &Arc<Hopper>, op: &O, planning: &Planning<'_>) -> Result<Self> {
        let problem = op.problem();
        let &Problem { split, groups, m, n, k, layout, .. } = problem;
        let machine = hopper.machine(planning)?;
        let tiled = fp8_select::rank(problem, Form::Plain, &machine).into_iter();
        let tiled = tiled.map(|(choice, of)| (choice.name(), Grounds::Estimate(of), Some(choice)));
        let gemv = Gemv::estimate(problem, &machine);
        let gemv = gemv.map(|of| (Gemv::NAME.to_owned(), Grounds::Estimate(of), None));
        let (ranking, choice) = Ranking::pick(tiled.chain(gemv), planning);
        let main = match choice {
            Some(choice) => Main::Tiled(Launcher::new::<O>(hopper, problem, choice, planning)?),
            None => Main::Gemv(Gemv::new(hopper, problem)?),
        };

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
            ranking,
            main,
            transposes,
            groups: GroupsPlan::of(driver, problem, &mut workspace)?,
            group_descriptors: parts_in_turn
                .then(|| GroupDescriptors::new(driver, groups, &mut workspace))
                .transpose()?,
            workspace,
        })
    }
}

impl<O: GemmOp> Kernel<O> for GemmKernel {
    fn ranking(&self) -> Option<&Ranking> {
        Some(&self.ranking)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    unsafe fn enqueue(&self, stream: &Stream, args: &BoundGemm, workspace: usize) -> Result<()> {
        if args.out.is_empty() || args.b.codes.shape()[0] == 0 {
            return Ok(());
        }
        // SAFETY: `bind` checked each operand's shape, strides and alignment against the problem that
        // every pass was planned for; the kernels cut ids, counts and parts to those shapes.
        self.hopper.cuda.with(|| unsafe {
            let mut args = Cow::Borrowed(args);
            if let Some(transpose) = &self.transposes[0] {
                args.to_mut().a.codes = transpose.enqueue(stream, &args.a.codes, workspace)?;
            }
            if let Some(transpose) = &self.transposes[1] {
                args.to_mut().b.codes = transpose.enqueue(stream, &args.b.codes, workspace)?;
            }
            let launcher = match &self.main {
                Main::Tiled(launcher) => launcher,
                Main::Gemv(gemv) => return gemv.launch(stream, &args),
            };
            let work = match (&args.split, &self.groups) {
                (BoundSplit::Rows(rows), Some(plan)) => {
                    launcher.work().by_rows(Some(plan.table(stream, rows, workspace)?))
                }
                (BoundSplit::Depth(parts), _) => launcher.work().by_depth(parts),
                _ => launcher.work(),
            };
            let mut params = launcher.params(&args, work)?;
            if let Some(pass) = &self.group_descriptors {
                let codes = [&args.a.codes, &args.b.codes];
                params.group_descriptors = pass.enqueue(stream, &params, codes, workspace)?;
            }
            launcher.launch(stream, &params)
        })
    }
}
