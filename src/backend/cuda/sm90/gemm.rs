//! The three FP8 GEMM ops: whatever passes their operands need, and then the kernel.

use std::borrow::Cow;
use std::sync::Arc;

use super::Hopper;
use super::direct_gemm::DirectGemm;
use super::launcher::Launcher;
use super::params::Work;
use super::prepare::{GroupDescriptors, Transpose};
use super::select::{self, Choice, Form};
use crate::backend::gpu::groups::GroupsPlan;
use crate::backend::ranking::Grounds;
use crate::backend::{Kernel, Planning, Ranking, WorkspaceLayout};
use crate::ops::GemmLayout;
use crate::ops::gemm::{BoundGemm, BoundSplit, GemmOp, Problem, Split};
use crate::{Result, Stream};

pub(super) struct GemmKernel {
    hopper: Arc<Hopper>,
    ranking: Ranking,
    multiplier: Multiplier,
    transposes: [Option<Transpose>; 2],
    groups: Option<GroupsPlan>,
    group_descriptors: Option<GroupDescriptors>,
    workspace: WorkspaceLayout,
}

enum Multiplier {
    Tiled(Launcher),
    Direct(DirectGemm),
}

impl GemmKernel {
    pub fn plan<O: GemmOp>(
        hopper: &Arc<Hopper>,
        problem: &Problem,
        planning: &Planning<'_>,
    ) -> Result<Self> {
        let &Problem { split, groups, m, n, k, layout, .. } = problem;
        let machine = hopper.machine(planning)?;
        let tiled = select::rank(problem, Form::Plain, &machine).into_iter();
        let direct = DirectGemm::estimate(problem, &machine).map(|estimate| (None, estimate));
        let mut choices: Vec<_> =
            tiled.map(|(choice, estimate)| (Some(choice), estimate)).chain(direct).collect();
        choices.sort_by(|(_, a), (_, b)| a.clocks.total_cmp(&b.clocks));
        let ranked = |&(choice, estimate): &(Option<Choice>, _)| {
            let name = choice.map_or_else(|| DirectGemm::NAME.to_owned(), |choice| choice.name());
            (name, Grounds::Estimate(estimate))
        };
        let ranking = Ranking::new(choices.iter().map(ranked), planning);
        let multiplier = match choices[ranking.chosen()].0 {
            Some(choice) => {
                Multiplier::Tiled(Launcher::new::<O>(hopper, problem, choice, planning)?)
            }
            None => Multiplier::Direct(DirectGemm::new(hopper, problem)?),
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
            multiplier,
            transposes,
            groups: GroupsPlan::of(driver, problem, &mut workspace)?,
            group_descriptors: parts_in_turn
                .then(|| GroupDescriptors::new(driver, groups, &mut workspace))
                .transpose()?,
            workspace,
        })
    }

    /// # Safety
    /// As for [`Kernel::enqueue`].
    unsafe fn divide(
        &self,
        work: Work,
        stream: &Stream,
        split: &BoundSplit,
        workspace: usize,
    ) -> Result<Work> {
        Ok(match (split, &self.groups) {
            (BoundSplit::Rows(rows), Some(plan)) => {
                // SAFETY: the caller's promise.
                work.by_rows(Some(unsafe { plan.table(stream, rows, workspace) }?))
            }
            (BoundSplit::Depth(parts), _) => work.by_depth(parts),
            _ => work,
        })
    }
}

impl<O: GemmOp> Kernel<O> for GemmKernel {
    fn name(&self) -> &str {
        self.ranking.name()
    }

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
            let launcher = match &self.multiplier {
                Multiplier::Tiled(launcher) => launcher,
                Multiplier::Direct(direct) => return direct.launch(stream, &args),
            };
            let work = self.divide(launcher.work(), stream, &args.split, workspace)?;
            launcher.launch(stream, &args, work, |params| {
                if let Some(group_descriptors) = &self.group_descriptors {
                    let codes = [&args.a.codes, &args.b.codes];
                    params.group_descriptors =
                        group_descriptors.enqueue(stream, params, codes, workspace)?;
                }
                Ok(())
            })
        })
    }
}
